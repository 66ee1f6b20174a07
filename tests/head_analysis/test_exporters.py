"""The analysis of real exporters' graphs and of real models reproduces their outputs."""

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization

from export.torchvision_detector import get_append_options
from prae_deploy import Detector, append, demo
from prae_deploy.data.boxes import compute_iou
from prae_deploy.errors import PraeError
from prae_deploy.graph import io
from prae_deploy.runtime.backends.onnxruntime import open_session
from tests.head_analysis.checks import analyze_model, assert_close, decode_analysis, evaluate_values
from tests.head_analysis.exporters import (
    SIZE,
    export_torchvision,
    export_ultralytics,
    make_torchvision_detector,
)

OTHER_SHAPE = (3, 3, 128, 64)


def split_rows(rows, classes, objectness=False):
    """The boxes, scores and extras of [B,anchors,channels], as the YOLO families document them."""
    center, size, objectness_score, scores, extras = np.split(
        rows, np.cumsum([2, 2, int(objectness), classes]), axis=2
    )
    boxes = np.dstack([center - size / 2, center + size / 2])
    return boxes, objectness_score * scores if objectness else scores, extras


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("yolov8n", {}),
        ("yolov8n", {"opset": 11}),
        ("yolov8n", {"opset": 11, "dynamic": True, "simplify": True}),
        ("yolov8n", {"classes": 1, "batch": 3}),
        ("yolov8n", {"classes": 4}),
        ("yolov8n", {"classes": 80, "size": (64, 64)}),  # As many channels as anchors.
        ("yolov8n", {"classes": 1200}),
        ("yolov8n", {"quantize": 16}),
        ("yolov8n-p2", {}),
        ("yolov8n-p6", {"size": (128, 192), "dynamic": True}),
        ("yolov8n-seg", {"dynamic": True}),
        ("yolov8n-pose", {"dynamic": True}),
        ("yolov9t", {}),
        ("yolo11n", {"opset": 22, "simplify": True}),
        ("yolo12n", {"dynamic": True}),
        ("yolo26n", {}),
        ("yolo26n-seg", {}),
        ("yolo26n-pose", {"classes": 1}),
    ],
    ids=str,
)
@pytest.mark.parametrize("fuse_head", [True, False])
@pytest.mark.exporters
def test_ultralytics_export_decodes_to_its_output(config, options, fuse_head):
    model = io.load_model(export_ultralytics(config, **options))
    model.metadata_props.clear()
    model, analysis = analyze_model(model, fuse_head=fuse_head)
    task = {"seg": "segment", "pose": "pose"}.get(config.rpartition("-")[2], "detect")
    assert (analysis.family, analysis.fused, analysis.task) == ("yolov8", fuse_head, task)
    assert analysis.keypoint_shape == ((17, 3) if task == "pose" else None)
    assert not analysis.notes
    actual, (output,) = decode_analysis(model, analysis, model.graph.outputs[:1], OTHER_SHAPE)
    assert output[:, 4].std() > 0
    expected = split_rows(output.swapaxes(1, 2), options.get("classes", 3))
    assert_close(actual, expected, 3e-3 if "quantize" in options else 1e-4)


@pytest.mark.parametrize(
    ("config", "options", "task"),
    [
        ("yolov8n", {}, "detect"),
        ("yolov8n", {"dynamic": True, "batch": 3, "simplify": True}, "detect"),
        ("yolov8n", {"dynamic": True, "batch": 2}, "detect"),
        ("yolov8n-seg", {}, "segment"),
        ("yolov8n-pose", {"batch": 2}, "pose"),
    ],
    ids=str,
)
@pytest.mark.parametrize("fuse_head", [True, False])
@pytest.mark.exporters
def test_ultralytics_nms_is_replaced(config, options, task, fuse_head):
    model, analysis = analyze_model(
        export_ultralytics(config, nms=True, **options), fuse_head=fuse_head
    )
    assert (analysis.fused, analysis.task) == (fuse_head, task)
    assert "NMS is replaced" in analysis.notes[0]
    unfused = io.load_model(export_ultralytics(config, **options))
    (output,) = evaluate_values(unfused, unfused.graph.outputs[:1], OTHER_SHAPE)
    assert_close(
        decode_analysis(model, analysis, shape=OTHER_SHAPE)[0], split_rows(output.swapaxes(1, 2), 3)
    )


@pytest.mark.exporters
def test_ultralytics_classifier_raises_without_metadata():
    model = io.load_model(export_ultralytics("yolov8n-cls"))
    model.metadata_props.clear()
    with pytest.raises(PraeError, match="not a detector's"):
        analyze_model(model)


@pytest.mark.exporters
def test_ultralytics_metadata_gives_names_and_size():
    _, analysis = analyze_model(export_ultralytics("yolo12n", dynamic=True))
    assert (analysis.names, analysis.image_size) == (("0", "1", "2"), SIZE)


@pytest.mark.parametrize("config", ["yolo26n", "yolov10n"])
@pytest.mark.exporters
def test_end_to_end_model_is_cut_before_top_k(config):
    model, analysis = analyze_model(export_ultralytics(config, nms=False))
    assert analysis.fused
    (boxes, scores, _), (rows,) = decode_analysis(model, analysis, list(model.graph.outputs))
    anchor, label = np.unravel_index(scores[0].argmax(), scores[0].shape)
    assert_close([rows[0, 0]], [np.r_[boxes[0, anchor], scores[0].max(), label]])


@pytest.mark.parametrize("config", ["yolov8n-worldv2", "yoloe-11n-seg"])
@pytest.mark.exporters
def test_open_vocabulary_export_decodes_to_its_output(config):
    model, analysis = analyze_model(export_ultralytics(config, classes=80))
    actual, (output,) = decode_analysis(model, analysis, model.graph.outputs[:1])
    assert analysis.family == "yolov8"
    assert_close(actual, split_rows(output.swapaxes(1, 2), 80))


@pytest.mark.exporters
def test_rt_detr_detections_match_its_output():
    unfused = export_ultralytics("yolov8n-rtdetr", size=(128, 128))
    image = cv2.resize(demo.scene(0)[0], (128, 128))
    pixels = image[None, ..., ::-1].transpose(0, 3, 1, 2).astype("f") / 255
    ((rows,),) = open_session(unfused).run(None, {"images": pixels})
    (detections,) = Detector(append(unfused, "eval"))(image)
    np.testing.assert_allclose(detections.scores[:20], rows[:20, 4], atol=1e-5)
    best = split_rows(rows[None], 1)[0][0] * 128
    assert compute_iou(detections.boxes[:20], best.clip(0, 128)).max(axis=1).min() > 0.999


@pytest.mark.parametrize("name", ["ssd", "retinanet", "fcos", "fasterrcnn"])
@pytest.mark.exporters
def test_torchvision_export_matches_torchvision_detections(name):
    detector, image = make_torchvision_detector(name), cv2.resize(demo.scene(0)[0], SIZE[::-1])
    with torch.no_grad():
        (expected,) = detector([torch.from_numpy(image[..., ::-1] / 255).float().permute(2, 0, 1)])
    unclustered = {"iou_threshold": 1, "friend_threshold": 1, "vote": False, "max_detections": 3000}
    fused = append(export_torchvision(name), "eval", **get_append_options(detector), **unclustered)
    (detections,) = Detector(fused)(image)
    has_background = "background" in get_append_options(detector)
    best = zip(
        expected["boxes"][:5].numpy(),
        expected["scores"].numpy(),
        expected["labels"].numpy(),
        strict=False,
    )
    assert len(expected["boxes"]) >= 5
    for box, score, label in best:
        is_match = (detections.classes == label - has_background) & (
            abs(detections.scores - score) < 1e-4
        )
        assert abs(detections.boxes[is_match] - box).max(axis=1).min() < 0.05


@pytest.mark.exporters
@pytest.mark.parametrize("size", [SIZE, (96, 96)], ids=["same_size", "resized_in_graph"])
def test_torchvision_ssd_has_its_nms_replaced(size):
    whole, head = (
        decode_analysis(*analyze_model(model, background="first"))[0]
        for model in (export_torchvision("ssd", whole=True, size=size), export_torchvision("ssd"))
    )
    assert_close(whole, [head[0].clip(0, SIZE[::-1] * 2), head[1]])


@pytest.mark.exporters
def test_torchvision_retinanet_with_nms_raises():
    with pytest.raises(PraeError, match="export it without NMS"):
        analyze_model(export_torchvision("retinanet", whole=True))


class RandomDataReader(quantization.CalibrationDataReader):
    def __init__(self, name):
        self.feeds = iter([{name: np.random.default_rng(0).random((1, 3, *SIZE), np.float32)}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.exporters
def test_shared_quantization_scale_is_bypassed_or_raises(tmp_path):
    source, path = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(export_ultralytics("yolo11n", simplify=True), source)
    quantization.quantize_static(source, path, RandomDataReader("images"))
    model, analysis = analyze_model(io.load_model(path))
    assert analysis.fused
    assert "destroys the scores" in analysis.notes[0]
    (_, scores, _), (output,) = decode_analysis(model, analysis, list(model.graph.outputs))
    assert len(np.unique(output[:, 4:])) == 1 < len(np.unique(scores))

    operators = quantization.QuantFormat.QOperator
    quantization.quantize_static(source, path, RandomDataReader("images"), quant_format=operators)
    with pytest.raises(PraeError, match="destroys the scores; leave"):
        analyze_model(io.load_model(path))


def test_demo_detector_decodes_to_its_output():
    model, analysis = analyze_model(io.load_model(demo.MODEL))
    assert (analysis.family, analysis.fused, analysis.names) == ("yolov5", True, tuple(demo.NAMES))
    actual, (output,) = decode_analysis(model, analysis, list(model.graph.outputs), OTHER_SHAPE)
    assert_close(actual, split_rows(output, len(demo.NAMES), objectness=True))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("yolov5n", ("yolov5", True, "detect", 80)),
        ("yolov5n-dynamic", ("yolov5", True, "detect", 80)),
        ("yolox_nano", ("yolox", True, "detect", 80)),
        ("yolov8n", ("yolov8", True, "detect", 80)),
        ("yolov8n-int8", ("yolov8", False, "detect", 80)),
        ("yolov8n-seg", ("yolov8", True, "segment", 80)),
        ("yolo11n", ("yolov8", True, "detect", 80)),
        ("yolo11n-pose", ("yolov8", True, "pose", 1)),
    ],
)
def test_real_models_need_no_metadata(data, name, expected):
    model = io.load_model(data / "models" / f"{name}.onnx")
    model.metadata_props.clear()
    _, analysis = analyze_model(model)
    assert (analysis.family, analysis.fused, analysis.task, analysis.head.num_classes) == expected
    assert bool(analysis.notes) == (not analysis.fused)

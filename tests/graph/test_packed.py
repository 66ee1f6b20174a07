"""Packed models in Ultralytics and in our commands, against `Detector` on the unpacked model."""

import json

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from prae_deploy import Detector, append, demo
from prae_deploy.data.boxes import compute_iou
from prae_deploy.deploy.engine_build import build_engine
from prae_deploy.evaluation.runner import ModelRunner
from prae_deploy.fitting.calibrate import calibrate_model
from prae_deploy.graph import io
from prae_deploy.graph.builder import FLOAT, GraphBuilder
from prae_deploy.graph.resampling import restore_feature_map
from prae_deploy.head_analysis.loader import open_model
from prae_deploy.spec.metadata import METADATA_KEY
from tests.evaluation.shapes import shapes  # noqa: F401
from tests.graph.models import make_empty_model, make_session
from tests.tensorrt.fixtures import no_plugin, rtx  # noqa: F401

# The letterbox pads these without resizing, so both paths interpolate the same pixels.
IMAGES = [demo.scene(1, (241, 320))[0], demo.scene(2, (320, 256))[0]]
MEAN, STD = (104.0, 116.0, 124.0), (56.0, 57.0, 58.0)


def build_variant(
    size=(320, 320), batch=1, channels=3, channels_last=False, dtype=FLOAT, **options
):
    """Return the demo detector with the given input format, and its options for `append`."""
    model = io.load_model(demo.MODEL)
    builder, image = GraphBuilder(model.graph), model.graph.inputs.pop()
    dims = [batch, *size, channels] if channels_last else [batch, channels, *size]
    pixels = builder.add_input("pixels", dtype, dims).cast(FLOAT)
    pixels = builder.Transpose(pixels, perm=[0, 3, 1, 2]) if channels_last else pixels
    mean, std = (
        np.resize(np.float32(options.get(name, default)), (3, 1, 1))
        for name, default in (("mean", 0), ("std", 255))
    )
    pixels = (pixels * std + mean) / 255.0
    if options.get("channel_order") == "bgr":
        pixels = builder.Gather(pixels, [2, 1, 0], axis=1)
    image.replace_all_uses_with(pixels.value)
    model.graph.sort()
    # Ultralytics pads a static input to its full size.
    return ir.to_proto(model), {"std": 255, "rect": False} | options


VARIANTS = {
    "bgr": {"channel_order": "bgr", "std": 1},
    "mean_and_std": {"channel_order": "bgr", "mean": MEAN, "std": STD},
    "uint8_channels_last": {"channels_last": True, "dtype": ir.DataType.UINT8, "std": 1},
    "grayscale": {"channels": 1, "mean": 127, "std": 128},
    "corner": {"resize": "corner"},
    "dynamic_batch": {"batch": "batch"},
    "dynamic_batch_corner": {"batch": "batch", "resize": "corner"},
    "stretch": {"resize": "stretch", "batch": "batch", "mean": MEAN, "std": STD},
    "stretch_dynamic_size": {"resize": "stretch", "batch": "batch", "size": ("height", "width")},
}


@pytest.fixture
def predict(tmp_path, monkeypatch):
    for name, value in ("OFFLINE", 1), ("AUTOINSTALL", 0), ("CONFIG_DIR", tmp_path):
        monkeypatch.setenv(f"YOLO_{name}", str(value))
    from ultralytics import YOLO

    def run_prediction(model, images, **options):
        onnx.save(model, path := tmp_path / "packed.onnx")
        return YOLO(path).predict(images, verbose=False, **options)

    return run_prediction


def match_boxes(boxes, expected, min_iou=0.97):
    """Assert that `boxes` has each confident detection of `expected`; return the index pairs."""
    confident = np.flatnonzero(expected.scores > 0.5)
    overlaps = compute_iou(expected.boxes[confident], np.asarray(boxes))
    assert len(confident) > 0 and overlaps.max(axis=1).min() > min_iou
    return overlaps.argmax(axis=1), confident


@pytest.mark.parametrize("variant", VARIANTS)
def test_input_is_converted(predict, variant):
    model, options = build_variant(**VARIANTS[variant])
    packed = append(model, packed=True, **options)
    onnx.checker.check_model(packed)
    expected = Detector(append(model, **options), threads=1)(IMAGES)
    results = [*predict(packed, IMAGES), *predict(packed, IMAGES[0])]
    for result, reference in zip(results, [*expected, expected[0]], strict=True):
        indices, confident = match_boxes(result.boxes.xyxy, reference)
        scores = result.boxes.conf.numpy()[indices]
        np.testing.assert_allclose(scores, reference.scores[confident], atol=0.02)
    for actual, reference in zip(Detector(packed, threads=1)(IMAGES), expected, strict=True):
        match_boxes(actual.boxes, reference)


@pytest.mark.parametrize("rect", [True, False])  # Ultralytics 8.4.190 behaves as with False.
def test_dynamic_batch_accepts_input_taller_than_network(predict, rect):
    model, options = build_variant(size=(256, 320), batch="batch")
    packed, detector = append(model, packed=True, **options), Detector(append(model, **options))
    for image in IMAGES:
        (result,) = predict(packed, image, rect=rect)
        match_boxes(result.boxes.xyxy, detector(image)[0], 0.9)


@pytest.mark.parametrize("variant", ["bgr", "uint8_channels_last"])
def test_detector_applies_rect_through_the_conversion(variant):
    model, options = build_variant(**VARIANTS[variant], rect=True)
    (actual,) = Detector(append(model, packed=True, **options), threads=1)(IMAGES[0])
    (expected,) = Detector(append(model, **options), threads=1)(IMAGES[0])
    match_boxes(actual.boxes, expected)


def test_prototypes_cover_input_of_another_size():
    builder = GraphBuilder((model := make_empty_model()).graph)
    features = builder.add_input("features", FLOAT, [1, 2, 8, 8])
    # An input of 16×32 lies in rows 8 to 24 of a network input of 32×32.
    transform, input_size = map(builder.to_tensor, ([[[1.0, 1, 1, 0, -8, 0]]], [16.0, 32.0]))
    restored = restore_feature_map(features, transform, (32, 32), input_size).value
    restored.dtype = FLOAT
    model.graph.outputs.append(restored)
    array = np.random.default_rng(0).random((1, 2, 8, 8), np.float32)
    (actual,) = make_session(ir.to_proto(model)).run(None, {"features": array})
    np.testing.assert_array_equal(actual, array[:, :, 2:6])


def test_inherited_metadata_does_not_configure_ultralytics(predict):
    model, options = build_variant()
    inherited = {"head": "RTDETRDecoder", "args": "not Python", "stride": "32.0", "device": "npu"}
    onnx.helper.set_model_props(model, inherited | {"license": "MIT"})
    packed = append(model, packed=True, **options)
    (result,) = predict(packed, IMAGES[0])
    match_boxes(result.boxes.xyxy, Detector(packed)(IMAGES[0])[0])
    metadata = {entry.key: entry.value for entry in packed.metadata_props}
    assert (metadata["license"], metadata["source.head"]) == ("MIT", "RTDETRDecoder")


def test_dynamic_size_accepts_imgsz(predict):
    image = demo.scene(1, (384, 512))[0]
    (result,) = predict(append(demo.MODEL, packed=True), image, imgsz=512)
    match_boxes(result.boxes.xyxy, Detector(append(demo.MODEL, image_size=(384, 512)))(image)[0])


def test_released_packed_model_keeps_its_input(monkeypatch):
    """Released files have no conversion and no `network_input` key."""
    model, options = build_variant(**VARIANTS["bgr"])
    monkeypatch.setattr(
        "prae_deploy.graph.passes.outputs.convert_input", lambda _ops, *arguments: arguments[:3]
    )
    released = append(model, packed=True, **options)
    (entry,) = (entry for entry in released.metadata_props if entry.key == METADATA_KEY)
    stored = json.loads(entry.value)
    assert not stored.pop("network_input") and not stored.pop("input_transform_name")
    entry.value = json.dumps(stored)
    (actual,), (expected,) = (Detector(x)(IMAGES[0]) for x in (released, append(model, **options)))
    np.testing.assert_array_equal(actual.boxes, expected.boxes)


@pytest.mark.parametrize(
    "outputs", [{"pixels": "bgr"}, {"original_coordinates": True}, {"target": "portable"}], ids=str
)
@pytest.mark.parametrize("variant", ["uint8_channels_last", "stretch"])
def test_other_output_options(variant, outputs):
    model, options = build_variant(**VARIANTS[variant])
    (actual,) = Detector(append(model, packed=True, **options, **outputs))(IMAGES[0])
    match_boxes(actual.boxes, Detector(append(model, **options, **outputs))(IMAGES[0])[0])


def test_calibration_and_evaluation(shapes, tmp_path):  # noqa: F811
    model, options = build_variant(**VARIANTS["stretch"])
    onnx.save(append(model, packed=True, **options), path := tmp_path / "packed.onnx")
    table = calibrate_model(path, shapes.annotations, threads=1)[0].table
    reports = []
    for packed in (False, True):
        onnx.save(append(model, packed=packed, calibration=table, **options), path)
        reports.append(shapes.evaluate_model(path))
    assert reports[1]["ap"] == pytest.approx(reports[0]["ap"], abs=1e-3) and reports[0]["ap"] > 0.5


def test_runner_maps_the_boxes_of_a_letterboxed_file():
    runner = ModelRunner(open_model(append(demo.MODEL, packed=True, resize="stretch")))
    image = np.pad(IMAGES[0], [(39, 40), (0, 0), (0, 0)], constant_values=114)
    result = runner.detect_image(image)
    detections, _ = result.network.postprocess(runner.metadata.spec)
    match_boxes(result.network.map_to_image(detections).boxes, result.detections)


def test_tensorrt_builds_the_conversion(rtx, tmp_path):  # noqa: F811
    model, options = build_variant(channels_last=True, **VARIANTS["stretch"])
    packed = append(model, packed=True, **options)
    (input_spec,) = build_engine(packed, tmp_path / "a.engine", fp16=True, plugin="none").inputs
    assert (input_spec.dtype, input_spec.shape) == (np.float32, (-1, 3, 320, 320))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("models/yolox_nano", {}),
        (
            "wild/ultraface_rfb320",
            {"mean": 127, "std": 128, "resize": "stretch", "background": "first"},
        ),
        ("models/yolo11n-pose", {"resize": "stretch"}),
        ("models/yolov8n-seg", {"resize": "stretch"}),
        ("models/yolov8n-seg", {"resize": "corner"}),
    ],
)
@pytest.mark.parametrize("is_batch_dynamic", [False, True])
def test_published_models(data, predict, name, options, is_batch_dynamic):
    model = onnx.load(data / f"{name}.onnx")
    if is_batch_dynamic:
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    image = cv2.imread(data / "coco/images/000000001000.jpg")
    # At this size the 240×320 model's letterbox has padding too, and resizes nothing.
    image = cv2.resize(image, (320, 200)) if "ultraface" in name else image
    (result,) = predict(append(model, packed=True, **options), image, retina_masks=True)
    (expected,) = Detector(append(model, **options))(image)
    indices, confident = match_boxes(result.boxes.xyxy, expected, 0.9)
    if "pose" in name:
        keypoints = expected.keypoints[confident, :, :2].clip(0, image.shape[1::-1])
        assert abs(result.keypoints.xy.numpy()[indices] - keypoints).mean() < 0.5
    if "seg" in name:
        masks, reference = result.masks.data.numpy()[indices] > 0, expected.masks[confident]
        assert (masks & reference).sum() > 0.95 * (masks | reference).sum()

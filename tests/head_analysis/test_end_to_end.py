"""Fusing the head does not change the detections, and `inspect` reports the analysis."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16
from typer.testing import CliRunner

from prae_deploy import Detector, PraeError, append, demo
from prae_deploy.cli import make_app
from prae_deploy.data.images import read_image
from tests.head_analysis import graphs
from tests.head_analysis.exporters import export_ultralytics
from tests.head_analysis.test_layouts import LAYOUTS

MODELS = ["yolov5n", "yolov5n-dynamic", "yolox_nano", "yolov8n", "yolov8n-int8", "yolov8n-seg"]
MODELS += ["yolo11n", "yolo11n-pose"]


def detect_images(model, images, **options):
    return Detector(append(model, **options), threads=1)(images)


def assert_same_detections(actual, expected, pixels=0.01, score=1e-4):
    """Rounding may swap detections with nearly equal scores, so each is matched by its box."""
    for one, other in zip(actual, expected, strict=True):
        assert len(one.scores) == len(other.scores) > 0
        keys = [
            np.column_stack([detections.boxes, 100 * detections.classes])
            for detections in (one, other)
        ]
        nearest = np.abs(keys[0][:, None] - keys[1]).max(axis=2).argmin(axis=1)
        np.testing.assert_allclose(keys[0], keys[1][nearest], atol=pixels)
        np.testing.assert_allclose(one.scores, other.scores, atol=score)
        if one.keypoints is not None:
            np.testing.assert_allclose(one.keypoints, other.keypoints[nearest], atol=pixels)
        if one.masks is not None:
            assert (one.masks != other.masks[nearest]).mean() < 1e-5


def make_scenes(count):
    return [demo.scene(seed)[0] for seed in range(count)]


@pytest.mark.parametrize("name", MODELS)
def test_real_model_detections_are_independent_of_fuse_head(data, name):
    path, images = data / "models" / f"{name}.onnx", sorted(data.glob("coco/**/*.jpg"))[:2]
    assert_same_detections(
        detect_images(path, images, rect=False),
        detect_images(path, images, rect=False, fuse_head=False),
    )


@pytest.mark.parametrize("target", ["any", "portable"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_detections_are_independent_of_fuse_head(name, target):
    build, hints, _, _ = LAYOUTS[name]
    model = ir.to_proto(build())
    images = list(np.random.default_rng(0).integers(0, 256, (2, 64, 96, 3), np.uint8))
    options = {"std": 255, "max_detections": 5, "max_candidates": 500} | hints
    expected = detect_images(model, images, fuse_head=False, **options)
    assert_same_detections(detect_images(model, images, target=target, **options), expected)


@pytest.mark.parametrize("fuse_head", [True, False])
@pytest.mark.parametrize("size", [(224, 416), (448, 288)])
def test_batched_detections_equal_single_image_detections(size, fuse_head):
    detector = Detector(append(demo.MODEL, image_size=size, fuse_head=fuse_head), threads=1)
    images = make_scenes(3)
    assert_same_detections(detector(images), [detector([image])[0] for image in images])


@pytest.mark.parametrize("fuse_head", [True, False])
def test_real_model_batch_matches_single_images_at_non_default_size(data, fuse_head):
    model = append(data / "models/yolov5n-dynamic.onnx", image_size=(352, 480), fuse_head=fuse_head)
    detector = Detector(model, threads=1)
    images = [read_image(path) for path in sorted(data.glob("coco/**/*.jpg"))[:3]]
    assert_same_detections(detector(images), [detector([image])[0] for image in images])


def test_external_weights_give_same_detections(tmp_path):
    path = tmp_path / "detector.onnx"
    onnx.save(onnx.load(demo.MODEL), path, save_as_external_data=True, size_threshold=0)
    assert_same_detections(
        detect_images(path, make_scenes(1)), detect_images(demo.MODEL, make_scenes(1))
    )


@pytest.mark.parametrize("fuse_head", [True, False])
def test_float16_model_matches_float32(fuse_head):
    half = convert_float_to_float16(onnx.load(demo.MODEL))
    actual = detect_images(half, make_scenes(1), fuse_head=fuse_head, score_threshold=0.6)
    assert_same_detections(
        actual, detect_images(demo.MODEL, make_scenes(1), score_threshold=0.6), pixels=1, score=0.02
    )


@pytest.mark.exporters
def test_inputs_and_metadata_are_kept():
    unfused = export_ultralytics("yolov8n-seg", dynamic=True)
    fused = append(unfused)
    assert list(fused.graph.input) == list(unfused.graph.input)
    assert all(entry in fused.metadata_props for entry in unfused.metadata_props)
    assert "Softmax" not in {node.op_type for node in fused.graph.node}
    dense = append(unfused, sparse_head=False)  # A sparse head has a Range of its own.
    assert not {"Softmax", "Range"} & {node.op_type for node in dense.graph.node}


def run_inspect(*arguments):
    return CliRunner().invoke(make_app(), ["inspect", *map(str, arguments)])


def test_inspect_prints_head_and_evidence():
    text = " ".join(run_inspect(demo.MODEL).output.split())
    assert "Head yolov5 Task detect Classes 5: " + ", ".join(demo.NAMES) in text
    assert "anchor decoding at strides 8, 16, 32 gives the graph's own output" in text
    assert "left to the graph" in run_inspect(demo.MODEL, "--no-fuse-head").output


def test_inspect_prints_settings_of_fused_model(tmp_path):
    onnx.save(append(demo.MODEL, iou_threshold=0.4), tmp_path / "fused.onnx")
    output = run_inspect(tmp_path / "fused.onnx").output
    assert "det_boxes" in output
    assert [line for line in output.splitlines() if "Setting" in line] == [
        "Setting   iou_threshold = 0.4"
    ]


def test_inspect_prints_outputs_before_error(tmp_path):
    ir.save(graphs.make_opaque((1, 8400, 85)), tmp_path / "model.onnx")
    result = run_inspect(tmp_path / "model.onnx")
    assert "[1,8400,85]" in result.output
    assert isinstance(result.exception, PraeError)


def test_inspect_escapes_class_names(tmp_path):
    names = repr(["[red]a", "\x1b[2J", "c"])
    ir.save(graphs.make_yolov8(metadata={"names": names}), tmp_path / "model.onnx")
    assert r"[red]a, \x1b[2J, c" in run_inspect(tmp_path / "model.onnx").output

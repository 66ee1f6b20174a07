"""Models with a frame input, in plain ONNX Runtime, against host preprocessing."""

import cv2
import numpy as np
import onnxruntime
import pytest

from prae_deploy import Detector, PraeError, append, demo
from prae_deploy.data.boxes import compute_iou
from prae_deploy.deploy.engine_build import build_engine
from prae_deploy.fitting.ensemble.fit import fit_ensemble
from tests.commands import run_cli
from tests.mocks import tensorrt as tensorrt_mock
from tests.tensorrt.fixtures import no_plugin, rtx  # noqa: F401

SIZES = (480, 640), (1080, 1920), (333, 257), (320, 320), (150, 200)
FRAMES = [cv2.resize(demo.scene(n)[0], size[::-1]) for n, size in enumerate(SIZES)]


def assert_same_boxes(boxes, expected):
    """Compare confident boxes only: rounding in Resize can move others across the threshold."""
    confident = expected[expected.scores > 0.5]
    assert len(confident) and compute_iou(confident.boxes, boxes).max(axis=1).min() > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pixels": "rgb", "resize": "corner"},
        {"target": "portable", "resize": "stretch", "mean": 9},
    ],
    ids=str,
)
def test_frames_of_any_size_match_host_preprocessing(options):
    options = {"pixels": "bgr"} | options
    model = append(demo.MODEL, **options)
    baseline = Detector(append(demo.MODEL, **options | {"pixels": None}))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for frame, actual, expected in zip(
        FRAMES, Detector(model)(FRAMES), baseline(FRAMES), strict=True
    ):
        pixels = frame if options["pixels"] == "bgr" else frame[..., ::-1]
        count, boxes, *_ = session.run(None, {"images": np.stack([pixels] * 2)})
        assert_same_boxes(boxes[1, : count[1, 0]], expected)
        np.testing.assert_allclose(actual.boxes, boxes[0, : count[0, 0]], atol=0.01)


def test_keypoints_and_masks_match_host_preprocessing(data):
    image = cv2.resize(cv2.imread(data / "coco/images/000000001000.jpg"), (1280, 960))
    for name, field in ("yolo11n-pose", "keypoints"), ("yolov8n-seg", "masks"):
        path = data / f"models/{name}.onnx"
        (actual,), (expected,) = (Detector(append(path, pixels=x))(image) for x in ("bgr", None))
        indices = compute_iou(expected.boxes[:3], actual.boxes).argmax(axis=1)
        error = abs(getattr(actual[indices], field) * 1.0 - getattr(expected[:3], field))
        assert error.mean() < (1 if field == "keypoints" else 1e-3)


def test_ensemble_accepts_frames(tmp_path):
    run_cli("demo", "--output", tmp_path)
    arguments = [demo.MODEL], tmp_path / "annotations.json", tmp_path / "images"
    frames, baseline = (
        Detector(fit_ensemble(*arguments, flip=True, pixels=x)[0]) for x in ("bgr", None)
    )
    assert_same_boxes(frames(FRAMES[1])[0].boxes, baseline(FRAMES[1])[0])


def test_sample_images_configure_model_with_frame_input(tmp_path):
    for seed in range(8):
        cv2.imwrite(tmp_path / f"{seed}.png", demo.scene(seed)[0])
    frames, baseline = (
        Detector(append(demo.MODEL, images=tmp_path, pixels=x)) for x in ("bgr", None)
    )
    assert_same_boxes(frames(FRAMES[1])[0].boxes, baseline(FRAMES[1])[0])


def test_fixed_frame_size_rejects_other_sizes():
    detector = Detector(append(demo.MODEL, pixels="bgr", frame_size=(480, 640)))
    assert_same_boxes(detector(FRAMES[0])[0].boxes, Detector(append(demo.MODEL))(FRAMES[0])[0])
    with pytest.raises(
        PraeError, match="is 1080×1920, and the model takes uint8 BGR frames of 480×640"
    ):
        detector(FRAMES[1])


def test_tensorrt_builds_fixed_frame_size(rtx, tmp_path):  # noqa: F811
    with pytest.raises(PraeError, match="--frame-size"):
        build_engine(append(demo.MODEL, pixels="bgr"), tmp_path / "a.engine")
    model = append(demo.MODEL, pixels="bgr", frame_size=(480, 640))
    (input_spec,) = build_engine(model, tmp_path / "a.engine", fp16=True, plugin="none").inputs
    assert (input_spec.dtype, input_spec.shape) == (np.uint8, (-1, 480, 640, 3))


def test_engine_receives_raw_frames(mock_tensorrt, tmp_path):
    model = append(demo.MODEL, pixels="rgb", frame_size=(480, 640))
    tensorrt_mock.write_plan(model, tmp_path / "a.engine", max_batch=2)
    (actual,), (expected,) = (Detector(x)(FRAMES[0]) for x in (tmp_path / "a.engine", model))
    assert_same_boxes(actual.boxes, expected)

"""`detect --labels` for masks and keypoints, checked against Ultralytics' label loader."""

import os

import cv2
import numpy as np
import onnx
import pytest

from prae_deploy import Detections, Detector, append
from prae_deploy.cli.detect.yolo_labels import format_labels
from prae_deploy.data.masks import LazyMasks
from prae_deploy.spec.letterbox import LetterboxTransform
from prae_deploy.spec.metadata import Preprocessing
from tests.commands import run_cli

SIZE = 32, 64


def make_detections(count):
    boxes = np.tile(np.float32([4, 2, 60, 30]), (count, 1))
    return Detections(boxes, np.ones(count, np.float32), np.arange(count, dtype=np.int32))


def fill_polygon(polygon, size):
    points = np.round(np.reshape(polygon, (-1, 2)) * size[::-1]).astype(np.int32)
    return cv2.fillPoly(np.zeros(size, np.uint8), [points], 1) > 0


def test_masks_are_written_as_polygons():
    expected = np.zeros((4, *SIZE), bool)
    expected[0, 5:20, 10:30] = True
    expected[1, 5:20, 10:30] = expected[1, 5:9, 32:40] = expected[1, 22:28, 10:14] = True
    expected[2, 7, 9] = True
    detections = make_detections(4)
    transform = LetterboxTransform.from_preprocessing((*SIZE, 3), Preprocessing(size=SIZE))
    logits = np.where(expected, np.float32(1), np.float32(-1))
    detections.lazy_masks = LazyMasks(
        np.eye(4, dtype=np.float32), logits, detections.boxes, transform, SIZE
    )
    rows = [np.float64(line.split()) for line in format_labels(detections, SIZE).splitlines()]
    assert [row[0] for row in rows] == [0, 1, 2]  # The empty mask has no polygon.
    for row, mask, bridge_pixels in zip(rows, expected, [0, 4, 0], strict=False):
        filled = fill_polygon(row[1:], SIZE)
        assert len(row) >= 7 and filled[mask].all() and filled[~mask].sum() <= bridge_pixels


@pytest.mark.parametrize(
    ("value_count", "expected"),
    [(3, "0.25 0.5 2 0.5 0.25 0 0 1 0"), (2, "0.25 0.5 0.5 0.25 0 1")],
)
def test_keypoints_follow_the_box(value_count, expected):
    detections = make_detections(1)
    keypoints = np.float32([[[16, 16, 0.9], [32, 8, 0.1], [-3, 40, 0.9]]])
    detections.keypoints = keypoints[..., :value_count]
    assert format_labels(detections, SIZE) == f"0 0.5 0.5 0.875 0.875 {expected}\n"
    assert format_labels(detections[:0], SIZE) == ""


@pytest.mark.parametrize("name", ["yolov8n-seg", "yolo11n-pose"])
def test_ultralytics_loads_the_labels(data, tmp_path, name):
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(tmp_path))
    from ultralytics.data.utils import verify_image_label

    onnx.save(append(data / "models" / f"{name}.onnx"), model := tmp_path / "fused.onnx")
    image = cv2.imread(min((data / "coco/images").iterdir()))
    cv2.imwrite(image_path := tmp_path / "a.png", image)
    assert run_cli("detect", model, image_path, "--labels", tmp_path, "--threads", 1).code == 0
    (expected,), is_pose = Detector(model, threads=1)(image), "pose" in name
    arguments = str(image_path), str(tmp_path / "a.txt"), "", is_pose, 80, 17 * is_pose, 3, False
    _, labels, size, polygons, keypoints, *_, message = verify_image_label(arguments)
    assert message == "" and labels[:, 0].tolist() == expected.classes.tolist() != []
    if is_pose:
        is_visible = keypoints[..., 2] == 2
        positions = (keypoints[..., :2] * size[::-1])[is_visible]
        assert is_visible.sum() > 5
        np.testing.assert_allclose(positions, expected.keypoints[is_visible][:, :2], atol=0.01)
    else:
        filled = np.array([fill_polygon(polygon, size) for polygon in polygons])
        assert (filled & expected.masks).sum() / (filled | expected.masks).sum() > 0.95

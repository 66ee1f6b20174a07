"""The speed suite's comparison with Ultralytics checks its results before it times them."""

import pytest

from benchmarks.speed_ultralytics import time_ultralytics
from benchmarks.workloads import BenchmarkData
from prae_deploy import PraeError
from prae_deploy.data.masks import LazyMasks
from prae_deploy.spec.letterbox import LetterboxTransform

pytestmark = pytest.mark.exporters


def select_model(directory, name):
    data = BenchmarkData(directory)
    data.extra_models, data.images = {name: data.extra_models[name]}, data.images[:2]
    return data


def test_section_produces_timings(data, monkeypatch):
    monkeypatch.setattr("prae_deploy.benchmark.timing.MIN_ROUNDS", 1)
    table = time_ultralytics(select_model(data, "yolo11n"), 0)
    assert [(row.name, len(row.timings)) for row in table.rows] == [
        ("yolo11n", 3),
        ("yolo11n, drawn", 3),
    ]


def test_wrong_masks_raise(data, monkeypatch):
    to_array = LazyMasks.to_array
    monkeypatch.setattr(LazyMasks, "to_array", lambda masks: ~to_array(masks))
    with pytest.raises(PraeError, match="mask IoU"):
        time_ultralytics(select_model(data, "yolov8n-seg"), 0)


def test_wrong_keypoints_raise(data, monkeypatch):
    monkeypatch.setattr(LetterboxTransform, "map_points_to_image", lambda _, points: points)
    with pytest.raises(PraeError, match="pixels apart"):
        time_ultralytics(select_model(data, "yolo11n-pose"), 0)

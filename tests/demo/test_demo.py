"""The demo detector, `demo` and `doctor`."""

import json

import numpy as np
import pytest

from prae_deploy import Detector, PraeError, demo
from prae_deploy.data.images import read_image
from prae_deploy.demo.run import run_demo
from prae_deploy.deploy import doctor
from prae_deploy.runtime.gpu import Gpu
from tests.reference import compute_iou
from tests.tensorrt.fixtures import make_fused_demo, run_python


def test_scenes_are_deterministic_with_boxes_in_bounds():
    for seed in range(5):
        image, boxes, classes = demo.scene(seed, (256, 400))
        assert np.array_equal(image, demo.scene(seed, (256, 400))[0]) and image.shape == (
            256,
            400,
            3,
        )
        assert (
            len(boxes) == len(classes) > 0
            and (boxes >= 0).all()
            and (boxes <= [400, 256] * 2).all()
        )


def test_demo_detector_meets_size_recall_and_precision_bounds():
    assert demo.MODEL.stat().st_size < 500_000
    detector, match_count, object_count, detection_count = (
        Detector(make_fused_demo(), threads=1),
        0,
        0,
        0,
    )
    for image, boxes, classes in map(demo.scene, range(100, 120)):
        (detections,) = detector(image)
        matches = (compute_iou(boxes, detections.boxes) > 0.5) & (
            classes[:, None] == detections.classes
        )
        match_count, object_count, detection_count = (
            match_count + matches.any(1).sum(),
            object_count + len(boxes),
            detection_count + len(detections),
        )
    assert match_count > 0.95 * object_count and match_count > 0.85 * detection_count


def test_demo_writes_outputs_and_is_idempotent(tmp_path):
    output = run_python("-m", "prae_deploy", "demo", "--output", tmp_path).stdout
    assert output.splitlines() == list(run_demo(tmp_path))
    assert read_image(tmp_path / "detections.jpg").shape == (480, 640, 3)
    coco = json.loads((tmp_path / "annotations.json").read_text())
    assert {image["file_name"] for image in coco["images"]} == {
        p.name for p in tmp_path.glob("images/*")
    }
    first = [label["bbox"] for label in coco["annotations"] if label["image_id"] == 1]
    np.testing.assert_allclose(np.array(first)[:, :2], demo.scene(0)[1][:, :2], atol=0.01)


def test_demo_rejects_directory_with_foreign_files(tmp_path):
    (tmp_path / "annotations.json").write_text("{}")
    with pytest.raises(PraeError, match="contains other files"):
        next(run_demo(tmp_path))


def test_doctor_reports_cpu_runtimes_and_plugin_path(plugins):
    output = run_python("-m", "prae_deploy", "doctor", PRAE_DEPLOY_PLUGIN_DIR=plugins).stdout
    lines = {line[:30].strip(): line[30:] for line in output.splitlines()}
    assert lines["NumPy arrays"] == lines["ONNX Runtime, CPU"] == "works"
    assert lines["libprae_tensorrt.so"] == str(plugins / "libprae_tensorrt.so")


def test_doctor_reports_remedy_for_missing_runtime(rtx, monkeypatch):
    monkeypatch.setattr(doctor, "find_gpus", list)
    steps = {runtime.name: runtime.next_step for runtime in doctor.check_runtimes()}
    assert "NVIDIA GPU" in steps["Engines with the plugin"]
    monkeypatch.setattr(doctor, "find_gpus", lambda: [Gpu("mock", "87")])
    steps = {runtime.name: runtime.next_step for runtime in doctor.check_runtimes()}
    assert "prae-deploy build-plugin" in steps["Engines with the plugin"]


def test_demo_does_not_overwrite_modified_files(tmp_path):
    list(run_demo(tmp_path))
    (tmp_path / "detector.onnx").write_text("modified")
    with pytest.raises(PraeError, match="other files"):
        list(run_demo(tmp_path))
    assert (tmp_path / "detector.onnx").read_text() == "modified"

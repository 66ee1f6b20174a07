"""`detect` with an unfused model, and its options that select classes, frames and files."""

import json
import shutil
from pathlib import Path

import cv2
import onnx
import pytest

from prae_deploy import append, demo
from tests.commands import run_cli
from tests.videos import SCENE, read_timestamps, write_video


@pytest.fixture(scope="module")
def model():
    return append(demo.MODEL)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "fused.onnx")
    cv2.imwrite("a.png", SCENE)


def detect_entries(*arguments):
    result = run_cli("detect", *arguments, "--threads", 1, "--json", "out.json")
    assert result.code == 0, result.err
    return json.loads(Path("out.json").read_text())


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--conf", 0.6, "--image-size", 288),
        ("--preset", "eval", "--classes", 1),
        ("--iou-threshold", 0.95, "--names", "names.txt"),
        ("--tile",),
    ],
    ids=str,
)
def test_unfused_model_equals_model_appended_with_same_flags(flags):
    Path("names.txt").write_text("v\nw\nx\ny\nz\n")
    assert run_cli("append", demo.MODEL, "-o", "appended.onnx", *flags).code == 0
    (expected,) = detect_entries("appended.onnx", "a.png")
    assert detect_entries(demo.MODEL, "a.png", *flags) == [expected] and expected["detections"]


def test_classes_filter_fused_model_by_name_or_index():
    rows = detect_entries("fused.onnx", "a.png")[0]["detections"]
    expected = [row for row in rows if row["class"] == rows[0]["class"]]
    assert 0 < len(expected) < len(rows)
    for key in rows[0]["name"], rows[0]["class"]:
        assert detect_entries("fused.onnx", "a.png", "--classes", key)[0]["detections"] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--conf", 0.5), "--conf cannot be changed on a fused model; use the detector's original"),
        (("--no-vote",), "--vote cannot be changed"),
        (("--classes", "zebra"), "no class named 'zebra'"),
        (("--classes", ","), "at least one class"),
        (("--classes", 1), "omits the class 1"),
        (("--frame-stride", 0), "--frame-stride"),
    ],
    ids=str,
)
def test_option_that_fused_model_cannot_apply_is_refused(flags, message):
    onnx.save(append(demo.MODEL, classes=[0]), "fused.onnx")
    result = run_cli("detect", "fused.onnx", "a.png", "--json", "out.json", *flags)
    assert result.code and message in result.err and not Path("out.json").exists()


def test_frame_stride_keeps_indices_and_times():
    write_video("clip.mp4", [SCENE] * 8)
    expected = detect_entries("fused.onnx", "clip.mp4")[::3]
    actual = detect_entries("fused.onnx", "clip.mp4", "--frame-stride", 3, "--draw", "out")
    assert actual == expected and [entry["frame"] for entry in actual] == [0, 3, 6]
    assert read_timestamps("out/clip.mp4") == pytest.approx([x["time"] for x in expected], abs=1e-3)


def test_second_run_skips_only_earlier_drawings():
    write_video("clip.mp4", [SCENE] * 2)
    first = detect_entries("fused.onnx", ".", "--draw", "out")
    assert detect_entries("fused.onnx", ".", "--draw", "out") == first
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.png", "clip.mp4"]

    shutil.copy("a.png", "out/own.png")
    images = {entry["image"] for entry in detect_entries("fused.onnx", ".", "--draw", "out")}
    assert images == {"a.png", "clip.mp4", "out/own.png"}

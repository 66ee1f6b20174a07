"""`detect` on video: exit codes, drawn videos, and results that survive failures and signals."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import onnx
import pytest

from prae_deploy import append, demo
from tests.commands import run_cli
from tests.videos import (
    SCENE,
    read_timestamps,
    read_with_opencv,
    serve_camera,
    serve_file,
    write_video,
)

DETECT = "detect", "--threads", "1", "fused.onnx"
COMMAND = sys.executable, "-B", "-m", "prae_deploy", *DETECT
OUTPUTS = "--json", "out.json", "--draw", "out"


@pytest.fixture(scope="module")
def model():
    return append(demo.MODEL, image_size=160)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "fused.onnx")
    write_video("clip.mp4", [SCENE] * 4)


def read_entries():
    return json.loads(Path("out.json").read_text())


def list_temporary_paths():
    return list(Path().rglob(".prae-*"))


@pytest.mark.parametrize(
    ("name", "frame_count", "exit_code"),
    [
        ("intact.mp4", 100, 0),
        ("intact.ts", 100, 0),
        ("damaged_start.mp4", 95, 1),
        ("damaged_middle.mp4", 95, 1),
        ("damaged_end.mp4", 91, 1),
        ("truncated.mkv", 90, 1),
        ("anamorphic.mp4", 10, 0),
        ("resolution_change.ts", 20, 0),
        ("variable_rate.mp4", 28, 0),
    ],
)
def test_edge_case_video_frame_count_and_exit_code(data, name, frame_count, exit_code):
    result = run_cli(*DETECT, data / "awkward/video" / name, *OUTPUTS)
    times = [entry["time"] for entry in read_entries() if "detections" in entry]
    assert (len(times), result.code) == (frame_count, exit_code)
    assert ("error" in read_entries()[-1]) == ("is incomplete" in result.err) == bool(exit_code)
    assert read_timestamps(Path("out", name).with_suffix(".mp4")) == pytest.approx(times)


@pytest.mark.parametrize("name", ["intact.mp4", "intact.ts"])
def test_video_over_http_yields_all_frames(data, name):
    with serve_file((data / "awkward/video" / name).read_bytes()) as url:
        result = run_cli(*DETECT, f"{url}/{name}")
    assert result.code == 0 and ": 100 frames" in result.out


def test_directory_videos_with_colliding_names_are_all_drawn():
    Path("in/day").mkdir(parents=True)
    for count, name in enumerate(["a.mp4", "a.ts", "day/a.mkv"], 2):
        write_video(f"in/{name}", [SCENE] * count)
    for _ in range(2):  # The second run replaces the first's outputs.
        assert run_cli(*DETECT, "in", "./in/a.ts", *OUTPUTS).code == 0
    counts = Counter(entry["image"] for entry in read_entries() if entry["detections"])
    assert counts == {"in/a.mp4": 2, "in/a.ts": 3, "in/day/a.mkv": 4}
    drawn = {str(path): len(read_with_opencv(path)) for path in Path("out").rglob("*.mp4")}
    assert drawn == {"out/a.mp4": 2, "out/a.ts.mp4": 3, "out/day/a.mp4": 4}
    assert "would replace" in run_cli(*DETECT, "in", "--draw", "in").err


def test_image_outputs_ignore_the_videos_of_a_directory(caplog):
    cv2.imwrite("a.png", SCENE)
    assert run_cli(*DETECT, ".", "--labels", "first").code == 0 and "are skipped" in caplog.text
    assert run_cli(*DETECT, ".", "--labels", "second", "--coco", "coco.json", *OUTPUTS).code == 0
    assert sorted(map(str, Path().rglob("*.txt"))) == ["first/a.txt", "second/a.txt"]
    assert len(read_entries()) == 5


@pytest.mark.parametrize(
    "options",
    [{"rate": Fraction(119167, 1000)}, {"milliseconds": [0, 33, 40, 900, 5000, 5017]}],
)
def test_drawn_video_is_h264_with_the_source_timestamps(options):
    write_video("a.mp4", [SCENE] * 6, **options)
    assert run_cli(*DETECT, "a.mp4", *OUTPUTS).code == 0
    assert read_timestamps("out/a.mp4") == pytest.approx(read_timestamps("a.mp4"), abs=1e-5)
    with av.open("out/a.mp4") as container:
        codec = container.streams.video[0].cctx
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")


def test_drawn_video_keeps_colours_at_odd_and_changing_sizes():
    colour = 40, 200, 90
    images = [np.full((*size, 3), colour, np.uint8) for size in [(63, 95), (40, 30)]]
    Path("a.mjpeg").write_bytes(b"".join(cv2.imencode(".jpg", x)[1].tobytes() for x in images))
    assert run_cli(*DETECT, "a.mjpeg", "--draw", "out", "--score-threshold", 1).code == 0
    with av.open("out/a.mp4") as container:
        first, second = (frame.to_ndarray(format="bgr24") for frame in container.decode())
    assert first.shape == (64, 96, 3) and second[:, :16].max() < 16
    np.testing.assert_allclose([first[32, 8], second[32, 48]], [colour] * 2, atol=5)


def test_failed_run_keeps_the_earlier_results():
    assert run_cli(*DETECT, "clip.mp4", *OUTPUTS).code == 0
    expected = read_entries()
    Path("invalid.mp4").write_text("not a video")
    with serve_camera() as url:
        for arguments, cause in [
            (["clip.mp4", "clpi.mp4"], "clpi.mp4 does not exist"),
            (["invalid.mp4"], "cannot open invalid.mp4"),
            ([f"{url}/mistyped"], "404"),
            (["clip.mp4", "--score-threshold", 0.1], "score_threshold"),
        ]:
            result = run_cli(*DETECT, *arguments, *OUTPUTS)
            assert result.code == 1 and cause in result.err and read_entries() == expected


@pytest.mark.parametrize("frame_count", [3, 60])  # The write fails on close, or while encoding.
def test_full_disk_during_draw_keeps_the_other_outputs(frame_count):
    noise = np.random.default_rng(0).integers(0, 256, (frame_count, 240, 320, 3), np.uint8)
    write_video("noise.avi", list(noise), codec="mpeg4")
    result = subprocess.run(
        [*COMMAND, "noise.avi", "clip.mp4", *OUTPUTS, "--score-threshold", "0.9"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and result.stderr.count("cannot write out/noise.mp4") == 1
    assert len(read_entries()) == frame_count + 4 and not Path("out/noise.mp4").exists()
    assert len(read_with_opencv("out/clip.mp4")) == 4 and not list_temporary_paths()


def test_full_disk_during_json_keeps_the_drawn_video():
    write_video("a.mp4", [SCENE] * 30)
    result = run_cli(*DETECT, "a.mp4", "--json", "/dev/full", "--draw", "out")
    assert result.code == 1 and result.err.count("cannot write /dev/full") == 1
    assert len(read_with_opencv("out/a.mp4")) == 30


@pytest.mark.parametrize("open_channel", [os.pipe, os.openpty])
def test_closed_standard_output_does_not_end_the_run(open_channel):
    cv2.imwrite("a.png", SCENE)
    reader, writer = open_channel()
    os.close(reader)
    with os.fdopen(writer, "wb") as channel:
        command = [*COMMAND, "a.png", "clip.mp4", *OUTPUTS]
        exit_code = subprocess.call(command, stdout=channel, stderr=channel)
    assert (exit_code, len(read_entries()), len(read_with_opencv("out/clip.mp4"))) == (0, 5, 4)
    assert not list_temporary_paths()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_commits_valid_files_without_credentials(number):
    with serve_camera() as url:
        sources = f"{url}/absent?key=hunter2", f"{url}/live?key=hunter2"
        with subprocess.Popen(
            [*COMMAND, *sources, *OUTPUTS],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
        ) as process:
            while process.poll() is None and not any(
                path.stat().st_size for path in Path().glob(".prae-*/out.json") if path.exists()
            ):
                time.sleep(0.02)
            process.send_signal(number)
            output = process.communicate()[0]
    (failure, *entries), (video,) = read_entries(), Path("out").iterdir()
    assert process.returncode == 128 + number and "stale frames dropped" in output
    assert "error" in failure and abs(len(entries) - len(read_with_opencv(video))) <= 1
    assert "hunter2" not in output + Path("out.json").read_text() + video.name
    assert not list_temporary_paths()


def test_image_job_does_not_import_av():
    cv2.imwrite("a.png", SCENE)
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "a.png", *OUTPUTS]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "cv2" in modules and "av" not in modules

"""The overwrite policy that all commands share."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import pytest

from prae_deploy import Detector, PraeError
from prae_deploy.data import files
from prae_deploy.demo.run import run_demo
from tests.commands import run_cli

LABELS = "--annotations annotations.json --images images"
COMMANDS = {
    "append detector.onnx -o {}": "new.onnx",
    "detect fused.onnx images/00.jpg --json {}": "new.json",
    "detect fused.onnx images/00.jpg --coco {}": "new.json",
    f"evaluate fused.onnx {LABELS} --json {{}}": "new.json",
    f"calibrate detector.onnx {LABELS} -o {{}}": "new.json",
    f"calibrate detector.onnx {LABELS} -o table.json --plot {{}}": "new.pdf",
    f"ensemble detector.onnx --flip {LABELS} -o {{}}": "new.onnx",
    "benchmark fused.onnx --seconds 0 --json {}": "new.json",
    "benchmark fused.onnx --seconds 0 --plot {}": "new.svg",
}


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    list(run_demo(directory := tmp_path_factory.mktemp("outputs")))
    return directory


@pytest.fixture(autouse=True)
def working_directory(demo_directory, tmp_path, monkeypatch):
    shutil.copytree(demo_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("command", "name"), COMMANDS.items())
def test_only_previous_output_is_replaced_and_mode_is_preserved(command, name):
    arguments, output = command.format(name).split(), Path(name)
    for foreign_path in ("images/01.jpg", "annotations.json", "detector.onnx"):
        shutil.copy(foreign_path, output)
        result = run_cli(*arguments)
        assert result.code == 1 and f"would replace {name}" in result.err
        assert output.read_bytes() == Path(foreign_path).read_bytes()
    output.unlink()
    assert run_cli(*arguments).code == 0
    output.chmod(0o640)
    first = output.stat()
    assert run_cli(*arguments).code == 0
    assert output.stat().st_ino != first.st_ino and output.stat().st_mode == first.st_mode


@pytest.mark.parametrize(("command", "name"), COMMANDS.items())
def test_unwritable_output_is_rejected_before_model_loading(command, name, monkeypatch):
    monkeypatch.setattr("onnx.load", None)  # Any work would now raise a TypeError.
    monkeypatch.setattr("prae_deploy.graph.io.list_model_files", lambda path: [path])
    result = run_cli(*command.format(f"/proc/{name}").split())
    assert result.code == 1 and f"cannot write /proc/{name}" in result.err


@pytest.mark.parametrize("indent", [None, 1, 2])
@pytest.mark.parametrize(
    ("file_type", "document"),
    [
        ("RESULTS", [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.9}]),
        ("REPORT", [{"image": "a.jpg", "detections": [{"box": [1, 2, 3, 4]}]}] * 2),
        ("REPORT", {"model": "a.onnx", "ap": 0.3}),
        ("REPORT", {"machine": {"CPU": "x86"}}),
        (
            "CALIBRATION_TABLE",
            {"format_version": 1, "method": "monotone", "knots": [[0, 0], [1, 1]]},
        ),
    ],
)
def test_foreign_json_with_the_same_keys_is_not_replaced(file_type, document, indent):
    Path("foreign.json").write_text(json.dumps(document, indent=indent) + "\n")
    with pytest.raises(PraeError, match="would replace"):
        files.check_output("foreign.json", getattr(files, file_type))


def test_archive_that_contains_an_output_is_not_replaced():
    Path("plot.svg").write_text(f"<?xml?>{files.PLOT_MARKER}")
    with tarfile.open("backup.tar", "w") as archive:
        archive.add("plot.svg")
        archive.add("fused.onnx")
    for file_type in files.FUSED_MODEL, files.PLOT:
        with pytest.raises(PraeError, match="would replace"):
            files.check_output("backup.tar", file_type)


def test_glob_after_json_flag_does_not_overwrite_first_image():
    before = Path("images/00.jpg").read_bytes()
    assert run_cli("detect", "fused.onnx", "--json", "images/00.jpg", "images/01.jpg").code == 1
    assert Path("images/00.jpg").read_bytes() == before


def test_draw_replaces_only_unmodified_previous_drawings():
    shutil.copy("images/05.jpg", "01.jpg")
    result = run_cli("detect", "fused.onnx", "images", "--draw", ".")
    assert result.code == 1 and "01.jpg" in result.err and not Path("00.jpg").exists()
    assert Path("01.jpg").read_bytes() == Path("images/05.jpg").read_bytes()

    arguments = "detect", "fused.onnx", "images/00.jpg", "--draw", "out", "--json", "out/found.json"
    assert run_cli(*arguments).code == run_cli(*arguments).code == 0
    cv2.imwrite("out/00.jpg", cv2.imread("out/00.jpg")[:100])  # The user's edit of it.
    assert run_cli(*arguments).code == 1


@pytest.mark.parametrize("mode", ["a", "w"])
def test_redirected_stdout_preserves_existing_content(mode):
    command = [
        "-m",
        "prae_deploy",
        "detect",
        "fused.onnx",
        "images/00.jpg",
        "--json",
        "/dev/stdout",
    ]
    with Path("log").open(mode) as log:
        print("earlier", file=log, flush=True)
        subprocess.run([sys.executable, *command], stdout=log, check=True)
    earlier, _, text = Path("log").read_text().partition("\n")
    assert earlier == "earlier" and json.loads(text)[0]["detections"]


def test_fifo_is_written_in_place():
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(Path("pipe").read_bytes)
        assert run_cli("append", "detector.onnx", "-o", "pipe").code == 0
    Path("received.onnx").write_bytes(received.result())
    assert Path("pipe").is_fifo() and Detector("received.onnx").card.num_classes == 5


def test_symlink_is_preserved_and_read_only_file_is_rejected(monkeypatch):
    Path("link.onnx").symlink_to("fused.onnx")
    assert run_cli("append", "detector.onnx", "-o", "link.onnx", "--preset", "eval").code == 0
    assert Path("link.onnx").is_symlink() and Detector("fused.onnx").card.settings.multi_label
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write anything.
    with pytest.raises(PraeError, match="read-only"):
        files.check_output("fused.onnx", files.FUSED_MODEL)


@pytest.mark.parametrize(
    ("name", "file_type"),
    [
        ("fused-1.onnx", "FUSED_MODEL"),
        ("table-1.json", "CALIBRATION_TABLE"),
        ("detections-1.json", "REPORT"),
    ],
)
def test_stored_outputs_are_recognized_as_replaceable(name, file_type):
    stored = Path(__file__).parents[1] / "stored" / name
    assert files.check_output(stored, getattr(files, file_type)) == stored

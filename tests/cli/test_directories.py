"""Every image in a source directory is processed or reported as an error."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from prae_deploy import demo
from prae_deploy.data.images import to_image
from tests.commands import run_cli
from tests.evaluation.shapes import write_fused_model

IMAGE = demo.scene(0)[0]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_fused_model(Path("fused.onnx"))
    Path("in").mkdir()
    cv2.imwrite("in/a.jpg", IMAGE)


def run_detect(*options, directory="in"):
    result = run_cli("detect", "fused.onnx", directory, "--json", "found.json", *options)
    records = json.loads(Path("found.json").read_text())
    return result, {
        Path(record["image"]).relative_to(directory).as_posix(): record for record in records
    }


def test_images_are_detected_regardless_of_suffix():
    for name in ("b.jfif", "no ending", "c.jpg_large"):
        shutil.copy("in/a.jpg", f"in/{name}")
    Image.fromarray(IMAGE[..., ::-1]).save("in/d.gif")
    Path("in/e.heic").write_bytes(b"\0\0\0\x18ftypheic")
    Path("in/a.txt").write_text("0 0.5 0.5 0.1 0.1")
    result, records = run_detect("--draw", "out")
    assert result.code == 1 and "e.heic" in result.err and "error" in records.pop("e.heic")
    assert len(records) == len(list(Path("out").iterdir())) == 5
    assert all(len(record["detections"]) > 5 for record in records.values())


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pil_image_has_the_orientation_of_its_file(orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(IMAGE[:48, :64]).save(f"a{suffix}", exif=exif)
    with Image.open(f"a{suffix}") as image:
        actual = to_image(image)
    assert actual.shape[:2] == ((48, 64) if orientation < 5 else (64, 48))
    np.testing.assert_array_equal(actual, to_image(f"a{suffix}"))


def test_directory_symlinks_are_followed_without_cycles():
    shutil.copytree("in", "elsewhere")
    Path("in/linked").symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../in")
    result, records = run_detect()
    assert result.code == 0 and list(records) == ["a.jpg", "linked/a.jpg"]


def test_unlistable_directories_are_reported(monkeypatch):
    def list_directory(path, original=Path.iterdir):  # Root may list anything.
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return original(path)

    Path("in/locked").mkdir()
    Path("in/unmounted").symlink_to("/no such disk")
    monkeypatch.setattr(Path, "iterdir", list_directory)
    result, records = run_detect()
    assert result.code == 1 and ["error" in record for record in records.values()] == [
        False,
        True,
        True,
    ]


def test_unencodable_drawing_falls_back_to_png():
    Image.fromarray(IMAGE[:16, :16]).save("in/b.jp2")
    result, records = run_detect("--draw", "out")
    assert result.code == 0 and len(records) == 2
    assert cv2.imread("out/b.jp2.png").shape == (16, 16, 3)


def test_edge_case_images_are_processed_or_reported(data):
    result, records = run_detect("--draw", "out", directory=data / "awkward/images")
    failed = {name for name, record in records.items() if "error" in record}
    assert (result.code, len(records), failed) == (1, 5, {"a.heic", "exif6.avif"})
    result, records = run_detect("--draw", "more", directory=data / "awkward/unencodable")
    assert result.code == 0 and len(records) == len(list(Path("more").iterdir())) == 3

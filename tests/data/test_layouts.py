"""Directory layouts of labelling tools: each image gets its own labels, or a refusal."""

import json

import cv2
import numpy as np
import pytest

from prae_deploy import PraeError, demo
from prae_deploy.data.formats import read_dataset
from prae_deploy.data.formats.results import read_results
from tests import commands

CAMERAS = {"a": 10, "b": 30}  # Each has a frame of the same name, with a box at this x.
BOX = "<xmin>{}</xmin><ymin>0</ymin><xmax>50</xmax><ymax>9</ymax>"
VOC = f"<annotation><object><name>cat</name><bndbox>{BOX}</bndbox></object></annotation>"


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def root(tmp_path):
    for camera, x in CAMERAS.items():
        write_text(tmp_path / "xml" / camera / "0.xml", VOC.format(x + 1))
        write_text(tmp_path / "Labels" / camera / "0.txt", f"0 {x / 100 + 0.1} 0.5 0.2 0.2")
        cv2.imwrite(
            write_text(tmp_path / "Images" / camera / "0.png", ""), np.zeros((100, 100), "u1")
        )
    coco = {
        "images": [
            {"id": x, "file_name": f"C:\\set\\{name}\\0.png"} for name, x in CAMERAS.items()
        ],
        "annotations": [{"image_id": x, "category_id": 0, "bbox": [x, 0, 9, 9]} for x in (10, 30)],
        "categories": [{"id": 0, "name": "cat"}],
    }
    write_text(tmp_path / "coco.json", json.dumps(coco))
    write_text(tmp_path / "data.yaml", "nc: 1\nval: val.txt\n")
    write_text(tmp_path / "val.txt", "data/Images/a/0.png\ndata/Images/b/0.png\n")
    return tmp_path


@pytest.mark.parametrize("annotations", ["xml", "coco.json", "Labels", ".", "data.yaml"])
def test_frames_of_one_name_in_several_directories(root, annotations):
    images = None if annotations in (".", "data.yaml") else root / "Images"
    samples = read_dataset(root / annotations, images).samples
    x_by_camera = {
        sample.path.parent.name: sample.get_ground_truth((100, 100)).boxes[0, 0]
        for sample in samples
    }
    assert x_by_camera == pytest.approx(CAMERAS)


@pytest.mark.parametrize("annotations", ["xml", "coco.json"])
def test_two_sets_of_labels_never_share_an_image(root, annotations):
    with pytest.raises(PraeError, match=r"both .* resolve to"):
        read_dataset(root / annotations, root / "Images/a")


def test_a_repeated_stem_is_refused_as_image_id(root):
    row = {"image_id": 0, "category_id": 0, "bbox": [0, 0, 1, 1], "score": 1}
    with pytest.raises(PraeError, match="share a name"):
        read_results(write_text(root / "results.json", json.dumps([row])), read_dataset(root))


@pytest.mark.parametrize("name", ["Classes.txt", "obj.names", "Labels/classes.txt"])
def test_lists_of_class_names(root, name):
    write_text(root / name, "cat\ndog\n")
    assert read_dataset(root / "Labels", root / "Images").names == ("cat", "dog")


def test_a_directory_of_both_formats_is_refused(root):
    for stem in "123":
        write_text(root / f"xml/a/{stem}.txt", "0 0.5 0.5 0.1 0.1")
    with pytest.raises(PraeError, match="mixes"):
        read_dataset(root / "xml", root / "Images")


@pytest.mark.parametrize(
    "command",
    [
        "evaluate --json Labels/a/0.txt",
        "evaluate --json Images/a/0.png",
        "calibrate -o xml/a/0.xml",
        "calibrate -o Images/a/0.json",
        "ensemble --flip -o Images/b/0.png",
    ],
)
def test_labels_and_images_are_never_replaced(root, monkeypatch, command):
    monkeypatch.chdir(root)
    outcome = commands.run_cli(
        *command.split(), demo.MODEL, "--annotations", "xml", "--images", "Images"
    )
    assert outcome.code == 1 and "would replace" in outcome.err

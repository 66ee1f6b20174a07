"""Images of one file name in several directories get their own labels and results."""

import json
import shutil
from pathlib import Path

import cv2
import pytest

from prae_deploy import PraeError, demo
from prae_deploy.data.formats import read_dataset
from prae_deploy.data.formats.results import read_results
from prae_deploy.data.image_matching import match_images
from prae_deploy.data.images import write_image
from prae_deploy.evaluation.evaluate import evaluate_model
from tests.commands import run_cli
from tests.evaluation.scenes import compute_coco_stats, write_json
from tests.evaluation.shapes import to_xywh, write_fused_model

SPLITS = {"train": range(4), "val": range(4, 7)}  # Seeds. Each split numbers its images from 0.
HEIGHT, WIDTH = 320, 400
VOC_OBJECT = (
    "<object><name>{}</name>"
    "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
)


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_split(root, split):
    """Write the images and their labels in every format."""
    images, annotations = [], []
    for index, seed in enumerate(SPLITS[split]):
        image, boxes, classes = demo.scene(seed, (HEIGHT, WIDTH))
        (root / "images" / split).mkdir(parents=True, exist_ok=True)
        write_image(root / f"images/{split}/{index}.png", image)
        images.append({"id": seed, "file_name": f"{split}/{index}.png"})
        yolo, voc = "", ""
        for box, category in zip(boxes.tolist(), classes.tolist(), strict=True):
            x, y, w, h = bbox = to_xywh(*box)
            ids = {"id": len(annotations) + 1, "image_id": seed, "category_id": category}
            annotations.append(ids | {"bbox": bbox, "area": w * h, "iscrowd": 0})
            yolo += f"{category} {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} "
            yolo += f"{w / WIDTH} {h / HEIGHT}\n"
            voc += VOC_OBJECT.format(demo.NAMES[category], x + 1, y + 1, x + w, y + h)
        write_text(root / f"labels/{split}/{index}.txt", yolo)
        write_text(root / f"xml/{split}/{index}.xml", f"<annotation>{voc}</annotation>")
    categories = [{"id": index, "name": name} for index, name in enumerate(demo.NAMES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    write_json(root / f"{split}.json", document)
    flat = [image | {"file_name": Path(image["file_name"]).name} for image in images]
    write_json(root / f"{split}_flat.json", document | {"images": flat})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("splits")
    for split in SPLITS:
        write_split(root, split)
    write_text(root / "labels/classes.txt", "\n".join(demo.NAMES))
    write_text(root / "data.yaml", f"val: images/val\nnames: {list(demo.NAMES)}")
    write_fused_model(root / "fused.onnx")
    for name, source in {"all": "images", "train": "images/train", "val": "images/val"}.items():
        assert run_detect(root, source, "--json", root / f"{name}_results.json").code == 0
    return root


def run_detect(root, source, *options):
    return run_cli("detect", root / "fused.onnx", root / source, "--threads", 1, *options)


def relocate_results(root, name, prefix, output_directory):
    """The results as if `detect` had run on another machine."""
    entries = json.loads((root / name).read_text())
    for entry in entries:
        entry["image"] = entry["image"].replace(str(root), prefix)
    return write_json(output_directory / name, entries)


def read_val_rows(root):
    """COCO's rows from a run on `val` alone."""
    entries = json.loads((root / "val_results.json").read_text())
    return [
        {"image_id": id, "category_id": x["class"], "bbox": to_xywh(*x["box"]), "score": x["score"]}
        for id, entry in zip(SPLITS["val"], entries, strict=True)
        for x in entry["detections"]
    ]


def compute_val_ap(root, rows):
    return compute_coco_stats(json.loads((root / "val.json").read_text()), rows)[0]


VAL_LABELS = [
    ("val.json", "images"),
    ("val.json", None),
    ("val_flat.json", "images/val"),
    ("data.yaml", None),
    ("labels/val", "images/val"),
    ("xml/val", "images/val"),
]


@pytest.mark.parametrize("prefix", [None, "/another/machine", "D:\\sets", "relative"])
@pytest.mark.parametrize(("annotations", "images"), VAL_LABELS)
def test_results_of_another_split_do_not_change_ap(root, tmp_path, annotations, images, prefix):
    labels = root / annotations, images and root / images
    rows = read_val_rows(root)
    results = relocate_results(root, "all_results.json", prefix or str(root), tmp_path)
    report = evaluate_model(results, *labels)
    assert report["ap"] == pytest.approx(compute_val_ap(root, rows), abs=1e-3)
    assert report["detections"] == len(rows)
    assert "4 images without labels" in " ".join(report["notes"])


@pytest.mark.parametrize(
    ("annotations", "images", "prefix"),
    [(*labels, None) for labels in VAL_LABELS] + [("data.yaml", None, "/another/machine")],
)
def test_results_of_only_another_split_are_refused(root, tmp_path, annotations, images, prefix):
    results = relocate_results(root, "train_results.json", prefix or str(root), tmp_path)
    with pytest.raises(PraeError, match=r"train/0.png has the name of .*val/0.png, but is a diff"):
        evaluate_model(results, root / annotations, images and root / images)


def test_labels_that_fit_either_split_are_refused(root, tmp_path):
    message = "train/0.png and .*val/0.png match the labelled image"
    with pytest.raises(PraeError, match=message):
        evaluate_model(root / "all_results.json", root / "val_flat.json")
    options = "--coco", tmp_path / "coco.json", "--annotations", root / "val_flat.json"
    outcome = run_detect(root, "images", *options)
    assert outcome.code == 1 and "val/0.png match the labelled image" in outcome.err


def test_coco_output_has_only_the_labelled_split(root, tmp_path):
    output = tmp_path / "coco.json"
    outcome = run_detect(root, "images", "--coco", output, "--annotations", root / "val.json")
    assert outcome.code == 0 and "lack 4 of the images" in outcome.err
    rows, expected = json.loads(output.read_text()), read_val_rows(root)
    assert len(rows) == len(expected)
    assert compute_val_ap(root, rows) == pytest.approx(compute_val_ap(root, expected), abs=1e-3)


@pytest.mark.parametrize("annotations", ["labels", "xml"])
def test_repeated_stems_are_evaluated_from_both_result_formats(root, tmp_path, annotations):
    labels, output = (root / annotations, root / "images"), tmp_path / "coco.json"
    assert run_detect(root, "images", "--coco", output, "--annotations", labels[0]).code == 0
    assert {"train/0.png", "val/0.png", "3"} < {
        x["image_id"] for x in json.loads(output.read_text())
    }
    expected = evaluate_model(root / "fused.onnx", *labels, threads=1)["f1"]
    for results in (output, root / "all_results.json"):
        assert evaluate_model(results, *labels)["f1"] == pytest.approx(expected) and expected > 0.8


@pytest.mark.parametrize("duplicate", [shutil.copytree, lambda source, to: to.symlink_to(source)])
def test_copies_and_links_match_by_content(root, tmp_path, duplicate):
    duplicate(root / "images/train", tmp_path / "a")
    duplicate(root / "images/val", tmp_path / "b")
    paths = [tmp_path / "a/0.png", tmp_path / "b/0.png", tmp_path / "b/1.png"]
    assert match_images(paths, [root / f"images/val/{n}.png" for n in range(3)]) == {1: 0, 2: 1}


@pytest.mark.parametrize(
    ("paths", "labelled", "expected"),
    [
        ("x/0 x/1", "val/1 val/0", {0: 1, 1: 0}),
        ("x/0 y/1", "0 1", {0: 0, 1: 1}),
        ("train/0 train/1 val/0", "val/0 val/1", {2: 0}),
        ("a/0 a/2", "a/0 b/0 b/2", {0: 0}),
        ("a/0 c/0", "a/0 b/0", {0: 0}),
        ("0 a/0", "a/0 0", {0: 1, 1: 0}),
        ("train/images/0 val/images/0", "val/images/0", {1: 0}),
        ("cafe\u0301", "caf\u00e9", {0: 0}),
    ],
)
def test_paths_of_another_machine_match_by_suffix(tmp_path, paths, labelled, expected):
    paths = [f"/another/machine/{name}.jpg" for name in paths.split()]
    assert match_images(paths, [tmp_path / f"{name}.jpg" for name in labelled.split()]) == expected


def test_a_path_that_matches_two_labelled_images_is_refused(tmp_path):
    with pytest.raises(PraeError, match=r"0.jpg matches both .*a/0.jpg and .*b/0.jpg"):
        match_images(["0.jpg"], [tmp_path / "a/0.jpg", tmp_path / "b/0.jpg"])


def test_coco_labels_never_take_the_images_of_another_split(root, tmp_path):
    with pytest.raises(PraeError, match=r"val/0.png is in a directory val, unlike .*train/0.png"):
        read_dataset(root / "val.json", root / "images/train")
    shutil.copytree(root / "images/train", tmp_path / "train")
    document = json.loads((root / "val.json").read_text())
    document["images"][0]["file_name"] = "train/3.png"
    with pytest.raises(PraeError, match=r"val/1.png is in a directory val, unlike"):
        read_dataset(write_json(tmp_path / "mixed.json", document), tmp_path / "train")


def test_voc_labels_never_take_the_image_of_another_split(root, tmp_path):
    shutil.copytree(root / "xml/val", tmp_path / "val")
    shutil.copy(root / "xml/val/0.xml", tmp_path / "val/3.xml")  # Only train has an image 3.
    samples = read_dataset(tmp_path, root / "images").samples
    assert {sample.path.parent.name for sample in samples} == {"val"}


def test_a_number_that_matches_two_padded_ids_is_refused(root, tmp_path):
    document = json.loads((root / "val.json").read_text())
    document["images"] += [{"id": id, "file_name": f"{id}.png"} for id in ("042", "0042")]
    row = {"image_id": 42, "category_id": 0, "bbox": [0, 0, 1, 1], "score": 1}
    dataset = read_dataset(write_json(tmp_path / "labels.json", document))
    with pytest.raises(PraeError, match=r"image_id 42 .* is ambiguous"):
        read_results(write_json(tmp_path / "results.json", [row]), dataset)


def test_coco_refuses_label_directory_for_two_image_directories(tmp_path):
    for split in "train", "val":
        (tmp_path / "images" / split).mkdir(parents=True)
        cv2.imwrite(tmp_path / "images" / split / "00.jpg", demo.scene(len(split))[0])
    (labels := tmp_path / "labels" / "val").mkdir(parents=True)
    (labels / "00.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    sources = tmp_path / "images/train", tmp_path / "images/val"
    options = "--coco", tmp_path / "out.json", "--annotations", labels
    outcome = run_cli("detect", write_fused_model(tmp_path / "fused.onnx"), *sources, *options)
    assert outcome.code == 1 and "give one directory of images" in outcome.err

"""Crowds, large images, missing images and assumed class orders."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest

import prae_deploy
from prae_deploy import demo
from prae_deploy.data.formats import read_dataset
from tests.commands import run_cli
from tests.evaluation.scenes import write_json

CORNERS = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"


def write_crowd(directory, count, **image):
    rows = [
        {"image_id": 1, "category_id": 1, "bbox": [40 * (n % 100), 40 * (n // 100), 33, 33]}
        for n in range(count)
    ]
    truth = {"images": [{"id": 1, "file_name": "a.jpg"} | image], "annotations": rows}
    truth["categories"] = [{"id": 1, "name": "person"}]
    results = [row | {"score": 0.9 - n / 1e5} for n, row in enumerate(rows)]
    return write_json(directory / "results.json", results), write_json(
        directory / "truth.json", truth
    )


def measure_peak_megabytes(*arguments):
    """The larger of the peak resident memory and the peak traced allocation."""
    script = """
import sys, tracemalloc, re, pathlib
from prae_deploy.cli import main
tracemalloc.start()
try:
    main()
finally:
    resident = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
    print(max(int(resident) >> 10, tracemalloc.get_traced_memory()[1] >> 20))
"""
    output = subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)])
    return int(output.split()[-1])


def test_ap_is_100_for_perfect_detections_above_coco_limit(tmp_path):
    results, truth = write_crowd(tmp_path, 400)
    outcome = run_cli("evaluate", results, "--annotations", truth)
    assert "AP 100.00" in outcome.out and "counts every detection" in outcome.err


def test_10000_boxes_use_under_1_gb(tmp_path):
    results, truth = write_crowd(tmp_path, 10_000)
    assert measure_peak_megabytes("evaluate", results, "--annotations", truth) < 1000


def test_masks_of_48_megapixel_image_use_under_1_gb(data, tmp_path):
    image = cv2.imread(data / "coco/images/000000001000.jpg")
    cv2.imwrite(tmp_path / "a.jpg", cv2.resize(image, (8000, 6000)))
    _, truth = write_crowd(tmp_path, 1)
    document = json.loads(truth.read_text())
    document["annotations"][0]["segmentation"] = [[0, 0, 3000, 0, 0, 3000]]
    model = data / "models/yolov8n-seg.onnx"
    assert (
        measure_peak_megabytes("evaluate", model, "--annotations", write_json(truth, document))
        < 1000
    )


@pytest.mark.parametrize("annotations", ["data.yaml", "labels"])
def test_labels_without_their_image_are_reported(shapes, tmp_path, annotations):
    for directory in ("images", "labels"):
        (tmp_path / directory).mkdir()
    shutil.copy(shapes.paths[0], tmp_path / "images")
    for name in ("1.txt", "2.txt"):
        (tmp_path / "labels" / name).write_text("0 0.5 0.5 0.1 0.1")
    (tmp_path / "labels/readme.txt").write_text("No labels in here.")
    (tmp_path / "data.yaml").write_text(f"val: images\nnames: {list(demo.NAMES)}")
    options = "--annotations", tmp_path / annotations, "--images", tmp_path / "images"
    outcome = run_cli("evaluate", demo.MODEL, *options)
    assert outcome.code == 1 and "2.txt is not found" in outcome.err and "readme" not in outcome.err


def test_two_value_keypoints_are_missing_at_the_origin_or_if_negative(shapes, tmp_path):
    (tmp_path / "1.txt").write_text("0 0.5 0.5 1 1  0 0  -1 -1  0.5 -1  0.5 0.5  0 0.5")
    objects = read_dataset(tmp_path, shapes.directory, (5, 2)).samples[0].ground_truth
    assert objects.keypoints[0][:, 2].tolist() == [0, 0, 0, 1, 1]


@pytest.fixture(scope="module")
def unnamed_model(tmp_path_factory):
    model = onnx.load(demo.MODEL)
    model.metadata_props.remove(
        next(entry for entry in model.metadata_props if entry.key == "names")
    )
    onnx.save(model, path := tmp_path_factory.mktemp("nameless") / "nameless.onnx")
    return path


def write_voc(shapes, directory, get_name=lambda label: demo.NAMES[label["category_id"] - 10]):
    for image in shapes.ground_truth["images"]:
        objects = [
            f"<object><name>{get_name(label)}</name>"
            f"<bndbox>{CORNERS.format(x + 1, y + 1, x + w, y + h)}</bndbox></object>"
            for label in shapes.ground_truth["annotations"]
            for x, y, w, h in [label["bbox"]]
            if label["image_id"] == image["id"]
        ]
        (directory / f"{image['id']}.xml").write_text(
            f"<annotation>{''.join(objects)}</annotation>"
        )
    return directory


def test_assumed_class_order_is_corrected(shapes, unnamed_model, tmp_path):
    expected, labels = shapes.evaluate_model(demo.MODEL), write_voc(shapes, tmp_path)
    rows = shapes.make_results(prae_deploy.append(demo.MODEL))
    rows = [row | {"category_id": row["category_id"] - 10} for row in rows]
    for source in (write_json(tmp_path / "results.json", rows), unnamed_model):
        report = shapes.evaluate_model(source, annotations=labels)
        assert report["f1"] == pytest.approx(expected["f1"])
        assert "4 is heart" in " ".join(report["notes"])
    assert report["ap"] == pytest.approx(expected["ap"])  # So VOC's corners are right too.

    shapes.run_cli("calibrate", unnamed_model, "-o", tmp_path / "table.json", annotations=labels)
    assert json.loads((tmp_path / "table.json").read_text())["fitted_on"]["f1"] > 0.9
    shapes.run_cli(
        "ensemble", unnamed_model, "--flip", "-o", tmp_path / "e.onnx", annotations=labels
    )
    assert prae_deploy.Detector(tmp_path / "e.onnx").card.names == demo.NAMES


def test_class_order_inconsistent_with_detections_is_rejected(shapes, unnamed_model, tmp_path):
    rng = np.random.default_rng(0)
    labels = write_voc(shapes, tmp_path, lambda _: rng.choice(demo.NAMES))
    assert "--names" in shapes.run_cli("evaluate", unnamed_model, annotations=labels, code=1)

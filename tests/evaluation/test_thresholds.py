"""The thresholds, per-class metrics and fitting images in the report of `evaluate`."""

import json
import shlex
import shutil

import numpy as np
import pytest

from prae_deploy import append, demo
from prae_deploy.data.images import read_image
from tests.commands import run_cli
from tests.evaluation.scenes import compute_coco_stats
from tests.evaluation.shapes import IMAGE_COUNT, write_fused_model


def test_best_f1_below_score_threshold_is_reproducible(shapes):
    strict = shapes.evaluate_model(demo.MODEL, "--conf", 0.9)
    assert strict["best_f1_threshold"] < 0.9 and strict["best_f1"] > strict["f1"] + 0.05
    rerun = shapes.evaluate_model(demo.MODEL, "--conf", strict["best_f1_threshold"])
    for name in ("precision", "recall", "f1"):
        assert rerun[name] == strict[f"best_{name}"]


def test_f1_gain_is_independent_of_score_threshold(shapes, tmp_path):
    default, strict = (
        shapes.evaluate_model(demo.MODEL, "--compare", "--plot", tmp_path / "a.png", *flags)[
            "compare"
        ]
        for flags in (["--raise-scores"], ["--raise-scores", "--score-threshold", 0.9])
    )
    assert strict[0]["f1"] > strict[1]["f1"] + 0.05
    assert strict[1]["f1_gain"] == pytest.approx(default[1]["f1_gain"], abs=0.01)
    assert read_image(tmp_path / "a.png").std() > 0


def test_per_class_ap_matches_coco_and_recalls_average_to_total(shapes):
    report, results = (
        shapes.evaluate_model(demo.MODEL),
        shapes.make_results(append(demo.MODEL, "eval", rect=True)),
    )
    rows = report["per_class"]
    assert [row["name"] for row in rows] == list(demo.NAMES)
    for row in rows:
        annotations = [
            x for x in shapes.ground_truth["annotations"] if x["category_id"] == 10 + row["class"]
        ]
        assert row["ap"] == pytest.approx(
            compute_coco_stats(shapes.ground_truth | {"annotations": annotations}, results)[0]
        )
    recall = np.average([row["recall"] for row in rows], weights=[row["objects"] for row in rows])
    assert recall == pytest.approx(report["recall"])


def test_printed_class_thresholds_reach_target_precision(shapes):
    output = shapes.run_cli("evaluate", demo.MODEL, "--conf", 0.05, "--precision", 0.99)
    flag = shlex.split(next(line for line in output.splitlines() if line.startswith("--class")))
    before, after = (
        shapes.evaluate_model(demo.MODEL, "--conf", 0.05, *flags) for flags in ([], flag)
    )
    assert before["precision"] < 0.99 <= min(row["precision"] for row in after["per_class"])
    assert f"recall {100 * after['recall']:.2f} here" in output and after["recall"] > 0.5


def test_ensemble_has_second_pass_and_inspect_lists_members(shapes, tmp_path):
    reports = {}
    for preset in ("eval", "deploy"):
        line = "--flip", "--preset", preset, "--method", "monotone", "-o", tmp_path / "both.onnx"
        shapes.run_cli("ensemble", demo.MODEL, *line)
        reports[preset] = shapes.evaluate_model(tmp_path / "both.onnx")
    assert not reports["deploy"]["ap_is_truncated"]
    assert reports["deploy"]["ap"] == pytest.approx(reports["eval"]["ap"], abs=0.01)
    assert reports["deploy"]["ap"] > reports["deploy"]["ap_of_output"]
    assert reports["deploy"]["images_fitted_on"] == IMAGE_COUNT
    assert "detector flipped: weight 0." in run_cli("inspect", tmp_path / "both.onnx").out


def test_split_selects_images_and_fitting_images_are_reported(shapes, tmp_path):
    """`val` has other images under the same names, and `test` three of `train` under others."""
    model = write_fused_model(tmp_path / "plain.onnx")
    parts = {"train": shapes.paths[:20], "val": shapes.paths[20:], "test": shapes.paths[17:]}
    for split, paths in parts.items():
        (directory := tmp_path / "images" / split).mkdir(parents=True)
        for n, path in enumerate(paths):
            shutil.copy(path, directory / f"{n}.bmp")
        run_cli("detect", model, directory, "--labels", tmp_path / "labels" / split)
    data = tmp_path / "data.yaml"
    data.write_text(json.dumps({"names": demo.NAMES} | {x: f"images/{x}" for x in parts}))
    table, labels = tmp_path / "table.json", ("--annotations", data)
    assert run_cli("calibrate", model, *labels, "--split", "train", "-o", table).code == 0
    model = write_fused_model(tmp_path / "calibrated.onnx", calibration=table)
    assert "used to fit" not in run_cli("evaluate", model, *labels).err
    assert "3 of these 7 images" in run_cli("evaluate", model, *labels, "--split", "test").err
    assert (
        "choose train or val or test" in run_cli("evaluate", model, *labels, "--split", "dev").err
    )
    assert "split chooses" in shapes.run_cli("evaluate", model, "--split", "val", code=1)

"""Default limits are raised, explicit ones warn, and arrays are not truncated by default."""

import json
import warnings

import cv2
import numpy as np
import pytest

from prae_deploy import Detections, Detector, append, cp_cluster, demo, p_nms, postprocess
from prae_deploy.evaluation.runner import ModelRunner
from prae_deploy.runtime.truncation import TruncationWarning
from prae_deploy.spec.calibration import CalibrationTable
from prae_deploy.spec.settings import InputOptions, Options
from prae_deploy.spec.table_origin import get_table_origin
from tests import reference
from tests.commands import run_cli
from tests.evaluation import scenes
from tests.evaluation.shapes import shapes, write_fused_model  # noqa: F401

CROWD = np.vstack([np.hstack([demo.scene(5 * y + x)[0] for x in range(5)]) for y in range(6)])
LARGE = {"image_size": 1440}


def make_box_grid(count):
    corners = 20 * np.float32(np.divmod(np.arange(count), 100)).T
    scores = np.linspace(0.9, 0.3, count, dtype=np.float32)
    return Detections(np.hstack([corners, corners + 10]), scores, np.zeros(count, np.int32))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"preset": "eval"},
        {"target": "portable"},
        {"pixels": "rgb", "packed": True},
        {"runtime_thresholds": True, "original_coordinates": True, "indices": True},
        {"calibration": True, "class_thresholds": {0: 0.9}},
    ],
    ids=str,
)
def test_default_limits_are_raised_for_a_crowd(options):
    if "calibration" in options:
        origin = get_table_origin(Detector(append(demo.MODEL, **LARGE)).card)
        options = options | {"calibration": CalibrationTable.create_identity(300, origin)}
    high_limits = {"max_detections": 1200, "max_candidates": 61_440, "target": "any"}
    with warnings.catch_warnings(action="error"):
        actual, expected = (
            Detector(append(demo.MODEL, **LARGE | options | limits))(CROWD)[0]
            for limits in ({}, high_limits)
        )
    actual, expected = (x[x.scores > 0.25] for x in (actual, expected))
    assert len(actual) == len(expected) > 300
    assert (actual.indices is None) == (expected.indices is None) and actual.names == expected.names
    np.testing.assert_allclose(actual.scores, expected.scores, atol=2e-3)
    assert (reference.compute_iou(actual.boxes, expected.boxes).max(axis=1) > 0.99).all()


def test_runtime_thresholds_apply_to_rerun():
    thresholds = {"score_threshold": 0.1, "iou_threshold": 0.6}
    (actual,) = Detector(append(demo.MODEL, runtime_thresholds=True, **LARGE))(CROWD, **thresholds)
    high_limits = {"max_detections": 2000, "max_candidates": 20_000}
    (expected,) = Detector(append(demo.MODEL, **LARGE | thresholds | high_limits))(CROWD)
    assert len(expected) > 300
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)


def test_class_filter_after_context_network_keeps_confident_boxes():
    origin = get_table_origin(Detector(append(demo.MODEL, "eval", **LARGE)).card)
    table = CalibrationTable.create_identity(300, origin)
    (actual,), (expected,) = (
        Detector(append(demo.MODEL, "eval", classes=[1], **LARGE | options))(CROWD)
        for options in ({"calibration": table}, {"max_candidates": 100_000})
    )
    assert (actual.scores > 0.25).sum() == (expected.scores > 0.25).sum() > 70


def test_higher_call_threshold_keeps_classes_with_their_own_threshold():
    options = {"class_thresholds": {1: 0.25}, "max_candidates": 20_000}
    detector = Detector(append(demo.MODEL, **LARGE | options))
    (actual,), (expected,) = detector(CROWD, score_threshold=0.9), detector(CROWD)
    assert (actual.classes == 1).sum() == (expected.classes == 1).sum() > 70


def test_fit_reads_untruncated_detections():
    runner = ModelRunner(demo.MODEL, Options.from_keywords(LARGE, InputOptions))
    origin = get_table_origin(runner.metadata)
    spec = runner.metadata.spec.replace_tables([CalibrationTable.create_identity(None, origin)])
    (detections,), limits = runner.run_network(CROWD).cluster_untruncated(spec)
    assert len(detections) == len(runner.detect_image(CROWD).detections) > 300 and not limits


def test_calibrate_reports_truncation_by_explicit_limit(shapes, tmp_path):  # noqa: F811
    arguments = "-o", tmp_path / "table.json", "--max-detections", 8
    assert "raise max_detections" in shapes.run_cli("calibrate", demo.MODEL, *arguments)


def test_real_crowd_keeps_every_object(data, tmp_path):
    model = write_fused_model(tmp_path / "fused.onnx", image_size=(1152, 1536))
    result = run_cli(
        "detect", model, data / "awkward/crowd/478.jpg", "--json", tmp_path / "out.json"
    )
    (entry,) = json.loads((tmp_path / "out.json").read_text())
    assert (result.code, len(entry["detections"]), "truncated" in entry) == (0, 485, False)


def test_ensemble_raises_default_limits(shapes, tmp_path):  # noqa: F811
    shapes.run_cli("ensemble", demo.MODEL, "--flip", "-o", tmp_path / "e.onnx")
    runner, image = ModelRunner(tmp_path / "e.onnx"), demo.scene(0)[0]
    (expected,) = Detector(tmp_path / "e.onnx")(image)
    low_limits = runner.model.metadata.spec.replace_settings(max_detections=2, max_candidates=5)
    actual, limits = runner.run_network(image).postprocess_untruncated(low_limits)
    assert len(expected) > 8 and not limits
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"max_detections": 300}, "--max-detections"),
        ({"preset": "eval", "max_detections": 200}, "--max-detections"),
        ({"target": "portable", "max_candidates": 512}, "--max-candidates"),
        ({"preset": "eval", "max_candidates": 512, "max_detections": 999}, "--max-candidates"),
    ],
)
def test_explicit_limit_truncates_and_names_its_flag(tmp_path, options, flag):
    model = write_fused_model(tmp_path / "fused.onnx", **LARGE | options)
    with pytest.warns(TruncationWarning) as caught:
        Detector(model)(CROWD)
    assert any(flag in str(warning.message) for warning in caught)
    cv2.imwrite(tmp_path / "crowd.bmp", CROWD)
    assert flag in run_cli("detect", model, tmp_path / "crowd.bmp").err


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (CROWD, LARGE | {"max_detections": 999, "max_candidates": 20_000}),
        (demo.scene(0)[0], {"preset": "eval", "max_detections": 30}),
    ],
)
def test_no_warning_unless_confident_boxes_are_truncated(image, options):
    with warnings.catch_warnings(action="error"):
        assert len(Detector(append(demo.MODEL, **options))(image)[0]) in (30, *range(301, 999))


def test_evaluate_names_reached_limit(shapes):  # noqa: F811
    assert "--max-detections" in shapes.run_cli("evaluate", demo.MODEL, "--max-detections", 3)
    assert "--max-" not in shapes.run_cli("evaluate", demo.MODEL)


def test_full_ensemble_member_warns(shapes, tmp_path):  # noqa: F811
    options = "--flip", "--max-detections", 8, "--score-threshold", 0.99
    shapes.run_cli("ensemble", demo.MODEL, "-o", tmp_path / "e.onnx", *options)
    with pytest.warns(TruncationWarning, match="--max-detections"):
        assert len(Detector(tmp_path / "e.onnx")(demo.scene(0)[0])[0]) < 8


def test_postprocess_warns_on_truncation():
    detections = make_box_grid(400)
    with pytest.warns(TruncationWarning, match="max_detections"):
        postprocess([detections.boxes[None], detections.scores[None, :, None]], "xyxy")


def test_arrays_are_truncated_only_by_explicit_limits():
    detections = make_box_grid(5000)
    arrays = detections.boxes, detections.scores, detections.classes
    assert len(cp_cluster(*arrays)) == len(p_nms([detections, detections])) == 5000
    assert len(cp_cluster(*arrays, max_candidates=70)) == 70
    assert (
        len(cp_cluster(*arrays, max_detections=7))
        == len(p_nms([detections], max_detections=7))
        == 7
    )


def test_merging_result_files_keeps_every_box(tmp_path):
    truth = scenes.make_annotations(images=40)
    rows = scenes.make_results(truth)
    rows += [
        rows[0] | {"image_id": "dense", "bbox": [x, y, 10, 10]}
        for x, y, *_ in make_box_grid(900).boxes.tolist()
    ]
    files = [scenes.write_json(tmp_path / name, rows) for name in ("a.json", "b.json")]
    labels = "--annotations", scenes.write_json(tmp_path / "truth.json", truth)
    for _ in range(2):
        assert run_cli("ensemble", *files, *labels, "-o", tmp_path / "merged.json").code == 0
    merged = json.loads((tmp_path / "merged.json").read_text())
    assert sum(row["image_id"] == "dense" for row in merged) == 900


@pytest.mark.parametrize(("weights", "gain"), [([2, 1], 1), ([[5, 5]], 1), ([0.3, 0.2], 0.5)])
def test_p_nms_normalizes_weights_that_sum_above_one(weights, gain):
    detections = make_box_grid(3)
    detections.scores[:] = 0.9, 0.6, 0.4
    np.testing.assert_allclose(
        p_nms([detections, detections], weights).scores, gain * detections.scores, 1e-6
    )

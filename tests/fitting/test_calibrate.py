"""`run_calibrate`, then `append --calibration`, on the demo detector."""

import re

import numpy as np
import pytest

import prae_deploy
from prae_deploy import PraeError, demo
from prae_deploy.data.images import read_image
from prae_deploy.data.table_file import load_table
from prae_deploy.spec.settings import Settings
from tests.evaluation.scenes import write_json
from tests.evaluation.shapes import write_fused_model
from tests.graph.models import make_static_demo
from tests.graph.test_runtimes import check_builds
from tests.tensorrt.fixtures import no_plugin, rtx  # noqa: F401


def run_calibrate(shapes, directory, *options, model=demo.MODEL, **keywords):
    shapes.run_cli("calibrate", model, "-o", directory / "table.json", *options, **keywords)
    return directory / "table.json"


@pytest.fixture(scope="module")
def table(shapes, tmp_path_factory):
    return run_calibrate(shapes, tmp_path_factory.mktemp("table"))


def test_table_halves_ece_and_preserves_best_f1(shapes, table, tmp_path):
    before = shapes.evaluate_model(demo.MODEL, "--raise-scores")
    unfiltered = shapes.evaluate_model(
        write_fused_model(tmp_path / "all.onnx", calibration=table, score_threshold=0)
    )
    assert unfiltered["ece"] < before["ece"] / 2
    assert unfiltered["ap_of_output"] == pytest.approx(before["ap_of_output"], abs=1e-3)
    after = shapes.evaluate_model(write_fused_model(tmp_path / "fused.onnx", calibration=table))
    assert (after["f1"], after["ap"]) == pytest.approx((before["best_f1"], before["ap"]))
    assert read_image(table.with_suffix(".png")).std() > 0


@pytest.mark.parametrize("method", ["monotone", "paper"])
def test_graph_scores_match_table_interpolation(shapes, tmp_path, method):
    table = load_table(run_calibrate(shapes, tmp_path, "--method", method, "--preset", "eval"))
    plain = shapes.detect_images(prae_deploy.append(demo.MODEL, "eval"))
    calibrated = shapes.detect_images(prae_deploy.append(demo.MODEL, "eval", calibration=table))
    for raw, actual in zip(plain, calibrated, strict=True):
        np.testing.assert_allclose(
            actual.scores, np.sort(table.interpolate_scores(raw.scores))[::-1], atol=1e-4
        )


def test_knots_are_equal_for_fused_model_and_result_file(shapes, table, tmp_path):
    expected = load_table(table)
    plain = write_fused_model(tmp_path / "fused.onnx")
    calibrated = write_fused_model(tmp_path / "calibrated.onnx", calibration=table)
    results = shapes.make_results(write_fused_model(tmp_path / "raised.onnx", raise_scores=True))
    for model in (plain, calibrated, write_json(tmp_path / "results.json", results)):
        actual = load_table(run_calibrate(shapes, tmp_path, model=model))
        assert actual.knots == expected.knots
        assert actual.origin == (None if model.suffix == ".json" else expected.origin)


def test_table_is_valid_without_head_fusion_and_invalid_at_another_preset(shapes, table):
    original_head, fused_head = (
        shapes.detect_images(
            prae_deploy.append(demo.MODEL, calibration=table, fuse_head=fuse_head)
        )[0]
        for fuse_head in (False, True)
    )
    np.testing.assert_allclose(original_head.scores, fused_head.scores, atol=1e-3)
    with pytest.raises(PraeError, match="use --preset deploy"):
        prae_deploy.append(demo.MODEL, "eval", calibration=table)


def test_tensorrt_rtx_builds_the_lookup(rtx, table):  # noqa: F811
    model = prae_deploy.append(
        make_static_demo(), calibration=table, target="portable", indices=True
    )
    check_builds(model)


def test_insufficient_data_error_names_required_image_count(shapes, tmp_path):
    few = [label for label in shapes.ground_truth["annotations"] if label["id"] <= 40]
    annotations = write_json(tmp_path / "few.json", shapes.ground_truth | {"annotations": few})
    output = shapes.run_cli(
        "calibrate", demo.MODEL, "-o", tmp_path / "t", annotations=annotations, code=1
    )
    assert re.search(r"needs 100 true positives .* label about 6\d images", output)
    assert list(tmp_path.iterdir()) == [annotations]


def test_paper_options_require_paper_method(shapes, tmp_path):
    arguments = "calibrate", demo.MODEL, "-o", tmp_path / "table.json", "--bin-width", 0.1
    assert "add --method paper" in shapes.run_cli(*arguments, code=1)


def test_reported_ece_is_cross_validated(shapes, table, tmp_path):
    training_report = shapes.evaluate_model(
        write_fused_model(tmp_path / "all.onnx", calibration=table, score_threshold=0)
    )
    assert load_table(table).fitted_on["ece_after"] > training_report["ece"]


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "eval", "iou_threshold": 0.6, "iterations": 3},
        {"conf": 0.1, "vote": False, "image_size": 256, "resize": "stretch"},
    ],
    ids=str,
)
def test_unset_options_default_to_table_origin(shapes, tmp_path, options):
    path = run_calibrate(
        shapes, tmp_path, model=write_fused_model(tmp_path / "fused.onnx", **options)
    )
    explicit = {key.replace("conf", "candidate_threshold"): x for key, x in options.items()}
    expected, actual = (
        prae_deploy.Detector(prae_deploy.append(demo.MODEL, calibration=path, **keywords))
        for keywords in (explicit, {})
    )
    assert actual.card.settings == expected.card.settings != Settings()
    assert actual.card.preprocessing == expected.card.preprocessing
    np.testing.assert_array_equal(*(x(shapes.paths[0])[0].scores for x in (actual, expected)))
    with pytest.raises(PraeError, match="fitted with iou_threshold"):
        prae_deploy.append(demo.MODEL, calibration=path, iou_threshold=0.3)

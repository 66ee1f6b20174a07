"""The context network: its inputs, its fit, and its nodes in every target."""

import numpy as np
import onnx
import pytest

from prae_deploy import Detections, Detector, PraeError, append, demo
from prae_deploy.data.dataset import GroundTruth, Label
from prae_deploy.data.table_file import save_table
from prae_deploy.evaluation.matching import Matcher
from prae_deploy.evaluation.runner import ModelRunner
from prae_deploy.fitting.context import ContextInputs
from prae_deploy.fitting.tables import fit_tables
from prae_deploy.graph import io
from prae_deploy.runtime.backends.onnxruntime import make_dense_model
from prae_deploy.runtime.pipeline import apply_table
from prae_deploy.spec.calibration import CalibrationTable, ContextNetwork
from prae_deploy.spec.settings import Options, Settings, TableOptions
from prae_deploy.spec.table_origin import get_table_origin
from tests import reference
from tests.evaluation.scenes import write_json
from tests.evaluation.shapes import write_fused_model
from tests.graph.models import make_static_demo
from tests.graph.test_runtimes import check_builds
from tests.tensorrt.fixtures import no_plugin, rtx  # noqa: F401

SCENES = [demo.scene(seed, (320, 320))[0] for seed in range(2)] + [np.zeros((320, 320, 3), "u1")]


def make_random_table(model=demo.MODEL, preset="eval", strength=0.3, neighbor_count=300):
    rng = np.random.default_rng(0)
    layers = rng.normal(0, 0.2, (13, 16)), rng.normal(0, strength, 17)
    network = ContextNetwork.from_arrays(*layers, neighbor_count)
    origin = get_table_origin(io.read_metadata(append(model, preset), ""))
    knots = (0, 0), (0.5, 0.3), (1, 1)
    return CalibrationTable("context", (0.5,), 0, knots, origin, context=network)


def compute_member_detections(image):
    runner = ModelRunner(demo.MODEL, Options.from_keywords({}, Settings, preset="eval"))
    spec = runner.metadata.spec.replace_tables([CalibrationTable.create_identity(300)])
    return runner.run_network(image).cluster_member(spec)


def test_context_inputs_match_definition():
    detections = compute_member_detections(SCENES[0])
    boxes, scores, classes = (
        detections.boxes.astype(float),
        detections.scores.astype(float),
        detections.classes,
    )
    sides, iou = (
        boxes[:, 2:] - boxes[:, :2],
        reference.compute_iou(detections.boxes, detections.boxes),
    )
    areas = sides.prod(axis=1)
    assert len(detections) > 50
    for n, actual in enumerate(detections.context_inputs):
        same = classes == classes[n]
        stronger = same & (scores > scores[n])
        intersections = (iou[n] * (areas + areas[n]) / (1 + iou[n]))[stronger]
        expected = {
            0: np.log(scores[n] / (1 - scores[n])),
            2: np.log(areas[n]),
            3: np.log(sides[n, 0] / sides[n, 1]),
            5: np.log1p(scores[same].sum()),
            7: iou[n, stronger].max(initial=0),
            8: intersections.max(initial=0) / areas[n],
            9: (intersections / areas[stronger]).max(initial=0),
            10: scores[same].max() ** 0.5,
            11: scores[~same & (iou[n] > 0.7)].max(initial=0) ** 0.5,
        }
        np.testing.assert_allclose(actual[list(expected)], list(expected.values()), atol=2e-3)


@pytest.mark.parametrize(
    "options",
    [{}, {"sparse_head": False}, {"target": "portable"}, {"runtime_thresholds": True}],
    ids=str,
)
def test_graph_detections_match_apply_table(tmp_path, options):
    save_table(make_random_table(), tmp_path / "table.json")
    model = append(demo.MODEL, "eval", calibration=tmp_path / "table.json", **options)
    onnx.checker.check_model(model)
    for image, actual in zip(SCENES, Detector(model)(SCENES), strict=True):
        expected = apply_table(make_random_table(), compute_member_detections(image))
        np.testing.assert_allclose(actual.scores, expected.scores, atol=2e-4)
        np.testing.assert_allclose(actual.boxes[:3], expected.boxes[:3].clip(0, 320), atol=0.01)
        assert actual.extras is None


@pytest.mark.filterwarnings("ignore::prae_deploy.TruncationWarning")
@pytest.mark.parametrize("target", ["any", "portable"])
def test_output_filters_do_not_change_context_scores(target):
    table, scene = make_random_table(neighbor_count=40), SCENES[0]
    options = {"calibration": table, "target": target, "max_candidates": 600, "indices": True}

    def detect(**filters):
        return Detector(append(demo.MODEL, **{"max_detections": 40} | options | filters))(scene)[0]

    expected, longer = detect(), detect(max_detections=90)
    np.testing.assert_allclose(detect(max_detections=7).scores, expected.scores[:7], atol=1e-6)
    selected = expected[np.isin(expected.classes, [1, 3])]
    assert 0 < len(selected) < len(expected) == 40 < len(longer)
    np.testing.assert_allclose(detect(classes=[1, 3]).scores, selected.scores, atol=1e-6)
    scores = dict(zip(zip(longer.indices, longer.classes, strict=True), longer.scores, strict=True))
    keys = zip(expected.indices, expected.classes, strict=True)
    np.testing.assert_allclose([scores[key] for key in keys], expected.scores, atol=1e-6)


def test_keypoints_are_reordered_with_boxes(data):
    model, image = data / "models/yolo11n-pose.onnx", data / "coco/images/000000001000.jpg"
    (plain,) = Detector(append(model, raise_scores=True))(image)
    (actual,) = Detector(append(model, calibration=make_random_table(model, "deploy", 1)))(image)
    rows, same_rows = np.argsort(actual.boxes[:, 0]), np.argsort(plain.boxes[:, 0])
    assert (rows != same_rows).any()
    np.testing.assert_array_equal(actual.keypoints[rows], plain.keypoints[same_rows])


def test_tensorrt_rtx_builds_context_network_from_default_target(rtx):  # noqa: F811
    model = append(make_static_demo(), calibration=make_random_table(make_static_demo(), "deploy"))
    check_builds(make_dense_model(model, "portable"))


@pytest.mark.parametrize("informative", [True, False])
def test_network_is_kept_only_if_ap_improves(informative):
    """Scores are the true match probabilities, unless input 5 is informative."""
    rng, matcher, inputs = np.random.default_rng(0), Matcher(np.ones(1, bool)), []
    boxes = np.float32([[20 * n, 0, 20 * n + 10, 10] for n in range(20)])
    for _ in range(100):
        values = rng.normal(size=(20, 12)).astype("f")
        values = values[np.argsort(-values[:, 0])]
        is_match = rng.logistic(size=20) < values[:, 0] + 2 * informative * values[:, 5]
        detections = Detections(boxes, 1 / (1 + np.exp(-values[:, 0])), np.zeros(20, int))
        matcher.add_image(
            detections, GroundTruth.from_labels([Label(box, 0) for box in boxes[is_match]])
        )
        inputs.append(values)
    (fit,) = fit_tables(
        {"": matcher.get_overlaps()},
        TableOptions("context"),
        [ContextInputs(np.vstack(inputs), 20)],
    )
    assert (fit.table.context is not None) == informative
    assert (fit.table.method == "context") == (fit.context_validation.gain > 0.1) == informative


def test_calibrate_prints_gain_and_rejects_result_file(shapes, tmp_path):
    arguments = "-o", tmp_path / "table.json", "--method", "context"
    assert "95% interval" in shapes.run_cli("calibrate", demo.MODEL, *arguments, "--preset", "eval")
    results = write_json(tmp_path / "r.json", shapes.make_results(append(demo.MODEL)))
    assert "context needs a model" in shapes.run_cli("calibrate", results, *arguments, code=1)


def test_evaluate_applies_context_network_at_lower_thresholds(shapes, tmp_path):
    table = make_random_table(preset="deploy")
    high, low = (
        shapes.evaluate_model(
            write_fused_model(tmp_path / "a.onnx", calibration=table, score_threshold=threshold)
        )
        for threshold in (0.9, 0.2)
    )
    assert high["curve"]["f1"][high["curve"]["threshold"].index(0.2)] == low["f1"] != high["f1"]


def test_max_detections_above_context_limit_is_rejected():
    with pytest.raises(PraeError, match="must not be over 3,840"):
        append(demo.MODEL, "eval", calibration=make_random_table(), max_detections=5000)

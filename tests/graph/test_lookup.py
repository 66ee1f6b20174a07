"""The table file, the checks on it, and its nodes against NumPy."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from prae_deploy import Detector, PraeError, append, demo
from prae_deploy.data.table_file import load_table, save_table
from prae_deploy.graph import io
from prae_deploy.graph.builder import GraphBuilder
from prae_deploy.graph.passes.lookup import apply_thresholds, calibrate_scores
from prae_deploy.spec.calibration import CalibrationTable
from prae_deploy.spec.nodes import PaddedDetections
from prae_deploy.spec.table_origin import get_table_origin

K = 12


def get_metadata(**options):
    return io.read_metadata(append(demo.MODEL, **{"max_detections": K} | options), "")


ORIGIN = get_table_origin(get_metadata())
MONOTONE_TABLE = CalibrationTable(
    "monotone", (0.5,), 0.15, ((0, 0), (0.3, 0.1), (0.8, 0.5), (1, 0.9)), ORIGIN
)
SAWTOOTH_TABLE = CalibrationTable(
    "paper", (0.5,), 0.15, ((0, 0), (0.5, 1), (0.5, 0.1), (1, 0.6)), ORIGIN
)


def make_rows():
    rng = np.random.default_rng(0)
    counts = np.int32([[K], [5], [0]])
    used = np.arange(K) < counts
    scores = np.sort([[1, 0.8, 0.5, 0.5, 0.3, *rng.random(K - 5)]] * 3)[:, ::-1]
    return PaddedDetections(
        counts,
        np.float32(rng.random((3, K, 4)) * used[..., None]),
        np.float32(scores * used),
        np.int32(rng.integers(0, 3, (3, K)) * used),
        np.int32(rng.integers(0, 999, (3, K)) * used),
        counts,
        np.float32(rng.random((3, K, 2)) * used[..., None]),
    )


def run_lookup(spec, rows, opset=17, threshold=None):
    builder = GraphBuilder(ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="lookup"))
    feed = rows._asdict() | ({} if threshold is None else {"threshold": np.float32([threshold])})
    inputs = {
        name: builder.add_input(name, ir.DataType.from_numpy(array.dtype), [None, *array.shape[1:]])
        for name, array in feed.items()
    }
    runtime = inputs.pop("threshold", None)
    scores = calibrate_scores(builder, PaddedDetections(**inputs), spec.tables[0].knots)
    for tensor, template in zip(
        apply_thresholds(
            builder, PaddedDetections(**inputs | {"scores": scores}), spec, 2, runtime
        ),
        inputs.values(),
        strict=True,
    ):
        tensor.value.type, tensor.value.shape = template.value.type, template.value.shape
        builder.graph.outputs.append(tensor.value)
    model = ir.to_proto(ir.Model(builder.graph, ir_version=8))
    onnx.checker.check_model(model, full_check=True)
    return PaddedDetections(
        *onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    )


def assert_calibrated(actual, rows, table, thresholds):
    for image, (count,) in enumerate(rows.count):
        scores = table.interpolate_scores(rows.scores[image, :count])
        order = np.argsort(-scores, kind="stable")
        order = order[(scores > np.take(thresholds, rows.classes[image, :count]))[order]]
        assert actual.count[image] == len(order)
        np.testing.assert_allclose(
            actual.scores[image], np.pad(scores[order], (0, K - len(order))), 1e-6
        )
        for name in ("boxes", "classes", "indices", "extras"):
            column = getattr(actual, name)[image]
            np.testing.assert_array_equal(column[: len(order)], getattr(rows, name)[image, order])
            assert not column[len(order) :].any()


@pytest.mark.parametrize("opset", [11, 13, 20])
@pytest.mark.parametrize("table", [MONOTONE_TABLE, SAWTOOTH_TABLE])
def test_nodes_look_up_filter_sort_and_count(table, opset):
    actual = run_lookup(get_metadata(calibration=table).spec, make_rows(), opset)
    assert_calibrated(actual, make_rows(), table, [0.15] * 3)


@pytest.mark.parametrize(
    ("runtime", "expected"), [(None, [0.4, 0.05, 0.7]), (0.2, [0.2, 0.05, 0.7])]
)
def test_class_and_run_time_thresholds_apply_to_calibrated_scores(runtime, expected):
    thresholds = {"class_thresholds": {1: 0.05, 2: 0.7}, "score_threshold": 0.4}
    spec = get_metadata(calibration=MONOTONE_TABLE, **thresholds).spec
    (uncalibrated,) = get_metadata(raise_scores=True).spec.cluster_nodes
    assert spec.cluster_nodes[0].get_attributes() == uncalibrated.get_attributes()
    assert_calibrated(
        run_lookup(spec, make_rows(), threshold=runtime), make_rows(), MONOTONE_TABLE, expected
    )


def test_only_deploy_takes_the_operating_threshold():
    assert get_metadata(calibration=MONOTONE_TABLE).settings.score_threshold == 0.15
    table = replace(MONOTONE_TABLE, origin=get_table_origin(get_metadata(preset="eval")))
    assert get_metadata(calibration=table).settings.score_threshold == 0


@pytest.mark.parametrize(
    "options",
    [{"target": "portable"}, {"classes": [1]}, {"max_detections": 5}, {"alphas": (1, 0, 0.5)}],
)
def test_filter_options_keep_a_table_valid(options):
    calibrated, uncalibrated = (
        get_metadata(**options | extra).spec.cluster_nodes[0]
        for extra in ({"calibration": MONOTONE_TABLE}, {"raise_scores": True})
    )
    assert calibrated.get_attributes() == uncalibrated.get_attributes()


def test_table_reads_uncapped_scores():
    image, identity = demo.scene(0)[0], CalibrationTable.create_identity(origin=ORIGIN)
    calibrated, raised, capped = (
        Detector(append(demo.MODEL, **options))(image)[0].scores
        for options in ({"calibration": identity}, {"raise_scores": True}, {})
    )
    np.testing.assert_allclose(calibrated, raised, atol=1e-6)
    assert (raised > capped).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"calibration": replace(MONOTONE_TABLE, origin=replace(ORIGIN, fingerprint="b"))},
            "another model",
        ),
        ({"preset": "eval"}, "candidate_threshold 0.25, not 0.001; use --preset deploy"),
        ({"iou_threshold": 0.6}, "iou_threshold 0.5, not 0.6"),
        ({"vote": False}, "vote True, not False"),
        ({"image_size": 256}, "image_size"),
    ],
)
def test_table_with_other_origin_is_refused(options, message):
    with pytest.raises(PraeError, match=message):
        get_metadata(**{"calibration": MONOTONE_TABLE} | options)


def test_file_round_trips_with_crlf_and_bom(tmp_path):
    save_table(SAWTOOTH_TABLE, path := tmp_path / "table.json")
    assert "    [0.5, 0.1],\n" in path.read_text()
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_table(path) == SAWTOOTH_TABLE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "format_version 4 needs a newer"),
        ({"method": "context"}, "the key context is missing"),
        ({"context": {"hidden": [[1], 2]}}, r"context.hidden must be a list of 13 values"),
        ({"context": {"hidden": [["a"] * 16] * 13}}, r"hidden\[0\]\[0\] must be a number.*not 'a'"),
        ({"knots": [[0, 0], [0.5, 0.6], [1, 0.5]]}, r"knots\[2\] must be above"),
        (
            {"knots": [[0, 0], [1, 1.5]]},
            r"knots\[1\]\[1\] must be a number from 0.0 to 1.0, not 1.5",
        ),
        ({"knots": [[0, 0], [0.9, 1]]}, "from score 0 to score 1"),
        ({"operating_threshold": "high"}, "operating_threshold must be a number.*not 'high'"),
        ({"origin": {"preset": "deploy"}}, "the key origin.fingerprint is missing"),
        ({"origin": None}, "fitted on a result file"),
    ],
)
def test_invalid_file_is_refused(tmp_path, change, message):
    save_table(MONOTONE_TABLE, path := tmp_path / "table.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(PraeError, match=f"table.json.*{message}"):
        append(demo.MODEL, calibration=path)


def test_threshold_below_the_lowest_calibrated_score_warns(caplog):
    get_metadata(calibration=MONOTONE_TABLE, score_threshold=0.1)
    assert not caplog.text
    get_metadata(calibration=MONOTONE_TABLE, score_threshold=0.05)
    assert "start at 0.0833" in caplog.text

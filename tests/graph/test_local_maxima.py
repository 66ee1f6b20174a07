"""The static body past `max_candidates`, with a candidate pool: local maxima are selected first."""

import numpy as np
import onnx_ir as ir
import pytest

from prae_deploy.graph.passes.targets import (
    find_custom_nodes,
    get_attributes,
    lower_custom_ops,
    restore_custom_ops,
)
from prae_deploy.spec.nodes import PaddedDetections
from tests import cases, reference
from tests.cases import assert_same_rows
from tests.graph.models import (
    add_pool,
    compile_in_openvino,
    lower_case,
    run_in_onnxruntime,
    run_reference,
)
from tests.graph.test_runtimes import check_builds
from tests.tensorrt.fixtures import no_plugin, rtx  # noqa: F401

POOL_SIZE = 3328


def make_crowd(object_count=150, **options):
    """A case with 16 candidates per object, and the objects' boxes. Objects differ in score."""
    rng = np.random.default_rng(0)
    centres = 60 * np.transpose(np.divmod(np.arange(object_count), 15)) + 40
    sizes = rng.uniform(20, 70, (object_count, 2))
    objects = np.hstack([centres - sizes / 2, centres + sizes / 2])
    boxes = objects + rng.normal(0, 0.03, (16, object_count, 4)) * np.tile(sizes, 2)
    scores = rng.uniform(0.35, 0.95, object_count) * rng.uniform(0.9, 1, (16, object_count))
    one_hot = np.eye(3)[rng.integers(3, size=object_count)]
    class_scores = (scores[..., None] * one_hot).reshape(-1, 3)
    return cases.make_xyxy_case(boxes.reshape(-1, 4), class_scores, **options), np.float32(objects)


def measure_recall(rows, objects):
    return (reference.compute_iou(objects, rows.boxes[0]).max(axis=1) > 0.7).mean()


@pytest.mark.parametrize(
    "options",
    [{}, {"multi_label": True}, {"class_agnostic": True}, {"class_thresholds": {1: 0.3}}],
)
def test_crowd_keeps_every_object(options):
    case, objects = make_crowd(**options)
    case = add_pool(case, 512, POOL_SIZE)
    rows = run_in_onnxruntime(*lower_case(case, "portable"))
    assert_same_rows(rows, run_reference(case))
    assert (rows.candidates, rows.count, measure_recall(rows, objects)) == (2400, 150, 1)


@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_every_layout_matches_reference_past_limit(layout):
    variant = list(cases.LAYOUTS).index(layout)
    options = {"candidate_threshold": 0.02, "score_threshold": 0.02, "multi_label": variant % 2 > 0}
    case = cases.generate_case(cases.LAYOUTS[layout] | {"batch": 2}, **options)
    case = add_pool(case, 30, 100)
    expected = run_reference(case)
    assert (expected.candidates > 30).all()
    model = lower_case(case, "portable", (11, 13, 18)[variant % 3], dynamic=variant % 4 < 2)
    assert_same_rows(run_in_onnxruntime(*model), expected)


@pytest.mark.parametrize(
    "name",
    [
        *("v5_non_finite", "per_class_boxes_non_finite", "degenerate_boxes", "overflowing_areas"),
        *("identical_boxes", "same_score", "uneven_batch", "runtime_thresholds", "no_suppression"),
    ],
)
@pytest.mark.parametrize(("limit", "pool_size"), [(2, 3), (16, 120)])
def test_edge_cases_match_reference_past_limit(name, limit, pool_size):
    case = add_pool(cases.CASES[name](), limit, pool_size)
    assert_same_rows(run_in_onnxruntime(*lower_case(case, "portable")), run_reference(case))


@pytest.mark.parametrize("name", ["v8_raw", "tied_scores", "duplicates", "no_candidates"])
def test_pool_changes_no_bit_at_limit(name):
    case = cases.CASES[name]()
    limit = max(int(run_reference(case).candidates.max()), 1)
    with_pool, without_pool = (
        run_in_onnxruntime(*lower_case(add_pool(case, limit, size), "portable"))
        for size in (POOL_SIZE, 0)
    )
    np.testing.assert_equal(with_pool, without_pool)


@pytest.mark.parametrize("has_pool", [False, True])
def test_lowering_again_keeps_selection_rule(has_pool):
    """A released file has no pool, and keeps its cut by score."""
    case, objects = make_crowd(max_candidates=512)
    case = add_pool(case, 512, POOL_SIZE) if has_pool else case
    proto, feeds = lower_case(case, "portable")
    restore_custom_ops(model := ir.from_proto(proto))
    lower_custom_ops(model, "portable")
    rows = run_in_onnxruntime(ir.to_proto(model), feeds)
    assert_same_rows(rows, run_reference(case))
    assert (measure_recall(rows, objects) > 0.5) == has_pool


@pytest.mark.parametrize("target", ["any", "tensorrt"])
@pytest.mark.parametrize(("limit", "expected_limit"), [(512, POOL_SIZE), (3800, 3800)])
def test_other_targets_cluster_whole_pool(target, limit, expected_limit):
    model = ir.from_proto(
        lower_case(add_pool(cases.make_scene_case(5), limit, POOL_SIZE), "portable")[0]
    )
    restore_custom_ops(model)
    lower_custom_ops(model, target)
    attributes = get_attributes(*find_custom_nodes(model))
    assert attributes["max_candidates"] == expected_limit
    assert "candidate_pool_size" not in attributes


def test_openvino_matches_reference_past_limit():
    case = add_pool(make_crowd()[0], 512, POOL_SIZE)
    proto, feeds = lower_case(case, "portable")
    assert_same_rows(PaddedDetections(*compile_in_openvino(proto)(feeds)), run_reference(case))


def test_tensorrt_rtx_builds_body_with_pool(rtx):  # noqa: F811
    check_builds(lower_case(add_pool(cases.CASES["v8_raw"](), 512, POOL_SIZE), "portable")[0])

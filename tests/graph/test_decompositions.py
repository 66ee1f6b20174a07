"""The standard-op bodies in plain ONNX Runtime, against the reference."""

import numpy as np
import pytest

from prae_deploy.graph.decompositions import cp_cluster
from prae_deploy.spec.nodes import PaddedDetections
from tests import cases, merge_cases
from tests.cases import assert_same_rows
from tests.graph.models import (
    limit_for_portable,
    lower_case,
    make_session,
    run_in_onnxruntime,
    run_reference,
)

TARGETS = "any", "portable"
OPSETS = 11, 12, 13, 17, 18, 21
NAMED_CASES = cases.CASES | merge_cases.MERGE_CASES


def assert_matches_reference(case, target, variant=0):
    """`variant` picks the opset, and whether the inputs' shapes are known."""
    case = limit_for_portable(case) if target == "portable" else case
    model = lower_case(case, target, OPSETS[variant % len(OPSETS)], dynamic=variant % 5 < 2)
    assert_same_rows(run_in_onnxruntime(*model), run_reference(case))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", NAMED_CASES)
def test_named_cases(name, target):
    assert_matches_reference(NAMED_CASES[name](), target, list(NAMED_CASES).index(name))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(50))
def test_random_cases(seed, target):
    assert_matches_reference(cases.make_random_case(seed), target, seed)


@pytest.mark.parametrize("key", [*range(12), *(x for x in cases.CASES if "oriented" in x)])
def test_cases_in_blocks(key, monkeypatch):
    monkeypatch.setattr(cp_cluster, "_MAX_DENSE_CANDIDATES", 0)
    case = cases.CASES[key]() if key in cases.CASES else cases.make_random_case(key)
    assert_matches_reference(case, "any", len(str(key)))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(20))
def test_random_merges(seed, target):
    assert_matches_reference(merge_cases.make_random_merge_case(seed), target, seed // 2)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layout", ["v5_raw", "v5_raw_nhwc", "v8_raw", "yolox"])
@pytest.mark.parametrize("threshold, non_finite_fraction", [(0.02, 0.0), (0.9, 0.002)])
def test_anchor_count_exceeds_shortlist_capacity(layout, threshold, non_finite_fraction, target):
    layout_overrides = {
        "grids": [(40, 36), (20, 18)],
        "num_classes": 4,
        "batch": 2,
        "non_finite_fraction": non_finite_fraction,
    }
    options = {"max_candidates": 40, "candidate_threshold": threshold}
    assert_matches_reference(
        cases.generate_case(cases.LAYOUTS[layout] | layout_overrides, **options), target
    )


@pytest.mark.parametrize("target", TARGETS)
def test_session_accepts_dynamic_batch_and_grid(target):
    def make_case(batch, *grids):
        layout = cases.LAYOUTS["flat_keypoints"] | {"batch": batch, "grids": grids}
        return cases.generate_case(layout, max_candidates=100)

    sizes = [
        make_case(1, (6, 10), (3, 5)),
        make_case(3, (12, 4), (6, 2)),
        make_case(2, (1, 1), (1, 1)),
    ]
    model, feeds = lower_case(sizes[0], target, dynamic=True)
    runtime = make_session(model)
    for size in sizes:
        actual = PaddedDetections(*runtime.run(None, dict(zip(feeds, size.inputs, strict=True))))
        assert_same_rows(actual, run_reference(size))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("merge", ["weighted", "paper"])
def test_p_nms_converges_on_dependency_chain(merge, target):
    attributes, (_, _, _, weights) = merge_cases.make_merge_case(shape=(1, 2, 30), merge=merge)
    rank = np.arange(60).reshape(30, 2).T[None]
    boxes = np.float32(rank[..., None] * [15, 0, 15, 0] + [0, 0, 100, 100])
    scores, classes = np.float32(1 - rank / 64), np.zeros(rank.shape, np.int32)
    case = cases.Case(attributes, [boxes, scores, classes, weights])
    assert run_reference(case).count == 30
    assert_matches_reference(case, target)


@pytest.mark.parametrize("name", ["uneven_batch", "weighted_batch"])
def test_single_image_body_matches_reference_on_batch(name):
    case = NAMED_CASES[name]()
    model, feeds = lower_case(case._replace(inputs=[array[:1] for array in case.inputs]), "any")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].Clear()
    actual = run_in_onnxruntime(model, dict(zip(feeds, case.inputs, strict=True)))
    assert_same_rows(actual, run_reference(case))

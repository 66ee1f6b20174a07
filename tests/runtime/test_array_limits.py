"""`p_nms` and `cp_cluster` on large inputs, and at their limits."""

import numpy as np
import pytest

from prae_deploy import Detections, PraeError, cp_cluster, p_nms
from prae_deploy.runtime.arrays import cluster
from prae_deploy.spec.settings import MAX_CANDIDATES
from tests import cases, merge_cases, reference

BOX = np.float32([0, 0, 10, 10])


def make_member(boxes, scores):
    return Detections(np.float32(boxes), np.float32(scores), np.zeros(len(scores), np.int32))


@pytest.mark.parametrize("merge", ["weighted", "paper"])
@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.65, 1.0])
@pytest.mark.parametrize("variant", ["plain", "ties", "degenerate", "overflowing"])
def test_p_nms_matches_reference_on_deep_trees(merge, threshold, variant):
    options = {"merge": merge, "merge_threshold": threshold, "max_detections": 900}
    case = merge_cases.make_merge_case(
        shape=(1, 3, 300),
        classes=1,
        weight_rows=1,
        weight=0.3,
        quantized=variant == "ties",
        **options,
    )
    (boxes,), (scores,), _, weights = case.inputs
    if variant == "degenerate":
        cases.make_degenerate(boxes.reshape(-1, 4))
    if variant == "overflowing":
        boxes[:, ::2] *= 2e17
    expected = reference.p_nms(*case)
    merged = p_nms([*map(make_member, boxes, scores)], weights, **options)
    rows = np.s_[0, : expected.count[0, 0]]
    np.testing.assert_array_equal(merged.indices, expected.indices[rows])
    np.testing.assert_allclose(merged.scores, expected.scores[rows], atol=1e-6)


@pytest.mark.parametrize("merge", ["weighted", "paper"])
def test_p_nms_pairs_50_000_scattered_boxes(merge):
    rng, count = np.random.default_rng(0), 25_000
    boxes = BOX + 20 * np.tile(np.transpose(np.divmod(rng.permutation(count), 160)), 2)
    scores, order = np.linspace(0.9, 0.3, count), rng.permutation(count)
    members = make_member(boxes, scores), make_member(boxes[order], scores[order] / 2)
    merged = p_nms(members, merge=merge)
    np.testing.assert_array_equal(merged.boxes, boxes)
    np.testing.assert_allclose(merged.scores, 0.75 * scores, rtol=1e-6)


def test_p_nms_pairs_coincident_boxes_by_rank():
    boxes, scores = np.tile(BOX, (25_000, 1)), np.linspace(0.9, 0.3, 25_000)
    merged = p_nms([make_member(boxes, scores), make_member(boxes, scores[::-1] / 2)])
    np.testing.assert_allclose(merged.scores, 0.75 * scores, rtol=1e-6)


def test_cp_cluster_raises_past_limit_before_clustering(monkeypatch):
    run_node = cluster._run_node

    def cluster_at_most_one(backend, node, *arguments):
        assert node.settings.max_candidates == 1
        return run_node(backend, node, *arguments)

    monkeypatch.setattr(cluster, "_run_node", cluster_at_most_one)
    count = MAX_CANDIDATES + 1
    with pytest.raises(PraeError, match="1,048,577 boxes pass the threshold"):
        cp_cluster(np.tile(BOX, (count, 1)), np.full(count, 0.9, np.float32))


def test_cp_cluster_limit_counts_only_selected_boxes():
    boxes = np.tile(BOX, (MAX_CANDIDATES + 9, 1))
    scores = np.full(len(boxes), 0.2, np.float32)
    scores[-1] = 0.9
    assert cp_cluster(boxes, scores).indices.tolist() == [len(boxes) - 1]
    assert cp_cluster(boxes, scores, conf=0.1, max_candidates=9).candidates == len(boxes)

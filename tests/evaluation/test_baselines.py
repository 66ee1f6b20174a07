import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from prae_deploy.data.detections import Detections
from prae_deploy.evaluation.baselines import GreedyMethod, GreedyNms
from prae_deploy.spec.settings import Settings
from tests import reference

EVAL = Settings.from_preset("eval")


def make_candidates(seed, count=250):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 40, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(40, 60, (count, 2))])
    scores = np.sort(rng.uniform(0.01, 1, count))[::-1]
    return Detections(np.float32(boxes), np.float32(scores), rng.integers(0, 3, count, np.int32))


def make_nested_suppressor(*heights_and_scores):
    boxes = np.float32([(0, 0, 10, height) for height, _ in heights_and_scores])
    scores = np.float32([score for _, score in heights_and_scores])
    return GreedyNms(Detections(boxes, scores, np.zeros(len(scores), np.int32)), EVAL)


@pytest.mark.parametrize("seed", range(3))
def test_nms_matches_torchvision_and_vote_matches_reference(seed):
    candidates = make_candidates(seed)
    kept = batched_nms(
        *map(torch.tensor, (candidates.boxes, candidates.scores, candidates.classes)), 0.65
    ).numpy()
    suppressor = GreedyNms(candidates, EVAL)
    np.testing.assert_array_equal(
        suppressor.run_method(GreedyMethod(0.65)).boxes, candidates.boxes[kept]
    )

    overlap = reference.compute_iou(candidates.boxes, candidates.boxes) * (
        candidates.classes[:, None] == candidates.classes
    )
    voted = reference.vote_boxes(candidates.boxes, candidates.scores, overlap, 0.7)
    np.testing.assert_allclose(
        suppressor.run_method(GreedyMethod(0.65, vote=True)).boxes, voted[kept], 1e-5
    )


def test_soft_nms_lowers_and_weaker_friends_raise_scores():
    suppressor = make_nested_suppressor((10, 0.6), (9, 0.5), (4, 0.3))
    np.testing.assert_allclose(
        suppressor.run_method(GreedyMethod(0.5, soft=True)).scores, [0.6, 0.3, 0.05], 1e-5
    )
    with_friends = suppressor.run_method(GreedyMethod(0.5, soft=True, friends=True))
    np.testing.assert_allclose(with_friends.scores, [0.6 + 0.5 * 0.4 * 0.5, 0.3, 0.05], 1e-5)


def test_no_candidates_give_no_detections():
    assert GreedyNms(make_candidates(0, 0), EVAL).run_method(
        GreedyMethod(0.5, vote=True)
    ).boxes.shape == (0, 4)

"""Matching a crowded image in chunks gives the pairs of a single chunk."""

import numpy as np
import pytest

from prae_deploy import Detections
from prae_deploy.data.dataset import GroundTruth, Label
from prae_deploy.evaluation import matching


@pytest.mark.parametrize("seed", range(5))
def test_pairs_are_independent_of_chunk_size(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 300, (2, 200, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(0, 60, corners.shape)], axis=2)
    detections = Detections(np.float32(boxes[0]), np.linspace(1, 0.1, 200), rng.integers(0, 2, 200))
    objects = GroundTruth.from_labels(
        [Label(box=tuple(box), category=n % 2, crowd=n % 9 == 0) for n, box in enumerate(boxes[1])]
    )

    def find_pairs():
        matcher = matching.Matcher(np.ones(2, bool))
        matcher.add_image(detections, objects)
        return matcher.get_overlaps().pairs.tolist()

    expected = find_pairs()
    monkeypatch.setattr(matching, "_MAX_CHUNK_PAIRS", 1500)
    assert find_pairs() == expected and len(expected) > 50

"""Small seeded inputs for the functions on arrays."""

import numpy as np

from tests.cases import make_crowd


def make_labelled_boxes(size, seed=0):
    rng = np.random.default_rng(seed)
    return (
        np.float32(make_crowd(rng, size)),
        rng.random(size, np.float32),
        rng.integers(3, size=size),
    )


def make_v5_output(batch=1, anchors=336, classes=5, seed=0):
    rng = np.random.default_rng(seed)
    corners = np.stack([make_crowd(rng, anchors) for _ in range(batch)])
    low, high = corners[..., :2], corners[..., 2:]
    scores = rng.random((batch, anchors, 1 + classes)) ** 3
    return np.concatenate([(low + high) / 2, high - low, scores], axis=2, dtype=np.float32)


def make_v8_output(**options):
    return np.delete(make_v5_output(**options), 4, axis=2).swapaxes(1, 2).copy()

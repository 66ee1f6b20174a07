"""Raising `max_detections` and `max_candidates` to fit the most crowded sample image."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..runtime.arrays.cluster import run_cluster_node
from ..runtime.truncation import CANDIDATES_PER_OBJECT, DEFAULT_SCORE_THRESHOLD
from ..spec.head import Head
from ..spec.nodes import ClusterNodeSpec
from ..spec.settings import MAX_CANDIDATES, MAX_PORTABLE_TOP_K, MIN_DEPLOYMENT_THRESHOLD, Options

log = logging.getLogger(__name__)

_HEADROOM = 1.5


class RowCounts(NamedTuple):
    """The limits that one image requires, by option name."""

    max_detections: int
    max_candidates: int


def count_rows(
    head: Head, tensors: Sequence[NDArray[np.floating]], options: Options, capacity: int
) -> RowCounts:
    """Cluster the first image of `tensors`. The result is exact up to `capacity` candidates."""
    settings = options.resolve_settings(head)
    min_threshold = settings.candidate_threshold
    if "candidate_threshold" not in options.explicit_names:
        min_threshold = min(min_threshold, settings.score_threshold)
    # A low threshold is for measuring AP, where weak boxes are always truncated.
    is_evaluation = min_threshold < MIN_DEPLOYMENT_THRESHOLD
    settings = replace(
        settings,
        candidate_threshold=DEFAULT_SCORE_THRESHOLD if is_evaluation else min_threshold,
        score_threshold=DEFAULT_SCORE_THRESHOLD if is_evaluation else settings.score_threshold,
        max_candidates=capacity,
        max_detections=capacity,
        classes=None,
        class_thresholds=(),
    )
    detections = run_cluster_node([x[:1] for x in tensors], ClusterNodeSpec(head, settings))
    min_candidate_count = is_evaluation * CANDIDATES_PER_OBJECT * len(detections)
    return RowCounts(len(detections), max(detections.candidates or 0, min_candidate_count))


def raise_limits(options: Options, head: Head, counts_per_image: Iterable[RowCounts]) -> Options:
    """Return `options` with the limits that the user did not set raised to fit every image."""
    settings = options.resolve_settings(head)
    is_portable = options.target_options.target == "portable"
    max_capacity = MAX_PORTABLE_TOP_K if is_portable else MAX_CANDIDATES
    for name, counts in zip(RowCounts._fields, zip(*counts_per_image, strict=True), strict=True):
        capacity = min(64 * ceil(_HEADROOM * max(counts) / 64), max_capacity)
        if name not in options.explicit_names and capacity > getattr(settings, name):
            log.warning(f"The images are crowded, so {name} is raised to {capacity:,}.")
            settings = replace(settings, **{name: capacity})  # type: ignore[arg-type]
    return replace(options, settings=settings)

"""Per-class score thresholds for a target precision."""

from collections.abc import Sequence

import numpy as np

from .matching import Overlaps
from .metrics import MatchCounts
from .schema import PrecisionThresholds

# Each class's precision is also smoothed with this many pseudo-detections of the mean precision.
_PRIOR_DETECTIONS = 10


def find_precision_thresholds(
    overlaps: Overlaps, precision: float, lowest_thresholds: Sequence[float], names: Sequence[str]
) -> PrecisionThresholds:
    """Find each class's lowest threshold at which it reaches `precision`.

    Args:
        overlaps: The detections at the model's thresholds.
        precision: The target precision.
        lowest_thresholds: Each class's current threshold, where its search starts.
        names: The model's class names. May be empty.

    Returns:
        The thresholds, with 1 for a class that never reaches the target, and the metrics at them.
    """
    steps = np.arange(201) / 200
    counts, classes = (
        MatchCounts.from_thresholds(overlaps, steps),
        np.arange(len(overlaps.labelled_classes)),
    )
    detection_counts, mean_precision = (
        counts.tp + counts.fp,
        counts.sum_classes().precision[:, None],
    )
    smoothed_precision = (counts.tp + _PRIOR_DETECTIONS * mean_precision) / (
        detection_counts + _PRIOR_DETECTIONS
    )
    lower_bounds = np.array(lowest_thresholds)
    is_sufficient = (
        (counts.tp >= precision * detection_counts)
        & (smoothed_precision >= precision)
        & (steps[:, None] >= lower_bounds)
    )
    step_indices = np.where(is_sufficient.any(axis=0), is_sufficient.argmax(axis=0), -1)
    selected_counts = MatchCounts(
        counts.tp[step_indices, classes], counts.fp[step_indices, classes], counts.object_count[0]
    )
    total = selected_counts.sum_classes()
    thresholds = {
        _format_class_key(index, names): float(steps[step_indices[index]])
        for index in np.flatnonzero(overlaps.labelled_classes).tolist()
    }
    return {
        "wanted": precision,
        "precision": float(total.precision),
        "recall": float(total.recall),
        "f1": float(total.f1),
        "class_thresholds": thresholds,
    }


def _format_class_key(index: int, names: Sequence[str]) -> str:
    """The class name if `--class-thresholds` would parse it as this class, else the index."""
    name = names[index] if names else ""
    is_plain = name.isprintable() and name == name.strip() and "," not in name
    return name if name and is_plain and names.count(name) == 1 else str(index)

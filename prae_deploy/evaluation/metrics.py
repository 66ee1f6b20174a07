"""Metrics at a score threshold: precision, recall, F1, duplicates and calibration error."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.boxes import compute_iou
from ..data.detections import Detections
from ..data.oriented_boxes import compute_corners, compute_polygon_iou
from .matching import FALSE_POSITIVE, IGNORED, IOU_THRESHOLDS, TRUE_POSITIVE, Overlaps

F1_IOU = 0.5
DUPLICATE_IOU = 0.6
RELIABILITY_BINS = 10


class MatchCounts(NamedTuple):
    """Counts of true positives, false positives and objects at IoU 0.5; 0-d or broadcastable."""

    tp: NDArray[np.int64]
    fp: NDArray[np.int64]
    object_count: NDArray[np.int64]

    @classmethod
    def from_overlaps(
        cls, overlaps: Overlaps, draws: NDArray[np.integer] | None = None
    ) -> "MatchCounts":
        """Totals, or one per resample if `draws` [resamples, images] has the multiplicities."""
        draws = np.ones(overlaps.image_count, np.int64) if draws is None else draws
        (match_labels,) = overlaps.match_detections([F1_IOU])
        detection_images, object_images = (
            overlaps.detections["image"],
            overlaps.objects["image"][overlaps.get_required_mask()],
        )
        image_indices = (
            detection_images[match_labels == TRUE_POSITIVE],
            detection_images[match_labels == FALSE_POSITIVE],
            object_images,
        )
        return cls(
            *(
                draws @ np.bincount(images, minlength=overlaps.image_count)
                for images in image_indices
            )
        )

    @classmethod
    def from_thresholds(cls, overlaps: Overlaps, thresholds: NDArray[np.number]) -> "MatchCounts":
        """[thresholds, classes], for increasing `thresholds`."""
        detections, (match_labels,) = overlaps.detections, overlaps.match_detections([F1_IOU])
        threshold_indices, classes = (
            np.searchsorted(thresholds, detections["score"]),
            len(overlaps.labelled_classes),
        )
        counts = np.zeros((3, len(thresholds) + 1, classes), np.int32)
        np.add.at(counts, (match_labels, threshold_indices, detections["class"]), 1)
        above = counts[:, :0:-1].cumsum(axis=1)[:, ::-1]
        object_counts = np.bincount(
            overlaps.objects["class"][overlaps.get_required_mask()], minlength=classes
        )
        return cls(above[TRUE_POSITIVE], above[FALSE_POSITIVE], object_counts[None])

    def sum_classes(self) -> "MatchCounts":
        """Summed over the last axis."""
        return MatchCounts(*(counts.sum(axis=-1) for counts in self))

    @property
    def precision(self) -> NDArray[np.float64]:
        return self.tp / np.maximum(self.tp + self.fp, 1)

    @property
    def recall(self) -> NDArray[np.float64]:
        return self.tp / np.maximum(self.object_count, 1)

    @property
    def f1(self) -> NDArray[np.float64]:
        return 2 * self.tp / np.maximum(self.tp + self.fp + self.object_count, 1)


def find_best_f1(overlaps: Overlaps, margin: float = 0.0) -> tuple[float, float]:
    """Search all score thresholds for the best F1.

    Args:
        overlaps: The detections and objects.
        margin: Unless the best F1 exceeds that of keeping every detection by this many standard
            errors, every detection is kept.

    Returns:
        The F1 and its threshold, which is halfway between two scores.
    """
    scores = overlaps.detections["score"]
    if not len(scores):
        return 0.0, 0.0
    order = np.argsort(-scores)
    scores, match_labels = (
        scores[order].astype(np.float64),
        overlaps.match_detections([F1_IOU])[0, order],
    )
    tp, fp = np.cumsum(match_labels == TRUE_POSITIVE), np.cumsum(match_labels == FALSE_POSITIVE)
    f1 = MatchCounts(tp, fp, overlaps.get_required_mask().sum(keepdims=True)).f1
    cutoffs = np.flatnonzero(np.diff(scores, append=-1))
    cutoff = cutoffs[f1[cutoffs].argmax()]

    # Dropping detections raises F1 if a fraction of less than F1 / 2 of them are true positives.
    dropped_tp, break_even = tp[-1] - tp[cutoff], f1[-1] / 2
    dropped = dropped_tp + fp[-1] - fp[cutoff]
    if margin and break_even * dropped - dropped_tp < margin * np.sqrt(
        dropped * break_even * (1 - break_even)
    ):
        cutoff = cutoffs[-1]
    return float(f1[cutoff]), float(scores[cutoff : cutoff + 2].sum() / 2)


def count_duplicates(detections: Detections) -> int:
    """Boxes that overlap a higher-scoring one of their class by more than 0.6."""
    count = 0
    for category in np.flatnonzero(np.bincount(detections.classes) > 1):
        is_member = detections.classes == category
        boxes, oriented = detections.boxes[is_member], detections.oriented_boxes
        for start in range(0, len(boxes), 512):
            rows, columns = slice(start, start + 512), slice(start + 512)
            if oriented is None:
                ious = compute_iou(boxes[rows], boxes[columns])
            else:
                members = oriented[is_member]
                ious = compute_polygon_iou(members[rows], compute_corners(members[columns]))
            is_duplicate = ious > DUPLICATE_IOU
            count += int(np.tril(is_duplicate, start - 1).any(axis=1).sum())
    return count


def compute_match_rates(
    overlaps: Overlaps, thresholds: Sequence[float] = IOU_THRESHOLDS
) -> NDArray[np.float64]:
    """For each detection, the fraction of the IoU thresholds at which it matches.

    NaN for one that is ignored at all of them.
    """
    match_labels = overlaps.match_detections(thresholds)
    return np.where(
        (match_labels == IGNORED).all(axis=0), np.nan, (match_labels == TRUE_POSITIVE).mean(axis=0)
    )


class Reliability(NamedTuple):
    """For each tenth of the score range that has detections: mean score and match rate."""

    scores: NDArray[np.float64]
    match_rates: NDArray[np.float64]
    counts: NDArray[np.int64]

    @classmethod
    def from_scores(
        cls, scores: NDArray[np.floating], match_rates: NDArray[np.floating]
    ) -> "Reliability":
        """Bin `scores` [N]. Detections whose entry in `match_rates` [N] is NaN are ignored."""
        is_evaluated = ~np.isnan(match_rates)
        scores, match_rates = scores[is_evaluated], match_rates[is_evaluated]
        bins = np.minimum(scores * RELIABILITY_BINS, RELIABILITY_BINS - 1).astype(int)
        counts = np.bincount(bins)
        used = counts > 0
        means = (np.bincount(bins, values)[used] / counts[used] for values in (scores, match_rates))
        return cls(next(means), next(means), counts[used])

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(
            np.abs(self.scores - self.match_rates) @ self.counts / max(int(self.counts.sum()), 1)
        )

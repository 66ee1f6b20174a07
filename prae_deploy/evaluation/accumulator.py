"""One method's metrics on a data set, accumulated image by image."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.dataset import GroundTruth
from ..data.detections import Detections
from .bootstrap import compute_confidence_interval, resample_images
from .matching import ANY_SIZE, IOU_THRESHOLDS, IouType, Matcher, Overlaps
from .metrics import MatchCounts, Reliability, compute_match_rates, count_duplicates, find_best_f1
from .precision import (
    AREA_RANGES,
    COCO_MAX_DETECTIONS,
    compute_average_precision,
    exceeds_coco_limit,
    iter_class_precisions,
)
from .schema import ClassMetrics, Curve, Details, Gains, Summary

_CURVE_THRESHOLDS = np.arange(100) / 100
_AP_KEYS: dict[IouType, Literal["mask_ap", "keypoint_ap"]] = {
    "masks": "mask_ap",
    "keypoints": "keypoint_ap",
}


class MethodDetections(NamedTuple):
    """A method's detections in one image."""

    thresholded: Detections
    """At the operating threshold."""
    ranked: Detections
    """For AP: at the lowest available threshold. May be `thresholded` itself."""
    by_lower_threshold: Mapping[float, Detections] = {}
    """The detections at each of some thresholds below the operating one."""


class MetricAccumulator:
    """Add all images before reading a metric: the results are cached.

    Args:
        labelled_classes: For each class, whether its detections can be evaluated.
        iou_types: The types whose AP is computed in addition to that of boxes.
        threshold: The operating score threshold.
        fixed_classes: Classes with their own threshold, which the threshold sweep does not filter.
    """

    def __init__(
        self,
        labelled_classes: NDArray[np.bool_],
        iou_types: Sequence[IouType] = (),
        threshold: float = 0.0,
        fixed_classes: Sequence[int] = (),
    ) -> None:
        self._threshold, self._fixed_classes = threshold, fixed_classes
        self._lower_matchers: dict[float, Matcher] = defaultdict(lambda: Matcher(labelled_classes))
        self._thresholded_matcher, self._ranked_matcher = (
            Matcher(labelled_classes),
            Matcher(labelled_classes),
        )
        self._extra_matchers = [Matcher(labelled_classes, iou_type) for iou_type in iou_types]
        self._duplicate_count = 0

    def add_image(self, method_detections: MethodDetections, objects: GroundTruth) -> None:
        """Match one image's detections with its ground truth `objects`."""
        self._thresholded_matcher.add_image(method_detections.thresholded, objects)
        self._duplicate_count += count_duplicates(method_detections.thresholded)
        for matcher in (self._ranked_matcher, *self._extra_matchers):
            matcher.add_image(method_detections.ranked, objects)
        for threshold, detections in method_detections.by_lower_threshold.items():
            self._lower_matchers[threshold].add_image(detections, objects)

    @cached_property
    def thresholded(self) -> Overlaps:
        return self._thresholded_matcher.get_overlaps()

    @cached_property
    def ranked(self) -> Overlaps:
        return self._ranked_matcher.get_overlaps()

    @cached_property
    def summary(self) -> Summary:
        (ap_by_iou,) = compute_average_precision(self.ranked)
        best_threshold, best_overlaps = self._best_f1_point
        counts, best_counts = map(MatchCounts.from_overlaps, (self.thresholded, best_overlaps))
        return {
            "ap": _replace_nan(ap_by_iou.mean()),
            "ap50": _replace_nan(ap_by_iou[0]),
            "ap75": _replace_nan(ap_by_iou[5]),
            "precision": float(counts.precision),
            "recall": float(counts.recall),
            "f1": float(counts.f1),
            "best_precision": float(best_counts.precision),
            "best_recall": float(best_counts.recall),
            "best_f1": float(best_counts.f1),
            "best_f1_threshold": best_threshold,
            "duplicates": self._duplicate_count / max(len(self.thresholded.detections), 1),
        }

    def compute_curve(self) -> Curve:
        """Precision, recall and F1 at increasing thresholds, until no detection is left."""
        thresholds = np.union1d(_CURVE_THRESHOLDS, [self._threshold, self._best_f1_point[0]])
        thresholds = thresholds[thresholds >= self._threshold]
        counts = MatchCounts.from_thresholds(self._sweep_overlaps, thresholds).sum_classes()
        length = max(1, int(np.count_nonzero(counts.tp + counts.fp)))
        lower_thresholds = sorted(self._lower_matchers)
        lower = [
            MatchCounts.from_overlaps(self._lower_matchers[threshold].get_overlaps())
            for threshold in lower_thresholds
        ]
        return {
            "threshold": lower_thresholds + thresholds[:length].tolist(),
            "precision": [float(x.precision) for x in lower] + counts.precision[:length].tolist(),
            "recall": [float(x.recall) for x in lower] + counts.recall[:length].tolist(),
            "f1": [float(x.f1) for x in lower] + counts.f1[:length].tolist(),
        }

    def compute_class_metrics(self, names: Sequence[str]) -> list[ClassMetrics]:
        """The metrics of each class that has objects. Without `names`, its index is its name."""
        counts = MatchCounts.from_thresholds(self.thresholded, np.zeros(1))
        (precision,), (recall,), (f1,) = counts.precision, counts.recall, counts.f1
        return [
            {
                "class": index,
                "name": names[index] if names else str(index),
                "objects": int(object_counts.sum()),
                "ap": float(ap.mean()),
                "ap50": float(ap[0, 0]),
                "precision": float(precision[index]),
                "recall": float(recall[index]),
                "f1": float(f1[index]),
            }
            for index, ap, object_counts in iter_class_precisions(self.ranked)
        ]

    def compute_details(self, match_ious: Sequence[float] = IOU_THRESHOLDS) -> Details:
        """The remaining metrics. The calibration error's target is the match at `match_ious`."""
        scores = self.thresholded.detections["score"]
        match_rates = compute_match_rates(self.thresholded, match_ious)
        details: Details = {
            "ap_small": _compute_mean_ap(self.ranked, AREA_RANGES["small"]),
            "ap_medium": _compute_mean_ap(self.ranked, AREA_RANGES["medium"]),
            "ap_large": _compute_mean_ap(self.ranked, AREA_RANGES["large"]),
            "ap_of_output": _compute_mean_ap(self.thresholded),
            "ece": Reliability.from_scores(scores, match_rates).error,
            "images": self.thresholded.image_count,
            "objects": int(self.thresholded.get_required_mask().sum()),
            "detections": len(scores),
        }
        for matcher in self._extra_matchers:
            details[_AP_KEYS[matcher.iou_type]] = _compute_mean_ap(matcher.get_overlaps())
        return details

    def get_notes(self) -> list[str]:
        """A note for each IoU type whose AP does not apply COCO's detection limit."""
        extra_overlaps = (matcher.get_overlaps() for matcher in self._extra_matchers)
        return [
            f"An image has more than {COCO_MAX_DETECTIONS[overlaps.iou_type]} objects of one "
            f"class, so the AP of {overlaps.iou_type} counts every detection, where COCO's counts "
            "only that many."
            for overlaps in (self.ranked, *extra_overlaps)
            if exceeds_coco_limit(overlaps)
        ]

    def compute_gain(self, other: "MetricAccumulator") -> Gains:
        """This method's AP and best F1 minus those of `other`, with paired 95% intervals.

        Both must hold the same images in the same order, and at least one labelled object.
        """
        ap, other_ap = self.summary["ap"], other.summary["ap"]
        assert ap is not None and other_ap is not None
        ap_differences, f1_differences = self._resampled_metrics - other._resampled_metrics
        return {
            "ap_gain": ap - other_ap,
            "ap_gain_interval": compute_confidence_interval(ap_differences),
            "f1_gain": self.summary["best_f1"] - other.summary["best_f1"],
            "f1_gain_interval": compute_confidence_interval(f1_differences),
        }

    @cached_property
    def _sweep_overlaps(self) -> Overlaps:
        """`thresholded` with score 1 for the fixed classes, so that no threshold removes them."""
        detections = self.thresholded.detections
        return self.thresholded.replace_scores(
            np.where(np.isin(detections["class"], self._fixed_classes), 1, detections["score"])
        )

    @cached_property
    def _best_f1_point(self) -> tuple[float, Overlaps]:
        """The threshold with the best F1, and the overlaps of the detections above it."""
        threshold = max(find_best_f1(self._sweep_overlaps)[1], self._threshold)
        points = [(threshold, self._sweep_overlaps.filter_by_score(threshold))]
        points += [
            (t, self._lower_matchers[t].get_overlaps())
            for t in sorted(self._lower_matchers, reverse=True)
        ]
        return max(points, key=lambda point: MatchCounts.from_overlaps(point[1]).f1)

    @cached_property
    def _resampled_metrics(self) -> NDArray[np.float64]:
        """[2, resamples]: AP and best F1."""
        draws = resample_images(self.thresholded.image_count)
        ap = compute_average_precision(self.ranked, draws).mean(axis=1)
        return np.stack([ap, MatchCounts.from_overlaps(self._best_f1_point[1], draws).f1])


def _compute_mean_ap(overlaps: Overlaps, sizes: tuple[float, float] = ANY_SIZE) -> float | None:
    return _replace_nan(compute_average_precision(overlaps, sizes=sizes).mean())


def _replace_nan(value: float) -> float | None:
    """JSON has no NaN, which is the AP of an empty set of objects."""
    return None if np.isnan(value) else float(value)

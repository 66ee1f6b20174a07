"""Comparing two preprocessings of one head configuration, image by image.

A wrong channel order, mean or resize mode still locates most objects, so both views agree about as
well as under the correct one. It lowers their scores, which is what this comparison measures.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf

import cv2
import numpy as np
from numpy.typing import NDArray

from ..data.detections import Detections
from .flip_consistency import MIN_SCORE, compute_overlaps
from .trials import BATCH_SIZE, SCREENING_SIZE, ImageSample, Trial, extend_trials

SIGNIFICANT_Z = 1.64
"""A one-sided test at 5%, applied once, after the last image."""
DECISIVE_Z = 2.3
"""Ends a comparison early, or overrides a prior. It is stricter, as every batch is tested."""
_MAX_IMAGE_COUNT = 80
# After this many images, a comparison continues only while its result could matter.
_SUFFICIENT_IMAGE_COUNT = 32
# Keeps an image with one marginal box from counting as much as one with several objects.
_CONFIDENCE_EPSILON = 0.05
_CONFIDENT_SCORE, _MATCH_SCORE, _MATCH_IOU = 0.5, 0.4, 0.5
_MAX_MISSED_FRACTION, _MAX_MISSED_COUNT = 0.15, 2


@dataclass(frozen=True)
class PairedComparison:
    """`alternative` against `baseline` on the first `image_count` images."""

    baseline: Trial
    alternative: Trial
    image_count: int

    @cached_property
    def _confidences(self) -> NDArray[np.float64]:
        trials = self.baseline, self.alternative
        return np.array([[*map(_sum_confidence, x.views[: self.image_count])] for x in trials])

    @property
    def z_score(self) -> float:
        """The statistic of a sign-flip test. It is positive if `alternative` is better."""
        before, after = self._confidences
        # A sum's variance grows with the sum; without this, one crowded image would decide.
        gains = (after - before) / np.sqrt(after + before + _CONFIDENCE_EPSILON)
        return float(gains.sum() / norm) if (norm := np.linalg.norm(gains)) else 0.0

    @property
    def ratio(self) -> float:
        """The total confidence of `alternative` over that of `baseline`."""
        before, after = self._confidences.sum(axis=1) + _CONFIDENCE_EPSILON
        return float(after / before)

    @property
    def max_ratio(self) -> float:
        """An upper confidence bound on `ratio`; infinite if too few images have detections."""
        before, after = self._confidences
        if (image_count := np.count_nonzero(before)) < SCREENING_SIZE:
            return inf
        standard_error = np.linalg.norm(after - self.ratio * before) / before.sum()
        # Approximates Student's t quantile, with Bessel's correction.
        factor = DECISIVE_Z * image_count / (image_count - 2)
        return float(self.ratio + factor * standard_error)

    @cached_property
    def detections_differ(self) -> bool:
        """Whether either trial misses over 15% of the other's confident objects."""
        first, second = (
            [views[0] for views in trial.views[: self.image_count]]
            for trial in (self.baseline, self.alternative)
        )
        return _has_missed_objects(first, second) or _has_missed_objects(second, first)


def compare_paired(
    baseline: Trial, alternative: Trial, sample: ImageSample, min_ratio: float | None
) -> PairedComparison:
    """Run both trials on batches of images until more would not change the decision.

    Args:
        baseline: The preprocessing that is kept unless `alternative` is better.
        alternative: The preprocessing that is compared with it.
        sample: The images.
        min_ratio: The `ratio` that overrides the prior for `baseline`; None if it has no prior.
    """
    for count in range(SCREENING_SIZE, _MAX_IMAGE_COUNT + 1, SCREENING_SIZE):
        images = sample.load_images(count)
        extend_trials([baseline, alternative], images)
        result = PairedComparison(baseline, alternative, len(images))
        if len(images) < count or (min_ratio and result.max_ratio < min_ratio):
            break
        if count % BATCH_SIZE:
            continue
        is_sufficient = count >= _SUFFICIENT_IMAGE_COUNT
        if abs(result.z_score) >= DECISIVE_Z:
            break
        if min_ratio is None:
            if is_sufficient and not result.detections_differ:
                break
        elif result.ratio < (min_ratio if is_sufficient else 0.85 * min_ratio):
            break
    return result


def _sum_confidence(views: Sequence[Detections]) -> float:
    """Σ (score − MIN_SCORE) · (best IoU with a box of its class in the other view)."""
    overlaps = compute_overlaps(*views)
    return sum(
        float(np.maximum(view.scores - MIN_SCORE, 0) @ overlaps.max(axis, initial=0))
        for axis, view in zip((1, 0), views, strict=True)
    )


def _has_missed_objects(references: Sequence[Detections], others: Sequence[Detections]) -> bool:
    is_missed: list[bool] = []
    for reference, other in zip(references, others, strict=True):
        corners, scores = reference.boxes, reference.scores
        rectangles = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        objects = cv2.dnn.NMSBoxesBatched(
            rectangles.tolist(),
            scores.tolist(),
            reference.classes.tolist(),
            _CONFIDENT_SCORE,
            _MATCH_IOU,
        )
        overlaps = compute_overlaps(reference, other) * (other.scores >= _MATCH_SCORE)
        is_missed += [overlaps[index].max(initial=0) < _MATCH_IOU for index in objects]
    count, fraction = len(is_missed), _MAX_MISSED_FRACTION
    # Among few objects, scores near the threshold alone exceed the fraction.
    standard_error = (count * fraction * (1 - fraction)) ** 0.5
    return sum(is_missed) > max(count * fraction + standard_error, _MAX_MISSED_COUNT)

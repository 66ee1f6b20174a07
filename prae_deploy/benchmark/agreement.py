"""A check that methods produce equivalent detections, made before they are timed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..data.boxes import compute_iou
from ..data.detections import Detections
from ..errors import PraeError

# A box that NMS suppresses has IoU above 0.45 with a kept one, and box voting shifts coordinates.
_MIN_MATCH_IOU = 0.3
_CHECKED_DETECTION_COUNT = 5
_CONFIDENCE_MARGIN = 0.25


def check_agreement(
    method_names: str, expected: Sequence[Detections], actual: Sequence[Detections]
) -> None:
    """Require that `actual` matches at least half of each image's top five `expected` detections.

    A match has the same class and IoU of at least 0.3. CP-Cluster and NMS differ by design at lower
    scores, so the other detections are not compared.

    Args:
        method_names: Names the two methods in the error message.
        expected: Each image's detections, by descending score.
        actual: The other method's detections in the same images.

    Raises:
        PraeError: An image has too few matches.
    """
    for image_index, (reference, candidate) in enumerate(zip(expected, actual, strict=True)):
        is_matched = _find_matches(reference, slice(_CHECKED_DETECTION_COUNT), candidate)
        unmatched_count = (~is_matched).sum()
        if 2 * unmatched_count > len(is_matched):
            raise PraeError(
                f"{method_names} disagree on {unmatched_count} of the top {len(is_matched)} "
                f"detections in image {image_index}, so their times cannot be compared"
            )


def check_confident_agreement(
    method_names: str,
    expected: Sequence[Detections],
    actual: Sequence[Detections],
    score_threshold: float,
) -> None:
    """Require that `actual` matches half of the confident `expected` detections of all images.

    This is for methods that pad an image differently, which may change any single detection.

    Args:
        method_names: Names the two methods in the error message.
        expected: Each image's detections. Those well above `score_threshold` are confident.
        actual: The other method's detections in the same images.
        score_threshold: The lowest score that the methods report.

    Raises:
        PraeError: There are too few matches.
    """
    is_matched: list[bool] = []
    for reference, candidate in zip(expected, actual, strict=True):
        rows = np.flatnonzero(reference.scores > score_threshold + _CONFIDENCE_MARGIN)
        is_matched += _find_matches(reference, rows, candidate).tolist()
    if 2 * (unmatched_count := is_matched.count(False)) > len(is_matched):
        raise PraeError(
            f"{method_names} disagree on {unmatched_count} of {len(is_matched)} confident "
            "detections, so their times cannot be compared"
        )


def _find_matches(
    reference: Detections, rows: slice | NDArray[np.intp], candidate: Detections
) -> NDArray[np.bool_]:
    """Return whether each of the `rows` of `reference` has a match in `candidate`."""
    overlaps = compute_iou(reference.boxes[rows], candidate.boxes) >= _MIN_MATCH_IOU
    return np.any(overlaps & (reference.classes[rows, None] == candidate.classes), axis=1)

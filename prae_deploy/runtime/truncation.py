"""Reporting confident boxes that `max_detections` or `max_candidates` dropped."""

from collections import Counter
from collections.abc import Iterator

from ..data.detections import Detections
from ..spec.settings import MIN_DEPLOYMENT_THRESHOLD, Settings

DEFAULT_SCORE_THRESHOLD = Settings.score_threshold
# A detector gives about ten confident boxes for an object. This leaves a margin.
CANDIDATES_PER_OBJECT = 16

_EFFECTS = {
    "max_detections": "the output's {:,} rows were full, so weaker detections may be missing",
    "max_candidates": "there were more than {:,} candidates, and the weakest were dropped",
}


class TruncationWarning(UserWarning):
    """`max_detections` or `max_candidates` was too low for an image."""


def find_reached_limits(
    detections: Detections, settings: Settings, member_rows: int = 0, member_capacity: int = 1
) -> list[str]:
    """Return the names of the limits that truncated `detections`.

    Args:
        detections: One image's final detections.
        settings: The limits and the candidate threshold.
        member_rows: If later nodes filter the rows of CpCluster, the most that one node had above
            `PostprocessSpec.member_row_threshold`.
        member_capacity: The row count at which such a node is full.
    """
    is_full = len(detections) >= settings.max_detections
    is_truncated = (detections.candidates or 0) > settings.max_candidates
    if (is_full or is_truncated) and settings.candidate_threshold < MIN_DEPLOYMENT_THRESHOLD:
        object_count = settings.max_candidates // CANDIDATES_PER_OBJECT + 1
        is_full = _has_confident_rows(detections, settings.max_detections)
        is_truncated &= member_rows >= object_count or _has_confident_rows(detections, object_count)
    is_full |= member_rows >= member_capacity
    return ["max_detections"] * is_full + ["max_candidates"] * is_truncated


def _has_confident_rows(detections: Detections, count: int) -> bool:
    return (
        len(detections) >= count and float(detections.scores[count - 1]) > DEFAULT_SCORE_THRESHOLD
    )


def describe_truncation(option: str, settings: Settings) -> str:
    effect = _EFFECTS[option].format(getattr(settings, option))
    return f"{effect}; raise {option} (--{option.replace('_', '-')})"


def format_truncation_notes(images: Counter[str], settings: Settings) -> Iterator[str]:
    """Yield a message for each limit. `images` counts the images that reached each one."""
    for option, count in images.items():
        yield f"In {count:,} of the images, {describe_truncation(option, settings)}."

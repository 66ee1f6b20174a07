"""The detections that an engine must produce for one input, with their tolerances.

Rounding can change which of two overlapping boxes is kept, so a fixed tolerance alone would reject
correct engines. The CPU therefore also runs perturbed copies of the input. A detection is required
only if every run has it, and is allowed if any run has it.

`templates/runner/expectation.h` applies the result on a device without Python.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..data.oriented_boxes import compute_hulls
from ..runtime.backends.protocol import Tensors
from ..spec import nodes

type DetectionRows = NDArray[np.float64]
"""[N, 6]: x1, y1, x2, y2, score and class. An oriented box has its hull, and its skew last."""

_SCORE, _CLASS, _BOX_TOLERANCE, _SCORE_TOLERANCE, _IS_REQUIRED, _SKEW = range(4, 10)
# Below this score, `multi_label` presets output many near-equal boxes in an arbitrary order.
_MIN_COMPARED_SCORE = 0.05


class Tolerance(NamedTuple):
    score: float
    box_pixels: float
    box_fraction: float
    """Of a box's longer side; added to `box_pixels`."""
    mismatch_fraction: float
    """Of the required detections: how many may be missing or unexpected, rounded down."""


def read_detection_rows(outputs: Tensors) -> list[DetectionRows]:
    """The detections of each image in a fused model's `outputs`."""
    if nodes.PACKED in outputs:
        return [_unpack_rows(x[x[:, _SCORE] != 0].astype(float)) for x in outputs[nodes.PACKED]]
    tensors = [outputs[name] for name in (nodes.COUNT, *nodes.DETECTIONS)]
    if nodes.ORIENTED_BOXES in outputs:
        tensors.append(_compute_skew(outputs[nodes.ORIENTED_BOXES]))
    images = zip(*tensors, strict=True)
    return [np.column_stack(values).astype(float)[: count[0]] for count, *values in images]


def _unpack_rows(rows: NDArray[np.float64]) -> DetectionRows:
    if rows.shape[1] != nodes.PACKED_ORIENTED_COLUMNS[-1] + 1:
        return rows[:, :6]
    boxes = rows[:, nodes.PACKED_ORIENTED_COLUMNS]
    return np.column_stack([compute_hulls(boxes), rows[:, _SCORE:6], _compute_skew(boxes)])


def _compute_skew(oriented_boxes: NDArray[np.floating]) -> NDArray[np.floating]:
    """In pixels. With the hull, it tells an oriented box from its mirror image."""
    width, height, angle = np.moveaxis(oriented_boxes[..., 2:], -1, 0)
    return (width**2 - height**2) / (np.hypot(width, height) + 1e-6) * np.sin(angle) * np.cos(angle)


def _get_skew(detections: DetectionRows) -> NDArray[np.float64]:
    """[N], which is 0 for upright boxes."""
    return detections[:, 6:].sum(axis=1)


@dataclass(frozen=True)
class Expectation:
    rows: NDArray[np.float64]
    """[N, 10]: a detection, its box and score tolerances, 1 if required, and its skew."""
    min_score: float
    """A detection with a lower score is never unexpected."""
    max_count: int
    """The most detections that may reach `min_score`."""
    max_mismatches: int

    @classmethod
    def from_runs(
        cls, runs: Sequence[DetectionRows], tolerance: Tolerance, threshold: float, capacity: int
    ) -> Self:
        """Derive the expectation from the CPU's results.

        Args:
            runs: The detections for the input itself, and then for its perturbed copies.
            tolerance: The differences to accept.
            threshold: The model's score threshold.
            capacity: The row count of the model's output.
        """
        reference, *perturbed = runs
        cutoffs = [run[:, _SCORE].min() for run in runs if len(run) >= capacity]
        min_score = max(threshold, _MIN_COMPARED_SCORE, *cutoffs) + tolerance.score
        rows = _add_tolerances(reference, tolerance)
        is_required = reference[:, _SCORE] >= min_score
        for run in perturbed:
            is_required &= _match_rows(rows, run, scale=0.5).any(axis=1)
        rows[:, _IS_REQUIRED] = is_required
        for run in perturbed:
            is_new = ~_match_rows(rows, run, scale=0.5).any(axis=0)
            rows = np.vstack([rows, _add_tolerances(run[is_new], tolerance)])
        max_mismatches = int(tolerance.mismatch_fraction * is_required.sum())
        count = max(np.sum(run[:, _SCORE] >= min_score - tolerance.score) for run in runs)
        return cls(rows, min_score, int(count) + max_mismatches, max_mismatches)

    @property
    def required_count(self) -> int:
        return int(self.rows[:, _IS_REQUIRED].sum())

    def find_mismatches(self, actual: DetectionRows) -> list[str]:
        """One line for each difference, or none if `actual` passes."""
        matches, is_compared = _match_rows(self.rows, actual), ~(actual[:, _SCORE] < self.min_score)
        missing = self.rows[(self.rows[:, _IS_REQUIRED] > 0) & ~matches.any(axis=1), :6]
        unexpected = actual[is_compared & ~matches.any(axis=0), :6]
        mismatches = [f"missing {_format_row(row)}" for row in missing]
        mismatches += [f"unexpected {_format_row(row)}" for row in unexpected]
        if (count := is_compared.sum()) > self.max_count:
            return [*mismatches, f"{count} detections, expected at most {self.max_count}"]
        return mismatches if len(mismatches) > self.max_mismatches else []

    def format_text(self) -> str:
        """The file expected.txt: the row count and the three limits, then one line for each row."""
        header = f"{len(self.rows)} {self.min_score:g} {self.max_count} {self.max_mismatches}"
        return "\n".join([header, *map(_format_row, self.rows), ""])


def _add_tolerances(detections: DetectionRows, tolerance: Tolerance) -> NDArray[np.float64]:
    sides = np.abs(detections[:, 2:4] - detections[:, :2]).max(axis=1)
    rows = np.pad(detections[:, :6], [(0, 0), (0, 4)])
    rows[:, _SKEW] = _get_skew(detections)
    rows[:, _BOX_TOLERANCE] = tolerance.box_pixels + tolerance.box_fraction * sides
    rows[:, _SCORE_TOLERANCE] = tolerance.score
    return rows


def _match_rows(
    rows: NDArray[np.float64], actual: DetectionRows, scale: float = 1.0
) -> NDArray[np.bool_]:
    """[rows, actual]: whether the pair is within `scale` times the row's tolerances."""
    errors = np.abs(rows[:, None, :6] - actual[:, :6])
    skew_errors = np.abs(rows[:, None, _SKEW] - _get_skew(actual))
    return (
        (
            np.maximum(errors[..., :4].max(axis=2), skew_errors)
            <= scale * rows[:, _BOX_TOLERANCE, None]
        )
        & (errors[..., _SCORE] <= scale * rows[:, _SCORE_TOLERANCE, None])
        & (errors[..., _CLASS] == 0)
    )


def _format_row(row: NDArray[np.float64]) -> str:
    return " ".join(f"{value:g}" for value in row)

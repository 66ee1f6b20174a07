"""A calibration table, with its optional context network and the settings it is valid for."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike, NDArray

from ..errors import PraeError
from .serialization import UnitFloat
from .settings import MAX_PORTABLE_TOP_K, CalibrationMethod, Preset

MAX_KNOTS = 1024
CONTEXT_INPUT_COUNT, CONTEXT_UNIT_COUNT = 12, 16
MAX_CONTEXT_ROWS = MAX_PORTABLE_TOP_K
"""A context network compares every pair of detections."""

_Weight = Annotated[float, Meta(ge=-1e6, le=1e6)]


def _make_length_constraint(length: int) -> Meta:
    return Meta(min_length=length, max_length=length)


_HiddenRow = Annotated[tuple[_Weight, ...], _make_length_constraint(CONTEXT_UNIT_COUNT)]


@dataclass(frozen=True)
class ContextNetwork:
    """A network whose output is added to a score's logit. Each layer's last row is its bias."""

    hidden: Annotated[tuple[_HiddenRow, ...], _make_length_constraint(CONTEXT_INPUT_COUNT + 1)]
    output: Annotated[tuple[_Weight, ...], _make_length_constraint(CONTEXT_UNIT_COUNT + 1)]
    neighbor_count: Annotated[int, Meta(ge=1, le=MAX_CONTEXT_ROWS)] | None = None
    """The `max_detections` of the fit. The inputs read that many of an image's best detections,
    whatever the model outputs. If None (format 2), the model's `max_detections` is assumed."""

    @classmethod
    def from_arrays(
        cls, hidden: NDArray[np.floating], output: NDArray[np.floating], neighbor_count: int | None
    ) -> Self:
        return cls(tuple(map(tuple, hidden.tolist())), tuple(output.tolist()), neighbor_count)

    @classmethod
    def create_zeros(cls, neighbor_count: int | None) -> Self:
        """A network that changes no score."""
        hidden = np.zeros((CONTEXT_INPUT_COUNT + 1, CONTEXT_UNIT_COUNT))
        return cls.from_arrays(hidden, np.zeros(CONTEXT_UNIT_COUNT + 1), neighbor_count)

    def compute_scores(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """The scores [N] for `inputs` [N, 12], whose first column is the score's logit."""
        hidden, output = np.array(self.hidden, np.float32), np.array(self.output, np.float32)
        units = inputs @ hidden[:-1] + hidden[-1]
        return _apply_sigmoid(
            inputs[:, 0] + units * _apply_sigmoid(units) @ output[:-1] + output[-1]
        )


def _apply_sigmoid(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.exp(-np.logaddexp(0, -logits))


@dataclass(frozen=True)
class TableOrigin:
    """The model and the settings that a table was fitted with."""

    fingerprint: str
    preset: Preset
    lowest_score: UnitFloat
    """The score threshold that the fitted detections had passed."""
    settings: dict[str, Any]
    """The value of each option that affects a score or a box, as JSON has it."""


@dataclass(frozen=True)
class CalibrationTable:
    """A piecewise linear map from a detector's final scores to calibrated scores."""

    method: CalibrationMethod
    match_ious: Annotated[tuple[UnitFloat, ...], Meta(min_length=1)]
    """A calibrated score is the fraction of these IoU thresholds at which a detection matches."""
    operating_threshold: UnitFloat
    """The calibrated score threshold with the best F1, or 0 if no threshold improved F1."""
    knots: Annotated[
        tuple[tuple[UnitFloat, UnitFloat], ...], Meta(min_length=2, max_length=MAX_KNOTS)
    ]
    """Pairs of score and calibrated score. A repeated score is a discontinuity."""
    origin: TableOrigin | None = None
    """None for a table of a result file, and for that of an ensemble's member."""
    fitted_on: dict[str, Any] = field(default_factory=dict)
    """Statistics of the fit, and the `digests` by which `evaluate` recognizes its images."""
    context: ContextNetwork | None = None
    """Applied before the knots."""

    def __post_init__(self) -> None:
        if (self.method == "context") != (self.context is not None):
            state = "missing" if self.context is None else "present"
            raise PraeError(f"method is {self.method}, but the key context is {state}")
        steps = np.diff(self.knots, axis=0)
        is_ordered = steps[:, 0] >= 0 if self.method == "paper" else (steps > 0).all(axis=1)
        if not is_ordered.all():
            index = int(is_ordered.argmin()) + 1
            raise PraeError(
                f"knots[{index}] must be above the previous knot, not {list(self.knots[index])}"
            )
        if (score_range := (self.knots[0][0], self.knots[-1][0])) != (0, 1):
            raise PraeError(f"knots must run from score 0 to score 1, not {list(score_range)}")

    @classmethod
    def create_identity(
        cls, neighbor_count: int | None = None, origin: TableOrigin | None = None
    ) -> Self:
        """A table that changes no score. With `neighbor_count`, it has a context network of zeros.

        A pipeline with such a table yields the scores and context inputs that a fit needs.
        """
        method: CalibrationMethod = "context" if neighbor_count else "monotone"
        context = ContextNetwork.create_zeros(neighbor_count) if neighbor_count else None
        return cls(method, (0.5,), 0.0, ((0.0, 0.0), (1.0, 1.0)), origin, context=context)

    def interpolate_scores(self, scores: ArrayLike) -> NDArray[np.float32]:
        """Map `scores` through the knots, as the lookup nodes do."""
        x, y = np.array(self.knots, np.float32).T
        return np.interp(np.asarray(scores), x, y).astype(np.float32)


def get_default_threshold(operating_threshold: float, preset: Preset) -> float:
    """The score threshold of a calibrated model. The presets for AP keep every detection."""
    return operating_threshold if preset == "deploy" else 0.0

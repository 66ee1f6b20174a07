"""Fitting and cross-validating the context network."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit
from threadpoolctl import threadpool_limits

from ..data.detections import Detections
from ..evaluation.bootstrap import compute_confidence_interval, resample_images
from ..evaluation.matching import Overlaps
from ..evaluation.metrics import find_best_f1
from ..evaluation.precision import compute_average_precision
from ..runtime.pipeline import MemberDetections
from ..spec.calibration import CONTEXT_INPUT_COUNT, CONTEXT_UNIT_COUNT, ContextNetwork
from .curves import round_significant_digits

_FOLD_COUNT, _BLOCK_COUNT = 5, 20
_MAX_ITERATIONS = 200
# Divided by the number of images, so that a small data set is regularized more.
_L2_PENALTY = 3000.0
# Nearly all detections are false positives below this score, and a sample of them is enough.
_SUBSAMPLING_THRESHOLD = 0.03
_MAX_DETECTIONS = 60_000


@dataclass(frozen=True)
class ContextValidation:
    """The effect of rescoring each detection with a network fitted without its image."""

    rescored: Overlaps
    gain: float
    """In AP, with each class weighted by its objects."""
    interval: list[float]
    f1_gain: float

    @property
    def is_improvement(self) -> bool:
        return self.interval[0] > 0 and self.f1_gain >= 0

    def __str__(self) -> str:
        low, high = (f"{100 * end:+.2f}" for end in self.interval)
        return (
            f"On held-out images, the context network changes AP by {100 * self.gain:+.2f} (95% "
            f"interval {low} to {high}; classes weighted by objects) and best F1 by "
            f"{100 * self.f1_gain:+.2f}, so "
            f"{'it is kept' if self.is_improvement else 'it is omitted'}."
        )


class ContextInputs(NamedTuple):
    """One detector's inputs to the context network, over all labelled images."""

    values: NDArray[np.float32]
    """[detections, 12]"""
    neighbor_count: int | None
    """As `ContextNetwork.neighbor_count`."""

    @classmethod
    def from_detections(cls, images: Iterable[Detections], neighbor_count: int | None) -> Self:
        """`images` come from `cluster_member`, with a table that has a context network."""
        members = (x for x in images if isinstance(x, MemberDetections))
        values = [x.context_inputs for x in members if x.context_inputs is not None]
        return cls(np.vstack(values), neighbor_count)


def cross_validate_network(
    overlaps: Overlaps, inputs: NDArray[np.float32], match_rates: NDArray[np.floating]
) -> ContextValidation:
    """Measure the gain of a context network by 5-fold cross-validation over images.

    Args:
        overlaps: The detections and objects.
        inputs: [detections, 12], in the order of `overlaps.detections`.
        match_rates: [detections] of targets; NaN for an ignored detection.
    """
    # Folds are blocks of consecutive images, since those are often frames of one video.
    folds = (
        overlaps.detections["image"].astype(np.int64)
        * _BLOCK_COUNT
        // overlaps.image_count
        % _FOLD_COUNT
    )
    scores = np.zeros(len(inputs), np.float32)
    for fold in np.unique(folds):
        is_held_out = folds == fold
        network = fit_network(inputs[~is_held_out], match_rates[~is_held_out], overlaps.image_count)
        scores[is_held_out] = network.compute_scores(inputs[is_held_out])
    rescored = overlaps.replace_scores(scores)
    draws = np.vstack(
        [np.ones(overlaps.image_count, np.int32), resample_images(overlaps.image_count)]
    )
    before, after = (
        compute_average_precision(x, draws, by_objects=True) for x in (overlaps, rescored)
    )
    gain, *resampled = (after - before).mean(axis=1).tolist()
    f1_gain = find_best_f1(rescored)[0] - find_best_f1(overlaps)[0]
    return ContextValidation(
        rescored, gain, compute_confidence_interval(np.array(resampled)), f1_gain
    )


def fit_network(
    inputs: NDArray[np.float32],
    match_rates: NDArray[np.floating],
    image_count: int,
    neighbor_count: int | None = None,
) -> ContextNetwork:
    """Fit a network by L-BFGS on the cross-entropy. The result is deterministic.

    Args:
        inputs: [detections, 12], whose first column is the score's logit.
        match_rates: [detections] of targets; NaN for an ignored detection.
        image_count: The number of images, which scales the L2 penalty.
        neighbor_count: Stored as `ContextNetwork.neighbor_count`.
    """
    rng, penalty = np.random.default_rng(0), max(_L2_PENALTY / image_count, 1)
    sampling_rates = np.where(
        match_rates > 0, 1, np.minimum(expit(inputs[:, 0]) / _SUBSAMPLING_THRESHOLD, 1)
    )
    sampling_rates *= min(1, _MAX_DETECTIONS / max(sampling_rates.sum(), 1))
    is_sampled = (rng.random(len(match_rates)) < sampling_rates) & ~np.isnan(match_rates)
    if not is_sampled.any():
        return ContextNetwork.create_zeros(neighbor_count)
    inputs, match_rates, weights = (
        x[is_sampled].astype(np.float32) for x in (inputs, match_rates, 1 / sampling_rates)
    )
    mean, std = inputs.mean(axis=0), np.maximum(inputs.std(axis=0), 1e-2)
    standardized = np.column_stack([(inputs - mean) / std, np.ones(len(inputs), np.float32)])

    def unpack_layers(
        values: NDArray[np.floating],
    ) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        hidden, output = np.split(values.astype(np.float32), [-CONTEXT_UNIT_COUNT - 1])
        return hidden.reshape(-1, CONTEXT_UNIT_COUNT), output

    def compute_loss_and_gradient(
        values: NDArray[np.floating],
    ) -> tuple[float, NDArray[np.floating]]:
        hidden, output = unpack_layers(values)
        units = standardized @ hidden
        gates = 0.5 + 0.5 * np.tanh(0.5 * units)  # The sigmoid, several times faster than expit.
        activations = units * gates
        logits = inputs[:, 0] + activations @ output[:-1] + output[-1]
        total = (weights * (np.logaddexp(0, logits) - match_rates * logits)).sum(dtype=np.float64)
        logit_gradient = weights * (expit(logits) - match_rates)
        hidden_gradient = (
            (standardized.T * logit_gradient) @ (gates + activations * (1 - gates)) * output[:-1]
        )
        gradient = np.concatenate(
            [hidden_gradient.ravel(), logit_gradient @ activations, [logit_gradient.sum()]]
        )
        return total + penalty / 2 * values @ values, gradient + penalty * values

    initial_weights = np.append(
        rng.normal(0, 0.3, (CONTEXT_INPUT_COUNT + 1) * CONTEXT_UNIT_COUNT),
        np.zeros(CONTEXT_UNIT_COUNT + 1),
    )
    with threadpool_limits(1):  # NumPy's and SciPy's pools would spin against each other.
        solution = minimize(
            compute_loss_and_gradient,
            initial_weights,
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": _MAX_ITERATIONS},
        )
    hidden, output = unpack_layers(solution.x)
    hidden = np.vstack([hidden[:-1] / std[:, None], hidden[-1] - mean / std @ hidden[:-1]])
    return ContextNetwork.from_arrays(
        round_significant_digits(hidden), round_significant_digits(output), neighbor_count
    )

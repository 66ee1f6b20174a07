"""Fitting a table's knots to the scores and match rates of detections."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression

Knots = NDArray[np.float64]
"""[N, 2] of score and calibrated score, from score 0 to 1. A repeated score is a discontinuity."""

_MIN_BIN_SIZE = 32
_MAX_RANK_EDGES = 48


def fit_monotone_curve(scores: NDArray[np.floating], match_rates: NDArray[np.floating]) -> Knots:
    """Fit a strictly increasing curve through the block centers of an isotonic regression.

    Args:
        scores: [N] of detection scores.
        match_rates: [N] of targets from 0 to 1.
    """
    bins = _assign_bins(scores)
    counts, score_sums, match_sums = (
        np.bincount(bins, weights) for weights in (None, scores, match_rates)
    )
    # Pseudo-counts of 0.5 keep each bin inside (0, 1), so the curve can increase at both ends.
    fit = isotonic_regression((match_sums + 0.5) / (counts + 1), weights=counts)
    block_starts = fit.blocks[:-1]
    x, y = (
        np.add.reduceat(score_sums, block_starts) / np.add.reduceat(counts, block_starts),
        fit.x[block_starts],
    )
    # There is no data above the last center, so extrapolate with a small positive slope.
    top = y[-1] + (1 - y[-1]) * (1 - x[-1])
    knots = round_significant_digits(np.column_stack([[0, *x, 1], [0, *y, top]]))
    # The graph stores float32, in which a subnormal center can equal the first knot.
    knots = knots[np.append(True, (np.diff(knots.astype(np.float32), axis=0) > 0).all(axis=1))]
    knots[-1, 0] = 1
    return knots


def _assign_bins(scores: NDArray[np.floating]) -> NDArray[np.int64]:
    """Each score's bin index.

    Edges are at cubically growing ranks, so bins are narrow among the few high scores, under any
    monotone transform. Each multiple of 0.1 is an edge too, for scores concentrated near 1.
    """
    sorted_scores, root = np.sort(scores), np.cbrt(len(scores))
    ranks = np.linspace(0, root, min(int(root), _MAX_RANK_EDGES) + 1)[1:-1] ** 3
    edges = np.union1d(sorted_scores[-ranks.round().astype(int)], np.linspace(0.1, 0.9, 9))
    starts = [0]
    for start in np.searchsorted(sorted_scores, edges):
        if min(start - starts[-1], len(scores) - start) >= _MIN_BIN_SIZE:
            starts.append(start)
    return np.searchsorted(sorted_scores[starts], scores, side="right") - 1


def fit_paper_curve(
    scores: NDArray[np.floating],
    match_rates: NDArray[np.floating],
    d: float = 0.05,
    theta: float = 1.0,
) -> Knots:
    """Eq. 10 to 15: a sawtooth on a scale of about `d`, which `rescale_curves` normalizes.

    Args:
        scores: [N] of detection scores.
        match_rates: [N] of targets from 0 to 1.
        d: The bin width.
        theta: The weight of the exploration term.
    """
    rank = np.arange(1, np.ceil(round(1 / d, 9)) + 1)  # Eq. 15
    starts = round_significant_digits(d * (rank - 1))  # Eq. 10 and 11
    ends = round_significant_digits(np.minimum(d * rank, 1))
    bins = np.searchsorted(starts.astype(scores.dtype), scores, side="right") - 1
    total, matched = (np.bincount(bins, weights, len(rank)) for weights in (None, match_rates))
    # An empty bin takes the counts of the nearest non-empty bin, the lower one in a tie.
    nonempty = np.flatnonzero(total)
    nearest = nonempty[np.abs(nonempty - np.arange(len(rank))[:, None]).argmin(axis=1)]
    probability = matched[nearest] / total[nearest]  # Eq. 12
    bound = probability + theta * np.sqrt(2 * np.log(total.sum()) / total[nearest])  # Eq. 13
    x = np.column_stack([starts, ends])
    return np.column_stack([x.ravel(), (x * (bound / rank)[:, None]).ravel()])  # Eq. 14


def rescale_curves(curves: list[Knots]) -> list[Knots]:
    """Divide all `curves` by their common maximum, which preserves the ranking across them."""
    highest = max(curve[:, 1].max() for curve in curves)
    return [round_significant_digits(curve / (1, highest)) for curve in curves]


def round_significant_digits(values: NDArray[np.floating]) -> NDArray[np.float64]:
    """Round to six significant digits, which remain distinct in float32."""
    return np.char.mod("%.6g", values).astype(np.float64)

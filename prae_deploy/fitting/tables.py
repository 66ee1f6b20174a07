"""Fitting tables to matched detections."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product, zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import PraeError
from ..evaluation.matching import IOU_THRESHOLDS, Overlaps
from ..evaluation.metrics import Reliability, compute_match_rates, find_best_f1
from ..spec.calibration import CalibrationTable, ContextNetwork
from ..spec.settings import CalibrationMethod, TableOptions
from .context import ContextInputs, ContextValidation, cross_validate_network, fit_network
from .curves import (
    Knots,
    fit_monotone_curve,
    fit_paper_curve,
    rescale_curves,
    round_significant_digits,
)

MIN_IMAGES = 20
MIN_TRUE_POSITIVES = 100


@dataclass(frozen=True)
class CalibrationFit:
    """A table, with the reliability of the raw scores and of the cross-validated ones."""

    table: CalibrationTable
    before: Reliability
    after: Reliability
    context_validation: ContextValidation | None = None
    """Set if a context network was validated, even if the table omits it."""


class _PreparedMember(NamedTuple):
    method: CalibrationMethod
    overlaps: Overlaps
    """With the scores that are the knots' input."""
    validation: ContextValidation | None = None
    network: ContextNetwork | None = None


def get_match_ious(options: TableOptions) -> tuple[float, ...]:
    """The IoU thresholds that define the calibration target."""
    if options.match_iou is not None:
        return (options.match_iou,)
    return (0.5,) if options.method == "paper" else IOU_THRESHOLDS


def fit_tables(
    members: Mapping[str, Overlaps], options: TableOptions, inputs: Sequence[ContextInputs] = ()
) -> list[CalibrationFit]:
    """Fit a table for each detector, all on one scale.

    Args:
        members: Each detector's overlaps, by the name that error messages use.
        options: The method and its parameters.
        inputs: Each detector's context inputs, if context networks are to be validated.

    Returns:
        The fits, in the order of `members`.

    Raises:
        PraeError: A detector has fewer than `MIN_IMAGES` images or `MIN_TRUE_POSITIVES` matches.
    """
    ious = tuple(np.round(get_match_ious(options), 6).tolist())
    prepared = [
        _prepare_member(name, members[name], options, member_inputs)
        for name, member_inputs in zip_longest(members, inputs)
    ]
    curves = [
        _fit_curve(*_get_scores_and_targets(member.overlaps, ious), options) for member in prepared
    ]
    if options.method == "paper":
        curves = rescale_curves(curves)
    fits = []
    for overlaps, member, curve in zip(members.values(), prepared, curves, strict=True):
        knots = tuple(map(tuple, curve.tolist()))
        table = CalibrationTable(member.method, ious, 0.0, knots, context=member.network)
        before = Reliability.from_scores(*_get_scores_and_targets(overlaps, ious))
        after, error = _cross_validate_curve(
            *_get_scores_and_targets(member.overlaps, ious), options
        )
        calibrated = member.overlaps.replace_scores(
            table.interpolate_scores(member.overlaps.detections["score"])
        )
        # Keep the detector's threshold unless another is better by two standard errors.
        f1, threshold = find_operating_point(calibrated, margin=2)
        fitted_on: dict[str, float] = {
            "images": overlaps.image_count,
            "detections": int(before.counts.sum()),
        }
        metrics = {"f1": f1, "ece_before": before.error, "ece_after": error}
        fitted_on |= {name: round(value, 4) for name, value in metrics.items()}
        table = replace(table, operating_threshold=threshold, fitted_on=fitted_on)
        fits.append(CalibrationFit(table, before, after, member.validation))
    return fits


def find_operating_point(overlaps: Overlaps, margin: float = 0.0) -> tuple[float, float]:
    """As `find_best_f1`, with the threshold rounded to its stored precision."""
    f1, threshold = find_best_f1(overlaps, margin)
    return f1, float(round_significant_digits(np.array(threshold)))


def _prepare_member(
    name: str, overlaps: Overlaps, options: TableOptions, inputs: ContextInputs | None
) -> _PreparedMember:
    match_rates = compute_match_rates(overlaps, get_match_ious(options))
    _check_sample_size(name, overlaps.image_count, int((match_rates > 0).sum()))
    if inputs is None:
        return _PreparedMember(options.method, overlaps)
    if not (
        validation := cross_validate_network(overlaps, inputs.values, match_rates)
    ).is_improvement:
        return _PreparedMember("monotone", overlaps, validation)
    network = fit_network(inputs.values, match_rates, overlaps.image_count, inputs.neighbor_count)
    return _PreparedMember("context", validation.rescored, validation, network)


def _get_scores_and_targets(
    overlaps: Overlaps, ious: Sequence[float]
) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
    """The scores and targets of the detections that have one."""
    match_rates = compute_match_rates(overlaps, ious)
    return overlaps.detections["score"][~np.isnan(match_rates)], match_rates[~np.isnan(match_rates)]


def _fit_curve(
    scores: NDArray[np.floating], match_rates: NDArray[np.floating], options: TableOptions
) -> Knots:
    if options.method != "paper":
        return fit_monotone_curve(scores, match_rates)
    parameters = {"d": options.bin_width, "theta": options.exploration}
    return fit_paper_curve(
        scores,
        match_rates,
        **{key: value for key, value in parameters.items() if value is not None},
    )


def _cross_validate_curve(
    scores: NDArray[np.floating], match_rates: NDArray[np.floating], options: TableOptions
) -> tuple[Reliability, float]:
    """The reliability and calibration error in 2-fold cross-validation, over four partitions.

    The error is the mean of the folds' errors, since they would cancel if the folds were pooled.
    """
    blocks, calibrated, targets = np.arange(len(scores)) * 16 // len(scores), [], []
    for bit, side in product(range(4), (0, 1)):
        is_held_out = blocks >> bit & 1 == side
        curve = _fit_curve(scores[~is_held_out], match_rates[~is_held_out], options)
        curve = rescale_curves([curve])[0] if options.method == "paper" else curve
        calibrated.append(np.interp(scores[is_held_out], *curve.T))
        targets.append(match_rates[is_held_out])
    errors = [half.error for half in map(Reliability.from_scores, calibrated, targets)]
    return Reliability.from_scores(np.hstack(calibrated), np.hstack(targets)), float(
        np.mean(errors)
    )


def _check_sample_size(name: str, image_count: int, true_positive_count: int) -> None:
    if image_count >= MIN_IMAGES and true_positive_count >= MIN_TRUE_POSITIVES:
        return
    if true_positive_count:
        required_image_count = max(
            MIN_IMAGES, math.ceil(image_count * MIN_TRUE_POSITIVES / true_positive_count)
        )
        remedy = f"label about {required_image_count:,} images like these"
    else:
        remedy = "check that the labels belong to these images and classes"
    raise PraeError(
        f"too little data: a table needs {MIN_TRUE_POSITIVES} true positives on {MIN_IMAGES} "
        f"images or more, and {name} has {true_positive_count:,} on {image_count:,}; {remedy}"
    )

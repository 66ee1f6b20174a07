"""PRAE on detections: each member's table, the members' weights, and P-NMS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from ...data.dataset import GroundTruth
from ...data.detections import Detections
from ...evaluation.matching import Matcher, Overlaps
from ...evaluation.metrics import compute_match_rates
from ...evaluation.precision import compute_average_precision
from ...runtime.arrays.merge import find_merge_groups, merge_members
from ...runtime.pipeline import apply_table
from ...spec.calibration import CalibrationTable
from ...spec.nodes import MergeNodeSpec
from ...spec.postprocess import MergeSpec
from ...spec.settings import MergeSettings, TableOptions
from ..context import ContextInputs, ContextValidation
from ..tables import MIN_TRUE_POSITIVES, find_operating_point, fit_tables


class EnsembleSample(NamedTuple):
    """One labelled image, with each member's detections in the pixels that they are merged in."""

    members: Sequence[Detections]
    ground_truth: GroundTruth
    to_image: Callable[[NDArray[np.float32]], NDArray[np.float32]] = np.asarray
    """Maps boxes from those pixels to the image's."""


@dataclass(frozen=True)
class Merger:
    """The result of fitting an ensemble."""

    tables: Sequence[CalibrationTable]
    spec: MergeSpec
    context_validations: Sequence[ContextValidation | None] = ()
    """Of each member's context network, where one was validated."""

    def compute_mean_weights(self) -> list[float]:
        """Each member's weight, averaged over the classes in which it has any."""
        weights = self.spec.weight_matrix
        counts = np.maximum(np.count_nonzero(weights, axis=0), 1)
        return (weights.sum(axis=0) / counts).round(4).tolist()

    def calibrate_members(self, members: Sequence[Detections]) -> list[Detections]:
        """Apply each member's table to its detections."""
        return list(map(apply_table, self.tables, members))

    def replace_spec(self, **changes: Any) -> "Merger":
        """A copy with these fields of `spec` changed."""
        return replace(self, spec=replace(self.spec, **changes))

    def __call__(self, members: Sequence[Detections], **limits: Any) -> Detections:
        """Calibrate and merge one image's detections. `limits` are as in `merge_members`."""
        spec = self.spec
        return merge_members(
            self.calibrate_members(members), spec.weight_matrix, spec.node, **limits
        )


def fit_merger(
    samples: Sequence[EnsembleSample],
    names: Sequence[str],
    can_detect: NDArray[np.bool_],
    labelled_classes: NDArray[np.bool_],
    options: TableOptions,
    settings: MergeSettings,
    neighbor_count: int | None = None,
) -> Merger:
    """Fit the members' tables and weights, and the operating threshold.

    Args:
        samples: The labelled images.
        names: The members' names, for error messages.
        can_detect: [classes, members] of whether a member supports a class.
        labelled_classes: For each class, whether its detections can be evaluated.
        options: The calibration method and its parameters.
        settings: The merge method and its parameters.
        neighbor_count: The value with which any context inputs in `samples` were computed.

    Raises:
        PraeError: A member has too few images or true positives.
    """

    def compute_overlaps(per_image: Sequence[Detections]) -> Overlaps:
        matcher = Matcher(labelled_classes)
        for detections, sample in zip(per_image, samples, strict=True):
            matcher.add_image(
                replace(detections, boxes=sample.to_image(detections.boxes)), sample.ground_truth
            )
        return matcher.get_overlaps()

    member_overlaps = {
        name: compute_overlaps([sample.members[m] for sample in samples])
        for m, name in enumerate(names)
    }
    columns = (
        zip(*(sample.members for sample in samples), strict=True)
        if options.method == "context"
        else ()
    )
    fits = fit_tables(
        member_overlaps,
        options,
        [ContextInputs.from_detections(column, neighbor_count) for column in columns],
    )
    tables, validations = [fit.table for fit in fits], [fit.context_validation for fit in fits]
    node = MergeNodeSpec.from_options(settings)
    merger = Merger(tables, MergeSpec(node, _compute_equal_weights(can_detect)), validations)
    mergers = [merger]
    if settings.merge == "weighted":
        merger = _fit_weighted_merger(merger, samples, compute_overlaps)
        nodes = (replace(node, weighs_boxes=variant) for variant in (False, True))
        mergers = [merger.replace_spec(node=variant) for variant in nodes]
    merged = [
        (merger, compute_overlaps([merger(sample.members) for sample in samples]))
        for merger in mergers
    ]
    merger, best = max(
        merged, key=lambda x: compute_average_precision(x[1], by_objects=True).mean()
    )
    return merger.replace_spec(operating_threshold=find_operating_point(best)[1])


def _fit_weighted_merger(
    merger: Merger,
    samples: Sequence[EnsembleSample],
    compute_overlaps: Callable[[Sequence[Detections]], Overlaps],
) -> Merger:
    """A member with weight 0 leaves the groups, so the fit repeats until none is removed."""
    while True:
        groups, scores = zip(*(_compute_groups(merger, x.members) for x in samples), strict=True)
        overlaps = compute_overlaps(groups)
        match_rates = compute_match_rates(overlaps, merger.tables[0].match_ious)
        classes = overlaps.detections["class"]
        weights = _fit_weights(merger, np.concatenate(scores), match_rates, classes)
        if np.array_equal(weights > 0, merger.spec.weight_matrix > 0):
            return merger.replace_spec(weights=_to_rows(weights))
        merger = merger.replace_spec(weights=_compute_equal_weights(weights > 0))


def _compute_equal_weights(is_included: NDArray[np.bool_]) -> tuple[tuple[float, ...], ...]:
    """Divide each class's weight of 1 among the members in `is_included` [classes, members]."""
    return _to_rows(is_included / np.maximum(is_included.sum(axis=1, keepdims=True), 1))


def _to_rows(weights: NDArray[np.floating]) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, weights.astype(np.float32).tolist()))


def _compute_groups(
    merger: Merger, members: Sequence[Detections]
) -> tuple[Detections, NDArray[np.floating]]:
    """P-NMS's groups, which depend only on which weights are 0, and the members' scores."""
    members, sizes = merger.calibrate_members(members), [len(member) for member in members]
    merged = merge_members(members, merger.spec.weight_matrix, merger.spec.node)
    leaders = find_merge_groups(members, merger.spec.weight_matrix, merger.spec.node)
    scores = np.zeros((sum(sizes) + 1, len(members)))  # The last row is for ungrouped boxes.
    member_indices = np.repeat(range(len(members)), sizes)
    scores[leaders, member_indices] = np.concatenate([member.scores for member in members])
    member_index, row = np.divmod(np.asarray(merged.indices), max(*sizes, 1))
    return merged, scores[np.cumsum([0, *sizes])[member_index] + row]


def _fit_weights(
    merger: Merger,
    scores: NDArray[np.floating],
    match_rates: NDArray[np.floating],
    classes: NDArray[np.integer],
) -> NDArray[np.float32]:
    """Non-negative least squares of Σ wₘ·sₘ against each group's target.

    There is one fit per set of supporting members, so that a class is not penalized for members
    that lack it. A set with fewer than `MIN_TRUE_POSITIVES` matches keeps equal weights.
    """
    weights = merger.spec.weight_matrix.copy()
    max_scores = np.array([np.max(table.knots, axis=0)[1] for table in merger.tables])
    subsets, subset_indices = np.unique(weights > 0, axis=0, return_inverse=True)
    for index, subset in enumerate(subsets):
        is_in_subset = subset_indices.ravel() == index
        rows = is_in_subset[classes] & ~np.isnan(match_rates)
        if np.count_nonzero(match_rates[rows]) >= MIN_TRUE_POSITIVES:
            fitted, _ = nnls(scores[rows][:, subset], match_rates[rows])
            # A sum above 1 would be clipped, and the best groups would tie.
            weights[np.ix_(is_in_subset, subset)] = fitted / max(1, fitted @ max_scores[subset])
    return weights

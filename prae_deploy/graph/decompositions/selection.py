"""Selecting the candidates: a shortlist of anchors first, so that only those are decoded."""

from typing import NamedTuple

from ...spec.settings import MAX_PORTABLE_TOP_K
from ..builder import Tensor
from .attributes import ClusterAttributes
from .head import HeadDecoder
from .local_maxima import select_local_maxima_first
from .tensor_ops import (
    gather_elements,
    get_dimension,
    get_max_count,
    is_all_finite,
    make_indices,
    reduce_max,
    reduce_sum,
    select_top_k,
    select_top_k_stable,
    sort_by_index,
    sort_by_value,
    to_mask,
)

# A static shortlist has this extra capacity for anchors that contain a NaN or an infinity.
# Only when such anchors occur in a full shortlist can it select differently from the native op.
EXTRA_SHORTLIST_CAPACITY = 512
# Added to a threshold, it gives a score that passes but ranks last.
_SCORE_EPSILON = 1e-6


class Candidates(NamedTuple):
    """[B,N] in selection order. Unused rows have score 0 and a box of zeros."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor
    anchors: Tensor
    total_count: Tensor
    """Float [B,1]: the candidate count before truncation to `max_candidates`."""


class AnchorSubset(NamedTuple):
    anchors: Tensor
    """[B,S], ascending."""
    scores: Tensor
    """[B,S,C]"""
    dropped_count: Tensor | float = 0.0
    """[B,1]: the number of candidates beyond a static shortlist's capacity."""


def select_candidates(
    reader: HeadDecoder,
    attributes: ClusterAttributes,
    threshold: Tensor,
    class_thresholds: Tensor | None,
    iou_threshold: Tensor,
    static: bool,
) -> Candidates:
    """Select at most `max_candidates` above `threshold` and their `class_thresholds` [C].

    With `static` and a larger `candidate_pool_size`, local maxima are selected first.
    """
    builder, limit = reader.builder, attributes["max_candidates"]
    pool_size = max(limit, attributes.get("candidate_pool_size", 0))
    multi_label, box_count = attributes["multi_label"], reader.box_count
    if not static:
        anchors, scores, dropped_count = _build_shortlist(reader, threshold, None)
    elif multi_label or class_thresholds is not None or box_count > 1:
        # An anchor's best score does not determine its candidate count.
        anchors, scores, dropped_count = _list_all_anchors(reader)
    else:
        capacity = min(pool_size + EXTRA_SHORTLIST_CAPACITY, MAX_PORTABLE_TOP_K)
        anchors, scores, dropped_count = _build_shortlist(reader, threshold, capacity)

    boxes = reader.decode_boxes(anchors)
    has_finite_box = to_mask(is_all_finite(boxes)).reshape(0, -1, box_count)
    labels = make_indices(scores, 2)
    if not multi_label:
        labels = builder.ArgMax(scores, axis=2)
        scores = reduce_max(scores, 2, keepdims=True)
        has_finite_box = (
            builder.GatherElements(has_finite_box, labels, axis=2)
            if box_count > 1
            else has_finite_box
        )
    if class_thresholds is not None:
        threshold = builder.Max(builder.Gather(class_thresholds, labels), threshold)
    passing = has_finite_box * to_mask(scores > threshold)
    keys = (scores * passing).reshape(0, -1)
    total_count = reduce_sum(to_mask(keys > 0.0), 1, keepdims=True)

    def gather_rows(scores: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The boxes, classes and shortlist rows of the candidates at `indices` of `keys`."""
        if multi_label:
            shortlist_rows = indices / reader.head.num_classes
            classes = indices - shortlist_rows * reader.head.num_classes
        else:
            shortlist_rows, classes = indices, gather_elements(labels.reshape(0, -1), indices)
        box_rows = shortlist_rows * box_count + classes if box_count > 1 else shortlist_rows
        rows = gather_elements(boxes, box_rows, reader.box_size)
        return builder.Where((scores > 0.0).unsqueeze(2), rows, 0.0), classes, shortlist_rows

    if static and pool_size > limit:
        scores, indices = select_top_k(keys, pool_size)
        pool_boxes, pool_classes, _ = gather_rows(scores, indices)
        groups = None if attributes["class_agnostic"] else pool_classes
        kept_indices = select_local_maxima_first(
            pool_boxes, scores, groups, iou_threshold, pool_size, limit, reader.head.is_oriented
        )
        scores, indices = sort_by_value(
            gather_elements(scores, kept_indices), gather_elements(indices, kept_indices), limit
        )
    else:
        scores, indices = select_top_k_stable(
            keys, limit if static else get_max_count(total_count, float(limit))
        )
    boxes, classes, shortlist_rows = gather_rows(scores, indices)
    return Candidates(
        boxes,
        scores,
        classes,
        gather_elements(anchors, shortlist_rows),
        total_count + dropped_count,
    )


def _list_all_anchors(reader: HeadDecoder) -> AnchorSubset:
    scores = reader.activate_scores(reader.class_channels.gather_anchors(None))
    if (objectness := reader.decode_objectness()) is not None:
        scores = scores * objectness.unsqueeze(2)
    shape = reader.builder.Concat(get_dimension(scores, 0), [1], axis=0)
    return AnchorSubset(reader.builder.Expand(make_indices(scores, 1), shape), scores)


def _build_shortlist(reader: HeadDecoder, threshold: Tensor, capacity: int | None) -> AnchorSubset:
    """The anchors that may pass `threshold`: all of them, or the best `capacity`."""
    objectness = reader.decode_objectness()
    if objectness is not None and capacity is None:
        score_upper_bound = objectness  # No score is above it, and the classes need not be read.
    else:
        score_upper_bound = _compute_best_scores(reader, objectness, threshold)
    passing = to_mask(score_upper_bound > threshold)
    passing_count = reduce_sum(passing, 1, keepdims=True)
    size = capacity or get_max_count(passing_count)
    listed_bounds, anchors = sort_by_index(*select_top_k(score_upper_bound * passing, size), size)
    is_listed = to_mask(listed_bounds > 0.0)
    factor = is_listed if objectness is None else is_listed * gather_elements(objectness, anchors)
    scores = reader.activate_scores(
        reader.class_channels.gather_anchors(anchors)
    ) * factor.unsqueeze(2)
    return AnchorSubset(anchors, scores, passing_count - reduce_sum(is_listed, 1, keepdims=True))


def _compute_best_scores(
    reader: HeadDecoder, objectness: Tensor | None, threshold: Tensor
) -> Tensor:
    """Each anchor's best score, [B,A], in two reductions with no large intermediate tensor."""
    highest, summed = reader.class_channels.reduce_channels(reduce_max, reduce_sum)
    scores = reader.activate_scores(highest)
    if objectness is not None:
        scores = scores * objectness
    # A maximum over a NaN is unspecified, but a sum propagates it. Such an anchor is added to
    # the shortlist, where its scores are checked individually.
    has_non_finite = ~(summed < float("inf"))
    if objectness is not None:
        has_non_finite &= objectness > threshold
    return reader.builder.Max(scores, to_mask(has_non_finite) * (threshold + _SCORE_EPSILON))

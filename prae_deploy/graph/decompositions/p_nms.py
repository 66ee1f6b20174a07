"""PNms. The greedy grouping is found as a fixed point, in a few iterations, not one per box."""

from collections.abc import Sequence

from ...spec.nodes import PaddedDetections
from ..builder import FLOAT, INT64, Tensor
from .attributes import MergeAttributes
from .geometry import compute_iou, compute_weighted_means, mask_earlier, mask_stronger
from .loops import DecompositionMode, iterate_until_converged, map_images
from .outputs import finalize_rows
from .tensor_ops import (
    broadcast_pairs,
    clip_probability,
    gather_elements,
    get_dimension,
    get_max_count,
    is_all_finite,
    make_indices,
    reduce_max,
    reduce_sum,
    select_top_k,
    to_mask,
)


def decompose_p_nms(
    attributes: MergeAttributes, inputs: Sequence[Tensor], mode: DecompositionMode
) -> PaddedDetections:
    """Trace the node in `mode`. `spec/nodes.py` documents `inputs` and the returned outputs."""
    boxes, scores, classes, weights, *optional_inputs = inputs
    builder, weighted = boxes.builder, attributes["weighted"]
    threshold = (
        optional_inputs[0] if attributes["has_thresholds"] else attributes["score_threshold"]
    )
    scores = clip_probability(scores) * to_mask(is_all_finite(boxes))
    classes = classes.cast(INT64)
    if weighted:
        has_weight, weights = _gather_box_weights(weights, classes)
        scores *= to_mask(has_weight)
    else:
        weights = scores
    boxes = builder.Where((scores > 0.0).unsqueeze(3), boxes, 0.0)
    member_count = get_dimension(scores, 1)
    row_count = attributes["max_detections"]

    def merge_rows(boxes: Tensor, scores: Tensor, classes: Tensor, weights: Tensor) -> list[Tensor]:
        """Axis 1 concatenates the members' rows, and every member has the same row count."""
        precedes = mask_stronger(scores, mask_earlier(scores))
        is_match = (compute_iou(boxes, classes) > float(attributes["iou_threshold"])) & precedes
        priority = _compute_priorities(precedes)
        groups = _assign_groups(is_match, priority, member_count if weighted else None)
        if weighted:
            merged_scores = scores.builder.Min(
                reduce_sum(groups * (weights * scores).unsqueeze(1), 2), 1.0
            )
        else:
            score_sums = reduce_sum(groups * scores.unsqueeze(1), 2)
            merged_scores = score_sums / scores.builder.Max(reduce_sum(groups, 2), 1.0)
        passes_threshold = to_mask((merged_scores > threshold) & (merged_scores > 0.0))
        output_priority = _compute_priorities(mask_stronger(merged_scores, precedes))
        kept_priorities, kept_indices = select_top_k(output_priority * passes_threshold, row_count)
        if weighted and attributes.get("weighs_boxes"):
            scores *= scores.builder.Max(weights, 1e-3)
        box_weights = scores * scores if weighted else scores
        boxes = compute_weighted_means(groups, box_weights, boxes)  # Eq. 16
        return [
            gather_elements(boxes, kept_indices, 4),
            gather_elements(merged_scores, kept_indices) * to_mask(kept_priorities > 0.0),
            kept_indices.cast(FLOAT),
        ]

    def merge_used_rows(boxes: Tensor, scores: Tensor, *rest: Tensor) -> list[Tensor]:
        row_count = get_max_count(reduce_sum(to_mask(scores > 0.0), 2))
        used_indices = scores.builder.add_node("TopK", scores, row_count, axis=2, outputs=2)[1]
        member_offsets = (make_indices(scores, 1) * get_dimension(scores, 2)).unsqueeze(1)
        used_indices = (used_indices + member_offsets).reshape(0, -1)
        flat = [gather_elements(tensor.reshape(0, -1), used_indices) for tensor in (scores, *rest)]
        boxes, scores, kept_indices = merge_rows(
            gather_elements(boxes.reshape(0, -1, 4), used_indices, 4), *flat
        )
        return [boxes, scores, gather_elements(used_indices, kept_indices.cast(INT64)).cast(FLOAT)]

    if mode == DecompositionMode.STATIC:
        flat = [tensor.reshape(0, -1) for tensor in (scores, classes, weights)]
        boxes, scores, kept_indices = merge_rows(boxes.reshape(0, -1, 4), *flat)
    else:
        boxes, scores, kept_indices = map_images(
            mode, merge_used_rows, (boxes, scores, classes, weights)
        )
    kept_indices = kept_indices.cast(INT64)
    classes = gather_elements(classes.reshape(0, -1), kept_indices)
    return finalize_rows(PaddedDetections(None, boxes, scores, classes, kept_indices), 0)


def _gather_box_weights(weights: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each box's class has a row of `weights` [C,M], and the box's weight, [B,M,N]."""
    row_count, member_count = get_dimension(weights, 0), get_dimension(weights, 1)
    row = classes * (row_count > 1).cast(INT64)
    has_weight = (row > -1) & (row < row_count)
    weight_index = row * has_weight.cast(INT64) * member_count + make_indices(classes, 1).unsqueeze(
        1
    )
    return has_weight, weights.builder.Gather(weights.reshape(-1), weight_index)


def _compute_priorities(precedes: Tensor) -> Tensor:
    """Each box's priority in the order `precedes`: 1 for the last box, and N for the first."""
    return reduce_sum(to_mask(precedes), 1) + 1.0


def _assign_groups(is_match: Tensor, priority: Tensor, member_count: Tensor | None) -> Tensor:
    """A mask whose row i is the group led by box i.

    `member_count` limits it to one box per member.
    A box's leader depends only on stronger boxes, so each iteration fixes at least one more.
    """
    builder = priority.builder
    may_lead = builder.Transpose(to_mask(is_match), perm=[0, 2, 1])
    if member_count is not None:
        member_indices = make_indices(priority, 1) / (get_dimension(priority, 1) / member_count)
        may_lead *= to_mask(~builder.Equal(*broadcast_pairs(member_indices.unsqueeze(0))))
    match_priorities = may_lead * priority.unsqueeze(1)
    own_priority = priority.unsqueeze(2)

    def update_leaders(leader_priority: Tensor) -> Tensor:
        """`leader_priority` is the priority of each box's leader."""
        body = leader_priority.builder
        if member_count is None:
            is_assigned = body.Sign(match_priorities)
        else:
            is_unassigned = to_mask(~(leader_priority.unsqueeze(1) > own_priority))
            shape = body.Concat([0, 0], member_count, [-1], axis=0)
            available_priorities = body.Reshape(is_unassigned * match_priorities, shape)
            best_priority = body.Max(reduce_max(available_priorities, 3, keepdims=True), 1.0)
            is_assigned = to_mask(body.Equal(available_priorities, best_priority)).reshape(0, 0, -1)
        leader_priorities = to_mask(body.Equal(leader_priority, priority)) * priority
        return body.Max(reduce_max(is_assigned * leader_priorities.unsqueeze(2), 1), priority)

    leader_priority = iterate_until_converged(update_leaders, priority)
    return to_mask(builder.Equal(own_priority, leader_priority.unsqueeze(1)))

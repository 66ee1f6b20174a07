"""Selects the values that hold a flat head's boxes and scores, and their channel axes."""

from collections.abc import Sequence
from math import prod

import onnx_ir as ir

from ..errors import UnrecognizedHeadError, make_final_outputs_error
from ..families import parse_head_name
from ..formatting import format_shapes
from ..grids import find_pyramid_strides
from ..layouts import is_likely_transposed
from ..probing.box_format import has_grid
from ..probing.decode_subgraph import DecodeSubgraph
from ..probing.masks import is_mask
from ..probing.outputs import HeadOutputs, OutputTensor, probe_or_assume, probe_tensor
from .interface import RecognitionContext

_MAX_ANCHORS_PER_CELL = 9


def select_head_outputs(context: RecognitionContext, values: Sequence[ir.Value]) -> HeadOutputs:
    """Select the head's tensors from `values`, ignoring raw levels, prototypes and masks.

    Raises:
        UnrecognizedHeadError: `values` contain no flat head.
        PraeError: `values` are final detections, or their shapes are unknown.
    """
    subgraph, adapter, inference = (
        context.subgraph,
        context.adapter,
        context.subgraph.shape_inference,
    )
    get_shape = inference.get_shape

    def exceeds_box_width(value: ir.Value) -> list[bool]:
        return [(dim or 5) > 4 for dim in get_shape(value)[1:]]

    non_masks = [value for value in values if not is_mask(subgraph, value)]
    floats = [value for value in non_masks if inference.is_float(value)]
    flat = [value for value in floats if len(get_shape(value)) == 3]
    matrices = [value for value in floats if len(get_shape(value)) == 2]
    if not flat and len(matrices) == 2 and any(get_shape(value)[1] == 4 for value in matrices):
        flat = [adapter.add_batch_axis(value) for value in matrices]
    class_boxes = [value for value in floats if get_shape(value)[3:] == (4,)]
    if len(flat) == 1 and class_boxes and get_shape(class_boxes[0])[1] in get_shape(flat[0])[1:]:
        num_classes = get_shape(class_boxes[0])[2]
        tensor = adapter.builder.to_tensor(class_boxes[0])
        boxes = tensor.reshape(0, 0, 4 * num_classes if num_classes else -1).value
        return _select_separate(subgraph, [boxes, *flat], boxes)
    if len(flat) in (2, 3) and any(4 in get_shape(value)[1:] for value in flat):
        return _select_separate(subgraph, flat)
    unbatched = [
        adapter.add_batch_axis(value)
        for value in matrices
        if inference.batch == 1 and all((dim or 0) > 4 for dim in get_shape(value))
    ]
    wide = [value for value in flat if all(exceeds_box_width(value))]
    if len(flat) in (1, 2) and wide and len({get_shape(x) for x in (*flat, *unbatched)}) == 1:
        # YOLOv9's dual head outputs its auxiliary branch first.
        candidates = [_select_packed(context, value) for value in reversed(flat)]
        return max(candidates, key=lambda outputs: outputs.boxes.is_packed_head)
    if len(floats) < len(non_masks) and flat:  # Integer outputs are labels or a count.
        raise make_final_outputs_error(context.hints)
    # Only a hand-written graph has four anchors or fewer.
    allows_few_anchors = context.hints.head or not subgraph.find_boundary(flat)
    if len(flat) == 1 and not unbatched and allows_few_anchors and any(exceeds_box_width(flat[0])):
        return _select_packed(context, flat[0])
    candidates = [_select_packed(context, value) for value in (*wide, *unbatched)]
    heads = [outputs for outputs in candidates if outputs.boxes.is_packed_head]
    if len(heads) == 1:  # The other outputs are features.
        return heads[0]
    raise UnrecognizedHeadError(
        f"{len(heads)} of the tensors {format_shapes([get_shape(x) for x in values])} have "
        "4 box channels followed by scores for each anchor, expected 1"
    )


def _select_packed(context: RecognitionContext, value: ir.Value) -> HeadOutputs:
    """Select the channel axis of one tensor that holds both boxes and scores."""
    subgraph, inference, hints = context.subgraph, context.subgraph.shape_inference, context.hints
    if subgraph.has_op_type(["TopK"], [value]):
        raise make_final_outputs_error(hints)
    evaluation_error = probe_or_assume(subgraph, [value])
    grids = {inference.get_shape(x)[2:] for x in subgraph.find_feature_maps([value])}
    cell_count = sum(map(prod, grids))
    is_probed = evaluation_error is None and cell_count > 0
    family = parse_head_name(hints.head)[0]

    def compute_priority(tensor: OutputTensor) -> tuple[bool, ...]:
        anchor_count, channel_count = tensor.anchor_count, tensor.channel_count
        matches_family = (
            family is not None
            and tensor.channels_last == family.channels_last
            and not is_likely_transposed(family, anchor_count, channel_count, hints)
        )
        matches_grids = any(
            anchor_count == per_cell * cell_count
            or find_pyramid_strides(anchor_count / per_cell, inference.size)
            for per_cell in range(1, _MAX_ANCHORS_PER_CELL + 1)
        )
        return (
            channel_count > 4,
            not is_probed and matches_family,
            tensor.count_bounded_channels(4) > 0,
            matches_grids,
            anchor_count > channel_count,
        )

    tensor = max(probe_tensor(subgraph, value), key=compute_priority)
    return HeadOutputs(tensor, tensor, evaluation_error=evaluation_error)


def _select_separate(
    subgraph: DecodeSubgraph, values: list[ir.Value], box_value: ir.Value | None = None
) -> HeadOutputs:
    """Assign `values` to boxes, scores and extras. `box_value` is the boxes, if that is known."""
    evaluation_error = probe_or_assume(subgraph, values)
    tensors = [tensor for value in values for tensor in probe_tensor(subgraph, value)]
    box_candidates = [
        tensor
        for tensor in tensors
        if (tensor.value is box_value and tensor.channels_last)
        or (box_value is None and tensor.channel_count == 4)
    ]
    # The scores of four classes have the shape of boxes, but not their range or their grid.
    box_candidates.sort(
        key=lambda x: (x.count_bounded_channels() == 4, not has_grid(x.zero_output))
    )
    for boxes in box_candidates:
        by_value = {
            tensor.value: tensor
            for tensor in sorted(tensors, key=lambda tensor: tensor.channels_last)
            if tensor.value is not boxes.value and tensor.anchor_count == boxes.anchor_count
        }
        others = sorted(by_value.values(), key=lambda tensor: not tensor.is_bounded)
        has_two_score_tensors = len(others) == 2 and others[1].is_bounded
        if len(others) == len(values) - 1 and not has_two_score_tensors:
            return HeadOutputs(
                boxes, others[0], others[1] if others[1:] else None, evaluation_error
            )
    shapes = format_shapes([subgraph.shape_inference.get_shape(value) for value in values])
    raise UnrecognizedHeadError(
        f"the tensors {shapes} are not boxes, scores and optional extras of the same anchors"
    )

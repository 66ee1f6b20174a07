"""Recognizes CenterNet's heat map, sizes and offsets. CP-Cluster replaces its max-pool."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...errors import PraeError
from ...graph.attachment import AttachedHead
from ...graph.traversal import get_used_values
from ...spec.head import BoxCoding
from ...spec.settings import HeadHints
from ..analysis import HeadAnalysis
from ..errors import AmbiguousHeadError, Mismatch, make_family_mismatch_error
from ..families import find_families, parse_head_name
from ..grids import get_validated_stride
from ..layouts import drop_background_class, make_centernet_head
from ..probing.decode_subgraph import DecodeSubgraph
from ..probing.shape_inference import EvaluationError
from .interface import RecognitionContext
from .raw_head import ROUNDING_TOLERANCE

_HEAT_MAP_NAMES = ("hm", "heat")
_SIZE_NAMES = ("wh", "size")
_OFFSET_NAMES = ("reg", "off")


def recognize_centernet(context: RecognitionContext) -> HeadAnalysis | Mismatch:
    """Match three feature maps on one grid, two of which have two channels."""
    subgraph, inference, hints = context.subgraph, context.subgraph.shape_inference, context.hints
    pool = next((x for x in subgraph.find_nodes(subgraph.outputs) if x.op_type == "MaxPool"), None)
    is_decoded = pool is not None and subgraph.has_op_type(["TopK"], subgraph.outputs)
    maps = subgraph.find_boundary(subgraph.outputs) if is_decoded else subgraph.outputs
    if pool:  # The pool's input is the heat map. Other values from the same layer are dropped.
        heat_map = get_used_values(pool)[0]
        heat_layers = subgraph.find_boundary([heat_map])
        maps = [heat_map, *(x for x in maps if subgraph.find_boundary([x]) != heat_layers)]
    else:
        maps.sort(
            key=lambda x: (inference.get_shape(x)[1:2] == (2,), not _has_name(x, _HEAT_MAP_NAMES))
        )
    shapes = [inference.get_shape(value) for value in maps]
    if [len(shape) for shape in shapes] != [4] * 3 or not all(
        map(inference.has_static_shape, maps)
    ):
        return Mismatch("the model does not end in 3 feature maps of known shape")
    if any(shape[1:] != (2, *shapes[0][2:]) for shape in shapes[1:]):
        return Mismatch("the size and offset maps are not [B,2,H,W] on the heat map's grid")
    families, num_classes = find_families(coding=BoxCoding.CENTERNET), shapes[0][1]
    family = parse_head_name(hints.head)[0] or families[0]
    if family not in families:
        raise make_family_mismatch_error(hints.head, families)
    if hints.activation == "softmax" or hints.num_classes not in (None, num_classes):
        raise PraeError(
            f"the heat map has {num_classes} classes with independent sigmoids; "
            "correct --num-classes or --activation"
        )

    heat_map, *box_maps = maps
    if is_decoded:
        attached = _match_graph_decoding(context, heat_map, box_maps)
        reason = "On random logits, CenterNet's decoding gives the graph's best box."
    else:
        box_maps, reason = _order_by_name(box_maps, hints)
        attached = _attach_head(context, heat_map, box_maps, hints.activation == "sigmoid")
    if hints.fuse_head:
        attached = _fuse_sigmoid(subgraph, attached)
    return HeadAnalysis(
        drop_background_class(attached.head, hints.background),
        attached.tensors,
        family.name,
        fused=hints.fuse_head and subgraph.is_layer_output(attached.tensors[0]),
        reasons=[reason],
        notes=["CP-Cluster replaces the model's max-pool."] if pool else [],
    )


def _attach_head(
    context: RecognitionContext,
    heat_map: ir.Value,
    box_maps: Sequence[ir.Value],
    has_declared_logits: bool = False,
) -> AttachedHead:
    subgraph = context.subgraph
    _, num_classes, *grid = subgraph.shape_inference.get_shape(heat_map)
    try:
        are_logits = has_declared_logits or bool(subgraph.random_probe([heat_map])[0].min() < 0)
    except EvaluationError:
        are_logits = not subgraph.has_op_type(["Sigmoid"], [heat_map])
    stride = get_validated_stride(subgraph.shape_inference.size, grid)
    boxes = context.adapter.builder.Concat(*box_maps, axis=1).value
    return AttachedHead(make_centernet_head(num_classes, stride, are_logits), (heat_map, boxes))


def _fuse_sigmoid(subgraph: DecodeSubgraph, attached: AttachedHead) -> AttachedHead:
    """Return the equivalent head on the heat map's logits, or `attached` if there is none."""
    heat_map, boxes = attached.tensors
    get_shape = subgraph.shape_inference.get_shape
    for logits in subgraph.find_boundary([heat_map]):
        if get_shape(logits) != get_shape(heat_map):
            continue
        raw = AttachedHead(replace(attached.head, logits=True), (logits, boxes))
        with suppress(EvaluationError):
            actual = raw.decode_arrays(subgraph.random_probe(raw.tensors))
            expected = attached.decode_arrays(subgraph.random_probe(attached.tensors))
            if ROUNDING_TOLERANCE.is_close(actual, expected):
                return raw
    return attached


def _order_by_name(box_maps: list[ir.Value], hints: HeadHints) -> tuple[list[ir.Value], str]:
    """Return the sizes and the offsets, which no probe can distinguish, and the evidence."""
    for sizes, offsets in (box_maps, box_maps[::-1]):
        if _has_name(sizes, _SIZE_NAMES) and _has_name(offsets, _OFFSET_NAMES):
            reason = f"By name, {sizes.name!r} holds sizes and {offsets.name!r} offsets."
            return [sizes, offsets], reason
    if hints.head is None:
        raise AmbiguousHeadError(
            "the outputs have CenterNet's shapes, but are not named wh and reg, so it is not known "
            f"whether {box_maps[0].name!r} holds the sizes and {box_maps[1].name!r} the offsets",
            examples={"--head centernet": replace(hints, head="centernet")},
        )
    return box_maps, "--head specifies centernet, whose sizes precede its offsets."


def _has_name(value: ir.Value, substrings: Sequence[str]) -> bool:
    return any(substring in (value.name or "").lower() for substring in substrings)


def _match_graph_decoding(
    context: RecognitionContext, heat_map: ir.Value, box_maps: list[ir.Value]
) -> AttachedHead:
    """Return the head, with `box_maps` in the order that reproduces the graph's best box."""
    subgraph, inference = context.subgraph, context.subgraph.shape_inference
    rows = [
        x for x in subgraph.outputs if inference.is_float(x) and len(inference.get_shape(x)) == 3
    ]
    probe = subgraph.random_probe.bypass_ops("MaxPool")  # Every cell is then a peak.
    try:
        best_boxes = [array[-1, 0, :4] for array in probe(rows) if array.shape[2] >= 4]
    except EvaluationError:
        best_boxes = []
    for ordered_maps in (box_maps, box_maps[::-1]):
        attached = _attach_head(context, heat_map, ordered_maps)
        boxes = attached.decode_arrays(probe(attached.tensors))[0]
        for scale in (1, attached.head.levels[0].stride):  # The graph's unit is pixels or cells.
            if any(np.isclose(boxes, x * scale, atol=0.01).all(axis=1).any() for x in best_boxes):
                return attached
    raise PraeError(
        "the model selects the peaks of a heat map, but its decoding differs from CenterNet's; "
        "export its heat map, sizes and offsets as the outputs hm, wh and reg"
    )

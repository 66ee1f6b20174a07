"""Recognizes the flat head that precedes a model's NMS, TopK or ArgMax."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from ...errors import PraeError
from ...graph.traversal import find_upstream_values, get_used_values
from ...spec.settings import HeadHints
from ..analysis import HeadAnalysis
from ..errors import AmbiguousHeadError, Mismatch
from ..probing.decode_subgraph import NMS_OP_TYPES, DecodeSubgraph, contains_op_type
from ..probing.masks import get_head_outputs
from .flat import analyze_flat_head
from .interface import RecognitionContext

_ANCHOR_SELECTION_OP_TYPES = (*NMS_OP_TYPES, "TopK", "NonZero")
# Their results no longer hold every class score of every anchor.
_SELECTION_OP_TYPES = (
    *_ANCHOR_SELECTION_OP_TYPES,
    *("ArgMax", "ReduceMax", "Greater", "GreaterOrEqual", "Less"),
)


def recognize_before_nms(context: RecognitionContext) -> HeadAnalysis | Mismatch:
    """Match a model whose outputs are the result of NMS. NMS of proposals does not count."""
    subgraph, inference = context.subgraph, context.subgraph.shape_inference
    nodes = [x for x in subgraph.find_nodes(subgraph.outputs) if contains_op_type(x, NMS_OP_TYPES)]
    if not nodes:
        return Mismatch("no NMS node follows the last layers")
    for value in get_head_outputs(subgraph):
        is_flat = len(inference.get_shape(value)) == 3 and inference.is_float(value)
        if is_flat and not subgraph.has_op_type(NMS_OP_TYPES, [value]):
            return Mismatch(f"the output {value.name!r} does not depend on the NMS node")
    values = [
        context.adapter.add_batch_axis(value) if len(inference.get_shape(value)) == 2 else value
        for value in _find_unfiltered_values(subgraph, nodes)
    ]
    context = replace(context, hints=_apply_nms_attributes(context.hints, nodes[0]))
    analysis = None
    # The NMS inputs have only boxes and scores. Their source also has the extras and the family.
    if (source := _find_common_source(subgraph, values)) is not None:
        with suppress(PraeError):
            analysis = analyze_flat_head(context, [source])
    if analysis is None or not analysis.head.num_extras:
        family_preprocessing = analysis.preprocessing if analysis else None
        analysis = analyze_flat_head(context, values)
        analysis.preprocessing = analysis.preprocessing or family_preprocessing
    analysis.notes.insert(0, "The model's own NMS is replaced, and its thresholds no longer apply.")
    return analysis


def recognize_before_top_k(context: RecognitionContext) -> HeadAnalysis | Mismatch:
    """Match an end-to-end YOLO, which selects its best rows from a tensor with every anchor."""
    subgraph = context.subgraph
    outputs = _get_row_outputs(subgraph)
    if not subgraph.has_op_type(["TopK"], outputs):
        return Mismatch("no TopK node follows the last layers")
    if not subgraph.find_feature_maps(outputs):
        return Mismatch("the TopK input is not computed from convolution grids")
    if (source := _find_common_source(subgraph, outputs)) is None:
        return Mismatch("no tensor before the TopK node has both boxes and scores")
    analysis = analyze_flat_head(context, [source])
    analysis.notes.insert(0, "The head is read before the model's TopK, so duplicates are merged.")
    return analysis


def recognize_before_argmax(context: RecognitionContext) -> HeadAnalysis | Mismatch:
    """Match DeepStream-Yolo's exports, which output each anchor's box, best score and class."""
    subgraph = context.subgraph
    outputs = _get_row_outputs(subgraph)
    if not any(
        node.op_type == "ArgMax"
        and len(subgraph.shape_inference.get_shape(get_used_values(node)[0])) == 3
        for node in subgraph.find_nodes(outputs)
    ):
        return Mismatch("no ArgMax node of a rank-3 tensor follows the last layers")
    if subgraph.has_op_type(_ANCHOR_SELECTION_OP_TYPES, outputs):
        return Mismatch("the outputs contain only selected anchors")
    if (source := _find_common_source(subgraph, outputs)) is None:
        raise PraeError(
            "the model outputs only each anchor's best class; export it with every class's score"
        )
    analysis = analyze_flat_head(context, [source])
    analysis.notes.insert(0, "The head is read before the model selects each anchor's best class.")
    return analysis


def _get_row_outputs(subgraph: DecodeSubgraph) -> list[ir.Value]:
    get_shape = subgraph.shape_inference.get_shape
    return [value for value in get_head_outputs(subgraph) if len(get_shape(value)) < 4]


def _find_unfiltered_values(
    subgraph: DecodeSubgraph, nms_nodes: Sequence[ir.Node]
) -> list[ir.Value]:
    """Return the last boxes and scores that are not yet reduced, filtered or shifted by class."""
    if any(x.op_type == "EfficientNMS_TRT" and len(get_used_values(x)) > 2 for x in nms_nodes):
        raise PraeError(
            "the model's EfficientNMS_TRT also decodes the boxes; export it with decoded boxes"
        )
    inference, nms_inputs = subgraph.shape_inference, get_used_values(nms_nodes[0])[:2]
    has_all_scores = (
        len(nms_nodes) == 1
        and nms_nodes[0].op_type in NMS_OP_TYPES
        and not subgraph.has_op_type(_SELECTION_OP_TYPES, nms_inputs[1:])
    )
    # The boxes of a second stage are computed from the first stage's NMS.
    if has_all_scores and (
        subgraph.has_op_type(NMS_OP_TYPES, nms_inputs)
        or not subgraph.has_op_type(_SELECTION_OP_TYPES, nms_inputs)
    ):
        return nms_inputs
    filtered: set[ir.Value] = set()
    unfiltered: list[ir.Value] = []
    for node in subgraph.find_nodes(node.outputs[0] for node in nms_nodes):
        inputs = [value for value in get_used_values(node) if not inference.is_constant(value)]
        if (
            contains_op_type(node, _SELECTION_OP_TYPES)
            or _changes_batch_size(subgraph, node)
            or not filtered.isdisjoint(inputs)
        ):
            filtered.update(node.outputs)
            unfiltered += [x for x in inputs if x not in filtered and node.op_type != "Shape"]
    unfiltered = [x for x in dict.fromkeys(unfiltered) if len(inference.get_shape(x)) >= 2]
    if len(unfiltered) not in (1, 2):
        raise PraeError(
            "the model ends in NMS, and no tensor before it has every anchor's box and class "
            "scores; export it without NMS (for torchvision, with export/torchvision_detector.py)"
        )
    return unfiltered


def _changes_batch_size(subgraph: DecodeSubgraph, node: ir.Node) -> bool:
    """Whether `node` extracts single images, or pads the batch as Ultralytics' NMS does."""
    inference = subgraph.shape_inference
    shape, batch_size = inference.get_shape(node.outputs[0]), inference.batch
    if len(shape) < 3:
        return len(shape) < 2 or batch_size > 1
    is_padding = node.op_type == "Concat" and node.attributes.get_int("axis") == 0
    return is_padding or (node.op_type in ("Slice", "Split", "Gather") and shape[0] != batch_size)


def _find_common_source(subgraph: DecodeSubgraph, values: Sequence[ir.Value]) -> ir.Value | None:
    """Return the last rank-3 tensor on every path from the last layers to `values`, if any."""

    def is_common_source(candidate: ir.Value) -> bool:
        upstream = find_upstream_values(values, lambda x: x is candidate or subgraph.is_source(x))
        return (
            len(subgraph.shape_inference.get_shape(candidate)) == 3
            and not any(map(subgraph.is_layer_output, upstream))
            and not subgraph.has_op_type(["ArgMax", "TopK"], [candidate])
        )

    candidates = [value for node in reversed(subgraph.find_nodes(values)) for value in node.outputs]
    return next(filter(is_common_source, candidates), None)


def _apply_nms_attributes(hints: HeadHints, node: ir.Node) -> HeadHints:
    """EfficientNMS_TRT can apply the sigmoid and exclude a background class."""
    background = node.attributes.get_int("background_class", -1)
    if background is not None and background > 0 and not hints.background:
        raise AmbiguousHeadError(
            f"the model's {node.op_type} has background_class={background}, which can be removed "
            "only if it is the last class",
            examples={f"--background {x}": replace(hints, background=x) for x in ("last", "none")},
        )
    if node.attributes.get_int("score_activation") and not hints.activation:
        hints = replace(hints, activation="sigmoid")
    return replace(hints, background="first") if background == 0 and not hints.background else hints

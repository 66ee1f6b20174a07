"""Recognizes the queries of a transformer detector, before any post-processor selects from them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...graph.attachment import AttachedHead
from ...graph.traversal import find_reachable, get_used_values
from ...spec.head import BoxCoding
from ..analysis import HeadAnalysis
from ..errors import Mismatch, make_ambiguous_activation_error, make_ambiguous_background_error
from ..families import DETR_FAMILY
from ..layouts import drop_background_class, make_separate_head
from ..probing.box_format import MAX_NORMALIZED
from ..probing.decode_subgraph import NMS_OP_TYPES, DecodeSubgraph, Probe
from ..probing.shape_inference import EvaluationError
from .interface import RecognitionContext

_REDUCTION_OP_TYPES = ("TopK", "ArgMax", "ReduceMax")
# D-FINE and RF-DETR refine a reference box without a final sigmoid, so large logits give any box.
_BOX_LOGIT_RANGE = 0.25
_MIN_VALID_FRACTION = 0.8
_MAX_FOCAL_BIAS = -1.0


def recognize_queries(context: RecognitionContext) -> HeadAnalysis | Mismatch:
    """Match linear layers that give a box and class scores to each of a fixed number of queries."""
    subgraph = context.subgraph
    if context.hints.head not in (None, DETR_FAMILY.name):
        return Mismatch(f"--head is {context.hints.head}")
    if subgraph.has_op_type(NMS_OP_TYPES, subgraph.outputs):
        return Mismatch("an NMS node follows the last layers")
    if not (candidates := list(_iter_candidates(subgraph))):
        return Mismatch("the last layers do not give [B,queries,classes] and [B,queries,4]")
    # Other layers, such as D-FINE's quality estimate, only contribute to the boxes or the scores.
    scores, box_values = max(
        candidates, key=lambda pair: len(subgraph.find_boundary([pair[0], pair[1][0]]))
    )
    probe = Probe(subgraph, _BOX_LOGIT_RANGE)
    try:
        for boxes in box_values:
            array = probe([boxes])[0][-1]
            is_valid = (np.abs(array) <= MAX_NORMALIZED).all(axis=1) & (array[:, 2:] > 0).all(
                axis=1
            )
            if is_valid.mean() >= _MIN_VALID_FRACTION:
                are_corners = (array[:, 2:] > array[:, :2]).all(axis=1).mean() >= is_valid.mean()
                coding = BoxCoding.XYXY if are_corners else BoxCoding.CXCYWH
                return _analyze_queries(context, boxes, scores, coding)
    except EvaluationError as error:
        return Mismatch(f"the queries cannot be evaluated, because of {error}")
    return Mismatch(f"the boxes {box_values[0].name!r} are not normalized to the input size")


def _iter_candidates(subgraph: DecodeSubgraph) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
    """Yield the scores of each possible class layer, and its box values. The last come first."""
    inference, get_shape = subgraph.shape_inference, subgraph.shape_inference.get_shape
    outputs = [x for x in subgraph.outputs if len(get_shape(x)) <= 3]  # Not masks or keypoints.
    layers = [
        value
        for value in subgraph.find_boundary(outputs)
        if len(get_shape(value)) == 3 and inference.has_static_shape(value)
    ]
    values = [*layers, *(x for node in subgraph.find_nodes(outputs) for x in node.outputs)]
    for layer in reversed(layers):
        *query_shape, num_classes = shape = get_shape(layer)
        downstream = find_reachable(layer.consumers(), ir.Node.successors)
        if any(subgraph.is_layer_output(x) for node in downstream for x in node.outputs):
            continue
        reductions = [node for node in downstream if node.op_type in _REDUCTION_OP_TYPES]
        unreduced = downstream - find_reachable(reductions, ir.Node.successors)
        scores = [x for x in values if get_shape(x) == shape and x.producer() in unreduced]
        boxes = [
            value
            for value in reversed(values)
            if get_shape(value) == (*query_shape, 4)
            and value is not layer
            and value.producer() not in downstream
            and subgraph.find_boundary([value])
            and not subgraph.find_inputs([value])
        ]
        is_box_layer = num_classes == 4 and subgraph.has_op_type(["Sigmoid"], scores)
        if boxes and (reductions or not is_box_layer):
            # The last value may be in pixels. One with fewer layers is an unrefined reference box.
            box_layers = subgraph.find_boundary(boxes[:1])
            refined_boxes = [x for x in boxes if subgraph.find_boundary([x]) == box_layers]
            yield [layer, *scores][-1], refined_boxes


def _has_focal_bias(subgraph: DecodeSubgraph, scores: ir.Value) -> bool:
    """Whether the class layer's mean bias is far below 0.

    A focal loss starts it at -4.6. A softmax starts it at 0, and its gradient keeps that mean.
    """
    inference = subgraph.shape_inference
    return any(
        inference.evaluate_constant(operand).mean() < _MAX_FOCAL_BIAS
        for layer in subgraph.find_boundary([scores])
        if inference.get_shape(layer) == inference.get_shape(scores)
        and (node := layer.producer())
        and node.op_type == "Add"
        for operand in filter(inference.is_constant, get_used_values(node))
    )


def _analyze_queries(
    context: RecognitionContext, boxes: ir.Value, scores: ir.Value, coding: BoxCoding
) -> HeadAnalysis:
    hints, adapter, metadata = context.hints, context.adapter, context.metadata
    score_array = context.subgraph.random_probe([scores])[0][-1]
    are_logits, num_classes = bool(score_array.min() < 0), score_array.shape[1]
    activation = hints.activation or metadata.activation
    reasons = [f"Each of {len(score_array)} queries has a box and scores, so nothing is clustered."]
    if are_logits and not activation and _has_focal_bias(context.subgraph, scores):
        activation = "sigmoid"
        reasons.append("The class layer's bias is that of a focal loss, so a sigmoid follows.")
    if are_logits and not activation:
        raise make_ambiguous_activation_error(hints)
    is_softmax = activation == "softmax" if are_logits else np.allclose(score_array.sum(1), 1, 1e-3)
    if is_softmax and num_classes > 1 and not hints.background:
        raise make_ambiguous_background_error(hints)
    head = make_separate_head(coding, (True, True), num_classes, num_classes)
    attached = adapter.scale_boxes_to_pixels(AttachedHead(head, (boxes, scores)))
    if is_softmax and are_logits:
        attached = adapter.apply_softmax(attached)
    head = replace(attached.head, logits=are_logits and not is_softmax, final=True)
    return HeadAnalysis(
        drop_background_class(head, hints.background),
        attached.tensors,
        DETR_FAMILY.name,
        preprocessing=metadata.preprocessing,
        reasons=reasons,
    )

"""Recognizes models that output final detections, which need no clustering."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...errors import PraeError
from ...graph.attachment import AttachedHead
from ...graph.builder import FLOAT, INT64, Tensor
from ...spec.head import BoxCoding, Field
from ...spec.metadata import ORIENTED_TASK
from ..analysis import HeadAnalysis
from ..errors import AmbiguousHeadError, Mismatch
from ..families import ROWS_FAMILY, TENSORFLOW_FAMILY, parse_head_name
from ..layouts import make_oriented_head, make_separate_head
from ..probing.shape_inference import find_image_input, get_spatial_axes
from .interface import RecognitionContext

_TENSORFLOW_OUTPUTS = "detection_boxes", "detection_scores", "detection_classes"
# Their last axis has the background and then each class.
_TENSORFLOW_SCORE_OUTPUTS = "raw_detection_scores", "detection_multiclass_scores"


def recognize_rows(context: RecognitionContext) -> HeadAnalysis | Mismatch:
    """Match [B,K,6] of x1, y1, x2, y2 in pixels, score and class, if `--head` specifies that.

    Oriented rows are [B,K,7] of cx, cy, w, h, score, class and the angle.
    """
    subgraph, (family, task) = context.subgraph, parse_head_name(context.hints.head)
    if family != ROWS_FAMILY:
        return Mismatch(f"--head is not {ROWS_FAMILY.name}")
    is_oriented = (task or context.metadata.task) == ORIENTED_TASK
    width, get_shape = 6 + is_oriented, subgraph.shape_inference.get_shape
    outputs = [x for x in subgraph.outputs if get_shape(x)[2:] == (width,)]
    if len(outputs) != 1:
        raise PraeError(
            f"--head {context.hints.head} requires one output of shape [B,K,{width}], "
            f"and the model has {len(outputs)}"
        )
    rows = context.adapter.cast_to_float(outputs[0])
    scores, classes = rows.slice(2, 4, 5), rows.slice(2, 5, 6)
    coding = BoxCoding.CXCYWH if is_oriented else BoxCoding.XYXY
    attached = _attach_detections(context, rows, coding, scores, classes)
    reason = "The output is rows of detections, so nothing is clustered."
    analysis = HeadAnalysis(attached.head, attached.tensors, ROWS_FAMILY.name, reasons=[reason])
    if not is_oriented:
        return analysis
    level = replace(attached.head.levels[0], extras=Field(0, 6))
    head = make_oriented_head(replace(attached.head, levels=(level,), num_extras=1))
    return replace(analysis, head=head, task=ORIENTED_TASK)


def has_tensorflow_outputs(graph: ir.Graph) -> bool:
    """Whether `graph` has the serving signature of the TensorFlow Object Detection API."""
    image = find_image_input(graph)
    # Other exporters use the same names, for example for the outputs of EfficientNMS_TRT.
    return (
        image is not None
        and get_spatial_axes(image) == (1, 2)
        and _get_outputs_by_name(graph).keys() >= {*_TENSORFLOW_OUTPUTS}
        and not any(node.op_type.endswith("_TRT") for node in graph)
    )


def recognize_tensorflow(context: RecognitionContext) -> HeadAnalysis | Mismatch:
    """Match the TensorFlow Object Detection API: normalized yxyx boxes, and classes from 1."""
    adapter, inference = context.adapter, context.subgraph.shape_inference
    if context.hints.head not in (None, TENSORFLOW_FAMILY.name):
        return Mismatch(f"--head is {context.hints.head}")
    if not has_tensorflow_outputs(inference.graph):
        names = ", ".join(_TENSORFLOW_OUTPUTS)
        return Mismatch(f"the model does not map a channels-last image to {names}")
    outputs = _get_outputs_by_name(inference.graph)
    boxes, scores, labels = (adapter.cast_to_float(outputs[x]) for x in _TENSORFLOW_OUTPUTS)
    shapes = [inference.get_shape(outputs[x]) for x in _TENSORFLOW_SCORE_OUTPUTS if x in outputs]
    class_count = next((shape[-1] - 1 for shape in shapes if shape and shape[-1]), 0)
    attached = _attach_detections(
        context, boxes, BoxCoding.YXYX, scores.unsqueeze(2), labels.unsqueeze(2) - 1.0, class_count
    )
    attached = adapter.scale_boxes_to_pixels(attached)
    return HeadAnalysis(
        attached.head,
        attached.tensors,
        TENSORFLOW_FAMILY.name,
        preprocessing=TENSORFLOW_FAMILY.preprocessing,
        reasons=["The outputs are TensorFlow's final detections, so nothing is clustered."],
        notes=["Classes are numbered from 0, so each is 1 less than its id in the label map."],
    )


def _get_outputs_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    """tf2onnx appends the tensor's index to the names of a frozen graph."""
    return {(value.name or "").removesuffix(":0"): value for value in graph.outputs}


def _attach_detections(
    context: RecognitionContext,
    boxes: Tensor,
    coding: BoxCoding,
    scores: Tensor,
    classes: Tensor,
    declared_class_count: int = 0,
) -> AttachedHead:
    """Return the head with one anchor for each row. `scores` and `classes` are [B,K,1]."""
    hints = context.hints
    num_classes = hints.num_classes or declared_class_count or len(context.metadata.names)
    if not num_classes:
        raise AmbiguousHeadError(
            "final detections do not determine the class count",
            examples={"--num-classes N": replace(hints, num_classes=1)},
        )
    one_hot = context.adapter.builder.Equal(classes.cast(INT64), np.arange(num_classes))
    head = make_separate_head(coding, (True, True), num_classes, num_classes)
    class_scores = one_hot.cast(FLOAT) * scores
    return AttachedHead(replace(head, final=True), (boxes.value, class_scores.value))

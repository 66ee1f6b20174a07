"""The in-graph baselines: ONNX's NonMaxSuppression and TensorRT's EfficientNMS."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..data.detections import Detections
from ..graph.attachment import AttachedHead
from ..graph.boxes import decode_corners
from ..graph.builder import FLOAT, GraphBuilder, Operand, Tensor
from ..graph.decompositions.head import HeadDecoder
from ..graph.decompositions.tensor_ops import gather_elements, make_indices, reduce_max, to_mask
from ..spec.head import ABSENT, BoxCoding, Field, Head
from ..spec.nodes import PaddedDetections
from ..spec.settings import Settings
from .torch_nms import get_nms_threshold

_CLASS_OFFSET = 7680.0


def is_decoded(head: Head) -> bool:
    """Return whether `head` is one level of pixel boxes and probabilities, a box per anchor."""
    is_single_output = len(head.levels) == 1 and not head.per_class_boxes and not head.logits
    return is_single_output and head.box_coding in (BoxCoding.XYXY, BoxCoding.CXCYWH)


def add_onnx_nms(
    builder: GraphBuilder, head: Head, tensors: Sequence[Operand], settings: Settings
) -> None:
    """Replace the graph's outputs with NonMaxSuppression's results, for `parse_onnx_nms`.

    Args:
        builder: Its graph is mutated.
        head: Must satisfy `is_decoded`.
        tensors: The head's tensors.
        settings: Supplies the score threshold and the detection limit per class.
    """
    boxes, scores = _slice_boxes_and_scores(builder, head, tensors, class_axis=1)
    is_cxcywh = head.box_coding == BoxCoding.CXCYWH
    limits = (
        [settings.max_detections],
        [get_nms_threshold(settings)],
        [settings.candidate_threshold],
    )
    kept = builder.NonMaxSuppression(boxes, scores, *limits, center_point_box=int(is_cxcywh))
    boxes = builder.GatherND(boxes, builder.Gather(kept, [0, 2], axis=1))
    if is_cxcywh:
        boxes = builder.Concat(
            *decode_corners(builder, head, boxes.slice(1, 0, 2), boxes.slice(1, 2, 4)), axis=1
        )
    builder.graph.outputs.clear()
    builder.graph.outputs.extend(
        tensor.value for tensor in (kept, boxes, builder.GatherND(scores, kept))
    )


def add_exporter_nms(builder: GraphBuilder, attached: AttachedHead, settings: Settings) -> None:
    """Replace the graph's outputs with the boxes, scores and classes of one image after NMS.

    Like Ultralytics' `nms=True`, it filters, offsets the boxes by class, and runs a single NMS. It
    is cheaper than that graph, since ArgMax runs only on the anchors above the threshold.
    """
    decoder = HeadDecoder(attached.head, [*map(builder.to_tensor, attached.tensors)])
    threshold, objectness = float(settings.candidate_threshold), decoder.decode_objectness()
    score_upper_bound = objectness or decoder.activate_scores(
        decoder.class_channels.reduce_channels(reduce_max)[0]
    )
    anchors = builder.NonZero(
        builder.Max(
            to_mask(score_upper_bound > threshold), to_mask(make_indices(score_upper_bound, 1) < 1)
        ).reshape(-1)
    )
    scores = decoder.activate_scores(decoder.class_channels.gather_anchors(anchors))
    scores = builder.Squeeze(
        scores * gather_elements(objectness, anchors).unsqueeze(2) if objectness else scores,
        axes=[0],
    )
    if settings.multi_label:
        pairs = builder.Transpose(builder.NonZero(scores > threshold))
        rows, classes = (builder.Gather(pairs, column, axis=1) for column in (0, 1))
        scores = builder.GatherND(scores, pairs)
    else:
        rows, classes, scores = (
            make_indices(scores, 0),
            builder.ArgMax(scores, axis=1, keepdims=0),
            reduce_max(scores, 1),
        )
    boxes = builder.Gather(decoder.decode_boxes(anchors).reshape(-1, 4), rows)
    shifted = boxes + classes.cast(FLOAT).unsqueeze(1) * (
        0.0 if settings.class_agnostic else _CLASS_OFFSET
    )
    limits = [settings.max_detections], [get_nms_threshold(settings)], [threshold]
    kept = builder.NonMaxSuppression(
        shifted.unsqueeze(0), builder.Unsqueeze(scores, axes=[0, 1]), *limits
    )
    kept = builder.Gather(kept, 2, axis=1)
    builder.graph.outputs[:] = [
        builder.Gather(column, kept).value for column in (boxes, scores, classes)
    ]


def parse_onnx_nms(outputs: Sequence[NDArray[np.float32]], batch_size: int) -> list[Detections]:
    """Split the `outputs` of `add_onnx_nms` into each image's detections, by descending score."""
    kept, boxes, scores = outputs
    order = np.argsort(-scores)
    images = [order[kept[order, 0] == image] for image in range(batch_size)]
    return [Detections(boxes[rows], scores[rows], kept[rows, 1]) for rows in images]


def add_efficient_nms(
    builder: GraphBuilder, head: Head, tensors: Sequence[Operand], settings: Settings
) -> PaddedDetections:
    """Add an EfficientNMS_TRT node and return its outputs. Arguments are as in `add_onnx_nms`."""
    outputs = builder.add_node(
        "EfficientNMS_TRT",
        *_slice_boxes_and_scores(builder, head, tensors, class_axis=2),
        outputs=4,
        domain="TRT",
        plugin_version="1",
        background_class=-1,
        box_coding=int(head.box_coding == BoxCoding.CXCYWH),
        class_agnostic=int(settings.class_agnostic),
        iou_threshold=get_nms_threshold(settings),
        max_output_boxes=settings.max_detections,
        score_activation=0,
        score_threshold=settings.candidate_threshold,
    )
    builder.graph.opset_imports["TRT"] = 1
    return PaddedDetections(*outputs)


def _slice_boxes_and_scores(
    builder: GraphBuilder, head: Head, tensors: Sequence[Operand], class_axis: int
) -> tuple[Tensor, Tensor]:
    (level,) = head.levels

    def get_channel_axis(field: Field) -> int:
        return 2 if head.channels_last[field.tensor] else 1

    def slice_channels(field: Field, width: int) -> Tensor:
        tensor = builder.to_tensor(tensors[field.tensor]).cast(FLOAT)
        return tensor.slice(get_channel_axis(field), field.channel, field.channel + width)

    def move_channel_axis(values: Tensor, field: Field, axis: int) -> Tensor:
        return (
            values if get_channel_axis(field) == axis else builder.Transpose(values, perm=[0, 2, 1])
        )

    scores = slice_channels(level.scores, head.num_classes)
    if level.objectness != ABSENT:
        scores *= move_channel_axis(
            slice_channels(level.objectness, 1), level.objectness, get_channel_axis(level.scores)
        )
    boxes = move_channel_axis(slice_channels(level.boxes, 4), level.boxes, 2)
    return boxes, move_channel_axis(scores, level.scores, class_axis)

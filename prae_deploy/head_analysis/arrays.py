"""Describes a head's arrays from its family name and their shapes, for `postprocess`."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from math import prod

import numpy as np

from ..errors import PraeError
from ..spec.head import BoxCoding, Head
from ..spec.letterbox import Size
from ..spec.metadata import ORIENTED_TASK
from ..spec.settings import HeadHints
from . import grids, layouts
from .decoding import Decoding
from .errors import format_missing_anchors
from .families import ROWS_FAMILY, TENSORFLOW_FAMILY, Family, parse_head_name
from .formatting import format_shapes
from .lowering import lower_arrays
from .tensor_math import AnyTensor, ArrayMath

Shapes = tuple[tuple[int, ...], ...]
Views = Callable[[list[AnyTensor]], list[AnyTensor]]
"""Converts the model's arrays to the node's input tensors."""

_MIN_STRIDE = grids.PYRAMID_STRIDES[0][0]
_CENTERNET_STRIDE = 4


def describe_arrays(
    name: str | None, shapes: Shapes, hints: HeadHints, image_size: Size | None = None
) -> tuple[Head, Views | None]:
    """Describe a model's output arrays without its graph.

    Args:
        name: A `--head` value. Ignored if `hints` has a decoding.
        shapes: The shapes of the arrays.
        hints: The user's head options.
        image_size: The network's input size. Required for a decoding or a non-square YOLOX.

    Returns:
        The head, and the conversion to its tensors, or None if it reads the arrays directly.

    Raises:
        PraeError: `shapes` do not match `name`, or a required option is missing.
    """
    if hints.decoding:
        return _describe_decoding(hints.decoding, shapes, image_size)
    family, task = parse_head_name(str(name))
    assert family
    if family in (ROWS_FAMILY, TENSORFLOW_FAMILY):
        raise PraeError("rows of detections are final, and need no post-processing")
    if hints.activation == "softmax" and not (family.is_generic and len(shapes) == 2):
        raise PraeError("activation=softmax requires separate scores; apply it to the scores first")
    if not shapes:
        raise PraeError("there are no outputs to post-process; pass the model's array or arrays")
    ranks = [len(shape) for shape in shapes]
    views = None
    if family.coding == BoxCoding.CENTERNET:
        head = _describe_centernet(shapes, image_size)
    elif family.anchors_per_cell > 1 and set(ranks) == {5}:
        head, views = _describe_anchor_levels(family, shapes, hints, image_size)
    elif family.is_generic and ranks in ([3, 3], [4, 3]):
        head, views = _describe_separate(family, shapes, hints, task)
    elif ranks == [3]:
        head = _describe_packed(family, shapes[0], hints, task)
        if family.coding == BoxCoding.YOLOX:
            head, views = _split_into_grids(head, shapes[0][1], image_size)
    elif ranks.count(3) == 1 and set(ranks) <= {3, 4, 5} and family.side_outputs:
        head, views = _describe_with_side_outputs(family, shapes, hints, task)
    else:
        alternative = ", or boxes [B,anchors,4] and scores [B,anchors,classes]" * family.is_generic
        raise PraeError(
            f"a {name} head is one array {family}{alternative}, not {format_shapes(shapes)}"
        )
    head = layouts.make_oriented_head(head) if task == ORIENTED_TASK else head
    head = replace(head, logits=head.logits or hints.activation == "sigmoid", final=family.final)
    return layouts.drop_background_class(head, hints.background), views


def _describe_packed(
    family: Family, shape: tuple[int, ...], hints: HeadHints, task: str | None
) -> Head:
    channels_last = family.channels_last is not False
    anchor_count, channel_count = shape[1:] if channels_last else shape[:0:-1]
    if layouts.is_likely_transposed(family, anchor_count, channel_count, hints):
        raise PraeError(
            f"a {family.name} head is {family}, and {format_shapes([shape])} looks transposed; "
            "swap its last two axes, or pass num_classes if it has that many classes"
        )
    if channel_count <= family.first_score_channel:
        raise PraeError(f"a {family.name} head is {family}, not {format_shapes([shape])}")
    num_classes = hints.num_classes or layouts.get_default_class_count(
        task, channel_count - family.first_score_channel
    )
    return layouts.make_packed_head(family, channel_count, num_classes, channels_last)


def _describe_with_side_outputs(
    family: Family, shapes: Shapes, hints: HeadHints, task: str | None
) -> tuple[Head, Views]:
    """Select the decoded output, and ignore the prototypes or raw levels."""
    index = [len(shape) for shape in shapes].index(3)
    map_shapes = [shape for shape in shapes if len(shape) == 4]
    if map_shapes and hints.num_classes is None:
        if task != "segment" or len(map_shapes) > 1:
            raise PraeError(
                f"a {family.name} head is one array {family}, not {format_shapes(shapes)}; "
                f"with mask prototypes, it is {family.name}-seg"
            )
        channel_count = shapes[index][2 if family.channels_last else 1]
        num_classes = channel_count - family.first_score_channel - map_shapes[0][1]
        hints = replace(hints, num_classes=num_classes if num_classes > 0 else None)
    return _describe_packed(family, shapes[index], hints, task), lambda arrays: [arrays[index]]


def _describe_separate(
    family: Family, shapes: Shapes, hints: HeadHints, task: str | None
) -> tuple[Head, Views | None]:
    if shapes[1][-1] == 4 and 4 not in shapes[0][1:]:  # The scores are first.
        head, views = _describe_separate(family, shapes[::-1], hints, task)
        return head, lambda arrays: (views or list)(arrays[::-1])
    box_shape, score_shape = shapes
    boxes_last = box_shape[-1] == 4
    anchor_count = box_shape[1 if boxes_last else 2]
    scores_last = score_shape[1] == anchor_count
    channel_count = score_shape[2 if scores_last else 1]
    num_classes = hints.num_classes or channel_count - (task == ORIENTED_TASK)
    valid_box_shapes: list[tuple[int, ...]] = [(anchor_count, 4), (4, anchor_count)]
    valid_box_shapes += [(anchor_count, 1, 4), (anchor_count, num_classes, 4)]
    if (
        box_shape[1:] not in valid_box_shapes
        or anchor_count not in score_shape[1:]
        or box_shape[0] != score_shape[0]
    ):
        raise PraeError(
            "expected boxes [B,anchors,4] or [B,anchors,classes,4] and then scores "
            f"[B,anchors,classes] or [B,classes,anchors], not {format_shapes(shapes)}"
        )
    channels_last = boxes_last, scores_last
    head = layouts.make_separate_head(family.coding, channels_last, channel_count, num_classes)
    if len(box_shape) == 3 and hints.activation != "softmax":
        return head, None

    def convert_arrays(arrays: list[AnyTensor]) -> list[AnyTensor]:
        boxes, scores = arrays
        if hints.activation == "softmax":
            scores = ArrayMath(scores).softmax(scores, 2 if scores_last else 1)
        return [boxes.reshape(*boxes.shape[:2], prod(boxes.shape[2:])), scores]

    return replace(head, per_class_boxes=len(box_shape) == 4 and box_shape[2] > 1), convert_arrays


def _split_into_grids(head: Head, anchor_count: int, image_size: Size | None) -> tuple[Head, Views]:
    size = image_size or grids.find_square_size(anchor_count)
    if size is None or not (strides := grids.find_pyramid_strides(anchor_count, size)):
        source = f"a {size[0]}×{size[1]} input" if size else "a square input"
        raise PraeError(
            f"{anchor_count} anchors are not the cells of {source} at strides 8, 16 and 32; "
            "pass the network's height and width as image_size"
        )
    grid_sizes = [grids.get_grid_size(size, stride) for stride in strides]
    stops = list(accumulate(map(prod, grid_sizes)))

    def split_array(arrays: list[AnyTensor]) -> list[AnyTensor]:
        (array,) = arrays
        batch_size, _, channel_count = array.shape
        return [
            array[:, stop - height * width : stop].reshape(batch_size, height, width, channel_count)
            for stop, (height, width) in zip(stops, grid_sizes, strict=True)
        ]

    return layouts.repeat_per_grid(head, strides), split_array


def _describe_decoding(decoding: Decoding, shapes: Shapes, size: Size | None) -> tuple[Head, Views]:
    if size is None:
        raise PraeError("a decoding requires the network's height and width as image_size")
    zeros = [np.zeros((1, *shape[len(shape) > 2 :]), np.float32) for shape in shapes]
    head = lower_arrays(decoding, zeros, size).head
    return head, lambda arrays: lower_arrays(decoding, arrays, size).tensors


def _describe_anchor_levels(
    family: Family, shapes: Shapes, hints: HeadHints, image_size: Size | None
) -> tuple[Head, Views]:
    """Describe logits of shape [B,anchors,H,W,5+C] for each level."""
    if len({(shape[0], shape[4]) for shape in shapes}) > 1:
        raise PraeError(f"the levels {format_shapes(shapes)} differ in batch size or channel count")
    _, _, height, width, channel_count = max(shapes, key=lambda shape: shape[3])
    size = image_size or (height * _MIN_STRIDE, width * _MIN_STRIDE)
    strides = [grids.get_validated_stride(size, shape[2:4]) for shape in shapes]
    anchor_counts = [shape[1] for shape in shapes]
    if not (anchors := layouts.group_anchors_by_level(hints.anchors or (), strides, anchor_counts)):
        raise PraeError(format_missing_anchors(2 * sum(anchor_counts), hints))
    num_classes = hints.num_classes or channel_count - 5
    head = layouts.make_packed_head(family, channel_count, num_classes, True)
    head = layouts.repeat_per_grid(
        replace(head, box_coding=BoxCoding.ANCHOR, logits=True),
        np.repeat(strides, anchor_counts).tolist(),
        [anchor for level in anchors for anchor in level],
    )
    return head, lambda arrays: [x[:, index] for x in arrays for index in range(x.shape[1])]


def _describe_centernet(shapes: Shapes, image_size: Size | None) -> Head:
    heat_shape, grid = shapes[0], shapes[0][2:]
    if len(heat_shape) != 4 or shapes[1:] != ((heat_shape[0], 4, *grid),):
        raise PraeError(
            "a centernet head is a heat map [B,classes,H,W] and then its sizes and offsets "
            f"concatenated as [B,4,H,W], not {format_shapes(shapes)}"
        )
    stride = grids.get_validated_stride(image_size, grid) if image_size else _CENTERNET_STRIDE
    return layouts.make_centernet_head(heat_shape[1], stride, logits=False)

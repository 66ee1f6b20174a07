"""Constructors of a `Head` for the common layouts of a detector's outputs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, islice

from ..errors import PraeError
from ..spec.head import ABSENT, AngleCoding, BoxCoding, Field, Head, Level
from ..spec.metadata import ORIENTED_TASK
from ..spec.settings import MAX_CLASSES, HeadHints
from .families import Family
from .formatting import format_count
from .grids import CELLS_PER_P5_CELL

MASK_COEFFICIENT_COUNT = 32


def get_default_class_count(task: str | None, channel_count: int) -> int:
    """Return how many of the channels after the box and objectness are classes by default."""
    defaults = {
        "segment": channel_count - MASK_COEFFICIENT_COUNT,
        "pose": 1,
        ORIENTED_TASK: channel_count - 1,
    }
    return defaults.get(task or "", channel_count)


def is_likely_transposed(
    family: Family, anchor_count: int, channel_count: int, hints: HeadHints
) -> bool:
    """Whether the channel axis is more likely the anchor axis. Few datasets have 2,048 classes."""
    if hints.num_classes:
        extra_count = channel_count - family.first_score_channel - hints.num_classes
        if extra_count in (0, MASK_COEFFICIENT_COUNT):
            return False
    is_pyramid_size = channel_count > 256 and channel_count % CELLS_PER_P5_CELL == 0
    return channel_count > anchor_count and (channel_count > 2048 or is_pyramid_size)


def use_objectness_as_score(level: Level) -> Level:
    """Return a one-class `level` that ignores its class channel."""
    return replace(level, scores=level.objectness, objectness=ABSENT)


def make_packed_head(
    family: Family, channel_count: int, num_classes: int, channels_last: bool
) -> Head:
    """Describe one tensor that has the box, objectness, scores and extras of each anchor.

    Raises:
        PraeError: `num_classes` does not fit in `channel_count`, or is above the limit.
    """
    first_score = family.first_score_channel
    num_extras = _count_extras(num_classes, channel_count - first_score)
    level = Level(
        boxes=Field(0, 0),
        objectness=Field(0, 4) if family.objectness else ABSENT,
        scores=Field(0, first_score),
        extras=Field(0, first_score + num_classes) if num_extras else ABSENT,
    )
    if family.scores_one_class_by_objectness and num_classes == 1:
        level = use_objectness_as_score(level)
    return Head((level,), (channels_last,), num_classes, family.coding, num_extras=num_extras)


def make_separate_head(
    coding: BoxCoding, channels_last: Sequence[bool], channel_count: int, num_classes: int
) -> Head:
    """Describe a tensor of boxes, and a second one with `channel_count` scores and extras.

    Raises:
        PraeError: `num_classes` does not fit in `channel_count`, or is above the limit.
    """
    num_extras = _count_extras(num_classes, channel_count)
    level = Level(Field(0, 0), Field(1, 0), extras=Field(1, num_classes) if num_extras else ABSENT)
    return Head((level,), tuple(channels_last), num_classes, coding, num_extras=num_extras)


def make_oriented_head(head: Head) -> Head:
    """Return a decoded `head` whose one extra channel is the angle in radians.

    Raises:
        PraeError: `head` has another box coding, or another number of extras.
    """
    if head.box_coding != BoxCoding.CXCYWH or head.per_class_boxes:
        raise PraeError("an oriented head must have one box of cx, cy, w, h for each anchor")
    if head.num_extras != 1:
        raise PraeError(
            f"an oriented head has 1 angle channel after its classes, and this one has "
            f"{head.num_extras} after {format_count(head.num_classes, 'class')}; "
            "check --head and --num-classes"
        )
    return replace(head, angle_coding=AngleCoding.RADIANS)


def make_centernet_head(num_classes: int, stride: int, logits: bool) -> Head:
    """Describe a [B,C,H,W] heat map, and [B,4,H,W] sizes and offsets."""
    level = Level(boxes=Field(1, 0), scores=Field(0, 0), stride=stride)
    return Head((level,), (False, False), num_classes, BoxCoding.CENTERNET, logits)


def repeat_per_grid(
    head: Head, strides: Sequence[int], anchors: Sequence[tuple[float, float]] = ()
) -> Head:
    """Repeat a packed `head` for one [B,H,W,C] tensor per entry of `strides` and `anchors`."""
    (level,) = head.levels
    anchors = anchors or [level.anchor] * len(strides)
    levels = [
        replace(level.remap_tensors({0: index}), stride=stride, anchor=anchor)
        for index, (stride, anchor) in enumerate(zip(strides, anchors, strict=True))
    ]
    return replace(head, levels=tuple(levels), channels_last=(True,) * len(levels))


def group_anchors_by_level(
    values: Sequence[float], strides: Sequence[int], anchor_counts: Sequence[int]
) -> list[list[tuple[float, float]]] | None:
    """Split a flat list of anchor sizes by level.

    Args:
        values: Widths and heights, alternating, finest level first.
        strides: The levels, in any order.
        anchor_counts: The anchors per cell of each level.

    Returns:
        The (width, height) pairs for each of `strides`, or None if `values` has the wrong length.
    """
    if len(values) != 2 * sum(anchor_counts):
        return None
    pairs = ((width, height) for width, height in batched(values, 2))
    levels = sorted(zip(strides, anchor_counts, strict=True))
    by_stride = {stride: list(islice(pairs, count)) for stride, count in levels}
    return [by_stride[stride] for stride in strides]


def drop_background_class(head: Head, background: str | None) -> Head:
    """Return `head` without its "first" or "last" class, and without that class's box, if any.

    Raises:
        PraeError: `head` has only one class.
    """
    if background in (None, "none"):
        return head
    if head.num_classes < 2:
        raise PraeError(f"background cannot be {background}: the head has only one class")
    score_shift = int(background == "first")
    box_shift = 4 * score_shift * head.per_class_boxes
    levels = [
        replace(
            level,
            scores=Field(level.scores.tensor, level.scores.channel + score_shift),
            boxes=Field(level.boxes.tensor, level.boxes.channel + box_shift),
        )
        for level in head.levels
    ]
    return replace(head, levels=tuple(levels), num_classes=head.num_classes - 1)


def _count_extras(num_classes: int, channel_count: int) -> int:
    if not 1 <= num_classes <= channel_count:
        raise PraeError(
            f"the head has {format_count(max(channel_count, 0), 'channel')} for classes and "
            f"extras, which cannot be {format_count(num_classes, 'class')}; "
            "check --head and --num-classes"
        )
    if num_classes > MAX_CLASSES:
        raise PraeError(f"the head has {num_classes:,} classes, and the limit is {MAX_CLASSES:,}")
    return channel_count - num_classes

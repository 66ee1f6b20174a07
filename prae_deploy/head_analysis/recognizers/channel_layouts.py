"""Enumerates the assignments of a grid's channels to boxes, objectness, scores and extras.

The search for an undecoded head and the search for a fusable head both take theirs from here.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, permutations

from ...spec.head import FIELDS
from ..probing.output_layout import ChannelSegment

type ChannelLayout = dict[str, ChannelSegment]
"""The channels of the first anchor for each field name, in the order of the segments."""
type Packing = Mapping[str, int]
"""The order and widths of one anchor's fields in one tensor. Width 0 takes the remainder."""

PACKINGS: tuple[Packing, ...] = (
    {"boxes": 4, "objectness": 1, "scores": 0},
    {"boxes": 4, "objectness": 1, "extras": 10, "scores": 1},  # YOLOv5-Face
    # Its forks for license plates, with four corners.
    *({"boxes": 4, "objectness": 1, "extras": 8, "scores": count} for count in (1, 2)),
    {"boxes": 4, "scores": 0},
    *({"boxes": 4, "objectness": 1, "scores": 1, "extras": 3 * points} for points in (5, 17)),
    *({"boxes": 64, "scores": 1, "extras": 3 * points} for points in (5, 17)),
    *({"boxes": 4 * bins, "scores": 0} for bins in (16, 17)),
    *({"scores": 0, "boxes": 4 * bins} for bins in (8, 11, 17)),  # NanoDet
)


def list_packings(widths: Mapping[str, int]) -> list[Packing]:
    """Return the fields of `widths` in each order that occurs in `PACKINGS`."""
    orders = dict.fromkeys(tuple(x) for x in PACKINGS if x.keys() == widths.keys())
    return [{name: widths[name] for name in order} for order in orders]


def iter_separate_layouts(
    segments: Sequence[ChannelSegment], anchor_count: int
) -> Iterator[ChannelLayout]:
    """Yield the layouts in which each segment holds one field for `anchor_count` anchors."""
    for names in permutations(FIELDS, len(segments)):
        by_name = dict(zip(names, segments, strict=True))
        objectness = by_name.get("objectness")
        if (
            not {"boxes", "scores"} <= by_name.keys()
            or any(by_name[name].width % anchor_count for name in names if name != "scores")
            or (objectness and objectness.width != anchor_count)
        ):
            continue
        layout = {name: _split_by_anchor(x, anchor_count) for name, x in by_name.items()}
        if by_name["scores"].width % anchor_count == 0:
            yield layout
        if anchor_count > 1 and objectness:
            yield layout | {"scores": by_name["scores"]}  # The anchors share their class scores.


def iter_packed_layouts(
    segments: Sequence[ChannelSegment], anchor_count: int, packings: Iterable[Packing]
) -> Iterator[ChannelLayout]:
    """Yield the layouts in which one tensor holds all fields of each anchor in turn.

    Args:
        segments: The tensor's channels. No field may span two segments.
        anchor_count: The number of anchors in the channels.
        packings: The field orders to try.
    """
    anchor_width, remainder = divmod(sum(segment.width for segment in segments), anchor_count)
    if remainder or len({segment.location.outputs for segment in segments}) > 1:
        return
    step = anchor_width * (anchor_count > 1)
    for packing in packings:
        widths = [width or anchor_width - sum(packing.values()) for width in packing.values()]
        if min(widths) < 1 or sum(widths) != anchor_width:
            continue
        layout = {}
        for name, start, width in zip(packing, accumulate(widths, initial=0), widths, strict=False):
            for segment in segments:
                if 0 <= start - segment.location.channel <= segment.width - width:
                    location = replace(segment.location, channel=start, step=step)
                    layout[name] = segment._replace(location=location, width=width)
        if len(layout) == len(packing):
            yield layout


def _split_by_anchor(segment: ChannelSegment, anchor_count: int) -> ChannelSegment:
    width = segment.width // anchor_count
    location = replace(segment.location, step=width * (anchor_count > 1))
    return segment._replace(location=location, width=width)

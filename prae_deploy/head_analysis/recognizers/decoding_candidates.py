"""Enumerates the published decodings that are consistent with a layout of undecoded outputs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from typing import Literal, NamedTuple

from ..decoding import Coding, Decoding
from ..probing.output_layout import OutputLayout
from .channel_layouts import PACKINGS, ChannelLayout, iter_packed_layouts, iter_separate_layouts

YOLOV8_BINS = 16
_BIN_COUNTS = range(5, 33)
_MIN_KEYPOINT_COUNT = 4
_PLACEHOLDER_ANCHOR = (1.0, 1.0)
# A box, and from 4 keypoints for MediaPipe's pose detector to 7 for its palm detector.
_BLAZEFACE_WIDTHS = (12, 14, 16, 18)
_PIXEL_ANCHOR = (1.0, 1.0)


class _KeypointCoding(NamedTuple):
    gain: float
    offset: float
    unit: Literal["stride", "anchor"] = "stride"


# By box coding, then by keypoint size. Other box codings measure keypoints from the box's origin.
_KEYPOINT_CODINGS: dict[Coding, dict[int, _KeypointCoding]] = {
    "yolov5": {2: _KeypointCoding(1.0, 0.0, "anchor"), 3: _KeypointCoding(2.0, -0.5)},
    "ssd": {2: _KeypointCoding(0.1, 0.5, "anchor")},
}


def enumerate_decodings(
    outputs: OutputLayout, anchors_per_cell: int, num_classes: int | None, is_oriented: bool
) -> Iterator[Decoding]:
    """Yield the candidate decodings. Anchor sizes are placeholders of 1×1.

    Args:
        outputs: The probed layout.
        anchors_per_cell: The number of anchors to try in the channels, in addition to 1.
        num_classes: If set, also try this many classes followed by extras.
        is_oriented: Whether the hints or the metadata declare oriented boxes.

    Raises:
        PraeError: A candidate has more levels than the node supports.
    """
    yield from _iter_blazeface_decodings(outputs)
    yield from _iter_centerface_decodings(outputs)
    for anchor_count in dict.fromkeys((1, anchors_per_cell if outputs.order == "channels" else 1)):
        anchor_counts = [anchor_count * row_count for row_count in outputs.rows_per_cell]
        for layout in _iter_layouts(outputs, anchor_count, num_classes):
            locations = {name: segment.location for name, segment in layout.items()}
            base = Decoding(
                locations["boxes"],
                locations["scores"],
                locations.get("objectness"),
                locations.get("extras"),
                strides=outputs.strides,
                num_classes=layout["scores"].width,
                anchor_order=outputs.order,
                num_extras=layout["extras"].width if "extras" in layout else 0,
            )
            for with_boxes in _iter_box_codings(base, layout, anchor_counts):
                for with_scores in _iter_score_codings(with_boxes, layout):
                    yield from _iter_angle_codings(with_scores, layout, is_oriented)
                    if not is_oriented:
                        yield from _iter_keypoint_codings(with_scores, layout)


def _iter_blazeface_decodings(outputs: OutputLayout) -> Iterator[Decoding]:
    """MediaPipe's detectors output rows of a box and keypoints in pixels, and rows of one score."""
    scores, *others = sorted(outputs.segments, key=lambda segment: segment.width)
    if scores.width != 1 or len(others) != 1:
        return
    location, width, is_bounded, _ = others[0]
    if width in _BLAZEFACE_WIDTHS and not is_bounded and not location.channels_first:
        yield Decoding(
            location,
            scores.location,
            extras=replace(location, channel=location.channel + 4),
            anchors=tuple((_PIXEL_ANCHOR,) * count for count in outputs.rows_per_cell),
            coding="blazeface",
            strides=outputs.strides,
            anchor_order=outputs.order,
            activation="none" if scores.is_bounded else "sigmoid",
            num_extras=width - 4,
            keypoint_size=2,
            keypoint_offset=0.5,
            keypoint_unit="anchor",
        )


def _iter_centerface_decodings(outputs: OutputLayout) -> Iterator[Decoding]:
    """CenterFace outputs a heat map, sizes, offsets and keypoints on one grid."""
    segments = sorted(outputs.segments, key=lambda segment: segment.width)
    if outputs.rows_per_cell != (1,) or [x.width for x in segments[:-1]] != [1, 2, 2]:
        return
    scores, *box_segments, keypoints = segments
    if keypoints.width % 2 == 0 and keypoints.width >= 2 * _MIN_KEYPOINT_COUNT:
        for sizes, offsets in permutations(box_segments):
            yield Decoding(
                sizes.location,
                scores.location,
                extras=keypoints.location,
                offsets=offsets.location,
                coding="centerface",
                strides=outputs.strides,
                activation="none" if scores.is_bounded else "sigmoid",
                num_extras=keypoints.width,
                keypoint_size=2,
            )


def _iter_layouts(
    outputs: OutputLayout, anchor_count: int, num_classes: int | None
) -> Iterator[ChannelLayout]:
    for layout in iter_separate_layouts(outputs.segments, anchor_count):
        names, scores = list(layout), layout["scores"]
        score_width = scores.width * (anchor_count if scores.location.step else 1)
        # Objectness and a single class score are multiplied, so one of their two orders suffices.
        if score_width != anchor_count or "objectness" not in names[: names.index("scores")]:
            yield layout
    packings = list(PACKINGS)
    if num_classes:
        packings.append({"boxes": 4, "objectness": 1, "scores": num_classes, "extras": 0})
    if anchor_count * max(outputs.rows_per_cell) > 1:
        packings = [packing for packing in packings if "objectness" in packing]
    yield from iter_packed_layouts(outputs.segments, anchor_count, packings)


def _iter_box_codings(
    base: Decoding, layout: ChannelLayout, anchor_counts: list[int]
) -> Iterator[Decoding]:
    boxes, objectness = layout["boxes"], layout.get("objectness")
    bins, remainder = divmod(boxes.width, 4)
    if remainder or (objectness and objectness.is_bounded != layout["scores"].is_bounded):
        return
    has_anchors = max(anchor_counts) > 1
    anchors = tuple((_PLACEHOLDER_ANCHOR,) * count for count in anchor_counts)
    if boxes.is_bounded:
        if bins == 1 and objectness and has_anchors:
            yield replace(base, coding="yolov5", anchors=anchors, activated=True)
        return
    for offset in 0.5, 0.0:
        if bins in _BIN_COUNTS and not has_anchors and not objectness:
            yield replace(base, bins=bins, cell_offset=offset)
        if bins == 1 and set(anchor_counts) in ({1}, {2}):
            in_cells = replace(base, cell_offset=offset, anchors_per_cell=anchor_counts[0])
            yield in_cells
            yield replace(in_cells, in_pixels=True)
    if bins != 1:
        return
    if has_anchors and objectness:
        yield replace(base, coding="yolov5", anchors=anchors)
        yield replace(base, coding="yolov3", anchors=anchors)
    elif has_anchors:  # RetinaFace, which has keypoints, does not stretch its grid.
        yield replace(base, coding="ssd", anchors=anchors, stretch_grid=not base.extras)
    elif objectness:
        yield replace(base, coding="yolox")
        if len(anchor_counts) == 1 and objectness.location.channel < boxes.location.channel:
            yield replace(base, coding="fastestdet", powers=(0.6, 0.4))


def _iter_score_codings(base: Decoding, layout: ChannelLayout) -> Iterator[Decoding]:
    scores = layout["scores"]
    # FCOS and YuNet take the square root of objectness × class score.
    is_yunet = base.coding == "yolox" and base.num_extras % 3
    if base.objectness and (base.coding == "distances" or is_yunet):
        base = replace(base, powers=(0.5, 0.5))
    if scores.is_bounded and scores.sums_to_one and not base.objectness:
        yield replace(base, background="first")
        yield replace(base, background="last")
    elif scores.is_bounded:
        yield base
    else:
        is_softmax = (base.boxes.step and not base.scores.step) or base.coding == "fastestdet"
        yield replace(base, activation="softmax" if is_softmax else "sigmoid")
        if base.coding == "ssd" and scores.width > 1:
            yield replace(base, activation="softmax", background="first")
            yield replace(base, activation="softmax", background="last")


def _iter_angle_codings(
    base: Decoding, layout: ChannelLayout, is_declared: bool
) -> Iterator[Decoding]:
    """YOLO26's angle must be declared: with plain distances, it has the layout of objectness."""
    has_ultralytics_boxes = (base.coding, base.cell_offset) == ("distances", 0.5) and not (
        base.objectness or base.in_pixels or max(base.anchor_counts) > 1
    )
    if has_ultralytics_boxes and base.num_extras == 1 and (is_declared or base.bins == YOLOV8_BINS):
        if layout["extras"].is_bounded:
            yield replace(base, angle="fraction")
        else:
            yield replace(base, angle="sigmoid" if base.bins > 1 else "radians")


def _iter_keypoint_codings(base: Decoding, layout: ChannelLayout) -> Iterator[Decoding]:
    """Yield the keypoint interpretations of the extras, then `base`, which passes them through."""
    if base.extras and not layout["extras"].is_bounded and not base.in_pixels:
        origin = base.cell_offset if base.coding == "distances" else 0.0
        default = dict.fromkeys((2, 3), _KeypointCoding(1.0, origin))
        if base.bins > 1:
            default[3] = _KeypointCoding(2.0, origin - 0.5)
        for size, (gain, offset, unit) in _KEYPOINT_CODINGS.get(base.coding, default).items():
            if base.num_extras % size == 0 and base.num_extras >= size * _MIN_KEYPOINT_COUNT:
                yield replace(
                    base,
                    keypoint_size=size,
                    keypoint_gain=gain,
                    keypoint_offset=offset,
                    keypoint_unit=unit,
                )
    yield base

"""Searches for a head on the last convolutions that computes the same as the decode subgraph.

The native node decodes every hypothesis, and the result is compared with the subgraph's on probe
logits. No formula is restated here, and a head is accepted only for what it computes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product

import numpy as np

from ...graph.attachment import AttachedHead
from ...spec.head import ABSENT, FIELDS, MAX_LEVELS, AngleCoding, BoxCoding, Field, Head, Level
from ...spec.letterbox import Size
from ..decoding import NATIVE_CODINGS, Channels, Coding
from ..families import FAMILIES
from ..grids import get_stride
from ..layouts import use_objectness_as_score
from ..probing.decode_subgraph import DecodeSubgraph
from ..probing.output_layout import ChannelSegment
from ..probing.shape_inference import Array, EvaluationError
from .channel_layouts import (
    ChannelLayout,
    iter_packed_layouts,
    iter_separate_layouts,
    list_packings,
)

type DecodedArrays = tuple[Array, ...]
"""The boxes, scores and extras of each anchor."""

_MAX_BINS = 64


@dataclass(frozen=True)
class Tolerance:
    """The largest accepted differences between two decodings."""

    pixels: float
    relative: float
    score: float

    def is_close(self, actual: DecodedArrays, expected: DecodedArrays) -> bool:
        """Whether the shapes are equal and all values are within this tolerance."""
        if [array.shape for array in actual] != [array.shape for array in expected]:
            return False
        (boxes, scores, extras), (true_boxes, true_scores, true_extras) = actual, expected
        extent = np.abs(true_boxes).max(axis=-1, keepdims=True)
        return bool(
            (np.abs(boxes - true_boxes) <= self.pixels + self.relative * extent).all()
            and np.abs(scores - true_scores).max() <= self.score
            and np.allclose(extras, true_extras, self.relative, self.pixels)
        )


ROUNDING_TOLERANCE = Tolerance(pixels=0.002, relative=1e-4, score=1e-5)
# Accepts a decoding whose constants are quantized to 8 bits, but no other formula.
_QUANTIZATION_TOLERANCE = Tolerance(pixels=12.0, relative=0.02, score=0.01)


@dataclass(frozen=True)
class RawHeadMatch:
    """A head on the last convolutions, and its difference from the decode subgraph."""

    raw: AttachedHead
    coding: Coding
    is_exact: bool
    """Whether the difference is only floating-point rounding, and not quantization."""
    box_error: float
    """The largest difference in pixels."""
    score_error: float

    @property
    def reason(self) -> str:
        """The match as a sentence for `inspect`."""
        head = self.raw.head
        strides = ", ".join(dict.fromkeys(f"{level.stride:g}" for level in head.levels))
        return (
            f"On random logits, {head.box_coding.name.lower()} decoding at strides {strides} "
            f"{'gives' if self.is_exact else 'approximates'} the graph's own output."
        )


def match_raw_head(subgraph: DecodeSubgraph, decoded: AttachedHead) -> RawHeadMatch | None:
    """Return the head on the last convolutions that is equivalent to `decoded`, if any."""
    if decoded.head.per_class_boxes or subgraph.shape_inference.image is None:
        return None
    if subgraph.find_inputs(decoded.tensors):  # A probe covers only one value of a scale factor.
        return None
    try:
        search = _RawHeadSearch(subgraph, decoded)
    except EvaluationError:
        return None
    expected, tolerances = search.expected, (ROUNDING_TOLERANCE, _QUANTIZATION_TOLERANCE)
    for tolerance, (coding, template) in product(tolerances, search.list_templates()):
        if (raw := search.assemble_head(template, tolerance)) is None:
            continue
        actual = raw.decode_arrays(subgraph.random_probe(raw.tensors))
        is_exact = ROUNDING_TOLERANCE.is_close(actual, expected)
        if is_exact or _QUANTIZATION_TOLERANCE.is_close(actual, expected):
            box_error, score_error = (float(np.abs(actual[n] - expected[n]).max()) for n in (0, 1))
            return RawHeadMatch(raw, coding, is_exact, box_error, score_error)
    return None


class _RawHeadSearch:
    def __init__(self, subgraph: DecodeSubgraph, decoded: AttachedHead) -> None:
        inference = subgraph.shape_inference
        self._subgraph, self._decoded_head = subgraph, decoded.head
        self.expected = decoded.decode_arrays(subgraph.random_probe(decoded.tensors))
        self._zero_boxes = decoded.decode_arrays(subgraph.zero_probe(decoded.tensors))[0]
        self._feature_maps = [
            value
            for value in subgraph.find_boundary(decoded.tensors)
            if len(inference.get_shape(value)) == 4 and inference.is_float(value)
        ]
        self._segments_by_grid: dict[Size, list[ChannelSegment]] = {}
        for index, value in enumerate(self._feature_maps):
            _, width, row_count, column_count = inference.get_shape(value)
            segment = ChannelSegment(Channels((index,), channels_first=True), width)
            self._segments_by_grid.setdefault((row_count, column_count), []).append(segment)

    def list_templates(self) -> list[tuple[Coding, Head]]:
        """Return each set of formulas that the channel counts allow, as a head without levels."""
        num_classes, num_extras = self._decoded_head.num_classes, self._decoded_head.num_extras
        widths = {x.width for segments in self._segments_by_grid.values() for x in segments}
        box_widths = sorted(widths | {width - num_classes - num_extras for width in widths})
        bin_counts = [x // 4 for x in box_widths if x in range(4, 4 * _MAX_BINS + 1, 4)]
        codings = [(x.grid_coding, x.cell_offset) for x in FAMILIES.values() if x.grid_coding]
        codings.append(("distances", 0.0))
        channels_last = (False,) * len(self._feature_maps)
        base = Head((), channels_last, num_classes, BoxCoding.ANCHOR, True, num_extras=num_extras)
        templates = [
            (
                coding,
                replace(base, box_coding=NATIVE_CODINGS[coding], cell_offset=offset, bins=bins),
            )
            for coding, offset in dict.fromkeys(codings)
            for bins in (bin_counts if coding == "distances" else [1])
        ]
        if self._decoded_head.is_oriented:
            return [
                (coding, replace(head, angle_coding=angle_coding))
                for coding, head in templates
                for angle_coding in (AngleCoding.SIGMOID, AngleCoding.RADIANS)
                if coding == "distances"
            ]
        keypoint_codings = dict.fromkeys(x for f in FAMILIES.values() for x in f.keypoint_codings)
        return templates + [
            (coding, replace(head, keypoint_size=size, keypoint_gain=gain, keypoint_offset=offset))
            for (coding, head), size, (gain, offset) in product(templates, (3, 2), keypoint_codings)
            if num_extras and num_extras % size == 0
        ]

    def assemble_head(self, template: Head, tolerance: Tolerance) -> AttachedHead | None:
        """Add levels to `template`, grid by grid, until they cover all anchors in order."""
        levels: list[Level] = []
        start, unused_grids = 0, list(self._segments_by_grid)
        while start < len(self._zero_boxes):
            matches = (
                (grid, grid_levels)
                for grid in unused_grids
                for grid_levels in self._iter_grid_levels(template, grid, start)
                if self._matches_first_row(
                    replace(template, levels=grid_levels[:1]), start, tolerance
                )
            )
            if (match := next(matches, None)) is None:
                return None
            grid, grid_levels = match
            unused_grids.remove(grid)
            levels += grid_levels
            start += len(grid_levels) * grid[0] * grid[1]
        if len(levels) > MAX_LEVELS:
            return None
        head = replace(template, levels=tuple(levels))
        return AttachedHead.from_tensors(head, self._feature_maps)

    def _iter_grid_levels(self, head: Head, grid: Size, start: int) -> Iterator[tuple[Level, ...]]:
        """Yield hypotheses for the levels of `grid`, whose first anchor has the index `start`."""
        stride = get_stride(self._subgraph.shape_inference.size, grid)
        cell_count = grid[0] * grid[1]
        for layout, anchor_count in _iter_layouts(head, self._segments_by_grid[grid]):
            if start + anchor_count * cell_count > len(self._zero_boxes):
                continue
            levels = tuple(
                Level.from_fields(
                    [_get_field(layout.get(name), index) for name in FIELDS],
                    stride,
                    self._get_anchor_size(head, start + index * cell_count),
                )
                for index in range(anchor_count)
            )
            yield levels
            if head.num_classes == 1 and head.box_coding == BoxCoding.ANCHOR:
                yield tuple(map(use_objectness_as_score, levels))

    def _get_anchor_size(self, head: Head, anchor_index: int) -> tuple[float, float]:
        """With zero logits, a box has the size of its anchor."""
        if head.box_coding != BoxCoding.ANCHOR:
            return 0.0, 0.0
        x1, y1, x2, y2 = np.nan_to_num(self._zero_boxes[anchor_index]).tolist()
        return round(abs(x2 - x1), 4), round(abs(y2 - y1), 4)

    def _matches_first_row(self, head: Head, start: int, tolerance: Tolerance) -> bool:
        attached = AttachedHead.from_tensors(head, self._feature_maps)
        arrays = self._subgraph.random_probe(attached.tensors)
        actual = attached.decode_arrays([array[:, :, :1] for array in arrays])
        row = slice(start, start + len(actual[0]))
        return tolerance.is_close(actual, tuple(array[row] for array in self.expected))


def _iter_layouts(
    head: Head, segments: list[ChannelSegment]
) -> Iterator[tuple[ChannelLayout, int]]:
    """Yield each layout that has the field widths of `head`, and its anchors per cell."""
    has_objectness = head.box_coding != BoxCoding.DISTRIBUTION
    all_widths = 4 * head.bins, head.num_classes, int(has_objectness), head.num_extras
    widths = {name: width for name, width in zip(FIELDS, all_widths, strict=True) if width}
    for segment in segments:
        if anchor_count := segment.width // sum(all_widths):
            for layout in iter_packed_layouts([segment], anchor_count, list_packings(widths)):
                yield layout, anchor_count
    if len(segments) <= len(FIELDS):  # A grid has at most one convolution for each field.
        for subset in combinations(segments, len(widths)):
            for layout in iter_separate_layouts(subset, 1):
                if {name: segment.width for name, segment in layout.items()} == widths:
                    yield layout, 1


def _get_field(segment: ChannelSegment | None, anchor_index: int) -> Field:
    if segment is None:
        return ABSENT
    location = segment.location
    return Field(location.outputs[0], location.channel + anchor_index * location.step)

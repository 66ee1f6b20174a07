"""Probes the layout of undecoded outputs by perturbing one cell of each feature map."""

from dataclasses import dataclass, replace
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...spec.letterbox import Size
from ..decoding import AnchorOrder, Channels
from ..errors import Mismatch
from ..grids import get_grid_size, get_stride
from .decode_subgraph import DecodeSubgraph
from .masks import get_head_outputs, is_map_beside_pyramid
from .shape_inference import Array, EvaluationError

# With zero logits, undecoded values differ only by channel and by stride.
_MAX_DISTINCT_VALUES = 16


class ChannelSegment(NamedTuple):
    """Consecutive channels that are computed from the same layers, and have the same range."""

    location: Channels
    width: int
    is_bounded: bool = False
    """Whether the values stay within 0 to 1."""
    sums_to_one: bool = False


@dataclass(frozen=True)
class OutputLayout:
    """The grids and channel segments of undecoded outputs."""

    strides: tuple[int, ...]
    rows_per_cell: tuple[int, ...]
    """For each stride."""
    order: AnchorOrder
    segments: tuple[ChannelSegment, ...]


@dataclass(frozen=True)
class _Block:
    """The rows of one grid in one output."""

    segments: tuple[ChannelSegment, ...]
    output_index: int
    first_row: int
    rows_per_cell: int
    is_adjacent: bool
    """Whether the rows of a cell are consecutive."""

    def get_signature(self) -> list[tuple[int, bool, int, bool]]:
        return [
            (x.location.channel, x.location.channels_first, x.width, x.is_bounded)
            for x in self.segments
        ]


def get_grid_outputs(subgraph: DecodeSubgraph) -> list[ir.Value]:
    """Return the outputs other than segmentation maps, and constants such as anchor grids."""
    return [
        value
        for value in get_head_outputs(subgraph)
        if not subgraph.shape_inference.is_constant(value)
        and not is_map_beside_pyramid(subgraph, value)
    ]


def probe_output_layout(subgraph: DecodeSubgraph) -> OutputLayout | Mismatch:
    """Return the layout, if each output only activates and rearranges cells of the same grids."""
    inference, outputs = subgraph.shape_inference, get_grid_outputs(subgraph)
    if inference.image is None:
        return Mismatch("the model has no image input")
    for value in outputs:
        if not (inference.has_static_shape(value) and inference.is_float(value)):
            return Mismatch(f"the output {value.name!r} is not a float tensor of known shape")
    blocks_by_grid: dict[Size, list[_Block]] = {}
    try:
        for value, array in zip(outputs, subgraph.zero_probe(outputs), strict=True):
            if len(np.unique(array)) > _MAX_DISTINCT_VALUES:
                return Mismatch(f"with zero logits, the output {value.name!r} varies by cell")
        for value in outputs:
            # Rockchip's exports also output the sum of each cell's scores, as a prefilter.
            has_one_channel = inference.get_shape(value)[1:2] == (1,)
            if has_one_channel and subgraph.has_op_type(["ReduceSum"], [value]):
                continue
            if not (blocks := _probe_blocks(subgraph, value)):
                return Mismatch(f"the output {value.name!r} is not rearranged feature maps")
            for grid, block in blocks.items():
                blocks_by_grid.setdefault(grid, []).append(block)
    except EvaluationError as error:
        return Mismatch(f"the outputs cannot be evaluated, because of {error}")
    if not blocks_by_grid:
        return Mismatch("all outputs are masks, constants or score sums")
    return _merge_blocks(blocks_by_grid, inference.size)


def _merge_blocks(blocks_by_grid: dict[Size, list[_Block]], size: Size) -> OutputLayout | Mismatch:
    grids = sorted(blocks_by_grid, key=lambda grid: max(x.first_row for x in blocks_by_grid[grid]))
    levels = [sorted(blocks_by_grid[grid], key=_Block.get_signature) for grid in grids]
    strides = tuple(get_stride(size, grid) for grid in grids)
    if [get_grid_size(size, stride) for stride in strides] != grids:
        return Mismatch(f"the grids {grids} match no strides of a {size[0]}×{size[1]} input")
    signatures = [[block.get_signature() for block in blocks] for blocks in levels]
    if any(signature != signatures[0] for signature in signatures):
        return Mismatch(f"the grids {grids} differ in their channels")
    if any(len({block.rows_per_cell for block in blocks}) > 1 for blocks in levels):
        return Mismatch("the outputs of one grid differ in their rows per cell")
    segments: list[ChannelSegment] = []
    for blocks in zip(*levels, strict=True):
        outputs = tuple(dict.fromkeys(block.output_index for block in blocks))
        segments += [
            segment._replace(location=replace(segment.location, outputs=outputs))
            for segment in blocks[0].segments
        ]
    rows_per_cell = tuple(blocks[0].rows_per_cell for blocks in levels)
    order: AnchorOrder = "planes" if max(rows_per_cell) > 1 else "channels"
    if any(block.is_adjacent for blocks in levels for block in blocks):
        order = "adjacent"
    return OutputLayout(strides, rows_per_cell, order, tuple(segments))


def _probe_blocks(subgraph: DecodeSubgraph, value: ir.Value) -> dict[Size, _Block]:
    """Return each grid's rows in the output `value`; empty unless they cover all of it."""
    get_shape, layers = subgraph.shape_inference.get_shape, subgraph.find_feature_maps([value])
    if len(get_shape(value)) < 2 or layers != subgraph.find_boundary([value]):
        return {}
    probe, output_index = subgraph.random_probe, subgraph.outputs.index(value)
    (zero_output,), (random_output,) = subgraph.zero_probe([value]), probe([value])
    changes_by_grid: dict[Size, list[Array]] = {}
    for layer in layers:
        (perturbed,) = probe.negate_logits([layer], np.s_[..., 0, 0])([value])
        changes_by_grid.setdefault(get_shape(layer)[2:], []).append(perturbed != random_output)
    for channels_first in (False, True):
        zero_rows, random_rows = (_to_rows(x, channels_first) for x in (zero_output, random_output))
        blocks: dict[Size, _Block] = {}
        for grid, changes in changes_by_grid.items():
            is_changed = np.stack([_to_rows(change, channels_first) for change in changes])
            if not len(rows := np.flatnonzero(is_changed.any(axis=(0, 2)))):
                continue
            start, row_count = int(rows[0]), len(rows)
            span = np.s_[start : start + row_count * prod(grid)]
            if np.ptp(zero_rows[span], axis=0).any():
                blocks.clear()
                break
            segments = _split_segments(is_changed[:, start], random_rows[span], channels_first)
            is_adjacent = bool(row_count > 1 and rows[1] == start + 1 and prod(grid) > 1)
            blocks[grid] = _Block(segments, output_index, start, row_count, is_adjacent)
        if sum(x.rows_per_cell * prod(grid) for grid, x in blocks.items()) == len(random_rows):
            return blocks
    return {}


def _to_rows(array: Array, channels_first: bool) -> Array:
    """Return the last image of the batch as [rows,channels]."""
    image = array if array.ndim == 2 else array[-1]
    return image.reshape(len(image), -1).T if channels_first else image.reshape(-1, image.shape[-1])


def _split_segments(
    dependencies: Array, rows: Array, channels_first: bool
) -> tuple[ChannelSegment, ...]:
    """Group the channels of `rows` by range and by `dependencies`, a [layers,channels] mask."""
    is_bounded = ((rows >= 0) & (rows <= 1.001)).all(axis=0)
    segments = []
    for _, group in groupby(range(len(is_bounded)), lambda x: (is_bounded[x], *dependencies[:, x])):
        channels = list(group)
        sums_to_one = len(channels) > 1 and np.allclose(rows[:, channels].sum(axis=1), 1, atol=1e-3)
        location = Channels(channel=channels[0], channels_first=channels_first)
        segments.append(
            ChannelSegment(location, len(channels), bool(is_bounded[channels[0]]), sums_to_one)
        )
    return tuple(segments)

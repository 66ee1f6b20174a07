"""Where a Reshape puts the batch, the rows and the columns of its input.

A Reshape keeps the order of the elements. So an axis spans an interval of the cumulative products
of its shape, and its elements go to the output axes whose intervals overlap that one.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from operator import mul

import onnx_ir as ir

from ...spec.letterbox import Size
from .factors import AREA, BATCH, HEIGHT, WIDTH, ResizeError


def map_reshape_factors(
    node: ir.Node,
    source: Sequence[int],
    source_factors: Sequence[int],
    target: Sequence[int],
    grids: Collection[Size],
) -> list[int]:
    """Return the factor of each axis of `target`.

    Args:
        node: The Reshape, for errors.
        source: The original shape of its input.
        source_factors: The factor of each axis of `source`.
        target: The original shape of its output.
        grids: The original sizes of the network's feature maps.

    Raises:
        ResizeError: The shapes do not determine which output axis follows the input's size.
    """
    factors, spans = [1] * len(target), _compute_spans(target)
    for index, ((start, end), factor) in enumerate(
        zip(_compute_spans(source), source_factors, strict=True)
    ):
        if factor % BATCH == 0:
            factors[_find_outer_axis(node, spans, factors, start)] *= BATCH
        axes = [axis for axis, (low, high) in enumerate(spans) if low < end and high > start]
        # The first axis holds the batch. Area attention adds a fixed number of parts to it.
        if len(axes) > 1 and axes[0] == 0 and (index == 0 or factor % AREA == 0):
            del axes[0]
        if factor % AREA == 0:
            row_axis, column_axis = _find_grid_axes(node, target, factors, axes, grids)
            factors[row_axis] *= HEIGHT
            factors[column_axis] *= WIDTH
        elif side := next((prime for prime in (HEIGHT, WIDTH) if factor % prime == 0), None):
            axis = axes[0] if axes else _find_outer_axis(node, spans, factors, start)
            if side == HEIGHT and factors[axis] % WIDTH == 0:
                raise ResizeError("flattens a feature map column by column", node)
            # A side that is split becomes a variable number of blocks of a fixed length.
            factors[axis] *= side
    return factors


def _compute_spans(shape: Sequence[int]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(shape, mul, initial=1)))


def _find_outer_axis(
    node: ir.Node, spans: Sequence[tuple[int, int]], factors: Sequence[int], start: int
) -> int:
    """The first axis whose span begins at `start`, except for a taken one of length 1."""
    for axis, (low, high) in enumerate(spans):
        if low == start and (high > low or factors[axis] == 1):
            return axis
    raise ResizeError("merges a variable axis into the axis before it", node)


def _find_grid_axes(
    node: ir.Node,
    target: Sequence[int],
    factors: Sequence[int],
    axes: Sequence[int],
    grids: Collection[Size],
) -> tuple[int, int]:
    """The output axes of the rows and the columns of flattened cells, which overlap `axes`."""
    for axis in reversed(axes):
        if axis > 1 and factors[axis - 1] == 1 and (target[axis - 1], target[axis]) in grids:
            return axis - 1, axis
    if len(axes) > 1:
        cell_counts = {height * width for height, width in grids}
        axes = [axis for axis in axes if target[axis] in cell_counts]
    if len(axes) != 1:
        raise ResizeError(f"splits the cells of a feature map into {list(target)}", node)
    return axes[0], axes[0]

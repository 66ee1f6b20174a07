"""Running a grid's sparse nodes on selected cells. A map becomes rows: [cells, channels].

The tensors are small, so the node count determines the run time.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...builder import INT64, GraphBuilder, Tensor
from ...decompositions.tensor_ops import reduce_sum, to_mask
from .branches import Grid
from .operators import Kernel, emit_pointwise, get_input_maps, get_kernel

NO_SCORE = -1e30
"""As a logit or a probability, it passes no threshold."""

type Offsets = tuple[tuple[int, ...], ...]


class PaddedGrid:
    """The [B,H,W] cells inside a border, so that each neighbour has a fixed index offset.

    A cell has an *index* without the border, and a *padded index* with it. At a fixed input size,
    these tables are constants.
    """

    def __init__(self, template: Tensor, border: int) -> None:
        builder, shape = template.builder, template.builder.Shape(template)
        padded_shape = shape + np.array([0, 2 * border, 2 * border])

        def make_index_tensor(shape: Tensor) -> Tensor:
            return builder.Reshape(
                builder.Range(0, builder.ReduceProd(shape, keepdims=0), 1), shape
            )

        inside = builder.Slice(
            make_index_tensor(padded_shape), [border] * 2, shape.slice(0, 1, 3) + border, [1, 2]
        )
        self.padded_indices, self.width = inside.reshape(-1), padded_shape.slice(0, 2, 3)
        self.index_range = make_index_tensor(shape).reshape(-1)
        self.empty_table = make_index_tensor(padded_shape).reshape(-1) * 0 - 1
        self.indices = builder.ScatterElements(
            self.empty_table, self.padded_indices, self.index_range
        )
        self.is_inside = to_mask(self.indices > -1).unsqueeze(1)


class CellIndices(NamedTuple):
    indices: Tensor
    padded_indices: Tensor
    rows: Tensor
    """For each padded index, its row, or -1."""


def dilate_mask(builder: GraphBuilder, selected: Tensor, radius: int) -> Tensor:
    """Dilate the float mask `selected` [B,1,H,W] by `radius` cells."""
    kernel_size = 2 * radius + 1
    return (
        builder.MaxPool(selected, kernel_shape=[kernel_size] * 2, pads=[radius] * 4)
        if radius
        else selected
    )


class SparseRows:
    """`get_mask(radius)` is the dilated selection, and `get_dense(value)` is [B,H,W,C]."""

    def __init__(
        self,
        builder: GraphBuilder,
        grid: Grid,
        padded_grid: PaddedGrid,
        get_mask: Callable[[int], Tensor],
        get_dense: Callable[[ir.Value], Tensor],
    ) -> None:
        self._builder, self._grid, self._padded_grid = builder, grid, padded_grid
        self._get_mask, self._get_dense = get_mask, get_dense
        self._get_cells, self.get_rows = cache(self._find_cells), cache(self._compute_rows)
        self._get_patches = cache(self._gather_patches)

    def gather_rows(self, dense: Tensor, radius: int = 0) -> Tensor:
        return self._builder.Gather(
            self._builder.Flatten(dense, axis=3), self._get_cells(radius).indices
        )

    def split_by_image(self, tensors: list[Tensor], is_single_image: bool) -> list[Tensor]:
        """As [B,1,N,C], where N is the largest cell count of any image."""
        builder = self._builder
        if is_single_image:
            return [builder.Unsqueeze(rows, axes=[0, 1]) for rows in tensors]
        counts = reduce_sum(builder.Flatten(self._get_mask(0)), 1, keepdims=True).cast(INT64)
        slots = builder.Range(0, builder.ReduceMax(counts, keepdims=0), 1)
        rows = builder.Where(
            slots < counts, builder.CumSum(counts, 0) - counts + slots, -1
        ).unsqueeze(1)
        return [builder.Gather(builder.Pad(x, [0, 0, 1, 0], NO_SCORE), rows) for x in tensors]

    def _find_cells(self, radius: int) -> CellIndices:
        builder, padded_grid = self._builder, self._padded_grid
        indices = builder.NonZero(builder.Reshape(self._get_mask(radius), [-1])).reshape(-1)
        padded_indices = builder.Gather(padded_grid.padded_indices, indices)
        rows = builder.Slice(padded_grid.index_range, [0], builder.Shape(indices))
        row_table = builder.ScatterElements(padded_grid.empty_table, padded_indices, rows)
        return CellIndices(indices, padded_indices, row_table)

    def _compute_rows(self, value: ir.Value, radius: int) -> Tensor:
        node = value.producer()
        if node is None or not self._grid.is_sparse(value):
            return self.gather_rows(self._get_dense(value), radius)
        if radius < self._grid.receptive_radius[value]:
            return self._get_patches(value, radius, ((0, 0),))
        if kernel := get_kernel(node):
            return self._emit_convolution(node, kernel, radius)
        return emit_pointwise(
            self._builder, node, lambda source: self.get_rows(source, radius), lambda x: x
        )

    def _gather_patches(self, value: ir.Value, radius: int, offsets: Offsets) -> Tensor:
        """[cells, taps · channels]. Outside the map they are 0, as a convolution's padding is."""
        builder, padded_grid = self._builder, self._padded_grid
        row_offsets, column_offsets = np.array(offsets).T
        padded_indices = self._get_cells(radius).padded_indices.unsqueeze(1) + (
            builder.Mul(padded_grid.width, row_offsets) + column_offsets
        )
        if self._grid.is_sparse(value):
            source_radius = self._grid.receptive_radius[value]
            rows = builder.Pad(self.get_rows(value, source_radius), [0, 0, 1, 0])
            return builder.Flatten(
                builder.Gather(
                    rows, builder.Gather(self._get_cells(source_radius).rows, padded_indices)
                )
            )
        rows = builder.Flatten(self._get_dense(value), axis=3)
        patches = builder.Gather(rows, builder.Gather(padded_grid.indices, padded_indices))
        return builder.Flatten(patches * builder.Gather(padded_grid.is_inside, padded_indices))

    def _emit_convolution(self, node: ir.Node, kernel: Kernel, radius: int) -> Tensor:
        builder, (outputs, inputs, *_), taps = self._builder, kernel.shape, len(kernel.offsets)
        (source,) = get_input_maps(node)
        weight = builder.to_tensor(node.inputs[1])
        bias = node.inputs[2:]
        offsets = tuple(map(tuple, kernel.offsets))
        patches = (
            self.get_rows(source, radius)
            if taps == 1
            else self._get_patches(source, radius, offsets)
        )
        # Runtimes rearrange the weight once, as they load the model, so the file has one copy.
        if inputs == 1 and outputs == kernel.groups:
            products = patches * builder.Transpose(weight, perm=[2, 3, 1, 0]).reshape(-1)
            summed = reduce_sum(products.reshape(0, taps, outputs), 1)
            return summed + bias[0] if any(bias) else summed
        if (groups := kernel.groups) > 1:
            blocks = np.kron(np.eye(groups), np.ones((outputs // groups, inputs)))
            weight = builder.Tile(weight, [1, groups, 1, 1]) * blocks[..., None, None]
        matrix = builder.Transpose(weight, perm=[2, 3, 1, 0]).reshape(-1, outputs)
        return builder.Gemm(patches, matrix, *filter(None, bias))

"""One grid's nodes: selecting its cells, then one branch each for none, few and most of them."""

from collections.abc import Callable
from functools import cache, reduce
from typing import cast

import onnx_ir as ir

from ...builder import FLOAT, GraphBuilder, Tensor
from ...decompositions.tensor_ops import get_dimension, make_indices, reduce_max, to_mask
from ...traversal import find_producers, remove_nodes
from .branches import Grid, get_channel_count
from .operators import emit_pointwise, get_kernel
from .rows import NO_SCORE, PaddedGrid, SparseRows, dilate_mask

type Branch = Callable[[GraphBuilder], list[Tensor]]


class CellSelection:
    def __init__(
        self, builder: GraphBuilder, grid: Grid, gate_threshold: Tensor, is_single_image: bool
    ) -> None:
        """A cell is selected if one of the grid's gate channels is at least `gate_threshold`."""
        self._builder, self._grid, self._is_single_image = builder, grid, is_single_image
        self._get_dense = cache(lambda value: builder.Transpose(value, perm=[0, 2, 3, 1]))
        self.gate_maximum = gate_maximum = reduce(
            builder.Max, (reduce_max(self._get_gate(x), 3) for x in grid.gates)
        )
        """[B,H,W]: the maximum over the gate channels."""
        columns, row_indices = (make_indices(gate_maximum, axis).cast(FLOAT) for axis in (2, 1))
        cells = columns.reshape(-1, 1) * [1.0, 0.0] + row_indices.reshape(-1, 1, 1) * [0.0, 1.0]
        self._cells = builder.Expand(
            cells, builder.Concat(builder.Shape(gate_maximum), [2], axis=0)
        )
        self._selected = to_mask(~(gate_maximum < gate_threshold)).unsqueeze(1)

    def build_tensors(self) -> list[Tensor]:
        """The grid's tensors, then the column and row of each of their cells; all [B,·,·,C]."""
        builder, grid = self._builder, self._grid
        if not grid.nodes:
            return [*map(self._get_dense, grid.tensors.values()), self._cells]
        max_radius = max(
            grid.receptive_radius[node.outputs[0]] for node in grid.nodes if get_kernel(node)
        )
        masks = {0: self._selected, max_radius: dilate_mask(builder, self._selected, max_radius)}
        selected_fraction = builder.ReduceMean(masks[max_radius], keepdims=0)

        def build_sparse_branch(builder: GraphBuilder) -> list[Tensor]:
            padded_grid = PaddedGrid(self.gate_maximum, max(grid.receptive_radius.values()))
            rows = SparseRows(
                builder,
                grid,
                padded_grid,
                lambda n: masks.get(n) or dilate_mask(builder, self._selected, n),
                self._get_dense,
            )
            listed = [rows.get_rows(value, 0) for value in grid.tensors.values()]
            return rows.split_by_image(
                [*listed, rows.gather_rows(self._cells)], self._is_single_image
            )

        def build_empty_or_sparse_branch(builder: GraphBuilder) -> list[Tensor]:
            return _emit_if(
                builder,
                builder.Greater(selected_fraction, 0.0),
                build_sparse_branch,
                self._build_empty_branch,
            )

        return _emit_if(
            builder,
            selected_fraction < _get_max_sparse_fraction(grid),
            build_empty_or_sparse_branch,
            self._build_dense_branch,
        )

    def _build_empty_branch(self, builder: GraphBuilder) -> list[Tensor]:
        batch = get_dimension(self.gate_maximum, 0)
        shapes = (
            builder.Concat(batch, [1, 1, n], axis=0) for n in (*self._grid.widths.values(), 2)
        )
        return [builder.Expand(NO_SCORE, shape) for shape in shapes]

    def _build_dense_branch(self, builder: GraphBuilder) -> list[Tensor]:
        """Move the model's dense nodes into the branch that `builder` builds."""
        # Reusing the other branch's transposed map avoids a second copy in ONNX Runtime.
        get_source = cache(
            lambda value: builder.Transpose(self._get_dense(value), perm=[0, 3, 1, 2])
        )
        for node in self._grid.nodes:
            for index, value in enumerate(node.inputs):
                if value in self._grid.receptive_radius and not self._grid.is_sparse(value):
                    node.replace_input_with(index, get_source(value).value)
                elif index and value and node.op_type == "Conv":
                    # Its optimised Conv needs weights local to the branch; this folds to them.
                    node.replace_input_with(index, builder.Concat(value, axis=0).value)
            self._builder.graph.remove(node)
            builder.graph.append(node)
        dense = [
            builder.Transpose(x, perm=[0, 2, 3, 1])
            if self._grid.is_sparse(x)
            else builder.Identity(self._get_dense(x))
            for x in self._grid.tensors.values()
        ]
        return [*dense, builder.Identity(self._cells)]

    def _get_gate(self, value: ir.Value) -> Tensor:
        """The gate channels of `value`, [B,H,W,·]."""
        builder, channels = self._builder, self._grid.gates[value]
        if value not in self._grid.split:
            dense = self._get_dense(value)
            return (
                dense
                if len(channels) == get_channel_count(value)
                else builder.Gather(dense, channels, axis=3)
            )

        def emit_gate_channels(value: ir.Value) -> Tensor:
            node = cast(ir.Node, value.producer())
            if not get_kernel(node):
                return emit_pointwise(
                    builder, node, emit_gate_channels, lambda x: x[channels, None, None]
                )
            weights = [builder.Gather(x, channels) for x in node.inputs[1:] if x]
            return builder.Conv(node.inputs[0], *weights, **node.attributes)

        return builder.Transpose(emit_gate_channels(value), perm=[0, 2, 3, 1])


def _get_max_sparse_fraction(grid: Grid) -> float:
    """The fraction of selected cells above which the dense convolutions are faster."""
    kernels = [kernel for node in grid.nodes if (kernel := get_kernel(node))]
    return 0.15 if any(kernel.groups > 1 for kernel in kernels) else 0.8


def _emit_if(
    builder: GraphBuilder, condition: Tensor, then_branch: Branch, else_branch: Branch
) -> list[Tensor]:
    graphs = [ir.Graph([], [], nodes=[], name=builder.make_unique_name("branch")) for _ in range(2)]
    for graph, branch in zip(graphs, (then_branch, else_branch), strict=True):
        graph.outputs.extend(
            _set_float_type(tensor).value for tensor in branch(GraphBuilder(graph, builder))
        )
        remove_nodes(graph, set(graph) - find_producers(graph.outputs, lambda _: False))
    output_count = len(graphs[0].outputs)
    outputs = builder.add_node(
        "If", condition, then_branch=graphs[0], else_branch=graphs[1], outputs=output_count
    )
    return [*map(_set_float_type, outputs)]


def _set_float_type(tensor: Tensor) -> Tensor:
    tensor.value.dtype, tensor.value.shape = FLOAT, ir.Shape([None] * 4)
    return tensor

"""Which parts of a head are needed only at the cells that can pass the candidate threshold."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

import onnx_ir as ir

from ....spec.head import ABSENT, FIELDS, Level
from ....spec.nodes import DOMAIN
from ...attachment import AttachedHead
from .operators import get_input_maps, get_kernel, is_pointwise

# The cost of the nodes that select cells, in multiplications of a convolution. The nodes that
# gather one layer's patches cost the same.
_OVERHEAD_MULTIPLICATIONS = 5e6
_DEFAULT_PIXEL_COUNT = 640 * 640


@dataclass
class Grid:
    """The levels of one stride. Its *gate* is the channels that determine the selected cells."""

    levels: list[Level]
    tensors: dict[int, ir.Value]
    """By their index among the head's tensors."""
    widths: dict[int, int]
    """How many channels of each the head reads."""
    gates: dict[ir.Value, list[int]] = field(default_factory=dict)
    split: list[ir.Value] = field(default_factory=list)
    """The tensors whose gate gets a convolution of its own, so that the rest can be sparse."""
    nodes: list[ir.Node] = field(default_factory=list)
    """The sparse nodes, in topological order."""
    receptive_radius: dict[ir.Value, int] = field(default_factory=dict)
    """For each input and output of `nodes`, the radius around a selected cell that is needed."""
    is_small: bool = False

    def is_sparse(self, value: ir.Value) -> bool:
        return value.producer() in self.nodes


def find_unsupported_reason(attached: AttachedHead) -> str:
    """Why no part of the head can be sparse, or ""."""
    head = attached.head
    if not head.box_coding.is_grid_based or any(head.channels_last):
        return "the head is not read straight from its convolutions"
    return ""


def iter_grids(attached: AttachedHead, grouped: bool = True) -> Iterator[Grid]:
    """Without `grouped`, a branch is sparse only after its last grouped convolution."""
    head = attached.head
    sizes = 4 * head.bins, head.num_classes, 1, head.num_extras
    image = attached.tensors[0].graph.inputs[0].shape  # type: ignore[union-attr]
    sides = [side for side in list(image or ())[1:] if isinstance(side, int) and side > 4]
    pixel_count = prod(sides) if len(sides) == 2 else _DEFAULT_PIXEL_COUNT
    for stride in dict.fromkeys(level.stride for level in head.levels):
        levels = [level for level in head.levels if level.stride == stride]
        widths: dict[int, int] = {}
        for level in levels:
            for location, width in zip(level.fields, sizes, strict=True):
                if location != ABSENT:
                    widths[location.tensor] = max(
                        location.channel + width, widths.get(location.tensor, 0)
                    )
        grid = Grid(levels, {n: attached.tensors[n] for n in widths}, widths)
        for level in levels:
            tensor, first = level.objectness if head.has_objectness else level.scores
            channels = range(first, first + (1 if head.has_objectness else head.num_classes))
            grid.gates.setdefault(attached.tensors[tensor], []).extend(channels)
        dense = set()
        for value, gate in grid.gates.items():
            if (convolution := find_last_convolution(value)) and 2 * len(gate) <= get_channel_count(
                value
            ):
                grid.split.append(value)
                value = get_input_maps(convolution)[0]
            dense.add(value)
        _find_sparse_nodes(grid, dense, grouped)
        if stride > min(level.stride for level in head.levels) and not _is_sparse_faster(
            grid, pixel_count / stride**2
        ):
            grid.nodes, grid.is_small = [], bool(grid.nodes)
        grid.split = [value for value in grid.split if grid.is_sparse(value)]
        yield grid


def _is_sparse_faster(grid: Grid, cell_count: float) -> bool:
    kernels = [kernel for node in grid.nodes if (kernel := get_kernel(node))]
    saved_multiplications = cell_count * sum(prod(kernel.shape) for kernel in kernels)
    return saved_multiplications > _OVERHEAD_MULTIPLICATIONS * (
        1 + sum(kernel.receptive_radius > 0 for kernel in kernels)
    )


def find_last_convolution(value: ir.Value) -> ir.Node | None:
    """The ungrouped convolution whose channels become those of `value`, one for one."""
    while (node := value.producer()) and is_pointwise(node) and len(get_input_maps(node)) == 1:
        (value,) = get_input_maps(node)
    kernel = node and get_kernel(node)
    return node if kernel and kernel.groups == 1 else None


def get_channel_count(value: ir.Value) -> int:
    """The channel count of `value`, or 0 if no convolution determines it."""
    kernel = (convolution := find_last_convolution(value)) and get_kernel(convolution)
    return kernel.shape[0] if kernel else 0


def _find_sparse_nodes(grid: Grid, dense: set[ir.Value], grouped: bool) -> None:
    """Set `grid.nodes` and `grid.receptive_radius`. A sparse node has only sparse consumers."""
    grid.receptive_radius = dict.fromkeys(grid.tensors.values(), 0)
    graph = next(iter(grid.receptive_radius)).graph
    for node in reversed(graph or ()):
        value = node.outputs[0]
        if value not in grid.receptive_radius or value in dense:
            continue
        is_head_tensor = value in grid.tensors.values()
        consumers = [x for x in value.consumers() if not (is_head_tensor and x.domain == DOMAIN)]
        is_private = {*consumers} <= {*grid.nodes} and (
            is_head_tensor or not value.is_graph_output()
        )
        kernel = get_kernel(node)
        if is_private and ((grouped or kernel.groups == 1) if kernel else is_pointwise(node)):
            grid.nodes.insert(0, node)
            for source in get_input_maps(node):
                radius = grid.receptive_radius[value] + (kernel.receptive_radius if kernel else 0)
                grid.receptive_radius[source] = max(radius, grid.receptive_radius.get(source, 0))
    if not any(map(get_kernel, grid.nodes)):
        grid.nodes.clear()


def describe_sparsity(attached: AttachedHead) -> Iterator[str]:
    """For each field of the head, whether it is sparse, and if not, why."""
    if reason := find_unsupported_reason(attached):
        yield f"nothing: {reason}"
        return
    strides_by_status: dict[tuple[str, str], list[str]] = {}
    for grid in iter_grids(attached):
        level = grid.levels[0]
        for name, location in zip(FIELDS, level.fields, strict=True):
            if location != ABSENT:
                is_gate = name == ("objectness" if attached.head.has_objectness else "scores")
                status = (
                    "dense: they choose the cells"
                    if is_gate
                    else _describe_status(grid, location.tensor)
                )
                strides_by_status.setdefault((name, status), []).append(f"{level.stride:g}")
    for (name, status), strides in strides_by_status.items():
        yield f"{name} at strides {', '.join(strides)}: {status}"


def _describe_status(grid: Grid, tensor: int) -> str:
    value = grid.tensors[tensor]
    if grid.is_sparse(value):
        return "sparse"
    if grid.is_small:
        return "dense: they cost less than choosing cells would"
    if value in grid.gates:
        return "dense: they share a convolution with the scores"
    node = value.producer()
    while node and is_pointwise(node):
        node = get_input_maps(node)[0].producer()
    if node and get_kernel(node):
        return "dense: the rest of the graph reads their convolution too"
    return f"dense: their {node.op_type if node else 'input'} is no float32 convolution of stride 1"

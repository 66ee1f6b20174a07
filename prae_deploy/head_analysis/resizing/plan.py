"""Finding the operands that fix a network's batch and image size, without running it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log2, prod

import onnx_ir as ir

from ...graph.builder import GraphBuilder
from ...graph.traversal import get_used_values
from ...spec.letterbox import Size
from ..probing.shape_inference import ShapeInference, find_image_input, get_spatial_axes, is_dynamic
from .factors import AREA, BATCH, HEIGHT, WIDTH, ResizeError
from .operands import OPERAND_RULES, ProbedNode, ShapeOperand

_CONVOLUTIONS = {"Conv", "ConvInteger", "ConvTranspose", "QLinearConv"}
# They combine or reorder the entries of their `axis`. The values are its defaults.
_AXIS_OPERATORS = {"Concat": 0, "Gather": 0, "Split": 0, "Softmax": -1, "LogSoftmax": -1}
_AXIS_OPERATORS |= {"LayerNormalization": -1, "LpNormalization": -1, "TopK": -1}


@dataclass(frozen=True)
class ResizePlan:
    """What has to change for a network to run at other dimensions."""

    dimensions: tuple[int, int, int]
    """The original batch, height and width."""
    operands: Sequence[ShapeOperand]
    stride: int
    """The largest of any feature map, if the plan changes the size."""


def plan_resize(model: ir.Model, size: Size, vary_batch: bool, vary_size: bool) -> ResizePlan:
    """Derive the operands, and check every node at a probe input. `model` is not modified.

    Args:
        model: A sorted network with an image input.
        size: The original size, if the input does not declare one.
        vary_batch: Whether the batch is to change.
        vary_size: Whether the height and the width are to change.

    Raises:
        ResizeError: A node prevents the change.
    """
    original = ShapeInference(model, 1, size)
    batch, (height, width) = original.batch, original.size
    probe_size = (height * HEIGHT, width * WIDTH) if vary_size else (height, width)
    copy = model.clone()
    declare_input(copy, batch * BATCH if vary_batch else batch, probe_size)
    pairs = list(zip(model.graph, copy.graph, strict=True))
    copy.graph.outputs.clear()
    copy.graph.remove(list(copy.graph))
    # The nodes return one by one, so that each is inferred after its operands are replaced.
    probe, builder = ShapeInference(copy, 1, probe_size), GraphBuilder(copy.graph)
    grids = _find_grids(original) if vary_size else set()
    operands, unchecked = list[ShapeOperand](), list[ProbedNode]()
    strides = [1]

    def check_pending_nodes() -> None:
        for probed in unchecked:
            check_node_shapes(probed.copy, probe)
            _check_dependencies(probed, vary_batch)
            strides.append(_compute_stride(probed))
        unchecked.clear()

    for node, node_copy in pairs:
        probed = ProbedNode(node, original, node_copy, probe, grids)
        is_constant = original.is_constant(node.outputs[0])
        if not all(map(original.has_static_shape, node.outputs)) and not is_constant:
            raise ResizeError("has an output whose shape cannot be inferred", node)
        if node.op_type in OPERAND_RULES and not is_constant:
            check_pending_nodes()
            for operand in OPERAND_RULES[node.op_type](probed):
                operands.append(operand)
                constant = builder.to_tensor(operand.probed_values)
                node_copy.replace_input_with(operand.index, constant.value)
        copy.graph.append(node_copy)
        unchecked += [] if is_constant else [probed]
    check_pending_nodes()
    growth = (BATCH if vary_batch else 1) * (AREA if vary_size else 1)
    for node, node_copy in pairs:
        for value, value_copy in zip(node.outputs, node_copy.outputs, strict=True):
            ratio = value.is_graph_output() and (
                prod(probe.get_shape(value_copy)) / prod(original.get_shape(value))
            )
            # A side that is not a multiple of the stride is rounded up, so the ratio may be less.
            if vary_size and ratio and ratio <= growth / HEIGHT:
                raise ResizeError("has an output whose size does not follow the input's", node)
    return ResizePlan((batch, height, width), operands, max(strides))


def _find_grids(original: ShapeInference) -> set[Size]:
    """The sizes of the convolutions' outputs that have the input's aspect ratio, within a cell."""
    height, width = original.size
    shapes = (
        original.get_shape(x.outputs[0]) for x in original.graph if x.op_type in _CONVOLUTIONS
    )
    sizes = {(shape[2], shape[3]) for shape in shapes if len(shape) == 4 and None not in shape}
    return {(h, w) for h, w in sizes if h * w > 1 and abs(h * width - w * height) < height + width}


def declare_input(model: ir.Model, batch: int | str, size: Sequence[int | str]) -> None:
    """Set the image input's dimensions, and remove the shapes that nodes declare. In place."""
    image = get_image_input(model)
    shape: list[int | str | ir.SymbolicDim] = list(image.shape or ())
    row_axis, column_axis = get_spatial_axes(image)
    shape[0], shape[row_axis], shape[column_axis] = batch, *size
    image.shape = ir.Shape(shape)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None


def get_image_input(model: ir.Model) -> ir.Value:
    """Return the image input, or raise `ResizeError` if `model` has none."""
    if (image := find_image_input(model.graph)) is None:
        raise ResizeError("the model has no image input")
    return image


def check_node_shapes(node: ir.Node, inference: ShapeInference) -> None:
    """Raise `ResizeError` unless `node` accepts the shapes that `inference` gives its inputs."""
    shapes = [inference.get_shape(value) for value in get_used_values(node)]
    is_valid = all(map(inference.has_static_shape, node.outputs))
    if is_valid and node.op_type == "Reshape":
        is_valid = prod(shapes[0]) == prod(inference.get_shape(node.outputs[0]))
    if not is_valid or min(inference.get_shape(node.outputs[0]), default=1) < 1:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        height, width = inference.size
        raise ResizeError(
            f"cannot take the shapes {listed}, which it gets from an input of "
            f"{inference.batch}×{height}×{width}",
            node,
        )


def _check_dependencies(probed: ProbedNode, vary_batch: bool) -> None:
    """Refuse a node that accepts other shapes, but then computes something else."""
    node, before, after = probed.node, probed.input_shape, probed.probed_input_shape
    changed = [axis for axis in range(len(before)) if before[axis] != after[axis]]
    if node.op_type in (*_CONVOLUTIONS, "Gemm") and 1 in changed:
        raise ResizeError("has weights for a fixed number of cells", node)
    growths = [
        prod(probed.probe.get_shape(copy)) / prod(probed.original.get_shape(value))
        for value, copy in zip(node.outputs, probed.copy.outputs, strict=True)
    ]
    is_summed = node.op_type == "ReduceSum" and growths[0] < prod(after) / prod(before)
    if is_summed and probed.grids and not is_dynamic(probed.original.graph, batch=False):
        raise ResizeError("sums over the cells, whose count may be a constant of the graph", node)
    if not vary_batch:
        return
    # Whatever else the probe changes, it makes lengths odd multiples of the original ones.
    is_mixed = any(growth % BATCH for growth in growths if growth % 1 == 0)
    if node.op_type in _AXIS_OPERATORS:
        axis = node.attributes.get_int("axis", _AXIS_OPERATORS[node.op_type])
        is_mixed |= after[axis] % (BATCH * before[axis]) == 0
    if is_mixed:
        raise ResizeError("combines the images of a batch", node)


def _compute_stride(probed: ProbedNode) -> int:
    """The stride of a convolution's output, rounded to a power of two. 1 for other nodes."""
    shape = probed.probe.get_shape(probed.copy.outputs[0])
    if probed.node.op_type not in _CONVOLUTIONS or len(shape) != 4:
        return 1
    if shape[2] == probed.output_shape[2] or shape[3] == probed.output_shape[3]:
        return 1
    return int(2 ** max(0, round(log2(probed.probe.size[1] / shape[3]))))

"""Nodes that can run on a subset of the cells: convolutions of stride 1, and pointwise steps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ...builder import FLOAT, GraphBuilder, Operand, Tensor

_UNARY = {
    *("Abs", "Celu", "Clip", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "Identity"),
    *("LeakyRelu", "Mish", "Neg", "Relu", "Selu", "Sigmoid", "Softplus", "Swish", "Tanh"),
}
_BINARY = {"Add", "Div", "Max", "Min", "Mul", "Pow", "PRelu", "Sub"}


class Kernel(NamedTuple):
    shape: tuple[int, ...]
    """The weight's shape: outputs, inputs in a group, height, width."""
    groups: int
    offsets: NDArray[np.int64]
    """[taps, 2] of rows and columns from the centre."""

    @property
    def receptive_radius(self) -> int:
        return int(self.offsets.max())


def get_constant(value: ir.Value) -> ir.TensorProtocol | None:
    """The constant tensor of `value`, or None. torch exports shared weights through Identity."""
    node = value.producer()
    if node and node.op_type == "Identity" and node.inputs[0]:
        return get_constant(node.inputs[0])
    return ir.convenience.get_const_tensor(value)


def get_input_maps(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value and get_constant(value) is None]


def get_kernel(node: ir.Node) -> Kernel | None:
    """None unless the node is a float32 convolution whose output has its input's grid."""
    if node.op_type != "Conv" or get_input_maps(node) != [node.inputs[0]]:
        return None
    weight, get_ints = get_constant(node.inputs[1]), node.attributes.get_ints  # type: ignore[arg-type]
    if weight is None or weight.dtype != FLOAT or len(shape := weight.shape.numpy()) != 4:
        return None
    dilations = np.array(get_ints("dilations", (1, 1)))
    radius = (np.array(shape[2:]) - 1) * dilations / 2
    is_same = (node.attributes.get_string("auto_pad") or "").startswith("SAME")
    pads = np.tile(radius // 1, 2) if is_same else get_ints("pads", (0,) * 4)
    if max(get_ints("strides", (1,))) > 1 or (np.tile(radius, 2) != pads).any():
        return None
    offsets = np.indices(shape[2:]).reshape(2, -1).T * dilations - radius.astype(int)
    return Kernel(tuple(shape), node.attributes.get_int("group", 1), offsets)


def is_pointwise(node: ir.Node) -> bool:
    maps = get_input_maps(node)
    if node.domain or len(node.outputs) != 1 or not maps:
        return False
    if node.op_type in _UNARY or node.op_type == "BatchNormalization":
        return maps == [node.inputs[0]]
    if node.op_type not in _BINARY:
        return False
    tensors = [get_constant(value) for value in node.inputs if value]
    shapes = [tensor.shape.numpy() for tensor in tensors if tensor is not None]
    is_per_channel = all(
        len(shape) <= 4 and np.prod(shape) == (1, 1, 1, *shape)[-3] for shape in shapes
    )
    origin_cache: dict[ir.Value, ir.Value] = {}
    return is_per_channel and len({_find_grid_origin(value, origin_cache) for value in maps}) == 1


def _find_grid_origin(value: ir.Value, origin_cache: dict[ir.Value, ir.Value]) -> ir.Value:
    """Two maps with one origin have one grid, so neither is broadcast over the other's cells."""
    if value in origin_cache:
        return origin_cache[value]
    node = value.producer()
    preserves_grid = node and (
        get_kernel(node) or node.op_type in {*_UNARY, *_BINARY, "BatchNormalization"}
    )
    origins = (
        {_find_grid_origin(x, origin_cache) for x in get_input_maps(node)}
        if node and preserves_grid
        else set()
    )
    return origin_cache.setdefault(value, origins.pop() if len(origins) == 1 else value)


def emit_pointwise(
    builder: GraphBuilder,
    node: ir.Node,
    map_input: Callable[[ir.Value], Tensor],
    reshape_constant: Callable[[NDArray[np.generic]], NDArray[np.generic]],
) -> Tensor:
    """Re-emit `node` on the inputs from `map_input`; `reshape_constant` adapts [C] constants."""

    def convert_operand(value: ir.Value | None) -> Operand:
        if value is None or (tensor := get_constant(value)) is None:
            return value and map_input(value)
        array = tensor.numpy()
        return array.reshape(()) if array.size == 1 else reshape_constant(array.ravel())

    operands = [*map(convert_operand, node.inputs)]
    if node.op_type != "BatchNormalization":
        return getattr(builder, node.op_type)(*operands, **node.attributes)
    x = builder.to_tensor(operands[0])
    scale, bias, mean, variance = map(np.asarray, operands[1:])
    gain = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    return x * gain + (bias - mean * gain)

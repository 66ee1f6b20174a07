"""Converting a fused model's network to float16, with explicit Cast nodes.

Inputs, outputs, box decoding and everything after CpCluster stay float32, so that coordinates keep
their precision and areas cannot overflow. Quantized convolutions are unchanged.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from ...spec.nodes import CP_CLUSTER
from ..builder import FLOAT, HALF, GraphBuilder
from ..traversal import find_reachable
from .prune import remove_unused_nodes

# Converted if their weights fit in float16.
_WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# Converted if an input is float16 and a weighted operator follows. All their inputs have one type.
_UNIFORM = _WEIGHTED | {"Add", "Concat", "Mul", "PRelu", "Sub"}
# Likewise, but only their first input is converted.
_UNARY = {
    *("AveragePool", "GlobalAveragePool", "MaxPool", "Resize"),
    *("HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Softmax", "Tanh"),
    *("Identity", "Reshape", "Shape", "Slice", "Split", "Transpose"),
}


def convert_to_half(model: ir.Model) -> None:
    """Convert the network to float16. Mutates `model`.

    Requires unlowered custom nodes and dense heads. Ensures that the graph's inputs and outputs
    keep their types. A CpCluster node reads float16 if all its head tensors are float16.
    """
    graph = model.graph
    builder = GraphBuilder(graph)
    clusters = [node for node in graph if node.op_type == CP_CLUSTER]
    postprocessing = find_reachable(clusters, ir.Node.successors)
    weighted = {node for node in graph if node not in postprocessing and _has_half_weights(node)}
    network = find_reachable(weighted, ir.Node.predecessors)
    half_values: set[ir.Value | None] = set()

    @cache
    def cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if (value in half_values) == (dtype == HALF):
            return value
        if (constant := ir.convenience.get_const_tensor(value)) is not None:
            return builder.to_tensor(constant.numpy().astype(np.float16)).value
        return builder.to_tensor(value).cast(dtype).value

    for node in list(graph.all_nodes()):
        half_inputs: tuple[ir.Value | None, ...] = ()
        if node in weighted:
            half_inputs = tuple(node.inputs)
        elif node in network and node.op_type in _UNIFORM | _UNARY:
            half_inputs = tuple(node.inputs[: 1 if node.op_type in _UNARY else None])
            half_inputs = (
                half_inputs
                if half_values.intersection(half_inputs) and all(map(_fits_in_half, half_inputs))
                else ()
            )
        elif node in clusters:
            half_inputs = tuple(node.inputs[: len(node.attributes["channels_last"].as_ints())])
            half_inputs = half_inputs if half_values.issuperset(half_inputs) else ()
        for index, value in enumerate(node.inputs):
            if value is not None:
                node.replace_input_with(index, cast(value, HALF if value in half_inputs else FLOAT))
        if half_inputs and node not in clusters and node.op_type != "Shape":
            half_values.update(node.outputs)

    for index, output in enumerate(graph.outputs):
        if output in half_values:
            float_output = graph.outputs[index] = cast(output, FLOAT)
            float_output.name, output.name = output.name, float_output.name
            float_output.type, float_output.shape = ir.TensorType(FLOAT), output.shape
    for value in filter(None, half_values):
        value.type = ir.TensorType(HALF)
    graph.sort()
    remove_unused_nodes(model)


def _has_half_weights(node: ir.Node) -> bool:
    if node.op_type not in _WEIGHTED:
        return False
    constants = [ir.convenience.get_const_tensor(value) for value in node.inputs[1:] if value]
    are_float = all(constant is not None and constant.dtype == FLOAT for constant in constants)
    return are_float and all(map(_fits_in_half, node.inputs))


def _fits_in_half(value: ir.Value | None) -> bool:
    """Return False for a constant that overflows float16."""
    constant = None if value is None else ir.convenience.get_const_tensor(value)
    return constant is None or np.abs(constant.numpy()).max(initial=0) <= np.finfo(np.float16).max

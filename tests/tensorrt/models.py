"""Variants of the demo detector."""

import numpy as np
import onnx
import onnx_ir as ir

from prae_deploy import demo
from prae_deploy.graph import io
from prae_deploy.graph.builder import GraphBuilder


def set_fixed_batch(proto, batch):
    model = io.read_proto(proto)
    for value in (*model.graph.input, *model.graph.output):
        if (first := value.type.tensor_type.shape.dim[0]).dim_param:
            first.dim_value = batch
    return model


def make_quantized_demo():
    """Symmetric int8 Q/DQ pairs before all convolutions but the head's, as TensorRT requires."""
    model = io.load_model(onnx.version_converter.convert_version(onnx.load(demo.MODEL), 13))
    builder = GraphBuilder(model.graph)
    for node in [
        node for node in model.graph if node.op_type == "Conv" and "heads" not in node.name
    ]:
        for position, max_value in enumerate(
            [16, np.abs(node.inputs[1].const_value.numpy()).max()]
        ):
            scale = np.float32(max_value / 127), np.int8(0)
            quantized = builder.QuantizeLinear(node.inputs[position], *scale)
            node.replace_input_with(position, builder.DequantizeLinear(quantized, *scale).value)
    model.graph.sort()
    return ir.to_proto(model)

"""Removing the declared input size of a model with `rect`, whose nodes run at any size."""

import onnx

from ...spec.metadata import ModelMetadata


def clear_declared_size(model: onnx.ModelProto, metadata: ModelMetadata) -> bool:
    """Make the float input's height and width dynamic, and any batch but 1. Mutates `model`.

    Returns:
        False, with `model` unchanged, if another tool has inferred its shapes. Such a tool may also
        have folded them into constants, so the model has to run at its declared size.
    """
    graph = model.graph
    image = next((value for value in graph.input if value.name == metadata.input), None)
    if image is None:
        return False
    dims = image.type.tensor_type.shape.dim
    size_dims = dims[1:3] if metadata.input_format.channels_last else dims[2:]
    if not any(dim.dim_value > 0 for dim in size_dims):
        return True
    if _has_inferred_shapes(graph):
        return False
    has_fixed_batch = dims[0].dim_value > 1
    weights = {tensor.name for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        shape = value.type.tensor_type.shape.dim
        if value.name in weights or len(shape) < 2:
            continue
        cleared = size_dims if value.name == image.name else shape[1:] if len(shape) == 4 else []
        for dim in (*cleared, *shape[:has_fixed_batch]):
            dim.Clear()
    return True


def _has_inferred_shapes(graph: onnx.GraphProto) -> bool:
    """`append` declares no size for the output of the first convolution."""
    name = next((node.output[0] for node in graph.node if "Conv" in node.op_type), None)
    shapes = (value.type.tensor_type.shape.dim for value in graph.value_info if value.name == name)
    return any(dim.dim_value > 0 for shape in shapes for dim in shape[2:])

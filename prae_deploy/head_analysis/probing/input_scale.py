"""Infers the range and the channel order of a model's input values from its first nodes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...graph.traversal import get_used_values
from .decode_subgraph import DecodeSubgraph, Probe
from .shape_inference import EvaluationError, ShapeInference, get_spatial_axes

_LAYOUT_OP_TYPES = ("Cast", "Gather", "Identity", "Slice", "Transpose")
_SPLIT_OP_TYPES = ("Gather", "Slice", "Split")
_MIN_LAYER_COUNT = 40


def infer_pixel_divisor(inference: ShapeInference) -> float | None:
    """Return 1 for an input range of 0 to 255, 255 for 0 to 1, and None if it is unknown."""
    value, gain, shift = inference.image, 1.0, 0.0
    if value is None:
        return None
    if not inference.is_float(value):
        return 1.0
    while consumers := [node for node in value.consumers() if node.op_type != "Shape"]:
        if (concat := _find_rejoining_concat(consumers)) is not None:
            value = concat.outputs[0]
            continue
        node, *other_consumers = consumers
        if other_consumers:
            break
        operands = [other for other in get_used_values(node) if other is not value]
        if not all(map(inference.is_constant, operands)):
            break
        if node.op_type in ("Add", "Sub", "Mul", "Div") and operands:
            magnitude = float(np.abs(inference.evaluate_constant(operands[0])).mean())
            if node.op_type in ("Add", "Sub"):
                shift += magnitude / gain
            elif magnitude:
                gain *= magnitude if node.op_type == "Mul" else 1 / magnitude
        elif node.op_type not in _LAYOUT_OP_TYPES:
            break
        value = node.outputs[0]
    # The first layer expects values of magnitude 1, or mean-subtracted pixels.
    if gain < 1 / 20 or shift > 20:
        return 1.0
    return 255.0 if gain > 3 or 0.3 < shift < 0.7 else None


def _find_rejoining_concat(nodes: Sequence[ir.Node]) -> ir.Node | None:
    """Return the Concat node of all parts, if `nodes` only split one value into parts."""
    successors = {successor for node in nodes for successor in node.successors()}
    if len(successors) != 1 or any(node.op_type not in _SPLIT_OP_TYPES for node in nodes):
        return None
    return next((node for node in successors if node.op_type == "Concat"), None)


def has_reversed_channels(subgraph: DecodeSubgraph) -> bool:
    """Whether the first convolution receives the input's three channels in reverse order."""
    inference, image = subgraph.shape_inference, subgraph.shape_inference.image
    layer = next((node for node in inference.graph if node.op_type == "Conv"), None)
    if image is None or layer is None or not inference.has_static_shape(image):
        return False
    layer_input, shape = get_used_values(layer)[0], inference.get_shape(image)
    channel_axis = 3 if get_spatial_axes(image) == (1, 2) else 1
    if (
        subgraph.find_boundary([layer_input])
        or not subgraph.has_op_type(_SPLIT_OP_TYPES, [layer_input])
        or (shape[channel_axis], *inference.get_shape(layer_input)[1:2]) != (3, 3)
    ):
        return False
    channel_means = []
    for first_channel_value in 0, 100:
        probe, pixels = Probe(subgraph, 0.0), np.zeros(shape, np.float32)
        pixels.swapaxes(0, channel_axis)[0] = first_channel_value
        probe.value_cache[image] = pixels
        try:
            channel_means.append(probe([layer_input])[0].mean(axis=(0, 2, 3)))
        except EvaluationError:
            return False
    return np.flatnonzero(channel_means[0] != channel_means[1]).tolist() == [2]


def has_weight_scale_mismatch(inference: ShapeInference, divisor: float) -> bool:
    """Whether a trained first convolution expects inputs that differ by a factor of 255.

    With its batch norm folded in, the ratio of filter norm to bias is 1.4 to 19 in published
    models that take 0 to 1, and below 0.04 in those that take 0 to 255.
    """
    layers = [node for node in inference.graph if node.op_type == "Conv"]
    parameters = get_used_values(layers[0])[1:] if len(layers) >= _MIN_LAYER_COUNT else []
    if len(parameters) != 2 or not all(map(inference.is_constant, parameters)):
        return False
    weight, bias = (inference.evaluate_constant(value).astype(float) for value in parameters)
    norm = np.median(np.linalg.norm(weight.reshape(len(weight), -1), axis=1))
    shift = abs(bias).mean()
    return bool(shift > 0.2 and (norm > 0.7 * shift if divisor == 1 else norm < 0.15 * shift))

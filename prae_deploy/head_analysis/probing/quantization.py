"""Detects a decode subgraph that quantizes its scores with the scale of its boxes."""

import numpy as np

from .decode_subgraph import DecodeSubgraph
from .outputs import HeadOutputs

# A scale for pixels, about 2.5, leaves one or two steps between 0 and 1. One for scores leaves 255.
_MIN_SCORE_STEPS = 10
_LAYOUT_OP_TYPES = ("Cast", "Identity", "Reshape", "Transpose")


def is_quantized(subgraph: DecodeSubgraph, outputs: HeadOutputs) -> bool:
    """Whether the decode subgraph of `outputs` has quantization nodes."""
    return subgraph.has_op_type(["QuantizeLinear", "DequantizeLinear"], outputs.values)


def has_score_precision_loss(subgraph: DecodeSubgraph, outputs: HeadOutputs) -> bool:
    """Whether quantization leaves at most `_MIN_SCORE_STEPS` distinct score values."""
    if not is_quantized(subgraph, outputs):
        return False
    scores = outputs.scores
    if outputs.evaluation_error:
        node = scores.value.producer()
        while node and node.op_type in _LAYOUT_OP_TYPES and node.inputs[0]:
            node = node.inputs[0].producer()
        scale = node.inputs[1] if node and node.op_type == "DequantizeLinear" else None
        if scale is None or not subgraph.shape_inference.is_constant(scale):
            return False
        return bool(subgraph.shape_inference.evaluate_constant(scale).min() > 1 / _MIN_SCORE_STEPS)
    score_channel = 4 * outputs.is_packed
    (quantized,) = subgraph.random_probe.bypass_ops()([scores.value])
    steps = np.unique(quantized.take(score_channel, 2 if scores.channels_last else 1))
    return len(steps) <= _MIN_SCORE_STEPS < len(np.unique(scores.random_output[:, score_channel]))

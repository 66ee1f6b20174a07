"""Determines a recognized model's preprocessing without sample images."""

from dataclasses import replace

from .analysis import HeadAnalysis
from .families import DETR_FAMILY
from .probing.input_scale import (
    has_reversed_channels,
    has_weight_scale_mismatch,
    infer_pixel_divisor,
)
from .recognizers.interface import RecognitionContext


def add_preprocessing(
    analysis: HeadAnalysis, context: RecognitionContext, resize_mode: str | None
) -> HeadAnalysis:
    """Add what the graph, the family or the exporter's metadata determines of the preprocessing.

    `resize_mode` is that of the Resize node that was removed from the input, if any.
    """
    inference, default = context.subgraph.shape_inference, analysis.default_preprocessing
    uses_default = context.metadata.task or context.subgraph.is_whole_graph
    known = analysis.preprocessing or (default if uses_default else None)
    preprocessing, reasons = known or default, list(analysis.reasons)
    if resize_mode:
        preprocessing = replace(preprocessing, resize=resize_mode)
    # The order must be the network's: TensorFlow's is that of the graph's input.
    has_network_order = analysis.family == DETR_FAMILY.name or (known and not analysis.head.final)
    if has_network_order and has_reversed_channels(context.subgraph):
        preprocessing = replace(preprocessing, channel_order=preprocessing.channel_order[::-1])
        reasons.append("The graph's first nodes reverse the channel order.")
    if (divisor := infer_pixel_divisor(inference)) is None:
        has_scale = known is not None and not has_weight_scale_mismatch(inference, known.std[0])
    else:
        has_scale = True
        preprocessing = replace(preprocessing, mean=(0.0,) * 3, std=(divisor,) * 3)
        reasons.append(f"The graph's first nodes imply input values of 0 to {255 / divisor:g}.")
    is_determined = known or divisor or preprocessing != default
    return replace(
        analysis,
        preprocessing=preprocessing if is_determined else None,
        has_family_preprocessing=known is not None,
        has_scale=has_scale or inference.image is None,
        reasons=reasons,
    )

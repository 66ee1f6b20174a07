"""Converting image tensors between the pixel formats that `Preprocessing` describes."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..spec.metadata import GRAYSCALE_WEIGHTS, PAD_VALUE, Preprocessing
from .builder import FLOAT, Tensor


def remove_normalization(preprocessing: Preprocessing) -> Preprocessing:
    """Return the format with the same channels and values of 0 to 255."""
    return replace(preprocessing, mean=(0.0,) * 3, std=(1.0,) * 3)


def compute_pad_color(preprocessing: Preprocessing) -> NDArray[np.float64]:
    """Return the normalized value of the padding, with shape [channels, 1, 1]."""
    mean, std = _get_statistics(preprocessing)
    return (PAD_VALUE - mean) / std


def convert_colors(pixels: Tensor, source: Preprocessing, target: Preprocessing) -> Tensor:
    """Convert the channel order, channel count and normalization of an NCHW tensor.

    Args:
        pixels: Any numeric type. Channels are reordered before the cast, which is faster on uint8.
        source: The format of `pixels`.
        target: The format of the result.

    Returns:
        A float32 NCHW tensor.
    """
    builder = pixels.builder
    (source_mean, source_std), (target_mean, target_std) = map(_get_statistics, (source, target))
    if source.channels == target.channels == 3 and source.channel_order != target.channel_order:
        pixels = builder.Gather(pixels, [2, 1, 0], axis=1)
        source_mean, source_std = source_mean[::-1], source_std[::-1]
    pixels = pixels.cast(FLOAT)
    if source.channels > target.channels:
        weights = np.reshape(
            GRAYSCALE_WEIGHTS[:: 1 if source.channel_order == "rgb" else -1], (3, 1, 1)
        )
        pixels = builder.ReduceSum(pixels * (weights * source_std), axes=[1])
        source_mean, source_std = (weights * source_mean).sum(0, keepdims=True), np.ones((1, 1, 1))
    offset, divisor = (target_mean - source_mean) / source_std, target_std / source_std
    if offset.any():
        pixels = pixels - offset
    # The division also broadcasts one channel to three.
    return pixels / divisor if (divisor != 1).any() or source.channels < target.channels else pixels


def convert_to_input_layout(
    pixels: Tensor, target: Preprocessing, dtype: ir.DataType | None
) -> Tensor:
    """Give a float32 NCHW tensor the axis order of `target` and the element type `dtype`."""
    builder = pixels.builder
    if target.channels_last:
        pixels = builder.Transpose(pixels, perm=[0, 2, 3, 1])
    if dtype is None or dtype == FLOAT:
        return pixels
    return (builder.Round(pixels) if dtype.is_integer() else pixels).cast(dtype)


def _get_statistics(preprocessing: Preprocessing) -> NDArray[np.float64]:
    """Return the mean and the std, each with shape [channels, 1, 1]."""
    statistics = np.array([preprocessing.mean, preprocessing.std], np.float64)
    return statistics[:, : preprocessing.channels, None, None]

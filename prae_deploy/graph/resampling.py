"""Removing a letterbox inside the graph, separately for each image of a batch.

Callers pass no image size, so the padding is located by its color. Boxes are mapped back with the
transform that sampled the pixels, so they are correct whichever region is located.
"""

from typing import NamedTuple

import numpy as np

from ..spec.letterbox import compute_letterbox
from ..spec.metadata import Preprocessing
from .builder import FLOAT, INT64, GraphBuilder, Tensor
from .colors import compute_pad_color

_SAMPLES_PER_LINE = 32
_END_OF_AXIS = 2**31 - 1


class ImageRegion(NamedTuple):
    """The unpadded rectangle of each image. Both fields are float32 [B, 2], in (y, x) order."""

    offset: Tensor
    size: Tensor


def get_image_size(pixels: Tensor) -> Tensor:
    """Return the height and width of an NCHW tensor, as float32 [2]."""
    return pixels.builder.Shape(pixels).slice(0, 2, 4).cast(FLOAT)


def find_image_region(pixels: Tensor, source: Preprocessing) -> ImageRegion:
    """Locate the image in a padded input.

    Args:
        pixels: float32 NCHW, of any height and width.
        source: The format of `pixels`. `source.resize` is "letterbox" or "corner".

    Returns:
        The region. It is the whole input unless exactly one axis is padded, as in a letterbox.
    """
    builder = pixels.builder
    input_size = get_image_size(pixels)
    leading, trailing = list[Tensor](), list[Tensor]()
    tolerance = 0.5 / max(source.std)
    for axis, other_axis in (2, 3), (3, 2):
        step = max(1, source.size[other_axis - 2] // _SAMPLES_PER_LINE)
        samples = builder.Slice(pixels, [0], [_END_OF_AXIS], [other_axis], [step])
        deviation = builder.Abs(samples - compute_pad_color(source))
        is_image = builder.ReduceMax(deviation, axes=[1, other_axis], keepdims=0) > tolerance
        length = builder.Gather(input_size, axis - 2)
        indices = builder.Range(0.0, length, 1.0)
        for counts, distances in (leading, indices), (trailing, length - 1.0 - indices):
            counts.append(builder.ReduceMin(builder.Where(is_image, distances, length), axes=[1]))
    before, after = builder.Concat(*leading, axis=1), builder.Concat(*trailing, axis=1)
    if source.resize == "corner":
        before = before * 0.0
    else:
        before = builder.Min(before, after)
        after = builder.Min(after, before + 1.0)
    padding = before + after
    is_letterbox = (builder.ReduceMin(padding, axes=[1]) < 0.5).cast(FLOAT)
    return ImageRegion(before * is_letterbox, input_size - padding * is_letterbox)


def resample_region(
    pixels: Tensor,
    region: ImageRegion,
    source: Preprocessing,
    target: Preprocessing,
    zoom: float = 1.0,
    flip: bool = False,
) -> tuple[Tensor, Tensor]:
    """Resize and pad each image's region as `target` requires.

    Args:
        pixels: float32 NCHW.
        region: The part of `pixels` to read.
        source: The format of `pixels`, whose colors the result keeps.
        target: Gives the size and the resize mode of the result.
        zoom: The fraction of `target.size` that the image may fill.
        flip: Whether to mirror the image horizontally.

    Returns:
        The float32 NCHW result, and the float32 [B, 1, 6] transform from its coordinates to those
        of `pixels`, for `letterbox.transform_coordinates`.
    """
    builder = pixels.builder
    target_size = builder.to_tensor(np.array([target.size], float))
    size, offset = compute_letterbox(builder, region.size, target_size, target.resize, zoom)
    gain = region.size / size * [1.0, -1.0 if flip else 1.0]
    shift = region.offset + region.size * [0.0, float(flip)] - offset * gain
    columns = builder.take(builder.Concat(gain, shift, axis=1), [1, 0, 0, 3, 2, 2], 1)
    parameters = columns * [1.0, 1.0, 0.0, 1.0, 1.0, 0.0] + [0.0, 0.0, 1.0, 0.0, 0.0, 0.0]
    transform = parameters.unsqueeze(1)

    masks = []
    for axis, length in enumerate(target.size):
        axis_gain, axis_shift = _get_axis_parameters(transform, axis)
        centers = axis_gain * (np.arange(length) + 0.5) + axis_shift
        start, end = (
            x.slice(1, axis, axis + 1) for x in (region.offset, region.offset + region.size)
        )
        masks.append((centers > start) & (centers < end))
        pixels = _interpolate_rows(pixels, centers, start, end)
    if target.resize != "stretch" or zoom != 1:
        is_image = (masks[0].unsqueeze(2) & masks[1].unsqueeze(1)).unsqueeze(1)
        pixels = builder.Where(is_image, pixels, compute_pad_color(source))
    return pixels.reshape(0, source.channels, *target.size), transform


def restore_feature_map(
    features: Tensor, transform: Tensor, network_size: tuple[int, int], input_size: Tensor
) -> Tensor:
    """Invert `resample_region` on a feature map.

    Args:
        features: float32 NCHW, covering the result of `resample_region`.
        transform: From `resample_region`.
        network_size: The height and width of that result.
        input_size: float32 [2]: the height and width of the pixels that were resampled.

    Returns:
        A map that covers `input_size`, at the stride of `features`.
    """
    builder = features.builder
    for axis, network_length in enumerate(map(float, network_size)):
        gain, shift = _get_axis_parameters(transform, axis)
        length = _get_dimension(builder, features, 2).cast(FLOAT)
        restored_length = builder.Gather(input_size, axis) * length / network_length
        centers = (
            builder.Range(0.5, restored_length, 1.0) - shift * length / network_length
        ) / gain
        features = _interpolate_rows(features, centers, builder.to_tensor(0.0), length)
    return features


def _get_axis_parameters(transform: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the gain and the shift, each [B, 1], of y (`axis` 0) or x (`axis` 1)."""
    return transform.builder.take(transform, 1 - axis, 2), transform.builder.take(
        transform, 4 - axis, 2
    )


def _get_dimension(builder: GraphBuilder, tensor: Tensor, axis: int) -> Tensor:
    return builder.Gather(builder.Shape(tensor), axis)


def _interpolate_rows(pixels: Tensor, centers: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """Sample [B, C, H, W] linearly at `centers` [B, N], within rows `start` to `end`.

    The result is transposed, [B, C, W, N], so a second call samples the other axis.
    """
    builder = pixels.builder
    positions = builder.Min(builder.Max(centers - 0.5, start), end - 1.0).unsqueeze(1)
    rows, shape = builder.Flatten(pixels, axis=3), builder.Shape(pixels)
    plane_starts = builder.Range(
        0, _get_dimension(builder, rows, 0), _get_dimension(builder, pixels, 2)
    )
    plane_starts = builder.Reshape(plane_starts, builder.Concat(shape.slice(0, 0, 2), [1], axis=0))
    floor = builder.Floor(positions)
    lower, upper = (
        builder.Gather(rows, plane_starts + indices.cast(INT64))
        for indices in (floor, builder.Ceil(positions))
    )
    interpolated = lower + (upper - lower) * (positions - floor).unsqueeze(3)
    return builder.Transpose(interpolated, perm=[0, 1, 3, 2])

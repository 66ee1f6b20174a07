"""The box codings on arrays: for the standard-op body, and for the torchvision baseline.

`plugins/core/decode.h` has them for the native back ends.
"""

from typing import Any

from ..spec.head import BoxCoding, Head

type _Tensor = Any  # A torch tensor or a graph's `Tensor`.


def decode_corners(
    xp: Any, head: Head, first: _Tensor, second: _Tensor, *grid: _Tensor
) -> tuple[_Tensor, _Tensor]:
    """Decode boxes whose coding is not already corners.

    Args:
        xp: torch or a `GraphBuilder`.
        head: Provides the box coding.
        first: The first two channels of each box.
        second: The last two channels.
        grid: For a grid-based coding: each box's column and row, stride, and anchor size.

    Returns:
        (x1, y1) and (x2, y2) in pixels.
    """
    coding, center, size = head.box_coding, first, second
    if coding.is_grid_based:
        cell, stride, anchor = grid
        if coding == BoxCoding.DISTRIBUTION:
            point = cell + head.cell_offset
            return (point - first) * stride, (point + second) * stride
        if coding == BoxCoding.ANCHOR:
            root = 2.0 * xp.sigmoid(second)
            center, size = (2.0 * xp.sigmoid(first) - 0.5 + cell) * stride, root * root * anchor
        elif coding == BoxCoding.YOLOX:
            center, size = (first + cell) * stride, xp.exp(second) * stride
        else:
            center, size = (second + cell) * stride, first * stride
    half = size * 0.5
    return center - half, center + half

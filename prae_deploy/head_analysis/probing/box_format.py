"""Infers the format of four box channels from their probe values."""

from dataclasses import dataclass

import numpy as np

from ...errors import PraeError
from ...spec.head import BoxCoding
from ...spec.letterbox import Size
from .shape_inference import Array

_CORNER_CODINGS = (BoxCoding.XYXY, BoxCoding.YXYX)
_ALL_CODINGS = (*_CORNER_CODINGS, BoxCoding.CXCYWH, BoxCoding.YOLOX)
# Normalized boxes may extend beyond the image.
MAX_NORMALIZED = 1.5
# In pixels. A graph may pad its image to a multiple of its coarsest stride.
_MAX_PADDING = 64


@dataclass(frozen=True)
class BoxFormat:
    """The box codings that are consistent with the probe values."""

    possible: tuple[BoxCoding, ...]
    likely: tuple[BoxCoding, ...]
    """The codings to assume without `--head`."""
    is_normalized: bool = False
    reason: str = "The box channels show no grid, so their values do not determine a format."

    @property
    def is_determined(self) -> bool:
        return self.possible != _ALL_CODINGS


def infer_box_format(
    zero_output: Array, random_output: Array, size: Size, is_probed: bool
) -> BoxFormat:
    """Infer the format of [anchors,4] boxes.

    Args:
        zero_output: The boxes for zero logits.
        random_output: The boxes for random logits.
        size: The input size.
        is_probed: If false, the values are constants or placeholders, and exclude no format.

    Raises:
        PraeError: The boxes follow a grid, in an unsupported format or unit.
    """
    zero_output, random_output = np.nan_to_num(zero_output), np.nan_to_num(random_output)
    if is_probed and has_grid(zero_output):
        return _infer_grid_format(zero_output, random_output, size)
    if is_probed and random_output[:, 2:].min() < 0:
        reason = "The box channels can be negative and hold no grid, so they are not decoded."
        return BoxFormat((BoxCoding.YOLOX,), (BoxCoding.YOLOX,), reason=reason)
    is_normalized = bool(np.abs(random_output).max() <= MAX_NORMALIZED)
    if not is_probed and not zero_output.any():
        return BoxFormat(_ALL_CODINGS, _ALL_CODINGS)
    if not is_probed and (random_output[:, 2:] < 0).mean() > 0.1:
        return BoxFormat(_ALL_CODINGS, (BoxCoding.YOLOX,))
    inverted_fraction = (random_output[:, 2:] < random_output[:, :2]).any(axis=1).mean()
    likely = (BoxCoding.CXCYWH,) if inverted_fraction > 0.1 else (BoxCoding.XYXY,)
    return BoxFormat(_ALL_CODINGS, likely, is_normalized=is_normalized)


def has_grid(zero_output: Array) -> bool:
    """Whether anchors differ in position even when their logits are all the same."""
    return bool((zero_output[:, :2] != zero_output[0, :2]).any())


def _infer_grid_format(boxes: Array, random_output: Array, size: Size) -> BoxFormat:
    """With zero logits, boxes are a few shapes repeated over the image, row by row."""
    first, second = boxes[:, :2], boxes[:, 2:]
    step = np.abs(boxes).max() / 512
    corner_size_count, center_size_count = (
        _count_distinct_sizes(second - first, step),
        _count_distinct_sizes(second, step),
    )
    # Clipping to the image multiplies the shapes, and only corners are ever clipped.
    are_corners = corner_size_count <= 2 * center_size_count
    centers = (first + second) / 2 if are_corners else first
    max_center = centers.max(axis=0)
    is_normalized = bool(max_center.max() <= MAX_NORMALIZED)
    sides = np.ones(2) if is_normalized else np.array(size[::-1])
    if not are_corners and center_size_count < np.inf and _is_top_left_format(boxes, random_output):
        raise PraeError(
            "the boxes are a top-left corner and a size; "
            "export them as two corners, or as a center and a size"
        )
    # A grid leaves the same margin on both sides.
    span = np.sort(centers.min(axis=0) + max_center)
    tolerance = 0.5 if is_normalized else max(_MAX_PADDING, 0.1 * min(size))
    if (
        min(corner_size_count, center_size_count) == np.inf
        or np.abs(span - np.sort(sides)).max() > tolerance
    ):
        raise PraeError(
            f"the box channels are not boxes in the pixels of a {size[0]}×{size[1]} input, nor "
            "normalized to it; export the model with its default box decoding"
        )
    # Only one axis order keeps the centers inside a non-square image. Else x varies fastest.
    valid_x_axes = [n for n in (0, 1) if (max_center <= 1.1 * np.roll(sides, n)).all()] or [0, 1]
    change_counts = (np.abs(np.diff(centers, axis=0)) > max_center.max() / 1024).sum(axis=0)
    x_axis = max(valid_x_axes, key=lambda n: change_counts[n])
    unit = "normalized to the input size" if is_normalized else "in pixels"
    box_format = "corners" if are_corners else "centers and sizes"
    reason = f"Zero logits give a grid of {box_format} {unit}, {'xy'[x_axis]} first."
    if are_corners:
        return BoxFormat(
            tuple(_CORNER_CODINGS[n] for n in valid_x_axes),
            (_CORNER_CODINGS[x_axis],),
            is_normalized,
            reason,
        )
    return BoxFormat(
        (BoxCoding.CXCYWH,), () if x_axis else (BoxCoding.CXCYWH,), is_normalized, reason
    )


def _is_top_left_format(zero_output: Array, random_output: Array) -> bool:
    """Unlike a center, a top-left corner can be negative, or decreases as its box grows."""
    is_outside = zero_output[:, :2].min() < -zero_output[:, :2].max() / 64
    change = np.sign(random_output - zero_output)
    return bool(is_outside or (change[:, :2] * change[:, 2:]).mean() < -0.3)


def _count_distinct_sizes(sizes: Array, step: float) -> float:
    """Return the number of distinct sizes at resolution `step`; infinity if any is negative."""
    if sizes.min() < -step:
        return np.inf
    return len(np.unique(np.round(sizes / step), axis=0))

"""The letterbox transform from an image to a network's input, on arrays and in graphs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from .metadata import Preprocessing

type Size = tuple[int, int]
"""Height and width."""

RECT_MIN_PADDING = 24
"""In pixels, for both borders together. Networks lose AP on an image that has no padding."""

BOX_COLUMNS = (0, 1, 0, 1)
"""The `columns` of xyxy boxes, for `transform_coordinates`."""


def compute_letterbox(
    xp: Any, image_size: Any, network_size: Any, resize: str, zoom: float = 1.0
) -> tuple[Any, Any]:
    """Compute the size to which an image is resized, and its offset in the network's input.

    Args:
        xp: NumPy, or a graph's `GraphBuilder`.
        image_size: Pairs along the last axis, as are `network_size` and both results.
        network_size: The size of the network's input.
        resize: "letterbox", "corner" or "stretch".
        zoom: The fraction of `network_size` that the image may fill.
    """
    size = max_size = network_size * zoom
    if resize != "stretch":
        other_max, other_side = xp.take(max_size, [1, 0], -1), xp.take(image_size, [1, 0], -1)
        size = xp.minimum(max_size, image_size * other_max / other_side)
    size = xp.maximum(xp.round(size), 1.0)
    return size, xp.floor((network_size - size) * (0.0 if resize == "corner" else 0.5))


def compute_rect_size(xp: Any, image_size: Any, max_size: Any, stride: int) -> Any:
    """Compute the smallest input that holds an image at the scale that it has in `max_size`.

    Args:
        xp: NumPy, or a graph's `GraphBuilder`.
        image_size: A pair, as are `max_size` and the result.
        max_size: The network's full input size.
        stride: A side that is shorter than in `max_size` is a multiple of this.
    """
    size, _ = compute_letterbox(xp, image_size, max_size, "letterbox")
    cell_counts = xp.floor((size + float(RECT_MIN_PADDING + stride - 1)) / float(stride))
    return xp.minimum(cell_counts * float(stride), max_size)


def get_keypoint_columns(keypoint_shape: tuple[int, int]) -> list[int]:
    """Return the `columns` of flattened keypoints, for `transform_coordinates`."""
    point_count, value_count = keypoint_shape
    return [min(index, 2) for index in range(value_count)] * point_count


def transform_coordinates(values: Any, transform: Any, columns: Sequence[int], xp: Any = np) -> Any:
    """Apply a per-image affine transform.

    Args:
        values: [..., N, len(columns)].
        transform: [..., 1, 6]: x gain, y gain, 1, x shift, y shift, 0.
        columns: For each column of `values`, 0 for x, 1 for y, or 2 for a value that is kept.
        xp: NumPy, or a graph's `GraphBuilder`.

    Returns:
        `values` times the gain, plus the shift.
    """
    gain_indices = np.array(columns)
    return values * xp.take(transform, gain_indices, -1) + xp.take(transform, gain_indices + 3, -1)


def make_transform(gain: Any, shift: Any, xp: Any = np) -> Any:
    """Return the `transform` of `transform_coordinates` from x, y pairs [..., 1, 2]."""
    return (
        xp.take(gain, [0, 1, 0, 0, 0, 0], -1) * [1.0, 1.0, 0.0, 0.0, 0.0, 0.0]
        + xp.take(shift, [0, 0, 0, 0, 1, 0], -1) * [0.0, 0.0, 0.0, 1.0, 1.0, 0.0]
        + [0.0, 0.0, 1.0, 0.0, 0.0, 0.0]
    )


def transform_oriented_boxes(boxes: Any, transform: Any, xp: Any = np) -> Any:
    """As `transform_coordinates`, for oriented `boxes` [..., N, 5] and positive gains.

    Unequal gains turn a rectangle into a parallelogram. The result is the rectangle that has its
    center, its area and the image of the longer side.
    """
    x_gain, y_gain = (xp.take(transform, [axis], -1) for axis in (0, 1))
    width, height, angle = (xp.take(boxes, [column], -1) for column in (2, 3, 4))
    is_tall = height > width
    direction = xp.where(is_tall, angle + np.pi / 2, angle)
    cos, sin = xp.cos(direction), xp.sin(direction)
    x, y = cos * x_gain, sin * y_gain
    long_gain = xp.sqrt(x * x + y * y)
    short_gain = x_gain * y_gain / long_gain
    side_gains = xp.where(is_tall, short_gain, long_gain), xp.where(is_tall, long_gain, short_gain)
    # The tangent is the cross product of the two directions over their dot product.
    rotation = xp.atan(cos * sin * (y_gain - x_gain) / (cos * x + sin * y))
    is_column = np.eye(5, dtype=np.float32)
    gains = (
        side_gains[0] * is_column[2] + side_gains[1] * is_column[3] + is_column[[0, 1, 4]].sum(0)
    )
    moved = transform_coordinates(boxes, transform, (0, 1, 2, 2, 2), xp)
    return moved * gains + rotation * is_column[4]


@dataclass(frozen=True)
class LetterboxTransform:
    """An image of `image_size` is mirrored if `flip`, resized to `size` and put at `offset`."""

    image_size: Size
    size: Size
    offset: Size
    input_size: Size
    """Of the network's input, which includes the padding."""
    flip: bool = False

    @classmethod
    def from_preprocessing(
        cls,
        image_size: Sequence[int],
        preprocessing: "Preprocessing",
        zoom: float = 1.0,
        flip: bool = False,
        rect_stride: int = 0,
    ) -> "LetterboxTransform":
        """The transform of an image whose shape starts with `image_size`.

        With `rect_stride`, the input is only as large as `compute_rect_size` requires.
        """
        image = image_size[0], image_size[1]
        return _create_transform(
            image, preprocessing.size, preprocessing.resize, zoom, flip, rect_stride
        )

    def map_boxes_to_image(self, values: Any, clip: bool = True, xp: Any = np) -> Any:
        """xyxy boxes [..., 4] from the network's pixels to the image's."""
        origin, gain, limits = self._mapping
        boxes = ((xp.take(values, [2, 1, 0, 3], -1) if self.flip else values) - origin) * gain
        return np.minimum(np.maximum(boxes, 0), limits) if clip else boxes

    def map_points_to_image(self, points: NDArray[np.float32]) -> NDArray[np.float32]:
        """Points [..., 2] of x, y from the network's pixels to the image's, without clipping."""
        origin, gain, _ = self._mapping
        return (points - origin[:2]) * gain[:2]

    def map_oriented_boxes_to_image(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Oriented boxes [N, 5] from the network's pixels to the image's, without clipping."""
        assert not self.flip, "only the members of an ensemble are mirrored"
        origin, gain, _ = self._mapping[:, :2]
        transform = make_transform(gain, -origin * gain).astype(np.float32)
        return transform_oriented_boxes(boxes, transform)

    @cached_property
    def _mapping(self) -> NDArray[np.float32]:
        """The origin, the gain and the image's size, each as x, y, x, y."""
        origin = np.array(self.offset[::-1], np.float32)
        gain = np.divide(self.image_size, self.size, dtype=np.float32)[::-1]
        if self.flip:
            origin[0], gain[0] = origin[0] + self.size[1], -gain[0]
        return np.tile(np.array([origin, gain, self.image_size[::-1]], np.float32), 2)


@lru_cache  # All frames of a video have the same transform.
def _create_transform(
    image: Size, network: Size, resize: str, zoom: float, flip: bool, rect_stride: int
) -> LetterboxTransform:
    if rect_stride:
        height, width = compute_rect_size(np, np.array(image), np.array(network), rect_stride)
        network = int(height), int(width)
    size, offset = (
        (int(y), int(x))
        for y, x in compute_letterbox(np, np.array(image), np.array(network), resize, zoom)
    )
    return LetterboxTransform(image, size, offset, network, flip)

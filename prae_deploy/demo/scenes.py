"""Seeded synthetic images of overlapping shapes, with their ground truth."""

import cv2
import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]


def _make_polygon(radii: list[float], start_angle: float = 0.0) -> Points:
    angles = start_angle + np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return np.stack([radii * np.sin(angles), radii * -np.cos(angles)], axis=1)


def _make_heart() -> Points:
    t = np.linspace(0, 2 * np.pi, 96, endpoint=False)
    y = 13 * np.cos(t) - 5 * np.cos(2 * t) - 2 * np.cos(3 * t) - np.cos(4 * t)
    return np.stack([16 * np.sin(t) ** 3, -y - 2], axis=1) / 17


_OUTLINES = {
    "circle": _make_polygon([0.85] * 96),
    "square": _make_polygon([1.05] * 4, np.pi / 4),
    "triangle": _make_polygon([1.1] * 3),
    "star": _make_polygon([1.1, 0.5] * 5),
    "heart": _make_heart(),
}
NAMES = tuple(_OUTLINES)

_PIXELS_PER_SHAPE = 20_000
_RADII = (20, 100)
# The minimum unoccluded fraction of a labelled shape.
_MIN_VISIBLE = 0.65
_SHADOW_OFFSET, _SHADOW_BLUR = 4, 4


def scene(
    seed: int, size: tuple[int, int] = (480, 640)
) -> tuple[NDArray[np.uint8], NDArray[np.float32], NDArray[np.int32]]:
    """Generate a labelled image.

    Args:
        seed: Determines the image.
        size: (height, width), each at least 256.

    Returns:
        The BGR image, the xyxy boxes [N,4] of its shapes, and their indices [N] into `NAMES`.
    """
    rng = np.random.default_rng(seed)
    shapes = _arrange_shapes(rng, size)
    image = _make_background(rng, size)
    for _, outline in shapes:
        _draw_shape(image, outline, hue=rng.uniform(0, 360))
    boxes = [[*outline.min(axis=0), *outline.max(axis=0)] for _, outline in shapes]
    classes = [index for index, _ in shapes]
    pixels = cv2.convertScaleAbs(image, alpha=255).astype(np.uint8, copy=False)
    return pixels, np.array(boxes, np.float32), np.array(classes, np.int32)


def _arrange_shapes(rng: np.random.Generator, size: tuple[int, int]) -> list[tuple[int, Points]]:
    """Return (class index, outline) pairs in drawing order, largest first."""
    count = max(2, round(size[0] * size[1] / _PIXELS_PER_SHAPE * rng.uniform(0.7, 1.2)))
    shapes: list[tuple[int, Points]] = []
    areas: list[int] = []
    instance_map = np.zeros(size, np.uint8)  # 1 + the index of the shape on top
    for radius in np.sort(np.geomspace(*_RADII, 256)[rng.integers(256, size=count)])[::-1]:
        index = int(rng.integers(len(NAMES)))
        rotation = np.exp(1j * rng.uniform(-0.6, 0.6))
        outline = (
            radius
            * _OUTLINES[NAMES[index]]
            @ [[rotation.real, rotation.imag], [-rotation.imag, rotation.real]]
        )
        outline += rng.uniform(-outline.min(axis=0), size[::-1] - outline.max(axis=0))
        updated_map = instance_map.copy()
        cv2.fillPoly(updated_map, [outline.astype(np.int32)], len(shapes) + 1)
        visible = np.bincount(updated_map[::2, ::2].ravel())[1:]
        if np.all(visible[:-1] >= _MIN_VISIBLE * np.array(areas)):
            instance_map = updated_map
            shapes.append((index, outline))
            areas.append(visible[-1])
    return shapes


def _make_background(rng: np.random.Generator, size: tuple[int, int]) -> NDArray[np.float32]:
    """Return a light or dark gradient between four colours of similar hue."""
    saturation, value = (0.12, 0.97) if rng.random() < 0.6 else (0.5, 0.25)
    hues = rng.uniform(0, 360) + rng.uniform(-50, 50, 4)
    corners = np.stack([_convert_hsv_to_bgr(hue, saturation, value) for hue in hues]).reshape(
        2, 2, 3
    )
    return cv2.resize(corners, size[::-1], interpolation=cv2.INTER_CUBIC).astype(np.float32)


def _draw_shape(image: NDArray[np.float32], outline: Points, hue: float) -> None:
    """Draw a shadow, a gradient fill and a white border on `image`, in place."""
    margin = _SHADOW_OFFSET + 3 * _SHADOW_BLUR
    left, top = np.maximum(outline.min(axis=0) - margin, 0).astype(int)
    right, bottom = (outline.max(axis=0) + margin).astype(int)
    patch = image[top:bottom, left:right]

    def rasterize_mask(y_offset: int = 0, rim: bool = False) -> NDArray[np.float32]:
        mask = np.zeros(patch.shape[:2], np.uint8)
        fixed_point_outline = [(16 * (outline - (left, top - y_offset) - 0.5)).astype(np.int32)]
        if rim:
            cv2.polylines(mask, fixed_point_outline, True, 255, 2, cv2.LINE_AA, shift=4)
        else:
            cv2.fillPoly(mask, fixed_point_outline, 255, cv2.LINE_AA, shift=4)
        return np.divide(mask, 255, dtype=np.float32)

    fill = np.linspace(
        _convert_hsv_to_bgr(hue - 12, 0.5, 1.0), _convert_hsv_to_bgr(hue + 12, 0.8, 0.8), len(patch)
    )
    shadow = cv2.GaussianBlur(rasterize_mask(_SHADOW_OFFSET), (0, 0), _SHADOW_BLUR)
    for colour, alpha in (
        (0, 0.35 * shadow),
        (fill[:, None], rasterize_mask()),
        (1, rasterize_mask(rim=True)),
    ):
        patch += (colour - patch) * alpha[..., None]


def _convert_hsv_to_bgr(hue: float, saturation: float, value: float) -> NDArray[np.float32]:
    hsv = np.array([[[hue % 360, saturation, value]]], np.float32)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)[0, 0]

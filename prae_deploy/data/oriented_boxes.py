"""Oriented boxes on the host: cx, cy, w, h and the angle in radians, from the x to the y axis."""

import numpy as np
from numpy.typing import NDArray

from .boxes import compute_iou

_CHUNK_SIZE = 1 << 14
_CORNER_SIGNS = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]], np.float32)


def compute_corners(oriented_boxes: NDArray[np.floating]) -> NDArray[np.floating]:
    """Convert [..., 5] boxes to [..., 4, 2] corners, in the order of Ultralytics' `xyxyxyxy`."""
    axes = _compute_axes(oriented_boxes[..., 4])
    offsets = (_CORNER_SIGNS * oriented_boxes[..., None, 2:4] / 2) @ axes
    return oriented_boxes[..., None, :2] + offsets


def compute_hulls(oriented_boxes: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return the smallest upright boxes that contain [..., 5] boxes, as xyxy [..., 4]."""
    corners = compute_corners(oriented_boxes)
    return np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1)


def compute_polygon_areas(polygons: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return the areas of `polygons` [..., vertices, 2], by the shoelace formula."""
    x, y = polygons[..., 0], polygons[..., 1]
    return np.abs((x * np.roll(y, -1, axis=-1) - y * np.roll(x, -1, axis=-1)).sum(axis=-1)) / 2


def compute_polygon_iou(
    oriented_boxes: NDArray[np.floating],
    polygons: NDArray[np.floating],
    crowd: NDArray[np.bool_] | bool = False,
) -> NDArray[np.float64]:
    """[N, G] of exact IoU, for `oriented_boxes` [N, 5] and simple `polygons` [G, vertices, 2].

    Where `crowd`, it is the intersection over the box's area.
    """
    boxes, polygons = oriented_boxes.astype(np.float64), polygons.astype(np.float64)
    boxes[:, 2:4] = np.maximum(boxes[:, 2:4], 0)
    polygon_hulls = np.hstack([polygons.min(axis=1), polygons.max(axis=1)])
    result = compute_iou(compute_hulls(boxes), polygon_hulls).astype(np.float64, copy=False)
    all_rows, all_columns = np.nonzero(result)
    polygon_areas, is_crowd = compute_polygon_areas(polygons), np.broadcast_to(crowd, len(polygons))
    for start in range(0, len(all_rows), _CHUNK_SIZE):
        rows, columns = (x[start : start + _CHUNK_SIZE] for x in (all_rows, all_columns))
        intersection = _compute_intersections(boxes[rows], polygons[columns])
        excess = np.where(is_crowd[columns], 0, polygon_areas[columns] - intersection)
        union = boxes[rows, 2] * boxes[rows, 3] + excess
        result[rows, columns] = intersection / np.maximum(union, 1e-30)
    return result


def _compute_intersections(
    boxes: NDArray[np.floating], polygons: NDArray[np.floating]
) -> NDArray[np.floating]:
    """The intersection areas of pairs. A polygon's outline, clamped into a box, encloses that."""
    offsets = polygons - boxes[:, None, :2]
    starts = (offsets @ _compute_axes(boxes[:, 4]).swapaxes(1, 2))[:, :, None]
    edges, half_sides = np.roll(starts, -1, axis=1) - starts, boxes[:, None, None, 2:4] / 2
    # A clamped edge bends only where the edge crosses the line through one of the box's sides.
    distances = np.concatenate([-half_sides - starts, half_sides - starts], axis=2)
    crossings = np.divide(distances, edges, out=np.zeros_like(distances), where=edges != 0)
    fractions = np.sort(crossings.reshape(*polygons.shape[:2], 4).clip(0, 1))
    points = np.concatenate([starts, starts + fractions[..., None] * edges], axis=2)
    return compute_polygon_areas(points.clip(-half_sides, half_sides).reshape(len(boxes), -1, 2))


def _compute_axes(angles: NDArray[np.floating]) -> NDArray[np.floating]:
    """[..., 2, 2]: the unit vectors along a box's width and along its height."""
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos, sin, -sin, cos], -1).reshape(*angles.shape, 2, 2)

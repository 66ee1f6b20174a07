"""Areas and IoU of xyxy boxes."""

import numpy as np
from numpy.typing import NDArray


def compute_box_areas(boxes: NDArray[np.floating]) -> NDArray[np.floating]:
    """[N] for `boxes` [N, 4]. An inverted box has area 0."""
    return np.maximum(boxes[:, 2] - boxes[:, 0], 0) * np.maximum(boxes[:, 3] - boxes[:, 1], 0)


def compute_iou(
    boxes: NDArray[np.floating],
    others: NDArray[np.floating],
    crowd: NDArray[np.bool_] | bool = False,
) -> NDArray[np.floating]:
    """[N, G] for `boxes` [N, 4] and `others` [G, 4]. Where `crowd`, intersection / box area."""
    x1, y1, x2, y2 = boxes.T[..., None]
    width = np.minimum(x2, others[:, 2]) - np.maximum(x1, others[:, 0])
    height = np.minimum(y2, others[:, 3]) - np.maximum(y1, others[:, 1])
    intersection = np.maximum(width, 0) * np.maximum(height, 0)
    areas = compute_box_areas(boxes)[:, None]
    union = np.where(crowd, areas, areas + compute_box_areas(others) - intersection)
    return intersection / np.maximum(union, 1e-30)

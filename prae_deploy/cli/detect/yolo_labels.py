"""Ultralytics' label formats for detection, segmentation, pose and oriented boxes."""

import numpy as np
from numpy.typing import NDArray

from ...data.detections import Detections
from ...data.oriented_boxes import compute_corners

_MIN_KEYPOINT_CONFIDENCE = 0.5
_VISIBLE = 2


def format_labels(detections: Detections, image_size: tuple[int, int]) -> str:
    """Return one line for each detection, with coordinates normalized to the image.

    After the class, a line has the mask's polygon, or the four corners of an oriented box, or else
    the box's centre and size followed by any keypoints. An empty mask has no line, as in
    Ultralytics, whose loader rejects a file that mixes boxes with polygons. It also rejects
    coordinates outside the image, so corners are clipped.

    Args:
        detections: One image's result from `Detector.run`.
        image_size: The image's (height, width).
    """
    scale = np.array(image_size[::-1])
    if masks := detections.lazy_masks:
        rows = [(masks.trace_polygon(index) / scale).ravel() for index in range(len(detections))]
    elif detections.oriented_boxes is not None:
        corners = compute_corners(detections.oriented_boxes) / scale
        rows = list(corners.clip(0, 1).reshape(-1, 8))
    else:
        top_left, bottom_right = np.hsplit(detections.boxes, 2)
        columns = [(top_left + bottom_right) / 2 / scale, (bottom_right - top_left) / scale]
        if detections.keypoints is not None:
            columns.append(_normalize_keypoints(detections.keypoints, scale))
        rows = list(np.hstack(columns))
    return "".join(
        f"{class_index} {' '.join(f'{value:.6g}' for value in row)}\n"
        for class_index, row in zip(detections.classes, rows, strict=True)
        if row.size
    )


def _normalize_keypoints(
    keypoints: NDArray[np.float32], scale: NDArray[np.int64]
) -> NDArray[np.float64]:
    """A third value becomes COCO's visibility flag: 0 if unconfident or outside the image."""
    positions = keypoints[..., :2] / scale
    is_inside = ((positions >= 0) & (positions <= 1)).all(axis=-1, keepdims=True)
    flags = _VISIBLE * (is_inside & (keypoints[..., 2:] > _MIN_KEYPOINT_CONFIDENCE))
    count, point_count, value_count = keypoints.shape
    return np.dstack([positions.clip(0, 1), flags]).reshape(count, point_count * value_count)

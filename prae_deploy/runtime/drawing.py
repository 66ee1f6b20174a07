"""Drawing detections on their image."""

import colorsys
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from ..data.detections import Detections
from ..data.images import Image
from ..data.oriented_boxes import compute_corners
from .fonts import BUILT_IN_FONT, find_font, load_font

type Colour = tuple[int, ...]

_GOLDEN_RATIO = 0.618034
# COCO's 17 keypoints, in chains: the face, the arms, the legs, and the trunk's sides.
_SKELETON = (3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12)


def draw_detections(image: Image, detections: Detections) -> Image:
    """Return a copy of `image` with masks, boxes, keypoints and labels, the best drawn last."""
    canvas, thickness = image.copy(), max(1, round(sum(image.shape[:2]) / 700))
    rows = range(len(detections))[::-1]
    boxes = detections.boxes.round().astype(int).tolist()
    colours = [*map(_get_colour, detections.classes.tolist())]
    if detections.lazy_masks:
        for index in rows:
            box, mask = detections.lazy_masks.crop_mask(index)
            _tint_mask(canvas[box], mask, colours[index])
    for index in rows:
        if detections.oriented_boxes is None:
            cv2.rectangle(
                canvas, boxes[index][:2], boxes[index][2:], colours[index], thickness, cv2.LINE_AA
            )
        else:
            corners = compute_corners(detections.oriented_boxes[index]).clip(-1e6, 1e6).round()
            cv2.polylines(
                canvas, [corners.astype(np.int32)], True, colours[index], thickness, cv2.LINE_AA
            )
        if detections.keypoints is not None:
            _draw_pose(canvas, detections.keypoints[index].tolist(), colours[index], thickness)
    names = detections.class_names
    for index in rows:
        font = find_font(names[index])
        name = names[index] if font else f"class {detections.classes[index]}"
        text = f"{name} {detections.scores[index]:.2f}"
        _draw_label(canvas, text, font or BUILT_IN_FONT, boxes[index], colours[index], thickness)
    return canvas


def _get_colour(index: int) -> Colour:
    """Return a BGR colour light enough for black text. Index 0, the most common, is green."""
    saturation, value = ((0.8, 1.0), (0.35, 1.0), (0.9, 0.75))[index // 8 % 3]
    hue = 0.45 + 0.7 * (index * _GOLDEN_RATIO % 1) if index else 0.3
    rgb = colorsys.hsv_to_rgb(hue % 1, saturation, value)
    return tuple(round(255 * channel) for channel in reversed(rgb))


def _tint_mask(region: Image, mask: NDArray[np.bool_], colour: Colour) -> None:
    """Average the pixels of `region` under `mask` with `colour`, in place."""
    if mask.size:
        table = np.arange(256, dtype=np.uint8)[:, None, None] // 2 + np.array(colour, np.uint8) // 2
        cv2.copyTo(cv2.LUT(region, table), mask.view(np.uint8), region)


def _draw_pose(canvas: Image, points: list[list[float]], colour: Colour, thickness: int) -> None:
    height, width = canvas.shape[:2]
    visible_points = {
        index: (round(x), round(y))
        for index, (x, y, *visibility) in enumerate(points)
        if 0 <= x < width and 0 <= y < height and min([1, *visibility]) > 0.5
    }
    for chain in _SKELETON if len(points) == 17 else ():
        for start, end in pairwise(chain):
            if start in visible_points and end in visible_points:
                cv2.line(
                    canvas,
                    visible_points[start],
                    visible_points[end],
                    colour,
                    thickness,
                    cv2.LINE_AA,
                )
    for point in visible_points.values():
        cv2.circle(canvas, point, thickness + 1, colour, cv2.FILLED, cv2.LINE_AA)


def _draw_label(
    canvas: Image, text: str, font_name: str, box: list[int], colour: Colour, thickness: int
) -> None:
    font, size = load_font(font_name), 9 + 3 * thickness
    _, ascent, width, height = cv2.getTextSize((0, 0), text, (0, 0), font, size)
    x, y = max(0, min(box[0], canvas.shape[1] - width)), max(box[1] - height, 0)
    cv2.rectangle(canvas, (x, y), (x + width, y + height), colour, cv2.FILLED)
    cv2.putText(canvas, text, (x, y - ascent), (0, 0, 0), font, size)

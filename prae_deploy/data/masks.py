"""Instance masks from coefficients and prototypes."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..spec.letterbox import LetterboxTransform
from .detections import Array


@dataclass(frozen=True)
class LazyMasks:
    """One image's masks, computed on demand, since 300 masks of a large image take gigabytes."""

    coefficients: NDArray[np.float32]
    prototypes: NDArray[np.floating]
    boxes: NDArray[np.float32]
    """In the image's pixels. Each mask is cropped to its box."""
    transform: LetterboxTransform
    network_size: tuple[int, int]

    @property
    def image_size(self) -> tuple[int, int]:
        return self.transform.image_size

    def __getitem__(self, rows: int | slice | Array) -> "LazyMasks":
        coefficients, boxes = self.coefficients[rows], self.boxes[rows]
        return LazyMasks(coefficients, self.prototypes, boxes, self.transform, self.network_size)

    def crop_mask(self, row: int) -> tuple[tuple[slice, slice], NDArray[np.bool_]]:
        """Return the row and column slices of a detection's box, and the mask within them."""
        x1, y1, x2, y2 = self.boxes[row].round().astype(int).tolist()
        if x2 <= x1 or y2 <= y1:
            return np.s_[0:0, 0:0], np.zeros((0, 0), np.bool_)
        # From an image pixel's (row, column) to the prototypes', centre to centre.
        prototype_scale = np.divide(self.prototypes.shape[1:], self.network_size)
        gain = prototype_scale * np.divide(self.transform.size, self.image_size)
        top, left = prototype_scale * self.transform.offset + (gain - 1) / 2 + gain * (y1, x1)
        logits = cv2.warpAffine(
            np.tensordot(self.coefficients[row], self.prototypes, 1),
            np.array([[gain[1], 0, left], [0, gain[0], top]]),
            (x2 - x1, y2 - y1),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        return np.s_[y1:y2, x1:x2], logits > 0

    def to_array(self) -> NDArray[np.bool_]:
        """Return all masks as [N, height, width]."""
        masks = np.zeros((len(self.boxes), *self.image_size), np.bool_)
        for row, mask in enumerate(masks):
            box, cropped = self.crop_mask(row)
            mask[box] = cropped
        return masks

    def trace_polygon(self, row: int) -> NDArray[np.int32]:
        """Return a mask's outline as [N, 2] pixel (x, y), with N ≥ 3, or N = 0 if it is empty.

        Holes are filled. Disconnected regions are joined to the largest by zero-width bridges.
        """
        (rows, columns), mask = self.crop_mask(row)
        if not mask.any():
            return np.zeros((0, 2), np.int32)
        contours, _ = cv2.findContours(
            mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
        )
        largest, *others = (x[:, 0] for x in sorted(contours, key=cv2.contourArea, reverse=True))
        indices, inserted_points = [], []
        for contour in others:
            index = np.linalg.norm(largest - contour.mean(axis=0), axis=1).argmin()
            start = np.linalg.norm(contour - largest[index], axis=1).argmin()
            connected_contour = [largest[index], *contour[start:], *contour[: start + 1]]
            indices += [index] * len(connected_contour)
            inserted_points += connected_contour
        polygon = np.insert(largest, indices, inserted_points, axis=0) if others else largest
        polygon = np.resize(polygon, (max(len(polygon), 3), 2))  # A pixel or a line repeats points.
        return np.add(polygon, (columns.start, rows.start), dtype=np.int32)

    def encode_rle(self, row: int) -> dict[str, Any]:
        """Return a mask in COCO's compressed, column-major run-length encoding."""
        from faster_coco_eval import mask as rle

        (rows, columns), cropped = self.crop_mask(row)
        height, width = self.image_size
        is_edge = np.diff(cropped, axis=0, prepend=False, append=False)
        # Several times faster than a two-dimensional `np.nonzero`.
        y, x = np.unravel_index(np.flatnonzero(is_edge), is_edge.shape)
        edges, occurrences = np.unique(
            (x + columns.start) * height + y + rows.start, return_counts=True
        )
        # A run that leaves the bottom of one column and enters the top of the next has no edge.
        edges = edges[(occurrences == 1) & (edges < height * width)]
        counts = np.diff(edges, prepend=0, append=height * width).tolist()
        return rle.frPyObjects({"size": [height, width], "counts": counts}, height, width)

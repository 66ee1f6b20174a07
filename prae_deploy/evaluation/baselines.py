"""The greedy methods that CP-Cluster replaces, in plain NumPy, for comparing accuracy."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ..data.boxes import compute_iou
from ..data.detections import Detections
from ..data.oriented_boxes import compute_corners, compute_hulls
from ..spec.settings import Settings


@dataclass(frozen=True)
class GreedyMethod:
    """Output the best box, lower the scores of overlapping boxes of its class, and repeat."""

    iou_threshold: float
    soft: bool = False
    """Multiply a neighbor's score by 1 − IoU (linear Soft-NMS) instead of removing it."""
    friends: bool = False
    """Raise the best box by Eq. 4 before its weaker friends are suppressed (SNMS-WFA)."""
    vote: bool = False


NMS = GreedyMethod(0.65)
BASELINES = {
    "NMS 0.45": GreedyMethod(0.45),
    "NMS 0.65": NMS,
    "NMS 0.65 + vote": GreedyMethod(0.65, vote=True),
    "Soft-NMS": GreedyMethod(0.5, soft=True),
    "SNMS-WFA": GreedyMethod(0.5, soft=True, friends=True),
}


class GreedyNms:
    """Runs greedy methods on one image's candidates, which are in selection order."""

    def __init__(self, candidates: Detections, settings: Settings) -> None:
        self.candidates, self.settings = candidates, settings
        oriented_boxes = candidates.oriented_boxes
        self._is_oriented = oriented_boxes is not None
        self._boxes = candidates.boxes if oriented_boxes is None else oriented_boxes
        # The methods keep mostly the same boxes, so they share the IoUs.
        self._get_neighbors = cache(self._find_neighbors)

    def run_method(self, method: GreedyMethod) -> Detections:
        """The detections that `method` keeps, by decreasing score, in network pixels."""
        settings, remaining_scores = self.settings, self.candidates.scores.copy()
        kept_indices: list[int] = []
        scores = []
        while len(kept_indices) < settings.max_detections and len(remaining_scores):
            index = int(remaining_scores.argmax())
            if (score := remaining_scores[index]) <= settings.score_threshold:
                break
            remaining_scores[index] = 0
            rows, ious = self._get_neighbors(index)
            if method.friends:
                friends = remaining_scores[rows[ious > settings.friend_threshold]]
                friend_count = np.count_nonzero(friends)
                score += friend_count / (friend_count + 1) * (1 - score) * friends.max(initial=0)
            is_suppressed = ious > method.iou_threshold
            remaining_scores[rows[is_suppressed]] *= 1 - ious[is_suppressed] if method.soft else 0
            kept_indices.append(index)
            scores.append(score)

        order = np.argsort(-np.array(scores), kind="stable")
        kept = np.array(kept_indices, np.int64)[order]
        boxes, classes = self._boxes[kept], self.candidates.classes[kept]
        if method.vote:
            boxes = np.array([*map(self._vote_box, kept)], np.float32).reshape(boxes.shape)
        detections = Detections(boxes, np.array(scores, np.float32)[order], classes)
        if self._is_oriented:
            detections.boxes, detections.oriented_boxes = compute_hulls(boxes), boxes
        return detections

    def _find_neighbors(self, index: int) -> tuple[NDArray[np.int64], NDArray[np.floating]]:
        boxes, classes = self.candidates.boxes, self.candidates.classes
        rows = np.flatnonzero((classes == classes[index]) | self.settings.class_agnostic)
        (ious,) = compute_iou(boxes[index : index + 1], boxes.take(rows, axis=0))
        is_overlapping = ious > 0
        rows, ious = rows[is_overlapping], ious[is_overlapping]
        if self._is_oriented:  # Boxes with disjoint hulls are below every method's threshold.
            ious = _compute_prob_iou(self._boxes[index], self._boxes[rows])
        return rows, ious

    def _vote_box(self, index: int) -> NDArray[np.floating]:
        rows, ious = self._get_neighbors(index)
        voters = np.append(rows[(ious > self.settings.vote_threshold) & (rows > index)], index)
        weights, boxes = self.candidates.scores[voters], self._boxes[voters]
        if self._is_oriented:  # Each voter is turned to within 45° of the box.
            turns = np.round((boxes[:, 4] - boxes[-1, 4]) / (np.pi / 2))
            boxes[:, 4] -= turns * (np.pi / 2)
            boxes[:, 2:4] = np.where(turns[:, None] % 2, boxes[:, [3, 2]], boxes[:, 2:4])
        return weights @ boxes / weights.sum()


def _compute_prob_iou(
    box: NDArray[np.floating], others: NDArray[np.floating]
) -> NDArray[np.float64]:
    """One minus the Hellinger distances of the Gaussians of `box` [5] and of `others` [N, 5]."""
    boxes = np.vstack([box, others], dtype=np.float64)
    offsets = compute_corners(boxes) - boxes[:, None, :2]
    covariances = offsets.swapaxes(1, 2) @ offsets / 12
    (xx, xy), (_, yy) = (covariances[0] + covariances[1:]).transpose(1, 2, 0)
    dx, dy = (boxes[1:, :2] - boxes[0, :2]).T
    determinant, areas = np.maximum(xx * yy - xy**2, 1e-30), boxes[:, 2:4].clip(0).prod(axis=1)
    distance = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / (4 * determinant)
    coefficient = np.sqrt(areas[0] * areas[1:] / (36 * determinant)) * np.exp(-distance.clip(0))
    return 1 - np.sqrt((1 - coefficient).clip(0))

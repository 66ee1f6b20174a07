"""Which detections are true positives, by COCO's rules.

COCO's own tools report totals. Calibration needs each detection's match label, and the bootstrap
needs its image index, so matching is done here; the tests compare it with faster-coco-eval.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..data.dataset import GroundTruth
from ..data.detections import Detections
from . import similarity

IouType = Literal["boxes", "masks", "keypoints"]

IOU_THRESHOLDS = tuple(np.linspace(0.5, 0.95, 10).tolist())
LOWEST_IOU = 0.1
ANY_SIZE = (0.0, np.inf)

# A detection's match labels.
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = 0, 1, 2

_SIMILARITIES = {
    "boxes": similarity.compute_box_iou,
    "masks": similarity.compute_mask_iou,
    "keypoints": similarity.compute_keypoint_oks,
}
_MAX_CHUNK_PAIRS = 1 << 21

_DETECTION = [("image", "i4"), ("score", "f4"), ("class", "i4"), ("area", "f4")]
_OBJECT = [("image", "i4"), ("class", "i4"), ("area", "f8"), ("ignored", "?"), ("shared", "?")]
_PAIR = [("detection", "i8"), ("object", "i8"), ("similarity", "f8")]


@dataclass(frozen=True)
class Overlaps:
    """A data set's detections, objects and their similarities: the input of matching.

    Detections are in the order that they were added in: by image, then by decreasing score.
    """

    image_count: int
    detections: NDArray[np.void]
    objects: NDArray[np.void]
    pairs: NDArray[np.void]
    """A detection and an object of its class and image, with their IoU or OKS."""
    labelled_classes: NDArray[np.bool_]
    """For each class, whether its detections can be evaluated."""
    iou_type: IouType

    def get_required_mask(self, sizes: tuple[float, float] = ANY_SIZE) -> NDArray[np.bool_]:
        """A mask of the objects that count towards recall."""
        return ~self.objects["ignored"] & _is_within(self.objects["area"], sizes)

    def replace_scores(self, scores: NDArray[np.number]) -> "Overlaps":
        """With other scores, and so in another order. A detection with score 0 is dropped."""
        order = np.lexsort((-scores, self.detections["image"]))
        order = order[scores[order] > 0]
        detections, new_indices = self.detections[order], np.full(len(scores), -1)
        detections["score"], new_indices[order] = scores[order], range(len(order))
        pairs = self.pairs[new_indices[self.pairs["detection"]] >= 0]
        pairs["detection"] = new_indices[pairs["detection"]]
        return replace(self, detections=detections, pairs=pairs)

    def filter_by_score(self, threshold: float) -> "Overlaps":
        """A copy with only the detections that score above `threshold`."""
        scores = self.detections["score"]
        return self.replace_scores(scores * (scores > threshold))

    def match_detections(
        self, thresholds: Sequence[float] = IOU_THRESHOLDS, sizes: tuple[float, float] = ANY_SIZE
    ) -> NDArray[np.int8]:
        """Match detections with objects.

        Args:
            thresholds: The minimum similarities of a match.
            sizes: The area range, outside which objects and unmatched detections are ignored.

        Returns:
            [thresholds, detections] of FALSE_POSITIVE, TRUE_POSITIVE or IGNORED.
        """
        is_required = self.get_required_mask(sizes)
        detection, target, similarities = (self.pairs[name] for name, _ in _PAIR)
        # A detection prefers a required object, then the most similar, then the last.
        preferred = np.lexsort((-target, -similarities, ~is_required[target], detection))
        detection, target, similarities = (
            detection[preferred],
            target[preferred],
            similarities[preferred],
        )

        is_evaluated = self.labelled_classes[self.detections["class"]] & _is_within(
            self.detections["area"], sizes
        )
        match_labels = np.tile(
            np.where(is_evaluated, FALSE_POSITIVE, IGNORED).astype(np.int8), (len(thresholds), 1)
        )
        for row, threshold in zip(match_labels, thresholds, strict=True):
            is_match = similarities >= threshold
            matched_detections, matched_objects = _assign_objects(
                detection[is_match], target[is_match], self.objects["shared"]
            )
            row[matched_detections] = np.where(is_required[matched_objects], TRUE_POSITIVE, IGNORED)
        return match_labels


def _is_within(areas: NDArray[np.floating], sizes: tuple[float, float]) -> NDArray[np.bool_]:
    return (sizes[0] <= areas) & (areas <= sizes[1])


def _assign_objects(
    detection: NDArray[np.int64], target: NDArray[np.int64], shared: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Assign each detection, by decreasing score, its preferred unmatched object.

    Deferred acceptance computes the same assignment for all images at once: each detection
    proposes to its preferred object, and is rejected if a higher-scoring one proposes to it too.
    """
    best = np.full(len(shared), np.iinfo(np.int64).max)
    while True:
        proposals = np.flatnonzero(np.diff(detection, prepend=-1))
        np.minimum.at(best, target[proposals], detection[proposals])
        is_available = shared[target] | (detection <= best[target])
        if is_available[proposals].all():
            return detection[proposals], target[proposals]
        detection, target = detection[is_available], target[is_available]


@dataclass
class Matcher:
    """Accumulates the `Overlaps` of a data set, without keeping its boxes or masks."""

    labelled_classes: NDArray[np.bool_]
    iou_type: IouType = "boxes"
    _images: list[tuple[NDArray[np.void], ...]] = field(default_factory=list)
    _detections: int = 0
    _objects: int = 0

    def add_image(self, detections: Detections, objects: GroundTruth) -> None:
        """Add one image's `detections`, sorted by decreasing score, and its `objects`."""
        pairs = []
        for detection_indices, object_indices in self._iter_chunks(detections, objects):
            chunk = detections[detection_indices]
            nearby = objects if len(object_indices) == len(objects) else objects[object_indices]
            similarities = _SIMILARITIES[self.iou_type](chunk, nearby)
            rows, columns = np.nonzero(
                (similarities >= LOWEST_IOU) & (chunk.classes[:, None] == nearby.classes)
            )
            ids = (
                detection_indices[rows] + self._detections,
                object_indices[columns] + self._objects,
            )
            pairs.append(_make_records(_PAIR, *ids, similarities[rows, columns]))
        image_pairs = np.concatenate(pairs)
        areas, object_areas = similarity.compute_areas(detections, objects)
        ignored = self.iou_type == "keypoints" and ~similarity.has_keypoints(objects)
        image, shared = len(self._images), objects.crowd | objects.difficult
        self._images.append(
            (
                _make_records(_DETECTION, image, detections.scores, detections.classes, areas),
                _make_records(
                    _OBJECT, image, objects.classes, object_areas, ignored | shared, shared
                ),
                image_pairs[np.argsort(image_pairs["detection"], kind="stable")],
            )
        )
        self._detections += len(detections)
        self._objects += len(objects)

    def _iter_chunks(
        self, detections: Detections, objects: GroundTruth
    ) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
        """Yield the indices of some detections, and of the objects that they may match.

        All pairs of a crowded image would fill gigabytes. Its upright boxes are chunked by their
        top edge, so that a chunk overlaps only a band of the objects.
        """
        step = max(1, _MAX_CHUNK_PAIRS // max(1, len(objects)))
        is_banded = (
            len(detections) > step
            and self.iou_type == "boxes"
            and detections.oriented_boxes is None
        )
        order = np.argsort(detections.boxes[:, 1]) if is_banded else np.arange(len(detections))
        for start in range(0, max(1, len(detections)), step):
            indices, is_nearby = order[start : start + step], np.ones(len(objects), bool)
            if is_banded:
                top, bottom = detections.boxes[indices, 1].min(), detections.boxes[indices, 3].max()
                is_nearby = ~((objects.boxes[:, 3] < top) | (objects.boxes[:, 1] > bottom))
            yield indices, np.flatnonzero(is_nearby)

    def get_overlaps(self) -> Overlaps:
        """The overlaps of all images so far, of which there must be at least one."""
        detections, objects, pairs = (
            np.concatenate(parts, dtype=parts[0].dtype) for parts in zip(*self._images, strict=True)
        )
        return Overlaps(
            len(self._images), detections, objects, pairs, self.labelled_classes, self.iou_type
        )


def _make_records(layout: list[tuple[str, str]], *columns: ArrayLike) -> NDArray[np.void]:
    records = np.empty(np.size(columns[-1]), layout)
    for (name, _), column in zip(layout, columns, strict=True):
        records[name] = column
    return records

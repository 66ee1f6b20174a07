"""COCO's average precision, for the data set as it is and for resamples of its images."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .matching import ANY_SIZE, IGNORED, IOU_THRESHOLDS, TRUE_POSITIVE, Overlaps

AREA_RANGES = {"small": (0.0, 32.0**2), "medium": (32.0**2, 96.0**2), "large": (96.0**2, np.inf)}

_RECALLS = np.linspace(0, 1, 101)
# COCO counts only this many detections of each class in an image.
COCO_MAX_DETECTIONS = {"boxes": 100, "masks": 100, "keypoints": 20}
# Resamples are processed in chunks, to bound memory.
_MAX_CHUNK_SIZE = 1 << 22


def exceeds_coco_limit(overlaps: Overlaps) -> bool:
    """Whether an image has more objects of a class than COCO counts. Then all detections count."""
    objects = overlaps.objects[overlaps.get_required_mask()]
    _, counts = np.unique(
        objects["class"].astype(np.int64) << 32 | objects["image"], return_counts=True
    )
    return int(counts.max(initial=0)) > COCO_MAX_DETECTIONS[overlaps.iou_type]


def compute_average_precision(
    overlaps: Overlaps,
    draws: NDArray[np.integer] | None = None,
    sizes: tuple[float, float] = ANY_SIZE,
    by_objects: bool = False,
) -> NDArray[np.float64]:
    """Compute the mean AP over the classes that have objects.

    Args:
        overlaps: The detections and objects.
        draws: [resamples, images] of each image's multiplicity; by default, one row of ones.
        sizes: The area range of the objects that count.
        by_objects: Weight classes by object count, which lowers the variance, instead of equally.

    Returns:
        [resamples, IoU thresholds], with NaN where no object counts.
    """
    total = np.zeros((1 if draws is None else len(draws), len(IOU_THRESHOLDS)))
    weights = np.zeros_like(total)
    for _, ap, objects in iter_class_precisions(overlaps, draws, sizes):
        weight = objects if by_objects else objects > 0
        total, weights = total + ap * weight, weights + weight
    return np.divide(total, weights, out=np.full_like(total, np.nan), where=weights > 0)


def iter_class_precisions(
    overlaps: Overlaps,
    draws: NDArray[np.integer] | None = None,
    sizes: tuple[float, float] = ANY_SIZE,
) -> Iterator[tuple[int, NDArray[np.float64], NDArray[np.integer]]]:
    """Each class that has objects, its AP [resamples, IoUs] and its objects [resamples, 1]."""
    draws = np.ones((1, overlaps.image_count), np.int32) if draws is None else draws
    match_labels = overlaps.match_detections(sizes=sizes)
    detections, objects = overlaps.detections, overlaps.objects[overlaps.get_required_mask(sizes)]
    ranked = _rank_detections(
        detections,
        len(detections) if exceeds_coco_limit(overlaps) else COCO_MAX_DETECTIONS[overlaps.iou_type],
    )
    ranked_classes = detections["class"][ranked]
    objects = objects[np.argsort(objects["class"], kind="stable")]
    categories = np.unique(objects["class"])
    slices = (
        _slice_by_class(classes, categories) for classes in (ranked_classes, objects["class"])
    )
    for category, ranked_slice, object_slice in zip(categories.tolist(), *slices, strict=True):
        rows = ranked[ranked_slice]
        object_counts = draws[:, objects["image"][object_slice]].sum(axis=1, keepdims=True)
        step, areas = max(1, _MAX_CHUNK_SIZE // max(1, len(rows))), []
        for start in range(0, len(draws), step):
            chunk = slice(start, start + step)
            counts = draws[chunk].take(detections["image"][rows], axis=1)
            areas.append(_integrate_precision(match_labels[:, rows], counts, object_counts[chunk]))
        yield category, np.concatenate(areas), object_counts


def _slice_by_class(classes: NDArray[np.int32], categories: NDArray[np.int32]) -> Iterator[slice]:
    """The slice of each of `categories` in the sorted array `classes`."""
    starts, stops = np.searchsorted(classes, [categories, categories + 1]).tolist()
    return map(slice, starts, stops)


def _rank_detections(detections: NDArray[np.void], max_per_image: int) -> NDArray[np.int64]:
    """The detections that count, by class and then by decreasing score."""
    by_image = np.lexsort((detections["image"], detections["class"]))
    group = detections["class"][by_image].astype(np.int64) << 32 | detections["image"][by_image]
    kept = by_image[np.arange(len(group)) - np.searchsorted(group, group) < max_per_image]
    return kept[np.lexsort((-detections["score"][kept], detections["class"][kept]))]


def _integrate_precision(
    match_labels: NDArray[np.int8], counts: NDArray[np.integer], object_counts: NDArray[np.integer]
) -> NDArray[np.float64]:
    """One class. Precision peaks only at a true positive, so only those are visited."""
    cumulative_counts = counts.cumsum(axis=1, dtype=np.int32)
    areas = np.zeros((len(counts), len(match_labels)))
    for column, labels in enumerate(match_labels):
        matched = np.flatnonzero(labels)
        is_tp, weights = labels[matched] == TRUE_POSITIVE, counts[:, matched]
        tp = weights[:, is_tp].cumsum(axis=1)
        ignored = (weights * (labels[matched] == IGNORED)).cumsum(axis=1)[:, is_tp]
        precision = tp / np.maximum(cumulative_counts[:, matched[is_tp]] - ignored, 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        recall_indices = np.searchsorted(_RECALLS, tp / np.maximum(object_counts, 1), side="right")
        areas[:, column] = (envelope * np.diff(recall_indices, prepend=0)).sum(axis=1) / len(
            _RECALLS
        )
    return areas

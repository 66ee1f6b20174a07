"""Similarities of detections to objects: COCO's IoU of boxes and of masks, and its OKS."""

import numpy as np
from numpy.typing import NDArray

from ..data.boxes import compute_box_areas, compute_iou
from ..data.dataset import GroundTruth, Outline
from ..data.detections import Detections
from ..data.oriented_boxes import compute_polygon_areas, compute_polygon_iou
from ..errors import PraeError

Matrix = NDArray[np.floating]

# COCO's standard deviations for the keypoints of a person.
_PERSON_SIGMAS = (
    np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1e3
)


def compute_box_iou(detections: Detections, objects: GroundTruth) -> Matrix:
    """[detections, objects] of box IoU, in float64.

    An oriented box is compared with an object's polygon. If that has none, its hull is compared.
    """
    ious = compute_iou(detections.boxes.astype(np.float64), objects.boxes, objects.crowd)
    if detections.oriented_boxes is not None:
        columns = has_polygon(objects)
        ious[:, columns] = compute_polygon_iou(
            detections.oriented_boxes, objects.quadrilaterals[columns], objects.crowd[columns]
        )
    return ious


def has_polygon(objects: GroundTruth) -> NDArray[np.bool_]:
    """For each object, whether its label has an oriented box or another polygon."""
    return ~np.isnan(objects.quadrilaterals[:, 0, 0])


def compute_areas(detections: Detections, objects: GroundTruth) -> tuple[Matrix, Matrix]:
    """The areas of the `detections` and of the `objects`, as `compute_box_iou` compares them."""
    if detections.oriented_boxes is None or not (mask := has_polygon(objects)).any():
        return compute_box_areas(detections.boxes), objects.areas
    object_areas = np.where(mask, compute_polygon_areas(objects.quadrilaterals), objects.areas)
    return detections.oriented_boxes[:, 2:4].clip(0).prod(axis=1), object_areas


def encode_rle(outline: Outline, height: int, width: int) -> dict[str, object]:
    """Convert COCO's polygons or run lengths to compressed run lengths.

    Raises:
        PraeError: `outline` is malformed, or does not fit an image of `height` and `width`.
    """
    from faster_coco_eval import mask as rle

    try:
        # Rasterization time is proportional to the polygon's edge lengths.
        if isinstance(outline, dict) or np.abs(np.hstack(outline)).max(initial=0) < 4 * (
            height + width
        ):
            runs = rle.segmToRle(outline, width, height)
            if list(runs["size"]) == [height, width] and rle.area(runs) <= height * width:
                return runs
    except (RuntimeError, ValueError, TypeError, LookupError):
        pass
    raise PraeError(f"a segmentation is not polygons or run lengths of a {width}×{height} image")


def compute_mask_iou(detections: Detections, objects: GroundTruth) -> Matrix:
    """[detections, objects] of mask IoU. An object without an outline fills its box."""
    from faster_coco_eval import mask as rle

    assert detections.lazy_masks is not None
    height, width = detections.lazy_masks.image_size
    true_masks = [
        encode_rle(outline or [[x1, y1, x2, y1, x2, y2, x1, y2]], height, width)
        for outline, (x1, y1, x2, y2) in zip(
            objects.segmentations, objects.boxes.tolist(), strict=True
        )
    ]
    # A mask whose class has no object here can match nothing, and encoding is the slow part.
    rows = np.flatnonzero(np.isin(detections.classes, objects.classes))
    masks = [detections.lazy_masks.encode_rle(row) for row in rows.tolist()]
    result = np.zeros((len(detections), len(objects)))
    if masks:
        result[rows] = rle.iou(masks, true_masks, objects.crowd.astype(int).tolist())
    return result


def has_keypoints(objects: GroundTruth) -> NDArray[np.bool_]:
    """For each object, whether at least one of its keypoints is labelled."""
    return np.array(
        [points is not None and points[:, 2].any() for points in objects.keypoints], bool
    )


def compute_keypoint_oks(detections: Detections, objects: GroundTruth) -> Matrix:
    """[detections, objects] of object keypoint similarity.

    Skeletons other than COCO's person get a sigma of 1/P for each point, as in Ultralytics.

    Raises:
        PraeError: The labels and the detections have different keypoint counts.
    """
    assert detections.keypoints is not None
    points = detections.keypoints[..., :2].astype(np.float64)
    count = points.shape[1]
    sigmas = _PERSON_SIGMAS if count == len(_PERSON_SIGMAS) else np.full(count, 1 / count)
    result = np.zeros((len(detections), len(objects)))
    for column, is_labelled in enumerate(has_keypoints(objects)):
        true_points = objects.keypoints[column]
        if not is_labelled:  # Any pose within a box's size of the box matches it.
            low, high = objects.boxes[column].reshape(2, 2)
            errors = points - points.clip(2 * low - high, 2 * high - low)
            visible = np.ones(count, bool)
        elif len(true_points) == count:
            errors, visible = points - true_points[:, :2], true_points[:, 2] > 0
        else:
            raise PraeError(
                f"the labels have {len(true_points)} keypoints, and the model has {count}"
            )
        scale = 8 * sigmas**2 * (objects.areas[column] + np.spacing(1))
        result[:, column] = np.exp(-(errors**2).sum(axis=2) / scale)[:, visible].mean(axis=1)
    return result

"""Parsing a fused model's output tensors into `Detections` in image pixels."""

import numpy as np
from numpy.typing import NDArray

from ..data.detections import Detections
from ..data.masks import LazyMasks
from ..data.oriented_boxes import compute_hulls
from ..spec import nodes
from ..spec.letterbox import LetterboxTransform
from ..spec.metadata import ModelMetadata
from ..spec.postprocess import PostprocessSpec
from .backends.protocol import Tensors
from .truncation import find_reached_limits


def filter_detections(detections: Detections, spec: PostprocessSpec) -> Detections:
    """Return the detections whose score is above their class's threshold in `spec`."""
    thresholds = np.array(spec.get_score_thresholds(), np.float32)
    return detections[detections.scores > thresholds[detections.classes]]


def find_output_limits(
    detections: Detections, outputs: Tensors, spec: PostprocessSpec
) -> list[str]:
    """Return the limits that truncated `detections`, which were read from `outputs`."""
    has_weak_rows = spec.has_format_1_graph and spec.member_row_threshold > 0
    is_counted = nodes.MEMBER_ROWS in outputs and not has_weak_rows
    row_count = int(outputs[nodes.MEMBER_ROWS][0]) if is_counted else 0
    return find_reached_limits(detections, spec.settings, row_count, spec.member_capacity)


def remove_lossless_limits(
    limits: list[str], detections: Detections, spec: PostprocessSpec
) -> list[str]:
    """Remove `max_candidates` if only duplicates were dropped from a candidate pool.

    Local maxima are selected first, so all of them were kept if there are two candidates for each
    detection.
    """
    is_within_pool = (detections.candidates or 0) <= spec.candidate_pool_size
    is_lossless = is_within_pool and 2 * len(detections) < spec.settings.max_candidates
    return [name for name in limits if name != "max_candidates" or not is_lossless]


def split_batch(outputs: Tensors) -> list[Tensors]:
    """Return each image's slice of `outputs`."""
    return [dict(zip(outputs, rows, strict=True)) for rows in zip(*outputs.values(), strict=False)]


def parse_detections(
    rows: Tensors, transform: LetterboxTransform, metadata: ModelMetadata
) -> Detections:
    """Return the detections in `rows`, one image's outputs, in that image's pixels."""
    is_mapped = metadata.outputs.original_coordinates or bool(metadata.outputs.pixels)
    if metadata.outputs.packed:
        packed = rows[nodes.PACKED]
        valid_rows = packed[packed[:, 4] > 0]
        detections = Detections(
            valid_rows[:, :4].copy(), valid_rows[:, 4].copy(), valid_rows[:, 5].astype(np.int32)
        )
        if metadata.is_oriented:
            detections.oriented_boxes = valid_rows[:, nodes.PACKED_ORIENTED_COLUMNS]
            detections.boxes = compute_hulls(detections.oriented_boxes)
            if is_mapped:
                detections.boxes = detections.boxes.clip(
                    0, np.tile(np.array(transform.image_size[::-1], np.float32), 2)
                )
        elif packed.shape[1] > 6:
            detections.extras = valid_rows[:, 6:]
    else:
        count = rows[nodes.COUNT][0]
        boxes, scores, classes = (rows[name][:count] for name in nodes.DETECTIONS)
        detections = Detections(boxes, scores, classes)
    if nodes.INDICES in rows:
        detections.indices = rows[nodes.INDICES][: len(detections)]
    if nodes.CANDIDATES in rows:
        detections.candidates = int(rows[nodes.CANDIDATES][0])
    if nodes.EXTRAS in rows:
        detections.extras = rows[nodes.EXTRAS][: len(detections)]
    if nodes.ORIENTED_BOXES in rows:
        detections.oriented_boxes = rows[nodes.ORIENTED_BOXES][: len(detections)]
    detections.names = metadata.names
    return map_to_image(detections, transform, metadata, rows.get(nodes.PROTOTYPES), is_mapped)


def map_boxes_to_image[T: Detections](detections: T, transform: LetterboxTransform) -> T:
    """Map the upright and oriented boxes to image pixels in place, and return `detections`."""
    detections.boxes = transform.map_boxes_to_image(detections.boxes)
    if detections.oriented_boxes is not None:
        detections.oriented_boxes = transform.map_oriented_boxes_to_image(detections.oriented_boxes)
    return detections


def map_to_image(
    detections: Detections,
    transform: LetterboxTransform,
    metadata: ModelMetadata,
    prototypes: NDArray[np.floating] | None = None,
    already_mapped: bool = False,
) -> Detections:
    """Map `detections` to image pixels in place, set its keypoints or masks, and return it."""
    if not already_mapped:
        map_boxes_to_image(detections, transform)
    if metadata.keypoint_shape and detections.extras is not None:
        detections.keypoints = points = detections.extras.reshape(
            -1, *metadata.keypoint_shape
        ).copy()
        if not already_mapped:
            points[..., :2] = transform.map_points_to_image(points[..., :2])
    if prototypes is not None and detections.extras is not None:
        detections.lazy_masks = LazyMasks(
            detections.extras,
            prototypes.astype(np.float32, copy=False),
            detections.boxes,
            transform,
            transform.input_size,
        )
    return detections

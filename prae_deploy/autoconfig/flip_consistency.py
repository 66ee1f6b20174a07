"""Scoring a configuration without labels, by the agreement of an image and its downscaled flip."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from ..data.boxes import compute_iou
from ..data.detections import Detections
from ..data.images import Image
from ..errors import PraeError
from ..head_analysis.families import DETR_FAMILY
from ..runtime.arrays.cluster import run_cluster_node
from ..runtime.backends.onnxruntime import Session
from ..runtime.backends.protocol import Tensors
from ..spec.head import Head
from ..spec.letterbox import LetterboxTransform
from ..spec.metadata import Preprocessing
from ..spec.nodes import ClusterNodeSpec
from ..spec.settings import Settings

type View = tuple[Tensors, LetterboxTransform]

_ZOOM = 0.7
# In an input as small as BlazeFace's, a stronger zoom makes most objects too small to detect.
_SMALL_INPUT_ZOOM, _MAX_SMALL_INPUT_SIDE = 0.85, 192
MIN_SCORE = 0.3
_TOP_BOX_SETTINGS = Settings(
    candidate_threshold=MIN_SCORE, score_threshold=MIN_SCORE, max_detections=100
).disable_clustering()
# Boxes that overlap by less count against a configuration.
_CHANCE_IOU = 0.4
# A configuration with keypoints explains channels that the others interpret as classes.
_KEYPOINT_BONUS = 1.5
# Correct configurations reach 0.63 to 0.87, and a wrong cell offset about 0.5.
_MIN_MEAN_IOU = 0.55
_MIN_IMAGE_COUNT = 2


@dataclass(frozen=True)
class FlipConsistency:
    scores: NDArray[np.float64]
    """For each image, Σ score · (best IoU with a box of its class in the other view − 0.4)."""
    weights: NDArray[np.float64]
    """For each image, Σ score."""

    @property
    def total(self) -> float:
        return float(self.scores.sum())

    @property
    def mean_iou(self) -> float:
        return _CHANCE_IOU + self.total / weight if (weight := self.weights.sum()) else 0.0

    @property
    def consistent_image_count(self) -> int:
        return int((self.scores > 0.1).sum())

    def format_summary(self) -> str:
        """Return the values that `is_sufficient` tests, with their minimums."""
        return (
            f"mean IoU {self.mean_iou:.2f}, required {_MIN_MEAN_IOU}; "
            f"consistent images {self.consistent_image_count}, required {_MIN_IMAGE_COUNT}"
        )

    @property
    def is_sufficient(self) -> bool:
        return self.mean_iou > _MIN_MEAN_IOU and self.consistent_image_count >= _MIN_IMAGE_COUNT


def run_view(
    image: Image, session: Session, preprocessing: Preprocessing, is_flipped: bool
) -> View:
    """Return the outputs and the transform for `image`, or for its downscaled horizontal flip."""
    session = session.replace_preprocessing(preprocessing)
    # A DETR that was trained without padding detects little in a padded input.
    is_unpadded = session.metadata.family == DETR_FAMILY.name and preprocessing.resize == "stretch"
    is_small = max(preprocessing.size) <= _MAX_SMALL_INPUT_SIDE
    zoom = (_SMALL_INPUT_ZOOM if is_small else _ZOOM) if is_flipped and not is_unpadded else 1
    transform = LetterboxTransform.from_preprocessing(image.shape, preprocessing, zoom, is_flipped)
    pixels = np.ascontiguousarray(image[:, ::-1]) if is_flipped else image
    return session.run_images([pixels], [transform]), transform


def select_top_boxes(
    head: Head, tensors: Sequence[NDArray[np.floating]], transform: LetterboxTransform
) -> Detections:
    """Return the best candidates in image pixels, or none if most anchors pass the threshold."""
    empty = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    try:
        detections = run_cluster_node(
            [tensor[:1] for tensor in tensors], ClusterNodeSpec(head, _TOP_BOX_SETTINGS)
        )
    except PraeError:  # The scores are not probabilities.
        return empty
    score_tensors = [
        (tensors[level.scores.tensor].shape, level.scores.tensor) for level in head.levels
    ]
    anchor_count = sum(
        prod(shape[1:]) // shape[-1 if head.channels_last[index] else 1]
        for shape, index in score_tensors
    )
    if (detections.candidates or 0) > anchor_count * (0.9 if head.final else 0.5):
        return empty
    if head.keypoint_size and detections.extras is not None:
        points = detections.extras.reshape(
            len(detections), head.num_extras // head.keypoint_size, head.keypoint_size
        )
        detections.scores = detections.scores * _has_plausible_keypoints(
            points[..., :2], detections.boxes
        )
    detections.boxes = transform.map_boxes_to_image(detections.boxes.astype(np.float64), clip=False)
    return detections


def compute_overlaps(first: Detections, second: Detections) -> NDArray[np.float64]:
    """Return the IoU of each pair of boxes, or 0 where their classes differ."""
    overlaps = compute_iou(first.boxes, second.boxes) * (first.classes[:, None] == second.classes)
    return np.nan_to_num(overlaps)


def measure_consistency(
    pairs: Sequence[Sequence[Detections]], has_keypoints: bool
) -> FlipConsistency:
    """Score the agreement of each image's two views in `pairs`."""
    scores, weights = np.zeros((2, len(pairs)))
    for index, (first, second) in enumerate(pairs):
        overlaps = compute_overlaps(first, second)
        for axis, view in ((1, first), (0, second)):
            best = overlaps.max(axis, initial=0)
            scores[index] += view.scores @ (best - _CHANCE_IOU)
            weights[index] += view.scores.sum()
    bonus = _KEYPOINT_BONUS if has_keypoints else 1
    return FlipConsistency(bonus * scores, bonus * weights)


def _has_plausible_keypoints(
    points: NDArray[np.floating], boxes: NDArray[np.floating]
) -> NDArray[np.bool_]:
    """Whether most of each box's keypoints lie inside it, and do not all coincide."""
    low, high = boxes[:, None, :2], boxes[:, None, 2:]
    inside = ((low <= points) & (points <= high)).all(axis=2).mean(axis=1) > 0.5
    return inside & (np.ptp(points, axis=1) > 0.1 * (high - low)[:, 0]).any(axis=1)

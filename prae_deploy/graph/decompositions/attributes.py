"""The node attributes that the bodies read, besides the head's. `spec/nodes.py` writes them."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict


class ClusterAttributes(TypedDict):
    """CpCluster's attributes. Flags are 0 or 1, and released files may lack the optional keys."""

    candidate_threshold: float
    score_threshold: float
    iou_threshold: float
    iou_step: float
    friend_threshold: float
    vote_threshold: float
    alphas: Sequence[float]
    max_suppressions: int
    max_candidates: int
    max_detections: int
    multi_label: int
    class_agnostic: int
    has_thresholds: int
    has_class_thresholds: int
    raise_scores: NotRequired[int]
    describes_clusters: NotRequired[int]
    candidate_pool_size: NotRequired[int]


class MergeAttributes(TypedDict):
    """PNms's attributes."""

    weighted: int
    iou_threshold: float
    score_threshold: float
    max_detections: int
    has_thresholds: int
    weighs_boxes: NotRequired[int]

"""The contract of the two custom nodes, and the names of a fused model's inputs and outputs.

CpCluster
    inputs   the head's tensors;
             then float32 [3] (candidate, score and IoU threshold) if `has_thresholds`, which
             replaces the three attributes;
             then float32 [2, C] (candidate and score thresholds) if `has_class_thresholds`, which
             a candidate, once its class is chosen, and a detection must pass as well
    outputs  the fields of `PaddedDetections`; `extras` only if the head has any, or with
             `describes_clusters`, which adds three values to each row: see `Support` in messages.h.
             For an oriented head, `extras` begins with cx, cy, w, h and the angle of the oriented
             box, and `boxes` holds its upright hull

PNms
    inputs   boxes float32 [B, M, N, 4], scores float32 [B, M, N] (0 in unused rows) and classes
             int32 [B, M, N] of M members; member weights float32 [C, M];
             then float32 [1] (score threshold) if `has_thresholds`
    outputs  the first five fields of `PaddedDetections`; `indices` is m·N + n of each
             group's best box
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .head import Head
from .options import list_options
from .settings import MergeMethod, MergeSettings, Settings

type Attributes = dict[str, int | float | list[int] | list[float]]

# ONNX Runtime's TensorRT provider looks for plugins in this domain only.
DOMAIN = "trt.plugins"
CP_CLUSTER = "CpCluster"
P_NMS = "PNms"

SCORE_THRESHOLD_INPUT, IOU_THRESHOLD_INPUT = "score_threshold", "iou_threshold"
IMAGE_SIZES = "image_sizes"
ADDED_INPUTS = SCORE_THRESHOLD_INPUT, IOU_THRESHOLD_INPUT, IMAGE_SIZES
COUNT = "num_dets"
DETECTIONS = BOXES, SCORES, CLASSES = "det_boxes", "det_scores", "det_classes"
PACKED, INDICES, EXTRAS, PROTOTYPES = "detections", "det_indices", "det_extras", "prototypes"
ORIENTED_BOXES = "det_oriented_boxes"
PACKED_ORIENTED_COLUMNS = [0, 1, 2, 3, 6]
"""In a packed row, the angle follows the score and the class."""
# These stay in the graph even where they are not outputs, so that truncation can be detected. The
# second is the highest row count of any CpCluster node whose rows later nodes filter.
COUNTS = CANDIDATES, MEMBER_ROWS = "num_candidates", "num_member_dets"
CLUSTER_VALUES, SUPPORT_IOU = 3, 0.5
MAX_MERGED_BOXES = 65_536


class PaddedDetections(NamedTuple):
    """A batch of detections with fixed shapes, as arrays or graph values. Unused rows are zero."""

    count: Any
    """int32 [B, 1]"""
    boxes: Any
    """float32 [B, K, 4]"""
    scores: Any
    """float32 [B, K]"""
    classes: Any
    """int32 [B, K]"""
    indices: Any = None
    """int32 [B, K]"""
    candidates: Any = None
    """int32 [B, 1], counted before truncation to `max_candidates`"""
    extras: Any = None
    """float32 [B, K, E]; for an oriented head, cx, cy, w, h and the angle in radians"""


@dataclass(frozen=True)
class ClusterNodeSpec:
    """The parameters of one CpCluster node."""

    head: Head
    settings: Settings
    """Classes are indices of `head`, and score thresholds apply to the node's own output."""
    has_fixed_candidate_threshold: bool = False
    """Otherwise a lower class threshold or run-time threshold lowers the candidate threshold."""
    describes_clusters: bool = False
    candidate_pool_size: int = 0
    """If above `max_candidates`, the static decomposition selects its candidates from this many,
    local maxima first. Every other form clusters them all."""

    @cached_property
    def class_thresholds(self) -> NDArray[np.float32] | None:
        """The node's [2, C] input, or None if all classes have the same thresholds."""
        settings, num_classes = self.settings, self.head.num_classes
        if settings.classes is None and not settings.class_thresholds:
            return None
        table = np.empty((2, num_classes), np.float32)
        table[0], table[1] = settings.candidate_threshold, settings.score_threshold
        for index, threshold in settings.class_thresholds:
            table[1, int(index)] = threshold
            if not self.has_fixed_candidate_threshold:
                table[0, int(index)] = min(settings.candidate_threshold, threshold)
        if settings.classes is not None:
            table[:, np.setdiff1d(range(num_classes), settings.classes)] = 1
        return table

    def get_attributes(
        self, has_runtime_thresholds: bool = False, is_lowered_later: bool = False
    ) -> Attributes:
        """All attributes of the node, including the head's.

        Args:
            has_runtime_thresholds: Whether the node has the thresholds as an input.
            is_lowered_later: Whether the node is for a graph whose target is still open.
        """
        settings = self.settings.disable_clustering() if self.head.final else self.settings
        candidate_threshold, score_threshold = (
            (settings.candidate_threshold, settings.score_threshold)
            if self.class_thresholds is None
            else self.class_thresholds.min(axis=1).tolist()
        )
        names = (
            option.name for option in list_options(Settings) if option.metadata["is_attribute"]
        )
        attributes = {name: getattr(settings, name) for name in names} | {
            "candidate_threshold": candidate_threshold,
            "score_threshold": score_threshold,
            "alphas": settings.alphas_by_iteration,
            # No IoU is above 1, so that disables the vote.
            "vote_threshold": settings.vote_threshold if settings.vote else 1.0,
            "has_thresholds": has_runtime_thresholds,
            "has_class_thresholds": self.class_thresholds is not None,
            "describes_clusters": self.describes_clusters,
        }
        if self.candidate_pool_size > settings.max_candidates:
            name = "candidate_pool_size" if is_lowered_later else "max_candidates"
            attributes[name] = self.candidate_pool_size
        return self.head.to_attributes() | {
            name: int(value) if isinstance(value, bool) else value
            for name, value in attributes.items()
        }


@dataclass(frozen=True)
class MergeNodeSpec:
    """The parameters of a PNms node, apart from its output limits."""

    method: MergeMethod
    iou_threshold: float
    weighs_boxes: bool = False
    """Boxes are averaged with the weights (w·s)², not s²."""
    masks_zero_weights: bool = True
    """Detections with weight 0 get score 0 before the node, which skips them. Not in format 1."""

    @classmethod
    def from_options(cls, options: MergeSettings) -> Self:
        threshold, default = options.merge_threshold, 0.65 if options.merge == "weighted" else 0.7
        return cls(options.merge, default if threshold is None else threshold)

    def get_attributes(
        self, score_threshold: float, max_detections: int, has_runtime_threshold: bool = False
    ) -> Attributes:
        """All attributes of the node."""
        return {
            "weighted": int(self.method == "weighted"),
            "iou_threshold": self.iou_threshold,
            "score_threshold": float(score_threshold),
            "max_detections": max_detections,
            "has_thresholds": int(has_runtime_threshold),
            "weighs_boxes": int(self.weighs_boxes),
        }

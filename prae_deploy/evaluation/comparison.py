"""Baseline methods, applied to the same network outputs as the evaluated method."""

import warnings
from collections.abc import Sequence

import numpy as np

from ..data.boxes import compute_box_areas
from ..data.detections import Detections
from ..data.formats.results import EMPTY_DETECTIONS
from ..errors import import_optional
from ..runtime.pipeline import NetworkOutputs
from ..spec.postprocess import PostprocessSpec
from .baselines import BASELINES, NMS, GreedyNms

FUSION_IOU = 0.7
FUSIONS = {"WBF": "weighted_boxes_fusion", "NMW": "non_maximum_weighted"}


def run_baselines(outputs: NetworkOutputs, spec: PostprocessSpec) -> dict[str, Detections]:
    """Post-process one image's `outputs` with each baseline, at the settings of `spec`.

    Returns:
        Detections in image pixels, by method name: the greedy methods for a single detector, and
        each member, WBF and NMW for an ensemble.

    Raises:
        MissingExtraError: `spec` is an ensemble, and `ensemble-boxes` is not installed.
    """
    spec = spec.drop_calibration()
    settings = spec.settings
    if not spec.is_ensemble:
        greedy = GreedyNms(outputs.select_candidates(spec), settings)
        return {
            name: outputs.map_to_image(greedy.run_method(method))
            for name, method in BASELINES.items()
        }
    by_method, after_nms = {}, []
    for index, member in enumerate(spec.members):
        by_method[member.name] = outputs.map_to_image(outputs.cluster_member(spec, index))
        greedy = GreedyNms(outputs.select_candidates(spec, index), settings)
        after_nms.append(outputs.map_to_image(greedy.run_method(NMS)))
    return by_method | {
        name: fuse_boxes(name, after_nms, settings.max_detections) for name in FUSIONS
    }


def fuse_boxes(method: str, members: Sequence[Detections], max_detections: int) -> Detections:
    """Merge detections with `ensemble-boxes`, with equal weights.

    Args:
        method: A key of `FUSIONS`.
        members: Each member's detections, clipped to the image.
        max_detections: The maximum length of the result.

    Raises:
        MissingExtraError: `ensemble-boxes` is not installed.
    """
    function = getattr(import_optional("ensemble_boxes", "comparing an ensemble"), FUSIONS[method])
    if not any(compute_box_areas(member.boxes).any() for member in members):
        return EMPTY_DETECTIONS
    # ensemble-boxes requires coordinates from 0 to 1.
    max_coordinate = max(member.boxes.max(initial=0) for member in members)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Zero area box")
        columns = function(
            [member.boxes / max_coordinate for member in members],
            [member.scores for member in members],
            [member.classes for member in members],
            iou_thr=FUSION_IOU,
        )
    boxes, scores, classes = (column[:max_detections] for column in columns)
    return Detections(
        (boxes * max_coordinate).astype(np.float32),
        scores.astype(np.float32),
        classes.astype(np.int32),
    )

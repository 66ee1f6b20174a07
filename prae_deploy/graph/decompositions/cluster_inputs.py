"""Reading a CpCluster node's inputs, up to the selection of its candidates."""

from collections.abc import Sequence
from typing import NamedTuple

from ...spec.head import Head
from ..builder import Tensor
from .attributes import ClusterAttributes
from .head import HeadDecoder
from .selection import Candidates, select_candidates


class ClusterInputs(NamedTuple):
    reader: HeadDecoder
    candidates: Candidates
    score_thresholds: Tensor
    """[B,N]: the threshold of each candidate's class."""
    theta: Tensor
    """The IoU threshold of the first iteration."""


def read_cluster_inputs(
    attributes: ClusterAttributes, inputs: Sequence[Tensor], is_static: bool
) -> ClusterInputs:
    """Select the candidates. `spec/nodes.py` documents `inputs`."""
    builder, head = inputs[0].builder, Head.from_attributes(attributes)
    reader = HeadDecoder(head, inputs[: len(head.channels_last)])
    optional_inputs = list(inputs[len(head.channels_last) :])
    static_thresholds = [
        float(attributes["candidate_threshold"]),
        float(attributes["score_threshold"]),
        float(attributes["iou_threshold"]),
    ]
    thresholds = (
        optional_inputs.pop(0)
        if attributes["has_thresholds"]
        else builder.to_tensor(static_thresholds)
    )
    candidate_threshold, score_threshold, theta = (
        builder.Gather(thresholds, index) for index in range(3)
    )
    class_thresholds = optional_inputs.pop(0) if attributes["has_class_thresholds"] else None

    class_candidate_thresholds = (
        None if class_thresholds is None else builder.Gather(class_thresholds, 0)
    )
    candidates = select_candidates(
        reader, attributes, candidate_threshold, class_candidate_thresholds, theta, is_static
    )
    if class_thresholds is None:
        score_thresholds = builder.Expand(score_threshold, builder.Shape(candidates.scores))
    else:
        score_thresholds = builder.Gather(
            builder.Max(builder.Gather(class_thresholds, 1), score_threshold), candidates.classes
        )
    return ClusterInputs(reader, candidates, score_thresholds, theta)

"""The first CpCluster node of a tiled model, which only selects each view's candidates."""

from collections.abc import Sequence

from ...spec.nodes import PaddedDetections
from ..builder import FLOAT, INT32, INT64, Tensor
from .attributes import ClusterAttributes
from .cluster_inputs import read_cluster_inputs
from .loops import DecompositionMode
from .outputs import finalize_rows
from .tensor_ops import (
    get_dimension,
)


def decompose_view_selection(
    attributes: ClusterAttributes, inputs: Sequence[Tensor], mode: DecompositionMode
) -> PaddedDetections:
    """Trace a node that outputs all of its candidates unchanged."""
    is_static = mode == DecompositionMode.STATIC
    reader, candidates, _, _ = read_cluster_inputs(attributes, inputs, is_static)
    builder, (boxes, scores, classes, anchors, count) = reader.builder, candidates
    if not is_static:
        padding = [attributes["max_detections"]] - get_dimension(scores, 1)
        pads = builder.Concat([0, 0, 0], padding, axis=0)
        boxes = builder.Pad(boxes, builder.Concat([0], pads, [0], axis=0))
        scores, classes, anchors = (
            builder.Pad(column.cast(FLOAT), pads) for column in (scores, classes, anchors)
        )
    boxes, extras = reader.split_outputs(boxes, anchors.cast(INT64))
    rows = PaddedDetections(None, boxes, scores, classes, anchors, count.cast(INT32), extras)
    return finalize_rows(rows, 0)

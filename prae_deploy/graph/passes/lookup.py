"""Adding a calibration table as standard nodes that TensorRT supports."""

import numpy as np
from numpy.typing import ArrayLike

from ...spec.nodes import PaddedDetections
from ...spec.postprocess import PostprocessSpec
from ..builder import FLOAT, INT32, GraphBuilder, Operand, Tensor
from ..decompositions.tensor_ops import gather_elements
from .inputs import merge_runtime_threshold


def calibrate_scores(builder: GraphBuilder, rows: PaddedDetections, knots: ArrayLike) -> Tensor:
    """Interpolate the scores of `rows` linearly. Appends nodes to the graph of `builder`.

    Args:
        builder: Of the graph that holds `rows`.
        rows: The detections.
        knots: [N, 2] of raw and calibrated scores. A repeated raw score is a discontinuity.

    Returns:
        The calibrated scores, [B, K]. Unused rows stay zero.
    """
    knots = np.asarray(knots, np.float64)
    steps = np.diff(knots, axis=0)
    is_segment = steps[:, 0] > 0
    starts, values = knots[:-1][is_segment].T
    slopes = steps[is_segment, 1] / steps[is_segment, 0]

    # The segment index is the last index minus the number of segments that start above the score.
    above = (rows.scores.unsqueeze(2) < starts).cast(FLOAT)
    segment = (len(starts) - 1.0 - builder.ReduceSum(above, axes=[2], keepdims=0)).cast(INT32)
    start, value, slope = (builder.Gather(column, segment) for column in (starts, values, slopes))
    calibrated = builder.Clip(value + slope * (rows.scores - start), 0.0, 1.0)
    return builder.Where(rows.scores > 0.0, calibrated, 0.0)


def apply_thresholds(
    builder: GraphBuilder,
    rows: PaddedDetections,
    spec: PostprocessSpec,
    num_extras: int,
    threshold: Tensor | None,
) -> PaddedDetections:
    """Filter, sort and count `rows`. Appends nodes to the graph of `builder`.

    Args:
        builder: Of the graph that holds `rows`.
        rows: In any order, with at least `max_detections` rows.
        spec: Gives the score thresholds and `max_detections`.
        num_extras: The width of `rows.extras`.
        threshold: float32 [1]. It replaces the score threshold of classes without an override.

    Returns:
        The top `max_detections` rows by descending score. Rows that do not pass are zero.
    """
    settings = spec.settings
    row_threshold: Operand = float(settings.score_threshold) if threshold is None else threshold
    if settings.class_thresholds:
        per_class = np.array(spec.get_score_thresholds(), np.float32)
        table = (
            per_class
            if threshold is None
            else merge_runtime_threshold(settings, per_class, threshold)
        )
        row_threshold = builder.Gather(table, rows.classes)
    scores = builder.Where(rows.scores > row_threshold, rows.scores, 0.0)
    scores, order = builder.add_node("TopK", scores, [settings.max_detections], axis=1, outputs=2)
    is_used = scores > 0.0

    def gather_integers(column: Tensor) -> Tensor:
        return builder.Where(is_used, gather_elements(column, order), np.int32(0))

    def gather_vectors(column: Tensor, width: int) -> Tensor:
        return builder.Where(is_used.unsqueeze(2), gather_elements(column, order, width), 0.0)

    return rows._replace(
        count=builder.ReduceSum(is_used.cast(INT32), axes=[1], keepdims=1),
        boxes=gather_vectors(rows.boxes, 4),
        scores=scores,
        classes=gather_integers(rows.classes),
        indices=rows.indices and gather_integers(rows.indices),
        extras=rows.extras and gather_vectors(rows.extras, num_extras),
    )

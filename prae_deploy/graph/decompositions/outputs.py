"""The last step of both nodes: the outputs' types and sizes, and zeros in unused rows."""

import numpy as np

from ...spec.nodes import PaddedDetections
from ..builder import INT32, Tensor
from .tensor_ops import pad_rows, reduce_sum, to_mask


def finalize_rows(rows: PaddedDetections, padding_count: int) -> PaddedDetections:
    """Count the rows whose score is above 0, zero the others and append `padding_count` rows."""
    builder, is_used = rows.scores.builder, rows.scores > 0.0

    def finalize_floats(values: Tensor) -> Tensor:
        return pad_rows(builder.Where(is_used.unsqueeze(2), values, 0.0), padding_count, rank=3)

    def finalize_integers(values: Tensor) -> Tensor:
        return pad_rows(values.cast(INT32) * is_used.cast(INT32), padding_count, value=np.int32(0))

    return rows._replace(
        count=reduce_sum(to_mask(is_used), 1, keepdims=True).cast(INT32),
        boxes=finalize_floats(rows.boxes),
        scores=pad_rows(rows.scores, padding_count),
        classes=finalize_integers(rows.classes),
        indices=finalize_integers(rows.indices),
        extras=None if rows.extras is None else finalize_floats(rows.extras),
    )

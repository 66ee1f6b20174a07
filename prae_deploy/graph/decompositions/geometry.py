"""Pairwise box operations that both nodes use. Matrices are [B,N,N]."""

from collections.abc import Callable

from ..builder import INT32, Tensor
from .tensor_ops import broadcast_pairs, get_column, is_finite, make_indices, reduce_sum, to_mask


def compute_iou(
    boxes: Tensor,
    classes: Tensor | None,
    pair: Callable[[Tensor], tuple[Tensor, Tensor]] = broadcast_pairs,
) -> Tensor:
    """IoU of finite `boxes` [B,N,4], and 0 between different `classes`.

    `pair` turns a [B,N] tensor into the two operands to compare: by default, every pair.
    """
    builder = boxes.builder
    x1, y1, x2, y2 = (get_column(boxes, coordinate) for coordinate in range(4))
    area = (x2 - x1) * (y2 - y1)
    # Invalid boxes overlap nothing. Zeroing them here avoids a NaN check on the matrix.
    is_valid = (x1 < x2) & is_finite(area) & (area > 0.0)
    x1, y1, x2, y2 = (coordinate * to_mask(is_valid) for coordinate in (x1, y1, x2, y2))
    area = builder.Where(is_valid, area, 1.0)

    def intersect_intervals(low: Tensor, high: Tensor) -> Tensor:
        return builder.Relu(builder.Min(*pair(high)) - builder.Max(*pair(low)))

    intersection = intersect_intervals(x1, x2) * intersect_intervals(y1, y2)
    iou = intersection / (builder.Add(*pair(area)) - intersection)
    return iou if classes is None else iou * to_mask(builder.Equal(*pair(classes.cast(INT32))))


def mask_earlier(x: Tensor) -> Tensor:
    """Whether j comes before i."""
    return x.builder.Greater(*broadcast_pairs(make_indices(x, 1).unsqueeze(0)))


def mask_stronger(scores: Tensor, tie_breaker: Tensor) -> Tensor:
    """Whether j has a higher score than i."""
    row_scores, column_scores = broadcast_pairs(scores)
    return (row_scores < column_scores) | (
        scores.builder.Equal(row_scores, column_scores) & tie_breaker
    )


def compute_weighted_means(members: Tensor, weights: Tensor, boxes: Tensor) -> Tensor:
    """For each row of the mask `members`, the mean of its boxes. With none, the row's own box."""
    builder, weights = boxes.builder, weights.unsqueeze(2)
    terms = builder.Concat(boxes * weights, weights, axis=2)
    # A GPU rounds MatMul's operands to 11 bits, so each term goes in as two (Veltkamp's split).
    bounded = builder.Clip(terms, -1e30, 1e30)
    # This product is exact. With the factor 2**13 + 1, a fused multiply-add would skip the
    # rounding that the split depends on.
    scaled = bounded * 2.0**13 + bounded
    high = scaled - (scaled - bounded)
    parts = builder.MatMul(members, builder.Concat(high, terms - high, axis=2))
    sums = reduce_sum(parts.reshape(0, 0, 2, 5), 2)
    weight = sums.slice(2, 4, 5)
    return builder.Where(weight > 0.0, sums.slice(2, 0, 4) / weight, boxes)

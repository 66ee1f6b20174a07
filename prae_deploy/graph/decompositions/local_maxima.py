"""Ranking local score maxima first, so that a fixed limit drops duplicates before objects.

A detector gives about ten candidates per object, so a cut by score alone drops the weak objects
and keeps every duplicate of the strong ones. Neighbours are found by a spatial hash of the decoded
boxes. That needs no anchor grid, so it serves every head layout, and its cost is linear.
"""

import math

from ...spec.head import ORIENTED_BOX_SIZE
from ..builder import FLOAT, Tensor
from .geometry import compute_iou
from .oriented import compute_hulls, compute_prob_iou
from .tensor_ops import apply_top_k, gather_elements, get_column, reduce_sum, to_mask

# The IoU above which a candidate is a duplicate, unless `iou_threshold` is higher.
DUPLICATE_IOU = 0.6
# How many stronger candidates of its hash bucket each candidate is compared with.
WINDOW_SIZE = 8
# Exceeds every pool size, and its square is exact in float32.
BUCKET_COUNT = 4096.0


def select_local_maxima_first(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    iou_threshold: Tensor,
    pool_size: int,
    limit: int,
    is_oriented: bool,
) -> Tensor:
    """Select the candidates with the fewest stronger duplicates; ties go to the higher score.

    Args:
        boxes: Finite xyxy [B,pool_size,4], by descending score.
        scores: [B,pool_size], 0 in unused rows.
        classes: [B,pool_size], or None if boxes of different classes suppress each other.
        iou_threshold: The scalar θ of the first iteration.
        pool_size: The number of rows, at most `BUCKET_COUNT`.
        limit: The number of rows to select, at most `pool_size`.
        is_oriented: Whether `boxes` are oriented boxes [B,pool_size,5] instead.

    Returns:
        Row indices [B,limit]. Unused rows are selected last.
    """
    builder = boxes.builder
    buckets = _hash_boxes(compute_hulls(boxes) if is_oriented else boxes, classes)
    sort_keys = buckets * BUCKET_COUNT + builder.Range(0, pool_size, 1).cast(FLOAT)
    sort_keys, order = apply_top_k(sort_keys, pool_size)  # Within a bucket, by ascending score.
    ranks = order.cast(FLOAT)

    def pair_with_window(x: Tensor) -> tuple[Tensor, Tensor]:
        """[B,N] as [B,1,N], and the entries that follow each one cyclically, [B,WINDOW_SIZE,N]."""
        row = x.unsqueeze(1)
        cycle = builder.Concat(*[row] * (2 + WINDOW_SIZE // pool_size), axis=2)
        shifted = [cycle.slice(2, n, n + pool_size) for n in range(1, WINDOW_SIZE + 1)]
        return row, builder.Concat(*shifted, axis=1)

    sorted_classes = None if classes is None else gather_elements(classes, order)
    compute_overlap, size = (
        (compute_prob_iou, ORIENTED_BOX_SIZE) if is_oriented else (compute_iou, 4)
    )
    iou = compute_overlap(gather_elements(boxes, order, size), sorted_classes, pair_with_window)
    own_keys, other_keys = pair_with_window(sort_keys)
    bucket_starts = (sort_keys - ranks).unsqueeze(1)
    precedes_in_bucket = (other_keys < own_keys) & ~(other_keys < bucket_starts)
    is_duplicate = (iou > builder.Max(iou_threshold, DUPLICATE_IOU)) & precedes_in_bucket
    duplicate_counts = reduce_sum(to_mask(is_duplicate), 1)
    tiers = builder.Where(gather_elements(scores, order) > 0.0, duplicate_counts, WINDOW_SIZE + 1.0)
    return gather_elements(order, apply_top_k(builder.Neg(tiers * BUCKET_COUNT + ranks), limit)[1])


def _hash_boxes(boxes: Tensor, classes: Tensor | None) -> Tensor:
    """Each box's bucket [B,N], from its class and its centre's cell on a grid for its size."""
    builder = boxes.builder
    bounded = builder.Clip(boxes, -1e9, 1e9)  # No sort key may be NaN.
    x1, y1, x2, y2 = (get_column(bounded, index) for index in range(4))
    level = builder.Floor(builder.Log(builder.Max((x2 - x1) + (y2 - y1), 1e-6)) / math.log(2))
    cell_size = builder.Exp(level * math.log(2))
    cell_x, cell_y = (builder.Floor(summed * 0.5 / cell_size) for summed in (x1 + x2, y1 + y2))
    code = cell_x + cell_y * 67.0 + level * 1009.0
    if classes is not None:
        code += classes.cast(FLOAT) * 211.0
    return code - builder.Floor(code / BUCKET_COUNT) * BUCKET_COUNT

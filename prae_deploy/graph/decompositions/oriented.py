"""The geometry of oriented boxes [B,N,5], as in `plugins/core/oriented.h`."""

import math
from collections.abc import Callable

from ..builder import INT32, Tensor
from .geometry import compute_weighted_means
from .tensor_ops import broadcast_pairs, get_column, reduce_max, reduce_sum, to_mask

# Within these bounds, no product of four sides overflows or underflows.
MIN_SIDE, MAX_MAGNITUDE = 1e-6, 1e9
# Boxes with a lower Bhattacharyya coefficient do not overlap.
MIN_COEFFICIENT = 1e-7
QUARTER_TURN = math.pi / 2


def compute_prob_iou(
    boxes: Tensor,
    classes: Tensor | None,
    pair: Callable[[Tensor], tuple[Tensor, Tensor]] = broadcast_pairs,
) -> Tensor:
    """ProbIoU, with the arguments of `compute_iou`."""
    builder = boxes.builder
    (x, y, width, height, angle), is_valid = _split_valid_columns(boxes)
    (cos_i, cos_j), (sin_i, sin_j) = pair(builder.Cos(angle)), pair(builder.Sin(angle))
    (width_i, width_j), (height_i, height_j) = pair(width), pair(height)
    dx, dy = builder.Sub(*pair(x)), builder.Sub(*pair(y))

    def square(value: Tensor) -> Tensor:
        return value * value

    def weigh_offset(width: Tensor, height: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        along = dx * (cos * height) + dy * (sin * height)
        return square(along) + square(dy * (cos * width) - dx * (sin * width))

    area = width * height
    area_product = builder.Mul(*pair(area * 2.0))
    mismatch = (
        square(builder.Sub(*pair(area)))
        + square((cos_i * cos_j + sin_i * sin_j) * (width_i * height_j - height_i * width_j))
        + square((sin_i * cos_j - cos_i * sin_j) * (width_i * width_j - height_i * height_j))
    )
    determinant = area_product + mismatch
    offset = weigh_offset(width_i, height_i, cos_i, sin_i)
    offset += weigh_offset(width_j, height_j, cos_j, sin_j)
    # The bound changes no result. It avoids subnormal numbers, which are slow.
    distance = builder.Min(offset / determinant, 6.0) * 3.0
    similarity = area_product / determinant
    coefficient = builder.Sqrt(similarity) * builder.Exp(builder.Neg(distance))
    # 1 - coefficient², without cancellation: 1 - exp(-2d) = tanh(d)·(1 + exp(-2d)).
    remainder = mismatch / determinant + builder.Tanh(distance) * (similarity + square(coefficient))
    overlap = coefficient / (builder.Sqrt(remainder / (coefficient + 1.0)) + 1.0)
    is_related = builder.And(*pair(is_valid)) & (coefficient > MIN_COEFFICIENT)
    if classes is not None:
        is_related &= builder.Equal(*pair(classes.cast(INT32)))
    return overlap * to_mask(is_related)


def compute_oriented_means(members: Tensor, weights: Tensor, boxes: Tensor) -> Tensor:
    """As `compute_weighted_means`, after turning each member to within 45° of the row's box."""
    builder = boxes.builder
    (_, _, width, height, angle), _ = _split_valid_columns(boxes)
    pair_weights = members * weights.unsqueeze(1)
    total_weight = builder.Max(reduce_sum(pair_weights, 2, keepdims=True), 1e-37)

    def average(values: Tensor) -> Tensor:
        return reduce_sum(pair_weights * values, 2, keepdims=True) / total_weight

    own_angle, member_angle = broadcast_pairs(angle)
    rotation, is_swapped = remove_quarter_turns(member_angle - own_angle)
    exchanged = average(is_swapped * (height - width).unsqueeze(1))
    means = compute_weighted_means(members, weights, boxes.slice(2, 0, 4))
    return builder.Concat(
        means.slice(2, 0, 2),
        means.slice(2, 2, 3) + exchanged,
        means.slice(2, 3, 4) - exchanged,
        boxes.slice(2, 4, 5) + average(rotation),
        axis=2,
    )


def remove_quarter_turns(angles: Tensor) -> tuple[Tensor, Tensor]:
    """Return `angles` reduced to within 45°, and 1.0 where that swaps a box's sides, else 0.0."""
    turns = angles.builder.Round(angles * (1 / QUARTER_TURN))
    return angles - turns * QUARTER_TURN, turns - angles.builder.Floor(turns * 0.5) * 2.0


def compute_hulls(boxes: Tensor) -> Tensor:
    """The smallest upright boxes that contain `boxes`, as xyxy [B,N,4]."""
    builder, center = boxes.builder, boxes.slice(2, 0, 2)
    half_sides, angle = boxes.slice(2, 2, 4) * 0.5, boxes.slice(2, 4, 5)
    swapped_sides = builder.Gather(half_sides, [1, 0], axis=2)
    half = builder.Abs(half_sides * builder.Cos(angle))
    half += builder.Abs(swapped_sides * builder.Sin(angle))
    return builder.Concat(center - half, center + half, axis=2)


def _split_valid_columns(boxes: Tensor) -> tuple[list[Tensor], Tensor]:
    """The five columns, with 1 for the boxes that overlap nothing, and a mask of the others."""
    builder = boxes.builder
    is_valid = builder.Min(get_column(boxes, 2), get_column(boxes, 3)) > MIN_SIDE
    is_valid &= reduce_max(builder.Abs(boxes), 2) < MAX_MAGNITUDE
    bounded = builder.Where(is_valid.unsqueeze(2), boxes, 1.0)
    return [get_column(bounded, index) for index in range(5)], is_valid

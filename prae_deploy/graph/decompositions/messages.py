"""One iteration of CP-Cluster's Algorithm 1, on [B,R,S] matrices: row i receives from column j."""

from collections.abc import Sequence
from typing import NamedTuple

from ..builder import Tensor
from .attributes import ClusterAttributes
from .tensor_ops import reduce_max, reduce_sum, to_mask


class BoxPairs(NamedTuple):
    """Each field is [B,R,S], or broadcasts to it."""

    overlap: Tensor
    is_earlier: Tensor
    """Whether j is before i in the selection order."""
    is_friend: Tensor
    """Whether j is another box, above the friend threshold."""


def update_scores(
    p_i: Tensor,
    p_j: Tensor,
    pairs: BoxPairs,
    previous_picks: Sequence[Tensor],
    theta: Tensor,
    attributes: ClusterAttributes,
) -> tuple[Tensor, Tensor]:
    """Run the iteration that follows those of `previous_picks`.

    Args:
        p_i: The receivers' scores, [B,R,1].
        p_j: The senders' scores, [B,1,S]. Senders must be in selection order.
        pairs: The geometry.
        previous_picks: For each earlier iteration, whether j suppressed i.
        theta: This iteration's IoU threshold.
        attributes: The node's.

    Returns:
        The new scores [B,R], and the column of each suppressor or -1, [B,R,1].
    """
    builder, zeta, iteration = p_i.builder, attributes["max_suppressions"], len(previous_picks)
    overlap, alpha, p = pairs.overlap, attributes["alphas"][iteration], p_i.reshape(0, -1)
    is_stronger = pairs.is_earlier
    if iteration:
        is_stronger = (p_i < p_j) | (builder.Equal(p_i, p_j) & is_stronger)

    weaker_friends = to_mask(pairs.is_friend & ~is_stronger)
    q = reduce_sum(weaker_friends, 2)
    positive = q / (q + 1.0) * (1.0 - p) * reduce_max(weaker_friends * p_j, 2)

    iou_with_stronger = overlap * to_mask(is_stronger)
    if iteration >= zeta:
        first, *others = map(to_mask, previous_picks)
        iou_with_stronger *= to_mask(sum(others, first) < float(zeta))
    if alpha == 0:
        impact = iou_with_stronger
    else:
        # Eq. 5, times P_i·θ so that nothing is divided by zero.
        mixed = p_j if alpha == 1 else alpha * p_j * theta + (1 - alpha) * overlap * p_i
        impact = to_mask(iou_with_stronger > theta) * mixed
    suppressor = builder.ArgMax(impact, axis=2)
    if alpha == 0:
        iou = reduce_max(impact, 2, keepdims=True)  # Faster, and ArgMax can then be pruned.
    else:
        iou = builder.GatherElements(iou_with_stronger, suppressor, axis=2)
    scores = (p + positive) * (1.0 - iou * to_mask(iou > theta)).reshape(0, -1)
    return scores, builder.Where(iou > theta, suppressor, -1)

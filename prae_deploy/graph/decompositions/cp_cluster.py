"""CpCluster: message passing and the vote on dense matrices, where row i receives from column j."""

from collections.abc import Sequence

from ...spec.nodes import SUPPORT_IOU, PaddedDetections
from ..builder import FLOAT, INT32, INT64, Tensor
from .attributes import ClusterAttributes
from .blocks import cluster_in_blocks
from .cluster_inputs import read_cluster_inputs
from .geometry import compute_iou, compute_weighted_means, mask_earlier
from .loops import DecompositionMode, map_images
from .messages import BoxPairs, update_scores
from .oriented import compute_oriented_means, compute_prob_iou
from .outputs import finalize_rows
from .tensor_ops import (
    broadcast_pairs,
    gather_elements,
    get_max_count,
    make_indices,
    reduce_sum,
    select_top_k,
    select_top_k_stable,
    to_mask,
)

# Matrices over all pairs of this many candidates take under 1 GB.
_MAX_DENSE_CANDIDATES = 3840


def decompose_cp_cluster(
    attributes: ClusterAttributes, inputs: Sequence[Tensor], mode: DecompositionMode
) -> PaddedDetections:
    """Trace the node in `mode`. `spec/nodes.py` documents `inputs` and the returned outputs."""
    is_static = mode == DecompositionMode.STATIC
    reader, candidates, score_thresholds, theta = read_cluster_inputs(attributes, inputs, is_static)
    builder, head = reader.builder, reader.head
    row_count = min(attributes["max_detections"], attributes["max_candidates"])
    describes_clusters = attributes.get("describes_clusters")
    uses_blocks = (
        not (is_static or describes_clusters)
        and attributes["max_candidates"] > _MAX_DENSE_CANDIDATES
    )
    compute_overlap = compute_prob_iou if head.is_oriented else compute_iou
    compute_means = compute_oriented_means if head.is_oriented else compute_weighted_means

    def cluster_rows(
        boxes: Tensor, scores: Tensor, classes: Tensor, score_thresholds: Tensor
    ) -> list[Tensor]:
        groups = None if attributes["class_agnostic"] else classes
        first_theta = scores.builder.to_tensor(theta)
        if uses_blocks:
            p, boxes = cluster_in_blocks(
                scores, boxes, groups, first_theta, attributes, head.is_oriented
            )
        else:
            overlap, is_earlier = compute_overlap(boxes, groups), mask_earlier(scores)
            p = _propagate_scores(scores, overlap, is_earlier, first_theta, attributes)
            if attributes["vote_threshold"] < 1:
                voters = (overlap > float(attributes["vote_threshold"])) & ~is_earlier
                boxes = compute_means(to_mask(voters), scores, boxes)
        if not attributes.get("raise_scores", 1):
            p = scores.builder.Min(p, scores)
        # The stable selection is quadratic in `row_count`.
        select_rows = select_top_k if uses_blocks else select_top_k_stable
        p, kept_indices = select_rows(p * to_mask(p > score_thresholds), row_count)
        support_values = (
            [gather_elements(_compute_support(scores, overlap, is_earlier), kept_indices, 3)]
            if describes_clusters
            else []
        )
        return [
            gather_elements(boxes, kept_indices, reader.box_size),
            p,
            kept_indices.cast(FLOAT),
            *support_values,
        ]

    def cluster_used_rows(boxes: Tensor, scores: Tensor, *rest: Tensor) -> list[Tensor]:
        used_count = get_max_count(reduce_sum(to_mask(scores > 0.0), 1))
        return cluster_rows(
            *(
                tensor.builder.Slice(tensor, [0], used_count, [1])
                for tensor in (boxes, scores, *rest)
            )
        )

    batch = (candidates.boxes, candidates.scores, candidates.classes, score_thresholds)
    cluster_function = cluster_rows if is_static else cluster_used_rows
    boxes, scores, kept_indices, *extra_columns = map_images(mode, cluster_function, batch)
    classes, anchors = (
        gather_elements(tensor, kept_indices.cast(INT64))
        for tensor in (candidates.classes, candidates.anchors)
    )
    boxes, extras = reader.split_outputs(boxes, anchors)
    extra_columns[:0] = [] if extras is None else [extras]
    extras = builder.Concat(*extra_columns, axis=2) if extra_columns else None
    rows = PaddedDetections(
        None, boxes, scores, classes, anchors, candidates.total_count.cast(INT32), extras
    )
    return finalize_rows(rows, attributes["max_detections"] - row_count)


def _compute_support(scores: Tensor, overlap: Tensor, is_earlier: Tensor) -> Tensor:
    """The three values of the native `Support`, [B,N,3]. Sums include the box itself, at IoU 1."""
    weights = to_mask((overlap > SUPPORT_IOU) & ~is_earlier) * scores.unsqueeze(1)
    own_scores = scores.builder.Max(scores, 1e-30).unsqueeze(2)
    summed = scores.builder.Max(reduce_sum(weights, 2, keepdims=True), own_scores)
    mean_iou_distance = reduce_sum(weights * (1.0 - overlap), 2, keepdims=True) / summed
    return scores.builder.Concat(own_scores, summed / own_scores - 1.0, mean_iou_distance, axis=2)


def _propagate_scores(
    p: Tensor, overlap: Tensor, is_earlier: Tensor, theta: Tensor, attributes: ClusterAttributes
) -> Tensor:
    """Algorithm 1. Unused rows overlap nothing, so they send and receive no message."""
    builder = p.builder
    off_diagonal = ~builder.Equal(*broadcast_pairs(make_indices(p, 1).unsqueeze(0)))
    is_friend = (overlap > float(attributes["friend_threshold"])) & off_diagonal
    pairs, picks = BoxPairs(overlap, is_earlier, is_friend), list[Tensor]()
    for _ in attributes["alphas"]:
        p, suppressor = update_scores(*broadcast_pairs(p), pairs, picks, theta, attributes)
        picks.append(builder.Equal(suppressor, make_indices(p, 1)))
        theta = theta + float(attributes["iou_step"])
    return p

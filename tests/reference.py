"""CP-Cluster and P-NMS in plain NumPy: the reference for every back end.

The functions take a node's attributes and inputs, as `prae_deploy.spec.nodes` describes them.
Whatever decides a comparison is float32, in the order written here. Averages are float64.
"""

from collections import defaultdict

import numpy as np

from prae_deploy.spec.head import ABSENT, AngleCoding, BoxCoding, Head
from prae_deploy.spec.nodes import PaddedDetections

f32 = np.float32
ignoring_nan = np.errstate(all="ignore")


# Decoding


@ignoring_nan
def decode_head(head, tensors):
    """Every anchor's xyxy boxes [B,A,4] or [B,A,C,4], scores [B,A,C] and extras [B,A,E].

    For an oriented head, the boxes are the hulls and the extras are the oriented boxes.
    """
    levels = [decode_level(head, level, tensors) for level in head.levels]
    return tuple(np.concatenate(parts, axis=1) for parts in zip(*levels, strict=True))


def decode_level(head, level, tensors):
    def to_channels_last(index):
        return tensors[index] if head.channels_last[index] else np.moveaxis(tensors[index], 1, -1)

    def read_field(field, width):
        values = to_channels_last(field.tensor)[..., field.channel : field.channel + width]
        return values.reshape(batch, np.prod(grid), width).astype(f32)

    def read_probabilities(field, width):
        values = sigmoid(read_field(field, width)) if head.logits else read_field(field, width)
        return np.where(np.isfinite(values), values.clip(0, 1), f32(0))

    batch, *grid, _ = to_channels_last(level.boxes.tensor).shape
    cell = np.indices(grid, f32).reshape(len(grid), -1)[::-1].T  # Column, then row.
    if level.cells != ABSENT:
        cell = read_field(level.cells, 2)

    scores = read_probabilities(level.scores, head.num_classes)
    if level.objectness != ABSENT:
        scores = read_probabilities(level.objectness, 1) * scores

    if head.per_class_boxes:
        raw = read_field(level.boxes, 4 * head.num_classes).reshape(*scores.shape, 4)
    else:
        raw = read_field(level.boxes, 4 * head.bins)

    extras = read_field(level.extras, head.num_extras) if head.num_extras else scores[..., :0]
    if head.keypoint_size:
        points = extras.reshape(batch, np.prod(grid), -1, head.keypoint_size)
        moved = points[..., :2] * f32(head.keypoint_gain) + f32(head.keypoint_offset)
        xy = (moved + cell[..., None, :]) * f32(level.stride)
        extras = np.concatenate([xy, sigmoid(points[..., 2:])], axis=-1).reshape(extras.shape)

    if head.is_oriented:
        oriented_boxes = decode_oriented_boxes(head, level, raw, cell, extras)
        return compute_hulls(oriented_boxes), scores, oriented_boxes
    return decode_boxes(head, level, raw, cell), scores, extras


def decode_oriented_boxes(head, level, raw, cell, angle):
    if head.angle_coding == AngleCoding.SIGMOID:
        angle = (sigmoid(angle) - f32(0.25)) * f32(np.pi)
    if head.box_coding == BoxCoding.CXCYWH:
        return np.concatenate([raw, angle], axis=-1)
    left, top, right, bottom = np.moveaxis(decode_distances(head, raw), -1, 0)
    offset = ((right - left) / 2 + 1j * (bottom - top) / 2) * np.exp(1j * angle[..., 0])
    centre = np.stack([offset.real, offset.imag], axis=-1) + cell + head.cell_offset
    size = np.stack([left + right, top + bottom], axis=-1)
    return np.concatenate([centre * level.stride, size * level.stride, angle], -1, dtype=f32)


def decode_distances(head, raw):
    return compute_expectation(raw.reshape(*raw.shape[:2], 4, -1)) if head.bins > 1 else raw


def decode_boxes(head, level, raw, cell):
    stride = f32(level.stride)
    first, second = raw[..., :2], raw[..., 2:]
    match head.box_coding:
        case BoxCoding.XYXY:
            return raw
        case BoxCoding.YXYX:
            return raw[..., [1, 0, 3, 2]]
        case BoxCoding.CXCYWH:
            centre, size = first, second
        case BoxCoding.ANCHOR:
            centre = (2 * sigmoid(first) - 0.5 + cell) * stride
            size = (2 * sigmoid(second)) ** 2 * f32(level.anchor)
        case BoxCoding.YOLOX:
            centre, size = (first + cell) * stride, np.exp(second) * stride
        case BoxCoding.CENTERNET:
            centre, size = (second + cell) * stride, first * stride
        case BoxCoding.DISTRIBUTION:
            sides = decode_distances(head, raw)
            corners = [
                cell + f32(head.cell_offset) - sides[..., :2],
                cell + f32(head.cell_offset) + sides[..., 2:],
            ]
            return np.concatenate(corners, axis=-1) * stride
    return np.concatenate([centre - size / 2, centre + size / 2], axis=-1)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def compute_expectation(logits):
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return (weights * np.arange(logits.shape[-1], dtype=f32)).sum(axis=-1) / weights.sum(axis=-1)


@ignoring_nan
def compute_iou(a, b):
    """[len(a), len(b)]. An empty or inverted box overlaps nothing."""
    a, b = a.T[:, :, None], b.T[:, None, :]
    width = np.minimum(a[2], b[2]) - np.maximum(a[0], b[0])
    height = np.minimum(a[3], b[3]) - np.maximum(a[1], b[1])
    intersection = width * height
    ratio = intersection / (
        (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection
    )
    return np.where((width > 0) & (height > 0) & np.isfinite(ratio), ratio, f32(0))


# Oriented boxes


@ignoring_nan
def compute_hulls(boxes):
    x, y, width, height, angle = np.moveaxis(boxes.astype(float), -1, 0)[..., None]
    offsets = (width * [1, 1, -1, -1] + 1j * height * [1, -1, 1, -1]) / 2 * np.exp(1j * angle)
    corners = np.stack([x + offsets.real, y + offsets.imag], axis=-1)
    return np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1, dtype=f32)


@ignoring_nan
def compute_prob_iou(a, b):
    """[len(a), len(b)], from the Bhattacharyya distance of the boxes' Gaussians in float64."""

    def to_gaussians(boxes):
        x, y, width, height, angle = boxes.astype(float).T
        is_valid = (boxes[:, 2:4].min(axis=1) > f32(1e-6)) & (abs(boxes).max(axis=1) < 1e9)
        u, v, cos, sin = width**2 / 12, height**2 / 12, np.cos(angle), np.sin(angle)
        covariance = u * cos**2 + v * sin**2, u * sin**2 + v * cos**2, (u - v) * cos * sin
        return np.where(is_valid, [x, y, *covariance, u * v], np.nan)

    a, b = to_gaussians(a)[:, :, None], to_gaussians(b)[:, None, :]
    (dx, dy), (xx, yy, xy) = a[:2] - b[:2], a[2:5] + b[2:5]
    determinant = xx * yy - xy**2
    distance = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / determinant / 4
    distance += np.log(determinant / (4 * np.sqrt(a[5] * b[5]))) / 2
    coefficient = np.exp(-distance.clip(0))
    return np.where(coefficient > 1e-7, 1 - np.sqrt(1 - coefficient), 0).astype(f32)


def compute_overlap(a, b):
    return compute_prob_iou(a, b) if a.shape[1] == 5 else compute_iou(a, b)


def align_boxes(boxes):
    """[i, j]: box j after the quarter turns that bring it within 45° of box i."""
    turns = np.round((boxes[None, :, 4] - boxes[:, None, 4]) / (np.pi / 2))
    aligned = np.where(turns[..., None] % 2, boxes[:, [0, 1, 3, 2, 4]], boxes).astype(float)
    aligned[..., 4] -= turns.astype(float) * np.pi / 2
    return aligned


# CP-Cluster


def cp_cluster(attributes, inputs):
    head = Head.from_attributes(attributes)
    boxes, scores, extras = decode_head(head, inputs)
    if head.is_oriented:
        boxes, extras = extras, extras[..., :0]
    if not head.per_class_boxes:
        boxes = np.broadcast_to(boxes[:, :, None], (*scores.shape, boxes.shape[-1]))

    optional = list(inputs[len(head.channels_last) :])
    thresholds = [attributes[f"{kind}_threshold"] for kind in ("candidate", "score", "iou")]
    candidate, final, theta = optional.pop(0) if attributes["has_thresholds"] else f32(thresholds)
    limits = np.tile([[candidate], [final]], head.num_classes)
    if attributes["has_class_thresholds"]:
        limits = np.maximum(limits, optional.pop(0))

    images = zip(boxes, scores, extras, strict=True)
    detections = [cluster_image(attributes, *image, limits, theta) for image in images]
    return pad_detections(detections, attributes["max_detections"])


def cluster_image(attributes, boxes, scores, extras, limits, theta):
    anchors, classes = select_candidates(boxes, scores, limits[0], attributes["multi_label"])
    candidates = len(anchors)
    groups = np.zeros_like(classes) if attributes["class_agnostic"] else classes
    limit = attributes["max_candidates"]
    pool = np.s_[: max(limit, attributes.get("candidate_pool_size", 0))]
    selected = np.arange(candidates)[pool]
    if len(selected) > limit:
        duplicate_counts = count_duplicates(boxes[anchors, classes][pool], groups[pool], theta)
        selected = np.sort(np.argsort(duplicate_counts, kind="stable")[:limit])
    anchors, classes, groups = anchors[selected], classes[selected], groups[selected]
    boxes, scores = boxes[anchors, classes], scores[anchors, classes]

    described = np.zeros((len(scores), 3 * attributes.get("describes_clusters", 0)), f32)
    for group in np.unique(groups):
        in_group = groups == group
        overlap = compute_overlap(boxes[in_group], boxes[in_group])
        if described.size:
            described[in_group] = compute_support(scores[in_group], overlap)
        boxes[in_group] = vote_boxes(
            boxes[in_group], scores[in_group], overlap, f32(attributes["vote_threshold"])
        )
        raised = propagate_messages(scores[in_group], overlap, theta, attributes)
        scores[in_group] = (
            raised if attributes["raise_scores"] else np.minimum(raised, scores[in_group])
        )

    kept = sort_by_score(scores, scores > limits[1][classes])[: attributes["max_detections"]]
    boxes, kept_extras = boxes[kept], np.hstack([extras[anchors[kept]], described[kept]])
    if boxes.shape[1] == 5:
        boxes, kept_extras = compute_hulls(boxes), np.hstack([boxes, kept_extras])
    kept_extras = kept_extras if kept_extras.shape[-1] else None
    return PaddedDetections(
        len(kept), boxes, scores[kept], classes[kept], anchors[kept], candidates, kept_extras
    )


def select_candidates(boxes, scores, thresholds, multi_label):
    """The anchors and classes of the candidates, in selection order."""
    passing = (scores > thresholds) & np.isfinite(boxes).all(axis=-1)
    if not multi_label:
        passing &= np.arange(scores.shape[1]) == scores.argmax(axis=1, keepdims=True)
    return np.divmod(sort_by_score(scores.ravel(), passing.ravel()), scores.shape[1])


def count_duplicates(boxes, groups, theta):
    """How many of the 8 preceding boxes of its hash bucket each box duplicates."""
    x1, y1, x2, y2 = (compute_hulls(boxes) if boxes.shape[1] == 5 else boxes).clip(-1e9, 1e9).T
    level = np.floor(np.log2(np.maximum((x2 - x1) + (y2 - y1), f32(1e-6))))
    cell_x, cell_y = np.floor([(x1 + x2) / 2, (y1 + y2) / 2] / 2**level)
    hashes = (cell_x + 67 * cell_y + 1009 * level + 211 * groups) % 4096
    buckets, counts = defaultdict(list), []
    for index, bucket in enumerate(hashes):
        window = [other for other in buckets[bucket][-8:] if groups[other] == groups[index]]
        counts.append((compute_overlap(boxes[[index]], boxes[window]) > max(theta, f32(0.6))).sum())
        buckets[bucket].append(index)
    return counts


def sort_by_score(scores, mask):
    """Return the indices where `mask` is set, by descending score, then ascending index."""
    indices = np.flatnonzero(mask)
    return indices[np.argsort(-scores[indices], kind="stable")]


def propagate_messages(p, overlap, theta, attributes):
    """Algorithm 1 for one class. In each matrix, row i receives from column j."""
    i = np.arange(len(p))
    suppressions = np.zeros(overlap.shape, np.int8)
    for alpha in f32(attributes["alphas"]):
        p_i, p_j = p[:, None], p[None, :]
        stronger = (p_j > p_i) | ((p_j == p_i) & (i[None, :] < i[:, None]))

        weaker_friends = stronger.T & (overlap > f32(attributes["friend_threshold"]))
        q = weaker_friends.sum(axis=1).astype(f32)
        positive = q / (q + 1) * (1 - p) * np.where(weaker_friends, p_j, f32(0)).max(axis=1)

        eligible = stronger & (overlap > theta)
        eligible &= suppressions < min(attributes["max_suppressions"], len(attributes["alphas"]))
        # Eq. 5, times P_i·θ so that nothing is divided by zero.
        mixed = alpha * p_j * theta + (1 - alpha) * overlap * p_i
        impact = p_j if alpha == 1 else overlap if alpha == 0 else mixed
        suppressor = np.where(eligible, impact, f32(-1)).argmax(axis=1)
        suppressed = eligible.any(axis=1)
        suppressions[i, suppressor] += suppressed

        p = (p + positive) * (1 - np.where(suppressed, overlap[i, suppressor], f32(0)))
        theta = theta + f32(attributes["iou_step"])
    return p


def vote_boxes(boxes, scores, overlap, threshold):
    voters = np.triu(overlap > threshold, k=1) | np.eye(len(boxes), dtype=bool)
    weights = voters * scores.astype(np.float64)
    sums = (
        np.einsum("ij,ijk->ik", weights, align_boxes(boxes))
        if boxes.shape[1] == 5
        else weights @ boxes
    )
    return sums / weights.sum(axis=1, keepdims=True)


def compute_support(scores, overlap):
    later = np.triu(overlap > 0.5, k=1) * scores.astype(np.float64)
    summed = later.sum(axis=1)
    return np.c_[scores, summed / scores, (later * (1 - overlap)).sum(axis=1) / (summed + scores)]


# P-NMS


def p_nms(attributes, inputs):
    boxes, scores, classes, weights, *optional = inputs
    threshold = optional[0][0] if attributes["has_thresholds"] else attributes["score_threshold"]
    images = zip(boxes, scores, classes, strict=True)
    detections = [merge_image(attributes, *image, weights, f32(threshold)) for image in images]
    return pad_detections(detections, attributes["max_detections"])


def merge_image(attributes, boxes, scores, classes, weights, threshold):
    members = np.indices(scores.shape)[0].ravel()
    boxes, scores, classes = boxes.reshape(-1, 4), scores.ravel(), classes.ravel()
    valid = np.isfinite(scores) & (scores > 0) & np.isfinite(boxes).all(axis=1)
    if attributes["weighted"] and len(weights) > 1:
        valid &= (classes >= 0) & (classes < len(weights))
    scores = np.minimum(scores, f32(1))

    leaders, merged_boxes, merged_scores = [], [], []
    ungrouped = sort_by_score(scores, valid)
    while len(ungrouped):
        leader, rest = ungrouped[0], ungrouped[1:]
        overlapping = compute_iou(boxes[[leader]], boxes[rest])[0] > f32(
            attributes["iou_threshold"]
        )
        group = np.array([leader, *rest[overlapping & (classes[rest] == classes[leader])]])
        if attributes["weighted"]:
            group = group[np.unique(members[group], return_index=True)[1]]  # Each member's best.
            w = weights[classes[leader] if len(weights) > 1 else 0, members[group]]
            score, box_weights = min(sum(w * scores[group]), 1), scores[group].astype(float) ** 2
            box_weights *= np.maximum(w, 1e-3) ** 2 if attributes.get("weighs_boxes") else 1
        else:
            score, box_weights = sum(scores[group]) / f32(len(group)), scores[group].astype(float)
        leaders.append(leader)
        merged_scores.append(score)
        merged_boxes.append(box_weights @ boxes[group] / box_weights.sum())  # Eq. 16
        ungrouped = ungrouped[~np.isin(ungrouped, group)]

    boxes, scores = f32(merged_boxes).reshape(-1, 4), f32(merged_scores)
    kept = sort_by_score(scores, scores > threshold)[: attributes["max_detections"]]
    leaders = np.array(leaders, int)[kept]
    return PaddedDetections(len(kept), boxes[kept], scores[kept], classes[leaders], leaders)


def pad_detections(images, size):
    """Stack each image's unpadded `PaddedDetections` into a node's outputs."""

    def stack(values):
        if values[0] is None:
            return None
        if isinstance(values[0], int):
            return np.array(values, np.int32)[:, None]
        dtype = f32 if values[0].dtype.kind == "f" else np.int32
        rows = np.zeros((len(values), size, *values[0].shape[1:]), dtype)
        for image, value in zip(rows, values, strict=True):
            image[: len(value)] = value
        return rows

    return PaddedDetections(*map(stack, zip(*images, strict=True)))

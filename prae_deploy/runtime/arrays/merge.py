"""P-NMS on NumPy, CuPy or torch arrays. Results have the inputs' array type and device."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from ...data.detections import Array, Detections
from ...errors import PraeError
from ...spec.nodes import MergeNodeSpec
from ...spec.settings import MAX_CANDIDATES
from .backends import NUMPY_BACKEND, ArrayBackend, GpuBackend
from .conversion import cast_classes, check_shapes, export_detections, run_on_device
from .gpu_calls import run_on_gpu
from .nodes import create_merge_node, parse_merge_options


def p_nms(
    members: Sequence[Detections],
    weights: Array | None = None,
    *,
    merge: str = "weighted",
    merge_threshold: float | None = None,
    score_threshold: float = 0.0,
    max_detections: int | None = None,
) -> Detections:
    """Merge the calibrated detections of several detectors on one image, by P-NMS.

    Args:
        members: One `Detections` for each detector, all on one device, with scores from 0 to 1.
        weights: [members] or [classes, members], equal by default. Weights that sum to more than 1
            are divided by their sum.
        merge: "weighted" groups at most one box of each member and sums the weighted scores;
            "paper" groups all overlapping boxes and averages their scores.
        merge_threshold: The IoU above which a box joins a group. The default depends on `merge`.
        score_threshold: Only merged scores above it are returned.
        max_detections: The maximum number of results, unlimited by default.

    Returns:
        The merged detections, with the array type and device of `members`. `indices` identifies
        each group's best box as member · (the longest member's length) + row.

    Raises:
        PraeError: A member, a weight or an option is invalid, or members × the longest member's
            length exceeds 65,536.
    """
    if weights is not None:
        weights = np.array(weights.tolist() if hasattr(weights, "tolist") else weights, ndmin=2)
        is_valid = weights.dtype.kind in "fiu" and (np.isfinite(weights) & (weights >= 0)).all()
        if not (is_valid and weights.any()):
            raise PraeError("the members' weights must be finite, not negative, and not all 0")
        weights = weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1)
    arguments = parse_merge_options(
        merge=merge,
        merge_threshold=merge_threshold,
        score_threshold=score_threshold,
        max_detections=MAX_CANDIDATES if max_detections is None else max_detections,
    )
    return merge_members(members, weights, *arguments)


def merge_members(
    members: Sequence[Detections],
    weights: NDArray[np.floating] | None,
    spec: MergeNodeSpec,
    score_threshold: float = 0.0,
    max_detections: int = MAX_CANDIDATES,
) -> Detections:
    """As `p_nms`, but `weights` [1 or classes, members] are not normalized."""
    node = create_merge_node(spec, score_threshold, max_detections)

    def run_node(backend: ArrayBackend, *arrays: Array) -> list[Detections]:
        inputs = _make_node_inputs(backend, arrays, weights, spec)
        if isinstance(backend, GpuBackend):
            return run_on_gpu(backend, node, inputs)
        return export_detections(backend, node.run(inputs, None))

    return run_on_device(_flatten_members(members), run_node)[0]


def find_merge_groups(
    members: Sequence[Detections], weights: NDArray[np.floating], spec: MergeNodeSpec
) -> NDArray[np.int32]:
    """Return the index of the best box in each box's `weighted` group, or −1.

    Indices refer to the concatenated `members`.
    """
    inputs = _make_node_inputs(NUMPY_BACKEND, _flatten_members(members), weights, spec)
    leaders = np.empty(inputs[1].shape, np.int32)
    create_merge_node(spec, 0.0, 1).run(inputs, leaders)
    used = (np.arange(leaders.shape[2]) < np.array([[len(member)] for member in members])).ravel()
    indices = leaders.ravel()[used]
    return np.where(indices < 0, -1, (used.cumsum() - 1)[indices]).astype(np.int32)


def _flatten_members(members: Sequence[Detections]) -> list[Array]:
    if not members or not all(isinstance(member, Detections) for member in members):
        raise PraeError("members must be a list of at least one Detections")
    if any(member.oriented_boxes is not None for member in members):
        raise PraeError("P-NMS merges only upright boxes, and a member has oriented_boxes")
    return [array for member in members for array in (member.boxes, member.scores, member.classes)]


def _make_node_inputs(
    backend: ArrayBackend,
    arrays: Sequence[Array],
    weights: NDArray[np.floating] | None,
    spec: MergeNodeSpec,
) -> list[Array]:
    """Return the PNms node's inputs. `arrays` is the result of `_flatten_members`."""
    member_count = len(arrays) // 3
    shape = 1, member_count, max(prod(scores.shape) for scores in arrays[1::3])
    boxes, scores = backend.zeros((*shape, 4), np.float32), backend.zeros(shape, np.float32)
    classes = backend.zeros(shape, np.int32)
    for index in range(member_count):
        member_boxes, member_scores, member_classes = arrays[3 * index : 3 * index + 3]
        member_boxes = check_shapes(member_boxes, member_scores, member_classes)
        rows = np.s_[0, index, : len(member_boxes)]
        boxes[rows], scores[rows] = member_boxes, member_scores
        classes[rows] = cast_classes(backend, member_classes, np.int32)
    if ((scores > 1.001) & (scores < np.inf)).any():
        raise PraeError("the scores must be from 0 to 1; calibrate them first")
    if weights is None:
        weights = np.full((1, member_count), 1 / member_count)
    if weights.ndim != 2 or weights.shape[1] != member_count:
        raise PraeError(
            f"weights must be [{member_count}] or [classes, {member_count}], "
            f"not {list(weights.shape)}"
        )
    if len(weights) > 1 and ((classes < 0) | (classes >= len(weights))).any():
        raise PraeError(f"the weights have rows for classes 0 to {len(weights) - 1} only")
    class_weights = backend.copy_to_device(np.ascontiguousarray(weights, np.float32))
    if spec.masks_zero_weights and not weights.all():
        member_indices = backend.copy_to_device(np.arange(member_count)[:, None])
        scores[class_weights[classes * (len(weights) > 1), member_indices] == 0] = 0
    return [boxes, scores, classes, class_weights]

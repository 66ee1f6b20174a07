"""CP-Cluster on NumPy, CuPy or torch arrays. Results have the inputs' array type and device."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...data.detections import Array, Detections
from ...data.documents import wrap_parse_errors
from ...data.files import PathLike
from ...errors import PraeError
from ...head_analysis.head_file import is_head_file
from ...spec.head import ORIENTED_BOX_SIZE, Head
from ...spec.nodes import ClusterNodeSpec, PaddedDetections
from ...spec.options import check_number
from ...spec.settings import MAX_CANDIDATES
from ..truncation import TruncationWarning, describe_truncation, find_reached_limits
from .backends import NUMPY_BACKEND, ArrayBackend, GpuBackend
from .conversion import cast_classes, cast_to_float, check_shapes, export_detections, run_on_device
from .gpu_calls import run_on_gpu
from .nodes import (
    HEAD_FILE_CACHE_KEY,
    ClusterNode,
    create_cluster_node,
    get_cluster_node,
    get_labelled_boxes_node,
)

_MAX_THREADS = 256


def postprocess(
    outputs: Array | Sequence[Array],
    head: PathLike | Head,
    preset: str = "deploy",
    *,
    threads: int = 1,
    **options: object,
) -> list[Detections]:
    """Decode a detector's outputs and apply CP-Cluster to each image of the batch.

    Args:
        outputs: A NumPy, CuPy or torch array with a batch axis, or a list of them. Float16 and
            float32 are read without a copy.
        head: A family such as "yolov8", a layout such as "xyxy", or the path of a head file.
        preset: "deploy", "eval" or "paper".
        threads: The number of CPU threads among which the images are divided.
        **options: The clustering options of `append`, such as `conf` or `max_detections`.

    Returns:
        One `Detections` for each image, with the array type and device of `outputs`. Boxes are in
        the network's pixels. An oriented head also fills `oriented_boxes`.

    Raises:
        PraeError: An option is invalid, the shapes do not match `head`, or the scores are logits
            and `activation` is not set.

    Warns:
        TruncationWarning: `max_detections` or `max_candidates` dropped confident boxes.
    """
    if threads != 1:
        threads = check_number("threads", threads, (1, _MAX_THREADS))

    def run_node(backend: ArrayBackend, *arrays: Array) -> list[Detections]:
        node, tensors = _prepare_head(backend, arrays, head, preset, options)
        batch = _run_node(backend, node, tensors, None, threads)
        for detections in batch:
            for option in find_reached_limits(detections, node.settings):
                warnings.warn(
                    describe_truncation(option, node.settings), TruncationWarning, stacklevel=4
                )
        return batch

    return run_on_device(_to_sequence(outputs), run_node)


def postprocess_padded(
    outputs: Array | Sequence[Array],
    head: PathLike | Head,
    preset: str = "deploy",
    **options: object,
) -> PaddedDetections:
    """Run `postprocess` with fixed output shapes, and without synchronizing with the GPU.

    A CUDA graph can capture any call but the first. Logits and truncation are not reported.

    Args:
        outputs: As for `postprocess`.
        head: As for `postprocess`.
        preset: "deploy", "eval" or "paper".
        **options: The clustering options of `append`.

    Returns:
        `count` and `candidates` [B, 1], and `boxes`, `scores`, `classes`, `indices` and any
        `extras` with `max_detections` rows for each image. Rows past `count` are zero. For an
        oriented head, `extras` holds the oriented boxes.

    Raises:
        PraeError: An option is invalid, the shapes do not match `head`, or an input must be copied
            or decoded during a CuPy graph capture.
    """

    def run_node(backend: ArrayBackend, *arrays: Array) -> PaddedDetections:
        with backend.guard_capture():
            node, tensors = _prepare_head(backend, arrays, head, preset, options)
        if isinstance(backend, GpuBackend):
            return run_on_gpu(backend, node.native, tensors, padded=True)
        images = node.native.run(tensors, None, 1)
        dtypes = {"FLOAT": np.float32, "INT32": np.int32}
        rows = [np.zeros((len(images), *dims), dtypes[t.name]) for t, dims in node.native.outputs()]
        for index, fields in enumerate(images):
            for column, values in zip(rows, (len(fields[1]), *fields), strict=False):
                column[index, : np.size(values, 0) if np.ndim(values) else 1] = values
        return PaddedDetections(*map(backend.export_array, rows))

    return run_on_device(_to_sequence(outputs), run_node)


def cp_cluster(
    boxes: Array,
    scores: Array,
    classes: Array | None = None,
    preset: str = "deploy",
    **options: object,
) -> Detections:
    """Apply CP-Cluster to the decoded boxes of one image.

    Args:
        boxes: [N, 4] as x1, y1, x2, y2, or [N, 5] as cx, cy, w, h and an angle in radians, from
            the x axis to the y axis: a NumPy, CuPy or torch array, or a list.
        scores: [N], from 0 to 1, or logits with `activation="sigmoid"`.
        classes: [N] integers. By default all boxes have one class.
        preset: "deploy", "eval" or "paper".
        **options: The clustering options of `append`, except those that select classes.
            `max_detections` and `max_candidates` are unlimited by default.

    Returns:
        The detections, with the array type and device of the inputs. `indices` holds their input
        rows. Use the returned boxes and scores: selecting by `indices` alone loses the AP gain.
        For [N, 5], `oriented_boxes` holds the boxes, and `boxes` their upright hulls.

    Raises:
        PraeError: An option, a shape, a dtype or the range of `scores` is invalid, or more than
            1,048,576 boxes pass the threshold and `max_candidates` is not set.
    """

    def run_node(
        backend: ArrayBackend, boxes: Array, scores: Array, labels: Array = None
    ) -> list[Detections]:
        is_oriented = boxes.shape[1:] == (ORIENTED_BOX_SIZE,)
        node = get_labelled_boxes_node(is_oriented, preset, **options)
        boxes = check_shapes(boxes, scores, labels, ORIENTED_BOX_SIZE if is_oriented else 4)
        if labels is not None:
            labels = backend.make_contiguous(cast_classes(backend, labels, np.int64))
        tensors = cast_to_float(backend, (boxes[None], scores[None, None]))
        if len(boxes) > MAX_CANDIDATES and options.get("max_candidates") is None:
            # A node that clusters one box still counts all candidates, in linear time.
            counter = get_labelled_boxes_node(
                is_oriented, preset, **options | {"max_candidates": 1}
            )
            candidate_count = _run_node(backend, counter, tensors, labels, 1)[0].candidates or 0
            if candidate_count > MAX_CANDIDATES:
                raise PraeError(
                    f"{candidate_count:,} boxes pass the threshold, and the limit is "
                    f"{MAX_CANDIDATES:,}; set max_candidates to keep only the best"
                )
        return _run_node(backend, node, tensors, labels, 1)

    arrays = (boxes, scores) if classes is None else (boxes, scores, classes)
    return run_on_device(arrays, run_node)[0]


def run_cluster_node(tensors: Sequence[NDArray[np.generic]], spec: ClusterNodeSpec) -> Detections:
    """Cluster the head `tensors` of one image. The caller checks the result for truncation."""
    node = create_cluster_node(spec)
    return _run_node(NUMPY_BACKEND, node, _prepare_inputs(NUMPY_BACKEND, tensors, node), None, 1)[0]


def _to_sequence(outputs: Array | Sequence[Array]) -> Sequence[Array]:
    if not isinstance(outputs, list | tuple):
        return (outputs,)
    has_raw_levels = len(outputs) == 2 and isinstance(outputs[1], list | tuple | dict)
    return outputs[:1] if has_raw_levels else outputs  # As a YOLO in torch returns them.


def _prepare_head(
    backend: ArrayBackend,
    arrays: Sequence[Array],
    head: PathLike | Head,
    preset: str,
    options: dict[str, object],
) -> tuple[ClusterNode, list[Array]]:
    if is_head_file(head) and not isinstance(head, Head):
        with wrap_parse_errors(head):
            options = options | {HEAD_FILE_CACHE_KEY: Path(head).read_bytes()}
    node = get_cluster_node(head, tuple([array.shape for array in arrays]), preset, **options)
    return node, _prepare_inputs(backend, arrays, node)


def _prepare_inputs(
    backend: ArrayBackend, arrays: Sequence[Array], node: ClusterNode
) -> list[Array]:
    tensors = cast_to_float(backend, arrays)
    if node.views:
        tensors = node.views(tensors)
    for index, grid in enumerate(tensors):
        # The native code reads a grid as one run of anchors, which a cropped view is not.
        if grid.ndim == 4 and not _has_contiguous_rows(
            backend, grid, node.channels_last[index : index + 1]
        ):
            tensors[index] = backend.make_contiguous(grid)
    if node.class_thresholds is not None:
        tensors.append(_upload_thresholds(backend, node.class_thresholds.tobytes()))
    return tensors


def _has_contiguous_rows(backend: ArrayBackend, grid: Array, channels_last: Sequence[bool]) -> bool:
    row, strides = 1 if any(channels_last) else 2, backend.get_strides(grid)
    return strides[row] == strides[row + 1] * grid.shape[row + 1]


@cache  # Never freed, since a CUDA graph may still reference it.
def _upload_thresholds(backend: ArrayBackend, thresholds: bytes) -> Array:
    return backend.copy_to_device(np.frombuffer(thresholds, np.float32).reshape(2, -1))


def _run_node(
    backend: ArrayBackend,
    node: ClusterNode,
    tensors: list[Array],
    labels: Array | None,
    threads: int,
) -> list[Detections]:
    if isinstance(backend, GpuBackend):
        batch = run_on_gpu(backend, node.native, tensors, labels)
    else:
        batch = export_detections(backend, node.native.run(tensors, labels, threads))
    return list(map(_split_oriented_boxes, batch)) if node.is_oriented else batch


def _split_oriented_boxes(detections: Detections) -> Detections:
    """Return a copy with the first columns of `extras` as `oriented_boxes`."""
    columns: Array = detections.extras
    extras = columns[:, ORIENTED_BOX_SIZE:] if columns.shape[1] > ORIENTED_BOX_SIZE else None
    return replace(detections, oriented_boxes=columns[:, :ORIENTED_BOX_SIZE], extras=extras)

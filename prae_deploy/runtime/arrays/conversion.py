"""Conversion between the caller's NumPy, CuPy or torch arrays and the native nodes' tensors."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from ...data.detections import Array, Detections
from ...errors import PraeError
from .backends import NUMPY_BACKEND, ArrayBackend, TorchCpuBackend, get_array_backend

_FLOAT32, _FLOAT16 = np.dtype(np.float32), np.dtype(np.float16)


def run_on_device[T](arrays: Sequence[Array], run: Callable[..., T]) -> T:
    """Return `run(backend, *arrays)`, with the arrays imported and their GPU, if any, current."""
    if len(arrays) == 1 and type(arrays[0]) is np.ndarray:
        return run(NUMPY_BACKEND, arrays[0])
    backend = get_array_backend(arrays)
    if backend.gpu is None or backend.gpu == backend.xp.cuda.runtime.getDevice():
        return run(backend, *map(backend.import_array, arrays))
    with backend.xp.cuda.Device(backend.gpu):
        return run(backend, *map(backend.import_array, arrays))


def export_detections(backend: ArrayBackend, images: list[tuple[Array, ...]]) -> list[Detections]:
    """Wrap the result of a native CPU node, a tuple for each image, in the backend's arrays."""
    if isinstance(backend, TorchCpuBackend):
        return [Detections(*map(backend.export_array, fields)) for fields in images]
    return [Detections(*fields) for fields in images]


def cast_to_float(backend: ArrayBackend, arrays: Sequence[Array]) -> list[Array]:
    """Return `arrays` unchanged if all are float16 or all float32, and otherwise as float32."""
    dtypes = set(map(backend.get_dtype, arrays))
    if dtypes == {_FLOAT32} or dtypes == {_FLOAT16}:
        return list(arrays)
    if invalid := [dtype for dtype in dtypes if dtype.kind not in "fiu"]:
        raise PraeError(f"boxes and scores must be numbers, not {invalid[0]}")
    return [backend.astype(array, np.float32) for array in arrays]


def cast_classes(backend: ArrayBackend, classes: Array, dtype: type) -> Array:
    """Return `classes` as the integer `dtype`, or raise `PraeError` if a value would change."""
    if (source_dtype := backend.get_dtype(classes)).kind not in "fiub":
        raise PraeError(f"classes must be integers, not {source_dtype}")
    integers = backend.astype(classes, dtype)
    is_lossless = source_dtype.kind in "iu" and source_dtype.itemsize <= integers.itemsize
    if not is_lossless and (integers != classes).any():
        raise PraeError("classes must be integers that fit in 32 bits")
    return integers


def check_shapes(boxes: Array, scores: Array, classes: Array | None, box_size: int = 4) -> Array:
    """Return `boxes` as [N, box_size], or raise `PraeError` if the shapes are inconsistent."""
    boxes, count = boxes.reshape(0, box_size) if 0 in boxes.shape else boxes, prod(scores.shape)
    shapes = boxes.shape, scores.shape, scores.shape if classes is None else classes.shape
    if shapes != ((count, box_size), (count,), (count,)):
        raise PraeError(
            f"expected boxes [N, {box_size}], scores [N] and classes [N], not "
            + ", ".join(str(list(shape)) for shape in shapes)
        )
    return boxes

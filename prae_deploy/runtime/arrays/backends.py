"""Array back ends: the few operations that differ between NumPy, CuPy and torch."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from ...data.detections import Array
from ...errors import PraeError, import_optional

_DLPACK_CUDA = (2, 13)  # kDLCUDA, kDLCUDAManaged
_UNSUPPORTED_DTYPE = np.dtype(object)

type Shape = tuple[int, ...]
type ViewFactory = Callable[[Shape, Shape, int], Array]
"""From a shape, its contiguous strides and an offset, in elements."""


class ArrayBackend:
    """NumPy arrays, and whatever else lies in host memory."""

    gpu: int | None = None
    xp: Any = np

    def import_array(self, array: Array) -> Array:
        """As the array that the other methods work on, without a copy."""
        try:
            return np.asarray(array)
        except ValueError as error:
            raise PraeError(f"expected an array, not a ragged {type(array).__name__}") from error

    def export_array(self, array: Array) -> Array:
        return array

    def get_dtype(self, array: Array) -> np.dtype:
        return array.dtype

    def astype(self, array: Array, dtype: type) -> Array:
        return array.astype(dtype, copy=False)

    def make_contiguous(self, array: Array) -> Array:
        return self.xp.ascontiguousarray(array)

    def get_strides(self, array: Array) -> tuple[int, ...]:
        """In elements."""
        return tuple([stride // array.itemsize for stride in array.strides])

    def copy_to_device(self, array: Array) -> Array:
        return self.xp.asarray(array)

    def zeros(self, shape: tuple[int, ...], dtype: type) -> Array:
        return self.xp.zeros(shape, dtype)

    def guard_capture(self) -> AbstractContextManager[None]:
        """Within it, work that a CUDA graph could not replay safely is refused."""
        return nullcontext()


class TorchCpuBackend(ArrayBackend):
    def __init__(self, torch: Any) -> None:
        self.torch = torch

    def import_array(self, array: Array) -> Array:
        if not isinstance(array, self.torch.Tensor):
            return super().import_array(array)
        return (array.float() if array.dtype is self.torch.bfloat16 else array).numpy(force=True)

    def export_array(self, array: Array) -> Array:
        return self.torch.from_numpy(array) if isinstance(array, np.ndarray) else array


class GpuBackend(ArrayBackend):
    """CuPy arrays, and any other that DLPack can make one of."""

    gpu: int

    def __init__(self, gpu: int) -> None:
        self.gpu, self.xp = gpu, import_optional("cupy", "post-processing on a GPU")

    def import_array(self, array: Array) -> Array:
        return array if isinstance(array, self.xp.ndarray) else self.xp.from_dlpack(array)

    def get_address(self, array: Array) -> int:
        return array.data.ptr

    def get_stream_handle(self) -> int:
        """Of the caller's current stream."""
        return self.xp.cuda.get_current_stream().ptr

    def guard_capture(self) -> AbstractContextManager[None]:
        if not self.xp.cuda.get_current_stream().is_capturing():
            return nullcontext()
        return self.xp.cuda.using_allocator(_refuse_copy)

    def allocate_block(self, words: int) -> tuple[int, ViewFactory, ViewFactory]:
        """A block of 4-byte words: its address, and factories of its float32 and int32 views."""
        block = self.xp.cuda.alloc(4 * words)

        def create_view(dtype: type, shape: Shape, _strides: Shape, first_word: int) -> Array:
            return self.xp.ndarray(shape, dtype, block + 4 * first_word)

        return block.ptr, partial(create_view, np.float32), partial(create_view, np.int32)


class TorchGpuBackend(GpuBackend):
    """Results come from torch's allocator, so that its CUDA graphs can hold them."""

    def __init__(self, gpu: int, torch: Any) -> None:
        super().__init__(gpu)
        self.torch, self.device = torch, torch.device("cuda", gpu)
        dtypes = map(np.dtype, "?Bbhilefd")
        self._dtypes = {getattr(torch, dtype.name): dtype for dtype in dtypes}

    def import_array(self, array: Array) -> Array:
        tensor = array if isinstance(array, self.torch.Tensor) else self.torch.from_dlpack(array)
        tensor = tensor.detach() if tensor.requires_grad else tensor
        return tensor.float() if tensor.dtype is self.torch.bfloat16 else tensor

    def get_dtype(self, array: Array) -> np.dtype:
        return self._dtypes.get(array.dtype, _UNSUPPORTED_DTYPE)

    def astype(self, array: Array, dtype: type) -> Array:
        return array.to(getattr(self.torch, dtype.__name__))

    def make_contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def copy_to_device(self, array: Array) -> Array:
        return self.torch.tensor(array, device=self.device)

    def zeros(self, shape: tuple[int, ...], dtype: type) -> Array:
        return self.torch.zeros(
            shape, dtype=getattr(self.torch, dtype.__name__), device=self.device
        )

    def get_address(self, array: Array) -> int:
        return array.data_ptr()

    def get_strides(self, array: Array) -> tuple[int, ...]:
        return array.stride()

    def get_stream_handle(self) -> int:
        # As Triton does: `torch.cuda.current_stream` takes longer than a launch.
        return self.torch._C._cuda_getCurrentRawStream(self.gpu)

    def guard_capture(self) -> AbstractContextManager[None]:
        return nullcontext()

    def allocate_block(self, words: int) -> tuple[int, ViewFactory, ViewFactory]:
        floats = self.torch.empty(words, dtype=self.torch.float32, device=self.device)
        return floats.data_ptr(), floats.as_strided, floats.view(self.torch.int32).as_strided


NUMPY_BACKEND = ArrayBackend()


def _refuse_copy(size: int) -> NoReturn:
    # CuPy's pool would give the copy's memory to another array, which each replay then overwrites.
    raise PraeError(
        "a CuPy graph cannot capture a first call, or one that must copy or decode its input; "
        "give it decoded, contiguous float32 or float16 arrays"
    )


def get_array_backend(arrays: Sequence[Array]) -> ArrayBackend:
    """Torch's, if any of the arrays is."""
    torch, used = sys.modules.get("torch"), None
    devices: set[int | None] = set()
    for array in arrays:
        if type(array) is np.ndarray:
            devices.add(None)
        elif torch is not None and isinstance(array, torch.Tensor):
            used = torch
            devices.add(array.get_device() if array.is_cuda else None)
        else:
            device_type, index = getattr(array, "__dlpack_device__", lambda: (1, 0))()
            devices.add(index if device_type in _DLPACK_CUDA else None)
    if len(devices) > 1:
        raise PraeError("the arrays are on different devices; move them to one")
    return _create_backend(devices.pop() if devices else None, used)


@cache
def _create_backend(gpu: int | None, torch: Any) -> ArrayBackend:
    if gpu is None:
        return TorchCpuBackend(torch) if torch else NUMPY_BACKEND
    return TorchGpuBackend(gpu, torch) if torch else GpuBackend(gpu)

"""The GPUs that are present, and memory on them."""

import ctypes
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from ..errors import PraeError, import_optional

_DRIVER = "libcuda.so.1"
# Of CUdevice_attribute.
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76


class Gpu(NamedTuple):
    name: str
    architecture: str
    """Such as 87."""


def find_gpus() -> list[Gpu]:
    """Ask the driver itself, which needs no package and also works on a Jetson."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return []
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    name, gpus = ctypes.create_string_buffer(256), []
    for ordinal in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
        gpus.append(Gpu(name.value.decode(), f"{major.value}{minor.value}"))
    return gpus


def get_driver_symbol(name: str) -> int:
    """The address of a function of the CUDA driver."""
    return ctypes.cast(ctypes.CDLL(_DRIVER)[name], ctypes.c_void_p).value or 0


def capture_gpu_context() -> Callable[[], object]:
    """A call that gives another thread this thread's GPU. CUDA starts each thread on the first."""
    if not find_gpus():
        return lambda: None
    driver, context = ctypes.CDLL(_DRIVER), ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    return lambda: driver.cuCtxSetCurrent(context)


def import_cupy(purpose: str = "running an engine") -> Any:
    """CuPy, once it is known to have a GPU."""
    cp = import_optional("cupy", purpose)
    if not find_gpus():
        raise PraeError(f"{purpose} needs an NVIDIA GPU and its driver, and none was found")
    return cp


class HostDeviceBuffer:
    """A GPU array and its twin in pinned memory. Copies are queued on the current stream."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        cp = import_cupy()
        self.device, self._cuda = cp.empty(shape, dtype), cp.cuda
        self.host = import_module("cupyx").zeros_pinned(shape, dtype)

    def copy_to_device(self, rows: int | None = None) -> None:
        self._copy(self.device.data.ptr, self.host.ctypes.data, rows)

    def copy_to_host(self, rows: int | None = None) -> None:
        self._copy(self.host.ctypes.data, self.device.data.ptr, rows)

    def _copy(self, to: int, source: int, rows: int | None) -> None:
        # The arrays' own copies refuse to run while their stream is being captured.
        runtime, stream = self._cuda.runtime, self._cuda.get_current_stream()
        runtime.memcpyAsync(to, source, self.host[:rows].nbytes, runtime.memcpyDefault, stream.ptr)

"""A mock of the CuPy calls that we make. Kernels are the shipped ones, over the shim.

Work waits on its stream until that is synchronised, and a graph replays what was recorded, with the
addresses of that time. Each refusal names the file of CuPy 14, or the CUDA rule, that it follows.
"""

import ctypes
import threading
import time
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace

import numpy as np

from prae_deploy.runtime import gpu
from tests.native.builds import build_target

_get_real_driver_symbol = gpu.get_driver_symbol


class CUDARuntimeError(RuntimeError):
    pass


class Stream:
    """cupy/cuda/stream.pyx"""

    by_ptr = {}  # noqa: RUF012
    _entered = threading.local()

    def __init__(self, non_blocking=False, null=False):
        self.ptr, self.waiting, self.recording = 0 if null else id(self), [], None
        self.by_ptr[self.ptr] = self

    @classmethod
    def from_external(cls, stream):
        version, ptr = stream.__cuda_stream__()
        assert version == 0
        return cls.by_ptr[ptr]

    def __enter__(self):
        vars(self._entered).setdefault("stack", []).append(self)
        return self

    def __exit__(self, *_):
        self._entered.stack.pop()

    def enqueue(self, *work):
        (self.waiting if self.recording is None else self.recording).append(partial(*work))

    def synchronize(self):
        if self.is_capturing():  # CUDA: waiting for a stream voids its capture.
            self.recording.append(None)
            raise CUDARuntimeError("cudaErrorStreamCaptureUnsupported")
        while self.waiting:
            self.waiting.pop(0)()

    def is_capturing(self):
        return self.recording is not None

    def begin_capture(self):
        if not self.ptr:
            raise RuntimeError("the default stream cannot be captured")
        self.recording = []

    def end_capture(self):
        recorded, self.recording = self.recording, None
        if None in recorded:
            raise CUDARuntimeError("cudaErrorStreamCaptureInvalidated")
        return SimpleNamespace(launch=lambda: get_current_stream().waiting.extend(recorded))


Stream.null = Stream(null=True)


def get_current_stream():
    return (getattr(Stream._entered, "stack", None) or [Stream.null])[-1]


class Event:
    def record(self):
        get_current_stream().enqueue(lambda: setattr(self, "time", time.perf_counter()))

    def synchronize(self):
        get_current_stream().synchronize()


class Device(nullcontext):
    id, compute_capability = 0, "87"

    def synchronize(self):
        for stream in list(Stream.by_ptr.values()):
            stream.synchronize()


pool, _allocators = [], []


def add_to_pool(memory):
    """cupy/cuda/memory.pyx: a pool keeps each dropped array, so queued work may still use it."""
    if _allocators:
        _allocators[-1](memory.nbytes)
    pool.append(memory)
    return memory


@contextmanager
def using_allocator(allocator):
    """cupy/cuda/__init__.py. The allocator is asked, and may raise, but its block is not used."""
    _allocators.append(allocator)
    try:
        yield
    finally:
        _allocators.pop()


def reset_state():
    for stream in Stream.by_ptr.values():
        stream.waiting.clear()
    pool.clear()
    launched_kernels.clear()
    gpu.get_driver_symbol = _get_real_driver_symbol


class MemoryPointer:
    """cupy/cuda/memory.pyx"""

    def __init__(self, memory):
        self.memory, self.ptr = memory, memory.ctypes.data

    def __add__(self, offset):
        return MemoryPointer(self.memory[offset:])

    def copy_from_host_async(self, host, size):
        self._copy(self.ptr, host, size)

    def copy_to_host_async(self, host, size):
        self._copy(host, self.ptr, size)

    def _copy(self, *arguments):
        if get_current_stream().is_capturing():
            raise RuntimeError("transfers to and from the host are refused during a capture")
        get_current_stream().enqueue(ctypes.memmove, *arguments)


def memcpyAsync(to, source, size, kind, stream):
    """cupy_backends/cuda/api/runtime.pyx, which has no such guard."""
    assert kind == 4 and all(type(number) is int for number in (to, source, size, stream))
    Stream.by_ptr[stream].enqueue(ctypes.memmove, to, source, size)


class ndarray(np.ndarray):
    def __new__(cls, shape, dtype, memptr):
        return super().__new__(cls, shape, dtype, memptr.memory)

    def __setitem__(self, where, values):
        get_current_stream().synchronize()  # In place of queueing it.
        super().__setitem__(where, values)

    def astype(self, dtype, copy=True):
        converted = super().astype(dtype, copy=copy)
        return converted if converted is self else add_to_pool(converted)

    def __dlpack_device__(self):
        return 2, 0

    @property
    def data(self):
        return MemoryPointer(self)

    def get(self):
        get_current_stream().synchronize()
        return np.array(self)


def _on_device(make):
    return lambda *arguments: add_to_pool(np.asarray(make(*arguments))).view(ndarray)


asarray, ascontiguousarray, zeros, full = map(
    _on_device, (np.array, np.ascontiguousarray, np.zeros, np.full)
)


def empty(shape, dtype):
    return full(shape, 123, dtype)


def copyto(to, source, casting="same_kind"):
    get_current_stream().enqueue(np.copyto, to, source, casting)


@cache
def load_library(name):
    return ctypes.CDLL(build_target("plain", name))


class RawKernel:
    """cupy/_core/raw.pyx"""

    def __init__(self, code, name, options=()):
        self.name = name

    def __call__(self, grid, block, arguments):
        """cupy/cuda/function.pyx: an argument is a device array, or one NumPy value."""
        assert self.name == "prae_letterbox"
        assert all(number.dtype == np.int32 and number.size == 1 for number in arguments[3:])
        pointers = [ctypes.c_void_p(array.data.ptr) for array in arguments[:3]]
        launch, numbers = load_library("emulated_letterbox").launch, map(int, arguments[3:])
        get_current_stream().enqueue(launch, *grid, *block, *pointers, *numbers)

    @property
    def kernel(self):
        """Installs the mock driver, which accepts this handle, until `reset_state`."""
        gpu.get_driver_symbol = lambda name: get_address(_DRIVER[name])
        return SimpleNamespace(ptr=get_address(load_library("emulated_kernels")[self.name]))


def get_address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


class LaunchConfig(ctypes.Structure):
    """cuda.h: the start of CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_size_t),
    )


_DRIVER, _thread_state, launched_kernels = {}, threading.local(), []
_POINTER, _POINTERS = ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
_ERROR_NAMES = {201: b"CUDA_ERROR_INVALID_CONTEXT", 900: b"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"}


def export_from_driver(*argument_types):
    def export(function):
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)
        _DRIVER[function.__name__] = prototype(lambda *arguments: function(*arguments) or 0)

    return export


@export_from_driver(ctypes.POINTER(LaunchConfig), _POINTER, _POINTERS, _POINTER)
def cuLaunchKernelEx(config, function, parameters, _):
    """CUDA: it needs a current context, and copies the parameters before it returns."""
    if not getattr(_thread_state, "context", None):
        return 201
    shim, config = load_library("emulated_kernels"), config.contents
    is_merge = function == get_address(shim.prae_merge)
    arguments = ctypes.string_at(parameters[0], shim.prae_shim_get_argument_size(is_merge))
    iteration = ctypes.c_int.from_address(parameters[1]).value
    launch = _POINTER(function), is_merge, arguments, iteration, *config.grid[:2], config.block[0]
    launched_kernels.append(function)
    return Stream.by_ptr[config.stream].enqueue(shim.prae_shim_launch, *launch)


@export_from_driver(ctypes.c_size_t)
def cuStreamSynchronize(stream):
    try:
        return Stream.by_ptr[stream].synchronize()
    except CUDARuntimeError:
        return 900


@export_from_driver(_POINTERS)
def cuCtxGetCurrent(context):
    context[0] = getattr(_thread_state, "context", None)


@export_from_driver(_POINTER)
def cuCtxSetCurrent(context):
    _thread_state.context = context


@export_from_driver(_POINTERS, ctypes.c_int)
def cuDevicePrimaryCtxRetain(context, device):
    context[0] = 1 + device


@export_from_driver(ctypes.c_int, ctypes.POINTER(ctypes.c_char_p))
def cuGetErrorName(result, name):
    name[0] = _ERROR_NAMES[result]


cuda = SimpleNamespace(
    alloc=lambda size: MemoryPointer(add_to_pool(np.full(size, 0x7B, np.uint8))),
    using_allocator=using_allocator,
    Device=Device,
    Stream=Stream,
    Event=Event,
    get_elapsed_time=lambda start, end: 1e3 * (end.time - start.time),
    get_current_stream=get_current_stream,
    runtime=SimpleNamespace(
        getDevice=lambda: 0,
        memcpyAsync=memcpyAsync,
        memcpyDefault=4,
        CUDARuntimeError=CUDARuntimeError,
    ),
)
cupyx = SimpleNamespace(zeros_pinned=lambda *arguments: add_to_pool(np.zeros(*arguments)))

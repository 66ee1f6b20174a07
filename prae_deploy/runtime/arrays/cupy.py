"""The CUDA kernels, compiled by CuPy and launched through the driver.

They are compiled from the sources on first use: edit `plugins/cuda` or `plugins/core` and rerun.
"""

import hashlib
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any

from ... import _native
from ...errors import import_optional
from ...libraries import sources_dir
from .. import gpu

type Node = _native.CpCluster | _native.PNms

TUNING = _native.Tuning()


def get_kernel_source(is_oriented: bool = False) -> tuple[str, tuple[str, ...]]:
    """The code and the options for NVRTC, of the kernels for upright or for oriented boxes."""
    plugins = sources_dir() / "plugins"
    headers = sorted([*plugins.glob("core/*.h"), *plugins.glob("cuda/*.*h")])
    # CuPy's cache on disk does not look into included files, so their digest goes into the code.
    digest = hashlib.sha256(b"".join(header.read_bytes() for header in headers)).hexdigest()
    name = "oriented_kernels" if is_oriented else "kernels"
    code = f'#include "cuda/{name}.cuh"  // {digest}\n'
    return code, ("--std=c++17", "--fmad=false", f"-I{plugins}")


@cache
def _compile_kernel(name: str) -> Any:
    code, options = get_kernel_source(name.startswith("prae_oriented_"))
    return import_optional("cupy", "a CUDA kernel").RawKernel(code, name, options=options)


def wrap_stream(handle: int, device: int | None = None) -> Any:
    """Another library's stream on the current `device`, for CuPy."""
    if device is None:
        device = import_optional("cupy", "a CUDA kernel").cuda.runtime.getDevice()
    return _create_stream_wrapper(handle, device)


@lru_cache(256)
def _create_stream_wrapper(handle: int, device: int) -> Any:
    foreign = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    return import_optional("cupy", "a CUDA kernel").cuda.Stream.from_external(foreign)


class LaunchPlan:
    """A node's launches on the current device. Each input is (type, shape, strides, layout)."""

    def __init__(
        self,
        node: Node,
        inputs: Sequence[Any],
        labelled: bool = False,
        trimmed: bool = False,
        tuning: _native.Tuning = TUNING,
    ) -> None:
        self._native = node.Plan(node, inputs, labelled, trimmed, tuning)
        self.batch, self.rows = inputs[0][1][0], self._native.rows
        self.workspace_bytes = self._native.workspace_bytes
        self._cuda = import_optional("cupy", "a CUDA kernel").cuda
        # One native call replaces a Python call for each kernel, and can set launch attributes.
        used_names = {name for name, *_ in self._native.launches}
        kernels = [
            _compile_kernel(name).kernel.ptr if name in used_names else 0
            for name in _native.KERNEL_NAMES
        ]
        device = self._cuda.Device()
        self._launcher = _native.KernelLauncher(
            gpu.get_driver_symbol, kernels, device.id, int(device.compute_capability) >= 90
        )
        self.launch_and_wait = partial(self._native.run, self._launcher)
        """`launch_kernels` on a given stream, then a wait. Counts must be in pinned memory."""

    def launch_kernels(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int | None = None,
    ) -> None:
        """Enqueues the kernels on these addresses, by default on CuPy's current stream.

        It neither allocates nor waits, so a CUDA graph can capture it.
        """
        stream = self._cuda.get_current_stream().ptr if stream is None else stream
        self._native.launch(self._launcher, inputs, outputs, workspace, stream)

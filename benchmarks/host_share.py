"""What a repeated `postprocess` on a GPU costs in our own code. It needs no GPU.

The driver's launches and waits are stubs, and torch's tensors and allocator are the CPU's.
"""

import ctypes
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

import prae_deploy
from benchmarks.goals import format_maximum_goal
from benchmarks.workloads import BenchmarkData
from prae_deploy.benchmark.report import TimingRow, TimingTable
from prae_deploy.benchmark.timing import time_interleaved
from prae_deploy.runtime import gpu
from prae_deploy.runtime.arrays import backends, conversion, cupy

GOAL = 25e-6


class StubBackend(backends.TorchGpuBackend):
    def __init__(self) -> None:
        super().__init__(0, torch)
        self.device = torch.device("cpu")

    def get_stream_handle(self) -> int:
        return 0


def time_host(data: BenchmarkData, seconds: float) -> TimingTable:
    cuda = SimpleNamespace(
        alloc=lambda size: SimpleNamespace(ptr=1 << 20),
        runtime=SimpleNamespace(getDevice=lambda: 0),
        Device=lambda: SimpleNamespace(id=0, compute_capability="90"),
    )
    # Stands in for every driver function: it ignores its arguments and returns 0.
    no_op = ctypes.cast(ctypes.CDLL("libm.so.6").fegetround, ctypes.c_void_p).value
    kernel = SimpleNamespace(kernel=SimpleNamespace(ptr=0))
    stubs = {"cupy": SimpleNamespace(cuda=cuda), "cupyx": SimpleNamespace(zeros_pinned=np.zeros)}
    with mock.patch.dict(sys.modules, stubs):
        backend, rows = StubBackend(), []
        with (
            mock.patch.object(cupy, "_compile_kernel", lambda name: kernel),
            mock.patch.object(gpu, "get_driver_symbol", lambda name: no_op),
            mock.patch.object(
                conversion,
                "get_array_backend",
                lambda arrays: backends.get_array_backend(arrays) and backend,
            ),
        ):
            for workload in (
                data.get_workload(data.primary_models[-1], fused) for fused in (False, True)
            ):
                samples = [[*map(torch.from_numpy, workload.samples[0].tensors)]]
                methods: dict[str, Any] = {
                    function.__name__: partial(function, head=workload.head)
                    for function in (prae_deploy.postprocess, prae_deploy.postprocess_padded)
                }
                timings = time_interleaved(methods, samples, seconds)
                share = format_maximum_goal(timings["postprocess"].median / GOAL, 1)
                rows.append(TimingRow(workload.name, timings, {"Of the goal": share}))
    return TimingTable("The host's share of a call on a GPU", "µs", rows)

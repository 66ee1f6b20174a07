"""The kernels' times on a GPU beside torchvision's, and a sweep of their launch parameters.

python -m benchmarks.gpu [SECTION ...] [--data DIRECTORY] [--json FILE]
"""

import argparse
import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.ops import batched_nms

import prae_deploy
from benchmarks import workloads
from benchmarks.goals import format_maximum_goal, format_minimum_goal
from benchmarks.gpu_docs import BATCHES_TITLE, EAGER, KERNELS, LATENCY_TITLE, PIPELINE
from benchmarks.gpu_heads import time_box_branches
from benchmarks.lower_bound import get_selection_scores
from benchmarks.workloads import BenchmarkData, Workload
from prae_deploy import _native
from prae_deploy.benchmark.agreement import check_agreement
from prae_deploy.benchmark.machine import describe_machine
from prae_deploy.benchmark.report import TimingRow, TimingTable, save_json
from prae_deploy.benchmark.timing import Timing, time_interleaved
from prae_deploy.benchmark.torch_nms import TorchPipeline, copy_to_host, get_nms_threshold
from prae_deploy.errors import import_optional
from prae_deploy.runtime.arrays.backends import get_array_backend
from prae_deploy.runtime.arrays.cupy import LaunchPlan
from prae_deploy.runtime.arrays.nodes import get_cluster_node
from prae_deploy.spec.settings import Settings

PADDED, HALF, CHANNELS_LAST = "postprocess_padded", "Kernels, half", "Kernels, half, HWC8"
GRAPH, NMS = "postprocess_padded, captured", "batched_nms"
GOALS = {"deploy": 10e-6, "eval": 100e-6}
SIZES = 100, 1000, 3000, 30_000
SWEEP: dict[str, Sequence[float]] = {
    "tile_anchors": (32, 128),
    "select_threads": (512,),
    "spread_threads": (128, 512),
    "spread_blocks": (128, 256),
    "few_candidates": (64, 128),
    "team_lanes": (4, 16),
    "unsorted_candidates": (1024,),
    "dependent_launch": (True,),
}


class GpuBenchmark:
    """Inputs rotate, in up to ten copies, until their scores fill `rotation` bytes."""

    def __init__(self, seconds: float, rotation: int = 200 << 20, replays: int = 30) -> None:
        self.cupy = import_optional("cupy", "the GPU benchmark")
        self.seconds, self.rotation, self.replays = seconds, rotation, replays
        # A copy reads each byte and writes it.
        source, target = (self.cupy.zeros(2 * rotation, np.uint8) for _ in range(2))
        copy = self.time_replays([partial(self.cupy.copyto, target, source)])
        self.bandwidth = 2 * source.nbytes / copy.median

    def time_replays(self, calls: Sequence[Callable[[], None]]) -> Timing:
        """The device's time for one call, from replays of a graph that makes all of them."""
        cuda = self.cupy.cuda
        cuda.Device().synchronize()
        with cuda.Stream(non_blocking=True) as stream:
            calls[0]()  # Compiles.
            stream.begin_capture()
            for call in calls:
                call()
            graph, seconds = stream.end_capture(), []
            start, end = cuda.Event(), cuda.Event()
            for _ in range(self.replays + 1):
                start.record()
                graph.launch()
                end.record()
                end.synchronize()
                seconds.append(cuda.get_elapsed_time(start, end) / 1e3 / len(calls))
                if len(seconds) > 2 and sum(seconds) * len(calls) > self.seconds:
                    break
        return Timing.from_samples(seconds[1:])

    def upload_workload(self, workload: Workload, dtype: type = np.float32) -> list[list[Any]]:
        read = get_selection_scores(workload.head, workload.samples[0].tensors)
        size = sum(view.nbytes for view in read) * len(workload.samples)
        samples = workload.samples * min(-(-self.rotation // size), 10)
        return [
            [self.cupy.asarray(tensor, dtype) for tensor in sample.tensors] for sample in samples
        ]

    def time_kernels(
        self, workload: Workload, preset: str, inputs: list[list[Any]], **overrides: float
    ) -> Timing:
        """The first result is checked against the CPU's."""
        tuning = _native.Tuning()
        for name, value in overrides.items():
            setattr(tuning, name, value)
        node, backend = (
            get_cluster_node(workload.head, (), preset).native,
            get_array_backend(inputs[0]),
        )
        dtype = _native.DataType.HALF if inputs[0][0].itemsize == 2 else _native.DataType.FLOAT
        specs = [(dtype, x.shape, backend.get_strides(x), _native.Layout.LINEAR) for x in inputs[0]]
        plan = LaunchPlan(node, specs, tuning=tuning)
        on_cpu = [array.get() for array in inputs[0]]
        expected = prae_deploy.postprocess_padded(on_cpu, workload.head, preset)[:6]
        outputs = [self.cupy.zeros(array.shape, array.dtype) for array in expected]
        workspace = self.cupy.cuda.alloc(plan.workspace_bytes)

        def get_addresses(arrays: Sequence[Any]) -> list[int]:
            return [array.data.ptr for array in arrays]

        launch = partial(
            plan.launch_kernels, outputs=get_addresses(outputs), workspace=workspace.ptr
        )
        timing = self.time_replays(
            [partial(launch, get_addresses(tensors)) for tensors in inputs[::-1]]
        )
        for output, expected_output in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(output.get(), expected_output)
        return timing

    def to_channels_last(self, array: Any) -> Any:
        """The same [B,C,H,W], stored as TensorRT's kHWC8."""
        batch, channels, height, width = array.shape
        stored = self.cupy.zeros((batch, height, width, -(-channels // 8) * 8), array.dtype)
        view = stored.transpose(0, 3, 1, 2)[:, :channels]
        view[...] = array
        return view

    def time_eager(self, workload: Workload, preset: str, device: str) -> dict[str, Timing]:
        """Wall time from Python, each method waiting for its result. Peers get a decoded head."""
        settings = Settings.from_preset(preset)
        pipeline = TorchPipeline(workload.decoded_head, settings)
        samples = []
        for sample in workload.samples:
            decoded = torch.from_numpy(sample.decoded).to(device)
            tensors = [torch.from_numpy(tensor).to(device) for tensor in sample.tensors]
            samples.append(
                (tensors, decoded, [pipeline.select_candidates([rows]) for rows in decoded])
            )
        methods: dict[str, Callable[[Any], Any]] = {
            EAGER: lambda sample: prae_deploy.postprocess(sample[0], workload.head, preset),
            PADDED: lambda sample: prae_deploy.postprocess_padded(sample[0], workload.head, preset),
            PIPELINE: lambda sample: pipeline([sample[1]]),
            NMS: lambda sample: [
                batched_nms(*image, get_nms_threshold(settings)) for image in sample[2]
            ],
        }
        results = (copy_to_host(methods[name](samples[0])) for name in (EAGER, PIPELINE))
        check_agreement("postprocess and torchvision", *results)

        return self.time_synchronized(methods, samples)

    def time_captured(
        self, workload: Workload, preset: str, inputs: list[list[Any]]
    ) -> dict[str, Timing]:
        """Wall time from Python to replay one call's graph and wait for it."""
        self.cupy.cuda.Device().synchronize()
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            graphs = []
            for tensors in inputs[: len(workload.samples)]:
                prae_deploy.postprocess_padded(tensors, workload.head, preset)
                stream.begin_capture()
                rows = prae_deploy.postprocess_padded(tensors, workload.head, preset)
                graphs.append((stream.end_capture(), rows))
            return self.time_synchronized({GRAPH: lambda graph: graph[0].launch()}, graphs)

    def time_synchronized(
        self, methods: dict[str, Callable[[Any], Any]], samples: list[Any]
    ) -> dict[str, Timing]:
        synchronize = self.cupy.cuda.Device().synchronize

        def call(method: Callable[[Any], Any], sample: Any) -> None:
            method(sample)
            synchronize()

        calls = {name: partial(call, method) for name, method in methods.items()}
        return time_interleaved(calls, samples, self.seconds)


def compare_with_torchvision(
    bench: GpuBenchmark, title: str, selected_workloads: Sequence[Workload], device: str
) -> TimingTable:
    rows = []
    for workload in selected_workloads:
        inputs, half_inputs = (
            bench.upload_workload(workload),
            bench.upload_workload(workload, np.float16),
        )
        scores = get_selection_scores(workload.head, workload.samples[0].tensors)
        read_seconds = sum(view.nbytes for view in scores) / bench.bandwidth
        for preset, goal in GOALS.items():
            timings = {
                KERNELS: bench.time_kernels(workload, preset, inputs),
                HALF: bench.time_kernels(workload, preset, half_inputs),
            }
            if workload.head.box_coding.is_grid_based:
                stored = [[*map(bench.to_channels_last, tensors)] for tensors in half_inputs]
                timings[CHANNELS_LAST] = bench.time_kernels(workload, preset, stored)
            timings |= bench.time_captured(workload, preset, inputs)
            timings |= bench.time_eager(workload, preset, device)
            kernels, pipeline = timings[KERNELS].median, timings[PIPELINE].median
            notes = {
                "Pipeline / kernels": format_minimum_goal(pipeline / kernels, 10),
                "batched_nms / kernels": format_minimum_goal(timings[NMS].median / kernels, 3),
                "Pipeline / postprocess": format_minimum_goal(pipeline / timings[EAGER].median, 10),
            }
            if len(inputs[0][0]) == 1:
                notes["Kernels / goal for an H100"] = format_maximum_goal(kernels / goal, 1)
            elif preset == "deploy" and not workload.head.channels_last[0]:
                notes["Kernels / reading the scores"] = format_maximum_goal(
                    kernels / read_seconds, 2
                )
            rows.append(TimingRow(f"{workload.name}, {preset}", timings, notes))
    return TimingTable(title, "µs", rows)


def time_latency(bench: GpuBenchmark, data: BenchmarkData, device: str = "cuda") -> TimingTable:
    selected = []
    for name in data.primary_models:
        selected += [data.get_workload(name), data.get_workload(name, fused=True)]
    return compare_with_torchvision(
        bench, LATENCY_TITLE, [*selected, workloads.make_dense_crowd()], device
    )


def time_batches(bench: GpuBenchmark, data: BenchmarkData, device: str = "cuda") -> TimingTable:
    selected = [workloads.make_batched(data.get_workload(name), 32) for name in data.primary_models]
    return compare_with_torchvision(bench, BATCHES_TITLE, selected, device)


def time_boxes(
    bench: GpuBenchmark, data: BenchmarkData, device: str = "cuda", sizes: Sequence[int] = SIZES
) -> TimingTable:
    """Both from Python, on torch tensors, keeping every box that they do not remove."""
    rows, threshold = [], get_nms_threshold(Settings.from_preset("eval"))
    methods: dict[str, Callable[[Any], Any]] = {
        "cp_cluster": lambda sample: prae_deploy.cp_cluster(
            sample[0], sample[1], sample[2], "eval"
        ),
        NMS: lambda sample: batched_nms(*sample, threshold),
    }
    for size in sizes:
        box_sets = workloads.make_candidate_sets(data.get_workload(data.primary_models[-1]), size)[
            :20
        ]
        samples = [[torch.from_numpy(array).to(device) for array in sample] for sample in box_sets]
        timings = bench.time_synchronized(methods, samples)
        ratio = timings[NMS].median / timings["cp_cluster"].median
        rows.append(TimingRow(f"{size:,} boxes", timings, {"Speed-up": f"{ratio:.2f}"}))
    return TimingTable("Boxes to detections", "µs", rows)


def sweep_tuning(bench: GpuBenchmark, data: BenchmarkData) -> TimingTable:
    """One parameter at a time. Put the winners into `Tuning`, in plugins/cuda/plan.h."""
    selected = [data.get_workload(name, fused=True) for name in data.primary_models]
    selected += [
        workloads.make_batched(data.get_workload(data.primary_models[-1]), 32),
        workloads.make_dense_crowd(),
    ]
    uploads = [(workload, bench.upload_workload(workload)) for workload in selected]
    rows = []
    for overrides in [{}, *({name: value} for name, values in SWEEP.items() for value in values)]:
        timings = {
            f"{workload.name}, {preset}": bench.time_kernels(workload, preset, inputs, **overrides)
            for workload, inputs in uploads
            for preset in GOALS
        }
        rows.append(
            TimingRow(
                "".join(f"{key} {value}" for key, value in overrides.items()) or "default", timings
            )
        )
    return TimingTable("Launch parameters", "µs", rows)


SECTIONS: dict[str, Callable[[GpuBenchmark, BenchmarkData], TimingTable]] = {
    "latency": time_latency,
    "batches": time_batches,
    "boxes": time_boxes,
    "box_branches": lambda _, data: time_box_branches(data.models["yolov8n"], seconds=1),
    "sweep": sweep_tuning,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="default: latency")
    parser.add_argument("--data", type=Path, help="has models/ and coco/; else the demo is used")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    if "box_branches" in arguments.sections and not arguments.data:
        parser.error("box_branches needs --data, for yolov8n")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", prae_deploy.TruncationWarning)
    print("; ".join(f"{name} {value}" for name, value in describe_machine().items()))
    bench, data, tables = GpuBenchmark(seconds=0.25), BenchmarkData(arguments.data), []
    print(f"Memory bandwidth: {bench.bandwidth / 1e9:,.0f} GB/s\n")
    for section in arguments.sections or ["latency"]:
        tables.append(SECTIONS[section](bench, data))
        print(tables[-1].to_markdown(), flush=True)
        if arguments.json:
            save_json(tables, arguments.json)


if __name__ == "__main__":
    main()

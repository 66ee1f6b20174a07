"""The speed suite's sections on head tensors and on boxes."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torchvision.ops import batched_nms

import prae_deploy
from benchmarks import workloads
from benchmarks.checks import check_against_decomposition, check_equivalence, check_mutual_agreement
from benchmarks.goals import format_maximum_goal, format_minimum_goal
from benchmarks.lower_bound import get_selection_scores, scan_scores
from benchmarks.node_graphs import (
    make_cluster_runner,
    make_nms_runner,
    merge_with_decomposition,
    unpad_detections,
)
from benchmarks.workloads import BenchmarkData, Sample, Workload
from prae_deploy.benchmark.agreement import check_agreement
from prae_deploy.benchmark.graph_nms import parse_onnx_nms
from prae_deploy.benchmark.report import TimingRow, TimingTable
from prae_deploy.benchmark.timing import time_interleaved
from prae_deploy.benchmark.torch_nms import TorchPipeline, copy_to_host, get_nms_threshold
from prae_deploy.data.detections import Detections
from prae_deploy.spec.settings import Settings, Target

POSTPROCESS, TORCH, ONNX_NMS, LOWER_BOUND = (
    "postprocess",
    "torchvision pipeline",
    "ONNX Runtime NMS",
    "Lower bound",
)
PRESETS = "deploy", "eval"
CUSTOM_OP = "custom op"
NODE_TARGETS: dict[str, Target] = {
    CUSTOM_OP: "tensorrt",
    "body of `any`": "any",
    "body of `portable`": "portable",
}


def time_headline(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time `postprocess`, its peers and its lower bound on the primary models' decoded heads."""
    rows = []
    for model in data.primary_models:
        for preset in PRESETS:
            rows.append(
                row := _time_against_peers(data.get_workload(model), preset, seconds, goal=4)
            )
            if preset == "deploy":
                goal_seconds = 1.25 * row.timings[LOWER_BOUND].median + 15e-6
                row.notes["Relative to 1.25 × lower bound + 15 µs"] = format_maximum_goal(
                    row.timings[POSTPROCESS].median / goal_seconds, 1
                )
    return TimingTable("Head tensor to detections", "µs", rows)


def time_heads(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time the same methods as `time_headline` on the other models, and on fused heads."""

    def iter_workloads() -> Iterator[Workload]:
        yield from (
            data.get_workload(name) for name in data.models if name not in data.primary_models
        )
        yield from (data.get_workload(name, fused=True) for name in data.models)

    return _time_workloads("Other heads", iter_workloads(), seconds)


def time_sizes(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time the same methods as `time_headline` at other batch, anchor and class counts."""

    def iter_variants() -> Iterator[Workload]:
        for source in map(data.get_workload, data.primary_models):
            yield workloads.make_batched(source, 8)
            yield workloads.make_batched(source, 32)
            yield workloads.make_mosaic(source)
            yield workloads.make_single_class(source)
            yield workloads.make_many_classes(source)
            yield data.make_empty_workload(source.name)
        yield workloads.make_dense_crowd()

    return _time_workloads("Other sizes", iter_variants(), seconds)


def time_boxes(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time `cp_cluster` and `batched_nms` at increasing box counts."""
    rows, threshold = [], get_nms_threshold(Settings.from_preset("eval"))

    def run_nms(sample: workloads.Candidates) -> torch.Tensor:
        return batched_nms(*map(torch.from_numpy, sample), threshold)

    for model in data.primary_models:
        medians: dict[int, float] = {}
        for size in (100, 300, 1000, 3000, 10_000, 30_000):
            samples = workloads.make_candidate_sets(data.get_workload(model), size)

            def run_cp_cluster(sample: workloads.Candidates) -> Detections:
                return prae_deploy.cp_cluster(*sample, preset="eval")

            kept = run_nms(samples[0]).numpy()
            detections = (
                [run_cp_cluster(samples[0])],
                [Detections(*(array[kept] for array in samples[0]))],
            )
            check_mutual_agreement("cp_cluster and batched_nms", *detections)
            timings = time_interleaved(
                {"cp_cluster": run_cp_cluster, "batched_nms": run_nms}, samples, seconds
            )
            medians[size] = timings["cp_cluster"].median
            notes = {
                "Speed-up": format_minimum_goal(timings["batched_nms"].median / medians[size], 2)
            }
            if size // 10 in medians:
                notes["Relative to 1/10 of the boxes"] = format_maximum_goal(
                    medians[size] / medians[size // 10], 15
                )
            rows.append(TimingRow(f"{model}, {size:,} boxes", timings, notes))
    return TimingTable("Boxes to detections", "µs", rows)


def time_threads(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time `postprocess` on a batch, with one thread and with two."""
    rows = []
    for model, size in product(data.primary_models, (8, 32)):
        workload = workloads.make_batched(data.get_workload(model), size)
        lower_bound_speed_up = f"{_measure_lower_bound_speed_up(workload, seconds):.2f}"
        for preset in PRESETS:
            methods = {
                "1 thread": _make_postprocess_method(workload, preset),
                "2 threads": _make_postprocess_method(workload, preset, threads=2),
            }
            expected, actual = (method(workload.samples[0]) for method in methods.values())
            check_against_decomposition(workload, preset, expected[0])
            check_equivalence(" and ".join(methods), expected, actual)
            timings = time_interleaved(methods, workload.samples, seconds)
            speed_up = timings["1 thread"].median / timings["2 threads"].median
            notes = {
                "Speed-up": format_minimum_goal(speed_up, 1.7),
                "Lower bound's speed-up": lower_bound_speed_up,
            }
            rows.append(TimingRow(f"{workload.name}, {preset}", timings, notes))
    return TimingTable("A batch on two threads", "µs", rows)


def _measure_lower_bound_speed_up(workload: Workload, seconds: float) -> float:
    """Return the speed-up that memory bandwidth allows for two threads."""

    def scan(sample: Sample, images: slice = slice(None)) -> None:
        scan_scores(
            get_selection_scores(workload.head, [tensor[images] for tensor in sample.tensors])
        )

    def scan_halves(sample: Sample) -> None:
        other = pool.submit(scan, sample, slice(1, None, 2))
        scan(sample, slice(0, None, 2))
        other.result()

    with ThreadPoolExecutor(1) as pool:
        timings = time_interleaved({"one": scan, "two": scan_halves}, workload.samples, seconds)
    return timings["one"].median / timings["two"].median


def time_nodes(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time the CpCluster custom op and its standard-op decompositions in ONNX Runtime."""
    rows = []
    for workload in (data.get_workload(model, fused=True) for model in data.primary_models):
        samples = [sample.tensors for sample in workload.samples]
        for preset in PRESETS:
            methods = {
                name: make_cluster_runner(workload.head, samples[0], preset, target)
                for name, target in NODE_TARGETS.items()
            }
            results = {name: unpad_detections(run(samples[0])) for name, run in methods.items()}
            expected = results.pop(CUSTOM_OP)
            for name, actual in results.items():
                check_equivalence(f"{CUSTOM_OP} and {name}", expected, actual)
            timings = time_interleaved(methods, samples, seconds)
            rows.append(TimingRow(f"{workload.name}, {preset}", timings))
    return TimingTable("The CpCluster node alone, in ONNX Runtime", "µs", rows)


def time_merging(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time both P-NMS methods on two and on four members."""
    rows = []
    for preset in PRESETS:
        member_results = [
            [_make_postprocess_method(workload, preset)(sample)[0] for sample in workload.samples]
            for workload in map(data.get_workload, data.primary_models * 2)
        ]
        for member_count in (2, 4):
            samples = list(zip(*member_results[:member_count], strict=True))
            methods = {
                merge: partial(prae_deploy.p_nms, merge=merge) for merge in ("weighted", "paper")
            }
            for name, method in methods.items():
                expected = merge_with_decomposition(samples[0], name)
                check_equivalence(f"the decomposition and {name}", [expected], [method(samples[0])])
            size = np.median([sum(map(len, sample)) for sample in samples])
            timings = time_interleaved(methods, samples, seconds)
            rows.append(
                TimingRow(f"{member_count} members, {preset}", timings, {"Boxes": f"{size:,.0f}"})
            )
    return TimingTable("P-NMS", "µs", rows)


def _time_workloads(title: str, items: Iterable[Workload], seconds: float) -> TimingTable:
    rows = [
        _time_against_peers(item, preset, seconds, goal=2) for item in items for preset in PRESETS
    ]
    return TimingTable(title, "µs", rows)


def _time_against_peers(workload: Workload, preset: str, seconds: float, goal: float) -> TimingRow:
    settings, head, samples = Settings.from_preset(preset), workload.decoded_head, workload.samples
    run_postprocess, pipeline = (
        _make_postprocess_method(workload, preset),
        TorchPipeline(head, settings),
    )
    onnx_nms = make_nms_runner(head, [samples[0].decoded], settings)
    views = {id(sample): get_selection_scores(workload.head, sample.tensors) for sample in samples}
    methods: dict[str, Callable[[Sample], Any]] = {
        POSTPROCESS: run_postprocess,
        TORCH: lambda sample: pipeline([torch.from_numpy(sample.decoded)]),
        ONNX_NMS: lambda sample: onnx_nms([sample.decoded]),
        LOWER_BOUND: lambda sample: scan_scores(views[id(sample)]),
    }

    check_against_decomposition(workload, preset, run_postprocess(samples[0])[0])
    counts = []
    for sample in samples:
        results = run_postprocess(sample)
        counts += [detections.candidates or 0 for detections in results]
        check_mutual_agreement(
            f"{POSTPROCESS} and the {TORCH}", results, copy_to_host(methods[TORCH](sample))
        )
        nms_detections = parse_onnx_nms(methods[ONNX_NMS](sample), len(results))
        check_agreement(
            f"{POSTPROCESS} and {ONNX_NMS}", results, nms_detections
        )  # ONNX NMS is always multi-label.

    timings = time_interleaved(methods, samples, seconds)
    speed_up = min(timings[TORCH].median, timings[ONNX_NMS].median) / timings[POSTPROCESS].median
    notes = {
        "Candidates": f"{np.median(counts):,.0f}",
        "Speed-up": format_minimum_goal(speed_up, goal),
    }
    return TimingRow(f"{workload.name}, {preset}", timings, notes)


def _make_postprocess_method(
    workload: Workload, preset: str, **options: Any
) -> Callable[[Sample], list[Detections]]:
    postprocess, head = prae_deploy.postprocess, workload.head_name or workload.head
    return lambda sample: postprocess(sample.tensors, head, preset, **options)

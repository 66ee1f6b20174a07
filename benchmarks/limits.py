"""Time and memory of the functions on arrays at ten times the size, one dimension at a time.

python -m benchmarks.limits [--data DIRECTORY]
"""

import argparse
import ctypes
import multiprocessing
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import prae_deploy
from benchmarks import workloads
from benchmarks.workloads import Floats
from prae_deploy.benchmark.report import TimingRow, TimingTable
from prae_deploy.benchmark.timing import time_interleaved
from prae_deploy.spec.head import Head


def get_heap_bytes() -> int:
    """Return the number of bytes that glibc's malloc has allocated."""

    class Statistics(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Statistics
    mapped, in_use = 4, 7
    return int(mallinfo().counts[mapped] + mallinfo().counts[in_use])


def measure_case(name: str, head: Head, tensor: Floats, options: dict[str, Any]) -> TimingRow:
    """Measure the time and the retained memory of `postprocess`. It needs a fresh process."""

    def run(sample: Floats) -> list[prae_deploy.Detections]:
        return prae_deploy.postprocess(sample, head, "eval", **options)

    before = get_heap_bytes()
    results = run(tensor)  # Scratch memory is kept for the next call, so it is counted here.
    notes = {
        "Input, MB": f"{tensor.nbytes / 1e6:,.1f}",
        "Candidates": f"{sum(detections.candidates or 0 for detections in results):,}",
        "Memory reserved, MB": f"{(get_heap_bytes() - before) / 1e6:,.1f}",
    }
    return TimingRow(name, time_interleaved({"postprocess": run}, [tensor]), notes)


def make_boxes(count: int, coincident: bool, seed: int = 0) -> prae_deploy.Detections:
    """Return boxes of one class: identical, or scattered at a density independent of `count`."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 0 if coincident else 40 * count**0.5, (count, 2)).astype(np.float32)
    scores = rng.uniform(0.3, 1, count).astype(np.float32)
    return prae_deploy.Detections(
        np.hstack([corners, corners + 20]), scores, np.zeros(count, np.int32)
    )


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the CPU time of `function`, including a call that rejects input past a limit."""
    start = time.process_time()
    with suppress(prae_deploy.PraeError):
        function()
    return time.process_time() - start


def print_scaling() -> None:
    """Print the CPU time of `cp_cluster` and `p_nms` at increasing box counts."""
    prae_deploy.p_nms([make_boxes(1, coincident=False)])  # The first call imports modules.
    print("| Function | Boxes | Count | CPU time, ms |\n|---|---|---|---|")
    for layout in ("scattered", "coincident"):
        coincident = layout == "coincident"
        for count in (5_000, 50_000, 1_100_000):
            single = make_boxes(count, coincident)
            calls = {"cp_cluster": partial(prae_deploy.cp_cluster, single.boxes, single.scores)}
            members = [make_boxes(count // 2, coincident, seed) for seed in range(2)]
            calls["p_nms, one member"] = partial(prae_deploy.p_nms, [single])
            calls["p_nms, two members"] = partial(prae_deploy.p_nms, members)
            calls["p_nms, paper"] = partial(prae_deploy.p_nms, members, merge="paper")
            for name, call in calls.items():
                print(f"| {name} | {layout} | {count:,} | {1e3 * measure_cpu_seconds(call):,.1f} |")


def main() -> None:
    """Print the time and memory table, and then the scaling table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="contains models/ and coco/; default: the demo")
    data = workloads.BenchmarkData(parser.parse_args().data)
    baseline = data.get_workload(data.primary_models[-1])
    head, image = baseline.head, baseline.samples[0].decoded
    classes = workloads.make_many_classes(baseline, 10 * head.num_classes)
    anchors = np.concatenate([image] * 10, axis=1 if head.channels_last[0] else 2)
    all_pairs = {"score_threshold": 0.0}
    cases = [
        (f"{baseline.name}, eval", head, image, {}),
        ("Ten times the classes", classes.head, classes.samples[0].decoded, {}),
        ("Ten times the batch", head, image.repeat(10, axis=0), {}),
        ("Ten times the anchors", head, anchors, {}),
        ("Threshold 0", head, image, all_pairs),
        (
            "Threshold 0, with 38,400 candidates",
            head,
            image,
            all_pairs | {"max_candidates": 38_400},
        ),
        ("Threshold 0, with 3,000 detections", head, image, all_pairs | {"max_detections": 3000}),
    ]
    rows = []
    for case in cases:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows.append(pool.apply(measure_case, case))
    print(TimingTable("Ten times the baseline size", "µs", rows).to_markdown())
    print_scaling()


if __name__ == "__main__":
    main()

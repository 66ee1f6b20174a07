"""The time that fusion, sparse heads and `rect` each save, from the timings of whole models."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import numpy as np

from ..spec.letterbox import Size
from .models import DENSE, FUSED, RECT, TRUNCATED_NETWORK, UNFUSED, Benchmark
from .report import TimingRow, TimingTable
from .timing import Timing

SAVING = "Share saved"


def make_savings_table(benchmark: Benchmark, timings: Mapping[str, Timing]) -> TimingTable:
    """Return a row for each optimization that `timings` has a method without and with.

    Each row starts from the one before it, and every share is of the first row's time before.

    Args:
        benchmark: Gives the sizes of the frames and of the network's input.
        timings: The result of its `time_methods`.
    """
    rect_size = _format_sizes(x.input_size for x in benchmark.rect_transforms)
    full_size = _format_sizes([benchmark.metadata.preprocessing.size])
    # By the method that results from each optimization.
    labels = {
        DENSE: "fusion",
        FUSED: "sparse head" if DENSE in timings else "fusion",
        RECT: f"padding: {rect_size} instead of {full_size}",
    }
    methods = [name for name in (UNFUSED, TRUNCATED_NETWORK, *labels) if name in timings]
    rows = []
    for before, after in pairwise(methods):
        saved = np.subtract(timings[before].each_call, timings[after].each_call)
        share = np.median(saved / timings[methods[0]].each_call)
        pair = {"Before": timings[before], "After": timings[after]}
        rows.append(TimingRow(labels[after], pair, {SAVING: f"{share:z.0%}"}))
    frame_size = _format_sizes(x.image_size for x in benchmark.transforms)
    return TimingTable(f"What each step saves, on frames of {frame_size}", "ms", rows)


def _format_sizes(sizes: Iterable[Size]) -> str:
    first, *others = set(sizes)
    return f"{1 + len(others)} sizes" if others else "{}×{}".format(*first)

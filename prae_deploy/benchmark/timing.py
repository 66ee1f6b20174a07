"""Interleaved timing of several methods in one process."""

import gc
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..evaluation.bootstrap import RESAMPLES, compute_confidence_interval

MIN_ROUNDS = 5
_MIN_CALLS_FOR_P99 = 300
# The initial cache state is negligible for a call that takes longer than this.
_WARMUP_CUTOFF_SECONDS = 0.01


@dataclass(frozen=True)
class Timing:
    """Statistics of the duration of one call, in seconds."""

    median: float
    p99: float | None
    """None if there were too few calls to estimate it."""
    calls: int
    each_call: Sequence[float] = ()

    @classmethod
    def from_samples(cls, seconds: Sequence[float]) -> "Timing":
        """Summarize the duration of each call."""
        median, p99 = np.percentile(seconds, [50, 99]).tolist()
        return cls(
            median, p99 if len(seconds) >= _MIN_CALLS_FOR_P99 else None, len(seconds), seconds
        )

    def compute_ratio(self, other: "Timing") -> "Ratio":
        """Return the median per-round ratio to `other`, from the same `time_interleaved` call.

        Pairing by round cancels drift and the cost differences between samples.
        """
        ratios = np.divide(self.each_call, other.each_call)
        resamples = np.random.default_rng(0).choice(ratios, (RESAMPLES, len(ratios)))
        return Ratio(
            float(np.median(ratios)), *compute_confidence_interval(np.median(resamples, axis=1))
        )


class Ratio(NamedTuple):
    """A median ratio, with its 95% bootstrap confidence interval."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        decimals = 3 if self.median < 2 else 1
        return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(*self, n=decimals)


def time_interleaved[T](
    methods: Mapping[str, Callable[[T], object]], samples: Sequence[T], seconds: float = 1.0
) -> dict[str, Timing]:
    """Time each method on each sample, in complete passes over `samples`.

    The method order is shuffled every round, so that drift affects all methods equally. A short
    call follows an untimed warm-up call on the same sample. Garbage collection is off meanwhile.

    Args:
        methods: The callables, by name. One that uses a GPU must synchronize before it returns.
        samples: Their arguments.
        seconds: The minimum total duration. At least `MIN_ROUNDS` rounds run.

    Returns:
        The timings by method name.
    """
    times: dict[str, list[float]] = {name: [] for name in methods}
    order, rng = list(methods), random.Random(0)
    for method in methods.values():
        method(samples[0])  # ONNX Runtime allocates in its first two runs.
    deadline, round_count = time.perf_counter() + seconds, 0
    gc.disable()
    try:
        # Whole passes only: samples differ in cost, and each must count equally.
        while round_count < MIN_ROUNDS or time.perf_counter() < deadline:
            for sample in samples:
                rng.shuffle(order)
                for name in order:
                    method, durations = methods[name], times[name]
                    if not durations or durations[-1] < _WARMUP_CUTOFF_SECONDS:
                        method(sample)
                    start = time.perf_counter()
                    method(sample)
                    durations.append(time.perf_counter() - start)
                round_count += 1
    finally:
        gc.enable()
    return {name: Timing.from_samples(durations) for name, durations in times.items()}

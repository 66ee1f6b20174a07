import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from prae_deploy import PraeError
from prae_deploy.benchmark import timing
from prae_deploy.benchmark.report import TimingRow, TimingTable, check_outputs, save_json
from prae_deploy.benchmark.timing import Timing, time_interleaved


class FakeClock:
    """A clock that only the methods advance."""

    def __init__(self, monkeypatch):
        self.now, self.calls = 0.0, []
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def make_method(self, name, seconds):
        def run(sample):
            self.calls.append((name, sample))
            self.now += seconds * sample

        return run


def test_methods_are_timed_separately_with_equal_calls_per_sample(monkeypatch):
    clock = FakeClock(monkeypatch)
    methods = {"short": clock.make_method("short", 1e-3), "long": clock.make_method("long", 0.1)}
    timings = time_interleaved(methods, [1, 2, 3], seconds=10)
    assert timings["short"].median == pytest.approx(2e-3)
    assert timings["long"].compute_ratio(timings["short"]) == pytest.approx((100, 100, 100))
    rounds, calls = timings["long"].calls // 3, Counter(clock.calls)
    assert timings["short"].calls == 3 * rounds and 10 <= clock.now < 11
    assert [calls["short", number] for number in (1, 2, 3)] == [
        2 * rounds + 1,
        2 * rounds,
        2 * rounds,
    ]
    assert [calls["long", number] for number in (1, 2, 3)] == [rounds + 2, rounds, rounds]


def test_call_count_controls_p99_and_interval_width():
    noise = np.random.default_rng(0).normal(2, 0.1, 1000)
    few, many = (
        Timing.from_samples(noise[:n]).compute_ratio(Timing.from_samples([1] * n))
        for n in (36, 1000)
    )
    assert 1.98 < many.low < many.high < 2.02 and few.high - few.low > 3 * (many.high - many.low)
    assert (Timing.from_samples(noise[:36]).p99, Timing.from_samples(noise).p99) == (
        None,
        pytest.approx(2.23, 0.02),
    )


def test_method_order_is_shuffled_each_round(monkeypatch):
    clock = FakeClock(monkeypatch)
    time_interleaved({name: clock.make_method(name, 1e-3) for name in "abc"}, [1], seconds=1)
    timed = "".join(name for name, _ in clock.calls[3::2])
    assert len({timed[start : start + 3] for start in range(0, len(timed), 3)}) == 6


TABLE = TimingTable(
    "Title",
    "µs",
    [
        TimingRow(
            "first", {"a": Timing(2.5e-6, 4e-6, 9), "b": Timing(1.2e-3, 2e-3, 9)}, {"Note": "x"}
        ),
        TimingRow("second", {"b": Timing(5e-5, 6e-5, 9)}),
    ],
)


def test_table_renders_as_markdown():
    assert TABLE.to_markdown().splitlines()[2:] == [
        "| Median (p99), µs | a | b | Note |",
        "| --- | ---: | ---: | ---: |",
        "| first | 2.50 (4.00) | 1,200 (2,000) | x |",
        "| second |  | 50.0 (60.0) |  |",
    ]


def test_json_contains_seconds_and_machine_description(tmp_path):
    save_json([TABLE], tmp_path / "out.json")
    stored = json.loads((tmp_path / "out.json").read_text())
    assert stored["tables"][0]["rows"][1]["timings"] == {
        "b": {"median": 5e-5, "p99": 6e-5, "calls": 9}
    }
    assert stored["machine"].keys() >= {"CPU", "Python", "numpy", "onnxruntime", "torchvision"}


@pytest.mark.parametrize(
    "json_name, plot_name, message",
    [
        ("a.json", "a.txt", "must end in"),
        ("a.png", "a.png", "cannot hold both"),
        ("model", "a.png", "also an input"),
    ],
)
def test_invalid_output_paths_raise(tmp_path, json_name, plot_name, message):
    (tmp_path / "model").touch()
    with pytest.raises(PraeError, match=message):
        check_outputs(tmp_path / json_name, tmp_path / plot_name, [tmp_path / "model"])

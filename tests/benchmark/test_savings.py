"""The frame size of `benchmark`, and its table of what each optimization saves."""

import cv2
import pytest

from prae_deploy import PraeError, append, demo
from prae_deploy.benchmark.engines import make_engine_sources
from prae_deploy.benchmark.models import DENSE, FUSED, RECT, UNFUSED, Benchmark
from prae_deploy.benchmark.savings import SAVING, make_savings_table
from prae_deploy.benchmark.timing import Timing
from prae_deploy.runtime.backends.onnxruntime import Session
from tests.graph.models import make_static_demo

WIDE_FRAMES = [demo.scene(seed)[0][:320] for seed in range(2)]


@pytest.fixture(scope="module")
def wide_benchmark():
    return Benchmark(make_static_demo(), WIDE_FRAMES)


def list_savings(benchmark, seconds_by_method):
    timings = {name: Timing.from_samples([x, 2 * x]) for name, x in seconds_by_method.items()}
    table = make_savings_table(benchmark, timings)
    assert table.title.endswith("frames of 320×640")
    return {row.name: row.notes[SAVING] for row in table.rows}


def test_savings_are_shares_of_the_unfused_time(wide_benchmark):
    assert list_savings(wide_benchmark, {UNFUSED: 200, FUSED: 150, DENSE: 190, RECT: 90}) == {
        "fusion": "5%",
        "sparse head": "20%",
        "padding: 192×320 instead of 320×320": "30%",
    }
    assert list_savings(wide_benchmark, {UNFUSED: 200, FUSED: 210}) == {"fusion": "-5%"}


def test_only_rect_runs_at_the_size_of_the_frames(wide_benchmark, monkeypatch):
    monkeypatch.setattr(Session, "run_feeds", lambda _, feeds: feeds)
    feeds = wide_benchmark.samples[0]
    name = wide_benchmark.metadata.input
    assert feeds[name].shape == (1, 3, 320, 320)
    assert wide_benchmark.methods[RECT](feeds)[name].shape == (1, 3, 192, 320)
    image = make_engine_sources(wide_benchmark)[RECT].graph.input[0]
    assert [dim.dim_value for dim in image.type.tensor_type.shape.dim] == [1, 3, 192, 320]


def test_square_frames_have_no_rect_method():
    assert RECT not in Benchmark(demo.MODEL, [cv2.resize(WIDE_FRAMES[0], (400, 400))]).methods


@pytest.mark.parametrize("options", [{"pixels": "bgr"}, {"batch": 2}], ids=str)
def test_methods_agree_on_frames_of_mixed_sizes(options):
    frames = [WIDE_FRAMES[0], demo.scene(1)[0][:, :240].copy()]
    benchmark = Benchmark(append(make_static_demo(), **options), frames)
    assert all(len(detections) > 2 for detections in benchmark.expected_detections)
    assert (RECT in benchmark.methods) == ("pixels" not in options)


def test_rect_outputs_of_another_frame_raise(wide_benchmark):
    outputs = [wide_benchmark.methods[RECT](feeds) for feeds in wide_benchmark.samples]
    with pytest.raises(PraeError, match="confident detections"):
        wide_benchmark.check_rect_outputs(RECT, outputs[::-1])

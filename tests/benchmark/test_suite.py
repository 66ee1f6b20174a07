"""The speed suite: each section produces timings, and rejects incorrect results."""

from dataclasses import replace

import pytest

import prae_deploy
from benchmarks import node_graphs, speed
from benchmarks.goals import MISSED, format_maximum_goal, format_minimum_goal
from benchmarks.workloads import BenchmarkData
from prae_deploy import PraeError, demo
from prae_deploy.benchmark.torch_nms import TorchPipeline


@pytest.fixture(scope="module")
def small_data():
    data = BenchmarkData(None)
    data.images = [demo.scene(seed)[0] for seed in range(4)]
    return data


# Two sections compare with Ultralytics, which cannot run the demo detector.
DEMO_SECTIONS = [name for name in speed.SECTIONS if name not in ("ultralytics", "oriented")]


@pytest.mark.parametrize("section", DEMO_SECTIONS)
def test_section_produces_timings(section, small_data, monkeypatch):
    monkeypatch.setattr("prae_deploy.benchmark.timing.MIN_ROUNDS", 1)
    table = speed.SECTIONS[section](small_data, 0)
    assert table.rows and all(row.timings for row in table.rows)
    assert table.to_markdown().count("\n|") == len(table.rows) + 2


def corrupt_decomposition(monkeypatch):
    """Scale the scores of every graph that runs without the custom-op library."""

    def open_session(model, library, original=node_graphs.open_plain_session):
        run = original(model, library)
        if library or len(model.graph.output) != 4:
            return run
        return lambda feeds: [
            x * factor for x, factor in zip(run(feeds), (1, 1, 0.99, 1), strict=True)
        ]

    monkeypatch.setattr(node_graphs, "open_plain_session", open_session)


def corrupt_torchvision(monkeypatch):
    monkeypatch.setattr(TorchPipeline, "_decode_boxes", lambda self, raw, *_: raw + 1000)


def corrupt_cp_cluster(monkeypatch):
    def cluster_boxes(*arguments, original=prae_deploy.cp_cluster, **options):
        detections = original(*arguments, **options)
        return replace(detections, classes=detections.classes + 100)

    monkeypatch.setattr(prae_deploy, "cp_cluster", cluster_boxes)


FAULTS = {
    **dict.fromkeys(
        ["headline", "heads", "sizes", "threads", "nodes", "merging"], corrupt_decomposition
    ),
    **dict.fromkeys(
        ["models", "sparse", "context", "detector", "camera", "frames", "commands"],
        corrupt_torchvision,
    ),
    "boxes": corrupt_cp_cluster,
}


# `host` stubs its kernel launches, so it has no results to check.
@pytest.mark.parametrize("section", [name for name in DEMO_SECTIONS if name != "host"])
def test_section_raises_when_implementations_disagree(section, small_data, monkeypatch):
    FAULTS[section](monkeypatch)
    with pytest.raises(PraeError, match="disagree"):
        speed.SECTIONS[section](small_data, 0)


def test_missed_goals_are_marked():
    cells = (
        format_minimum_goal(4.0, 4),
        format_minimum_goal(3.99, 4),
        format_maximum_goal(0.95, 0.95),
        format_maximum_goal(0.96, 0.95),
    )
    assert [MISSED in cell for cell in cells] == [False, True, False, True]

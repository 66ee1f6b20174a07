"""The recognizer interface: order, reasons for a mismatch, and the separation from probing."""

import re
from dataclasses import replace

import pytest

from prae_deploy.head_analysis import recognition
from prae_deploy.head_analysis.errors import UnrecognizedHeadError
from prae_deploy.head_analysis.recognition import RECOGNIZERS
from prae_deploy.head_analysis.recognizers import channel_layouts, decoding_candidates
from tests.conftest import ROOT
from tests.head_analysis import graphs
from tests.head_analysis.checks import analyze_model, assert_correct_analysis


def make_mismatched_levels():
    net = graphs.DetectorBuilder()
    return net.build_model(net.add_conv(8, 9), net.add_conv(16, 11))


def make_narrow_levels():
    net = graphs.DetectorBuilder()
    return net.build_model(net.add_conv(8, 3), net.add_conv(16, 3))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (make_mismatched_levels, "the grids [(8, 12), (4, 6)] differ in their channels"),
        (make_narrow_levels, "channel groups of widths [3] at strides [8, 16]"),
        (lambda: graphs.make_opaque((1, 1000)), "cannot be evaluated, because of its Network node"),
    ],
)
def test_error_lists_every_recognizer_with_its_reason(build, reason):
    with pytest.raises(UnrecognizedHeadError) as error:
        analyze_model(build())
    attempts = str(error.value).partition("Recognizers tried: ")[2].split("; ")
    reasons = dict(attempt.split(" (", 1) for attempt in attempts)
    assert list(reasons) == list(RECOGNIZERS)
    assert reason in reasons["undecoded grids"]


def test_new_recognizer_is_one_entry(monkeypatch):
    def recognize_first_output(context):
        hints = replace(context.hints, head="yolov8")
        return recognition.flat.analyze_flat_head(
            replace(context, hints=hints), context.subgraph.outputs[:1]
        )

    shapes = (1, 84, 8400), (1, 4, 100)
    with pytest.raises(UnrecognizedHeadError):
        analyze_model(graphs.make_opaque(*shapes))
    monkeypatch.setitem(RECOGNIZERS, "first output", recognize_first_output)
    assert analyze_model(graphs.make_opaque(*shapes))[1].head.num_classes == 80


def test_new_packing_is_recognized_and_fused(monkeypatch):
    packing = {"scores": 0, "objectness": 1, "boxes": 4}
    for module in (channel_layouts, decoding_candidates):
        monkeypatch.setattr(module, "PACKINGS", (packing,))
    net = graphs.DetectorBuilder()
    maps = [net.add_conv(stride, 8) for stride in graphs.STRIDES]
    rows, (cells, strides) = net.flatten_levels(maps, 8), net.make_grid()
    center = (rows.slice(2, 4, 6) + cells) * strides
    size = net.ops.Exp(rows.slice(2, 6, 8)) * strides
    scores = net.ops.Sigmoid(rows.slice(2, 0, 3)) * net.ops.Sigmoid(rows.slice(2, 3, 4))
    net.set_expected(net.to_corners(center, size), scores)
    model, analysis = analyze_model(net.build_model(*maps), head="yolox")
    assert analysis.fused
    assert_correct_analysis(model, analysis)


def test_probing_does_not_import_recognizers_or_hints():
    paths = list((ROOT / "prae_deploy/head_analysis/probing").glob("*.py"))
    assert paths
    for path in paths:
        assert not re.search(r"^from \S*(recogni|families|settings)", path.read_text(), re.M), path

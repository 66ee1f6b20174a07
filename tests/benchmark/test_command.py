import json
import sys

import cv2
import onnx
import pytest
from typer.testing import CliRunner

import prae_deploy
from prae_deploy import PraeError, demo
from prae_deploy.benchmark import engines, models
from prae_deploy.benchmark.models import (
    DENSE,
    FUSED,
    ORIGINAL_DECODING,
    RECT,
    TRUNCATED_NETWORK,
    UNFUSED,
    Benchmark,
)
from prae_deploy.cli import make_app
from prae_deploy.deploy.engine_build import build_engine
from prae_deploy.graph import io
from prae_deploy.spec.nodes import COUNT, DETECTIONS
from tests.graph.models import make_static_demo
from tests.mocks import tensorrt as tensorrt_mock
from tests.tensorrt.fixtures import no_plugin, rtx  # noqa: F401

SCENES = [demo.scene(seed)[0] for seed in range(2)]


def run_benchmark_command(*arguments):
    command = ["benchmark", *map(str, arguments), "--seconds", "0"]
    return CliRunner().invoke(make_app(), command, catch_exceptions=False).output


def list_timed_methods(model, tmp_path, *flags):
    output = run_benchmark_command(model, "--no-engines", "--json", tmp_path / "out.json", *flags)
    table, _, postprocess_table = json.loads((tmp_path / "out.json").read_text())["tables"]
    assert "onnxruntime" in output and len(postprocess_table["rows"]) == 3
    assert all(
        " to " in [*row["notes"].values()][1]
        for row in table["rows"][1:] + postprocess_table["rows"][1:]
    )
    assert table["rows"][0]["timings"]["Time"]["p99"] is None
    return [row["name"] for row in table["rows"]]


def list_peer_names(base):
    return [base, f"{base} + torchvision NMS", f"{base} + ONNX NMS"]


def test_unreadable_image_is_skipped(tmp_path, caplog):
    cv2.imwrite(tmp_path / "a.png", SCENES[0])
    (tmp_path / "b.jpg").write_text("not an image")
    assert FUSED in list_timed_methods(demo.MODEL, tmp_path, "--images", tmp_path)
    assert "b.jpg" in caplog.text


def test_unfused_model_times_all_methods(tmp_path):
    methods = list_timed_methods(demo.MODEL, tmp_path, "--plot", tmp_path / "out.png")
    assert methods == [*list_peer_names(UNFUSED), FUSED, DENSE, ORIGINAL_DECODING, RECT]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "eval", "classes": [1, 2]},
        {"target": "portable", "fuse_head": False, "class_thresholds": {0: 0.05}},
        {"packed": True, "runtime_thresholds": True, "original_coordinates": True},
    ],
)
def test_fused_model_times_applicable_methods(tmp_path, options):
    onnx.save(prae_deploy.append(demo.MODEL, **options), tmp_path / "[bold]$fused$.onnx")
    methods = list_timed_methods(tmp_path / "[bold]$fused$.onnx", tmp_path)
    rect = [] if "preset" in options else [RECT]
    assert methods == (
        [*list_peer_names(UNFUSED), FUSED, *rect]
        if "target" in options
        else [*list_peer_names(TRUNCATED_NETWORK), FUSED, DENSE, *rect]
    )


def test_missing_torchvision_skips_only_its_method(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    assert list(Benchmark(demo.MODEL, SCENES).time_methods(0)) == [
        UNFUSED,
        "unfused + ONNX NMS",
        FUSED,
        DENSE,
        ORIGINAL_DECODING,
        RECT,
    ]
    assert 'pip install "prae-deploy[torch]"' in caplog.text


def test_incorrect_peer_raises(monkeypatch):
    monkeypatch.setattr(models.TorchPipeline, "_decode_boxes", lambda self, raw, *_: raw)
    with pytest.raises(PraeError, match="cannot be compared"):
        Benchmark(demo.MODEL, SCENES)


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--preset", "eval"], "preset cannot be changed"),
        (["--engines"], "requires an unfused model"),
    ],
)
def test_fused_model_rejects_unfused_only_flags(tmp_path, flags, message):
    onnx.save(prae_deploy.append(demo.MODEL), tmp_path / "fused.onnx")
    with pytest.raises(PraeError, match=message):
        run_benchmark_command(tmp_path / "fused.onnx", *flags)


def test_engine_sources_share_outputs_and_metadata(rtx, tmp_path):  # noqa: F811
    sources = engines.make_engine_sources(Benchmark(demo.MODEL, SCENES))
    assert list(sources) == [UNFUSED, engines.WITH_EFFICIENT_NMS, FUSED, ORIGINAL_DECODING, RECT]
    peer = sources[engines.WITH_EFFICIENT_NMS]  # TensorRT-RTX does not have its plugin.
    assert [value.name for value in peer.graph.output] == [COUNT, *DETECTIONS]
    assert io.read_metadata(peer, peer) == io.read_metadata(sources[FUSED], peer)
    built = build_engine(sources[UNFUSED], tmp_path / "unfused.engine", fp16=True, max_batch=1)
    assert [tensor.shape[1:] for tensor in built.outputs] == [(6300, 10)]


def test_engines_are_timed_with_mock_tensorrt(mock_tensorrt, monkeypatch, tmp_path):
    """The TensorRT and CuPy mocks do not implement EfficientNMS."""
    monkeypatch.setattr(
        engines, "build_engine", lambda *arguments, **_: tensorrt_mock.write_plan(*arguments)
    )
    monkeypatch.setattr(engines, "is_decoded", lambda _: False)
    timings = engines.time_engines(Benchmark(make_static_demo(), SCENES), SCENES, 0)
    assert list(timings) == [UNFUSED, FUSED, ORIGINAL_DECODING, RECT]
    tensorrt_mock.write_plan(prae_deploy.append(demo.MODEL), tmp_path / "fused.engine", max_batch=2)
    assert "batch of 2" in run_benchmark_command(tmp_path / "fused.engine")


@pytest.mark.gpu
def test_engines_are_timed(tmp_path):
    pytest.importorskip("tensorrt")
    assert engines.WITH_EFFICIENT_NMS in run_benchmark_command(demo.MODEL, "--engines")
    build_engine(prae_deploy.append(demo.MODEL), tmp_path / "fused.engine", max_batch=2)
    assert "batch of 2" in run_benchmark_command(tmp_path / "fused.engine")

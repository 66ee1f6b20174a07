"""`build`, through the real parser and builder of TensorRT-RTX."""

import json
import re
import signal
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from rich.progress import Progress

import prae_deploy
from prae_deploy import PraeError, demo
from prae_deploy.demo.run import run_demo
from prae_deploy.deploy import engine_build
from prae_deploy.deploy.bundles.writer import write_bundle
from prae_deploy.deploy.engine_build import build_engine
from prae_deploy.deploy.progress import run_builder
from prae_deploy.fitting.ensemble.fit import fit_ensemble
from prae_deploy.graph import io
from prae_deploy.runtime.backends.tensorrt import python_plugin
from prae_deploy.runtime.backends.tensorrt.engine_metadata import (
    encode_engine_name,
    read_engine_metadata,
)
from prae_deploy.spec.metadata import serialize_metadata
from tests.tensorrt.fixtures import make_fused_demo, run_python
from tests.tensorrt.models import make_quantized_demo, set_fixed_batch

pytestmark = pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")

OUTPUTS = [
    ("num_dets", np.int32, (1,)),
    ("det_boxes", np.float32, (300, 4)),
    ("det_scores", np.float32, (300,)),
    ("det_classes", np.int32, (300,)),
    ("num_candidates", np.int32, (1,)),
]


def get_expected_outputs(batch):
    return [(name, dtype, (batch, *shape)) for name, dtype, shape in OUTPUTS]


def read_plan_metadata(path):
    """No engine can be deserialised without a GPU, but its name lies in the plan as text."""
    name = re.search(rb"prae_deploy (card [\w+/]+=*|sha256 \w{64})", path.read_bytes())[0]
    return read_engine_metadata(name.decode(), path)


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("target", ["any", "tensorrt", "portable"])
def test_every_target_builds_and_stores_metadata(rtx, tmp_path, target, fp16):
    model = make_fused_demo(target=target)
    result = build_engine(model, tmp_path / "a.engine", fp16=fp16)
    assert result.inputs == [("images", np.float32, (-1, 3, 320, 320))]
    assert result.outputs == get_expected_outputs(-1)
    assert result.max_batch == 8 and not result.plugin and "build-plugin" in result.plugin_error
    assert read_plan_metadata(tmp_path / "a.engine") == io.read_metadata(model, model)
    assert [file.name for file in tmp_path.iterdir()] == ["a.engine"]


@pytest.mark.parametrize("name", ["yolov5n", "yolov8n"])
def test_real_models_build_smaller_in_fp16(rtx, data, tmp_path, name):
    model = prae_deploy.append(data / "models" / f"{name}.onnx", target="portable")
    paths = tmp_path / "float.engine", tmp_path / "half.engine"
    for fp16, path in enumerate(paths):
        assert build_engine(model, path, fp16=bool(fp16)).outputs == get_expected_outputs(1)
    assert paths[1].stat().st_size < paths[0].stat().st_size - model.ByteSize() / 4


@pytest.mark.parametrize("name", ["yolov8n-seg", "yolo11n-pose", "yolox_nano", "yolov5n-dynamic"])
def test_other_real_heads_build_in_fp16(rtx, data, tmp_path, name):
    model = prae_deploy.append(data / "models" / f"{name}.onnx", target="portable")
    result = build_engine(model, tmp_path / "a.engine", fp16=True)
    assert {spec.name for spec in result.outputs} > {value.name for value in model.graph.output}
    assert {spec.dtype.name for spec in result.outputs} == {"int32", "float32"}


def test_auxiliary_inputs_get_optimization_profile(rtx, tmp_path):
    model = make_fused_demo(target="portable", runtime_thresholds=True, original_coordinates=True)
    result = build_engine(model, tmp_path / "a.engine", max_batch=5, usual_batch=3)
    shapes = {spec.name: spec.shape for spec in result.inputs}
    assert (shapes["image_sizes"], shapes["score_threshold"], result.max_batch) == (
        (-1, 2),
        (1,),
        5,
    )


def test_quantized_model_builds(rtx, tmp_path):
    model = prae_deploy.append(make_quantized_demo(), target="portable")
    assert build_engine(model, tmp_path / "a.engine", fp16=True).outputs == get_expected_outputs(-1)


def test_ensemble_builds(rtx, tmp_path):
    list(run_demo(tmp_path))
    labelled = tmp_path / "annotations.json", tmp_path / "images"
    model, _ = fit_ensemble([demo.MODEL], *labelled, target="portable", flip=True, threads=1)
    result = build_engine(model, tmp_path / "a.engine", fp16=True)
    assert result.outputs == [*get_expected_outputs(-1), ("num_member_dets", np.int32, (-1, 1))]
    assert read_plan_metadata(tmp_path / "a.engine").spec == io.read_metadata(model, model).spec


def test_long_metadata_is_stored_in_sidecar(rtx, tmp_path):
    names = tuple(np.random.default_rng(n).bytes(1000).hex() for n in range(5))
    path = tmp_path / "a.engine"
    result = build_engine(make_fused_demo(target="portable", names=names), path)
    assert read_plan_metadata(path).names == names
    result.sidecar.write_text(serialize_metadata(replace(result.metadata, names=())))
    with pytest.raises(PraeError, match=r"needs the a\.engine\.json that was built with it"):
        read_plan_metadata(path)


def test_unknown_or_damaged_engine_name_raises(tmp_path):
    name, _ = encode_engine_name(io.read_metadata(make_fused_demo(), "demo"))
    with pytest.raises(PraeError, match="damaged"):
        read_engine_metadata(name[:-40], tmp_path)
    with pytest.raises(PraeError, match="prae-deploy build"):
        read_engine_metadata("Unnamed Network 0", tmp_path)


def test_timing_cache_is_written_and_reloaded(rtx, tmp_path):
    cache = tmp_path / "timings"
    for _ in range(2):
        build_engine(make_fused_demo(target="portable"), tmp_path / "a.engine", cache)
        assert cache.stat().st_size


def test_progress_is_reported_and_cleared(rtx, tmp_path):
    phases = []

    class Recorder(Progress):
        def add_task(self, description, **options):
            phases.append(description)
            return super().add_task(description, **options)

    build_engine(make_fused_demo(target="portable"), tmp_path / "a", progress=(bars := Recorder()))
    assert len(phases) > 3 and not bars.tasks


def test_sigint_cancels_builder(rtx, request):
    # A shell's background job ignores SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    steps, config = [], SimpleNamespace()

    def build_serialized_network(network, config):
        config.progress_monitor.phase_start("Building", None, 1000)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while len(steps) < 1000 and config.progress_monitor.step_complete("Building", len(steps)):
            steps.append(time.sleep(0.01))

    builder = SimpleNamespace(build_serialized_network=build_serialized_network)
    with pytest.raises(KeyboardInterrupt):
        run_builder(builder, None, config, None)
    assert len(steps) < 1000


def make_model_with_unknown_operator():
    model = io.read_proto(make_fused_demo(target="portable"))
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Unheard"
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: demo.MODEL, {}, "has no post-processing"),
        (make_fused_demo, {"plugin": "required"}, "build-plugin"),
        (make_fused_demo, {"plugin": "embedded"}, "build-plugin"),
        (make_fused_demo, {"max_batch": 2, "usual_batch": 3}, "max_batch is 2"),
        (make_fused_demo, {"fp61": True}, "try fp16"),
        (lambda: make_fused_demo(max_candidates=5000), {}, "5,000.*build-plugin"),
        (make_model_with_unknown_operator, {}, "cannot read the model.*Unheard"),
    ],
)
def test_failed_build_leaves_no_file(rtx, tmp_path, model, options, message):
    with pytest.raises(PraeError, match=message):
        build_engine(model(), tmp_path / "a.engine", **options)
    assert not list(tmp_path.iterdir())


def test_input_file_is_not_overwritten(rtx, tmp_path):
    onnx.save(make_fused_demo(), model := tmp_path / "fused.onnx")
    for output, cache in (model, None), (tmp_path / "a", model), (tmp_path / "a", tmp_path / "a"):
        with pytest.raises(PraeError, match=r"also an input|both"):
            build_engine(model, output, cache)


def test_file_of_other_type_is_not_overwritten(rtx, tmp_path):
    (image := tmp_path / "image.jpg").write_bytes(b"\xff\xd8\xff\xe0 JPEG data")
    for output, cache in (image, None), (tmp_path / "a.engine", image):
        with pytest.raises(PraeError, match=r"not a (TensorRT engine|timing cache)"):
            build_engine(make_fused_demo(target="portable"), output, cache)
    assert image.read_bytes().endswith(b"JPEG data")


def test_old_tensorrt_error_names_deploy_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(__version__="8.5.2"))
    with pytest.raises(PraeError, match=r"8\.5\.2 is older.*deploy tensorrt"):
        build_engine(make_fused_demo(), tmp_path / "a.engine")


@pytest.mark.tensorrt
def test_build_command_reports_plugin_choice(tmp_path):
    onnx.save(make_fused_demo(), model := tmp_path / "fused.onnx")
    command = "-m", "prae_deploy", "build", model, "-o", tmp_path / "a.engine", "--plugin", "none"
    assert (
        "standard layers, since the plugin was turned off"
        in run_python(*command, tensorrt="rtx").stdout
    )


@pytest.mark.parametrize("target", ["any", "portable"])
def test_parser_passes_attributes_to_plugin_creator(plugins, tmp_path, target):
    options = {"iterations": 3, "alphas": (1, 0.3, 0), "classes": (1, 2), "max_candidates": 777}
    onnx.save(make_fused_demo(target=target, **options), path := tmp_path / "fused.onnx")
    process = run_python(
        "-m", "tests.tensorrt.spy", path, tensorrt="rtx", PRAE_DEPLOY_PLUGIN_DIR=plugins
    )
    delivered = json.loads(process.stdout)
    nodes = make_fused_demo(target="tensorrt", **options).graph.node
    node = next(node for node in nodes if node.op_type == "CpCluster")
    written = {
        attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute
    }
    del written["plugin_namespace"], written["plugin_version"]
    assert delivered["fields"] == {
        name: np.ravel(value).tolist() for name, value in written.items()
    }
    assert delivered["outputs"] == len(node.output)


def test_bundle_passes_every_declared_attribute_to_plugin_creator(plugins, tmp_path):
    """The parser warns of each field that the creator declares and the node lacks."""
    write_bundle("tensorrt", demo.MODEL, tmp_path, fp16=True, self_test=False)
    script = "-m", "tests.tensorrt.spy", tmp_path / "model.plugin.onnx"
    process = run_python(*script, tensorrt="rtx", PRAE_DEPLOY_PLUGIN_DIR=plugins)
    assert json.loads(process.stdout)["missing"] == []


def test_parser_errors_are_reported_without_the_log(rtx, monkeypatch, tmp_path):
    """Before TensorRT 10.13, the parser logs nothing."""
    silent_logger = rtx.Logger(rtx.Logger.INTERNAL_ERROR)
    monkeypatch.setattr(engine_build, "get_logger", lambda _: silent_logger)
    model = io.read_proto(make_fused_demo(target="portable"))
    sigmoids = [node for node in model.graph.node if node.op_type == "Sigmoid"]
    sigmoids[0].op_type, sigmoids[1].op_type = "FirstUnknown", "SecondUnknown"
    with pytest.raises(PraeError, match=r"cannot read the model.*FirstUnknown.*SecondUnknown"):
        build_engine(model, tmp_path / "a.engine")


def test_nvidia_plugins_are_registered_before_parsing(rtx, monkeypatch, tmp_path):
    calls, create_parser = [], rtx.OnnxParser
    monkeypatch.setattr(rtx, "init_libnvinfer_plugins", lambda *_: calls.append("register"))
    monkeypatch.setattr(rtx, "OnnxParser", lambda *x: calls.append("parse") or create_parser(*x))
    with pytest.raises(PraeError, match="cannot read the model"):
        build_engine(make_model_with_unknown_operator(), tmp_path / "a.engine")
    assert calls == ["register", "parse"]


def test_tensorrt_rtx_builds_standard_layers_even_if_cupy_works(rtx_only, monkeypatch, tmp_path):
    monkeypatch.setattr(python_plugin, "import_cupy", lambda purpose: None)
    model = make_fused_demo(target="portable")
    result = build_engine(model, tmp_path / "a.engine", tmp_path / "timings", fp16=True)
    assert result.plugin is None and result.plugin_error == "TensorRT-RTX does not run plugins"
    assert [path.name for path in tmp_path.iterdir()] == ["a.engine"]
    for plugin in "required", "embedded":
        with pytest.raises(PraeError, match="does not run plugins"):
            build_engine(model, tmp_path / "a.engine", plugin=plugin)


def test_max_batch_makes_a_static_model_dynamic(rtx, tmp_path):
    model = set_fixed_batch(make_fused_demo(target="portable"), 1)
    result = build_engine(model, tmp_path / "a.engine", max_batch=4, frame_size=(1080, 1920))
    assert result.inputs == [("images", np.float32, (-1, 3, 224, 320))] and result.max_batch == 4

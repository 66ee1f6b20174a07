"""The `deploy` command, and the files that all bundles have."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from prae_deploy import Detector, PraeError, demo
from prae_deploy.deploy.bundles.writer import write_bundle
from prae_deploy.graph import io
from prae_deploy.runtime.backends.tensorrt.api import get_logger
from tests.commands import run_cli
from tests.tensorrt.fixtures import assert_same_objects, make_fused_demo
from tests.tensorrt.models import set_fixed_batch

IMAGE = demo.scene(6)[0]


def read_settings(bundle):
    """As bash reads them."""
    script = 'source ./settings.sh; printf "%s\\0" "$engine_file" "${shape_flags[@]}"'
    return subprocess.check_output(["bash", "-c", script], cwd=bundle, text=True).split("\0")[:-1]


def test_command_fuses_a_detector_into_both_forms(tmp_path):
    (bundle := tmp_path / "empty").mkdir()
    flags = "--conf", 0.4, "--max-batch", 5, "--usual-batch", 2, "--fp16"
    result = run_cli("deploy", "tensorrt", demo.MODEL, "-o", bundle, *flags)
    assert result.code == 0 and "score above 0.4, batch up to 5" in result.out
    assert os.access(bundle / "build.sh", os.X_OK)
    assert read_settings(bundle)[1:] == [
        f"--{selector}Shapes=images:{batch}x3x320x320"
        for selector, batch in [("min", 1), ("opt", 2), ("max", 5)]
    ]
    expected = Detector(make_fused_demo(conf=0.4), threads=1)(IMAGE)
    for form, domains in ("plugin", {"", "trt.plugins"}), ("standard", {""}):
        model = onnx.load(bundle / f"model.{form}.onnx")
        assert {node.domain for node in model.graph.node} == domains and not model.functions
        assert not {"NonZero", "If", "Loop"} & {node.op_type for node in model.graph.node}
        assert_same_objects(Detector(model, threads=1)(IMAGE), expected)


@pytest.mark.parametrize(("options", "expected"), [({}, 512), ({"max_candidates": 900}, 900)])
def test_standard_layers_get_the_portable_limit_unless_it_is_explicit(tmp_path, options, expected):
    write_bundle("tensorrt", make_fused_demo(**options), tmp_path, self_test=False)
    properties = io.load_model(tmp_path / "model.standard.onnx").metadata_props
    (record,) = json.loads(properties["prae_deploy.inlined"])
    assert record["attributes"]["max_candidates"] == expected


@pytest.mark.parametrize(("plugin", "form"), [("none", "standard"), ("required", "plugin")])
def test_plugin_option_selects_one_form(tmp_path, plugin, form):
    write_bundle("tensorrt", make_fused_demo(), tmp_path, plugin=plugin)
    assert {path.name for path in tmp_path.rglob("*.onnx")} == {f"model.{form}.onnx"}
    assert (tmp_path / "sources" / "plugin").exists() == (form == "plugin")


@pytest.mark.parametrize("is_fused", [False, True])
def test_frame_size_fixes_the_input_of_a_pixels_model(tmp_path, is_fused):
    model, options = (
        (make_fused_demo(pixels="bgr"), {}) if is_fused else (demo.MODEL, {"pixels": "bgr"})
    )
    with pytest.raises(PraeError, match="--frame-size"):
        write_bundle("tensorrt", model, tmp_path, **options)
    write_bundle("tensorrt", model, tmp_path, frame_size=(480, 640), **options)
    assert read_settings(tmp_path)[1] == "--minShapes=images:1x480x640x3"
    detections = Detector(tmp_path / "model.standard.onnx", threads=1)(IMAGE)
    assert_same_objects(detections, Detector(make_fused_demo(), threads=1)(IMAGE))


def test_static_export_gets_the_frame_size_and_the_batch(tmp_path):
    options = {"frame_size": (1080, 1920), "max_batch": 4}
    write_bundle("deepstream", set_fixed_batch(demo.MODEL, 1), tmp_path, **options)
    assert read_settings(tmp_path)[3] == "--maxShapes=images:4x3x224x320"
    assert "infer-dims=3;224;320\n" in (tmp_path / "config_infer.txt").read_text()
    frames = [demo.scene(seed, (360, 640))[0] for seed in range(2)]
    detections = Detector(tmp_path / "model.standard.onnx", threads=1)(frames)
    assert_same_objects(detections, Detector(make_fused_demo(), threads=1)(frames))


def test_input_name_is_not_interpreted_by_the_shell_or_as_a_path(tmp_path):
    model = onnx.load(demo.MODEL)
    model.graph.input[0].name = name = "../a,b:0'$(touch x)"
    for node in model.graph.node:
        node.input[:] = [name if value == "images" else value for value in node.input]
    write_bundle("tensorrt", model, bundle := tmp_path / "a")
    assert read_settings(bundle)[1] == "--minShapes=.._a_b_0___touch_x_:1x3x320x320"
    assert (bundle / "self_test" / "model" / ".._a_b_0___touch_x_.bin").is_file()
    assert len(Detector(bundle / "model.plugin.onnx", threads=1)(IMAGE)[0])


@pytest.mark.parametrize(
    ("host", "options", "message"),
    [
        ("openvino", {}, "host must be one of"),
        ("tensorrt", {"name": "a"}, "only to triton"),
        ("triton", {"name": "../a"}, "name must be"),
        ("tensorrt", {"conf": 0.5}, "conf cannot be changed on a fused model"),
        ("tensorrt", {"plugin": "embedded"}, "cannot be embedded"),
        ("tensorrt", {"frame_size": (480,)}, "frame_size is a height and a width"),
        ("tensorrt", {"max_batch": 0}, "max_batch"),
        ("tensorrt", {"images": ["absent"]}, "absent does not exist"),
    ],
)
def test_invalid_option_leaves_no_directory(tmp_path, host, options, message):
    with pytest.raises(PraeError, match=message):
        write_bundle(host, make_fused_demo(), tmp_path / "a" / "b", **options)
    assert not list(tmp_path.iterdir())


def test_integer_convolution_is_rejected_before_the_device(tmp_path):
    model = io.read_proto(make_fused_demo(target="tensorrt"))
    next(node for node in model.graph.node if node.op_type == "Conv").op_type = "ConvInteger"
    with pytest.raises(PraeError, match="TensorRT does not support the model's ConvInteger"):
        write_bundle("tensorrt", model, tmp_path)


def test_existing_files_are_never_replaced(tmp_path):
    (path := tmp_path / "labels.txt").write_text("mine")
    for output in tmp_path, path:
        with pytest.raises(PraeError, match="already exists"):
            write_bundle("tensorrt", make_fused_demo(), output)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "mine"


def test_only_the_self_test_needs_onnxruntime(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(PraeError, match=r"--no-self-test.*prae-deploy\[cpu\]"):
        write_bundle("triton", demo.MODEL, tmp_path)
    write_bundle("triton", demo.MODEL, tmp_path, self_test=False)
    assert not (tmp_path / "self_test").exists()


@pytest.mark.parametrize(
    ("host", "options"),
    [
        ("deepstream", {"fp16": True}),
        ("triton", {"pixels": "rgb", "frame_size": (360, 640), "runtime_thresholds": True}),
    ],
)
def test_tensorrt_rtx_parses_the_standard_layers(rtx, tmp_path, host, options):
    write_bundle(host, demo.MODEL, tmp_path, **options)
    builder, paths = rtx.Builder(get_logger(rtx)), list(tmp_path.rglob("model.standard.onnx"))
    assert len(paths) == 2
    for path in paths:
        network = builder.create_network()
        parser = rtx.OnnxParser(network, get_logger(rtx))
        assert parser.parse(path.read_bytes()), parser.get_error(0)
        outputs = [network.get_output(index) for index in range(4)]
        dtypes = [rtx.nptype(tensor.dtype) for tensor in outputs]
        assert dtypes == [np.int32, np.float32, np.float32, np.int32]
        assert tuple(outputs[1].shape)[1:] == (300, 4)

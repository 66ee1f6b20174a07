"""The DeepStream bundle's configuration and input."""

import configparser
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from prae_deploy import PraeError, demo
from prae_deploy.data.images import write_image
from prae_deploy.deploy.bundles import deepstream
from prae_deploy.deploy.bundles.writer import format_labels, write_bundle
from prae_deploy.graph import io
from prae_deploy.runtime.backends.onnxruntime import open_session
from prae_deploy.spec.metadata import Preprocessing
from tests.conftest import ROOT
from tests.native.builds import run_process
from tests.tensorrt.fixtures import make_fused_demo


def make_metadata(**changes):
    return replace(io.read_metadata(make_fused_demo(), "demo"), **changes)


def parse_config(text):
    config = configparser.ConfigParser()
    config.read_string(text)
    return config


def get_properties(preprocessing):
    text = deepstream.format_config(make_metadata(preprocessing=preprocessing), 1, "a", "b")
    return parse_config(text)["property"]


def convert_input(proto):
    deepstream.convert_input_to_float(network := io.load_model(proto), "images")
    return ir.to_proto(network)


def test_config_disables_filters_and_keeps_boxes_at_the_edge(tmp_path):
    write_bundle("deepstream", make_fused_demo(), tmp_path, max_batch=4, self_test=False)
    config = parse_config((tmp_path / "config_infer.txt").read_text())
    properties = config["property"]
    assert (properties["cluster-mode"], properties["batch-size"]) == ("4", "4")
    assert properties["crop-objects-to-roi-boundary"] == "1"
    assert config["class-attrs-all"]["pre-cluster-threshold"] == "0"
    assert tuple((tmp_path / properties["labelfile-path"]).read_text().split()) == demo.NAMES
    settings = (tmp_path / "settings.sh").read_text()
    assert f"engine_file={properties['model-engine-file']}\n" in settings
    assert "--optShapes=images:4x" in settings


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [1 / 255, "0.0;0.0;0.0", 0, 1, 1]),
        (
            {"resize": "corner", "channel_order": "bgr", "std": (1.0,) * 3},
            [1.0, "0.0;0.0;0.0", 1, 1, 0],
        ),
        ({"resize": "stretch", "channels": 1, "mean": (127.5,) * 3}, [1 / 255, "127.5", 2, 0, 0]),
    ],
)
def test_config_has_the_preprocessing_of_the_metadata(changes, expected):
    properties = get_properties(Preprocessing(**changes))
    keys = "net-scale-factor offsets model-color-format maintain-aspect-ratio symmetric-padding"
    assert [properties[key] for key in keys.split()] == list(map(str, expected))


def test_infer_dims_are_chw_for_a_channels_last_input():
    properties = get_properties(Preprocessing((200, 300), channels_last=True))
    assert (properties["infer-dims"], properties["network-input-order"]) == ("3;200;300", "1")


def make_demo_with_input(dtype, *first_ops):
    model = onnx.ModelProto.FromString(make_fused_demo(target="portable").SerializeToString())
    for node in model.graph.node:
        node.input[:] = ["floats" if name == "images" else name for name in node.input]
    names = ["images", *first_ops]
    nodes = [onnx.helper.make_node(op, [names[n]], [op]) for n, op in enumerate(first_ops)]
    nodes.append(onnx.helper.make_node("Cast", names[-1:], ["floats"], to=onnx.TensorProto.FLOAT))
    for node in reversed(nodes):
        model.graph.node.insert(0, node)
    model.graph.input[0].type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return model


@pytest.mark.parametrize("dtype", [np.dtype("float16"), np.dtype("uint8"), np.dtype("float32")])
def test_input_becomes_float32(dtype):
    model = make_demo_with_input(dtype, "Identity")
    image = (demo.scene(0, (320, 320))[0] > 127).transpose(2, 0, 1)[None]
    widened = open_session(convert_input(model))
    actual = widened.run(None, {"images": image.astype(np.float32)})
    expected = open_session(model).run(None, {"images": image.astype(dtype)})
    assert expected[0] > 0 and all(map(np.array_equal, actual, expected))


def test_integer_arithmetic_on_the_input_raises():
    with pytest.raises(PraeError, match="Abs needs integers"):
        convert_input(make_demo_with_input(np.dtype("uint8"), "Abs"))


@pytest.mark.parametrize(
    ("major", "expected"),
    [
        (8, ["4 10 20 30 60 0.75", "1 0 190 320 10 0.5"]),
        (9, ["4 20 20 10 60 0.75 -0.321", "1 80 196 40 8 0.5 -0.500"]),
    ],
)
def test_parser_gives_oriented_boxes_from_version_9_and_hulls_before(tmp_path, major, expected):
    sdk, parser, host = (
        ROOT / "tests/deploy/device/deepstream",
        tmp_path / "a.so",
        tmp_path / "host",
    )
    compiler = "c++", "-std=c++17", f"-DDEEPSTREAM_MAJOR={major}", f"-I{sdk}/sources/includes"
    source = ROOT / "prae_deploy/deploy/templates/deepstream/parser.cpp"
    run_process(*compiler, "-shared", "-fPIC", source, "-o", parser)
    run_process(*compiler, sdk / "host.cpp", "-o", host, "-ldl")
    command = host, parser, "NvDsInferParsePraeDeploy", "oriented"
    assert subprocess.check_output(command, text=True).splitlines() == expected


def test_each_class_keeps_its_line():
    labels = format_labels(make_metadata(names=("a;b", "", "two\nlines", "café")))
    assert labels.split("\n") == ["a b", "1", "two lines", "café", "4", ""]


def test_unsupported_model_raises(tmp_path):
    with pytest.raises(PraeError, match="packed"):
        write_bundle("deepstream", make_fused_demo(packed=True), tmp_path)
    stretched = make_metadata(task="obb", preprocessing=Preprocessing(resize="stretch"))
    with pytest.raises(PraeError, match="does not rescale angles"):
        deepstream.check_metadata(stretched)
    with pytest.raises(PraeError, match="std differs"):
        deepstream.check_metadata(
            make_metadata(preprocessing=Preprocessing(std=(58.0, 57.0, 56.0)))
        )


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("deepstream-app"), reason="no DeepStream")
def test_deepstream_detects_the_demo_shapes(tmp_path):
    write_bundle("deepstream", make_fused_demo(), tmp_path / "out", max_batch=1)
    run_process(tmp_path / "out" / "build.sh")
    image, _, classes = demo.scene(6)
    write_image(tmp_path / "scene.jpg", image)
    (tmp_path / "boxes").mkdir()
    application = {
        "application": {"gie-kitti-output-dir": tmp_path / "boxes"},
        "source0": {"enable": 1, "type": 2, "uri": (tmp_path / "scene.jpg").as_uri()},
        "streammux": {"batch-size": 1, "width": 640, "height": 480},
        "primary-gie": {"enable": 1, "config-file": tmp_path / "out" / "config_infer.txt"},
        "sink0": {"enable": 1, "type": 1},
    }
    (config := configparser.ConfigParser()).read_dict(application)
    with (tmp_path / "app.txt").open("w") as file:
        config.write(file, space_around_delimiters=False)
    run_process("deepstream-app", "-c", tmp_path / "app.txt")
    lines = next((tmp_path / "boxes").iterdir()).read_text().splitlines()
    assert {line.split()[0] for line in lines} == {demo.NAMES[index] for index in classes}

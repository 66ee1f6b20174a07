"""Each bundle's build.sh, run to its end on the mock device."""

import shlex
import shutil
import subprocess

import numpy as np
import onnx
import pytest

from prae_deploy import Detector, demo
from prae_deploy.data.images import write_image
from prae_deploy.deploy.bundles.writer import write_bundle
from prae_deploy.runtime.preprocessing import preprocess_images
from tests.deploy.device.installation import SOURCES
from tests.native.builds import run_process
from tests.oriented_models import make_oriented_model
from tests.tensorrt.fixtures import list_registered_plugins, make_fused_demo
from tests.tensorrt.models import set_fixed_batch

pytestmark = pytest.mark.tensorrt

AWKWARD_NAME = 'it\'s $(touch x) "a" *'
IMAGE = demo.scene(6)[0]


@pytest.fixture
def images(tmp_path):
    write_image(tmp_path / "scene.png", IMAGE)
    return [tmp_path / "scene.png"]


def check_success(process):
    """Returns the printed command."""
    assert process.returncode == 0, process.stdout + process.stderr
    assert "Passed: compared with" in process.stdout
    return shlex.split(process.stdout.splitlines()[-1])


def test_tensorrt_bundle_prints_a_command_that_detects(device, images, tmp_path):
    bundle = tmp_path / AWKWARD_NAME
    model = write_bundle("tensorrt", demo.MODEL, bundle, images=images, max_batch=3, fp16=True)
    process, (call,) = device.run_build_script(bundle, "--memPoolSize=workspace:64")
    command = check_success(process)
    assert "sm_87" in process.stdout and "Batch of 3: " in process.stdout
    assert call["stronglyTyped"] and call["memPoolSize"] == "workspace:64"
    assert not list(tmp_path.rglob("x"))

    batch, (transform,) = preprocess_images([IMAGE], model.metadata.preprocessing)
    batch.tofile(bundle / "INPUT.bin")
    # Without a slash, dlopen would search the library path for the plugin.
    printed = device.run_command(*command[:-1], "libprae_tensorrt.so", cwd=bundle)
    assert command[-1] == str(bundle / "libprae_tensorrt.so") and not printed.stderr
    boxes = transform.map_boxes_to_image(np.loadtxt(printed.stdout.splitlines())[:, :4])
    expected = Detector(make_fused_demo(rect=False), threads=1)(IMAGE)[0].boxes
    np.testing.assert_allclose(np.sort(boxes, axis=0), np.sort(expected, axis=0), atol=1)

    (bundle / "INPUT.bin").write_bytes(bytes(4))
    assert "1228800 bytes" in device.run_command(*command, cwd=bundle).stderr


def test_triton_bundle_prints_a_plugin_path_that_registers(device, tmp_path):
    bundle = tmp_path / AWKWARD_NAME
    write_bundle("triton", demo.MODEL, bundle, name="shapes", original_coordinates=True)
    process, calls = device.run_build_script(bundle)
    _, repository, plugins = check_success(process)
    assert len(calls) == 2 and "post-processing alone" in process.stdout
    assert repository == f"--model-repository={bundle}/models"
    assert (bundle / "models" / "shapes" / "1" / "model.plan").stat().st_size
    registrar = plugins.removeprefix("--backend-config=tensorrt,plugins=")
    assert list_registered_plugins(registrar) == ["CpCluster", "PNms"]


def test_deepstream_parser_clips_and_registers_the_plugin_after_a_move(device, images, tmp_path):
    write_bundle("deepstream", make_fused_demo(), bundle := tmp_path / "a", images=images)
    command = check_success(device.run_build_script(bundle)[0])
    assert command == ["nvinfer", f"config-file-path={bundle}/config_infer.txt"]
    parser = bundle.rename(tmp_path / "moved") / "libprae_deepstream.so"
    assert list_registered_plugins(parser) == ["CpCluster", "PNms"]
    assert str(device.root) not in run_process("readelf", "--dynamic", parser)

    sdk, host = SOURCES / "deepstream", tmp_path / "host"
    run_process("c++", sdk / "host.cpp", f"-I{sdk}/sources/includes", "-o", host, "-ldl")
    objects = subprocess.check_output([host, parser, "NvDsInferParsePraeDeploy"], text=True)
    assert objects.splitlines() == ["4 10 20 30 60 0.75", "1 0 190 320 10 0.5"]


def test_tensorrt_8_gets_standard_layers_with_float32_geometry(device, tmp_path):
    model = set_fixed_batch(make_fused_demo(packed=True, runtime_thresholds=True), 2)
    write_bundle("tensorrt", model, bundle := tmp_path / "a", fp16=True)
    process, (call, _) = device.run_build_script(bundle, major=8, BUILD_DIRECTORY="")
    assert check_success(process)[-1] == "INPUT.bin" and not list(bundle.glob("*.so"))
    assert call["fp16"] and call["precisionConstraints"]
    precisions = dict(entry.split(":") for entry in call["layerPrecisions"].split(","))
    assert precisions.pop("*") == "fp32" and set(precisions.values()) == {"fp16"}
    nodes = onnx.load(bundle / call["onnx"]).graph.node
    assert all(node.name in precisions for node in nodes if node.op_type == "Conv")
    assert not any(x.name in precisions for x in nodes if x.op_type in ("MatMul", "TopK", "Div"))


@pytest.mark.parametrize(
    ("has_images", "fault", "message"),
    [
        (True, "det_boxes[1:, 0] += 12", "index 1 of a batch of 2"),
        (False, "det_scores[0, 0] -= 0.01", "index 0 of a batch of 1"),
    ],
)
def test_wrong_result_fails_the_script_and_keeps_the_previous_engine(
    device, images, tmp_path, has_images, fault, message
):
    bundle = tmp_path / "a"
    write_bundle("tensorrt", make_fused_demo(), bundle, images=images * has_images, max_batch=2)
    (bundle / "model.engine").write_text("previous")
    process, _ = device.run_build_script(bundle, MOCK_FAULT=fault)
    assert process.returncode == 1 and "missing " in process.stderr and message in process.stderr
    assert (bundle / "model.engine").read_text() == "previous"


@pytest.mark.parametrize("output", ["det_oriented_boxes", "detections"])
def test_mirrored_angle_fails_the_script(device, tmp_path, output):
    options = {"packed": output == "detections", "plugin": "none", "max_candidates": 128}
    write_bundle("tensorrt", make_oriented_model(), bundle := tmp_path / "a", **options)
    check_success(device.run_build_script(bundle)[0])
    process, _ = device.run_build_script(bundle, MOCK_FAULT=f"{output}[..., -1] *= -1")
    assert process.returncode == 1 and "missing " in process.stderr


def test_each_missing_tool_gets_one_line(tmp_path):
    write_bundle("triton", make_fused_demo(), bundle := tmp_path / "a", self_test=False)
    (programs := tmp_path / "bin").mkdir()
    for name in "bash", "realpath", "uname", "dirname":
        (programs / name).symlink_to(shutil.which(name))
    roots = dict.fromkeys(["TENSORRT_ROOT", "CUDA_HOME", "TRITON_ROOT"], str(tmp_path))
    process = subprocess.run(
        [bundle / "build.sh"], env={"PATH": str(programs), **roots}, capture_output=True, text=True
    )
    names = [line.split()[1].rsplit("/")[-1] for line in process.stderr.splitlines()]
    assert process.returncode == 1 and names == [
        *("cmake", "make", "c++", "trtexec", "cuda_runtime_api.h", "libtriton_tensorrt.so"),
        *("libnvinfer.so", "NvInferVersion.h"),
    ]


def test_tensorrt_8_names_the_limit_of_standard_layers(device, tmp_path):
    write_bundle("tensorrt", demo.MODEL, tmp_path, max_candidates=5000, self_test=False)
    process, calls = device.run_build_script(tmp_path, major=8)
    assert process.returncode == 1 and not calls
    assert "needs TensorRT 10.3, and max_candidates is 5,000" in process.stderr


def test_headers_of_another_major_version_are_rejected(device, tmp_path):
    write_bundle("tensorrt", make_fused_demo(), tmp_path, self_test=False)
    process, calls = device.run_build_script(tmp_path, MOCK_TENSORRT_VERSION=110400)
    assert process.returncode == 1 and not calls
    assert "headers are of TensorRT 10, but the library is of TensorRT 11" in process.stderr

"""The self-test of `build`, with a mock builder whose plans run in ONNX Runtime."""

import sys
from types import ModuleType, SimpleNamespace

import onnx
import onnx_ir as ir
import pytest

from prae_deploy import Detector, demo
from prae_deploy.data.images import write_image
from prae_deploy.deploy import engine_build
from prae_deploy.graph.passes.targets import find_custom_nodes
from prae_deploy.runtime import gpu
from tests.commands import run_cli
from tests.mocks import tensorrt
from tests.tensorrt.fixtures import assert_same_objects, make_fused_demo

IMAGE = demo.scene(6)[0]


@pytest.fixture
def faults(mock_tensorrt, monkeypatch, tmp_path):
    """Attributes that the builder overrides in the CpCluster node."""
    attributes = []

    def build_plan(builder, config, model, metadata, progress):
        for attribute in attributes:
            find_custom_nodes(model)[0].attributes.add(attribute)
        tensorrt.write_plan(ir.to_proto(model), tmp_path / "plan", max_batch=2)
        return (tmp_path / "plan").read_bytes(), [], []

    monkeypatch.setattr(tensorrt, "Builder", lambda logger: object(), raising=False)
    monkeypatch.setattr(engine_build, "_create_config", lambda *_: None)
    monkeypatch.setattr(engine_build, "_build_plan", build_plan)
    return attributes


def run_build(directory, *flags, has_images=False):
    onnx.save(make_fused_demo(), model := directory / "fused.onnx")
    write_image(directory / "scene.png", IMAGE)
    images = ["--images", directory / "scene.png"] * has_images
    return run_cli("build", model, "-o", directory / "a.engine", "--max-batch", 2, *images, *flags)


@pytest.mark.parametrize("has_images", [False, True])
def test_correct_engine_passes_and_reports_latency(faults, tmp_path, has_images):
    result = run_build(tmp_path, has_images=has_images)
    assert result.code == 0 and "passed" in result.out and "Batch of 2: " in result.out
    assert ("post-processing alone" in result.out) != has_images
    assert (tmp_path / "a.engine").is_file()


@pytest.mark.parametrize("has_images", [False, True])
def test_wrong_engine_is_not_written(faults, tmp_path, has_images):
    faults.append(ir.AttrFloat32("iou_threshold", 1.0))
    result = run_build(tmp_path, has_images=has_images)
    assert result.code == 1 and "self-test failed" in result.err
    assert not (tmp_path / "a.engine").exists()
    assert run_build(tmp_path, "--no-self-test").code == 0


def test_frame_size_flag_sets_the_input_shape(faults, tmp_path):
    assert run_build(tmp_path, "--frame-size", "1080,1920").code == 0
    assert Detector(tmp_path / "a.engine").card.preprocessing.size == (224, 320)
    assert "frame_size" in run_build(tmp_path, "--frame-size", "1080").err


def test_missing_gpu_skips_the_test_with_a_reason(faults, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "find_gpus", list)
    result = run_build(tmp_path)
    assert result.code == 0 and "not tested: it needs an NVIDIA GPU" in result.out


def test_nvidia_plugins_are_registered_before_loading(mock_tensorrt, monkeypatch, tmp_path):
    namespaces = []
    monkeypatch.setattr(
        tensorrt, "init_libnvinfer_plugins", lambda _, x: namespaces.append(x), False
    )
    tensorrt.write_plan(make_fused_demo(), tmp_path / "a.engine")
    Detector(tmp_path / "a.engine")
    assert namespaces == [""]


@pytest.mark.parametrize(("is_capturable", "enqueue_count"), [(True, 2), (False, 3)])
def test_detector_runs_on_tensorrt_rtx(
    mock_tensorrt, monkeypatch, tmp_path, is_capturable, enqueue_count
):
    rtx, config = ModuleType("tensorrt_rtx"), SimpleNamespace()
    vars(rtx).update({name: x for name, x in vars(tensorrt).items() if name != "__name__"})
    rtx.DynamicShapesKernelSpecializationStrategy = SimpleNamespace(EAGER="eager")
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", rtx)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setattr(tensorrt.ICudaEngine, "create_runtime_config", lambda _: config)
    tensorrt.write_plan(make_fused_demo(), tmp_path / "a.engine", capturable=is_capturable)
    detector = Detector(tmp_path / "a.engine")
    detections = [detector(IMAGE)[0] for _ in range(3)]
    assert_same_objects(detections, Detector(make_fused_demo(), threads=1)(IMAGE) * 3)
    assert config.dynamic_shapes_kernel_specialization_strategy == "eager"
    assert detector._backend._context._calls == enqueue_count

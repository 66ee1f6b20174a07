"""The options of ONNX Runtime's TensorRT provider, with a mock of its library and its session."""

import ctypes
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
import pytest

from prae_deploy import Detector, PraeError, demo
from prae_deploy.runtime.backends.onnxruntime import open_session
from prae_deploy.runtime.backends.tensorrt import provider
from prae_deploy.runtime.backends.tensorrt.library import REGISTRAR
from tests.native.builds import run_process
from tests.tensorrt.fixtures import make_fused_demo
from tests.tensorrt.models import set_fixed_batch

MAJOR = 77


@pytest.fixture(scope="module")
def tensorrt_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("tensorrt") / f"libnvinfer.so.{MAJOR}"
    (source := library.with_name("version.c")).write_text("int getInferLibVersion() { return 1; }")
    run_process("cc", "-shared", "-fPIC", source, f"-Wl,-soname,{library.name}", "-o", library)
    return ctypes.CDLL(library)  # Later loads find it by its soname.


@pytest.fixture
def sessions(monkeypatch, tmp_path, no_plugin, tensorrt_library):
    """The provider options of each session that is created."""
    (library := tmp_path / "provider.so").write_bytes(b"\0libnvinfer.so.%d\0" % MAJOR)
    (registrar := Path(os.environ["PRAE_DEPLOY_PLUGIN_DIR"], REGISTRAR)).parent.mkdir()
    registrar.write_bytes(b"built for TensorRT %d\0" % MAJOR)
    recorded = []

    def create_session(model, options, providers):
        recorded.append(providers[0][1])
        return SimpleNamespace(
            get_providers=lambda: [providers[0][0]],
            disable_fallback=list,
            get_inputs=list,
            get_outputs=list,
        )

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(provider, "get_provider_path", lambda: library)
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", ["TensorrtExecutionProvider"].copy)
    return recorded


def test_profile_covers_every_batch_that_detector_uses(sessions):
    detector = Detector(make_fused_demo(original_coordinates=True), "tensorrt")
    for selector, batch in ("min", 1), ("opt", 1), ("max", detector.batch_size):
        shapes = f"images:{batch}x3x320x320,image_sizes:{batch}x2"
        assert sessions[0][f"trt_profile_{selector}_shapes"] == shapes


def test_static_model_and_frames_of_any_size_get_no_profile(sessions):
    for model in set_fixed_batch(make_fused_demo(), 2), make_fused_demo(pixels="bgr"):
        Detector(model, "tensorrt")
    assert [name for options in sessions for name in options if "profile" in name] == []


def test_rejected_profile_is_dropped(sessions, monkeypatch):
    create_session = onnxruntime.InferenceSession

    def reject_profile(model, options, providers):
        if "trt_profile_min_shapes" in providers[0][1]:
            raise RuntimeError("Following input(s) has no associated shape profiles provided")
        return create_session(model, options, providers)

    monkeypatch.setattr(onnxruntime, "InferenceSession", reject_profile)
    Detector(make_fused_demo(), "tensorrt")
    assert len(sessions) == 1 and sessions[0]["trt_engine_cache_enable"] == "True"


def test_models_with_equal_tensor_names_get_separate_caches(sessions):
    for options in {}, {}, {"conf": 0.5}:
        Detector(make_fused_demo(**options), "tensorrt")
    first, same, other = (Path(options["trt_engine_cache_path"]) for options in sessions)
    assert first == same != other and first.is_dir()


def test_unwritable_cache_is_not_used(sessions, tmp_path):
    (tmp_path / "cache").touch()
    Detector(make_fused_demo(), "tensorrt")
    assert "trt_engine_cache_enable" not in sessions[0]


def test_every_session_names_the_registrar(sessions):
    """onnxruntime/core/providers/tensorrt/tensorrt_execution_provider_custom_ops.cc reads one."""
    registrar = provider.get_registrar_path()
    for model in onnx.load(demo.MODEL), make_fused_demo():
        open_session(model, "tensorrt")
    registrar.unlink()
    open_session(onnx.load(demo.MODEL), "tensorrt")
    with pytest.raises(PraeError, match="build-plugin"):
        open_session(make_fused_demo(), "tensorrt")
    paths = [options.get("trt_extra_plugin_lib_paths") for options in sessions]
    assert paths == [str(registrar), str(registrar), None]


def test_missing_tensorrt_raises_with_install_command(sessions):
    provider.get_provider_path().write_bytes(b"\0libnvinfer.so.78\0libcudart.so.13\0")
    with pytest.raises(PraeError, match=r'libnvinfer\.so\.78; pip install "tensorrt-cu13==78\.\*"'):
        Detector(make_fused_demo(), "tensorrt")


def test_registrar_must_match_the_major_version(plugins, sessions):
    shutil.copy(plugins / REGISTRAR, registrar := provider.get_registrar_path())
    with pytest.raises(PraeError, match=f"headers of TensorRT {MAJOR}"):
        provider.get_registrar_path()
    provider.get_provider_path().write_bytes(b"\0libnvinfer.so.10\0")
    assert provider.get_registrar_path() == registrar

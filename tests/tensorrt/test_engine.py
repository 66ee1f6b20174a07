"""Running engines: in TensorRT where there is a GPU, and in its mock everywhere."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from prae_deploy import Detector, PraeError, demo
from prae_deploy.deploy.engine_build import build_engine
from prae_deploy.runtime import gpu
from prae_deploy.runtime.backends.tensorrt.engine import Engine
from prae_deploy.runtime.backends.tensorrt.library import PLUGIN, find_library
from tests.mocks import cupy as emulated_cupy
from tests.mocks import tensorrt as tensorrt_mock
from tests.tensorrt.fixtures import assert_same_objects, make_fused_demo, run_python
from tests.tensorrt.models import set_fixed_batch

SIZES = [(480, 640), (256, 300), (900, 700), (320, 320), (300, 1000)]
IMAGES = [demo.scene(seed, size)[0] for seed, size in enumerate(SIZES)]


def build_real_engine(model, path, **options):
    if options.get("plugin") == "embedded" and not find_library(PLUGIN):
        pytest.skip("the plugin is not compiled")
    build_engine(model, path, **options)


@pytest.fixture
def make_engine(cupy, tmp_path):
    write = tensorrt_mock.write_plan
    if cupy is not emulated_cupy:
        pytest.importorskip("tensorrt")
        write = build_real_engine

    def write_engine(model, **options):
        write(model, tmp_path / "model.engine", **options)
        return tmp_path / "model.engine"

    return write_engine


@pytest.mark.parametrize("batch", [None, 1, 3])
def test_engine_matches_onnx_model(make_engine, batch):
    model = set_fixed_batch(make_fused_demo(), batch) if batch else make_fused_demo()
    detector = Detector(make_engine(model, max_batch=batch or 2))
    assert detector.batch_size == (batch or 2) and detector.card.names == demo.NAMES
    actual = detector(IMAGES[:1]) + detector(IMAGES[1:4]) + detector(IMAGES[4:])  # Up, then down.
    assert_same_objects(actual, Detector(make_fused_demo(), threads=1)(IMAGES))


def test_calls_do_not_share_results(make_engine):
    detector = Detector(make_engine(make_fused_demo()))
    (first,) = detector(IMAGES[0])
    boxes = first.boxes.copy(), first.scores.copy()
    assert len(first) and not len(detector(np.full((64, 64, 3), 230, np.uint8))[0])
    assert np.array_equal(first.scores, boxes[1])
    assert np.array_equal(detector(IMAGES[0])[0].boxes, boxes[0])


def test_thresholds_and_sizes_apply_to_replayed_graph(make_engine):
    model = make_fused_demo(runtime_thresholds=True, original_coordinates=True, raise_scores=True)
    engine_detector, onnx_detector = Detector(make_engine(model)), Detector(model, threads=1)
    for first, threshold in enumerate([0.3, 0.97, 0.6]):
        images = IMAGES[first : first + 2]
        actual = engine_detector(images, score_threshold=threshold)
        assert all(detections.scores.min(initial=1) > threshold for detections in actual)
        assert_same_objects(actual, onnx_detector(images, score_threshold=threshold))


def test_threads_can_share_an_engine(make_engine):
    detector = Detector(make_engine(make_fused_demo()))
    with ThreadPoolExecutor(3) as pool:
        concurrent_scores = [actual.scores.tolist() for (actual,) in pool.map(detector, IMAGES)]
    assert concurrent_scores == [detector(image)[0].scores.tolist() for image in IMAGES]


def test_host_code_raises_unless_allowed(make_engine):
    path = make_engine(make_fused_demo(), plugin="embedded")
    with pytest.raises(PraeError, match="--allow-host-code"):
        Detector(path)
    assert len(Detector(path, allow_host_code=True)(IMAGES[0])[0])


def test_invalid_engine_error_includes_tensorrt_message(make_engine):
    (path := make_engine(make_fused_demo())).write_bytes(b"something else")
    with pytest.raises(PraeError, match=r"cannot load the engine .*model\.engine: .*[Ss]erializ"):
        Engine(path)


@pytest.mark.parametrize(("capturable", "calls"), [(True, 2), (False, 5)])
def test_context_is_enqueued_again_only_if_capture_fails(
    mock_tensorrt, tmp_path, capturable, calls
):
    tensorrt_mock.write_plan(make_fused_demo(), tmp_path / "a.engine", capturable=capturable)
    detector = Detector(tmp_path / "a.engine")
    actual = [detector(image)[0] for image in IMAGES[:4]]
    assert detector._backend._context._calls == calls
    assert_same_objects(actual, Detector(make_fused_demo(), threads=1)(IMAGES[:4]))


def test_trtexec_engine_opens_with_model_metadata(mock_tensorrt, tmp_path):
    onnx.save(model := make_fused_demo(fp16=True), fused := tmp_path / "fused.onnx")
    tensorrt_mock.write_plan(model, plan := tmp_path / "a.plan", max_batch=3, trtexec=(2, "LINEAR"))
    with pytest.raises(PraeError, match="--card"):
        Detector(plan)
    assert_same_objects(
        Detector(plan, card=fused)(IMAGES[:4]), Detector(make_fused_demo())(IMAGES[:4])
    )
    onnx.save(make_fused_demo(packed=True), other := tmp_path / "other.onnx")
    with pytest.raises(PraeError, match="do not match the model passed as card"):
        Detector(plan, card=other)
    tensorrt_mock.write_plan(model, plan, trtexec=(1, "HWC8"))
    with pytest.raises(PraeError, match="not in the linear format"):
        Detector(plan, card=fused)


@pytest.mark.tensorrt
def test_mock_members_exist_in_tensorrt():
    classes = (
        tensorrt_mock.Runtime,
        tensorrt_mock.ICudaEngine,
        tensorrt_mock.IExecutionContext,
        tensorrt_mock.ILogger,
    )
    mocked_members = {
        cls.__name__: [name for name in vars(cls) if name[0] != "_"] for cls in classes
    }
    script = "import json, sys, tensorrt as t; "
    script += "print(json.dumps({k: dir(getattr(t, k)) for k in sys.argv[1:]}))"
    real = json.loads(run_python("-c", script, *mocked_members, tensorrt="rtx").stdout)
    assert {
        (cls, name)
        for cls in mocked_members
        for name in mocked_members[cls]
        if name not in real[cls]
    } == set()


def test_engine_raises_without_gpu(mock_tensorrt, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "find_gpus", list)
    tensorrt_mock.write_plan(make_fused_demo(), tmp_path / "a.engine")
    with pytest.raises(PraeError, match="needs an NVIDIA GPU"):
        Detector(tmp_path / "a.engine")


@pytest.mark.gpu
@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("plugin", ["none", "required", "embedded"])
def test_engine_runs_in_new_process(tmp_path, plugin, fp16):
    pytest.importorskip("tensorrt")
    build_real_engine(make_fused_demo(), tmp_path / "a.engine", plugin=plugin, fp16=fp16)
    script = "import sys, prae_deploy as p, prae_deploy.demo as d; "
    script += (
        "print(sum(p.Detector(sys.argv[1], allow_host_code=True)(d.scene(0)[0])[0].scores > 0.6))"
    )
    environment = {} if plugin == "required" else {"PRAE_DEPLOY_PLUGIN_DIR": tmp_path}
    actual = int(run_python("-c", script, tmp_path / "a.engine", **environment).stdout)
    assert abs(actual - sum(Detector(make_fused_demo())(IMAGES[0])[0].scores > 0.6)) <= 1


@pytest.mark.gpu
def test_onnxruntime_tensorrt_provider_runs_plugin():
    if (
        "TensorrtExecutionProvider"
        not in pytest.importorskip("onnxruntime").get_available_providers()
    ):
        pytest.skip("no onnxruntime-gpu")
    pytest.importorskip("tensorrt")
    assert_same_objects(
        Detector(make_fused_demo(), "tensorrt")(IMAGES), Detector(make_fused_demo())(IMAGES)
    )

"""The custom op library, in a session that has no standard-op body to fall back on."""

import importlib.metadata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import prae_deploy
from prae_deploy import PraeError, demo
from prae_deploy.head_analysis.loader import open_model
from prae_deploy.runtime.backends.onnxruntime import Session, open_session
from prae_deploy.spec.nodes import PaddedDetections
from prae_deploy.spec.settings import RuntimeOptions
from tests import cases, merge_cases
from tests.conftest import ROOT
from tests.graph.models import lower_case, run_reference
from tests.native.builds import run_process

ALL_CASES = cases.CASES | merge_cases.MERGE_CASES


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not any(
        importlib.metadata.distributions(name="onnxruntime-gpu")
    ):
        pytest.skip("needs onnxruntime-gpu")
    return request.param


def test_custom_ops_match_reference(device):
    for make in ALL_CASES.values():
        model, feeds = lower_case(make(), "tensorrt")
        actual = PaddedDetections(*open_session(model, device, threads=1).run(None, feeds))
        cases.assert_same_rows(actual, run_reference(make()))


def test_concurrent_runs_do_not_share_output_rows(device):
    full = cases.make_xyxy_case(
        cases.make_crowd(np.random.default_rng(0), 99), np.full((99, 1), 0.9)
    )
    empty = full._replace(inputs=[full.inputs[0], full.inputs[1] * 0])
    model, feeds = lower_case(full, "tensorrt")
    session = open_session(model, device, threads=1)

    def check_case(case):
        actual = session.run(None, dict(zip(feeds, case.inputs, strict=True)))
        cases.assert_same_rows(PaddedDetections(*actual), run_reference(case))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_case, [full, empty] * 20))


def test_invalid_attributes_and_shapes_raise():
    case = cases.make_xyxy_case([[0, 0, 1, 1]], [[1, 1]])
    invalid_case = case._replace(attributes=case.attributes | {"iou_threshold": 7.0})
    with pytest.raises(PraeError, match="iou_threshold must be from 0 to 1, not 7"):
        open_session(lower_case(invalid_case, "tensorrt")[0])
    model, feeds = lower_case(case, "tensorrt", dynamic=True)
    with pytest.raises(Exception, match="too small for 2 channels of scores"):
        open_session(model).run(None, feeds | {"input1": np.ones((1, 1, 1), np.float32)})


def test_custom_op_takes_precedence_over_local_function():
    case = cases.make_xyxy_case([[0, 0, 1, 1]], [[1]])
    model, feeds = lower_case(case, "any")
    next(
        attribute
        for attribute in model.graph.node[0].attribute
        if attribute.name == "score_threshold"
    ).f = 1
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(prae_deploy.ort_library())
    sessions = (onnxruntime.InferenceSession(model.SerializeToString(), o) for o in (None, options))
    assert [session.run(None, feeds)[0].item() for session in sessions] == [1, 0]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cuda_device_raises_when_provider_falls_back(monkeypatch):
    fused = prae_deploy.append(demo.MODEL)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(PraeError, match=r"prae-deploy\[gpu\]"):
        prae_deploy.Detector(fused, device="cuda")
    # As onnxruntime-gpu does where CUDA cannot start.
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "get_providers", lambda _: ["CPUExecutionProvider"]
    )
    with pytest.raises(PraeError, match="could not start its cuda provider"):
        prae_deploy.Detector(fused, device="cuda")


@pytest.mark.install
def test_api_declarations_match_official_header():
    include_flags = f"-I{ROOT}/plugins", f"-I{ROOT}/.cache/onnxruntime/include"
    source = ROOT / "tests/native/ort_api_check.cpp"
    assert run_process("g++", "-std=c++17", "-fsyntax-only", "-w", *include_flags, source) == ""


def test_replace_preprocessing_does_not_change_original_session():
    model, image = open_model(demo.MODEL), demo.scene(0)[0]
    session = Session(model.network, RuntimeOptions(threads=1), model.metadata)
    unscaled = session.replace_preprocessing(replace(model.metadata.preprocessing, std=(1.0,) * 3))
    actual, expected = (
        x.make_feeds([image], (), {})[model.metadata.input] for x in (unscaled, session)
    )
    np.testing.assert_allclose(actual, 255 * expected, rtol=1e-5)
    assert session.metadata == model.metadata

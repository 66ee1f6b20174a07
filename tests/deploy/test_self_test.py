"""The self-test accepts rounding and rejects faults, in Python and in the C++ runner alike."""

from functools import cache

import numpy as np
import onnx_ir as ir
import pytest

from prae_deploy import append, demo
from prae_deploy.data.images import write_image
from prae_deploy.deploy.bundles.model_files import lower_to_standard_layers
from prae_deploy.deploy.engine_model import prepare_engine_model
from prae_deploy.deploy.expectation import Expectation, Tolerance, read_detection_rows
from prae_deploy.deploy.self_test import create_self_test
from prae_deploy.graph.passes.targets import find_custom_nodes
from prae_deploy.runtime.backends.onnxruntime import open_session
from prae_deploy.spec.settings import BuildOptions
from tests.conftest import ROOT
from tests.deploy.device.installation import CUDA, SOURCES
from tests.native.builds import run_process
from tests.tensorrt.fixtures import get_cached_path, make_fused_demo

DETECTIONS = np.array([[0, 0, 100, 50, 0.9, 1], [200, 0, 220, 20, 0.6, 2], [0, 0, 9, 9, 0.26, 0]])
UNSTABLE = np.array([[50, 50, 80, 80, 0.5, 3]])
TOLERANCE = Tolerance(score=0.02, box_pixels=1, box_fraction=0.01, mismatch_fraction=0)


def edit_detections(row, column, difference):
    detections = DETECTIONS.copy()
    detections[row, column] += difference
    return detections


# The actual detections, and the first word of each mismatch.
COMPARISONS = {
    "equal": (DETECTIONS, []),
    "reordered": (DETECTIONS[::-1], []),
    "near the threshold": (DETECTIONS[:2], []),
    "in one CPU run only": (np.vstack([DETECTIONS, UNSTABLE]), []),
    "large box within tolerance": (edit_detections(0, 2, 1.9), []),
    "small box past tolerance": (edit_detections(1, 2, 1.9), ["missing", "unexpected"]),
    "score": (edit_detections(0, 4, -0.03), ["missing", "unexpected"]),
    "class": (edit_detections(0, 5, 1), ["missing", "unexpected"]),
    "NaN box": (edit_detections(0, 0, np.nan), ["missing", "unexpected"]),
    "NaN score": (edit_detections(2, 4, np.nan), ["unexpected"]),
    "empty": (DETECTIONS[:0], ["missing", "missing"]),
    "duplicates": (DETECTIONS[[0, 0, 0, 0, 1]], ["5"]),
}


def make_expectation():
    runs = [DETECTIONS, DETECTIONS, np.vstack([DETECTIONS, UNSTABLE])]
    return Expectation.from_runs(runs, TOLERANCE, threshold=0.25, capacity=300)


@pytest.mark.parametrize("name", COMPARISONS)
def test_python_comparison(name):
    actual, expected = COMPARISONS[name]
    assert [line.split()[0] for line in make_expectation().find_mismatches(actual)] == expected


@pytest.mark.tensorrt
def test_cpp_comparison(tmp_path):
    includes = (
        ROOT / "prae_deploy/deploy/templates/runner",
        get_cached_path("include"),
        CUDA / "include",
    )
    program, source = tmp_path / "compare", SOURCES / "compare.cpp"
    run_process("c++", "-std=c++17", "-w", *(f"-I{x}" for x in includes), source, "-o", program)
    (tmp_path / "expected.txt").write_text(make_expectation().format_text())
    for name, (actual, expected) in COMPARISONS.items():
        output = run_process(program, tmp_path / "expected.txt", *map(str, actual.ravel()))
        assert [line.split()[0] for line in output.splitlines()] == expected, name


def test_detection_that_a_perturbation_removes_is_not_required():
    expectation = Expectation.from_runs([DETECTIONS, DETECTIONS[:1]], TOLERANCE, 0.25, 300)
    assert expectation.required_count == 1 and not expectation.find_mismatches(DETECTIONS[:1])


def find_mismatches(network, case):
    outputs = (session := open_session(ir.to_proto(network), threads=1)).run(None, case.inputs)
    names = [value.name for value in session.get_outputs()]
    (actual,) = read_detection_rows(dict(zip(names, outputs, strict=True)))
    return case.expectation.find_mismatches(actual)


@cache
def get_postprocessing_case(fp16=False, **options):
    model = prepare_engine_model(make_fused_demo(**options), BuildOptions())
    return create_self_test(model, fp16=fp16).postprocessing


@pytest.mark.parametrize(
    "options", [{"fp16": True}, {"packed": True, "classes": (3,), "original_coordinates": True}]
)
def test_standard_layers_pass_the_postprocessing_case(options):
    model, case = get_postprocessing_case(**options)
    assert not any(node.op_type == "Conv" for node in model.network.graph)
    assert case.inputs["head_0"].dtype == (np.float16 if "fp16" in options else np.float32)
    assert case.expectation.required_count >= 20
    assert not find_mismatches(lower_to_standard_layers(model, False), case)


@pytest.mark.parametrize("attribute", ["iou_threshold", "vote_threshold"])
def test_postprocessing_case_detects_a_disabled_stage(attribute):
    model, case = get_postprocessing_case()
    network = model.lower_network("tensorrt")
    find_custom_nodes(network)[0].attributes.add(ir.AttrFloat32(attribute, 1.0))
    assert find_mismatches(network, case)


def test_image_case_accepts_half_precision_and_detects_a_wrong_weight(tmp_path):
    write_image(tmp_path / "a.png", np.full((64, 64, 3), 230, np.uint8))
    write_image(tmp_path / "b.png", demo.scene(6)[0])
    model = prepare_engine_model(make_fused_demo(), BuildOptions())
    self_test = create_self_test(model, [tmp_path])
    assert self_test.postprocessing is None
    assert not find_mismatches(model.lower_network("tensorrt", fp16=True), self_test.model_case)
    weight = next(node for node in model.network.graph if node.op_type == "Conv").inputs[1]
    weight.const_value = ir.tensor(weight.const_value.numpy()[::-1].copy(), name=weight.name)
    assert find_mismatches(model.lower_network("tensorrt"), self_test.model_case)


def test_images_without_objects_give_the_postprocessing_case(tmp_path, caplog):
    write_image(tmp_path / "a.png", np.full((64, 64, 3), 230, np.uint8))
    model = prepare_engine_model(make_fused_demo(), BuildOptions())
    assert create_self_test(model, [tmp_path]).postprocessing
    assert "the network is not tested" in caplog.text


@pytest.mark.parametrize("name", ["yolox_nano", "yolov8n-seg"])
def test_real_heads_get_a_postprocessing_case(data, name):
    fused = append(data / "models" / f"{name}.onnx", target="tensorrt")
    model, case = create_self_test(prepare_engine_model(fused, BuildOptions())).postprocessing
    assert case.expectation.required_count >= 20
    assert not find_mismatches(lower_to_standard_layers(model, False), case)

"""The static body on oriented boxes: its candidate pool, and the other runtimes."""

import pytest

from prae_deploy.spec.nodes import PaddedDetections
from tests import cases
from tests.graph.models import (
    add_pool,
    compile_in_openvino,
    limit_for_portable,
    lower_case,
    run_in_onnxruntime,
    run_reference,
)
from tests.graph.test_runtimes import check_builds
from tests.graph.test_targets import TENSORRT_8_5
from tests.tensorrt.fixtures import no_plugin, rtx  # noqa: F401


def make_pooled_case():
    return add_pool(cases.CASES["oriented_v8_raw"](), 20, 100)


def test_candidate_pool_matches_reference():
    case = add_pool(cases.make_oriented_scene_case(400), 60, 300)
    expected = run_reference(case)
    assert expected.count > run_reference(add_pool(case, 60, 0)).count
    cases.assert_same_rows(run_in_onnxruntime(*lower_case(case, "portable")), expected)


@pytest.mark.parametrize("name", ["oriented_v8_raw", "oriented_slivers", "oriented_degenerate"])
def test_openvino_matches_reference(name):
    case = limit_for_portable(cases.CASES[name]())
    proto, feeds = lower_case(case, "portable")
    cases.assert_same_rows(
        PaddedDetections(*compile_in_openvino(proto)(feeds)), run_reference(case)
    )


def test_body_uses_only_tensorrt_8_5_operators():
    proto, _ = lower_case(make_pooled_case(), "portable")
    supported = {*TENSORRT_8_5.split(), "Cos", "Round", "Sin", "Sqrt", "Tanh"}
    assert {node.op_type for node in proto.graph.node} <= supported


def test_tensorrt_rtx_builds_body(rtx):  # noqa: F811
    check_builds(lower_case(make_pooled_case(), "portable")[0])

import json
from itertools import product

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import prae_deploy
from prae_deploy import PraeError
from prae_deploy.graph.builder import GraphBuilder
from prae_deploy.graph.passes.targets import (
    INLINED_KEY,
    find_custom_nodes,
    get_attributes,
    lower_custom_ops,
    restore_custom_ops,
)
from prae_deploy.spec import nodes
from tests import cases, merge_cases
from tests.graph.models import (
    add_node,
    add_pool,
    lower_case,
    make_empty_model,
    make_session,
    run_reference,
)

TARGETS = "any", "tensorrt", "portable"

# Of onnx-tensorrt's docs/operators.md for 8.5, those that the static bodies need.
TENSORRT_8_5 = """
    Abs Add And ArgMax Cast Clip Concat Constant Div Equal Exp Expand Floor Gather GatherElements
    Greater Less Log Loop MatMul Max Min Mul Neg Not Or Pad Range ReduceMax ReduceSum Relu Reshape
    Shape Sigmoid Sign Slice Softmax Squeeze Sub TopK Transpose Unsqueeze Where
"""


def make_multi_node_model():
    """As in an ensemble: nodes of one type whose heads, settings and outputs differ."""
    members = [
        cases.generate_case(cases.LAYOUTS["v5"], max_candidates=99, thresholds=(0.1, 0.2, 0.5)),
        cases.generate_case(cases.LAYOUTS["v8"], max_candidates=70, classes=(1, 2)),
        cases.generate_case(cases.LAYOUTS["keypoints"], max_candidates=80),
        merge_cases.make_merge_case(merge="paper"),
    ]
    model, feeds = make_empty_model(), {}
    builder = GraphBuilder(model.graph)
    for index, case in enumerate(members):
        feeds |= add_node(builder, case, f"member{index}_")
    return model, members, feeds


def reload_model(model):
    return ir.from_proto(onnx.load_from_string(ir.to_proto(model).SerializeToString()))


def summarize_nodes(model):
    return {
        node.outputs[0].name: (
            node.op_type,
            {name: np.float32(value).tolist() for name, value in get_attributes(node).items()},
            [value.name for value in (*node.inputs, *node.outputs)],
        )
        for node in model.graph
    }


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("library", [False, True])
def test_each_node_keeps_its_settings(target, library):
    model, members, feeds = make_multi_node_model()
    lower_custom_ops(model, target)
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    if target == "tensorrt" and not library:
        with pytest.raises(Exception, match=r"CpCluster.* is not a registered"):
            make_session(proto)
        return
    outputs = iter(make_session(proto, library and prae_deploy.ort_library()).run(None, feeds))
    for expected in map(run_reference, members):
        actual = nodes.PaddedDetections(*(next(outputs) for array in expected if array is not None))
        cases.assert_same_rows(actual, expected)


def test_op_library_replaces_every_function(tmp_path):
    model, _, _ = make_multi_node_model()
    lower_custom_ops(model, "any")
    make_session(
        ir.to_proto(model), prae_deploy.ort_library(), optimized_path=tmp_path / "run.onnx"
    )
    op_types = sorted(node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node)
    assert op_types == ["CpCluster", "CpCluster2", "CpCluster3", "PNms"]


@pytest.mark.parametrize("first, second", list(product(TARGETS, TARGETS)))
def test_restore_inverts_lowering(first, second):
    model, _, _ = make_multi_node_model()
    before, outputs = summarize_nodes(model), [value.name for value in model.graph.outputs]
    for target in (first, second):
        lower_custom_ops(model, target)
        model = reload_model(model)
        restore_custom_ops(model)
    assert summarize_nodes(model) == before
    assert [value.name for value in model.graph.outputs] == outputs
    assert not model.functions and not model.metadata_props


def test_restore_recovers_outputs_pruned_by_portable():
    model = make_empty_model()
    add_node(GraphBuilder(model.graph), cases.CASES["few_candidates"]())
    unpruned = reload_model(model)
    for _ in range(2):
        model.graph.outputs.pop()
    lower_custom_ops(unpruned, "portable")
    lower_custom_ops(model, "portable")
    assert len(model.graph) < len(unpruned.graph)
    restore_custom_ops(model)
    assert [len(node.outputs) for node in model.graph] == [6]


def test_tensorrt_node_has_typed_outputs_and_no_function():
    proto, _ = lower_case(cases.CASES["masks"](), "tensorrt")
    (node,) = find_custom_nodes(ir.from_proto(proto))
    assert not proto.functions and proto.ir_version == 7
    assert get_attributes(node).items() >= {"plugin_namespace": "", "plugin_version": "1"}.items()
    for value, array in zip(node.outputs, run_reference(cases.CASES["masks"]()), strict=True):
        assert (value.dtype.numpy(), value.shape.numpy()) == (array.dtype, array.shape)


def test_portable_uses_only_tensorrt_8_5_operators():
    used = set()
    for name in [
        *cases.LAYOUTS,
        "eight_iterations",
        "class_thresholds",
        "weighted_usual",
        "paper_usual",
    ]:
        case = (cases.CASES | merge_cases.MERGE_CASES)[name]()
        if name == "v8_raw":
            case = add_pool(case, 512, 3328)
        proto, _ = lower_case(case, "portable")
        assert [opset.domain for opset in proto.opset_import] == [""] and not proto.functions
        for node in ir.from_proto(proto).graph.all_nodes():
            used.add(node.op_type)
            if node.op_type == "TopK":
                assert ir.convenience.get_const_tensor(node.inputs[1]).numpy() <= 3840
    assert used <= set(TENSORRT_8_5.split())


@pytest.mark.parametrize(
    "case, target, opset, message",
    [
        (cases.make_scene_case(5, max_candidates=3841), "portable", 12, "max_candidates is 3,841"),
        (
            merge_cases.make_merge_case(max_detections=4000),
            "portable",
            12,
            "max_detections is 4,000",
        ),
        (cases.make_scene_case(5), "any", 10, "needs opset 11 or later"),
    ],
)
def test_unsupported_target_raises(case, target, opset, message):
    with pytest.raises(PraeError, match=message):
        lower_case(case, target, opset)


def test_portable_may_have_more_rows_than_topk_allows():
    case = cases.make_scene_case(30, max_candidates=20, max_detections=5000)
    proto, feeds = lower_case(case, "portable")
    cases.assert_same_rows(
        nodes.PaddedDetections(*make_session(proto).run(None, feeds)), run_reference(case)
    )


@pytest.mark.parametrize("corruption", ["renamed", "not JSON", "no fields", "foreign node"])
def test_restoring_modified_portable_model_raises(corruption):
    model = ir.from_proto(lower_case(cases.CASES["few_candidates"](), "portable")[0])
    (record,) = json.loads(model.metadata_props[INLINED_KEY])
    if corruption == "renamed":
        model.graph.inputs[0].name = "other"
    else:
        foreign = json.dumps([record | {"op_type": "Other"}])
        stored = {"not JSON": "[{", "no fields": "[{}]", "foreign node": foreign}
        model.metadata_props[INLINED_KEY] = stored[corruption]
    with pytest.raises(PraeError, match="append to the original detector again"):
        restore_custom_ops(model)

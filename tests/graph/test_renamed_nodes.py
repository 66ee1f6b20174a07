"""Passes find nodes by the graph's structure, so another tool may rename them."""

import onnx_ir as ir
import pytest

from prae_deploy import Detector, PraeError, append, demo
from prae_deploy.graph import io
from prae_deploy.graph.builder import FLOAT, GraphBuilder
from prae_deploy.graph.passes.context import make_context_static
from prae_deploy.graph.passes.frames import set_resize_dtype
from prae_deploy.graph.passes.sparse import expose_dense_heads
from prae_deploy.graph.passes.targets import find_custom_nodes, lower_custom_ops, restore_custom_ops
from tests.graph.models import make_empty_model
from tests.graph.test_frames import assert_same_boxes
from tests.test_stored import STORED, assert_detects

pytestmark = pytest.mark.filterwarnings("ignore::prae_deploy.TruncationWarning")


def rename_nodes(model, rename_values=False):
    for index, node in enumerate(model.graph.all_nodes()):
        node.name = f"node{index}"
        for output_index, value in enumerate(node.outputs):
            if rename_values and value not in model.graph.outputs:
                value.name = f"value{index}_{output_index}"
    return model


def count_nodes(nodes, op_type):
    return sum(node.op_type == op_type for node in nodes)


@pytest.fixture(params=["stored", "appended"])
def sparse_context_model(request):
    if request.param == "stored":
        return io.load_model(STORED / "fused-2.onnx")
    table = STORED / "table-2.json"
    return io.load_model(append(demo.MODEL, preset="eval", max_detections=20, calibration=table))


@pytest.mark.parametrize("target", ["any", "tensorrt", "portable"])
def test_renamed_model_lowers_to_same_graph(sparse_context_model, target):
    models = rename_nodes(sparse_context_model.clone()), sparse_context_model
    for model in models:
        restore_custom_ops(model)
        lower_custom_ops(model, target)
    actual, expected = (sorted(node.op_type for node in model.graph) for model in models)
    assert actual == expected and "If" not in actual
    assert_detects(ir.to_proto(models[0]), "detections-2.json")


def test_context_becomes_static_after_renaming(sparse_context_model):
    restore_custom_ops(model := sparse_context_model)
    make_context_static(rename_nodes(model, rename_values=True))
    (cluster,) = find_custom_nodes(model)
    (row_slice,) = (node for node in cluster.outputs[1].consumers() if node.op_type == "Slice")
    end = ir.convenience.get_const_tensor(row_slice.inputs[2])
    assert end.numpy().tolist() == [cluster.attributes.get_int("max_detections")]


def test_dense_heads_are_exposed_after_renaming(sparse_context_model):
    model = rename_nodes(sparse_context_model, rename_values=True)
    convolution_count = count_nodes(model.graph.all_nodes(), "Conv")
    assert count_nodes(model.graph, "Conv") < convolution_count
    expose_dense_heads(model)
    assert count_nodes(model.graph, "Conv") == convolution_count
    assert_detects(ir.to_proto(model), "detections-2.json")


def test_restoring_sparse_model_with_renamed_values_raises(sparse_context_model):
    with pytest.raises(PraeError, match="append to the original detector again"):
        restore_custom_ops(rename_nodes(sparse_context_model, rename_values=True))


@pytest.mark.parametrize("is_cast_removed", [False, True])
def test_frames_are_cast_after_renaming(is_cast_removed):
    proto = append(demo.MODEL, pixels="bgr")
    model = rename_nodes(io.load_model(proto), rename_values=True)
    (frames,) = model.graph.inputs
    if is_cast_removed:  # It casts uint8 to uint8, so an optimizer removes it.
        (cast,) = frames.consumers()
        cast.outputs[0].replace_all_uses_with(frames)
        model.graph.remove(cast, safe=True)
    set_resize_dtype(model, FLOAT)
    (cast,) = frames.consumers()
    assert (cast.op_type, cast.attributes.get_int("to")) == ("Cast", FLOAT)
    (actual,), (expected,) = (Detector(x)(demo.scene(0)[0]) for x in (ir.to_proto(model), proto))
    assert_same_boxes(actual.boxes, expected)


def test_cast_of_uint8_network_input_is_unchanged():
    model = io.load_model(append(demo.MODEL, pixels="bgr"))
    model.metadata_props.update(io.load_model(append(demo.MODEL)).metadata_props)
    set_resize_dtype(model, FLOAT)
    (cast,) = model.graph.inputs[0].consumers()
    assert cast.attributes.get_int("to") == ir.DataType.UINT8


def test_builder_does_not_reuse_name_of_node_with_renamed_output():
    graph = make_empty_model().graph
    GraphBuilder(graph).to_tensor(1.0).value.name = "renamed"
    GraphBuilder(graph).to_tensor(2.0)
    assert len({node.name for node in graph}) == 2


def test_missing_frame_input_raises():
    model = io.load_model(append(demo.MODEL, pixels="bgr"))
    model.graph.inputs[0].dtype = FLOAT
    with pytest.raises(PraeError, match="no input is uint8"):
        set_resize_dtype(model, FLOAT)

"""Models that hold one custom node, and runtimes to run them in."""

import sys
from functools import cache
from importlib import import_module

import onnx
import onnx_ir as ir
import onnxruntime

from prae_deploy import demo
from prae_deploy.graph.builder import GraphBuilder
from prae_deploy.graph.passes.targets import lower_custom_ops
from prae_deploy.spec import nodes
from tests import reference


def run_reference(case):
    return (reference.p_nms if "weighted" in case.attributes else reference.cp_cluster)(*case)


def limit_for_portable(case):
    """Limit `max_candidates`, because the cost of the static decomposition is quadratic in it."""
    limit = min(case.attributes.get("max_candidates", 0), 601)
    return case._replace(attributes=case.attributes | {"max_candidates": limit}) if limit else case


def add_pool(case, limit, pool_size):
    changes = {"max_candidates": limit, "candidate_pool_size": pool_size}
    return case._replace(attributes=case.attributes | changes)


def add_node(builder, case, prefix="", dynamic=False):
    """Append the node of `case`, with graph inputs and outputs for its own. Return the feeds."""
    attributes, arrays = case
    is_merge = "weighted" in attributes
    tensor_count = 3 if is_merge else len(attributes["channels_last"])
    feeds = {f"{prefix}input{index}": array for index, array in enumerate(arrays)}
    inputs = []
    for index, (name, array) in enumerate(feeds.items()):
        shape = [None] * array.ndim if dynamic and index < tensor_count else array.shape
        inputs.append(builder.add_input(name, ir.DataType.from_numpy(array.dtype), shape))
    op_type = nodes.P_NMS if is_merge else nodes.CP_CLUSTER
    output_count = (
        5 if is_merge else 6 + bool(attributes["num_extras"] or attributes["describes_clusters"])
    )
    outputs = builder.add_node(
        op_type, *inputs, outputs=output_count, domain=nodes.DOMAIN, **attributes
    )
    for output, name in zip(outputs, nodes.PaddedDetections._fields, strict=False):
        output.value.name = prefix + name
        builder.graph.outputs.append(output.value)
    return feeds


def make_empty_model(opset=12):
    graph = ir.Graph([], [], nodes=[], name="case", opset_imports={"": opset})
    return ir.Model(graph, ir_version=7)


def lower_case(case, target, opset=12, dynamic=False):
    """Return the lowered and checked model of `case`, and its feeds."""
    model = make_empty_model(opset)
    feeds = add_node(GraphBuilder(model.graph), case, dynamic=dynamic)
    lower_custom_ops(model, target)
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto)
    return proto, feeds


def make_static_demo():
    """Return the demo detector with static input and output shapes."""
    model = onnx.load(demo.MODEL)
    shapes = {"input": (1, 3, 320, 320), "output": (1, 6300, 10)}
    for end, shape in shapes.items():
        dims = getattr(model.graph, end)[0].type.tensor_type.shape.dim
        for dim, size in zip(dims, shape, strict=True):
            dim.dim_value = size
    return model


def make_session(proto, library=None, optimized_path=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if optimized_path:
        options.optimized_model_filepath = str(optimized_path)
    if library:
        options.register_custom_ops_library(library)
    return onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def run_in_onnxruntime(proto, feeds):
    return nodes.PaddedDetections(*make_session(proto).run(None, feeds))


@cache
def get_openvino_core():
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub that sends nothing.
    return import_module("openvino").Core()


def compile_in_openvino(proto):
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    model = get_openvino_core().read_model(proto.SerializeToString())
    compiled = get_openvino_core().compile_model(model, "CPU", options)
    return lambda feeds: compiled(feeds).to_tuple()

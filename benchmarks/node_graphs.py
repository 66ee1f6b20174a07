"""Single post-processing nodes as ONNX Runtime sessions, to time them or to check other methods."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

import prae_deploy
from benchmarks.sessions import Array, open_plain_session
from prae_deploy.benchmark.graph_nms import add_onnx_nms
from prae_deploy.data.detections import Detections
from prae_deploy.graph.builder import GraphBuilder, Tensor
from prae_deploy.graph.passes.targets import lower_custom_ops
from prae_deploy.runtime.arrays.nodes import parse_merge_options
from prae_deploy.spec import nodes
from prae_deploy.spec.head import Head
from prae_deploy.spec.postprocess import MemberSpec, PostprocessSpec
from prae_deploy.spec.settings import APPEND_OPTION_GROUPS, Options, Settings, Target

type GraphRunner = Callable[[Sequence[Array]], list[Array]]
"""Maps a graph's inputs to its outputs."""


def make_cluster_runner(
    head: Head, tensors: Sequence[Array], preset: str, target: Target
) -> GraphRunner:
    """Return a runner of a CpCluster node, whose outputs are for `unpad_detections`.

    Args:
        head: Describes `tensors`.
        tensors: Example inputs, which fix the shapes.
        preset: The clustering settings.
        target: "tensorrt" runs the C++ custom op. The others run the standard-op decomposition.
    """
    builder, inputs = _make_graph(tensors)
    options = Options.from_keywords({"preset": preset, "target": target}, *APPEND_OPTION_GROUPS)
    (node,) = PostprocessSpec.from_options(options, [MemberSpec(head)]).cluster_nodes
    attributes = node.get_attributes(is_lowered_later=True)
    outputs = builder.add_node(
        nodes.CP_CLUSTER, *inputs, outputs=6, domain=nodes.DOMAIN, **attributes
    )
    return _make_lowered_runner(builder, outputs, target)


def make_nms_runner(head: Head, tensors: Sequence[Array], settings: Settings) -> GraphRunner:
    """Return a runner of `add_onnx_nms`, for inputs with the shapes of `tensors`."""
    builder, inputs = _make_graph(tensors)
    add_onnx_nms(builder, head, inputs, settings)
    return _make_runner(ir.Model(builder.graph, ir_version=8))


def merge_with_decomposition(members: Sequence[Detections], merge: str) -> Detections:
    """Return `p_nms(members, merge=merge)`, computed by the standard-op decomposition of PNms."""
    member_count, row_count = len(members), max(1, *map(len, members))
    boxes = np.zeros((1, member_count, row_count, 4), np.float32)
    scores, classes = np.zeros(boxes.shape[:3], np.float32), np.zeros(boxes.shape[:3], np.int32)
    for index, member in enumerate(members):
        rows = 0, index, slice(len(member))
        boxes[rows], scores[rows], classes[rows] = member.boxes, member.scores, member.classes
    builder, inputs = _make_graph([boxes, scores, classes])
    weights = np.full((1, member_count), 1 / member_count, np.float32)
    attributes = parse_merge_options(merge=merge)[0].get_attributes(0.0, member_count * row_count)
    outputs = builder.add_node(
        nodes.P_NMS, *inputs, weights, outputs=5, domain=nodes.DOMAIN, **attributes
    )
    run = _make_lowered_runner(builder, outputs, "any")
    return unpad_detections(run([boxes, scores, classes]))[0]


def unpad_detections(outputs: Sequence[Array]) -> list[Detections]:
    """Convert a node's counts, boxes, scores and classes to each image's detections."""
    return [
        Detections(*(array[: count.item()] for array in arrays))
        for count, *arrays in zip(*outputs, strict=True)
    ]


def _make_graph(arrays: Sequence[Array]) -> tuple[GraphBuilder, list[Tensor]]:
    builder = GraphBuilder(ir.Graph([], [], nodes=[], name="benchmark", opset_imports={"": 17}))
    return builder, [
        builder.add_input(f"input{index}", ir.DataType.from_numpy(array.dtype), array.shape)
        for index, array in enumerate(arrays)
    ]


def _make_lowered_runner(
    builder: GraphBuilder, outputs: Sequence[Tensor], target: Target
) -> GraphRunner:
    builder.graph.outputs.extend(tensor.value for tensor in outputs[:4])
    lower_custom_ops(model := ir.Model(builder.graph, ir_version=8), target)
    return _make_runner(model, prae_deploy.ort_library() if target == "tensorrt" else None)


def _make_runner(model: ir.Model, library: str | None = None) -> GraphRunner:
    run = open_plain_session(ir.to_proto(model), library)
    names = [value.name or "" for value in model.graph.inputs]
    return lambda arrays: run(dict(zip(names, arrays, strict=True)))

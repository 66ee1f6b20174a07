"""Lowering the custom nodes for a target, and restoring them.

any       the node, and a local function of standard ops for runtimes without the op library
tensorrt  the node alone
portable  static standard ops that replace the node, which is recorded in the metadata
"""

import json
from collections.abc import Callable, Iterable
from string import digits
from typing import TypedDict

import onnx_ir as ir

from ...errors import PraeError
from ...spec.head import ORIENTED_BOX_SIZE
from ...spec.metadata import METADATA_KEY, ModelMetadata, parse_metadata
from ...spec.nodes import CLUSTER_VALUES, CP_CLUSTER, DOMAIN, P_NMS, PaddedDetections
from ...spec.options import check_choice
from ...spec.settings import MAX_PORTABLE_TOP_K, Target
from ..builder import FLOAT, INT32, MIN_OPSET, AttributeValue, GraphBuilder
from ..decompositions import DecompositionMode, decompose_cp_cluster, decompose_p_nms
from ..decompositions.view_selection import decompose_view_selection
from ..traversal import find_producers, remove_nodes
from ..values import replace_values
from .context import make_context_static
from .frames import set_resize_dtype
from .half_precision import convert_to_half
from .prune import remove_unused_nodes
from .sparse import densify_heads, sparsify_heads
from .view_loop import VIEWS_KEY, lower_views, restore_views

INLINED_KEY = "prae_deploy.inlined"

type _Decomposition = Callable[..., PaddedDetections]

_DECOMPOSITIONS: dict[str, _Decomposition] = {
    CP_CLUSTER: decompose_cp_cluster,
    P_NMS: decompose_p_nms,
}
# TensorRT prefers a plugin to a local function of the same name only if the node has these.
_PLUGIN_ATTRIBUTES = {"plugin_namespace": "", "plugin_version": "1"}
_FIRST_IR_WITH_FUNCTIONS = 8


class _InlinedRecord(TypedDict):
    """What `_restore_node` needs to rebuild one node. Stored as JSON under `INLINED_KEY`."""

    op_type: str
    attributes: dict[str, AttributeValue]
    inputs: list[str | None]
    outputs: list[str | None]


def lower_custom_ops(
    model: ir.Model, target: Target, fp16: bool = False, sparse: bool = False
) -> None:
    """Convert every CpCluster and PNms node to the form for `target`. Mutates `model`.

    Requires unlowered nodes and dense heads. Ensures that their outputs have types and shapes, and
    that `restore_custom_ops` can recover the nodes.

    Args:
        model: The fused model.
        target: "any", "tensorrt" or "portable".
        fp16: Whether to convert the network to float16. This is not reversible.
        sparse: Whether to make the heads sparse. It applies only to "any" without `fp16`.

    Raises:
        PraeError: The opset is too low for `target`, or a limit exceeds that of "portable".
    """
    set_resize_dtype(model, ir.DataType.UINT8 if target == "any" else FLOAT)
    if fp16:
        convert_to_half(model)
    nodes = find_custom_nodes(model)
    if sparse and target == "any" and not fp16:
        sparsify_heads(model, [node for node in nodes if node.op_type == CP_CLUSTER])
    else:
        make_context_static(model)
    decompositions = {node: _DECOMPOSITIONS[node.op_type] for node in nodes}
    text = model.metadata_props.get(METADATA_KEY)
    metadata = parse_metadata(text, "the model") if text else None
    if metadata is None or metadata.spec.tiles is None:
        _lower_nodes(model, target, decompositions)
        return
    view_node, frame_node = nodes
    decompositions[view_node] = decompose_view_selection
    max_candidates = _set_frame_limit(frame_node, metadata, target)
    _lower_nodes(model, target, decompositions)
    is_static = target != "any" and metadata.outputs.frame_size is not None
    lower_views(model, metadata, is_static, max_candidates)


def _set_frame_limit(node: ir.Node, metadata: ModelMetadata, target: Target) -> int:
    """Set and return the `max_candidates` that `target` allows for all views of a frame."""
    spec = metadata.spec.scale_limits(metadata.outputs.frame_size)
    limit = spec.settings.max_candidates
    if target == "portable" and "max_candidates" not in spec.explicit_options:
        limit = min(limit, MAX_PORTABLE_TOP_K)
    node.attributes["max_candidates"] = ir.AttrInt64("max_candidates", limit)
    return limit


def _lower_nodes(
    model: ir.Model, target: Target, decompositions: dict[ir.Node, _Decomposition]
) -> None:
    for node in decompositions:
        _check_expressible(node, target, model.opset_imports[""])
        _set_output_types(node)
    if target == "portable":
        model.metadata_props[INLINED_KEY] = json.dumps(
            [_inline_node(model, *item) for item in decompositions.items()]
        )
        model.opset_imports.pop(DOMAIN, None)
        return
    model.opset_imports[DOMAIN] = 1
    for node, decomposition in decompositions.items():
        _cluster_whole_pool(node)
        for name, value in _PLUGIN_ATTRIBUTES.items():
            node.attributes[name] = ir.AttrString(name, value)
        if target == "any":
            _add_function(model, node, decomposition)


def restore_custom_ops(model: ir.Model) -> None:
    """Invert `lower_custom_ops` for any target. Mutates `model`.

    Requires the value names that were recorded at lowering; node names may differ. Ensures
    unlowered nodes, dense heads and no local functions of the custom domain.

    Raises:
        PraeError: A recorded value is missing, or a record is invalid.
    """
    has_tiles = VIEWS_KEY in model.metadata_props
    restore_views(model)
    if (inlined := model.metadata_props.pop(INLINED_KEY, None)) is not None:
        try:
            for record in json.loads(inlined):
                _restore_node(model.graph, **record)
        except (ValueError, TypeError, KeyError, StopIteration) as error:
            raise PraeError(
                "cannot restore the custom nodes of this portable model: it was modified "
                f"after it was written ({error!r}); append to the original detector again"
            ) from error
        model.opset_imports[DOMAIN] = 1
    for node in find_custom_nodes(model):
        model.functions.pop(node.op_identifier(), None)
        node.op_type = _get_base_op_type(node)
        for name in _PLUGIN_ATTRIBUTES:
            node.attributes.pop(name, None)
    if has_tiles:
        remove_unused_nodes(model)
    densify_heads(model)


def find_custom_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the CpCluster and PNms nodes, lowered or not, in graph order."""
    return [
        node
        for node in model.graph
        if node.domain == DOMAIN and _get_base_op_type(node) in _DECOMPOSITIONS
    ]


def get_attributes(node: ir.Node) -> dict[str, AttributeValue]:
    """Return the node's attribute values by name."""
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _get_base_op_type(node: ir.Node) -> str:
    return node.op_type.rstrip(digits)


def _cluster_whole_pool(node: ir.Node) -> None:
    """Raise `max_candidates` to the pool size: only the static decomposition uses a pool."""
    if (pool_size := node.attributes.pop("candidate_pool_size", None)) is not None:
        limit = max(pool_size.as_int(), node.attributes["max_candidates"].as_int())
        node.attributes["max_candidates"] = ir.AttrInt64("max_candidates", limit)


def _check_expressible(node: ir.Node, target: Target, opset: int) -> None:
    if target != "tensorrt" and opset < MIN_OPSET:
        raise PraeError(
            f"the target {target} needs opset {MIN_OPSET} or later, and the model has {opset}; "
            "export it again, or use the target tensorrt"
        )
    name = "max_candidates" if node.op_type == CP_CLUSTER else "max_detections"
    if target == "portable" and (value := node.attributes[name].as_int()) > MAX_PORTABLE_TOP_K:
        raise PraeError(
            f"{name} is {value:,}, and the target portable allows {MAX_PORTABLE_TOP_K:,}, "
            "the limit of TensorRT's TopK layer"
        )


def _set_output_types(node: ir.Node) -> None:
    """Declare the output types and shapes, which a runtime cannot infer for a custom node."""
    attributes, first = node.attributes, node.inputs[0]
    rows = attributes["max_detections"].as_int()
    batch = first.shape[0] if first is not None and first.shape else None
    output_types = [
        (INT32, [1]),
        (FLOAT, [rows, 4]),
        (FLOAT, [rows]),
        (INT32, [rows]),
        (INT32, [rows]),
    ]
    is_oriented = attributes.get_int("angle_coding", 0)
    extras = ORIENTED_BOX_SIZE if is_oriented else attributes.get_int("num_extras", 0)
    extras += CLUSTER_VALUES * attributes.get_int("describes_clusters", 0)
    output_types += [(INT32, [1]), (FLOAT, [rows, extras])]
    for value, (dtype, shape) in zip(node.outputs, output_types, strict=False):
        value.dtype = dtype
        if value.shape is None:
            value.shape = ir.Shape([batch, *shape])


def _trace_decomposition(
    node: ir.Node,
    decomposition: _Decomposition,
    builder: GraphBuilder,
    inputs: Iterable[ir.Value | None],
    mode: DecompositionMode,
) -> list[ir.Value]:
    rows = decomposition(get_attributes(node), [*map(builder.to_tensor, inputs)], mode)
    return [tensor.value for tensor in rows[: len(node.outputs)]]


def _add_function(model: ir.Model, node: ir.Node, decomposition: _Decomposition) -> None:
    inputs = [ir.Value(name=f"input{index}") for index in range(len(node.inputs))]
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": model.opset_imports[""]})
    # Both modes are correct for any batch size, but TensorRT cannot build the one with a loop.
    shape = model.graph.inputs[0].shape
    mode = (
        DecompositionMode.DYNAMIC if shape and shape[0] == 1 else DecompositionMode.IMAGE_BY_IMAGE
    )
    graph.outputs.extend(
        _trace_decomposition(node, decomposition, GraphBuilder(graph), inputs, mode)
    )
    remove_nodes(graph, set(graph) - find_producers(graph.outputs, inputs.__contains__))
    # The attribute values are constants of the body, but a function must declare every attribute.
    declared = [ir.Attr(name, attribute.type, None) for name, attribute in node.attributes.items()]
    # An ensemble has CpCluster, CpCluster2 and so on; the op library registers those names too.
    # ONNX Runtime 1.20 ignores function overloads, and would run one body for all the nodes.
    if same_type_count := sum(
        name.rstrip(digits) == node.op_type for _, name, _ in model.functions
    ):
        node.op_type += str(same_type_count + 1)
    function = ir.Function(DOMAIN, node.op_type, graph=graph, attributes=declared)
    model.functions[function.identifier()] = function
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)


def _inline_node(model: ir.Model, node: ir.Node, decomposition: _Decomposition) -> _InlinedRecord:
    """Replace `node` with its static decomposition, and return its record."""
    graph, start = model.graph, len(model.graph)
    record: _InlinedRecord = {
        "op_type": node.op_type,
        "attributes": get_attributes(node),
        "inputs": [value.name for value in node.inputs if value is not None],
        "outputs": [value.name for value in node.outputs],
    }
    outputs = _trace_decomposition(
        node, decomposition, GraphBuilder(graph), node.inputs, DecompositionMode.STATIC
    )
    added = list(graph)[start:]
    graph.insert_before(node, added)
    replace_values(node.outputs, outputs)
    used = [value for value in outputs if value.uses() or value.is_graph_output()]
    remove_nodes(graph, {node, *added} - find_producers(used, node.inputs.__contains__))
    return record


def _restore_node(
    graph: ir.Graph,
    op_type: str,
    attributes: dict[str, AttributeValue],
    inputs: list[str],
    outputs: list[str],
) -> None:
    check_choice("the node", op_type, list(_DECOMPOSITIONS))
    values = ir.convenience.create_value_mapping(graph)
    sources = [values[name] for name in inputs]
    node = ir.node(op_type, sources, attributes, domain=DOMAIN, num_outputs=len(outputs))
    for value, name in zip(node.outputs, outputs, strict=True):
        value.name = name
    replaced = [value for value in node.outputs if value.name in values]
    originals = [values[value.name or ""] for value in replaced]
    inlined = find_producers(originals, sources.__contains__)
    graph.insert_before(next(candidate for candidate in graph if candidate in inlined), node)
    replace_values(originals, replaced)
    remove_nodes(graph, inlined)
    graph.sort()

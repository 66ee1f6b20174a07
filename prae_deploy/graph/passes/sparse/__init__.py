"""Sparse heads: boxes, masks and keypoints are computed only at cells that can be candidates.

Each grid gets an If node. Its first branch lists the selected cells; its second has the model's own
nodes, for when most are selected. Both give [B,·,·,C], and CpCluster reads each cell's coordinates.
"""

import json
from dataclasses import replace
from typing import TypedDict, cast

import numpy as np
import onnx
import onnx_ir as ir

from ....errors import PraeError
from ....spec.head import ABSENT, Field, Head
from ....spec.nodes import CP_CLUSTER, DOMAIN, PaddedDetections
from ....spec.settings import MIN_DEPLOYMENT_THRESHOLD
from ...attachment import AttachedHead
from ...builder import INT32, INT64, GraphBuilder, Tensor
from ...decompositions.tensor_ops import get_dimension
from ...traversal import get_used_values
from ..prune import remove_unused_nodes
from .branches import Grid, find_unsupported_reason, iter_grids
from .cell_selection import CellSelection

SPARSE_KEY = "prae_deploy.sparse"


# Multiplies the threshold. The margin far exceeds the rounding error of a score.
_THRESHOLD_FACTOR = 0.998
_INDICES_OUTPUT = PaddedDetections._fields.index("indices")


class _DenseRecord(TypedDict):
    """What `densify_heads` needs to restore one node. Stored as JSON under `SPARSE_KEY`."""

    head: dict[str, object]
    inputs: list[str | None]
    indices: str | None


def sparsify_heads(model: ir.Model, clusters: list[ir.Node]) -> None:
    """Make the heads of the CpCluster nodes `clusters` sparse, where possible. Mutates `model`.

    Requires unlowered nodes with dense heads. Ensures equal detections up to rounding, and records
    the dense heads under `SPARSE_KEY`.
    """
    builder, records = GraphBuilder(model.graph), {}
    shape = model.graph.inputs[0].shape if model.graph.inputs else None
    for node in clusters:
        attached = AttachedHead.from_node(node)
        # Gathering patches for a cheap depthwise convolution is faster only if few cells pass.
        expects_few_cells = (
            node.attributes["candidate_threshold"].as_float() >= MIN_DEPLOYMENT_THRESHOLD
        )
        grids = (
            []
            if find_unsupported_reason(attached)
            else list(iter_grids(attached, grouped=expects_few_cells))
        )
        if any(grid.nodes for grid in grids):
            records[node.outputs[0].name] = _rewrite_head(
                builder, node, attached, grids, bool(shape and shape[0] == 1)
            )
    if records:
        model.metadata_props[SPARSE_KEY] = json.dumps(records)
        model.graph.sort()
        remove_unused_nodes(model)


def is_sparse(model: onnx.ModelProto) -> bool:
    """Return whether `sparsify_heads` rewrote any head of `model`."""
    return any(entry.key == SPARSE_KEY for entry in model.metadata_props)


def expose_dense_heads(model: ir.Model) -> None:
    """Move the dense nodes out of their If branches. Mutates `model`, which may be lowered.

    Ensures that the dense head tensors are values of the main graph, and that the outputs are
    unchanged.
    """
    for node in _find_sparse_if_nodes(model):
        branch = node.attributes["else_branch"].as_graph()
        for wrapper in list(branch):
            if wrapper.op_type not in ("Concat", "Transpose"):
                continue
            (source, *_), (result,) = get_used_values(wrapper), wrapper.outputs
            if not result.is_graph_output():
                transpose = source.producer() if wrapper.op_type == "Transpose" else None
                result.replace_all_uses_with(get_used_values(transpose)[0] if transpose else source)
                branch.remove(wrapper, safe=True)
        branch.remove(moved := [x for x in branch if not x.outputs[0].is_graph_output()])
        model.graph.insert_before(node, moved)


def _find_sparse_if_nodes(model: ir.Model) -> set[ir.Node]:
    """Return the If nodes from which a CpCluster node reads its cell coordinates."""
    heads = [
        AttachedHead.from_node(node)
        for node in model.graph
        if node.domain == DOMAIN and node.op_type.startswith(CP_CLUSTER)
    ]
    producers = {
        attached.tensors[level.cells.tensor].producer()
        for attached in heads
        for level in attached.head.levels
        if level.cells != ABSENT
    }
    return {node for node in producers if node is not None and node.op_type == "If"}


def densify_heads(model: ir.Model) -> None:
    """Invert `sparsify_heads`. Mutates `model`.

    Requires unlowered nodes. Ensures that no sparse branch and no `SPARSE_KEY` remains.

    Raises:
        PraeError: A recorded value is missing, or a record is invalid.
    """
    if (stored := model.metadata_props.pop(SPARSE_KEY, None)) is None:
        return
    expose_dense_heads(model)
    values = ir.convenience.create_value_mapping(model.graph)
    try:
        for name, record in json.loads(stored).items():
            node = cast(ir.Node, values[name].producer())
            if record["indices"]:
                values[record["indices"]].replace_all_uses_with(node.outputs[_INDICES_OUTPUT])
            tensors = tuple(values[name] for name in record["inputs"])
            _attach_head(node, AttachedHead(Head.from_attributes(record["head"]), tensors))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise PraeError(
            "cannot restore the dense head: the model was modified after it was written "
            f"({error!r}); append to the original detector again, with --no-sparse-head"
        ) from error
    model.graph.sort()
    remove_unused_nodes(model)


def _attach_head(node: ir.Node, attached: AttachedHead) -> None:
    inputs = [*attached.tensors, *node.inputs[len(AttachedHead.from_node(node).tensors) :]]
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    for name in "level_fields", "channels_last":
        node.attributes[name] = ir.AttrInt64s(name, attached.head.to_attributes()[name])


def _rewrite_head(
    builder: GraphBuilder,
    node: ir.Node,
    dense: AttachedHead,
    grids: list[Grid],
    is_single_image: bool,
) -> _DenseRecord:
    """Attach `node` to the sparse tensors of `grids`. Mutates the graph."""
    head, tensors, cells, maps = dense.head, list(dense.tensors), {}, {}
    threshold = builder.to_tensor(node.attributes["candidate_threshold"].as_float())
    if node.attributes["has_thresholds"].as_int():
        threshold = builder.Gather(node.inputs[len(tensors)], 0)
    threshold = builder.Clip(threshold * _THRESHOLD_FACTOR, 0.0, _THRESHOLD_FACTOR)
    gate_threshold = builder.Log(threshold / (1.0 - threshold)) if head.logits else threshold
    for grid in grids:
        selection = CellSelection(builder, grid, gate_threshold, is_single_image)
        maps[grid.levels[0].stride] = selection.gate_maximum
        (*selected, coordinates) = selection.build_tensors()
        for tensor_index, tensor in zip(grid.tensors, selected, strict=True):
            tensors[tensor_index] = tensor.value
        cells[grid.levels[0].stride] = Field(len(tensors), 0)
        tensors.append(coordinates.value)
    levels = tuple(replace(level, cells=cells[level.stride]) for level in head.levels)
    sparse = AttachedHead(
        replace(head, levels=levels, channels_last=(True,) * len(tensors)), (*tensors,)
    )
    _attach_head(node, sparse)
    names = [value.name for value in dense.tensors]
    return {
        "head": head.to_attributes(),
        "inputs": names,
        "indices": _map_indices(builder, node, sparse, maps),
    }


def _map_indices(
    builder: GraphBuilder, node: ir.Node, sparse: AttachedHead, maps: dict[float, Tensor]
) -> str | None:
    """Map the node's indices from the listed anchors to all anchors; return the result's name."""
    indices = node.outputs[_INDICES_OUTPUT]
    if not (uses := list(indices.uses())):
        return None
    anchors, start = [], builder.to_tensor([0])
    for level in sparse.head.levels:
        cells = builder.to_tensor(sparse.tensors[level.cells.tensor])
        height, width = (get_dimension(maps[level.stride], axis) for axis in (1, 2))
        column, row = (
            builder.Gather(cells.reshape(0, -1, 2), n, axis=2).cast(INT64) for n in (0, 1)
        )
        anchors.append(start + row * width + column)
        start += height * width
    mapped = builder.GatherElements(builder.Concat(*anchors, axis=1), indices, axis=1).cast(INT32)
    mapped = builder.Where(builder.to_tensor(node.outputs[2]) > 0.0, mapped, np.int32(0))
    for consumer, index in uses:
        consumer.replace_input_with(index, mapped.value)
    return mapped.value.name

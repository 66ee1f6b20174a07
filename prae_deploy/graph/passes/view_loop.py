"""Lowering the placeholder nodes of `tiles.py` to standard ops, and restoring them.

dynamic  a Loop runs the network on one view at a time, and only used rows leave it
static   for TensorRT, with a fixed frame size: the views are one batch, or a Loop over batches
"""

import json
from collections.abc import Sequence
from math import ceil

import numpy as np
import onnx_ir as ir

from ...errors import PraeError
from ...spec.metadata import PAD_VALUE, ModelMetadata
from ...spec.nodes import DOMAIN
from ...spec.tiles import TileSpec
from ..builder import FLOAT, INT32, INT64, GraphBuilder, Tensor
from ..colors import convert_colors, convert_to_input_layout, remove_normalization
from ..decompositions.loops import create_loop_body, set_loop_outputs
from ..decompositions.tensor_ops import (
    apply_top_k,
    get_column,
    get_max_count,
    reduce_max,
    reduce_sum,
    to_mask,
)
from ..traversal import (
    find_producers,
    find_reachable,
    get_used_values,
    list_nested_nodes,
    remove_nodes,
)
from ..values import replace_values
from .prune import remove_unused_nodes
from .tiles import JOIN_VIEWS, SCORE_COLUMN, SPLIT_VIEWS

VIEWS_KEY = "prae_deploy.views"
MAX_VIEW_BATCH = 16
"""In the static form. It bounds the memory of the network's activations."""


def lower_views(
    model: ir.Model, metadata: ModelMetadata, is_static: bool, max_candidates: int
) -> None:
    """Replace SplitViews and JoinViews with standard ops. Mutates `model`.

    Requires that every other pass has run, since the network may move into a Loop. Ensures that
    the nodes are recorded under `VIEWS_KEY`.

    Args:
        model: A fused model with tiles.
        metadata: Its metadata.
        is_static: Whether no shape may depend on a value. It requires a fixed frame size.
        max_candidates: The limit of the CpCluster node that reads the frame's candidates.
    """
    graph, builder, tiles = model.graph, GraphBuilder(model.graph), metadata.spec.tiles
    assert tiles
    split, join = (
        next(node for node in graph if (node.domain, node.op_type) == (DOMAIN, op_type))
        for op_type in (SPLIT_VIEWS, JOIN_VIEWS)
    )
    record = {
        node.op_type: [[x.name for x in values if x] for values in (node.inputs, node.outputs)]
        for node in (split, join)
    }
    frame, resized, frame_size = map(builder.to_tensor, split.inputs)
    iteration_count: int | Tensor
    if is_static:
        assert metadata.outputs.frame_size
        view_count = tiles.count_frame_views(metadata.outputs.frame_size)
        iteration_count = count_view_batches(metadata)
        batch = ceil(view_count / iteration_count)
    else:
        iteration_count = builder.Squeeze(tiles.count_views(frame_size, builder), axes=[0])
        iteration_count = iteration_count.cast(INT64)

    if iteration_count == 1:
        body, step = builder, builder.to_tensor(0)
    else:
        body, step, _ = create_loop_body(builder)
    if is_static:
        # The last batch repeats the last view, and the repeated rows are cut below.
        indices = step.cast(FLOAT) * float(batch) + np.arange(batch, dtype=float)[:, None, None]
        indices = body.Min(indices, view_count - 1.0)
        views = _gather_views(body, metadata, tiles, frame, resized, indices, batch)
    else:
        indices = step.cast(FLOAT).reshape(1, 1, 1)
        views = _slice_view(body, metadata, tiles, frame, resized, frame_size, indices)
    results = [builder.to_tensor(value) for value in join.inputs]
    view_nodes = _find_view_nodes(graph, split, join)
    replace_values(split.outputs, [views.value, body.Identity(indices).value])
    if body is not builder:
        _move_into_body(graph, body.graph, view_nodes)
        # TensorRT cannot read the body's condition input if the Loop omits it.
        set_loop_outputs(body, body.Identity(True), [*map(body.Identity, results)])
        results = builder.add_node("Loop", iteration_count, None, body=body.graph, outputs=2)

    row_count = tiles.view_limits["max_candidates"]
    rows = results[0].reshape(1, -1, 6 + metadata.num_extras)
    rows = rows.slice(1, 0, view_count * row_count) if is_static else rows
    joined = _join_rows(rows, results[1], is_static, max_candidates)
    replace_values(join.outputs, [tensor.value for tensor in joined])
    remove_nodes(graph, {split, join})
    graph.sort()
    remove_unused_nodes(model)
    model.metadata_props[VIEWS_KEY] = json.dumps(record)


def count_view_batches(metadata: ModelMetadata) -> int:
    """Return how often the static form runs the network. Above 1, it has a Loop."""
    tiles, frame_size = metadata.spec.tiles, metadata.outputs.frame_size
    if tiles is None or frame_size is None:
        return 1
    return ceil(tiles.count_frame_views(frame_size) / (MAX_VIEW_BATCH if tiles.allows_batch else 1))


def restore_views(model: ir.Model) -> None:
    """Invert `lower_views`. Mutates `model`, unless it has no tiles.

    Ensures that the network is in the main graph. The replaced nodes stay there, unused.

    Raises:
        PraeError: A recorded value is missing, or the record is invalid.
    """
    if (stored := model.metadata_props.pop(VIEWS_KEY, None)) is None:
        return
    graph = model.graph
    try:
        record = json.loads(stored)
        for loop in [node for node in graph if node.op_type == "Loop"]:
            body = loop.attributes["body"].as_graph()
            if any(x.name in record[SPLIT_VIEWS][1] for node in body for x in node.outputs):
                _move_out_of_body(graph, loop)
        for op_type in SPLIT_VIEWS, JOIN_VIEWS:
            values = ir.convenience.create_value_mapping(graph)
            inputs, outputs = ([values[name] for name in names] for names in record[op_type])
            graph.append(node := ir.node(op_type, inputs, domain=DOMAIN, num_outputs=len(outputs)))
            replace_values(outputs, node.outputs)
            for value in outputs:
                value.name = f"{value.name}/replaced"
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise PraeError(
            "cannot restore the network of this tiled model: it was modified after it was "
            f"written ({error!r}); append to the original detector again"
        ) from error
    model.opset_imports[DOMAIN] = 1
    graph.sort()


def _slice_view(
    builder: GraphBuilder,
    metadata: ModelMetadata,
    tiles: TileSpec,
    frame: Tensor,
    resized: Tensor,
    frame_size: Tensor,
    index: Tensor,
) -> Tensor:
    """The network's input for the one view `index`, from a frame of any size."""
    first, other = (
        GraphBuilder(ir.Graph([], [], nodes=[], name=builder.make_unique_name("view")), builder)
        for _ in range(2)
    )
    origin = tiles.locate_tiles(other.to_tensor(frame_size), other.to_tensor(index), other)
    start = origin.reshape(2).cast(INT64)
    pixels = other.Slice(frame, start, start + tiles.size, [1, 2])
    crop_size = other.Shape(pixels).slice(0, 1, 3)
    tile = _preprocess_tiles(pixels, tiles.size - crop_size, 1, metadata, resized.value.dtype)
    for branch, view in (first, first.Identity(resized)), (other, tile):
        view.value.type = resized.value.type
        branch.graph.outputs.append(view.value)
    return builder.If(index.reshape(1) < 0.5, then_branch=first.graph, else_branch=other.graph)


def _gather_views(
    builder: GraphBuilder,
    metadata: ModelMetadata,
    tiles: TileSpec,
    frame: Tensor,
    resized: Tensor,
    indices: Tensor,
    batch: int,
) -> Tensor:
    """The network's input for the views `indices` [batch, 1, 1], in static shapes."""
    frame_size = np.array(metadata.outputs.frame_size)
    (height, width), frame_width = np.minimum(tiles.size, frame_size), np.int32(frame_size[1])
    origins = tiles.locate_tiles(builder.to_tensor(frame_size * 1.0), indices, builder).cast(INT32)
    rows = origins.slice(2, 0, 1) + np.arange(height, dtype=np.int32)[:, None]
    columns = origins.slice(2, 1, 2) + np.arange(width, dtype=np.int32)
    pixels = builder.Gather(frame.reshape(-1, 3), rows * frame_width + columns)
    padding = builder.to_tensor(np.maximum(tiles.size - frame_size, 0))
    crops = _preprocess_tiles(pixels, padding, batch, metadata, resized.value.dtype)
    return builder.Where(indices.unsqueeze(3) < 0.5, resized, crops)


def _preprocess_tiles(
    pixels: Tensor, padding: Tensor, batch: int, metadata: ModelMetadata, dtype: ir.DataType | None
) -> Tensor:
    """Convert NHWC crops to the network's input, with `padding` below and to the right."""
    builder, preprocessing = pixels.builder, metadata.preprocessing
    unnormalized = remove_normalization(preprocessing)
    pixels = builder.Transpose(pixels, perm=[0, 3, 1, 2])
    pixels = convert_colors(pixels, metadata.input_format, unnormalized)
    pixels = builder.Pad(pixels, builder.Concat([0] * 6, padding, axis=0), float(PAD_VALUE))
    pixels = pixels.reshape(batch, preprocessing.channels, *preprocessing.size)
    pixels = convert_colors(pixels, unnormalized, preprocessing)
    return convert_to_input_layout(pixels, preprocessing, dtype)


def _join_rows(
    rows: Tensor, is_view_truncated: Tensor, is_static: bool, max_candidates: int
) -> Sequence[Tensor]:
    """The outputs of JoinViews, from `rows` [1, N, ·]."""
    builder, scores = rows.builder, get_column(rows, SCORE_COLUMN)
    count = reduce_sum(to_mask(scores > 0.0), 1, keepdims=True)
    if not is_static:
        _, order = apply_top_k(scores, get_max_count(count, float(max_candidates)))
        rows = builder.Gather(rows, order.reshape(-1), axis=1)
    is_truncated = builder.Max(
        reduce_max(is_view_truncated.reshape(1, -1), 1, keepdims=True),
        to_mask(count > float(max_candidates)),
    )
    return rows, count, is_truncated


def _find_view_nodes(graph: ir.Graph, split: ir.Node, join: ir.Node) -> set[ir.Node]:
    """The nodes between `split` and `join`, and the constant nodes that no other node reads."""
    consumers: dict[ir.Node | None, list[ir.Node]] = {node: [] for node in (None, *graph)}
    for node in graph:
        for value in get_used_values(node):
            if not value.is_initializer():
                consumers[value.producer()].append(node)
    upstream = find_producers(get_used_values(join), lambda value: value.producer() is split)
    variable = find_reachable(consumers[None], consumers.__getitem__)
    view_nodes = upstream & find_reachable([split], consumers.__getitem__)
    for node in reversed(graph):
        if node in upstream and node not in variable and view_nodes.issuperset(consumers[node]):
            view_nodes.add(node)
    return view_nodes


def _move_into_body(graph: ir.Graph, body: ir.Graph, nodes: set[ir.Node]) -> None:
    """Weights move too: ONNX Runtime optimizes a Conv only if they are in its own graph."""
    ordered = [node for node in graph if node in nodes]
    graph.remove(ordered)
    body.extend(ordered)
    nested_nodes = {nested for node in ordered for nested in list_nested_nodes(node)}
    for name, weight in list(graph.initializers.items()):
        if not weight.is_graph_input() and nested_nodes.issuperset(weight.consumers()):
            body.register_initializer(graph.initializers.pop(name))


def _move_out_of_body(graph: ir.Graph, loop: ir.Node) -> None:
    body = loop.attributes["body"].as_graph()
    body.outputs.clear()
    body.remove(nodes := list(body))
    graph.insert_before(loop, nodes)
    for name in list(body.initializers):
        graph.register_initializer(body.initializers.pop(name))

"""Adding the context network, which rescores a detection from its neighbors."""

import numpy as np
import onnx_ir as ir

from ...spec.calibration import ContextNetwork
from ...spec.nodes import CLUSTER_VALUES, CP_CLUSTER, ClusterNodeSpec, PaddedDetections
from ..builder import FLOAT, INT32, MIN_OPSET, GraphBuilder, Tensor
from ..decompositions.tensor_ops import (
    broadcast_pairs,
    get_max_count,
    make_indices,
    reduce_max,
    reduce_sum,
    to_mask,
)
from .prune import remove_unused_nodes

_OTHER_CLASS_IOU = 0.7
_EPSILON = 1e-6


def add_context_network(
    rows: PaddedDetections, network: ContextNetwork, node: ClusterNodeSpec
) -> PaddedDetections:
    """Rescore `rows`. Appends nodes to their graph.

    Args:
        rows: The unmodified outputs of a CpCluster node.
        network: The fitted weights.
        node: That node's parameters. It must have `describes_clusters`.

    Returns:
        The rows in their old order, with new scores and without the cluster statistics. Only the
        used rows are computed, unless `make_context_static` is applied.
    """
    num_extras, max_detections = node.head.decoded_extras_width, node.settings.max_detections
    neighbor_count = None if network.neighbor_count == max_detections else network.neighbor_count
    builder = rows.scores.builder
    used_row_count = get_max_count(rows.count.cast(FLOAT))
    cluster = rows.extras.slice(2, num_extras, num_extras + CLUSTER_VALUES)
    parts = rows.boxes, rows.scores, rows.classes, cluster
    boxes, scores, classes, cluster = (
        builder.Slice(part, [0], used_row_count, [1]) for part in parts
    )
    inputs = add_context_inputs(boxes, scores, classes, cluster, neighbor_count)

    hidden, output = np.array(network.hidden, np.float32), np.array(network.output, np.float32)
    units = builder.MatMul(inputs, hidden[:-1]) + hidden[-1]
    logit_offset = builder.MatMul(units * builder.Sigmoid(units), output[:-1, None]) + output[-1]
    scores = builder.Sigmoid(inputs.slice(2, 0, 1) + logit_offset).reshape(0, -1)
    scores = builder.Concat(scores, rows.scores, axis=1).slice(1, 0, max_detections)
    return rows._replace(
        scores=scores * to_mask(rows.scores > 0.0),
        extras=rows.extras.slice(2, 0, num_extras) if num_extras else None,
    )


def make_context_inputs_model(neighbor_count: int | None) -> ir.Model:
    """Return a model of `add_context_inputs` alone, whose inputs are named in0 to in3."""
    builder = GraphBuilder(
        ir.Graph([], [], nodes=[], opset_imports={"": MIN_OPSET}, name="context")
    )
    types = FLOAT, FLOAT, INT32, FLOAT
    boxes, scores, classes, cluster = (
        builder.add_input(f"in{n}", x, None) for n, x in enumerate(types)
    )
    inputs = add_context_inputs(boxes, scores, classes, cluster, neighbor_count)
    inputs.value.dtype = FLOAT
    builder.graph.outputs.append(inputs.value)
    return ir.Model(builder.graph, ir_version=8)


def make_context_static(model: ir.Model) -> None:
    """Run each context network on all `max_detections` rows. Mutates `model`.

    Requires unlowered CpCluster nodes. Ensures that no Slice of their outputs has an end that
    depends on the detection count, so that the shapes are static.
    """
    builder, is_modified = GraphBuilder(model.graph), False
    for node in list(model.graph):
        if node.op_type != CP_CLUSTER or not node.attributes.get_int("describes_clusters"):
            continue
        _, boxes, *_ = node.outputs
        for consumer in boxes.consumers():
            end = consumer.inputs[2] if consumer.op_type == "Slice" else None
            if end is not None and ir.convenience.get_const_tensor(end) is None:
                row_count = node.attributes["max_detections"].as_int()
                end.replace_all_uses_with(builder.to_tensor([row_count]).value)
                is_modified = True
    if is_modified:
        model.graph.sort()
        remove_unused_nodes(model)


def add_context_inputs(
    boxes: Tensor, scores: Tensor, classes: Tensor, cluster: Tensor, neighbor_count: int | None
) -> Tensor:
    """Compute the context network's features. Appends nodes to the graph of `boxes`.

    Args:
        boxes: [B,N,4], by descending score. Rows of zeros affect no other row.
        scores: [B,N].
        classes: [B,N].
        cluster: [B,N,3]: the cluster statistics from CpCluster.
        neighbor_count: If set, a row reads only earlier rows and the first `neighbor_count` rows.

    Returns:
        [B,N,12]. The first feature is the logit of the score.
    """
    builder, (row_scores, column_scores) = boxes.builder, broadcast_pairs(scores)
    if neighbor_count is not None:
        row, column = broadcast_pairs(make_indices(scores, 1).cast(FLOAT).unsqueeze(0))
        column_scores *= to_mask(column < builder.Max(row + 0.5, neighbor_count - 0.5))
    x1, y1, x2, y2 = (boxes.slice(2, n, n + 1) for n in range(4))
    sides = builder.Max(builder.Concat(x2 - x1, y2 - y1, axis=2), _EPSILON)
    area = builder.ReduceProd(sides, axes=[2])

    def transpose_column(column: Tensor) -> Tensor:
        return column.reshape(0, 1, -1)

    def intersect_intervals(low: Tensor, high: Tensor) -> Tensor:
        return builder.Relu(
            builder.Min(high, transpose_column(high)) - builder.Max(low, transpose_column(low))
        )

    intersection = intersect_intervals(x1, x2) * intersect_intervals(y1, y2)
    column_area = transpose_column(area)
    iou = intersection / (area + column_area - intersection)
    is_same_class = to_mask(builder.Equal(*broadcast_pairs(classes)))
    is_stronger = is_same_class * to_mask(column_scores > row_scores)
    same_class_scores = is_same_class * column_scores
    stronger_intersection = intersection * is_stronger
    best_scores = (
        reduce_max(same_class_scores, 2, True),
        reduce_max((column_scores - same_class_scores) * to_mask(iou > _OTHER_CLASS_IOU), 2, True),
    )
    clipped = builder.Clip(
        builder.Concat(row_scores, cluster.slice(2, 0, 1), axis=2), _EPSILON, 1 - _EPSILON
    )
    sums = builder.Concat(cluster.slice(2, 1, 2), reduce_sum(same_class_scores, 2, True), axis=2)
    aspect = sides.slice(2, 0, 1) / sides.slice(2, 1, 2)
    return builder.Concat(
        builder.Log(builder.Concat(clipped / (1.0 - clipped), area, aspect, sums + 1.0, axis=2)),
        cluster.slice(2, 2, 3),
        reduce_max(iou * is_stronger, 2, True),
        reduce_max(stronger_intersection, 2, True) / area,
        reduce_max(stronger_intersection / column_area, 2, True),
        builder.Sqrt(builder.Concat(*best_scores, axis=2)),
        axis=2,
    )

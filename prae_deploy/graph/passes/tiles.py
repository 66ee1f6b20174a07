"""Adding the nodes that turn a frame into views, and all views' candidates into one head.

Two placeholder nodes enclose everything that runs once for each view. `view_loop.py` lowers them.

SplitViews  inputs   the frame [1, H, W, 3]; view 0, preprocessed; the frame's size, float32 [2]
            outputs  V views as the network's input; their indices, float32 [V, 1, 1]
JoinViews   inputs   candidates float32 [V, K, 6 + E]: box, score, class and extras, with score 0 in
                     unused rows; float32 [V, 1], 1 if the view had more than K
            outputs  the candidates of all views [1, N, 6 + E]; their count, float32 [1, 1];
                     float32 [1, 1], 1 if a limit dropped any
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...spec import nodes
from ...spec.head import ORIENTED_BOX_SIZE
from ...spec.metadata import ModelMetadata
from ...spec.nodes import PaddedDetections
from ...spec.postprocess import PostprocessSpec
from ...spec.settings import LIMIT_OPTIONS
from ..attachment import AttachedHead
from ..builder import FLOAT, INT32, INT64, GraphBuilder, Tensor
from ..decompositions.tensor_ops import to_mask
from .cluster import add_cp_cluster
from .frames import NETWORK_INPUT, add_frame_input
from .inputs import ThresholdInputs

SPLIT_VIEWS, JOIN_VIEWS = "SplitViews", "JoinViews"
SCORE_COLUMN, CLASS_COLUMN, FIRST_EXTRA_COLUMN = 4, 5, 6


class FrameCandidates(NamedTuple):
    """The candidates of all views of a frame."""

    attached: AttachedHead
    candidate_count: Tensor
    """int32 [1, 1]. It is above the frame's `max_candidates` if any were dropped."""
    frame_size: Tensor
    """float32 [2]"""
    row_count: Tensor
    """int64 [1]: the frame's `max_detections`."""


def add_frame_candidates(
    builder: GraphBuilder,
    metadata: ModelMetadata,
    attached: AttachedHead,
    thresholds: ThresholdInputs | None,
) -> FrameCandidates:
    """Run the network on each view of a frame, and list the candidates. Mutates the graph.

    Requires `metadata.spec.tiles`. Ensures that one uint8 frame replaces the image input.

    Args:
        builder: Of the network's graph.
        metadata: Gives the tiles, the limits and the preprocessing.
        attached: The network's head.
        thresholds: The run-time thresholds, if the graph has them.
    """
    spec, tiles = metadata.spec, metadata.spec.tiles
    assert tiles
    frame_size, view_indices = _add_views(builder, metadata)
    rows = _select_view_candidates(builder, spec, attached, thresholds)
    boxes, extras, is_whole = tiles.map_candidates(
        frame_size, view_indices, rows.boxes, rows.extras, metadata.transform_extras, builder
    )
    scores, classes = rows.scores * to_mask(is_whole), rows.classes.cast(FLOAT)
    columns = boxes, scores.unsqueeze(2), classes.unsqueeze(2), *filter(None, [extras])
    candidates, count, is_truncated = builder.add_node(
        JOIN_VIEWS,
        builder.Concat(*columns, axis=2),
        to_mask(rows.candidates.cast(FLOAT) > float(tiles.view_limits["max_candidates"])),
        outputs=3,
        domain=nodes.DOMAIN,
    )
    view_count = tiles.count_views(frame_size, builder)
    row_limit, candidate_limit = (
        builder.to_tensor(spec.compute_frame_limit(name, view_count, builder))
        for name in LIMIT_OPTIONS
    )
    return FrameCandidates(
        _attach_frame_head(candidates, spec),
        builder.Max(count, is_truncated * (candidate_limit + 1.0)).cast(INT32),
        frame_size,
        row_limit.cast(INT64).reshape(1),
    )


def finalize_frame_rows(
    rows: PaddedDetections, frame: FrameCandidates, has_dynamic_rows: bool
) -> PaddedDetections:
    """Clip the boxes to the frame. With `has_dynamic_rows`, also keep only `frame.row_count`."""
    builder = frame.frame_size.builder
    limits = builder.Gather(frame.frame_size, [1, 0, 1, 0])
    rows = rows._replace(candidates=frame.candidate_count)
    if has_dynamic_rows:
        sliced = {
            name: builder.Slice(column, [0], frame.row_count, [1])
            for name in ("boxes", "scores", "classes", "extras")
            if (column := getattr(rows, name))
        }
        rows = rows._replace(
            count=builder.Min(rows.count.cast(FLOAT), frame.row_count.cast(FLOAT)).cast(INT32),
            **sliced,
        )
    return rows._replace(boxes=builder.Min(builder.Max(rows.boxes, 0.0), limits))


def _add_views(builder: GraphBuilder, metadata: ModelMetadata) -> tuple[Tensor, Tensor]:
    """Feed the network from a SplitViews node. Returns the frame's size and the views' indices."""
    inputs = builder.graph.inputs
    index, image = next(x for x in enumerate(inputs) if x[1].name == metadata.input)
    network_shape, network_uses = image.shape, list(image.uses())
    image.shape = ir.Shape([1, *metadata.preprocessing.shape])
    frame_size, _ = add_frame_input(builder, metadata, image)
    (cast,) = inputs[index].consumers()
    resized = ir.convenience.create_value_mapping(builder.graph)[NETWORK_INPUT]
    resized.name = builder.make_unique_name("resized_frame")
    views, view_indices = builder.add_node(
        SPLIT_VIEWS, cast.outputs[0], resized, frame_size, outputs=2, domain=nodes.DOMAIN
    )
    views.value.name, views.value.type, views.value.shape = NETWORK_INPUT, image.type, network_shape
    for consumer, input_index in network_uses:
        consumer.replace_input_with(input_index, views.value)
    builder.graph.sort()
    return frame_size, view_indices


def _select_view_candidates(
    builder: GraphBuilder,
    spec: PostprocessSpec,
    attached: AttachedHead,
    thresholds: ThresholdInputs | None,
) -> PaddedDetections:
    """Add a CpCluster node that only selects and decodes."""
    node = spec.view_node
    if thresholds is None or node.has_fixed_candidate_threshold:
        return add_cp_cluster(builder, attached.tensors, node)
    threshold = builder.Min(thresholds.score, node.settings.candidate_threshold)
    return add_cp_cluster(builder, attached.tensors, node, builder.to_tensor([1.0]), threshold)


def _attach_frame_head(candidates: Tensor, spec: PostprocessSpec) -> AttachedHead:
    builder, head = candidates.builder, spec.frame_node.head
    scores, classes = (candidates.slice(2, x, x + 1) for x in (SCORE_COLUMN, CLASS_COLUMN))
    is_class = builder.Equal(classes.cast(INT32), np.arange(head.num_classes, dtype=np.int32))
    box_start, box_size = (FIRST_EXTRA_COLUMN, ORIENTED_BOX_SIZE) if head.is_oriented else (0, 4)
    boxes = candidates.slice(2, box_start, box_start + box_size)
    tensors = [boxes, builder.Where(is_class, scores, 0.0)]
    if head.num_extras and not head.is_oriented:
        tensors.append(
            candidates.slice(2, FIRST_EXTRA_COLUMN, FIRST_EXTRA_COLUMN + head.num_extras)
        )
    for tensor, width in zip(tensors, (box_size, head.num_classes, head.num_extras), strict=False):
        tensor.value.dtype, tensor.value.shape = FLOAT, ir.Shape([1, None, width])
    return AttachedHead(head, tuple(tensor.value for tensor in tensors))

"""Building the nodes of a `PostprocessSpec`. `runtime/pipeline.py` runs it on arrays."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ..spec import nodes
from ..spec.metadata import ModelMetadata
from ..spec.nodes import PaddedDetections
from ..spec.postprocess import MergeSpec, PostprocessSpec
from .attachment import AttachedHead
from .builder import INT32, GraphBuilder, Tensor
from .decompositions.tensor_ops import to_mask
from .passes.cluster import add_cp_cluster
from .passes.context import add_context_network
from .passes.inputs import ThresholdInputs, add_threshold_inputs
from .passes.lookup import apply_thresholds, calibrate_scores
from .passes.outputs import set_outputs
from .passes.tiles import add_frame_candidates, finalize_frame_rows


def add_postprocessing(
    network: ir.Model,
    heads: Sequence[AttachedHead],
    prototypes: ir.Value | None,
    metadata: ModelMetadata,
) -> None:
    """Append `metadata.spec` to `network`, and replace its outputs and metadata. Mutates `network`.

    The custom nodes are not lowered: see `targets.lower_custom_ops`.

    Args:
        network: Without post-processing.
        heads: The tensors of each member's head.
        prototypes: The mask prototypes of a segmentation model.
        metadata: Stored in the model.
    """
    builder, spec = GraphBuilder(network.graph), metadata.spec
    spec.check_limits()
    thresholds = add_threshold_inputs(builder) if metadata.outputs.runtime_thresholds else None
    score_threshold = thresholds.score if thresholds else None
    frame, frame_size = None, metadata.outputs.frame_size
    if spec.tiles:
        # The nodes have static limits. Those of each frame then apply to their outputs.
        spec = spec.scale_limits(frame_size)
        metadata = replace(metadata, spec=spec) if frame_size else metadata
        frame = add_frame_candidates(builder, metadata, heads[0], thresholds)
        heads = [frame.attached]
    members = [
        _add_member(builder, spec, index, head, thresholds) for index, head in enumerate(heads)
    ]
    rows = (
        _add_merge(builder, spec, spec.merge, members, score_threshold)
        if spec.merge
        else members[0]
    )
    if spec.settings.class_thresholds if spec.merge else spec.tables:
        rows = apply_thresholds(builder, rows, spec, metadata.num_extras, score_threshold)
    member_rows = None
    if spec.can_hide_truncation:
        member_rows = builder.ReduceMax(
            builder.Concat(*(x.count for x in members), axis=1), axes=[1]
        )
    if frame:
        rows = finalize_frame_rows(rows, frame, metadata.has_dynamic_rows)
    set_outputs(network, builder, rows, metadata, prototypes, member_rows)


def _add_member(
    builder: GraphBuilder,
    spec: PostprocessSpec,
    index: int,
    head: AttachedHead,
    thresholds: ThresholdInputs | None,
) -> PaddedDetections:
    """Add CpCluster and the table. Removed rows get score 0, and are not sorted or counted."""
    member, node = spec.members[index], spec.frame_node if spec.tiles else spec.cluster_nodes[index]
    iou_threshold = thresholds.iou if thresholds else None
    score_threshold = thresholds.score if thresholds and not member.table else None
    rows = add_cp_cluster(builder, head.tensors, node, iou_threshold, score_threshold)
    if member.table is None:
        return rows
    raw_scores = rows.scores
    if member.table.context:
        rows = add_context_network(rows, member.table.context, node)
    if spec.can_hide_truncation and (row_threshold := spec.member_row_threshold):
        is_counted = to_mask(raw_scores > row_threshold)
        rows = rows._replace(count=builder.ReduceSum(is_counted, axes=[1]).cast(INT32))
    rows = rows._replace(scores=calibrate_scores(builder, rows, member.table.knots))
    if (is_kept := spec.get_class_mask(index)) is not None:
        rows = rows._replace(scores=rows.scores * to_mask(builder.Gather(is_kept, rows.classes)))
        if not is_kept.any():  # Its truncation cannot affect the result.
            zero = np.int32(0)
            rows = rows._replace(count=rows.count * zero, candidates=rows.candidates * zero)
    if member.class_map is None:
        return rows
    name = member.transform_name
    transform = ir.convenience.create_value_mapping(builder.graph)[name] if name else None
    return rows._replace(
        boxes=member.map_boxes(rows.boxes, transform, builder),
        classes=builder.Gather(np.array(member.class_map, np.int32), rows.classes),
    )


def _add_merge(
    builder: GraphBuilder,
    spec: PostprocessSpec,
    merge: MergeSpec,
    members: Sequence[PaddedDetections],
    score_threshold: Tensor | None,
) -> PaddedDetections:
    """Add PNms, at the lowest of the score thresholds."""

    def stack_field(name: str) -> Tensor:
        return builder.Concat(*(getattr(rows, name).unsqueeze(1) for rows in members), axis=1)

    settings, is_runtime = spec.settings, score_threshold is not None
    lowest_override = min([1.0, *(value for _, value in settings.class_thresholds)])
    lowest_threshold = min(settings.score_threshold, lowest_override)
    outputs = builder.add_node(
        nodes.P_NMS,
        *map(stack_field, ("boxes", "scores", "classes")),
        np.array(merge.weights, np.float32),
        *([builder.Min(score_threshold, lowest_override)] if is_runtime else []),
        outputs=5,
        domain=nodes.DOMAIN,
        **merge.node.get_attributes(lowest_threshold, settings.max_detections, is_runtime),
    )
    candidate_count = builder.ReduceMax(stack_field("candidates"), axes=[1], keepdims=0)
    return PaddedDetections(*outputs)._replace(candidates=candidate_count)

"""Adding the CpCluster node after a head."""

from collections.abc import Sequence

import onnx_ir as ir

from ...spec import nodes
from ...spec.nodes import ClusterNodeSpec, PaddedDetections
from ..builder import GraphBuilder, Operand, Tensor
from .inputs import merge_runtime_threshold


def add_cp_cluster(
    builder: GraphBuilder,
    head_tensors: Sequence[ir.Value],
    node: ClusterNodeSpec,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
) -> PaddedDetections:
    """Add an unlowered CpCluster node and its opset import. Mutates the graph of `builder`.

    Args:
        builder: Of the graph that holds `head_tensors`.
        head_tensors: Those that `node.head` describes.
        node: The node's parameters.
        iou_threshold: float32 [1], if the thresholds are inputs of the graph.
        score_threshold: Likewise, unless that input applies to a calibrated score.

    Returns:
        The node's outputs.
    """
    per_class = node.class_thresholds
    optional_inputs: list[Operand] = [] if per_class is None else [per_class]
    if iou_threshold is not None:
        common = _concat_candidate_and_score(builder, node, score_threshold)
        if per_class is not None:
            optional_inputs = [
                merge_runtime_threshold(node.settings, per_class, common.unsqueeze(1))
            ]
            common = builder.ReduceMin(optional_inputs[0], axes=[1], keepdims=0)
        iou = [1.0] if node.head.final else iou_threshold
        optional_inputs.insert(0, builder.Concat(common, iou, axis=0))
    builder.graph.opset_imports[nodes.DOMAIN] = 1
    has_extras = node.head.num_extras > 0 or node.describes_clusters
    outputs = builder.add_node(
        nodes.CP_CLUSTER,
        *head_tensors,
        *optional_inputs,
        outputs=len(PaddedDetections._fields) - (not has_extras),
        domain=nodes.DOMAIN,
        **node.get_attributes(iou_threshold is not None, is_lowered_later=True),
    )
    return PaddedDetections(*outputs)


def _concat_candidate_and_score(
    builder: GraphBuilder, node: ClusterNodeSpec, score: Tensor | None
) -> Tensor:
    """float32 [2]. The candidate threshold follows a lower score threshold, unless it is fixed."""
    candidate = builder.to_tensor([node.settings.candidate_threshold])
    if score is None:
        score = builder.to_tensor([node.settings.score_threshold])
    elif not node.has_fixed_candidate_threshold:
        candidate = builder.Min(candidate, score)
    return builder.Concat(candidate, score, axis=0)

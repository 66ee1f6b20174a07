"""Running a `PostprocessSpec` on arrays. `graph/pipeline.py` builds the same steps as nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..data.detections import Detections
from ..graph.passes.context import make_context_inputs_model
from ..head_analysis.loader import LoadedModel
from ..spec.calibration import CONTEXT_INPUT_COUNT, CalibrationTable
from ..spec.letterbox import BOX_COLUMNS, LetterboxTransform, transform_coordinates
from ..spec.nodes import CLUSTER_VALUES
from ..spec.postprocess import PostprocessSpec
from .arrays.cluster import run_cluster_node
from .arrays.merge import merge_members
from .backends.onnxruntime import open_session
from .backends.protocol import Tensors
from .results import filter_detections, map_boxes_to_image, map_to_image
from .truncation import find_reached_limits

if TYPE_CHECKING:
    import onnxruntime


@dataclass(frozen=True)
class NetworkOutputs:
    """The tensors from one run of a network on one image, which any spec can post-process."""

    model: LoadedModel
    tensors: Tensors
    """By name, without the batch axis. They include the outputs of `model.network`."""
    transform: LetterboxTransform

    def postprocess(self, spec: PostprocessSpec) -> tuple[Detections, list[str]]:
        """Return what a model fused with `spec` outputs, and the limits that truncated it.

        The boxes are in the network's pixels.
        """
        spec = self.scale_limits(spec)
        members = [self.cluster_member(spec, index) for index in range(len(spec.members))]
        detections: Detections = members[0]
        if spec.tables:
            calibrated = list(map(apply_table, spec.tables, members))
            detections, max_detections = calibrated[0], spec.settings.max_detections
            if merge := spec.merge:
                detections = merge_members(
                    calibrated, merge.weight_matrix, merge.node, 0.0, max_detections
                )
                detections.indices = self._encode_member_rows(detections, members)
            detections = filter_detections(detections, spec)[:max_detections]
        detections.candidates = max(member.candidates or 0 for member in members)
        row_count = max(member.row_count for member in members) * spec.can_hide_truncation
        limits = find_reached_limits(detections, spec.settings, row_count, spec.member_capacity)
        return detections, limits

    def postprocess_untruncated(self, spec: PostprocessSpec) -> tuple[Detections, list[str]]:
        """As `postprocess`, but raises the limits not set by the user until none is reached."""
        detections, limits = self.postprocess(spec)
        raised = self.scale_limits(spec).raise_limits(limits)
        return self.postprocess_untruncated(raised) if raised else (detections, limits)

    def raise_limits(self, spec: PostprocessSpec) -> PostprocessSpec:
        """Return `spec` with the limits at which `postprocess_untruncated` ends."""
        spec = self.scale_limits(spec)
        while raised := spec.raise_limits(self.postprocess(spec)[1]):
            spec = raised
        return spec

    def cluster_untruncated(
        self, spec: PostprocessSpec
    ) -> tuple[list["MemberDetections"], list[str]]:
        """Return `cluster_member` of each member after `raise_limits`, and the remaining limits."""
        spec = self.raise_limits(spec)
        members = [self.cluster_member(spec, index) for index in range(len(spec.members))]
        return members, self.postprocess(spec)[1]

    def scale_limits(self, spec: PostprocessSpec) -> PostprocessSpec:
        """Return `spec` with the limits for this image. They depend on it only with tiles."""
        return spec.scale_limits(self.transform.image_size)

    def cluster_member(self, spec: PostprocessSpec, index: int = 0) -> "MemberDetections":
        """Run CP-Cluster for one member. The result is in the whole graph's pixels and classes."""
        member, node = spec.members[index], spec.cluster_nodes[index]
        raw = self._run_cluster_node(self.scale_limits(spec), index)
        extras, context_inputs = raw.extras, None
        if member.table and member.table.context:
            context_inputs = _compute_context_inputs(raw, member.table.context.neighbor_count)
            extras = None if extras is None else extras[:, :-CLUSTER_VALUES]
        has_extras = node.head.num_extras and not (spec.is_ensemble or node.head.is_oriented)
        detections = MemberDetections(
            raw.boxes,
            raw.scores,
            raw.classes,
            raw.indices,
            raw.candidates,
            extras if has_extras else None,
            oriented_boxes=raw.oriented_boxes,
            context_inputs=context_inputs,
            row_count=int(np.count_nonzero(raw.scores > spec.member_row_threshold)),
        )
        if node.describes_clusters and (classes := spec.get_member_classes(member)):
            detections = detections[np.isin(detections.classes, classes)]
        if member.class_map is not None:
            transform = self.tensors[member.transform_name] if member.transform_name else None
            detections.boxes = member.map_boxes(detections.boxes, transform)
            detections.classes = np.array(member.class_map, np.int32)[detections.classes]
        return detections

    def select_candidates(self, spec: PostprocessSpec, index: int = 0) -> Detections:
        """Return the candidates from which CP-Cluster starts for one member, in selection order."""
        settings = spec.drop_calibration().settings.disable_clustering()
        settings = replace(
            settings,
            score_threshold=settings.candidate_threshold,
            max_detections=settings.max_candidates,
        )
        return self.cluster_member(replace(spec.drop_calibration(), settings=settings), index)

    def map_boxes_to_image[T: Detections](self, detections: T) -> T:
        """Return a copy whose boxes are in the image's pixels."""
        return map_boxes_to_image(self._map_to_input(detections), self.transform)

    def map_to_image(self, detections: Detections) -> Detections:
        """Return a copy in the image's pixels, with its keypoints or masks."""
        metadata, detections = self.model.metadata, self._map_to_input(detections)
        mapped = Detections(
            detections.boxes,
            detections.scores,
            detections.classes,
            detections.indices,
            detections.candidates,
            detections.extras,
            names=metadata.names,
            oriented_boxes=detections.oriented_boxes,
        )
        value = self.model.prototypes
        prototypes = self.tensors[value.name or ""] if value else None
        return map_to_image(mapped, self.transform, metadata, prototypes)

    def _run_cluster_node(self, spec: PostprocessSpec, index: int) -> Detections:
        head = [self.tensors[value.name or ""][None] for value in self.model.heads[index].tensors]
        return run_cluster_node(head, spec.cluster_nodes[index])

    def _map_to_input[T: Detections](self, detections: T) -> T:
        """Return a copy in the pixels of the graph's input, if the graph resamples that."""
        metadata, mapped = self.model.metadata, replace(detections)
        if not metadata.input_transform_name:
            return mapped
        transform = self.tensors[metadata.input_transform_name]
        mapped.boxes = transform_coordinates(mapped.boxes, transform, BOX_COLUMNS)
        if mapped.extras is not None:
            mapped.extras = metadata.transform_extras(mapped.extras, transform)
        if mapped.oriented_boxes is not None:
            mapped.oriented_boxes = metadata.transform_extras(mapped.oriented_boxes, transform)
        return mapped

    def _encode_member_rows(
        self, merged: Detections, members: Sequence[Detections]
    ) -> NDArray[np.int32]:
        """The graph's member · max_detections + row, in which later rows count as the last."""
        capacity = self.model.metadata.settings.max_detections
        member, row = np.divmod(np.asarray(merged.indices), max(1, *map(len, members)))
        return member * capacity + np.minimum(row, capacity - 1)


@dataclass(slots=True, eq=False)
class MemberDetections(Detections):
    """One member's detections before its table."""

    context_inputs: NDArray[np.float32] | None = None
    """[N, 12], if the table has a context network."""
    row_count: int = 0
    """CpCluster's rows above `PostprocessSpec.member_row_threshold`, before any class filter."""


def apply_table(table: CalibrationTable, detections: Detections) -> Detections:
    """Return `detections` with calibrated scores, sorted again.

    A table with a context network requires `MemberDetections`.
    """
    scores = detections.scores
    if table.context:
        assert isinstance(detections, MemberDetections) and detections.context_inputs is not None
        scores = table.context.compute_scores(detections.context_inputs)
    calibrated = replace(detections, scores=table.interpolate_scores(scores))
    return calibrated[np.argsort(-calibrated.scores, kind="stable")]


def _compute_context_inputs(raw: Detections, neighbor_count: int | None) -> NDArray[np.float32]:
    """Runs the same nodes as a fused model, so that fitting and inference cannot differ."""
    if raw.extras is None or not len(raw):
        return np.zeros((0, CONTEXT_INPUT_COUNT), np.float32)
    arrays = raw.boxes, raw.scores, raw.classes, raw.extras[:, -CLUSTER_VALUES:]
    feeds = {f"in{index}": array[None] for index, array in enumerate(arrays)}
    return _open_context_session(neighbor_count).run(None, feeds)[0][0]


@cache
def _open_context_session(neighbor_count: int | None) -> "onnxruntime.InferenceSession":
    return open_session(make_context_inputs_model(neighbor_count), threads=1)

"""`PostprocessSpec`: everything between a network's head tensors and its final detections.

It is resolved once from the user's options, and stored in a fused model's metadata. Its consumers
are `graph/pipeline.py`, which builds nodes, and `runtime/pipeline.py`, which runs on arrays.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import PraeError
from .calibration import MAX_CONTEXT_ROWS, CalibrationTable
from .head import Head
from .letterbox import BOX_COLUMNS, LetterboxTransform, transform_coordinates
from .nodes import MAX_MERGED_BOXES, ClusterNodeSpec, MergeNodeSpec
from .serialization import format_suggestion
from .settings import (
    LIMIT_OPTIONS,
    MAX_CANDIDATES,
    MAX_PORTABLE_TOP_K,
    MIN_DEPLOYMENT_THRESHOLD,
    PORTABLE_DEPLOY_POOL_SIZE,
    PRESETS,
    Options,
    Settings,
)
from .tiles import MAX_SCORE_ELEMENTS, MAX_TILED_ROWS, TileSpec, make_frame_head

_LIMIT_GROWTH_FACTOR = 4


@dataclass(frozen=True)
class MemberSpec:
    """One detector. The fields after `table` are for the members of an ensemble."""

    head: Head | None
    """None only in metadata of format 1, until `open_model` reads it from the graph."""
    table: CalibrationTable | None = None
    name: str = ""
    transform: LetterboxTransform | None = None
    """From the ensemble's input to the member's, for an image that needs no padding."""
    transform_name: str = ""
    """The graph's per-image transform back to the ensemble's input, if the member is resampled."""
    class_map: tuple[int, ...] | None = None
    """The ensemble's class index for each of the member's."""
    mean_weight: float = 1.0
    """Its merge weight, averaged over the classes in which that is not 0."""

    def map_boxes(self, boxes: Any, transform: Any = None, xp: Any = np) -> Any:
        """Map xyxy `boxes` from the member's pixels to the ensemble's, without clipping.

        Args:
            boxes: An array, or a tensor of a graph.
            transform: The value of `transform_name`, if the member has one.
            xp: NumPy, or the graph's builder.
        """
        assert self.transform, "only the members of an ensemble are mapped"
        if transform is None:
            return self.transform.map_boxes_to_image(boxes, clip=False, xp=xp)
        boxes = xp.take(boxes, [2, 1, 0, 3], -1) if self.transform.flip else boxes
        return transform_coordinates(boxes, transform, BOX_COLUMNS, xp)


@dataclass(frozen=True)
class MergeSpec:
    """How P-NMS merges the members of an ensemble."""

    node: MergeNodeSpec
    weights: tuple[tuple[float, ...], ...]
    """[classes, members]. Empty only in metadata of format 1, as `MemberSpec.head` is None."""
    operating_threshold: float = 0.0
    fitted_on: dict[str, Any] = field(default_factory=dict)
    """As `CalibrationTable.fitted_on`."""

    @cached_property
    def weight_matrix(self) -> NDArray[np.float32]:
        return np.array(self.weights, np.float32)


@dataclass(frozen=True)
class PostprocessSpec:
    """CP-Cluster and an optional table for each member, then a merge if there are several."""

    settings: Settings
    """Classes are indices, and score thresholds apply to the final score."""
    num_classes: int
    members: tuple[MemberSpec, ...]
    merge: MergeSpec | None = None
    explicit_options: tuple[str, ...] = ()
    """Which of `candidate_threshold` and the two limits the user set. Those are never adjusted."""
    candidate_pool_size: int = 0
    """As `ClusterNodeSpec.candidate_pool_size`."""
    has_format_1_graph: bool = False
    """Such a graph filters classes before its context network, and counts every member row."""
    tiles: TileSpec | None = None
    """If set, the one member runs on several views of a frame, and the limits are the frame's."""

    @classmethod
    def from_options(
        cls, options: Options, members: Sequence[MemberSpec], names: Sequence[str] = ()
    ) -> Self:
        """Resolve class names to indices, and the candidate threshold from the score threshold.

        Args:
            options: The user's options.
            members: One detector, or those of an ensemble.
            names: The class names, which an ensemble must have.

        Raises:
            PraeError: An option refers to a class that the model lacks.
        """
        head = members[0].head
        settings = options.resolve_settings(head)
        num_classes = head.num_classes if head and len(members) == 1 else len(names)

        def find_index(key: int | str) -> int:
            return find_class_index(key, names, num_classes)

        settings = replace(
            settings,
            classes=settings.classes and tuple(map(find_index, settings.classes)),
            class_thresholds=tuple((find_index(k), v) for k, v in settings.class_thresholds),
        )
        adjustable = "candidate_threshold", *LIMIT_OPTIONS
        explicit_options = tuple(name for name in adjustable if name in options.explicit_names)
        # An explicit `max_candidates` is a plain cut by score, on every target.
        has_pool = (
            options.target_options.target == "portable"
            and settings.preset == "deploy"
            and "max_candidates" not in explicit_options
            and not options.tiles.tile
        )
        pool_size = PORTABLE_DEPLOY_POOL_SIZE if has_pool else 0
        spec = cls(settings, num_classes, tuple(members), None, explicit_options, pool_size)
        return spec.replace_thresholds(settings.score_threshold)

    @property
    def tables(self) -> list[CalibrationTable]:
        """One for each member, or none."""
        return [member.table for member in self.members if member.table]

    @property
    def selected_classes(self) -> tuple[int, ...] | None:
        """The class indices of the `classes` option, or None if all classes are kept."""
        return tuple(map(int, self.settings.classes or ())) or None

    @property
    def is_ensemble(self) -> bool:
        return len(self.members) > 1

    @property
    def cluster_threshold(self) -> float:
        """The score that a detection must exceed to leave CpCluster, before any table."""
        if (table := self.members[0].table) is None:
            return self.settings.score_threshold
        return table.origin.lowest_score if table.origin else self.settings.candidate_threshold

    @cached_property
    def cluster_nodes(self) -> tuple[ClusterNodeSpec, ...]:
        """The parameters of each member's CpCluster node."""
        return tuple(map(self._resolve_cluster_node, self.members))

    @property
    def view_node(self) -> ClusterNodeSpec:
        """With `tiles`: the CpCluster node that only selects and decodes each view's candidates."""
        assert self.tiles
        node, row_count = self.cluster_nodes[0], self.tiles.view_limits["max_candidates"]
        threshold = node.settings.candidate_threshold
        if node.class_thresholds is not None:
            threshold = float(node.class_thresholds[0].min())
        settings = replace(
            node.settings.disable_clustering(),
            candidate_threshold=threshold,
            score_threshold=threshold,
            class_thresholds=(),
            max_candidates=row_count,
            max_detections=row_count,
        )
        return replace(node, settings=settings)

    @property
    def frame_node(self) -> ClusterNodeSpec:
        """With `tiles`: the CpCluster node over all views' candidates, each of one class."""
        node = self.cluster_nodes[0]
        settings = replace(node.settings, multi_label=False)
        return replace(node, head=make_frame_head(node.head), settings=settings)

    @property
    def member_capacity(self) -> int:
        """The row count at which a member's CpCluster output is full."""
        counts = (table.context.neighbor_count for table in self.tables if table.context)
        return max([self.settings.max_detections, *filter(None, counts)])

    @property
    def can_hide_truncation(self) -> bool:
        """Whether a CpCluster output can be truncated while the final output is not full."""
        has_class_filter = bool(self.settings.classes or self.settings.class_thresholds)
        return self.is_ensemble or (bool(self.tables) and has_class_filter)

    @property
    def member_row_threshold(self) -> float:
        """The raw score above which a CpCluster row counts towards `member_capacity`.

        At a candidate threshold for AP, rows of weak boxes are always truncated.
        """
        is_for_ap = self.settings.candidate_threshold < MIN_DEPLOYMENT_THRESHOLD
        return Settings.score_threshold if is_for_ap else 0.0

    def get_class_mask(self, index: int) -> NDArray[np.bool_] | None:
        """Which of the classes of member `index` are kept after its table; None if all are."""
        member, node = self.members[index], self.cluster_nodes[index]
        is_kept = np.ones(node.head.num_classes, bool)
        if node.describes_clusters and (classes := self.get_member_classes(member)):
            is_kept = np.isin(range(len(is_kept)), classes)
        if self.merge and self.merge.node.masks_zero_weights:
            is_kept &= self.merge.weight_matrix[member.class_map, index] > 0
        return None if is_kept.all() else is_kept

    def get_score_thresholds(self) -> list[float]:
        """The threshold on the final score, for each class."""
        overrides, default = dict(self.settings.class_thresholds), self.settings.score_threshold
        return [overrides.get(index, default) for index in range(self.num_classes)]

    def get_member_classes(self, member: MemberSpec) -> tuple[int, ...] | None:
        """The `classes` option in the class indices of `member`.

        Raises:
            PraeError: `member` has none of those classes.
        """
        selected = self.selected_classes
        if selected is None or member.class_map is None:
            return selected
        indices = tuple(
            index for index, mapped in enumerate(member.class_map) if mapped in selected
        )
        if not indices:
            raise PraeError(f"{member.name} has none of the classes {list(selected)}; remove it")
        return indices

    def check_limits(self) -> None:
        """Raise `PraeError` if a context network has tiles, or too high a `max_detections`."""
        if self.tiles and any(table.context for table in self.tables):
            raise PraeError(
                "tile cannot be combined with a context network, which compares every pair of "
                "detections; use `calibrate --method monotone`"
            )
        if any(table.context for table in self.tables) and self.member_capacity > MAX_CONTEXT_ROWS:
            raise PraeError(
                "a context network compares every pair of detections, so max_detections must not "
                f"be over {MAX_CONTEXT_ROWS:,}; it is {self.member_capacity:,}"
            )

    def replace_settings(self, **changes: Any) -> Self:
        """A copy in which the fields `changes` of `settings` are replaced."""
        return replace(self, settings=replace(self.settings, **changes))

    def replace_thresholds(
        self, score_threshold: float | None = None, iou_threshold: float | None = None
    ) -> Self:
        """A copy with these thresholds. None keeps a threshold.

        A lower raw score threshold lowers the candidate threshold, unless the user set that.
        """
        changes = {} if iou_threshold is None else {"iou_threshold": iou_threshold}
        if score_threshold is not None:
            changes["score_threshold"] = score_threshold
            if not self.tables and "candidate_threshold" not in self.explicit_options:
                candidate_threshold = self.settings.candidate_threshold
                changes["candidate_threshold"] = min(candidate_threshold, score_threshold)
        return self.replace_settings(**changes) if changes else self

    def replace_tables(self, tables: Iterable[CalibrationTable | None]) -> Self:
        """A copy with one of `tables` for each member."""
        pairs = zip(self.members, tables, strict=True)
        return replace(self, members=tuple(replace(member, table=table) for member, table in pairs))

    def drop_calibration(self) -> Self:
        """A copy whose members yield what their CpCluster nodes pass to the tables."""
        if not self.tables:
            return self
        return self.replace_tables([None] * len(self.members)).replace_settings(
            score_threshold=self.cluster_threshold, class_thresholds=(), raise_scores=True
        )

    def widen_selection(self) -> Self:
        """A copy whose candidates include those of this spec, and those of the `eval` preset."""
        threshold = min(self.settings.candidate_threshold, PRESETS["eval"]["candidate_threshold"])
        return self.replace_settings(candidate_threshold=threshold, multi_label=True)

    def compute_frame_limit(self, name: str, view_count: Any, xp: Any = np) -> Any:
        """With `tiles`: the limit `name` for a frame of `view_count` views, as a float.

        A limit that the user set applies to the whole frame. A default applies to each view.

        Args:
            name: One of `LIMIT_OPTIONS`.
            view_count: A float, or a tensor of a graph.
            xp: NumPy, or the graph's builder.
        """
        assert self.tiles
        limit = float(getattr(self.settings, name))
        if name in self.explicit_options:
            return limit
        maximum = MAX_TILED_ROWS
        if name == "max_candidates":
            maximum = min(MAX_CANDIDATES, MAX_SCORE_ELEMENTS // self.num_classes)
        elif self.tables:  # Calibrated scores are sorted by a TopK, which TensorRT limits.
            maximum = MAX_PORTABLE_TOP_K
        scaled = xp.minimum(view_count * float(self.tiles.view_limits[name]), float(maximum))
        return xp.maximum(scaled, limit)

    def scale_limits(self, image_shape: Sequence[int] | None) -> Self:
        """A copy with the limits for one image, or for the largest if None. Only tiles scale."""
        if self.tiles is None:
            return self
        view_count = np.inf if image_shape is None else self.tiles.count_frame_views(image_shape)
        return self.replace_settings(
            **{name: int(self.compute_frame_limit(name, view_count)) for name in LIMIT_OPTIONS}
        )

    def raise_limits(self, limits: Iterable[str]) -> Self | None:
        """A copy with higher `limits`, or None if each is explicit or at its maximum."""
        maxima = dict.fromkeys(LIMIT_OPTIONS, MAX_CANDIDATES)
        if any(table.context for table in self.tables):
            maxima["max_detections"] = MAX_CONTEXT_ROWS
        if self.is_ensemble:
            merge_limit = MAX_MERGED_BOXES // len(self.members)
            maxima["max_detections"] = min(maxima["max_detections"], merge_limit)
        changes = {
            name: min(_LIMIT_GROWTH_FACTOR * value, maxima[name])
            for name in limits
            if name not in self.explicit_options
            and (value := getattr(self.settings, name)) < maxima[name]
        }
        return self.replace_settings(**changes) if changes else None

    def _resolve_cluster_node(self, member: MemberSpec) -> ClusterNodeSpec:
        assert member.head, "open_model completes the heads of format 1"
        settings = replace(self.settings, classes=self.get_member_classes(member))
        if member.table:  # A table reads uncapped scores, and the score thresholds follow it.
            settings = replace(
                settings,
                score_threshold=self.cluster_threshold,
                class_thresholds=(),
                raise_scores=True,
            )
        has_context = bool(member.table and member.table.context)
        if has_context and not self.has_format_1_graph:
            # Context scores depend on the other detections, so the filters follow the network.
            settings = replace(settings, classes=None, max_detections=self.member_capacity)
        is_fixed = bool(member.table) or "candidate_threshold" in self.explicit_options
        return ClusterNodeSpec(
            member.head, settings, is_fixed, has_context, self.candidate_pool_size
        )


def find_class_index(key: int | str, names: Sequence[str], num_classes: int) -> int:
    """Return the index of the class whose name or index is `key`, or raise `PraeError`."""
    if key in names:
        return names.index(key)
    if isinstance(key, str) and not key.isdecimal():
        suggestion = format_suggestion(key, names, "{!r}")
        raise PraeError(f"the model has no class named {key!r}{suggestion}")
    if int(key) >= num_classes:
        raise PraeError(f"there is no class {key}: the model has 0 to {num_classes - 1}")
    return int(key)

"""Cached native nodes for the functions on arrays. Creating one costs more than a small call."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import _native
from ...data.files import PathLike
from ...errors import PraeError
from ...head_analysis.arrays import Shapes, Views, describe_arrays
from ...head_analysis.head_file import apply_head_file
from ...spec.head import AngleCoding, BoxCoding, Field, Head, Level
from ...spec.nodes import ClusterNodeSpec, MergeNodeSpec
from ...spec.postprocess import MemberSpec, PostprocessSpec
from ...spec.settings import (
    MAX_CANDIDATES,
    HeadHints,
    InputOptions,
    MergeSettings,
    Options,
    Settings,
)

HEAD_FILE_CACHE_KEY = "_head_file_content"
"""The keyword that adds a head file's content to the cache key, so that edits take effect."""
LABELLED_BOXES = Head((Level(Field(0, 0), Field(1, 0)),), (True, False), 1, BoxCoding.XYXY)
LABELLED_ORIENTED_BOXES = replace(
    LABELLED_BOXES,
    levels=(Level(Field(0, 0), Field(1, 0), extras=Field(0, 4)),),
    box_coding=BoxCoding.CXCYWH,
    num_extras=1,
    angle_coding=AngleCoding.RADIANS,
)


class ClusterNode(NamedTuple):
    native: _native.CpCluster
    channels_last: tuple[bool, ...]
    views: Views | None
    class_thresholds: NDArray[np.float32] | None
    settings: Settings
    is_oriented: bool


def _cache_if_hashable[T](factory: Callable[..., T]) -> Callable[..., T]:
    """As `lru_cache`, but options that are lists or mappings skip the cache."""
    cached_factory = lru_cache(maxsize=256, typed=True)(factory)

    def get_or_create(*arguments: Any, **options: Any) -> T:
        try:
            return cached_factory(*arguments, **options)
        except TypeError:
            return factory(*arguments, **options)

    return get_or_create


@_cache_if_hashable
def get_cluster_node(
    head: PathLike | Head, shapes: Shapes, preset: str, **options: Any
) -> ClusterNode:
    """Return the node for arrays of `shapes`, from the arguments of `postprocess`."""
    options.pop(HEAD_FILE_CACHE_KEY, None)
    views = None
    groups = (Settings,) if isinstance(head, Head) else (Settings, HeadHints, InputOptions)
    head_option = {} if isinstance(head, Head) else {"head": str(head)}
    parsed = Options.from_keywords(options | head_option, *groups, preset=preset)
    parsed.reject_options(
        "is for images, not for a head's arrays", InputOptions, allowed=["image_size"]
    )
    if not isinstance(head, Head):
        parsed = apply_head_file(parsed)
        head, views = describe_arrays(parsed.hints.head, shapes, parsed.hints, parsed.image.size)
    (node,) = PostprocessSpec.from_options(parsed, [MemberSpec(head)]).cluster_nodes
    return create_cluster_node(node)._replace(views=views)


@lru_cache(maxsize=256)
def create_cluster_node(spec: ClusterNodeSpec) -> ClusterNode:
    """Return the node for `spec`, which reads the head's tensors without reshaping them."""
    native = _native.CpCluster(spec.get_attributes())
    head = spec.head
    return ClusterNode(
        native, head.channels_last, None, spec.class_thresholds, spec.settings, head.is_oriented
    )


@_cache_if_hashable
def get_labelled_boxes_node(is_oriented: bool, preset: str, /, **options: Any) -> ClusterNode:
    """Return the node for the arguments of `cp_cluster`."""
    if options.get("class_thresholds") is not None:
        raise PraeError("cp_cluster has no class_thresholds; filter its result instead")
    activation = Options.from_keywords(
        {}, HeadHints, activation=options.pop("activation", None)
    ).hints.activation
    if activation == "softmax":
        raise PraeError("cp_cluster cannot take a softmax; apply it to the scores first")
    for limit in ("max_detections", "max_candidates"):  # Arrays need no fixed size.
        options[limit] = MAX_CANDIDATES if options.get(limit) is None else options[limit]
    head = LABELLED_ORIENTED_BOXES if is_oriented else LABELLED_BOXES
    return get_cluster_node(replace(head, logits=bool(activation)), (), preset, **options)


@_cache_if_hashable
def parse_merge_options(**options: Any) -> tuple[MergeNodeSpec, float, int]:
    """Convert the keywords of `p_nms` to the arguments of `create_merge_node`."""
    parsed = Options.from_keywords(options, MergeSettings, Settings)
    settings = parsed.settings
    return (
        MergeNodeSpec.from_options(parsed.merge),
        settings.score_threshold,
        settings.max_detections,
    )


@lru_cache(maxsize=256)
def create_merge_node(
    spec: MergeNodeSpec, score_threshold: float, max_detections: int
) -> _native.PNms:
    return _native.PNms(spec.get_attributes(score_threshold, max_detections))

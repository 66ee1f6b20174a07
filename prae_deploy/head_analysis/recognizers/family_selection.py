"""Selects the family of a flat head, or raises an error if the evidence is insufficient."""

from collections.abc import Iterator
from dataclasses import replace

from ...errors import PraeError
from ...graph.attachment import AttachedHead
from ...spec.head import BoxCoding
from ..adapters import HeadAdapter
from ..analysis import HeadAnalysis
from ..errors import UnrecognizedHeadError, make_ambiguous_layout_error, make_family_mismatch_error
from ..families import Family, find_families
from ..grids import find_pyramid_strides
from ..layouts import (
    drop_background_class,
    make_oriented_head,
    make_packed_head,
    make_separate_head,
)
from .probe_results import ProbeResults
from .raw_head import RawHeadMatch, match_raw_head


def select_family(
    results: ProbeResults, adapter: HeadAdapter
) -> tuple[HeadAnalysis, RawHeadMatch | None]:
    """Select by a match on the last convolutions, else by `--head`, else by exporter conventions.

    Returns:
        The head on the probed tensors, and its equivalent on the last convolutions, if any.

    Raises:
        UnrecognizedHeadError: No family is consistent with `results`.
        PraeError: Several families are, or the hints contradict `results`.
    """
    candidates, explicit = list(_iter_consistent_families(results)), results.explicit_family
    if not candidates:
        raise _make_no_family_error(results)
    tried_heads = set()
    by_priority = sorted(candidates, key=lambda family: not _is_explicit(family, results))
    for family in by_priority if results.is_probed else ():
        decoded = _attach_head(family, results, adapter)
        if decoded.head not in tried_heads and (match := match_raw_head(results.subgraph, decoded)):
            family = _refine_family(family, match, explicit)
            if explicit and explicit.name != family.name:
                raise make_family_mismatch_error(explicit.name, [family])
            analysis = HeadAnalysis(
                decoded.head, decoded.tensors, family.name, reasons=[match.reason]
            )
            return analysis, match
        tried_heads.add(decoded.head)

    has_objectness = bool(results.has_objectness)
    candidates = [x for x in candidates if not x.is_generic or x.objectness == has_objectness]
    if explicit is None:
        family, reason = _select_by_convention(candidates, results)
        if not (results.box_format.is_determined or results.subgraph.is_whole_graph):
            others = [x for x in candidates if x.is_generic or _find_strides(x, results)]
            raise make_ambiguous_layout_error([family, *others], results.hints)
    elif selected := [family for family in candidates if _is_explicit(family, results)]:
        family, reason = selected[0], f"--head specifies {explicit.name}, which matches."
    else:
        raise make_family_mismatch_error(explicit.name, candidates)
    decoded = _attach_head(family, results, adapter)
    return HeadAnalysis(decoded.head, decoded.tensors, family.name, reasons=[reason]), None


def _is_explicit(family: Family, results: ProbeResults) -> bool:
    return results.explicit_family is not None and results.explicit_family.name == family.name


def _iter_consistent_families(results: ProbeResults) -> Iterator[Family]:
    """Generic families are tried with and without objectness."""
    families = find_families(final=False)
    families += [replace(family, objectness=True) for family in families if family.is_generic]
    for family in families:
        if (
            (family.is_generic or (results.outputs.is_packed and _matches_axes(family, results)))
            and family.coding in results.box_format.possible
            and (family.coding == BoxCoding.CXCYWH or not results.is_oriented)
            and _matches_grid_dependence(family, results)
            and results.has_objectness in (None, family.objectness)
            and results.count_classes(family.objectness) > 0
            and (family.coding != BoxCoding.YOLOX or _can_split_into_grids(family, results))
        ):
            yield family


def _can_split_into_grids(family: Family, results: ProbeResults) -> bool:
    """A softmax would be a second tensor beside the one that is split."""
    return results.hints.activation != "softmax" and _find_strides(family, results) is not None


def _matches_grid_dependence(family: Family, results: ProbeResults) -> bool:
    """Decoded boxes depend on their cell. Only a generic head on one grid may regress them."""
    return family.coding.is_grid_based or results.undecoded_grid_count <= int(family.is_generic)


def _matches_axes(family: Family, results: ProbeResults) -> bool:
    """A transposed output needs the family's anchor count, and `--head` or YOLOX's coding."""
    if family.channels_last == results.outputs.boxes.channels_last:
        return True
    is_indicated = _is_explicit(family, results) or family.coding == BoxCoding.YOLOX
    return results.is_probed and is_indicated and _find_strides(family, results) is not None


def _find_strides(family: Family, results: ProbeResults) -> tuple[int, ...] | None:
    cell_count = results.outputs.boxes.anchor_count / family.anchors_per_cell
    return find_pyramid_strides(cell_count, results.subgraph.shape_inference.size)


def _attach_head(family: Family, results: ProbeResults, adapter: HeadAdapter) -> AttachedHead:
    outputs, hints = results.outputs, results.hints
    boxes, scores, extras = outputs.boxes, outputs.scores, outputs.extras
    num_classes = results.count_classes(family.objectness)
    if outputs.is_packed:
        head = make_packed_head(family, boxes.channel_count, num_classes, boxes.channels_last)
        attached = AttachedHead(head, (boxes.value,))
    else:
        if boxes.channel_count not in (4, 4 * num_classes):
            raise PraeError(
                f"the head has boxes for {boxes.channel_count // 4} classes "
                f"but scores for {num_classes}"
            )
        channels_last = boxes.channels_last, scores.channels_last
        head = make_separate_head(family.coding, channels_last, scores.channel_count, num_classes)
        head = replace(head, per_class_boxes=boxes.channel_count > 4)
        attached = AttachedHead(head, (boxes.value, scores.value))
    if extras:
        attached = replace(attached, head=replace(head, num_extras=extras.channel_count))
        attached = attached.replace_field("extras", extras.value, extras.channels_last)

    if results.is_oriented:
        attached = replace(attached, head=make_oriented_head(attached.head))
    elif indices := results.find_normalized_extras(attached.head.num_extras):
        attached = adapter.scale_extras_to_pixels(attached, indices)
    if hints.activation == "softmax":
        attached = adapter.apply_softmax(attached)
    if family.coding == BoxCoding.YOLOX:
        attached = adapter.split_into_grids(attached, _find_strides(family, results) or ())
    elif results.box_format.is_normalized:
        attached = adapter.scale_boxes_to_pixels(attached)
    head = replace(attached.head, logits=hints.activation == "sigmoid")
    return replace(attached, head=drop_background_class(head, hints.background))


def _refine_family(family: Family, match: RawHeadMatch, explicit: Family | None) -> Family:
    """Return the family that the matched decoding identifies, since it sets the preprocessing."""
    families = find_families(grid_coding=match.coding, cell_offset=match.raw.head.cell_offset)
    families = [x for x in families if x.coding.is_grid_based == family.coding.is_grid_based]
    if match.coding == "yolov5" and not match.raw.head.has_objectness:
        families = [x for x in families if x.scores_one_class_by_objectness]
    if match.coding == "distances":  # Many families use this coding, with other layouts.
        families = [x for x in families if x == explicit and not x.objectness]
    return explicit if explicit and explicit in families else next(iter(families), family)


def _select_by_convention(candidates: list[Family], results: ProbeResults) -> tuple[Family, str]:
    """Return the only family that exporters use for such outputs, and the evidence."""
    likely = [family for family in candidates if family.coding in results.box_format.likely]
    conventional = [
        family
        for family in (likely if results.is_probed else candidates)
        if not family.is_generic
        and not family.scores_one_class_by_objectness
        and _find_strides(family, results)
    ]
    if len(conventional) == 1:
        (family,) = conventional
        # With one anchor per cell, only a separate convolution distinguishes objectness.
        if results.has_objectness or not family.objectness or family.anchors_per_cell > 1:
            strides = ", ".join(map(str, _find_strides(family, results) or ()))
            return family, (
                f"{results.outputs.boxes.anchor_count:,} anchors are {family.anchors_per_cell} "
                f"per cell at strides {strides}, as in {family.name}."
            )
    generic = [family for family in likely if family.is_generic]
    if len(generic) == 1 and results.has_objectness is not None:
        return generic[0], f"Only {generic[0].name} matches these values."
    if conventional:  # The anchor count excludes the other families.
        candidates = [x for x in candidates if x.is_generic or _find_strides(x, results)]
    elif results.outputs.is_packed and not results.is_probed:  # The channel axis is unknown too.
        candidates = [x for x in find_families(final=False) if not x.coding.is_grid_based]
    raise make_ambiguous_layout_error(candidates, results.hints)


def _make_no_family_error(results: ProbeResults) -> PraeError:
    num_classes = results.hints.num_classes
    if results.count_classes(bool(results.has_objectness)) < 1 and num_classes:
        return PraeError(f"the head has fewer than {num_classes} classes; correct --num-classes")
    if results.is_oriented:
        return PraeError("the boxes are oriented, and must be decoded as cx, cy, w, h")
    return UnrecognizedHeadError("the boxes are not decoded, and the model has no anchors for them")

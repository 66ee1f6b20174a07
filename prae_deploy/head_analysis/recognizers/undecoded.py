"""Recognizes a model that ends before its box decoding."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from ...errors import PraeError
from ...spec.metadata import ORIENTED_TASK, Preprocessing
from ...spec.serialization import convert_document
from ...spec.settings import HeadHints
from ..analysis import HeadAnalysis
from ..decoding import ANCHOR_CODINGS, Decoding
from ..errors import AmbiguousHeadError, Mismatch, format_missing_anchors
from ..families import Family, find_families, parse_head_name
from ..layouts import group_anchors_by_level
from ..probing.output_layout import OutputLayout, get_grid_outputs, probe_output_layout
from .decoding_candidates import YOLOV8_BINS, enumerate_decodings
from .interface import RecognitionContext
from .raw_head import match_raw_head

_COCO_ANCHORS = "10,13,16,30,33,23,30,61,62,45,59,119,116,90,156,198,373,326"
_DEFAULT_ANCHORS_PER_CELL = 3
_BLAZEFACE_KEYPOINT_COUNT = 6


def recognize_explicit_decoding(context: RecognitionContext) -> HeadAnalysis | Mismatch:
    """Match a model whose decoding is specified by a head file or inferred from images."""
    hints = context.hints
    if not hints.decoding:
        return Mismatch("no head file specifies a decoding")
    return _apply_decoding(context, hints.decoding, parse_head_name(hints.head)[0])


def recognize_undecoded(context: RecognitionContext) -> HeadAnalysis | Mismatch:
    """Match outputs that only activate and rearrange the last convolutions' feature maps."""
    subgraph, hints = context.subgraph, context.hints
    if isinstance(layout := probe_output_layout(subgraph), Mismatch):
        return layout
    ranks = {len(subgraph.shape_inference.get_shape(x)) for x in get_grid_outputs(subgraph)}
    family, task = parse_head_name(hints.head)
    is_oriented = (task or context.metadata.task) == ORIENTED_TASK
    if ranks == {3} and _is_yolox_layout(layout):
        return Mismatch("the output has YOLOX's layout, which is a flat head")
    anchors_per_cell = len(hints.anchors or ()) // 2 // len(layout.strides)
    all_candidates = enumerate_decodings(
        layout, anchors_per_cell or _DEFAULT_ANCHORS_PER_CELL, hints.num_classes, is_oriented
    )
    if not (candidates := [x for x in all_candidates if _satisfies_hints(x, hints)]):
        widths = [segment.width for segment in layout.segments]
        return Mismatch(
            f"no known decoding matches the options and channel groups of widths {widths} "
            f"at strides {list(layout.strides)}"
        )
    if not family and ranks == {5} and not layout.segments[0].is_bounded:
        family = _infer_gridless_family(candidates, hints)
    if family and not (candidates := _filter_by_family(candidates, family, task)):
        raise PraeError(
            f"--head {hints.head} contradicts the model, whose boxes are not decoded; "
            "omit the option"
        )
    if hints.background:
        candidates = [replace(x, background=hints.background) for x in candidates]
    decodings = _resolve_anchors(list(dict.fromkeys(candidates)), hints)
    if len(decodings) > 1:
        raise AmbiguousHeadError(
            f"the model's boxes are not decoded, and {len(decodings)} decodings match its outputs",
            choices=[replace(hints, decoding=decoding) for decoding in decodings],
        )
    return _apply_decoding(context, decodings[0], family)


def _apply_decoding(
    context: RecognitionContext, decoding: Decoding, family: Family | None
) -> HeadAnalysis:
    subgraph = context.subgraph
    attached = context.adapter.lower_decoding(decoding, subgraph.outputs)
    reasons = [f"The outputs are not decoded, and are interpreted as {decoding}."]
    match = match_raw_head(subgraph, attached) if context.hints.fuse_head else None
    if match and match.is_exact:
        attached = match.raw
        reasons.append(match.reason)
    size = decoding.keypoint_size
    return HeadAnalysis(
        attached.head,
        attached.tensors,
        family.name if family else decoding.coding,
        fused=bool(match and match.is_exact),
        task=ORIENTED_TASK if decoding.angle else "pose" if size else "detect",
        keypoint_shape=(decoding.num_extras // size, size) if size else None,
        decoding=decoding,
        preprocessing=_get_preprocessing(decoding, family),
        reasons=reasons,
    )


def _get_preprocessing(decoding: Decoding, family: Family | None) -> Preprocessing | None:
    """Return the preprocessing that all published models with this head share, if any."""
    if decoding.coding == "blazeface" and decoding.num_extras == 2 * _BLAZEFACE_KEYPOINT_COUNT:
        return Preprocessing(mean=(127.5,) * 3, std=(127.5,) * 3)
    return family.preprocessing if family and decoding.bins in (1, YOLOV8_BINS) else None


def _is_yolox_layout(layout: OutputLayout) -> bool:
    """Whether one output has boxes, objectness and classes, each from a separate convolution."""
    widths = [segment.width for segment in layout.segments]
    return (
        len({segment.location.outputs for segment in layout.segments}) == 1
        and set(layout.rows_per_cell) == {1}
        and widths[:2] == [4, 1]
        and len(widths) > 2
    )


def _satisfies_hints(decoding: Decoding, hints: HeadHints) -> bool:
    return (
        hints.num_classes in (None, decoding.num_classes)
        and hints.activation in (None, decoding.activation)
        and (not hints.background or decoding.background in ("none", hints.background))
        # Extras that are neither keypoints nor an angle require an explicit `num_classes`.
        and bool(
            hints.num_classes or decoding.keypoint_size or decoding.angle or not decoding.extras
        )
    )


def _infer_gridless_family(candidates: Sequence[Decoding], hints: HeadHints) -> Family | None:
    """Only YOLOv7 and the face-detection forks of YOLOv5 output [B,anchors,H,W,C] logits."""
    if not hints.num_classes and any(candidate.keypoint_size for candidate in candidates):
        return None
    family = find_families(grid_coding="yolov5")[-1]
    matches = _filter_by_family(candidates, family, None)
    return family if matches and all(match.num_classes > 1 for match in matches) else None


def _filter_by_family(
    candidates: Sequence[Decoding], family: Family, task: str | None
) -> list[Decoding]:
    matches = [
        replace(candidate, scores=candidate.objectness or candidate.scores, objectness=None)
        if family.scores_one_class_by_objectness and candidate.num_classes == 1
        else candidate
        for candidate in candidates
        if candidate.coding == family.grid_coding
        and candidate.cell_offset == family.cell_offset
        and bool(candidate.objectness) == family.objectness
        and not candidate.in_pixels
        and bool(candidate.keypoint_size) == (task == "pose")
    ]
    return [match for match in matches if match.bins == YOLOV8_BINS] or matches


def _resolve_anchors(candidates: Sequence[Decoding], hints: HeadHints) -> list[Decoding]:
    """Replace the placeholder anchors. Images cannot determine them, so `hints` must."""
    anchor_based = [x for x in candidates if x.coding in ANCHOR_CODINGS]
    anchor_free = [x for x in candidates if x.coding not in ANCHOR_CODINGS]
    value_count = 2 * sum(anchor_based[0].anchor_counts) if anchor_based else 0
    anchor_example = {"--anchors W,H,...": replace(hints, anchors=(1.0,) * value_count)}
    if hints.anchors is None and anchor_free:
        decodings = [_validate_with_anchors(x, x.anchors) for x in anchor_free]
        if not any(
            x.objectness or (x.background != "none" and x.activation == "none")
            for x in anchor_based
        ):
            return decodings
        if any(decoding.bins > 1 for decoding in decodings):
            raise AmbiguousHeadError(
                "the model's boxes are not decoded, and may have anchors",
                choices=[replace(hints, decoding=decoding) for decoding in decodings],
                examples={"--head yolov8": replace(hints, head="yolov8")} | anchor_example,
            )
    if not anchor_based:
        raise PraeError("the model's head has no anchors; omit --anchors")
    decodings = []
    for candidate in anchor_based:
        values, counts = hints.anchors or (), candidate.anchor_counts
        if candidate.coding == "ssd" and len(values) == sum(counts):  # Square priors.
            values = tuple(side for side in values for _ in range(2))
        if anchors := group_anchors_by_level(values, candidate.strides, counts):
            decodings.append(_validate_with_anchors(candidate, anchors))
    if not decodings:
        cause = format_missing_anchors(value_count, hints)
        cause += f", such as YOLOv5's {_COCO_ANCHORS} on COCO" * (value_count == 18)
        if hints.anchors:
            raise PraeError(cause)
        raise AmbiguousHeadError(cause, examples=anchor_example)
    return decodings


def _validate_with_anchors(
    candidate: Decoding, anchors: Sequence[Sequence[tuple[float, float]]]
) -> Decoding:
    """Return `candidate` with `anchors`, checked against the same ranges as a head file."""
    return convert_document(asdict(candidate) | {"anchors": anchors}, Decoding)

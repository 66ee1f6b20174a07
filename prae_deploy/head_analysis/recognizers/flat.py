"""Recognizes a flat head, whose tensors have one row per anchor, and fuses its decoding."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import onnx_ir as ir

from ...errors import PraeError
from ...spec.metadata import ORIENTED_TASK
from ..analysis import HeadAnalysis
from ..errors import (
    Mismatch,
    UnrecognizedHeadError,
    make_ambiguous_background_error,
    make_final_outputs_error,
)
from ..families import FAMILIES, find_families
from ..formatting import format_count, format_shapes
from ..grids import get_stride
from ..probing.decode_subgraph import DecodeSubgraph
from ..probing.quantization import has_score_precision_loss, is_quantized
from .family_selection import select_family
from .interface import RecognitionContext
from .output_selection import select_head_outputs
from .probe_results import ProbeResults
from .raw_head import RawHeadMatch

_SHARED_SCALE_CAUSE = (
    "the model is quantized with one scale for boxes and scores, which destroys the scores"
)
_SHARED_SCALE_REMEDY = "leave the head's decoding unquantized"


def recognize_flat(context: RecognitionContext) -> HeadAnalysis | Mismatch:
    """Match graph outputs that have one row per anchor."""
    try:
        return analyze_flat_head(context, context.subgraph.outputs)
    except UnrecognizedHeadError as error:
        return Mismatch(str(error))


def analyze_flat_head(context: RecognitionContext, values: Sequence[ir.Value]) -> HeadAnalysis:
    """Describe the flat head among `values`, which need not be graph outputs.

    Raises:
        UnrecognizedHeadError: `values` contain no flat head.
        PraeError: The head is unsupported, is ambiguous or contradicts the hints.
    """
    subgraph, hints = context.subgraph, context.hints
    outputs = select_head_outputs(context, values)
    results = ProbeResults(subgraph, outputs, hints, context.metadata)
    if results.is_final and hints.head is None:
        raise make_final_outputs_error(hints)
    if results.is_softmax and hints.background is None:
        raise make_ambiguous_background_error(hints)
    if outputs.evaluation_error and has_score_precision_loss(subgraph, outputs):
        raise PraeError(f"{_SHARED_SCALE_CAUSE}; {_SHARED_SCALE_REMEDY}")
    analysis, match = select_family(results, context.adapter)
    family = FAMILIES[analysis.family]
    analysis.fused, notes = _decide_fusion(results, match)
    analysis.reasons[:0] = _list_reasons(results, analysis)
    analysis.notes = notes + _list_assumptions(results, analysis)
    if analysis.fused and match:
        analysis.head, analysis.tensors = match.raw.head, match.raw.tensors
    if match or not family.is_generic:
        analysis.stride = _get_max_stride(subgraph, outputs.values)
    if match and _is_yolo26(results, analysis.family, match):
        analysis.architecture = "yolo26"
    if family.has_fixed_preprocessing:
        analysis.preprocessing = family.preprocessing
    elif match and analysis.head.is_oriented:  # Only Ultralytics has this decoding.
        analysis.preprocessing = FAMILIES["yolov8"].preprocessing
    analysis = _add_task(analysis, results, match)
    if results.explicit_task not in (None, analysis.task):
        raise PraeError(f"--head {hints.head} contradicts the model, whose task is {analysis.task}")
    return analysis


def _is_yolo26(results: ProbeResults, family_name: str, match: RawHeadMatch) -> bool:
    """Of Ultralytics' heads, only YOLO26's regresses its distances without a distribution."""
    subgraph, head = results.subgraph, match.raw.head
    is_end_to_end = results.outputs.is_packed and subgraph.has_op_type(["TopK"], subgraph.outputs)
    is_ultralytics = family_name == "yolov8" or bool(results.metadata.task) or is_end_to_end
    return is_ultralytics and (match.coding, head.bins, head.cell_offset) == ("distances", 1, 0.5)


def _get_max_stride(subgraph: DecodeSubgraph, values: Sequence[ir.Value]) -> int:
    inference = subgraph.shape_inference
    grids = [inference.get_shape(value)[2:] for value in subgraph.find_feature_maps(values)]
    return max((get_stride(inference.size, grid) for grid in grids), default=1)


def _decide_fusion(results: ProbeResults, match: RawHeadMatch | None) -> tuple[bool, list[str]]:
    """Return whether to cut the graph at its last convolutions, and the notes for the user."""
    subgraph, outputs, fuse_head = results.subgraph, results.outputs, results.hints.fuse_head
    if has_score_precision_loss(subgraph, outputs):
        if match and fuse_head:
            return True, [f"{_SHARED_SCALE_CAUSE.capitalize()}; decoding now starts before that."]
        remedy = "omit --no-fuse-head" if match else _SHARED_SCALE_REMEDY
        raise PraeError(f"{_SHARED_SCALE_CAUSE}; {remedy}")
    if not fuse_head:
        return False, []
    if outputs.evaluation_error:
        cause = f"it cannot be evaluated, because of {outputs.evaluation_error}"
    elif not match:
        cause = "it matches no fusable decoding"
    elif not match.is_exact:
        cause = (
            f"exact decoding would move boxes by up to {match.box_error:.2g} pixels "
            f"and scores by up to {match.score_error:.2g}"
        )
    elif is_quantized(subgraph, outputs):
        cause = "it is quantized"
    else:
        return True, []
    return False, [f"The graph's own decoding is kept: {cause}."]


def _list_reasons(results: ProbeResults, analysis: HeadAnalysis) -> list[str]:
    outputs, head, inference = results.outputs, analysis.head, results.subgraph.shape_inference
    height, width = inference.size
    tensors = [f"{x.name} {format_shapes([inference.get_shape(x)])}" for x in outputs.values]
    if results.hints.activation:
        score_kind = "logits, as specified"
    else:
        score_kind = "assumed to be probabilities" if outputs.evaluation_error else "within 0 to 1"
    objectness = ", after an objectness channel" if head.has_objectness else ""
    return [
        f"At {height}×{width}, the head is {' and '.join(tensors)}.",
        results.box_format.reason,
        f"The scores of {format_count(head.num_classes, 'class')} are {score_kind}{objectness}.",
    ]


def _list_assumptions(results: ProbeResults, analysis: HeadAnalysis) -> list[str]:
    family, num_classes = FAMILIES[analysis.family], analysis.head.num_classes
    notes = ["--anchors is not used: the graph has its own."] if results.hints.anchors else []
    if family.is_generic and not results.is_probed:
        notes.append(
            f"The output {results.outputs.boxes.value.name!r} is assumed to hold the boxes, and "
            f"the scores to be of {format_count(num_classes, 'class')}."
        )
    if results.hints.head or num_classes != 1:
        return notes
    return notes + [
        f"With one class, {family.name} and {other.name} have the same graph. Scores are assumed "
        f"to be objectness × class; for objectness alone, pass --head {other.name}."
        for other in find_families(
            grid_coding=family.grid_coding, scores_one_class_by_objectness=True
        )
        if other != family
    ]


def _add_task(
    analysis: HeadAnalysis, results: ProbeResults, match: RawHeadMatch | None
) -> HeadAnalysis:
    """Return `analysis` with the task that its extras imply."""
    count, prototypes = analysis.head.num_extras, results.prototypes
    declared_shape, reasons = results.metadata.keypoint_shape, list(analysis.reasons)
    if not count:
        return analysis
    if analysis.head.is_oriented:
        reasons.append("The channel after the classes is the angle of an oriented box.")
        return replace(analysis, task=ORIENTED_TASK, reasons=reasons)
    if prototypes and results.subgraph.shape_inference.get_shape(prototypes)[1] == count:
        reasons.append(f"{count} extras are the coefficients of the output {prototypes.name!r}.")
        return replace(analysis, task="segment", prototypes=prototypes, reasons=reasons)
    if match and (size := match.raw.head.keypoint_size):
        reasons.append(f"{count} extras decode as {count // size} keypoints.")
    elif declared_shape and prod(declared_shape) == count and declared_shape[1] in (2, 3):
        size = declared_shape[1]
        reasons.append(f"The metadata declares {count} extras as {count // size} keypoints.")
    elif results.explicit_task == "pose" and (count % 3 == 0 or count % 2 == 0):
        size = 2 if count % 3 else 3
    else:
        note = f"Each detection has {format_count(count, 'extra channel')}."
        return replace(analysis, notes=[*analysis.notes, note])
    return replace(analysis, task="pose", keypoint_shape=(count // size, size), reasons=reasons)

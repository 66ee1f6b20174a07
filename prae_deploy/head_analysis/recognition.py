"""Recognizes a detector's head by what its graph computes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ..errors import PraeError
from ..graph.traversal import find_upstream_values
from ..spec.letterbox import Size
from ..spec.settings import HeadHints
from .adapters import HeadAdapter
from .advice import add_advice
from .analysis import HeadAnalysis
from .errors import AmbiguousHeadError, Mismatch, UnrecognizedHeadError
from .exporter_metadata import ExporterMetadata
from .families import ROWS_FAMILY, parse_head_name
from .formatting import format_count, format_shapes
from .grids import find_square_size
from .input_size import (
    RESIZED_INPUT_MESSAGE,
    find_input_resize,
    free_placeholder_size,
    remove_input_resize,
)
from .preprocessing import add_preprocessing
from .probing.decode_subgraph import NMS_OP_TYPES, DecodeSubgraph
from .probing.masks import is_mask, is_segmentation_map
from .probing.shape_inference import (
    EvaluationError,
    ShapeInference,
    find_image_input,
    get_input_size,
    is_dynamic,
    make_neutral_input,
)
from .recognizers import centernet, final, flat, queries, suppression, undecoded
from .recognizers.interface import RecognitionContext, Recognizer

RECOGNIZERS: dict[str, Recognizer] = {
    "head file": undecoded.recognize_explicit_decoding,
    "final rows": final.recognize_rows,
    "TensorFlow": final.recognize_tensorflow,
    "NMS": suppression.recognize_before_nms,
    "CenterNet": centernet.recognize_centernet,
    "undecoded grids": undecoded.recognize_undecoded,
    "DETR queries": queries.recognize_queries,
    "TopK": suppression.recognize_before_top_k,
    "ArgMax": suppression.recognize_before_argmax,
    "flat head": flat.recognize_flat,
}
"""By the name that an error shows, in the order in which they are tried."""

_DEFAULT_SIZE = (640, 640)
# Small, so that probing is fast; not square, so that x and y differ; a multiple of any stride.
_PROBE_SIZE = (256, 384)
_PROBE_BATCH_SIZE = 2
_RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")


def analyze_head(model: ir.Model, hints: HeadHints, has_scale: bool = False) -> HeadAnalysis:
    """Describe the head of `model`. Only its decode subgraph is executed.

    Args:
        model: A topologically sorted model. Mutated: its functions are inlined, its input may
            get the size that its network runs at, and nodes may be appended. It keeps its outputs.
        hints: The user's head options.
        has_scale: Whether the user specified the pixel scale, so that errors do not ask for it.

    Raises:
        AmbiguousHeadError: Several head configurations match. The message lists their options.
        UnrecognizedHeadError: No recognizer matches. The message lists each one's reason.
        PraeError: The head is unsupported, or contradicts `hints`.
    """
    if not model.graph.outputs:
        raise PraeError("the model has no outputs")
    family, _ = parse_head_name(hints.head)
    InlinePass()(model)
    free_placeholder_size(model.graph)
    metadata = ExporterMetadata.from_properties(model.metadata_props)
    size = get_input_size(model.graph, metadata.image_size or _infer_default_size(model.graph))
    subgraph, resize_mode = _create_decode_subgraph(model, size), None
    if resize := find_input_resize(model, subgraph):
        # Such rows may be scaled to the declared size by constants, which no probe verifies.
        if family == ROWS_FAMILY and not is_dynamic(model.graph, batch=False):
            raise PraeError(RESIZED_INPUT_MESSAGE)
        try:
            resize_mode = remove_input_resize(model, subgraph, resize)
        except PraeError:
            if not final.has_tensorflow_outputs(model.graph):  # Their boxes hold at any size.
                raise
        else:
            size = get_input_size(model.graph, size)
            subgraph = _create_decode_subgraph(model, size)
    adapter = HeadAdapter(subgraph.shape_inference)

    def analyze_with_hints(hints: HeadHints) -> HeadAnalysis:
        return _analyze_subgraph(
            RecognitionContext(subgraph, adapter, hints, metadata), size, resize_mode
        )

    try:
        return analyze_with_hints(hints)
    except AmbiguousHeadError as error:
        can_run_images = _can_run_images(subgraph)
        raise add_advice(error, hints, analyze_with_hints, has_scale, can_run_images) from None


def _analyze_subgraph(
    context: RecognitionContext, size: Size, resize_mode: str | None
) -> HeadAnalysis:
    """`resize_mode` is that of the Resize node that was removed from the input, if any."""
    subgraph, inference = context.subgraph, context.subgraph.shape_inference
    try:
        analysis = _run_recognizers(context)
    except EvaluationError as error:
        raise PraeError(f"the model's head cannot be evaluated, because of {error}") from error
    side_outputs, removed_outputs = _split_other_outputs(subgraph, analysis)
    analysis = replace(
        analysis,
        tensors=context.adapter.unify_dtypes(analysis.tensors),
        side_outputs=tuple(side_outputs),
        can_run_images=_can_run_images(subgraph),
        image_size=size,
        stride=round(max(analysis.stride, *(level.stride for level in analysis.head.levels))),
        hints=context.hints,
        auxiliary_inputs={
            value: make_neutral_input(value, inference)
            for value in subgraph.find_inputs(subgraph.outputs)
            if inference.image and len(inference.get_shape(value)) < 3
        },
    )
    analysis.notes += _iter_input_notes(subgraph, analysis)
    if resize_mode:
        analysis.notes.append(
            f"The model's own Resize node is removed, so its input is {size[0]}×{size[1]}."
        )
    for verb, values in {"kept": side_outputs, "removed": removed_outputs}.items():
        if names := ", ".join(repr(value.name) for value in values):
            analysis.notes.append(f"Outputs that are not part of the head are {verb}: {names}.")
    return _add_class_names(add_preprocessing(analysis, context, resize_mode), context.metadata)


def _can_run_images(subgraph: DecodeSubgraph) -> bool:
    """An NMS node may be of any domain, since it is replaced. Small inputs get defaults."""
    inference = subgraph.shape_inference
    inputs = [value for value in inference.graph.inputs if not inference.is_constant(value)]
    return [x for x in inputs if len(inference.get_shape(x)) >= 3] == [inference.image] and all(
        node.domain in _RUNTIME_DOMAINS or node.op_type in NMS_OP_TYPES for node in inference.graph
    )


def _run_recognizers(context: RecognitionContext) -> HeadAnalysis:
    failures = []
    for name, recognize in RECOGNIZERS.items():
        result = recognize(context)
        if not isinstance(result, Mismatch):
            return result
        failures.append(f"{name} ({result.reason})")
    subgraph = context.subgraph
    shapes = format_shapes([subgraph.shape_inference.get_shape(x) for x in subgraph.outputs])
    raise UnrecognizedHeadError(
        f"outputs of shape {shapes} are not a detector's boxes and class scores in a known layout; "
        "export the model with its box decoding, or describe that in a head file (docs/heads.md). "
        f"Recognizers tried: {'; '.join(failures)}"
    )


def _infer_default_size(graph: ir.Graph) -> Size:
    """Without an image input, the anchor count may still identify a square input size."""
    inputs = [] if find_image_input(graph) else graph.inputs
    dims = [dim for x in inputs for dim in x.shape or () if isinstance(dim, int) and dim > 0]
    anchor_count = max(dims, default=0)
    return find_square_size(anchor_count) or find_square_size(anchor_count / 3) or _DEFAULT_SIZE


def _create_decode_subgraph(model: ir.Model, size: Size) -> DecodeSubgraph:
    """Use the probe size if the model accepts it. Some static models declare dynamic axes."""
    if is_dynamic(model.graph):
        subgraph = DecodeSubgraph(ShapeInference(model, _PROBE_BATCH_SIZE, _PROBE_SIZE))
        selection_op_types = [*NMS_OP_TYPES, "MaxPool", "TopK"]
        outputs = [x for x in subgraph.outputs if not subgraph.has_op_type(selection_op_types, [x])]
        batch_shape = (subgraph.shape_inference.batch,)
        with suppress(EvaluationError):
            if all(array.shape[:1] == batch_shape for array in subgraph.zero_probe(outputs)):
                return subgraph
    return DecodeSubgraph(ShapeInference(model, 1, size))


def _iter_input_notes(subgraph: DecodeSubgraph, analysis: HeadAnalysis) -> Iterator[str]:
    """Describe auxiliary inputs, such as the scale factor of PaddleDetection's exports."""
    inference, used_inputs = subgraph.shape_inference, subgraph.find_inputs(analysis.tensors)
    for value in subgraph.find_inputs(subgraph.outputs):
        if value not in used_inputs and value is not inference.image:
            yield f"The input {value.name!r} no longer changes the detections."
        elif len(inference.get_shape(value)) < 3:
            yield f"The input {value.name!r} is optional: without it, boxes are not rescaled."
    if inference.image is None and analysis.head.box_coding.is_grid_based:
        height, width = inference.size
        yield f"The model has no image input, so a size of {height}×{width} is assumed."


def _split_other_outputs(
    subgraph: DecodeSubgraph, analysis: HeadAnalysis
) -> tuple[list[ir.Value], list[ir.Value]]:
    """Of the outputs that share no layer with the head, return the masks and the other floats."""
    inference, retained = (
        subgraph.shape_inference,
        [*analysis.tensors, *filter(None, [analysis.prototypes])],
    )
    used_values = find_upstream_values(retained, subgraph.is_source)
    head_layers = set(subgraph.find_boundary(retained))
    others = [
        value
        for value in subgraph.outputs
        if value not in used_values and head_layers.isdisjoint(subgraph.find_boundary([value]))
    ]
    # Maps on several grids are the levels of an auxiliary head.
    shapes = [inference.get_shape(value) for value in others if not is_mask(subgraph, value)]
    is_one_grid = len({shape[2:] for shape in shapes if len(shape) == 4}) == 1
    masks = [
        value
        for value in others
        if is_mask(subgraph, value) or (is_one_grid and is_segmentation_map(subgraph, value))
    ]
    return masks, [value for value in others if value not in masks and inference.is_float(value)]


def _add_class_names(analysis: HeadAnalysis, metadata: ExporterMetadata) -> HeadAnalysis:
    names, num_classes = metadata.names, analysis.head.num_classes
    background = analysis.hints.background
    if names_by_index := metadata.names_by_index:
        indices = range(background == "first", (background == "first") + num_classes)
        return replace(analysis, names=tuple(names_by_index.get(n, str(n)) for n in indices))
    if len(names) == num_classes + 1 and background in ("first", "last"):
        names = names[1:] if background == "first" else names[:-1]
    if len(names) in (0, num_classes):
        return replace(analysis, names=names)
    note = (
        f"The metadata names {format_count(len(names), 'class')} but the head has {num_classes}, "
        "so the names are not used."
    )
    return replace(analysis, notes=[*analysis.notes, note])

"""Preparing a fused model for frames of one size, and for a largest batch."""

import logging
from dataclasses import replace

import onnx
import onnx_ir as ir

from ..errors import PraeError
from ..graph import io
from ..graph.passes.sparse import is_sparse
from ..graph.passes.targets import INLINED_KEY, lower_custom_ops
from ..graph.pipeline import add_postprocessing
from ..head_analysis.input_shape import resolve_rect, set_batch
from ..head_analysis.loader import open_model, remove_input_conversion
from ..head_analysis.resizing import resize_network
from ..spec.letterbox import Size
from ..spec.metadata import ModelMetadata
from ..spec.nodes import DOMAIN
from ..spec.settings import Batch, InputOptions, Options, Target

log = logging.getLogger(__name__)


def prepare_for_frames(
    source: io.ModelSource, frame_size: Size | None = None, max_batch: int | None = None
) -> onnx.ModelProto:
    """Return a copy of a fused model, for the same target, that suits a camera and a server.

    Args:
        source: A fused model.
        frame_size: The height and width of the frames. With `rect`, the network gets the smallest
            input that holds such a frame, which is the one that `Detector` would use. A model with
            `pixels` then takes only that size.
        max_batch: The most images in a call. Any other fixed batch becomes dynamic, or 1.

    Raises:
        PraeError: The model is not fused, or a node prevents the change.
    """
    fused = io.read_proto(source)
    metadata = io.read_metadata(fused, source)
    batch = _choose_batch(fused, metadata, max_batch)
    if batch and metadata.spec.tiles:
        raise PraeError(f"max_batch cannot be {max_batch}: a tiled model takes one frame in a call")
    if frame_size and not (metadata.rect_stride or metadata.outputs.pixels):
        log.warning(f"The model was appended without rect, so it takes {metadata.input_format}.")
        frame_size = None
    if batch is None and frame_size in (None, metadata.outputs.frame_size):
        return fused

    model = remove_input_conversion(open_model(fused))
    set_batch(model, batch)
    metadata = model.metadata
    if frame_size and metadata.outputs.pixels:
        metadata = replace(metadata, outputs=replace(metadata.outputs, frame_size=frame_size))
    if frame_size and metadata.rect_stride:
        metadata = _fix_input_size(model.network, metadata, frame_size)
    elif metadata.rect_stride:
        # The operands for the new batch hold for one size only, so `rect` is applied again.
        model.metadata = replace(metadata, rect_stride=0)
        options = Options(image=InputOptions(rect=True), outputs=metadata.outputs)
        metadata = resolve_rect(model, options)
    add_postprocessing(model.network, model.heads, model.prototypes, metadata)
    lower_custom_ops(model.network, _get_target(fused), sparse=is_sparse(fused))
    return ir.to_proto(model.network)


def _choose_batch(
    fused: onnx.ModelProto, metadata: ModelMetadata, max_batch: int | None
) -> Batch | None:
    """None if the model's own batch will do."""
    for value in fused.graph.input:
        if value.name == metadata.input:
            fixed_batch = value.type.tensor_type.shape.dim[0].dim_value
            if fixed_batch > 0 and max_batch not in (None, fixed_batch):
                return 1 if max_batch == 1 else "dynamic"
    return None


def _fix_input_size(network: ir.Model, metadata: ModelMetadata, frame_size: Size) -> ModelMetadata:
    """Resize `network` in place for frames of `frame_size`, and return its new metadata."""
    size = metadata.get_transform(frame_size).input_size
    resize_network(network, metadata.preprocessing.size, new_size=size)
    if metadata.outputs.pixels:
        return metadata
    preprocessing = replace(metadata.preprocessing, size=size)
    return replace(metadata, preprocessing=preprocessing, rect_stride=0)


def _get_target(fused: onnx.ModelProto) -> Target:
    if any(entry.key == INLINED_KEY for entry in fused.metadata_props):
        return "portable"
    return "any" if any(function.domain == DOMAIN for function in fused.functions) else "tensorrt"

"""The options that change the shape of a loaded model's input: `batch` and `rect`."""

from dataclasses import replace

import onnx_ir as ir

from ..errors import PraeError
from ..spec.metadata import ModelMetadata
from ..spec.settings import Batch, Options, OutputOptions
from .head_file import apply_head_file
from .loader import LoadedModel
from .resizing import ResizeError, check_resizable_head, get_declared_dimensions, resize_network

_ATTENTION_OPERATORS = {"MatMul", "Attention"}


def set_batch(model: LoadedModel, batch: Batch | None) -> None:
    """Give the network's input the batch `batch`; None keeps it. Mutates `model.network`.

    Raises:
        PraeError: A node needs the exported batch, or combines the images of a batch.
    """
    if batch is None:
        return
    try:
        declared, *_ = get_declared_dimensions(model.network)
        if declared is None and batch != "dynamic":
            for value in (model.image, *model.network.graph.outputs):
                if value.shape:
                    value.shape = ir.Shape([batch, *list(value.shape)[1:]])
        elif declared not in (None, batch):
            size = model.metadata.preprocessing.size
            resize_network(model.network, size, batch=batch, verify=True)
    except ResizeError as error:
        raise PraeError(f"batch cannot be {batch}: {error}; export the model with it") from error


def resolve_rect(model: LoadedModel, options: Options) -> ModelMetadata:
    """Apply the option `rect` to an unfused model. Mutates `model.network` if it is on.

    It is on by default at the `deploy` preset, for a model that supports it.

    Returns:
        `model.metadata`, with `rect_stride` set if `rect` is on.

    Raises:
        PraeError: The user set `rect`, and the model does not support it.
    """
    rect = apply_head_file(options).image.rect
    if not (options.settings.preset == "deploy" if rect is None else rect):
        return model.metadata
    try:
        return replace(model.metadata, rect_stride=enable_rect(model, options.outputs))
    except ResizeError as error:
        if "rect" in options.explicit_names:
            raise PraeError(f"rect is not supported by this model: {error}") from error
        return model.metadata


def enable_rect(model: LoadedModel, outputs: OutputOptions) -> int:
    """Make the network run at any multiple of its stride. Mutates `model.network`.

    A float input keeps its declared shape, which clients read. So do the masks.

    Args:
        model: A single detector, without any conversion of its input.
        outputs: The options that it is fused with.

    Returns:
        The number that the sides of its input are rounded up to a multiple of.

    Raises:
        ResizeError: The model does not support `rect`. It is then not modified.
    """
    batch, *declared_size = get_declared_dimensions(model.network)
    preprocessing = model.metadata.preprocessing
    if preprocessing.resize == "stretch":
        raise ResizeError("its input is stretched, so it has no padding")
    if declared_size != [None, None]:
        is_resampled = preprocessing.resize == "corner" or batch is None
        if outputs.packed and not outputs.pixels and is_resampled:
            raise ResizeError("with packed, the graph resamples its input to one size")
        check_resizable_head(model.head)
    side_outputs = [x for x in model.network.graph.outputs if x.name in model.metadata.side_outputs]
    values = [model.image, *filter(None, [model.prototypes]), *side_outputs]
    declared_shapes = [value.shape for value in values]
    # Images of different shapes cannot share a batch, so a fixed one could not be filled.
    frees_batch = batch not in (None, 1) and not outputs.pixels
    stride = resize_network(
        model.network,
        preprocessing.size,
        batch="dynamic" if frees_batch else None,
        new_size="dynamic",
    )
    # Attention also reads the padding, and loses AP with the least of it. At twice the stride, the
    # cells of the coarsest map also lie where they do in the centered full-size input.
    if any(node.op_type in _ATTENTION_OPERATORS for node in model.network.graph):
        stride *= 2
    if not outputs.pixels:
        for value, shape in zip(values, declared_shapes, strict=True):
            value.shape = shape
    elif outputs.frame_size:
        transform = replace(model.metadata, rect_stride=stride).get_transform(outputs.frame_size)
        resize_network(model.network, preprocessing.size, new_size=transform.input_size)
    return stride

"""Adding a raw frame input, which the graph preprocesses as `runtime/preprocessing.py` does."""

import numpy as np
import onnx_ir as ir

from ...errors import PraeError
from ...spec.letterbox import Size, compute_letterbox, compute_rect_size
from ...spec.metadata import METADATA_KEY, PAD_VALUE, ModelMetadata, parse_metadata
from ..builder import FLOAT, INT64, GraphBuilder, Tensor
from ..colors import convert_colors, convert_to_input_layout, remove_normalization

NETWORK_INPUT = "prae/preprocessed_frames"
"""The name of the value that takes the place of the network's own input."""


def add_frame_input(
    builder: GraphBuilder, metadata: ModelMetadata, image: ir.Value
) -> tuple[Tensor, Tensor]:
    """Replace the graph input `image` with uint8 NHWC frames. Mutates the graph of `builder`.

    Requires `metadata.outputs.pixels`. Ensures that the new input has the name of `image`, and that
    one Cast is its only consumer.

    Returns:
        The height and width of the frames, and those of the network's input, as float32 [2].
    """
    preprocessing, batch = metadata.preprocessing, image.shape[0] if image.shape else None
    shape = ir.Shape([batch, *(metadata.outputs.frame_size or ("frame_height", "frame_width")), 3])
    frames = ir.Value(name=image.name, type=ir.TensorType(ir.DataType.UINT8), shape=shape)
    pixels = builder.to_tensor(frames).cast(ir.DataType.UINT8)  # See `set_resize_dtype`.
    frame_shape = builder.Shape(pixels)
    frame_size, input_size = _add_sizes(frame_shape, metadata)
    size, offset = (
        x.cast(INT64)
        for x in compute_letterbox(builder, frame_size, input_size, preprocessing.resize)
    )

    # At an odd integer ratio, such as 1920 to 640, each sample is one pixel: a strided Slice.
    ratio = frame_size.cast(INT64) / size
    is_odd = builder.Equal((ratio / 2 * 2 + 1) * size, frame_size.cast(INT64))
    step = builder.Where(is_odd, ratio, 1)
    pixels = builder.Slice(pixels, step / 2, frame_size.cast(INT64), [1, 2], step)
    pixels = builder.resize(pixels, builder.Concat(frame_shape.slice(0, 0, 1), size, [3], axis=0))
    pixels = builder.Transpose(pixels, perm=[0, 3, 1, 2])
    unnormalized = remove_normalization(preprocessing)
    pixels = convert_colors(pixels, metadata.input_format, unnormalized)
    pads = builder.Concat([0, 0], offset, [0, 0], input_size.cast(INT64) - size - offset, axis=0)
    pixels = builder.Pad(pixels, pads, float(PAD_VALUE))
    if static_size := _get_static_input_size(metadata):  # It lets runtimes plan their memory.
        pixels = pixels.reshape(
            batch if isinstance(batch, int) else -1, preprocessing.channels, *static_size
        )
    pixels = convert_colors(pixels, unnormalized, preprocessing)
    pixels = convert_to_input_layout(pixels, preprocessing, image.dtype)
    pixels.value.name = NETWORK_INPUT
    pixels.value.type, pixels.value.shape = image.type, image.shape
    image.replace_all_uses_with(pixels.value)
    builder.graph.inputs[builder.graph.inputs.index(image)] = frames
    builder.graph.sort()
    return frame_size, input_size


def _get_static_input_size(metadata: ModelMetadata) -> Size | None:
    """None if the size of the network's input depends on that of the frames."""
    if frame_size := metadata.outputs.frame_size:
        return metadata.get_transform(frame_size).input_size
    return None if metadata.rect_stride else metadata.preprocessing.size


def _add_sizes(frame_shape: Tensor, metadata: ModelMetadata) -> tuple[Tensor, Tensor]:
    """The sizes of the frames and of the network's input, as constants where they are fixed."""
    builder, frame_size = frame_shape.builder, frame_shape.slice(0, 1, 3).cast(FLOAT)
    if metadata.outputs.frame_size:
        frame_size = builder.to_tensor(np.array(metadata.outputs.frame_size, float))
    if static_size := _get_static_input_size(metadata):
        return frame_size, builder.to_tensor(np.array(static_size, float))
    max_size = builder.to_tensor(np.array(metadata.preprocessing.size, float))
    return frame_size, compute_rect_size(builder, frame_size, max_size, metadata.rect_stride)


def set_resize_dtype(model: ir.Model, dtype: ir.DataType) -> None:
    """Resize frames in `dtype`. A CPU is fastest on uint8, but TensorRT can only cast it.

    Mutates the Cast that reads the frames, or inserts one if a graph optimizer removed it.
    Changes nothing unless the model's metadata declares a frame input.

    Raises:
        PraeError: The metadata declares a frame input, and the graph has no uint8 input.
    """
    graph, text = model.graph, model.metadata_props.get(METADATA_KEY)
    if text is None or not parse_metadata(text, "the model").outputs.pixels:
        return
    frames = next((value for value in graph.inputs if value.dtype == ir.DataType.UINT8), None)
    if frames is None:
        raise PraeError(
            "the model's metadata declares frames as its input, but no input is uint8; "
            "append to the original detector again"
        )
    if casts := [node for node in frames.consumers() if node.op_type == "Cast"]:
        for cast in casts:
            cast.attributes["to"] = ir.AttrInt64("to", int(dtype))
        return
    uses, pixels = list(frames.uses()), GraphBuilder(graph).to_tensor(frames).cast(dtype)
    for consumer, index in uses:
        consumer.replace_input_with(index, pixels.value)
    graph.sort()

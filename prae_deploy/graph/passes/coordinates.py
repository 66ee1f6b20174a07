"""Mapping detections from network pixels to image pixels, inside the graph."""

import onnx_ir as ir

from ...spec.letterbox import compute_letterbox, make_transform
from ...spec.metadata import ModelMetadata
from ...spec.nodes import IMAGE_SIZES, PaddedDetections
from ..builder import FLOAT, INT32, GraphBuilder, Tensor
from .frames import add_frame_input
from .inputs import add_input


def add_coordinate_mapping(
    builder: GraphBuilder, rows: PaddedDetections, metadata: ModelMetadata, image: ir.Value
) -> PaddedDetections:
    """Map `rows` to image pixels. Mutates the graph of `builder`.

    With `metadata.outputs.pixels`, frames replace the graph input `image`. Otherwise an input of
    image sizes is added.

    Returns:
        The mapped rows. Only boxes are clipped to the image. Unused rows stay zero.
    """
    if metadata.outputs.pixels:
        image_size, input_size = add_frame_input(builder, metadata, image)
        network_size = builder.take(input_size, [1, 0], -1)
    else:
        axes = [2, 1] if metadata.input_format.channels_last else [3, 2]
        network_size = builder.Gather(builder.Shape(image), axes).cast(FLOAT)
        batch = image.shape[0] if image.shape else None
        image_size = add_input(builder, IMAGE_SIZES, INT32, [batch, 2]).cast(FLOAT).unsqueeze(1)
    original_size = builder.take(image_size, [1, 0], -1)  # Width, then height, as in a box.
    size, offset = compute_letterbox(
        builder, original_size, network_size, metadata.preprocessing.resize
    )
    gain = original_size / size

    def tile_to_box(pair: Tensor) -> Tensor:
        return builder.Gather(pair, [0, 1, 0, 1], axis=-1)

    boxes = (rows.boxes - tile_to_box(offset)) * tile_to_box(gain)
    rows = rows._replace(boxes=builder.Min(builder.Max(boxes, 0.0), tile_to_box(original_size)))
    if not metadata.has_coordinate_extras:
        return rows
    transform = make_transform(gain, builder.Neg(offset * gain), builder)
    extras = metadata.transform_extras(rows.extras, transform, builder)
    return rows._replace(extras=builder.Where((rows.scores > 0.0).unsqueeze(2), extras, 0.0))

"""The input and the metadata that Ultralytics requires of a `packed` model.

Ultralytics feeds letterboxed NCHW RGB of 0 to 1 to every model.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

import onnx_ir as ir

from ...spec.letterbox import BOX_COLUMNS, transform_coordinates
from ...spec.metadata import METADATA_KEY, ModelMetadata
from ...spec.nodes import PaddedDetections
from ..builder import FLOAT, HALF, Dimension, GraphBuilder, Tensor, is_fixed
from ..colors import convert_colors, convert_to_input_layout
from ..resampling import find_image_region, get_image_size, resample_region, restore_feature_map

STRIDE_KEY = "stride"
"""The key in `ir.Model.meta` of the number that a dynamic input size must be a multiple of."""

_DEFAULT_STRIDE = 32
_DESCRIPTIVE_KEYS = {"author", "date", "description", "docs", "license", "version"}
_INHERITED_PREFIX = "source."


def convert_input(
    builder: GraphBuilder,
    rows: PaddedDetections,
    prototypes: ir.Value | None,
    metadata: ModelMetadata,
    image: ir.Value,
) -> tuple[PaddedDetections, ir.Value | None, ModelMetadata]:
    """Replace the graph input `image` by Ultralytics' format, unless it has that format.

    The letterbox is replaced by the network's own resize mode. That does not change an input
    which already has that mode, so a caller may feed either. Mutates the graph of `builder`.

    Returns:
        `rows` and `prototypes` in the pixels of the new input, and the updated `metadata`.
    """
    converted_metadata = replace(metadata, network_input=builder.make_unique_name("network_input"))
    source, target = converted_metadata.input_format, metadata.preprocessing
    dims = list(image.shape or [None] * 4)
    size = dims[1:3] if target.channels_last else dims[2:]
    # Stretching needs a fixed size. Moving the padding is not worth giving up a dynamic one.
    is_resampled = target.resize == "stretch" or (
        target.resize == "corner" and tuple(size) == target.size
    )
    input_size: Sequence[Dimension] = target.size if is_resampled else size
    # Ultralytics 8.4.277 pads less, and ignores the aspect ratio of imgsz, if any input dimension
    # is dynamic. A network of a fixed size must then accept any size.
    accepts_any_size = any(map(is_fixed, input_size)) and not all(
        map(is_fixed, [dims[0], *input_size])
    )
    if accepts_any_size:
        is_resampled, input_size = True, ["input_height", "input_width"]
    if source == target and image.dtype in (FLOAT, HALF) and not is_resampled:
        return rows, prototypes, metadata
    shape = ir.Shape([dims[0], 3, *input_size])
    new_input = ir.Value(name=image.name, type=ir.TensorType(FLOAT), shape=shape)
    pixels = builder.to_tensor(new_input)
    if is_resampled:
        fed_size = get_image_size(pixels)
        region = find_image_region(pixels, replace(source, resize="letterbox"))
        pixels, transform = resample_region(pixels, region, source, target)
        converted_metadata = replace(
            converted_metadata, input_transform_name=transform.value.name or ""
        )
        rows = _transform_rows(rows, transform, metadata)
        if prototypes is not None:
            features, declared_shape = builder.to_tensor(prototypes).cast(FLOAT), prototypes.shape
            prototypes = restore_feature_map(features, transform, target.size, fed_size).value
            prototypes.shape = None if accepts_any_size else declared_shape
    pixels = convert_colors(pixels, source, target)
    network_input = convert_to_input_layout(pixels, target, image.dtype).value
    network_input.name = converted_metadata.network_input
    network_input.type, network_input.shape = image.type, image.shape
    image.replace_all_uses_with(network_input)
    builder.graph.inputs[builder.graph.inputs.index(image)] = new_input
    builder.graph.sort()
    return rows, prototypes, converted_metadata


def has_dynamic_size(image: ir.Value | None) -> bool:
    """Return whether both the height and the width of the NCHW input `image` are dynamic."""
    size = list(image.shape)[2:] if image and image.shape else []
    return not any(map(is_fixed, size))


def write_ultralytics_metadata(
    model: ir.Model, metadata: ModelMetadata, batch: Dimension, is_size_dynamic: bool
) -> None:
    """Write the metadata of an end-to-end Ultralytics export. Mutates `model.metadata_props`.

    Ultralytics sets every key as an attribute of its backend, and selects its decoder by `head`.
    Inherited keys are therefore renamed with a prefix, except for those that only describe.
    """
    properties, size = model.metadata_props, metadata.preprocessing.size
    declared_stride = int(text) if (text := properties.get("stride", "")).isdecimal() else 0
    stride = max(_DEFAULT_STRIDE, declared_stride, model.meta.get(STRIDE_KEY, 0))
    for key in list(properties):
        if key not in _DESCRIPTIVE_KEYS and not key.startswith(METADATA_KEY):
            properties[_INHERITED_PREFIX + key] = properties.pop(key)
    is_batch_fixed = is_fixed(batch)
    entries = {
        "task": metadata.task,
        "end2end": True,
        "batch": batch if is_batch_fixed else 1,
        "imgsz": list(size),
        # Ultralytics rounds imgsz up to a multiple of the stride.
        "stride": stride if is_size_dynamic else gcd(stride, *size),
        "channels": metadata.input_format.channels,
        "args": {"dynamic": is_size_dynamic and not is_batch_fixed},
        "names": {index: metadata.name_of(index) for index in range(metadata.num_classes)},
    }
    entries |= {"kpt_shape": list(metadata.keypoint_shape)} if metadata.keypoint_shape else {}
    properties.update({key: str(value) for key, value in entries.items()})


def _transform_rows(
    rows: PaddedDetections, transform: Tensor, metadata: ModelMetadata
) -> PaddedDetections:
    """Apply `transform` to boxes, keypoints and oriented boxes. Unused rows stay zero."""
    builder, is_used = transform.builder, (rows.scores > 0.0).unsqueeze(2)
    boxes = transform_coordinates(rows.boxes, transform, BOX_COLUMNS, builder)
    rows = rows._replace(boxes=builder.Where(is_used, boxes, 0.0))
    if not metadata.has_coordinate_extras:
        return rows
    extras = metadata.transform_extras(rows.extras, transform, builder)
    return rows._replace(extras=builder.Where(is_used, extras, 0.0))

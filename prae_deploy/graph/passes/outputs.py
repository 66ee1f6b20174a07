"""Setting a fused model's outputs and metadata."""

import onnx_ir as ir

from ...errors import PraeError
from ...spec import nodes
from ...spec.metadata import METADATA_KEY, ModelMetadata, serialize_metadata
from ...spec.nodes import PaddedDetections
from ..builder import FLOAT, INT32, Dimension, GraphBuilder, Operand, Tensor, is_fixed
from .coordinates import add_coordinate_mapping
from .packed import convert_input, has_dynamic_size, write_ultralytics_metadata
from .prune import prune_to_outputs


def set_outputs(
    model: ir.Model,
    builder: GraphBuilder,
    rows: PaddedDetections,
    metadata: ModelMetadata,
    prototypes: ir.Value | None = None,
    member_rows: Operand = None,
) -> None:
    """Replace the model's outputs with `rows`. Mutates `model`.

    Ensures that the outputs have their public names, that unused nodes are removed, and that
    `metadata` is stored. `metadata.outputs` may also replace or add inputs.

    Args:
        model: The model that holds `rows`.
        builder: Of its graph.
        rows: The final detections, in network pixels. With tiles, they are in the frame's.
        metadata: Gives the output options.
        prototypes: The mask prototypes of a segmentation model.
        member_rows: int32 [B, 1]: the highest row count of any member, to detect truncation.

    Raises:
        PraeError: An option needs an image input, or an input has the name of an output.
    """
    image = _find_image_input(model, metadata)
    batch = image.shape[0] if image and image.shape else None
    options, max_detections = metadata.outputs, metadata.settings.max_detections
    row_count = "rows" if metadata.has_dynamic_rows else max_detections
    if options.packed and image is not None and not options.pixels:
        rows, prototypes, metadata = convert_input(builder, rows, prototypes, metadata, image)
        image = _find_image_input(model, metadata)
    if (options.original_coordinates or options.pixels) and not metadata.spec.tiles:
        if image is None:
            raise PraeError("original_coordinates and pixels need a model with an image input")
        rows = add_coordinate_mapping(builder, rows, metadata, image)
    values = []

    def add_output(name: str, operand: Operand, dtype: ir.DataType, *shape: Dimension) -> None:
        values.append(builder.Identity(operand).value)
        values[-1].dtype, values[-1].shape = dtype, ir.Shape([batch, *shape])
        names.append(name)

    names: list[str] = []
    if options.packed:
        packed, extras = _pack_rows(rows, metadata)
        is_size_dynamic = has_dynamic_size(image) and not metadata.input_transform_name
        if is_size_dynamic or is_fixed(batch):
            add_output(nodes.PACKED, packed, FLOAT, row_count, 6 + extras)
        else:
            # Ultralytics 8.4.190 ignores imgsz if this batch dimension has a symbolic name.
            # The Reshape stops shape inference from restoring the name.
            add_output(
                nodes.PACKED,
                packed.reshape(-1, max_detections, 6 + extras),
                FLOAT,
                max_detections,
                6 + extras,
            )
            values[-1].shape = ir.Shape([None, max_detections, 6 + extras])
        rows = rows._replace(extras=None) if extras else rows
        write_ultralytics_metadata(model, metadata, batch, is_size_dynamic)
    else:
        add_output(nodes.COUNT, rows.count, INT32, 1)
        add_output(nodes.BOXES, rows.boxes, FLOAT, row_count, 4)
        add_output(nodes.SCORES, rows.scores, FLOAT, row_count)
        add_output(nodes.CLASSES, rows.classes, INT32, row_count)

    def add_prototypes(value: ir.Value) -> None:
        grid = list(value.shape)[2:] if value.shape else [None, None]
        add_output(
            nodes.PROTOTYPES,
            builder.to_tensor(value).cast(FLOAT),
            FLOAT,
            metadata.num_extras,
            *grid,
        )

    if prototypes is not None and options.packed:  # Ultralytics takes the second output.
        add_prototypes(prototypes)
    if options.indices:
        add_output(nodes.INDICES, rows.indices, INT32, row_count)
    if rows.extras is not None:
        extras_name = nodes.ORIENTED_BOXES if metadata.is_oriented else nodes.EXTRAS
        add_output(extras_name, rows.extras, FLOAT, row_count, metadata.num_extras)
    if prototypes is not None and not options.packed:
        add_prototypes(prototypes)
    if rows.candidates is not None:
        add_output(nodes.CANDIDATES, rows.candidates, INT32, 1)
    if member_rows is not None:
        add_output(nodes.MEMBER_ROWS, member_rows, INT32, 1)

    values_by_name = ir.convenience.create_value_mapping(model.graph)
    prune_to_outputs(model, [*values, *(values_by_name[name] for name in metadata.side_outputs)])
    _rename_values(builder, dict(zip(names, values, strict=True)))
    for name, value in zip(names, values, strict=True):
        if name == nodes.MEMBER_ROWS or (name == nodes.CANDIDATES and not options.candidate_count):
            model.graph.outputs.remove(value)
    model.metadata_props[METADATA_KEY] = serialize_metadata(metadata)


def _pack_rows(rows: PaddedDetections, metadata: ModelMetadata) -> tuple[Tensor, int]:
    """Return Ultralytics' end-to-end rows, and the number of their columns after the class."""
    boxes, extras = rows.boxes, rows.extras
    extra_count = metadata.num_extras * (metadata.task != "detect")
    if metadata.is_oriented:
        boxes, extras, extra_count = extras.slice(2, 0, 4), extras.slice(2, 4, 5), 1
    columns = boxes, rows.scores.unsqueeze(2), rows.classes.cast(FLOAT).unsqueeze(2)
    return boxes.builder.Concat(*columns, *[extras] * bool(extra_count), axis=2), extra_count


def _find_image_input(model: ir.Model, metadata: ModelMetadata) -> ir.Value | None:
    return next((value for value in model.graph.inputs if value.name == metadata.input), None)


def _rename_values(builder: GraphBuilder, values_by_name: dict[str, ir.Value]) -> None:
    existing = ir.convenience.create_value_mapping(builder.graph)
    for name, value in values_by_name.items():
        if (conflicting := existing.get(name)) is not None:
            if conflicting.is_graph_input():
                raise PraeError(
                    f"cannot name an output {name}: the model has an input of that name"
                )
            conflicting.name = builder.make_unique_name(name)
        value.name = name

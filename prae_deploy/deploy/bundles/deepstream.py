"""The model and the configuration for DeepStream's nvinfer element."""

import onnx_ir as ir

from ...errors import PraeError
from ...graph.builder import FLOAT, HALF, GraphBuilder
from ...spec.metadata import ModelMetadata

_UNSUPPORTED_OPTIONS = "packed", "runtime_thresholds", "original_coordinates", "pixels"
_LAYOUT_OPERATORS = "Gather", "Identity", "Reshape", "Slice", "Transpose"


def check_metadata(metadata: ModelMetadata) -> None:
    """Raise `PraeError` if nvinfer cannot feed the model or parse its outputs."""
    for option in _UNSUPPORTED_OPTIONS:
        if getattr(metadata.outputs, option):
            raise PraeError(f"DeepStream cannot run a model with the option {option}")
    if metadata.is_oriented and metadata.preprocessing.resize == "stretch":
        raise PraeError("DeepStream does not rescale angles, so resize cannot be stretch")
    if len(set(std := metadata.preprocessing.std)) > 1:
        raise PraeError(
            f"DeepStream has one scale for all channels, but std differs by channel: {list(std)}"
        )


def convert_input_to_float(network: ir.Model, input_name: str) -> None:
    """Make the image input float32, the only type that nvinfer writes. Mutates `network`.

    Raises:
        PraeError: The model does integer arithmetic on the input.
    """
    image = next(value for value in network.graph.inputs if value.name == input_name)
    if image.dtype == HALF:
        uses = list(image.uses())
        image.type = ir.TensorType(FLOAT)
        half = GraphBuilder(network.graph).to_tensor(image).cast(HALF).value
        for node, index in uses:
            node.replace_input_with(index, half)
        network.graph.sort()
    # TensorRT has no uint8 inside a network, so each value before the model's Cast is widened.
    integer_values = [image] * (image.dtype != FLOAT)
    for value in integer_values:
        value.type = ir.TensorType(FLOAT)
        for node in value.consumers():
            if node.op_type in _LAYOUT_OPERATORS:
                integer_values += node.outputs
            elif node.op_type not in ("Cast", "Shape"):
                raise PraeError(
                    f"DeepStream writes float32, but the model's {node.op_type} needs integers; "
                    "export it with a float input"
                )


def format_config(metadata: ModelMetadata, batch: int, engine_file: str, label_file: str) -> str:
    """nvinfer's configuration file. The file names are relative to it."""
    image = metadata.preprocessing
    color_format = "gray" if image.channels == 1 else image.channel_order
    properties = {
        "gie-unique-id": 1,
        "network-type": 0,  # A detector.
        "model-engine-file": engine_file,
        "batch-size": batch,
        "labelfile-path": label_file,
        "num-detected-classes": metadata.num_classes,
        "model-color-format": ("rgb", "bgr", "gray").index(color_format),
        "network-input-order": int(image.channels_last),
        "infer-dims": ";".join(map(str, (image.channels, *image.size))),  # In either input order.
        "net-scale-factor": 1 / image.std[0],
        "offsets": ";".join(map(str, (image.mean * 3)[: image.channels])),
        "maintain-aspect-ratio": int(image.resize != "stretch"),
        "symmetric-padding": int(image.resize == "letterbox"),
        "scaling-filter": 1,  # Bilinear.
        # Otherwise nvinfer discards a box that extends past the frame's bottom edge.
        "crop-objects-to-roi-boundary": 1,
        "custom-lib-path": "libprae_deepstream.so",
        "parse-bbox-func-name": "NvDsInferParsePraeDeploy",
        "cluster-mode": 4,  # None: the engine's detections are final.
    }
    lines = ["[property]", *(f"{key}={value}" for key, value in properties.items())]
    # The default of 0.2 would discard detections that the engine kept.
    return "\n".join([*lines, "", "[class-attrs-all]", "pre-cluster-threshold=0", ""])

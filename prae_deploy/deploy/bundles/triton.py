"""The model repository of a Triton bundle."""

import json
import logging
import re

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ...errors import PraeError
from ...graph.passes.engine_shapes import get_dimensions, list_inputs
from ...spec.metadata import METADATA_KEY, serialize_metadata
from ..engine_model import EngineModel

log = logging.getLogger(__name__)

DEFAULT_MODEL_NAME = "detector"
# How long a request may wait for others to fill its batch.
_QUEUE_DELAY_MICROSECONDS = 500


def get_model_directory(name: str) -> str:
    """The directory in the bundle of the Triton model `name`.

    Raises:
        PraeError: `name` cannot be a directory's name and part of a URL.
    """
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise PraeError(f"name must be 1 to 100 letters, digits, '_', '.' or '-', not {name!r}")
    return f"models/{name}"


def format_config(model: EngineModel) -> str:
    """The file config.pbtxt. Its parameter `prae_deploy` has the class names and preprocessing."""
    network = model.lower_network("tensorrt")
    if any(-1 in get_dimensions(value)[1:] for value in network.graph.outputs):
        network = ShapeInferencePass(strict_mode=False)(network).model
    inputs = {value: get_dimensions(value) for value in list_inputs(network)}
    batch = next(shape[0] for value, shape in inputs.items() if value.name == model.metadata.input)
    outputs = {value: (batch, *get_dimensions(value)[1:]) for value in network.graph.outputs}
    # Triton can batch requests only if every input has a dynamic first axis.
    is_batched = all(shape[0] == -1 for shape in inputs.values())

    def format_tensor(kind: str, value: ir.Value, shape: tuple[int, ...]) -> str:
        assert value.dtype is not None
        type_name = value.dtype.numpy().name.upper().replace("FLOAT", "FP")
        name, dimensions = _quote_string(value.name or ""), list(shape[is_batched:])
        return f"{kind} {{ name: {name} data_type: TYPE_{type_name} dims: {dimensions} }}"

    metadata = _quote_string(serialize_metadata(model.metadata))
    lines = [
        'platform: "tensorrt_plan"',
        f"max_batch_size: {model.batch.maximum if is_batched else 0}",
        *(format_tensor("input", *entry) for entry in inputs.items()),
        *(format_tensor("output", *entry) for entry in outputs.items()),
        f'parameters {{ key: "{METADATA_KEY}" value {{ string_value: {metadata} }} }}',
    ]
    if is_batched:
        delay = f"max_queue_delay_microseconds: {_QUEUE_DELAY_MICROSECONDS}"
        lines.append(f"dynamic_batching {{ {delay} }}")
    else:
        log.warning("No dynamic batching: it needs --max-batch above 1, and no threshold inputs.")
    return "\n".join(lines) + "\n"


def _quote_string(text: str) -> str:
    """Protobuf's text format reads JSON's escapes, except for surrogate pairs."""
    return json.dumps(text, ensure_ascii=False)

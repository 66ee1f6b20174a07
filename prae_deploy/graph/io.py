"""Reading and writing models."""

import hashlib
import os
from pathlib import Path

import onnx
import onnx.version_converter
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError

from ..data.files import FUSED_MODEL, PathLike, write_atomic
from ..errors import PraeError
from ..spec.metadata import METADATA_KEY, ModelMetadata, parse_metadata
from ..spec.nodes import COUNTS

ModelSource = PathLike | onnx.ModelProto

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".weights")


def get_source_name(source: ModelSource) -> str:
    """Return the name of `source` for error messages."""
    return "the model" if isinstance(source, onnx.ModelProto) else str(source)


def read_proto(source: ModelSource, weights: bool = True) -> onnx.ModelProto:
    """Return a copy of a model.

    Args:
        source: A path, or a model whose external weights are loaded.
        weights: Whether to load the external weights of a file.

    Raises:
        PraeError: `source` or its weights cannot be read, or it is not an ONNX model.
    """
    if isinstance(source, onnx.ModelProto):
        model = onnx.ModelProto()
        model.CopyFrom(source)
        if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
            raise PraeError("the model's external weights are not loaded; pass its path instead")
    elif isinstance(source, str | os.PathLike):
        model = _read_file(Path(source), weights)
    else:
        raise PraeError(f"model must be a path or an onnx.ModelProto, not {type(source).__name__}")
    if not model.graph.output:
        raise PraeError(f"{get_source_name(source)} is not an ONNX model: it has no graph")
    return model


def _read_file(path: Path, weights: bool) -> onnx.ModelProto:
    if path.suffix.lower() in _CHECKPOINT_SUFFIXES:
        raise PraeError(f"{path} is a checkpoint; export it to ONNX first")
    try:
        return onnx.load(path, format="protobuf", load_external_data=weights)
    except OSError as error:
        raise PraeError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except DecodeError as error:
        raise PraeError(f"{path} is not an ONNX model, or is cut short") from error
    except (onnx.checker.ValidationError, ValueError) as error:
        raise PraeError(f"cannot read the external weights of {path}: {error}") from error


def list_model_files(path: PathLike) -> list[Path]:
    """Return the model's file and its external weight files, which outputs must not overwrite."""
    tensors = read_proto(path, weights=False).graph.initializer
    names = {
        entry.value
        for tensor in tensors
        for entry in tensor.external_data
        if entry.key == "location"
    }
    return [Path(path), *(Path(path).parent / name for name in names)]


def load_model(source: ModelSource) -> ir.Model:
    """Return a topologically sorted copy of a model in the IR, with its name in `meta["source"]`.

    Raises:
        PraeError: `source` cannot be read, or is not a valid ONNX model.
    """
    try:
        model = ir.from_proto(read_proto(source))
        model.graph.sort()
        if "ai.onnx" in model.opset_imports:  # Another name for the default domain.
            model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    except PraeError:
        raise
    except (ir.serde.SerdeError, ValueError) as error:
        cause = error.__cause__ or error
        raise PraeError(f"{get_source_name(source)} is not a valid ONNX model: {cause}") from error
    model.meta["source"] = get_source_name(source)
    return model


def upgrade_opset(model: ir.Model, opset: int, name: str = "the model") -> ir.Model:
    """Return `model` if its opset is at least `opset`, and otherwise a converted copy.

    Raises:
        PraeError: The conversion failed. The message identifies the model by `name`.
    """
    if (current_opset := model.opset_imports.get("", opset)) >= opset:
        return model
    try:
        return ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        reason = " ".join(str(error).split())
        raise PraeError(
            f"cannot convert {name} from opset {current_opset} to {opset} ({reason}); "
            f"export it again at opset {opset}"
        ) from error


def save_model(model: onnx.ModelProto, path: PathLike) -> None:
    """Write `model` to `path` atomically.

    Raises:
        PraeError: The model exceeds 2 GB, or `path` cannot be written.
    """
    try:
        content = model.SerializeToString()
    except (ValueError, EncodeError) as error:
        raise PraeError("the model exceeds 2 GB, the limit of an ONNX file") from error
    write_atomic(path, FUSED_MODEL, content)


def read_metadata(model: onnx.ModelProto, source: ModelSource) -> ModelMetadata:
    """Return the metadata of a fused model. `source` identifies it in error messages.

    Raises:
        PraeError: The metadata is missing or invalid.
    """
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return parse_metadata(metadata.get(METADATA_KEY), get_source_name(source))


def expose_counts(model: onnx.ModelProto) -> None:
    """Add the truncation counts (`COUNTS`) to the outputs. Mutates `model`."""
    internal_names = {name for node in model.graph.node for name in node.output}
    internal_names -= {value.name for value in model.graph.output}
    for name in filter(internal_names.__contains__, COUNTS):
        value = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT32, [None, 1])
        model.graph.output.append(value)


def compute_fingerprint(model: ir.Model) -> str:
    """Return a digest of the weights that is independent of their names and order."""
    constants = [node.outputs[0] for node in model.graph if node.op_type == "Constant"]
    values = [*model.graph.initializers.values(), *constants]
    tensors = filter(None, map(ir.convenience.get_const_tensor, values))
    digests = {
        hashlib.sha256(tensor.tobytes()).digest()
        for tensor in tensors
        if tensor.dtype not in (ir.DataType.INT64, ir.DataType.STRING)
    }
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]

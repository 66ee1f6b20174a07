"""The ONNX Runtime back end. It never falls back from the requested device to another."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from copy import copy
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Self

import cv2
import numpy as np
import onnx
import onnx_ir as ir

from ...data.images import Image
from ...errors import PraeError, import_optional
from ...graph import io
from ...graph.passes.engine_shapes import DEFAULT_MAX_BATCH, fix_input_shape, format_profile
from ...graph.passes.sparse import is_sparse
from ...graph.passes.targets import lower_custom_ops, restore_custom_ops
from ...libraries import has_cuda_kernels, ort_library
from ...spec.letterbox import LetterboxTransform
from ...spec.metadata import METADATA_KEY, ModelMetadata, Preprocessing
from ...spec.nodes import DOMAIN
from ...spec.settings import RuntimeOptions, Target
from ..preprocessing import preprocess_images
from .protocol import Tensors
from .tensorrt.provider import get_provider_options, load_provider_dependencies
from .variable_shape import clear_declared_size

if TYPE_CHECKING:
    import onnxruntime

type Provider = str | tuple[str, dict[str, str]]

_PROVIDERS = {
    "cpu": ["CPUExecutionProvider"],
    "cuda": ["CUDAExecutionProvider"],
    "tensorrt": ["TensorrtExecutionProvider", "CUDAExecutionProvider"],
}


def load_provider(device: str) -> ModuleType:
    """Load the libraries of `device`'s provider, and return the `onnxruntime` module.

    Raises:
        PraeError: The provider or one of its libraries is not installed.
    """
    ort = import_optional("onnxruntime", "running a model")
    if _PROVIDERS[device][0] not in ort.get_available_providers():
        raise PraeError(
            f"the device {device} needs onnxruntime-gpu; run `pip uninstall onnxruntime`, "
            'then `pip install "prae-deploy[gpu]"`'
        )
    if device != "cpu":
        with redirect_stdout(sys.stderr):  # Its providers do not look for pip's CUDA themselves.
            ort.preload_dlls()
    if device == "tensorrt":
        load_provider_dependencies()
    return ort


def open_session(
    model: onnx.ModelProto | ir.Model, device: str = "cpu", threads: int | None = None
) -> "onnxruntime.InferenceSession":
    """Return an `InferenceSession` for any model, with the custom ops that it needs.

    Raises:
        PraeError: The model does not load, or the provider of `device` does not start.
    """
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else model
    return _create_session(proto, device, threads)[0]


def _create_session(
    model: onnx.ModelProto, device: str, threads: int | None, metadata: ModelMetadata | None = None
) -> tuple["onnxruntime.InferenceSession", bytes]:
    """Also returns the serialized model, which the session keeps in memory in any case."""
    ort, providers = load_provider(device), list[Provider](_PROVIDERS[device])
    options = ort.SessionOptions()
    options.log_severity_level = 3 if device != "cpu" else 4  # Do not log what is raised.
    # Between runs, the cores are needed for decoding video, or by the other models of a benchmark.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if threads is not None:
        options.intra_op_num_threads = threads
    has_custom_nodes = any(node.domain == DOMAIN for node in model.graph.node)
    if device == "cuda" and is_sparse(model):
        # NonZero and If would synchronize the GPU with the host.
        model = make_dense_model(model, "any")
    if device == "tensorrt":
        # A local function would be inlined before the provider could match its plugin.
        model = make_dense_model(model, "tensorrt") if has_custom_nodes else model
    elif has_custom_nodes and (device == "cpu" or has_cuda_kernels() or not model.functions):
        # Without the CUDA kernels, the standard-op body at least keeps the work on the GPU.
        options.register_custom_ops_library(ort_library())
    serialized_model = model.SerializeToString()

    def load_model(profile: dict[str, str]) -> "onnxruntime.InferenceSession":
        if device == "tensorrt":
            provider_options = get_provider_options(serialized_model, has_custom_nodes, profile)
            providers[0] = _PROVIDERS[device][0], provider_options
        try:
            return ort.InferenceSession(serialized_model, options, providers=providers)
        except Exception as error:  # Its errors have no other common base.
            raise PraeError(f"ONNX Runtime cannot load the model: {error}") from error

    profile = _get_shape_profile(model, metadata) if metadata and device == "tensorrt" else {}
    try:
        session = load_model(profile)
    except PraeError:
        # The provider rejects a profile if it splits the graph at a tensor with a dynamic shape.
        if not profile:
            raise
        session = load_model({})
    if session.get_providers()[0] != _PROVIDERS[device][0]:
        raise PraeError(
            f"ONNX Runtime could not start its {device} provider, and would fall back to another; "
            "see its log message above, and run `prae-deploy doctor`"
        )
    session.disable_fallback()
    return session, serialized_model


def _get_shape_profile(proto: onnx.ModelProto, metadata: ModelMetadata) -> dict[str, str]:
    """Without one, the TensorRT provider builds a new engine for each new batch size."""
    if not (metadata.input and any(metadata.input_format.size)):
        return {}
    model = io.load_model(proto)
    return format_profile(model, fix_input_shape(model, metadata))


def make_dense_model(proto: onnx.ModelProto, target: Target) -> onnx.ModelProto:
    """Return a copy of a fused model with dense heads, lowered for `target`."""
    model = io.load_model(proto)
    restore_custom_ops(model)
    lower_custom_ops(model, target)
    return ir.to_proto(model)


class Session:
    """An `InferenceBackend` for a fused model, or for any model that `metadata` describes.

    With `allow_rect`, one session of a model with `rect` takes inputs of every size. The attribute
    `uses_rect` says whether it does.
    """

    def __init__(
        self,
        source: io.ModelSource | ir.Model,
        runtime: RuntimeOptions = RuntimeOptions(),
        metadata: ModelMetadata | None = None,
        allow_rect: bool = False,
    ) -> None:
        if isinstance(source, ir.Model):
            source = model = ir.to_proto(source)
        else:
            model = io.read_proto(source)
        self._metadata = metadata or io.read_metadata(model, source)
        image = next(
            (value for value in model.graph.input if value.name == self.metadata.input), None
        )
        if image is None:
            raise PraeError("the model has no image input; run it with ONNX Runtime directly")
        self.dtype = onnx.helper.tensor_dtype_to_np_dtype(image.type.tensor_type.elem_type)
        batch_dim = image.type.tensor_type.shape.dim[0]
        # On a CPU, a batch is no faster than running its images sequentially.
        self.max_batch: int = max(batch_dim.dim_value, 0) or (
            1 if runtime.device == "cpu" else DEFAULT_MAX_BATCH
        )
        # The TensorRT provider would build an engine for each new size.
        self.uses_rect = (
            allow_rect
            and bool(self.metadata.rect_stride)
            and runtime.device != "tensorrt"
            and not self.metadata.outputs.pixels
            and clear_declared_size(model, self.metadata)
        )
        self._fixed_batch = max(batch_dim.dim_value, 0)

        io.expose_counts(model)
        self._session, serialized_model = _create_session(
            model, runtime.device, runtime.threads, self._metadata
        )
        is_fused = any(entry.key == METADATA_KEY for entry in model.metadata_props)
        self.serialized_model = serialized_model if is_fused else None
        self.output_names: list[str] = [value.name for value in self._session.get_outputs()]
        self._input_names = {value.name for value in self._session.get_inputs()}

    @property
    def metadata(self) -> ModelMetadata:
        return self._metadata

    def replace_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """Return a copy that applies `preprocessing` and shares the ONNX Runtime session."""
        session = copy(self)
        session._metadata = replace(self._metadata, preprocessing=preprocessing)
        return session

    def run_feeds(self, feeds: Tensors) -> Tensors:
        """Return the outputs by name. Raises `PraeError` if an input is missing or invalid."""
        if missing := sorted(self._input_names - set(feeds)):
            raise PraeError(
                f"the model needs the input {missing[0]}; run it with ONNX Runtime directly"
            )
        try:
            return dict(zip(self.output_names, self._session.run(None, feeds), strict=True))
        except Exception as error:
            raise PraeError(f"ONNX Runtime cannot run the model: {error}") from error

    def make_feeds(
        self,
        images: Sequence[Image],
        transforms: Sequence[LetterboxTransform],
        auxiliary_inputs: Tensors,
    ) -> Tensors:
        """Return the model's inputs. A fixed batch is padded with copies of the last image."""
        if order := self.metadata.outputs.pixels:
            frames = [x if order == "bgr" else cv2.cvtColor(x, cv2.COLOR_BGR2RGB) for x in images]
            batch = np.stack(frames) if frames[1:] else frames[0][None]
        else:
            batch, _ = preprocess_images(images, self.metadata.input_format, self.dtype, transforms)
        feeds = {self.metadata.input: batch, **auxiliary_inputs}
        if len(images) >= self._fixed_batch:
            return feeds
        rows = np.minimum(range(self._fixed_batch), len(images) - 1)
        return {name: array[rows] if array.ndim > 1 else array for name, array in feeds.items()}

    def run_images(
        self,
        images: Sequence[Image],
        transforms: Sequence[LetterboxTransform] = (),
        feeds: Tensors | None = None,
    ) -> Tensors:
        """See `InferenceBackend.run_images`. `transforms` default to those of `metadata`."""
        return self.run_feeds(self.make_feeds(images, transforms, feeds or {}))

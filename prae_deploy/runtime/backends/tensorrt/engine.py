"""Running an engine: one stream, buffers allocated once, and one CUDA graph launch for a batch."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from ....data.files import PathLike
from ....data.images import Image
from ....errors import PraeError
from ....spec import nodes
from ....spec.letterbox import LetterboxTransform
from ....spec.metadata import ModelMetadata
from ...gpu import HostDeviceBuffer, import_cupy
from ..protocol import Tensors
from .api import call_checked, capture_errors, create_with_logger, import_tensorrt, is_rtx
from .engine_metadata import read_engine_metadata
from .letterbox import GpuLetterbox
from .python_plugin import load_compiled_or_python_plugin

if TYPE_CHECKING:
    import tensorrt


def deserialize_engine(
    runtime: "tensorrt.Runtime", path: Path, allow_host_code: bool
) -> "tensorrt.ICudaEngine":
    """Load the plugin if it is available, then the engine. Sets the flags of `runtime`.

    Raises:
        PraeError: TensorRT rejects the file, or it embeds code and `allow_host_code` is false.
    """
    advice = []
    try:
        load_compiled_or_python_plugin(import_tensorrt())
    except PraeError as error:
        advice.append(f"if it uses the plugin: {error}")
    runtime.engine_host_code_allowed = allow_host_code
    if not allow_host_code:
        # That flag does not cover an embedded plugin, but loading one needs a temporary file.
        runtime.tempfile_control_flags = 0
        advice.append("if it embeds the plugin and you trust it, pass --allow-host-code")
    return call_checked(
        partial(runtime.deserialize_cuda_engine, path.read_bytes()),
        f"cannot load the engine {path}",
        "; ".join(advice),
    )


def create_context(engine: "tensorrt.ICudaEngine") -> "tensorrt.IExecutionContext":
    """Return a new execution context, or raise `PraeError` with the logged cause."""
    trt, arguments = import_tensorrt(), []
    if is_rtx(trt):
        # By default a new shape runs fallback kernels at first, which a CUDA graph would keep.
        arguments.append(config := engine.create_runtime_config())
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
    return call_checked(
        partial(engine.create_execution_context, *arguments), "cannot create an execution context"
    )


class Engine:
    """An `InferenceBackend` for an engine on the current GPU. Concurrent calls are serialized.

    An engine that `prae-deploy build` did not write needs the `metadata` of its source model.
    """

    serialized_model = None

    def __init__(
        self, path: PathLike, allow_host_code: bool = False, metadata: ModelMetadata | None = None
    ) -> None:
        self._trt, cp = import_tensorrt(), import_cupy()
        self._runtime = create_with_logger(self._trt.Runtime)  # It must outlive the engine.
        self._engine = deserialize_engine(self._runtime, Path(path), allow_host_code)
        self.metadata = metadata or read_engine_metadata(self._engine.name, Path(path))
        self._context = create_context(self._engine)
        self._device, self._stream = cp.cuda.Device(), cp.cuda.Stream(non_blocking=True)
        self._lock = Lock()
        with self._stream:
            self._allocate_buffers(is_external=metadata is not None)

    def run_images(
        self,
        images: Sequence[Image],
        transforms: Sequence[LetterboxTransform],
        feeds: Tensors,
    ) -> Tensors:
        """See `InferenceBackend.run_images`."""
        image_count = len(images)
        if not 1 <= image_count <= self.max_batch:
            raise PraeError(
                f"the engine takes 1 to {self.max_batch} images in a call, not {image_count}"
            )
        with self._lock, self._device, self._stream:
            if self.metadata.outputs.pixels:  # The graph resizes them.
                transforms = [
                    LetterboxTransform.from_preprocessing(image.shape, self.metadata.input_format)
                    for image in images
                ]
            self._letterbox.upload_images(images, transforms)
            for name, buffer in self._feeds.items():
                buffer.host[: len(feeds[name])] = feeds[name]
            batch = max(image_count, self._min_batch)
            if batch != self._batch:
                self._capture_graph(batch)
            elif self._graph:
                self._graph.launch()
            else:
                call_checked(partial(self._enqueue, batch), "the engine failed")
            self._stream.synchronize()
            return {
                name: buffer.host[:image_count].copy() for name, buffer in self._outputs.items()
            }

    def _allocate_buffers(self, is_external: bool) -> None:
        engine, image = self._engine, self.metadata.input
        names = [engine.get_tensor_name(n) for n in range(engine.num_io_tensors)]
        inputs = [n for n in names if engine.get_tensor_mode(n) == self._trt.TensorIOMode.INPUT]
        if is_external:
            self._check_io_tensors(names, inputs)
        self._dynamic_inputs = [
            name for name in inputs if -1 in tuple(engine.get_tensor_shape(name))
        ]
        min_shape = max_shape = engine.get_tensor_shape(image)
        if image in self._dynamic_inputs:
            min_shape, _, max_shape = engine.get_tensor_profile_shape(image, 0)
        self._min_batch: int = min_shape[0]
        self.max_batch: int = max_shape[0]
        self._set_shapes(self.max_batch)

        def get_shape_and_dtype(name: str) -> tuple[tuple[int, ...], DTypeLike]:
            shape = tuple(self._context.get_tensor_shape(name))
            return shape, self._trt.nptype(engine.get_tensor_dtype(name))

        self._letterbox = GpuLetterbox(self.metadata.input_format, *get_shape_and_dtype(image))
        self._feeds = {
            name: HostDeviceBuffer(*get_shape_and_dtype(name)) for name in inputs if name != image
        }
        self._outputs = {
            name: HostDeviceBuffer(*get_shape_and_dtype(name))
            for name in names
            if name not in inputs
        }
        arrays = {name: buffer.device for name, buffer in (self._feeds | self._outputs).items()}
        for name, array in (arrays | {image: self._letterbox.tensor}).items():
            call_checked(
                partial(self._context.set_tensor_address, name, array.data.ptr),
                f"cannot bind {name}",
            )

    def _check_io_tensors(self, names: Sequence[str], inputs: Sequence[str]) -> None:
        """An external engine may come from another model, or have other tensor formats."""
        outputs = self.metadata.outputs
        expected = [self.metadata.input, *[nodes.IMAGE_SIZES] * outputs.original_coordinates]
        expected += [
            nodes.SCORE_THRESHOLD_INPUT,
            nodes.IOU_THRESHOLD_INPUT,
        ] * outputs.runtime_thresholds
        result = nodes.PACKED if outputs.packed else nodes.COUNT
        if set(inputs) != set(expected) or result not in names:
            raise PraeError(
                f"the engine's tensors ({', '.join(names)}) do not match the model passed as card"
            )
        for name in names:
            if self._engine.get_tensor_format(name) != self._trt.TensorFormat.LINEAR:
                raise PraeError(f"the engine's {name} is not in the linear format, chw")

    def _set_shapes(self, batch: int) -> None:
        self._batch, self._graph = 0, None  # A graph is invalid once its context changes.
        for name in self._dynamic_inputs:
            _, *rest = self._engine.get_tensor_shape(name)
            shape = (
                batch,
                *(self.metadata.input_format.shape if name == self.metadata.input else rest),
            )
            call_checked(
                partial(self._context.set_input_shape, name, shape),
                f"cannot set the shape of {name} to {list(shape)}",
            )

    def _capture_graph(self, batch: int) -> None:
        """Run `batch` once directly, so that TensorRT initializes its shape, then capture it."""
        self._set_shapes(batch)
        call_checked(partial(self._enqueue, batch), "the engine failed")
        self._batch = batch
        if is_rtx(self._trt) and not self._context.is_stream_capturable(self._stream.ptr):
            return
        # Some layers, such as loops, cannot be captured. Their engines keep running directly.
        with capture_errors(), suppress(import_cupy().cuda.runtime.CUDARuntimeError):
            self._stream.begin_capture()
            try:
                is_captured = self._enqueue(batch)
            finally:
                graph = self._stream.end_capture()
            self._graph = graph if is_captured else None

    def _enqueue(self, batch: int) -> bool:
        self._letterbox.enqueue_kernel(batch)
        for buffer in self._feeds.values():
            buffer.copy_to_device()
        if not self._context.execute_async_v3(self._stream.ptr):
            return False
        for buffer in self._outputs.values():
            buffer.copy_to_host(rows=batch)
        return True

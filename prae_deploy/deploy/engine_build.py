"""Building a TensorRT engine from a fused ONNX model of any target."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from rich.progress import Progress

from ..data.files import ANY_FILE, ENGINE, ENGINE_METADATA, PathLike, check_output, open_atomic
from ..errors import PraeError, import_optional
from ..graph import io
from ..graph.passes.engine_shapes import get_dynamic_input_shapes
from ..graph.passes.view_loop import count_view_batches
from ..runtime.backends.tensorrt.api import (
    call_checked,
    capture_errors,
    create_with_logger,
    get_logger,
    import_tensorrt,
    is_rtx,
)
from ..runtime.backends.tensorrt.engine_metadata import encode_engine_name, get_sidecar_path
from ..runtime.backends.tensorrt.library import load_plugin
from ..runtime.backends.tensorrt.python_plugin import load_compiled_or_python_plugin
from ..runtime.gpu import import_cupy
from ..spec.metadata import ModelMetadata
from ..spec.settings import BuildOptions, Options, Target
from .engine_check import check_engine
from .engine_model import EngineModel, prepare_engine_model
from .progress import run_builder
from .self_test import SelfTestCase, create_self_test

if TYPE_CHECKING:
    import tensorrt

_REPORTED_ERROR_COUNT = 5


class TensorSpec(NamedTuple):
    """An input or output of an engine. A dynamic batch is -1."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class SelfTestReport:
    skip_reason: str = ""
    """Empty if the test ran and passed."""
    latencies: dict[int, float] = field(default_factory=dict)
    """In seconds, by batch size."""
    covers_network: bool = False
    """Otherwise only the post-processing was compared with the CPU's."""

    def format_lines(self) -> Iterator[str]:
        if self.skip_reason:
            yield f"The engine is not tested: {self.skip_reason}."
            return
        for batch, seconds in self.latencies.items():
            yield f"Batch of {batch}: {1000 * seconds:.3f} ms, without copies."
        scope = "" if self.covers_network else " for the post-processing alone; see --images"
        yield f"The self-test passed{scope}."


@dataclass(frozen=True)
class BuildResult:
    """The interface of a built engine. `plugin_error` says why `plugin` is None."""

    metadata: ModelMetadata
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    max_batch: int
    plugin: Path | None
    plugin_error: str
    sidecar: Path | None
    self_test: SelfTestReport


def build_engine(
    source: io.ModelSource,
    output: PathLike,
    timing_cache: PathLike | None = None,
    progress: Progress | None = None,
    *,
    frame_size: Sequence[int] | None = None,
    self_test: bool = False,
    images: Sequence[PathLike] | None = None,
    **keywords: object,
) -> BuildResult:
    """Build an engine for the installed TensorRT and the current GPU, and write it atomically.

    Args:
        source: A fused model.
        output: The engine's path.
        timing_cache: A file that is read if it exists, and then updated.
        progress: Receives a task for each build phase.
        frame_size: The height and width of the frames that the engine will get.
        self_test: Compare the engine's detections with the CPU's before it is written. That is
            skipped, with a reason in the result, without a GPU, CuPy or ONNX Runtime.
        images: Samples for the self-test; see `create_self_test`.
        **keywords: The fields of `BuildOptions`.

    Returns:
        The engine's metadata, tensors and files.

    Raises:
        PraeError: An option or a path is invalid, TensorRT is missing or rejects the model, or the
            self-test fails.
    """
    options = Options.from_keywords(keywords, BuildOptions).build
    sources = [] if isinstance(source, onnx.ModelProto) else io.list_model_files(source)
    output = check_output(output, ENGINE, sources)
    cache_path = check_output(timing_cache, ANY_FILE, sources) if timing_cache else None
    if cache_path and cache_path.resolve() == output.resolve():
        raise PraeError(f"{output} cannot be both the engine and the timing cache")
    model = prepare_engine_model(source, options, frame_size)

    trt = import_tensorrt()
    builder = create_with_logger(trt.Builder)
    plugin, plugin_error = _choose_plugin(trt, options)
    target: Target = "tensorrt" if plugin else "portable"
    model = model if plugin else model.limit_to_standard_layers()
    _, sidecar = encode_engine_name(model.metadata)
    sidecar_path = (
        check_output(get_sidecar_path(output), ENGINE_METADATA, sources) if sidecar else None
    )
    try:
        network = model.lower_network(target, options.fp16)
    except PraeError as error:
        raise PraeError(f"{error}; the plugin has no such limit, but {plugin_error}") from error
    skip_reason = _find_skip_reason() if self_test else "self_test is off"
    cases = None if skip_reason else create_self_test(model, images, options.fp16)
    config = _create_config(builder, model, plugin if options.plugin == "embedded" else None)
    # TensorRT-RTX does not time layers, and its timing cache functions do nothing.
    timings = _attach_timing_cache(config, cache_path) if cache_path and not is_rtx(trt) else None
    plan, inputs, outputs = _build_plan(builder, config, network, model.metadata, progress)

    report = SelfTestReport(skip_reason)
    if cases:
        latencies = _check_plan(plan, model, cases.model_case)
        report = SelfTestReport(latencies=latencies, covers_network=not cases.postprocessing)
    if cases and cases.postprocessing:
        postprocessing, case = cases.postprocessing
        network = postprocessing.lower_network(target)
        test_config = _create_config(builder, postprocessing)
        test_plan, *_ = _build_plan(builder, test_config, network, model.metadata, progress)
        _check_plan(test_plan, postprocessing, case)

    with ExitStack() as stack:
        stack.enter_context(open_atomic(output, ENGINE)).write(plan)
        if sidecar_path and sidecar:
            stack.enter_context(open_atomic(sidecar_path, ENGINE_METADATA)).write(sidecar)
        if cache_path and timings is not None:
            stack.enter_context(open_atomic(cache_path, ANY_FILE)).write(timings.serialize())
    return BuildResult(
        model.metadata,
        inputs,
        outputs,
        model.batch.maximum,
        plugin,
        plugin_error,
        sidecar_path,
        report,
    )


def _build_plan(
    builder: "tensorrt.Builder",
    config: "tensorrt.IBuilderConfig",
    model: ir.Model,
    metadata: ModelMetadata,
    progress: Progress | None,
) -> tuple["tensorrt.IHostMemory", list[TensorSpec], list[TensorSpec]]:
    """Returns the plan, its inputs and its outputs."""
    trt = import_tensorrt()
    # Strong typing, the only mode in TensorRT 11, also keeps 10 from putting geometry in fp16.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    # The parser owns the weights, so it must outlive the build.
    parser = trt.OnnxParser(network, get_logger(trt))
    with capture_errors() as log:
        is_parsed = parser.parse(ir.to_proto(model).SerializeToString())
    if not is_parsed:
        # Before TensorRT 10.13 the parser does not log its errors, and later only line by line.
        errors = [" ".join(str(parser.get_error(n)).split()) for n in range(parser.num_errors)]
        causes = errors[:_REPORTED_ERROR_COUNT] or [log.format_cause()]
        raise PraeError(f"TensorRT cannot read the model: {'; '.join(causes)}")
    network.name, _ = encode_engine_name(metadata)
    inputs = [_make_tensor_spec(network.get_input(n)) for n in range(network.num_inputs)]
    outputs = [_make_tensor_spec(network.get_output(n)) for n in range(network.num_outputs)]
    return run_builder(builder, network, config, progress), inputs, outputs


def _find_skip_reason() -> str:
    try:
        import_cupy("it")
        import_optional("onnxruntime", "it")
    except PraeError as error:
        return str(error)
    return ""


def _check_plan(
    plan: "tensorrt.IHostMemory", model: EngineModel, case: SelfTestCase
) -> dict[int, float]:
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "model.engine")).write_bytes(plan)
        return check_engine(path, model, case)


def _choose_plugin(trt: ModuleType, options: BuildOptions) -> tuple[Path | None, str]:
    if options.plugin == "none":
        return None, "the plugin was turned off"
    try:
        return (load_plugin if options.plugin == "embedded" else load_compiled_or_python_plugin)(
            trt
        ), ""
    except PraeError as error:
        if options.plugin != "auto":
            raise
        return None, str(error)


def _make_tensor_spec(tensor: "tensorrt.ITensor") -> TensorSpec:
    return TensorSpec(
        tensor.name, np.dtype(import_tensorrt().nptype(tensor.dtype)), tuple(tensor.shape)
    )


def _create_config(
    builder: "tensorrt.Builder", model: EngineModel, embedded_plugin: Path | None = None
) -> "tensorrt.IBuilderConfig":
    trt, config = import_tensorrt(), builder.create_builder_config()
    shapes = [get_dynamic_input_shapes(model.network, batch) for batch in model.batch]
    if shapes[0]:
        profile = builder.create_optimization_profile()
        for name in shapes[0]:
            profile.set_shape(name, *(by_name[name] for by_name in shapes))
        config.add_optimization_profile(profile)
    if embedded_plugin:
        config.plugins_to_serialize = [str(embedded_plugin)]
    # Otherwise TensorRT-RTX may allocate while running, which a CUDA graph cannot capture. With the
    # flag, it rejects a loop.
    has_loop = any(node.op_type in ("Loop", "Scan") for node in model.network.graph)
    if is_rtx(trt) and not has_loop and count_view_batches(model.metadata) == 1:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    return config


def _attach_timing_cache(config: "tensorrt.IBuilderConfig", path: Path) -> "tensorrt.ITimingCache":
    failure, advice = f"cannot use {path} as a timing cache", "delete it or specify another path"
    stored = path.read_bytes() if path.exists() else b""
    if stored and stored[:4] != bytes(config.create_timing_cache(b"").serialize())[:4]:
        raise PraeError(f"{path} is not a timing cache of this TensorRT; {advice}")
    timings = call_checked(partial(config.create_timing_cache, stored), failure, advice)
    call_checked(partial(config.set_timing_cache, timings, ignore_mismatch=False), failure, advice)
    return timings

"""TensorRT engines, timed from an image in host memory to the outputs in host memory."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from ..data.files import PathLike
from ..data.images import Image
from ..deploy.engine_build import build_engine
from ..deploy.frame_input import prepare_for_frames
from ..graph.builder import GraphBuilder
from ..graph.passes.outputs import set_outputs
from ..head_analysis.loader import LoadedModel
from ..runtime.backends.protocol import Tensors
from ..runtime.backends.tensorrt.engine import Engine
from ..runtime.detector import Detector
from ..spec.metadata import METADATA_KEY, ModelMetadata, serialize_metadata
from ..spec.settings import Options
from .agreement import check_agreement
from .graph_nms import add_efficient_nms, is_decoded
from .models import DENSE, FUSED, RECT, UNFUSED, Benchmark
from .timing import Timing, time_interleaved

WITH_EFFICIENT_NMS = f"{UNFUSED} + EfficientNMS"


def time_engine(
    path: PathLike, images: Sequence[Image], seconds: float, options: Options = Options()
) -> dict[str, Timing]:
    """Time `Detector` on the engine at `path`, at batch size 1 and at its maximum.

    Returns:
        The timings by batch size, each measured for about `seconds` on `images`.

    Raises:
        PraeError: The engine cannot be loaded, or `options` would change its stored settings.
    """
    detector = Detector(path, allow_host_code=options.runtime.allow_host_code)
    options.reject_model_options(detector.card.settings)
    timings: dict[str, Timing] = {}
    # The batch sizes are not interleaved, since a change of size records a new CUDA graph.
    for batch_size in sorted({1, detector.batch_size}):
        batches = [[image] * batch_size for image in images]
        timings |= time_interleaved({f"batch of {batch_size}": detector}, batches, seconds)
    return timings


def make_engine_sources(benchmark: Benchmark) -> dict[str, onnx.ModelProto]:
    """Return the models to build, by method name: unfused, with EfficientNMS, and fused.

    An engine has one input size, so `RECT` is included only if all frames have the same size.
    """
    assert benchmark.model, "an ensemble has no unfused model"
    model, metadata = benchmark.model, benchmark.metadata
    unfused = ir.to_proto(model.network)
    unfused.metadata_props.add(key=METADATA_KEY, value=serialize_metadata(metadata))
    sources = {UNFUSED: unfused}
    if is_decoded(model.head) and not model.head.is_oriented:
        sources[WITH_EFFICIENT_NMS] = _make_efficient_nms_model(model, metadata)
    sources |= {name: fused for name, fused in benchmark.fused.items() if name != DENSE}
    frame_size, *other_sizes = {transform.image_size for transform in benchmark.transforms}
    if benchmark.rect_transforms != benchmark.transforms and not other_sizes:
        sources[RECT] = prepare_for_frames(benchmark.fused[FUSED], frame_size)
    return sources


def time_engines(
    benchmark: Benchmark, images: Sequence[Image], seconds: float, fp16: bool = False
) -> dict[str, Timing]:
    """Build an engine from each of `make_engine_sources(benchmark)`, and time them.

    Args:
        benchmark: The benchmark of an unfused model.
        images: The images that `benchmark` was created with.
        seconds: The approximate duration of timing.
        fp16: Whether to build in half precision.

    Returns:
        The timings by method name.

    Raises:
        PraeError: A build fails, or an engine disagrees with ONNX Runtime.
    """
    engines = {}
    with tempfile.TemporaryDirectory() as directory:
        path, cache = Path(directory, "model.engine"), Path(directory, "timings")
        for name, model in make_engine_sources(benchmark).items():
            # A shared timing cache selects the same kernels for the layers in common.
            build_engine(model, path, timing_cache=cache, fp16=fp16)
            engines[name] = Engine(path)

    def run_engine(name: str, index: int) -> Tensors:
        transforms = benchmark.rect_transforms if name == RECT else benchmark.transforms
        return engines[name].run_images([images[index]], [transforms[index]], {})

    methods, indices = {name: partial(run_engine, name) for name in engines}, range(len(images))
    for name in engines.keys() - {UNFUSED, RECT}:
        detections = benchmark.parse_detections(map(methods[name], indices))
        check_agreement(
            f"ONNX Runtime and the engine {name}", benchmark.expected_detections, detections
        )
    if RECT in methods:
        benchmark.check_rect_outputs(f"the engine {RECT}", map(methods[RECT], indices))
    return time_interleaved(methods, indices, seconds)


def _make_efficient_nms_model(unfused: LoadedModel, metadata: ModelMetadata) -> onnx.ModelProto:
    model = unfused.network.clone()
    builder, tensors = GraphBuilder(model.graph), list(model.graph.outputs)
    set_outputs(
        model,
        builder,
        add_efficient_nms(builder, unfused.head, tensors, metadata.settings),
        metadata,
    )
    return ir.to_proto(model)

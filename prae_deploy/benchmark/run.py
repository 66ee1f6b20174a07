"""The `benchmark` command's tables, for an unfused model, a fused model or an engine."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from .. import demo
from ..data.files import is_engine
from ..data.images import Image, sample_images
from ..errors import PraeError
from ..runtime.gpu import find_gpus
from ..spec.options import check_number
from ..spec.settings import EVALUATE_OPTION_GROUPS, Options
from .engines import time_engine, time_engines
from .models import Benchmark, make_timing_table
from .report import TimingTable
from .savings import make_savings_table
from .timing import time_interleaved

log = logging.getLogger(__name__)

MAX_IMAGES = 8


def load_benchmark_images(paths: Sequence[Path] | None) -> list[Image]:
    """Return up to `MAX_IMAGES` images from `paths`, or generated scenes if it is empty."""
    if not paths:
        return [demo.scene(seed)[0] for seed in range(MAX_IMAGES)]
    return [image for _, image in sample_images(paths, MAX_IMAGES)]


def run_benchmark(
    model: Path,
    images: Sequence[Image],
    seconds: float = 5.0,
    engines: bool | None = None,
    fp16: bool = False,
    **keywords: object,
) -> list[TimingTable]:
    """Time each method of running `model`.

    Args:
        model: An ONNX file or an engine.
        images: The BGR images to time on.
        seconds: The approximate duration of timing, from 0 to 3600.
        engines: Whether to also build and time engines. None does so for an unfused model if
            TensorRT and a GPU are available.
        fp16: Whether to build the engines in half precision.
        keywords: The other flags of `prae-deploy benchmark`.

    Returns:
        The tables of the whole model, of what each optimization saves, of any engines, and of
        post-processing alone.

    Raises:
        PraeError: An argument is invalid, or the methods disagree.
    """
    options = Options.from_keywords(keywords, *EVALUATE_OPTION_GROUPS)
    seconds, threads = check_number("seconds", seconds, (0.0, 3600.0)), options.runtime.threads or 1
    if is_engine(model):
        return [make_timing_table(model.name, time_engine(model, images, seconds, options))]

    benchmark = Benchmark(model, images, options)
    if engines is None:
        engines = benchmark.is_unfused and bool(find_spec("tensorrt") and find_gpus())
    elif engines and not benchmark.is_unfused:
        raise PraeError(f"--engines requires an unfused model, but {model} is fused")
    mean_detection_count = sum(map(len, benchmark.expected_detections)) / len(images)
    if mean_detection_count < 1:
        log.warning(
            "the model averages under one detection per image; pass representative --images"
        )
    preset = benchmark.metadata.settings.preset
    title = f"{model.name} at {preset}, {mean_detection_count:.1f} detections per image"
    tables = []
    if engines:
        log.warning("building engines, which takes minutes; --no-engines skips them")
        timings = time_engines(benchmark, images, seconds, fp16)
        tables.append(make_timing_table(f"{title}, TensorRT {'fp16' if fp16 else 'fp32'}", timings))
    runtime = f"ONNX Runtime on {options.runtime.device}, {threads} thread{'s' * (threads > 1)}"
    timings = benchmark.time_methods(seconds)
    tables.insert(0, make_timing_table(f"{title}, {runtime}", timings))
    if (savings := make_savings_table(benchmark, timings)).rows:
        tables.insert(1, savings)
    if benchmark.postprocess_methods:
        timings = time_interleaved(
            benchmark.postprocess_methods, benchmark.head_tensors, seconds / 5
        )
        tables.append(make_timing_table("Post-processing alone, on the CPU", timings, "µs"))
    return tables

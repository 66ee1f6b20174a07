"""The `evaluate` command as a function: `measure_source`, then `build_report`."""

from ..data.files import PathLike
from ..data.formats import read_dataset
from ..data.formats.results import is_result_file, reject_model_options
from ..data.labelled_images import ProgressTracker, skip_progress
from ..errors import PraeError
from ..spec.settings import EVALUATE_OPTION_GROUPS, Options
from .class_order import read_aligned_results
from .measurement import Measurement, measure_results
from .model_measurement import measure_model
from .report import build_report
from .runner import ModelRunner
from .schema import EvaluationReport


def evaluate_model(
    model: PathLike,
    annotations: PathLike,
    images: PathLike | None = None,
    preset: str | None = None,
    *,
    track: ProgressTracker = skip_progress,
    **keywords: object,
) -> EvaluationReport:
    """Measure accuracy on labelled images.

    Args:
        model: An unfused or fused ONNX model, an engine, or a result file.
        annotations: The label file or directory.
        images: The image directory; by default, it is derived from `annotations`.
        preset: The preset for an unfused model.
        track: Reports progress.
        **keywords: The other flags of `prae-deploy evaluate`.

    Returns:
        The report that `prae-deploy evaluate --json` writes.

    Raises:
        PraeError: A file or an option is invalid, or no image is usable.
    """
    options = Options.from_keywords(keywords, *EVALUATE_OPTION_GROUPS, preset=preset)
    measurement = measure_source(model, annotations, images, options, track)
    return build_report(measurement, str(model), str(annotations), options.report.precision)


def measure_source(
    source: PathLike,
    annotations: PathLike,
    images: PathLike | None,
    options: Options,
    track: ProgressTracker = skip_progress,
) -> Measurement:
    """Match the detections of a model, an engine or a result file with the labels.

    The result does not keep the model loaded. Arguments and errors are those of `evaluate_model`.
    """
    compare, split = options.report.compare, options.labels.split
    if is_result_file(source):
        reject_model_options(source, options, "score_threshold")
        if compare:
            raise PraeError(f"compare needs a model, and {source} is a result file")
        dataset = read_dataset(annotations, images, split=split)
        results, dataset = read_aligned_results(source, dataset)
        return measure_results(results, dataset, options.settings.score_threshold, track)

    runner = ModelRunner(source, options)
    if compare and not runner.model:
        raise PraeError(f"the engine {source} exposes no head tensors; compare its ONNX model")
    dataset = read_dataset(annotations, images, runner.metadata.keypoint_shape, split)
    return measure_model(runner, dataset, compare, track)

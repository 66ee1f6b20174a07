"""Fitting a table for a model, or for a result file, on labelled images."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..data.dataset import GroundTruth
from ..data.detections import Detections
from ..data.files import PathLike
from ..data.formats import read_dataset
from ..data.formats.results import is_result_file, reject_model_options
from ..data.labelled_images import LabelledImages, ProgressTracker, skip_progress
from ..errors import PraeError
from ..evaluation.class_order import read_aligned_results
from ..evaluation.matching import Matcher
from ..evaluation.runner import ModelRunner
from ..runtime.truncation import format_truncation_notes
from ..spec.calibration import CalibrationTable
from ..spec.postprocess import PostprocessSpec
from ..spec.settings import CALIBRATE_OPTION_GROUPS, Options
from ..spec.table_origin import get_table_origin
from .context import ContextInputs
from .tables import CalibrationFit, fit_tables


def calibrate_model(
    model: PathLike,
    annotations: PathLike,
    images: PathLike | None = None,
    preset: str | None = None,
    *,
    track: ProgressTracker = skip_progress,
    **keywords: object,
) -> tuple[CalibrationFit, LabelledImages]:
    """Fit a calibration table.

    Args:
        model: An unfused or fused single detector, or a result file.
        annotations: The label file or directory.
        images: The image directory; by default, it is derived from `annotations`.
        preset: The preset for an unfused model.
        track: Reports progress.
        **keywords: The other flags of `prae-deploy calibrate`.

    Returns:
        The fit, and the labelled images with their notes and failures.

    Raises:
        PraeError: A file or an option is invalid, or there are too few images or true positives.
    """
    options = Options.from_keywords(keywords, *CALIBRATE_OPTION_GROUPS, preset=preset)
    is_context = options.table.method == "context"
    origin, neighbor_count = None, None
    if is_result_file(model):
        reject_model_options(model, options)
        dataset = read_dataset(annotations, images, split=options.labels.split)
        results, dataset = read_aligned_results(model, dataset)
        labelled = LabelledImages(dataset, track)
        pairs: Iterator[tuple[Detections, GroundTruth]] = (
            (results.get_detections(sample.id), objects)
            for sample, objects in labelled.iter_labels()
        )
    else:
        runner = ModelRunner(model, options)
        metadata = runner.metadata
        if metadata.spec.is_ensemble or not runner.model:
            raise PraeError(f"{model} is not a single ONNX detector; give the original model")
        origin = get_table_origin(metadata)
        neighbor_count = metadata.settings.max_detections if is_context else None
        spec = metadata.spec.replace_tables(
            [CalibrationTable.create_identity(neighbor_count, origin)]
        )
        spec.check_limits()
        dataset = read_dataset(annotations, images, metadata.keypoint_shape, options.labels.split)
        labelled = LabelledImages(runner.align_dataset(dataset), track)
        pairs = _iter_raw_detections(runner, spec, labelled)

    matcher, context_detections = Matcher(labelled.dataset.labelled_classes), []
    for detections, objects in pairs:
        matcher.add_image(detections, objects)
        if is_context:
            context_detections.append(detections)
    inputs = (
        [ContextInputs.from_detections(context_detections, neighbor_count)] if is_context else []
    )
    (fit,) = fit_tables({str(model): matcher.get_overlaps()}, options.table, inputs)
    sources = {"model": Path(model).name, "annotations": Path(annotations).name}
    fitted_on = sources | fit.table.fitted_on | {"digests": " ".join(dataset.compute_digests())}
    table = replace(fit.table, origin=origin, fitted_on=fitted_on)
    return replace(fit, table=table), labelled


def _iter_raw_detections(
    runner: ModelRunner, spec: PostprocessSpec, labelled: LabelledImages
) -> Iterator[tuple[Detections, GroundTruth]]:
    """Yield what the table will read. Truncation by an explicit limit goes to `labelled.notes`."""
    limit_counts = Counter[str]()
    for image, objects in labelled.iter_images():
        outputs = runner.run_network(image)
        (detections,), limits = outputs.cluster_untruncated(spec)
        limit_counts.update(limits)
        yield outputs.map_boxes_to_image(detections), objects
    labelled.notes += format_truncation_notes(limit_counts, spec.settings)

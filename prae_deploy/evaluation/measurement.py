"""What one pass over labelled images yields, for a model, an engine or a result file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..data.dataset import Dataset
from ..data.formats.results import DetectionResults
from ..data.labelled_images import LabelledImages, ProgressTracker
from .accumulator import MethodDetections, MetricAccumulator
from .matching import IOU_THRESHOLDS
from .schema import ImageCounts
from .threshold_passes import filter_at_lower_thresholds


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One source's matched detections, from which `build_report` computes the metrics."""

    metrics: MetricAccumulator
    labelled: LabelledImages
    """The labels in the source's class indices, and the images that were skipped."""
    ap_threshold: float
    """The score above which detections count for AP."""
    score_threshold: float
    class_thresholds: Sequence[float]
    """The effective score threshold of each class."""
    class_names: Sequence[str]
    """The source's names, which `--class-thresholds` accepts. May be empty."""
    notes: Sequence[str]
    match_ious: Sequence[float] = IOU_THRESHOLDS
    """The IoU thresholds that define the target of the calibration error."""
    image_counts: ImageCounts = field(default_factory=lambda: ImageCounts())
    methods: Mapping[str, MetricAccumulator] = field(default_factory=dict)
    """With `--compare`: `metrics` and then each baseline, by method name."""


def measure_results(
    results: DetectionResults, dataset: Dataset, score_threshold: float, track: ProgressTracker
) -> Measurement:
    """Match a result file's detections with the labels.

    Args:
        results: The detections, from `read_aligned_results`.
        dataset: The labels, from the same call.
        score_threshold: The threshold for precision, recall and F1. AP uses all detections.
        track: Reports progress.

    Raises:
        PraeError: No image is usable.
    """
    labelled = LabelledImages(dataset, track)
    metrics = MetricAccumulator(dataset.labelled_classes, threshold=score_threshold)
    for sample, objects in labelled.iter_labels():
        detections = results.get_detections(sample.id)
        thresholded = detections[detections.scores > score_threshold]
        lower = filter_at_lower_thresholds(detections, score_threshold)
        metrics.add_image(MethodDetections(thresholded, detections, lower), objects)
    return Measurement(
        metrics=metrics,
        labelled=labelled,
        ap_threshold=float(metrics.ranked.detections["score"].min(initial=1)),
        score_threshold=score_threshold,
        class_thresholds=[score_threshold] * len(dataset.category_ids),
        class_names=dataset.names,
        notes=metrics.get_notes(),
    )

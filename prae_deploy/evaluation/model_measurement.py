"""Measuring a model or an engine, with one run of its network per image."""

from collections import defaultdict

from ..data.dataset import Dataset
from ..data.documents import wrap_parse_errors
from ..data.labelled_images import LabelledImages, ProgressTracker
from ..spec.metadata import ORIENTED_TASK
from ..spec.postprocess import PostprocessSpec
from .accumulator import MetricAccumulator
from .matching import IOU_THRESHOLDS, IouType
from .measurement import Measurement
from .runner import ModelRunner
from .similarity import encode_rle, has_keypoints, has_polygon
from .threshold_passes import ThresholdPasses

_TASK_IOU_TYPES: dict[str, IouType] = {"segment": "masks", "pose": "keypoints"}


def measure_model(
    runner: ModelRunner, dataset: Dataset, compare: bool, track: ProgressTracker
) -> Measurement:
    """Run a model on the labelled images, and match its detections with the labels.

    Args:
        runner: The model or engine.
        dataset: The labels, in their own class indices.
        compare: Whether to measure the baselines too. An engine has none.
        track: Reports progress.

    Raises:
        PraeError: The labels are invalid or do not match the model, or no image is usable.
    """
    labelled = LabelledImages(runner.align_dataset(dataset), track)
    spec, labelled_classes = runner.metadata.spec, labelled.dataset.labelled_classes
    iou_types, notes = _select_iou_types(runner.metadata.task, labelled.dataset)
    fixed_classes = [int(index) for index, _ in spec.settings.class_thresholds]
    score_threshold = spec.settings.score_threshold
    metrics = MetricAccumulator(labelled_classes, iou_types, score_threshold, fixed_classes)
    baselines: dict[str, MetricAccumulator] = defaultdict(
        lambda: MetricAccumulator(labelled_classes, (), spec.cluster_threshold, fixed_classes)
    )

    passes = ThresholdPasses(spec, has_heads=runner.model is not None)
    for image, objects in labelled.iter_images():
        result = runner.detect_image(image)
        metrics.add_image(passes.postprocess_image(result), objects)
        if result.network and compare:
            for name, detections in passes.run_baselines(result.network).items():
                baselines[name].add_image(detections, objects)

    notes += [*passes.get_method_notes(), *metrics.get_notes(), *passes.get_truncation_notes()]
    if fitted_count := _count_fitting_images(spec, dataset):
        notes.append(
            f"{fitted_count:,} of these {len(dataset.samples):,} images were used to fit the "
            "model's calibration, so the metrics are optimistic; use other labels, or another "
            "--split."
        )
    method = "P-NMS" if spec.is_ensemble else "CP-Cluster"
    return Measurement(
        metrics=metrics,
        labelled=labelled,
        ap_threshold=passes.ap_threshold,
        score_threshold=score_threshold,
        class_thresholds=spec.get_score_thresholds(),
        class_names=runner.metadata.names,
        notes=notes,
        match_ious=spec.tables[0].match_ious if spec.tables else IOU_THRESHOLDS,
        image_counts={
            "images_cut": passes.truncated_image_count,
            "images_cut_for_ap": passes.ap_truncated_image_count,
            "images_fitted_on": fitted_count,
        },
        methods={method: metrics, **baselines} if compare else {},
    )


def _count_fitting_images(spec: PostprocessSpec, dataset: Dataset) -> int:
    """The number of images in `dataset` that the model's calibration was fitted on."""
    fits = [spec.merge] if spec.merge else spec.tables
    digests = {digest for fit in fits for digest in str(fit.fitted_on.get("digests", "")).split()}
    return sum(digest in digests for digest in dataset.compute_digests()) if digests else 0


def _select_iou_types(task: str, dataset: Dataset) -> tuple[list[IouType], list[str]]:
    """The IoU type that `task` adds to boxes, or a note if the labels lack its annotations."""
    iou_type = _TASK_IOU_TYPES.get(task)
    labels = [sample.ground_truth for sample in dataset.samples]
    if task == ORIENTED_TASK and (count := sum((~has_polygon(x)).sum() for x in labels)):
        return [], [f"{count:,} labels are upright boxes, so they are compared with hulls."]
    if iou_type == "masks" and any(any(objects.segmentations) for objects in labels):
        _check_segmentations(dataset)
        return [iou_type], []
    if iou_type == "keypoints" and any(has_keypoints(objects).any() for objects in labels):
        return [iou_type], []
    return [], [f"The labels have no {iou_type}, so only boxes are measured."] if iou_type else []


def _check_segmentations(dataset: Dataset) -> None:
    """Fail before inference. The readers do not check, since only mask AP uses segmentations."""
    for sample in dataset.samples:
        if sample.size:
            with wrap_parse_errors(dataset.source, f"image {sample.id}"):
                for outline in filter(None, sample.ground_truth.segmentations):
                    encode_rle(outline, *sample.size)

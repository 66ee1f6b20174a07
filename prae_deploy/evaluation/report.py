"""Computing the JSON report from a measurement."""

from collections.abc import Mapping

from ..data.labelled_images import ProgressTracker
from ..errors import PraeError
from .accumulator import MetricAccumulator
from .measurement import Measurement
from .schema import ComparisonRow, EvaluationReport
from .threshold_passes import AP_THRESHOLD
from .thresholds import find_precision_thresholds

# Some frameworks compute AP from scores above 0.05 only, which lowers it negligibly.
_MAX_UNTRUNCATED_THRESHOLD = 0.051


def build_report(
    measurement: Measurement, model: str, annotations: str, target_precision: float | None = None
) -> EvaluationReport:
    """Compute the report of one model, engine or result file.

    Args:
        measurement: Its matched detections.
        model: Its path, which the report records.
        annotations: The path of the labels, likewise.
        target_precision: If set, `for_precision` has the class thresholds that reach it.

    Raises:
        PraeError: Methods are compared, but no labelled object has a class of the model.
    """
    metrics, labelled = measurement.metrics, measurement.labelled
    report: EvaluationReport = {
        "model": model,
        "annotations": annotations,
        **metrics.summary,
        **metrics.compute_details(measurement.match_ious),
        "ap_threshold": measurement.ap_threshold,
        "score_threshold": measurement.score_threshold,
        **measurement.image_counts,
        "per_class": metrics.compute_class_metrics(labelled.dataset.names),
        "curve": metrics.compute_curve(),
        "ap_is_truncated": measurement.ap_threshold > _MAX_UNTRUNCATED_THRESHOLD,
        "notes": [*labelled.notes, *measurement.notes],
        "unreadable": labelled.failures,
    }
    if report["ap_is_truncated"]:
        report["notes"].append(
            f"AP counts only detections that score above {measurement.ap_threshold:.3g}, so it is "
            f"not comparable with published AP, whose threshold is {AP_THRESHOLD}; "
            "build the model with --preset eval for that."
        )
    if measurement.methods:
        if report["ap"] is None:
            raise PraeError(
                f"{labelled.dataset.source} has no object of the model's classes to compare on"
            )
        report["compare"] = compare_methods(measurement.methods, labelled.track_progress)
    if target_precision:
        report["for_precision"] = find_precision_thresholds(
            metrics.thresholded,
            target_precision,
            measurement.class_thresholds,
            measurement.class_names,
        )
    return report


def compare_methods(
    methods: Mapping[str, MetricAccumulator], track: ProgressTracker
) -> list[ComparisonRow]:
    """Compare the first of `methods` with each of the others.

    Args:
        methods: By name. All must hold the same images in the same order, so that their bootstrap
            resamples are paired, and at least one labelled object.
        track: Reports progress.

    Returns:
        A row for each method. All but the first have the first method's gains over them.
    """
    first = next(iter(methods.values()))
    rows: list[ComparisonRow] = []
    for name, metrics in track(list(methods.items()), "Resampling"):
        row: ComparisonRow = {"method": name, **metrics.summary, "curve": metrics.compute_curve()}
        if metrics is not first:
            row.update(first.compute_gain(metrics))
        rows.append(row)
    return rows

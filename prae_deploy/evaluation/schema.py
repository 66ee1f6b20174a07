"""The keys and types of the JSON report, which docs/evaluate.md explains.

Metrics are fractions from 0 to 1. An AP is None if the labels have no object that it applies to.
"""

from typing import NotRequired, TypedDict


class Summary(TypedDict):
    """The metrics by which methods are compared."""

    ap: float | None
    ap50: float | None
    ap75: float | None
    precision: float
    recall: float
    f1: float
    best_precision: float
    best_recall: float
    best_f1: float
    best_f1_threshold: float
    duplicates: float


class Details(TypedDict):
    """The metrics that are reported for the evaluated source, but not for its baselines."""

    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    mask_ap: NotRequired[float | None]
    keypoint_ap: NotRequired[float | None]
    ap_of_output: float | None
    ece: float
    images: int
    objects: int
    detections: int


class Curve(TypedDict):
    """Lists of equal length, by increasing score threshold."""

    threshold: list[float]
    precision: list[float]
    recall: list[float]
    f1: list[float]


ClassMetrics = TypedDict(
    "ClassMetrics",
    {
        "class": int,
        "name": str,
        "objects": int,
        "ap": float,
        "ap50": float,
        "precision": float,
        "recall": float,
        "f1": float,
    },
)


class Gains(TypedDict, total=False):
    """Differences in AP and best F1, each with its paired 95% confidence interval."""

    ap_gain: float
    ap_gain_interval: list[float]
    f1_gain: float
    f1_gain_interval: list[float]


class ComparisonRow(Summary, Gains):
    """One method. The gains are those of the first row's method over it."""

    method: str
    curve: Curve


class PrecisionThresholds(TypedDict):
    """Class thresholds for the target precision `wanted`, and the metrics at those thresholds."""

    wanted: float
    precision: float
    recall: float
    f1: float
    class_thresholds: dict[str, float]


class ImageCounts(TypedDict, total=False):
    """Present for a model or an engine, and absent for a result file."""

    images_cut: int
    images_cut_for_ap: int
    images_fitted_on: int


class EvaluationReport(Summary, Details, ImageCounts):
    """The document that `evaluate --json` writes."""

    model: str
    annotations: str
    ap_threshold: float
    score_threshold: float
    per_class: list[ClassMetrics]
    curve: Curve
    ap_is_truncated: bool
    notes: list[str]
    unreadable: list[str]
    compare: NotRequired[list[ComparisonRow]]
    for_precision: NotRequired[PrecisionThresholds]

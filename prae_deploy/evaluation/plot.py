"""Precision against recall, and F1 against the threshold."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ..data.plots import save_figure
from .schema import ComparisonRow, EvaluationReport


def save_plot(report: EvaluationReport, title: str, path: Path) -> None:
    """Plot the curves of each method in `report`. Raises PraeError if `path` is not writable."""
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    precision_axes, f1_axes = figure.subplots(1, 2)
    rows: Sequence[ComparisonRow | EvaluationReport] = report.get("compare") or [report]
    for index, row in enumerate(rows):
        curve, style = row["curve"], {"color": f"C{index}", "zorder": 3 - bool(index)}
        best = f"{row['best_f1']:.1%} above {row['best_f1_threshold']:.3g}"
        label = f"{row.get('method', 'Best F1')}: {best}"
        precision_axes.plot(curve["recall"], curve["precision"], **style)
        precision_axes.plot(row["best_recall"], row["best_precision"], "o", **style)
        f1_axes.plot(curve["threshold"], curve["f1"], label=label.replace("$", r"\$"), **style)
        f1_axes.plot(row["best_f1_threshold"], row["best_f1"], "o", **style)
    precision_axes.set(title="Precision and recall at IoU 0.5", xlabel="Recall", ylabel="Precision")
    f1_axes.set(title="F1 by threshold", xlabel="Score threshold", ylabel="F1")
    f1_axes.legend(loc="best")
    for axes in (precision_axes, f1_axes):
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
    save_figure(figure, path)

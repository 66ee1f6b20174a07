"""The reliability plot."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..data.plots import save_figure
from .tables import CalibrationFit


def save_plot(fit: CalibrationFit, title: str, path: Path) -> None:
    """Plot the reliability and the table of `fit`. Raises PraeError if `path` is not writable."""
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    reliability, curve = figure.subplots(1, 2)
    ious = fit.table.match_ious
    iou_range = f"{ious[0]:g}" if len(ious) == 1 else f"{ious[0]:g} to {ious[-1]:g}"
    for name, bins in {"Before": fit.before, "After": fit.after}.items():
        error = fit.table.fitted_on[f"ece_{name.lower()}"]
        reliability.plot(bins.scores, bins.match_rates, "o-", label=f"{name}: error {error:.2%}")
    reliability.set(
        title="Reliability on images held out from the fit", ylabel=f"Precision at IoU {iou_range}"
    )

    threshold = fit.table.operating_threshold
    curve.plot(*np.transpose(fit.table.knots), ".-", color="C1", label=fit.table.method)
    curve.axhline(threshold, color="C2", linewidth=1, label=f"Best F1 above {threshold:.3g}")
    curve.set(title="The table", ylabel="Calibrated score")
    for axes in (reliability, curve):
        axes.plot([0, 1], [0, 1], ":", color="grey", zorder=0)
        axes.set(xlabel="Score", xlim=(0, 1), ylim=(0, 1), aspect="equal")
        axes.legend(loc="upper left")
    save_figure(figure, path)

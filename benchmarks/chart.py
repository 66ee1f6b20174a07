"""The README's chart, as docs/chart.svg: `python -m benchmarks.chart --data DIRECTORY`."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from prae_deploy.benchmark.models import FUSED, TORCHVISION, UNFUSED, Benchmark
from prae_deploy.data.images import read_image

from .recordings import MODELS, AccuracyBenchmark, run_parts


def report_chart(benchmark: AccuracyBenchmark) -> None:
    """Plot AP against latency for each model, with NMS and fused, to docs/chart.svg."""
    images = [read_image(sample.path) for sample in benchmark.get_dataset("test").samples[:10]]
    figure = Figure(figsize=(7, 3.3), layout="constrained")
    axes = figure.subplots()
    for model in MODELS:
        timings = Benchmark(benchmark.get_model_path(model), images).time_methods(20)
        nms_point = (
            1e3 * timings[f"{UNFUSED} + {TORCHVISION}"].median,
            100 * benchmark.compute_ap(benchmark.run_greedy(model, "test")),
        )
        fused_point = (
            1e3 * timings[FUSED].median,
            100 * benchmark.compute_ap(benchmark.get_clustered(model, "eval")),
        )
        axes.annotate("", fused_point, nms_point, arrowprops={"arrowstyle": "->", "color": "grey"})
        axes.annotate(
            model, fused_point, (-8, 0), textcoords="offset points", ha="right", va="center"
        )
        markers = (
            *axes.plot(*nms_point, "s", color="grey"),
            *axes.plot(*fused_point, "o", color="C0"),
        )
    axes.legend(markers, ["Model + torchvision's NMS", "Fused by prae_deploy"], loc="lower right")
    axes.set(xlabel="Milliseconds for an image on one CPU core, at threshold 0.25", ylabel="AP")
    axes.set_xlim(left=-0.12 * axes.get_xlim()[1])
    axes.set_xticks([tick for tick in axes.get_xticks()[:-1] if tick >= 0])
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(Path(__file__).parents[1] / "docs" / "chart.svg", metadata={"Date": None})


if __name__ == "__main__":
    run_parts(__doc__, [report_chart])

"""The ablations of both papers: `python -m benchmarks.ablations --data DIRECTORY`."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from prae_deploy import Detections
from prae_deploy.evaluation.baselines import GreedyMethod, GreedyNms
from prae_deploy.fitting.ensemble.merging import Merger
from prae_deploy.spec.settings import NMS_LIKE_SETTINGS, Settings

from .recordings import PAIRS, AccuracyBenchmark, ImageDetections, print_table, run_parts

Merge = Callable[[Sequence[Detections]], Detections]

# Fig. 5 of the CP-Cluster paper. θn = 1 disables weaker friends.
CLUSTER_CHANGES: dict[str, tuple[str, Sequence[float]]] = {
    "iterations": ("iterations", (1, 2, 3, 4)),
    "λ": ("iou_step", (0.0, 0.1, 0.2, 0.3)),
    "θn": ("friend_threshold", (0.7, 0.8, 0.9, 1.0)),
    "ζ": ("max_suppressions", (1, 2)),
}
CLUSTER_MODELS = ("yolov5n", "yolov8n")
PAIR_NAMES = [" + ".join(pair) for pair in PAIRS]


def report_cp_cluster(benchmark: AccuracyBenchmark) -> None:
    """Print AP with one parameter of the `paper` preset varied at a time."""
    metric_keys = ("ap", "ap50", "ap75")

    def make_row(symbol: str, name: str, value: float) -> list[str | float]:
        accumulators = [
            benchmark.compute_metrics(
                benchmark.recluster_candidates(model, "paper", "test", **{name: value})
            )
            for model in CLUSTER_MODELS
        ]
        return [
            f"{symbol} = {value:g}",
            *(
                cast(float, dict(metrics.summary)[key])
                for metrics in accumulators
                for key in metric_keys
            ),
        ]

    header = [
        "Change",
        *(f"{model} {key.upper()}" for model in CLUSTER_MODELS for key in metric_keys),
    ]
    rows = (
        make_row(symbol, name, value)
        for symbol, (name, values) in CLUSTER_CHANGES.items()
        for value in values
    )
    print_table("CP-Cluster, from the `paper` preset", header, rows)


def _fit_paper_merger(
    benchmark: AccuracyBenchmark, pair: Sequence[str], d: float = 0.05, theta: float = 1
) -> Merger:
    """Fit the paper's ensemble, whose members are post-processed with NMS."""
    fit = [benchmark.run_greedy(model, "fit") for model in pair]
    return benchmark.fit_merger(fit, "paper", method="paper", bin_width=d, exploration=theta)


def _compute_merged_ap(
    benchmark: AccuracyBenchmark, merge: Merge, members: Sequence[ImageDetections]
) -> float:
    return benchmark.compute_ap(map(merge, zip(*members, strict=True)))


def _run_nms(benchmark: AccuracyBenchmark, pair: Sequence[str]) -> list[ImageDetections]:
    return [benchmark.run_greedy(model, "test") for model in pair]


def report_prae_table_2(benchmark: AccuracyBenchmark) -> None:
    """Print ensemble AP by bin width d and exploration weight θ."""
    # The paper reports the same AP for its best d and for θ = 0, so it varies d at θ = 0.
    cases = [(d, 0.0) for d in (0.01, 0.03, 0.05, 0.07)] + [
        (0.05, theta) for theta in (0.5, 1, 1.5)
    ]
    rows = (
        [f"{d:g}", f"{theta:g}"]
        + [
            _compute_merged_ap(
                benchmark, _fit_paper_merger(benchmark, pair, d, theta), _run_nms(benchmark, pair)
            )
            for pair in PAIRS
        ]
        for d, theta in cases
    )
    print_table("PRAE, Table 2: AP", ["d", "θ", *PAIR_NAMES], rows)


def _merge_with_nms(members: Sequence[Detections]) -> Detections:
    columns = zip(
        *((member.boxes, member.scores, member.classes) for member in members), strict=True
    )
    boxes, accumulators, classes = map(np.concatenate, columns)
    pooled = Detections(boxes, accumulators, classes)
    return GreedyNms(pooled, Settings(score_threshold=0)).run_method(GreedyMethod(0.7))


def report_prae_table_4(benchmark: AccuracyBenchmark) -> None:
    """Print ensemble AP as each component of PRAE is added."""

    def compute_column(pair: Sequence[str]) -> dict[str, float]:
        greedy, bandit = (
            _fit_paper_merger(benchmark, pair, theta=0),
            _fit_paper_merger(benchmark, pair),
        )
        merges: dict[str, Merge] = {
            "NMS": _merge_with_nms,
            "NMS + PRAE": lambda members: _merge_with_nms(greedy.calibrate_members(members)),
            "NMS + PRAE + bandit": lambda members: _merge_with_nms(
                bandit.calibrate_members(members)
            ),
            "PRAE + bandit + P-NMS": bandit,
        }
        return {
            name: _compute_merged_ap(benchmark, merge, _run_nms(benchmark, pair))
            for name, merge in merges.items()
        }

    columns = list(map(compute_column, PAIRS))
    rows = ([name, *(column[name] for column in columns)] for name in columns[0])
    print_table("PRAE, Table 4: AP", ["Method", *PAIR_NAMES], rows)


def report_defaults(benchmark: AccuracyBenchmark) -> None:
    """Print ensemble AP at each step from the paper's PRAE to the default configuration."""
    sources: dict[str, Callable[[str, str], ImageDetections]] = {
        "NMS 0.65": benchmark.run_greedy,
        "`eval`": lambda model, split: benchmark.get_clustered(model, "eval", split),
        "`eval`, like NMS": lambda model, split: benchmark.recluster_candidates(
            model, "eval", split, **NMS_LIKE_SETTINGS
        ),
    }
    steps = [(source, "paper", "paper") for source in sources]
    steps += [("NMS 0.65", "monotone", merge) for merge in ("paper", "weighted")]
    steps += [("`eval`", "monotone", "weighted")]

    def compute_step_ap(pair: Sequence[str], source: str, method: str, merge: str) -> float:
        fit, test = ([sources[source](model, split) for model in pair] for split in ("fit", "test"))
        return _compute_merged_ap(benchmark, benchmark.fit_merger(fit, merge, method=method), test)

    rows = ([*step, *(compute_step_ap(pair, *step) for pair in PAIRS)] for step in steps)
    print_table(
        "From the paper to the default: AP", ["Members", "Table", "P-NMS", *PAIR_NAMES], rows
    )


if __name__ == "__main__":
    run_parts(
        __doc__, [report_cp_cluster, report_prae_table_2, report_prae_table_4, report_defaults]
    )

"""The figures of docs/accuracy.md: `python -m benchmarks.accuracy --data DIRECTORY`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any, cast

import numpy as np
import onnx

from prae_deploy import append, p_nms
from prae_deploy.cli.console import track_progress
from prae_deploy.evaluation.baselines import GreedyMethod
from prae_deploy.evaluation.comparison import fuse_boxes
from prae_deploy.evaluation.evaluate import evaluate_model
from prae_deploy.evaluation.matching import Matcher
from prae_deploy.fitting.calibrate import calibrate_model
from prae_deploy.fitting.context import ContextInputs
from prae_deploy.fitting.ensemble.fit import fit_ensemble
from prae_deploy.fitting.tables import fit_tables
from prae_deploy.graph import io
from prae_deploy.runtime.pipeline import apply_table
from prae_deploy.spec.settings import TableOptions

from .recordings import MODELS, PAIRS, AccuracyBenchmark, ImageDetections, print_table, run_parts

ENSEMBLES = (*PAIRS, MODELS)
# AP at `paper` and `eval`, and F1 and duplicates at `deploy`, from an independent implementation.
EXPECTED = {"yolov5n": (0.2181, 0.2185, 0.5579, 0.008), "yolov8n": (0.2768, 0.2767, 0.5814, 0.003)}
TOLERANCE = 0.001


def report_presets(benchmark: AccuracyBenchmark) -> None:
    """Print each preset's metrics, and exit with an error if they differ from `EXPECTED`."""
    measured = {}
    for model in MODELS:
        deploy = benchmark.compute_metrics(benchmark.get_clustered(model, "deploy")).summary
        aps = [
            benchmark.compute_ap(benchmark.get_clustered(model, name)) for name in ("paper", "eval")
        ]
        measured[model] = [*aps, deploy["f1"], deploy["duplicates"]]
    header = "Model", "AP, `paper`", "AP, `eval`", "F1, `deploy`", "Duplicates, `deploy`"
    print_table("The presets", header, ([model, *row] for model, row in measured.items()))
    for model, expected in EXPECTED.items():
        if any(abs(a - b) > TOLERANCE for a, b in zip(measured[model], expected, strict=True)):
            sys.exit(f"{model}: measured {measured[model]}, expected {expected} ± {TOLERANCE}")


def report_baselines(benchmark: AccuracyBenchmark) -> None:
    """Print `evaluate --compare` at `deploy`. This reruns the networks."""
    labels = benchmark.get_annotations_path("test"), benchmark.images
    columns = [
        evaluate_model(
            benchmark.get_model_path(model),
            *labels,
            compare=True,
            rect=False,
            threads=benchmark.threads,
            track=track_progress,
        )["compare"]
        for model in MODELS
    ]

    def format_cell(row: dict[str, Any], metric: str, gain: str) -> str:
        bounds = ", ".join(f"{100 * end:+.2f}" for end in row.get(f"{gain}_gain_interval", ()))
        return f"{100 * row[metric]:.2f}" + f" ({bounds})" * bool(bounds)

    for title, keys in {"AP": ("ap", "ap"), "Best F1": ("best_f1", "f1")}.items():
        rows = (
            [results[0]["method"], *(format_cell(row, *keys) for row in results)]
            for results in zip(*columns, strict=True)
        )
        print_table(
            f"{title}, with the 95% interval of CP-Cluster's gain", ["Method", *MODELS], rows
        )


def report_conf(benchmark: AccuracyBenchmark) -> None:
    """Print the metrics of `deploy`'s output after a downstream threshold of 0.5."""

    def format_metrics(run: ImageDetections) -> str:
        confident = [detections[detections.scores > 0.5] for detections in run]
        precision, f1 = (
            benchmark.compute_metrics(confident).summary["precision"],
            benchmark.compute_metrics(run).summary["f1"],
        )
        return f"{sum(map(len, confident)):,}; {100 * precision:.1f}; {100 * f1:.2f}"

    def make_row(model: str) -> list[str]:
        nms = benchmark.run_greedy(model, "test", GreedyMethod(0.45), "deploy")
        raised = benchmark.recluster_candidates(model, "deploy", raise_scores=True)
        return [
            model,
            *map(format_metrics, (nms, benchmark.get_clustered(model, "deploy"), raised)),
        ]

    header = "Model", "NMS 0.45", "`deploy`", "`--raise-scores`"
    print_table("Boxes above 0.5; their precision; F1 above 0.25", header, map(make_row, MODELS))


def _evaluate_graph(benchmark: AccuracyBenchmark, model: onnx.ModelProto) -> Mapping[str, Any]:
    with TemporaryDirectory() as directory:
        io.save_model(model, path := Path(directory, "fused.onnx"))
        return evaluate_model(
            path,
            benchmark.get_annotations_path("test"),
            benchmark.images,
            threads=benchmark.threads,
            track=track_progress,
        )


def report_rect(benchmark: AccuracyBenchmark) -> None:
    """Print the AP at `eval` without and with `rect`. This reruns the networks."""

    def make_row(model: str) -> list[str | float]:
        square = benchmark.compute_ap(benchmark.get_clustered(model, "eval"))
        fused = append(benchmark.get_model_path(model), "eval", rect=True)
        rect = _evaluate_graph(benchmark, fused)["ap"]
        return [model, square, rect, rect - square]

    print_table("AP with rect", ("Model", "Square", "`--rect`", "Change"), map(make_row, MODELS))


def report_calibration(benchmark: AccuracyBenchmark) -> None:
    """Print the calibration error and accuracy of calibrated graphs. This reruns the networks."""

    def make_row(model: str, preset: str) -> list[str | float]:
        labels = benchmark.get_annotations_path("fit"), benchmark.images
        table = calibrate_model(
            benchmark.get_model_path(model),
            *labels,
            preset,
            rect=False,
            threads=benchmark.threads,
            track=track_progress,
        )[0].table
        after = _evaluate_graph(
            benchmark, append(benchmark.get_model_path(model), preset, calibration=table)
        )
        uncalibrated = benchmark.compute_metrics(benchmark.get_clustered(model, preset))
        before: Mapping[str, Any] = {**uncalibrated.summary, **uncalibrated.compute_details()}
        metric = "f1" if preset == "deploy" else "ap"
        return [model, f"`{preset}`", before["ece"], after["ece"], before[metric], after[metric]]

    header = "Model", "Preset", "Error before", "Error after", "F1 or AP before", "F1 or AP after"
    print_table(
        "Calibration",
        header,
        (make_row(model, preset) for preset in ("deploy", "eval") for model in MODELS),
    )


def report_context(benchmark: AccuracyBenchmark) -> None:
    """Print the accuracy gain of graphs with a context network. This reruns the networks."""

    def make_row(model: str, preset: str) -> list[str | float]:
        labels, metric = (
            (benchmark.get_annotations_path("fit"), benchmark.images),
            "f1" if preset == "deploy" else "ap",
        )
        fit, _ = calibrate_model(
            benchmark.get_model_path(model),
            *labels,
            preset,
            rect=False,
            method="context",
            threads=benchmark.threads,
        )
        after = _evaluate_graph(
            benchmark, append(benchmark.get_model_path(model), preset, calibration=fit.table)
        )
        uncalibrated = benchmark.compute_metrics(benchmark.get_clustered(model, preset))
        before = cast(float, dict(uncalibrated.summary)[metric])
        return [
            model,
            f"`{preset}`",
            fit.table.method,
            before,
            after[metric],
            after[metric] - before,
        ]

    header = "Model", "Preset", "Table", "F1 or AP before", "After", "Gain"
    print_table(
        "Context",
        header,
        (make_row(model, preset) for preset in ("eval", "deploy") for model in MODELS),
    )


def report_few_images(benchmark: AccuracyBenchmark) -> None:
    """Print the AP gain of a context network fitted on random subsets of 100 images."""

    def compute_gain(model: str, seed: int) -> float:
        dataset, run = benchmark.get_dataset("fit"), benchmark.get_clustered(model, "eval", "fit")
        indices, matcher = (
            np.random.default_rng(seed).permutation(len(run))[:100],
            Matcher(dataset.labelled_classes),
        )
        for index in indices:
            matcher.add_image(run[index], dataset.samples[index].ground_truth)
        inputs = ContextInputs.from_detections([run[index] for index in indices], None)
        (fit,) = fit_tables({model: matcher.get_overlaps()}, TableOptions("context"), [inputs])
        test = benchmark.get_clustered(model, "eval")
        return benchmark.compute_ap(
            apply_table(fit.table, detections) for detections in test
        ) - benchmark.compute_ap(test)

    rows = ([model, *(compute_gain(model, seed) for seed in range(8))] for model in MODELS)
    print_table("AP gained by context on 100 images", ["Draw", *map(str, range(8))], rows)


def _fuse_members(members: Sequence[ImageDetections], method: str = "WBF") -> ImageDetections:
    return [fuse_boxes(method, detections, 300) for detections in zip(*members, strict=True)]


def report_ensembles(benchmark: AccuracyBenchmark) -> None:
    """Print the AP of ensemble graphs and of the fusion baselines. This reruns the networks."""

    def make_row(models: Sequence[str]) -> list[str | float]:
        paths, labels = (
            list(map(benchmark.get_model_path, models)),
            (benchmark.get_annotations_path("fit"), benchmark.images),
        )
        graph, fitted = fit_ensemble(
            paths, *labels, "eval", threads=benchmark.threads, track=track_progress
        )
        weights = ", ".join(f"{weight:.2f}" for weight in fitted.merger.compute_mean_weights())
        after_nms = [benchmark.run_greedy(name, "test") for name in models]
        best = max(benchmark.compute_ap(benchmark.get_clustered(name, "eval")) for name in models)
        others = (
            benchmark.compute_ap(_fuse_members(after_nms, method)) for method in ("NMW", "WBF")
        )
        return [" + ".join(models), best, *others, _evaluate_graph(benchmark, graph)["ap"], weights]

    header = "Members", "Best member", "NMW", "WBF", "`ensemble`", "Fitted weights"
    print_table("Ensemble AP", header, map(make_row, ENSEMBLES))


def report_warping(benchmark: AccuracyBenchmark) -> None:
    """Print ensemble AP with the first member's scores raised to a power."""

    def make_row(models: Sequence[str], power: float) -> list[str | float]:
        def warp_scores(runs: list[ImageDetections]) -> list[ImageDetections]:
            return [
                [replace(detections, scores=detections.scores**power) for detections in runs[0]],
                *runs[1:],
            ]

        fit, test = (
            warp_scores([benchmark.get_clustered(model, "eval", split) for model in models])
            for split in ("fit", "test")
        )
        prae_ap = benchmark.compute_ap(map(benchmark.fit_merger(fit), zip(*test, strict=True)))
        wbf_ap = benchmark.compute_ap(
            _fuse_members(warp_scores([benchmark.run_greedy(name, "test") for name in models]))
        )
        return [" + ".join(models), f"s^{power:g}", prae_ap, wbf_ap]

    rows = (make_row(models, power) for models in PAIRS for power in (1, 3, 0.5))
    print_table(
        "AP with the first member's scores warped", ("Members", "Scores", "PRAE", "WBF"), rows
    )


def report_costs(benchmark: AccuracyBenchmark) -> None:
    """Print the CPU time of merging, interleaved with WBF, and of fitting a table."""
    rows = []
    for models in ENSEMBLES:
        images = list(
            zip(*(benchmark.get_clustered(name, "eval") for name in models), strict=True)
        )[:200]
        p_nms_seconds = wbf_seconds = 0.0
        fuse_boxes("WBF", images[0], 300)  # The first call imports modules.
        for members in images:
            start, _, middle = process_time(), p_nms(members), process_time()
            fuse_boxes("WBF", members, 300)
            p_nms_seconds, wbf_seconds = (
                p_nms_seconds + middle - start,
                wbf_seconds + process_time() - middle,
            )
        times = (f"{1e3 * seconds / len(images):.3f}" for seconds in (p_nms_seconds, wbf_seconds))
        rows.append([" + ".join(models), *times, f"{wbf_seconds / p_nms_seconds:.0f}×"])
    print_table("Merging one image, in ms", ("Members", "`p_nms`", "WBF", "Ratio"), rows)

    dataset, run = benchmark.get_dataset("test"), benchmark.get_clustered("yolov5n", "eval")
    start, matcher = process_time(), Matcher(dataset.labelled_classes)
    for detections, sample in islice(cycle(zip(run, dataset.samples, strict=True)), 5000):
        matcher.add_image(detections, sample.ground_truth)
    (fit,) = fit_tables({"yolov5n": matcher.get_overlaps()}, TableOptions())
    row = f"{fit.table.fitted_on['detections']:,}", f"{process_time() - start:.2f}"
    print_table("Matching and fitting 5,000 images", ("Detections", "Seconds"), [row])


if __name__ == "__main__":
    run_parts(
        __doc__,
        [
            report_presets,
            report_baselines,
            report_conf,
            report_rect,
            report_calibration,
            report_context,
            report_few_images,
            report_ensembles,
            report_warping,
            report_costs,
        ],
    )

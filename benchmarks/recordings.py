"""Cached network outputs on the labelled images, for the accuracy and ablation scripts."""

import argparse
import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from prae_deploy import Detections, cp_cluster
from prae_deploy.cli.console import track_progress
from prae_deploy.data.dataset import Dataset
from prae_deploy.data.formats import read_dataset
from prae_deploy.data.labelled_images import LabelledImages
from prae_deploy.evaluation.accumulator import MethodDetections, MetricAccumulator
from prae_deploy.evaluation.baselines import NMS, GreedyMethod, GreedyNms
from prae_deploy.evaluation.runner import ModelRunner
from prae_deploy.fitting.ensemble.merging import EnsembleSample, Merger, fit_merger
from prae_deploy.spec.calibration import CalibrationTable
from prae_deploy.spec.letterbox import LetterboxTransform
from prae_deploy.spec.settings import (
    PRESETS,
    InputOptions,
    MergeSettings,
    Options,
    RuntimeOptions,
    Settings,
    TableOptions,
)

MODELS = ("yolov5n", "yolox_nano", "yolov8n", "yolo11n")
PAIRS = (MODELS[:2], MODELS[2:])
SETTINGS = {preset: Settings.from_preset(preset) for preset in PRESETS}
_CONTEXT_TABLE = CalibrationTable.create_identity(Settings.max_detections)

ImageDetections = list[Detections]
"""A method's detections in each image of a split, in the image's pixels."""


class Recording(NamedTuple):
    """One image's candidates and detections, by preset, in the network's pixels."""

    candidates: dict[str, Detections]
    clustered: dict[str, Detections]
    transform: LetterboxTransform

    def map_to_image(self, detections: Detections) -> Detections:
        """Convert the boxes of `detections` from network pixels to image pixels."""
        return replace(detections, boxes=self.transform.map_boxes_to_image(detections.boxes))


class AccuracyBenchmark:
    """Detections and metrics of the models on the "fit" and "test" splits.

    Args:
        data: Contains models/NAME.onnx, coco/fit.json, coco/test.json and coco/images/.
        cache_directory: Stores the recordings as pickles between runs, so it must be trusted.
        threads: ONNX Runtime's thread count.
    """

    def __init__(
        self, data: Path, cache_directory: Path | None = None, threads: int | None = None
    ) -> None:
        self.data, self.cache_directory, self.threads = data, cache_directory, threads
        self.images = data / "coco" / "images"
        self.get_dataset = cache(self._read_dataset)
        self.get_recordings = cache(self._load_recordings)
        self.run_greedy = cache(self._run_greedy)

    def get_model_path(self, name: str) -> Path:
        return self.data / "models" / f"{name}.onnx"

    def get_annotations_path(self, split: str) -> Path:
        return self.data / "coco" / f"{split}.json"

    def get_clustered(self, model: str, preset: str, split: str = "test") -> ImageDetections:
        """Return the recorded CP-Cluster detections of `model` at `preset`."""
        return [
            recording.map_to_image(recording.clustered[preset])
            for recording in self.get_recordings(model, split)
        ]

    def recluster_candidates(
        self, model: str, preset: str, split: str = "test", **options: Any
    ) -> ImageDetections:
        """Cluster the recorded candidates at `preset` with `options`, at a fused model's limits."""
        options |= {"max_detections": Settings.max_detections}
        return [
            recording.map_to_image(
                cp_cluster(
                    detections.boxes, detections.scores, detections.classes, preset, **options
                )
            )
            for recording in self.get_recordings(model, split)
            for detections in [recording.candidates["deploy" if preset == "deploy" else "eval"]]
        ]

    def compute_metrics(self, run: Iterable[Detections], split: str = "test") -> MetricAccumulator:
        """Match `run`, which has each image's detections, against the ground truth of `split`."""
        dataset = self.get_dataset(split)
        accumulator = MetricAccumulator(dataset.labelled_classes)
        for detections, sample in zip(run, dataset.samples, strict=True):
            accumulator.add_image(MethodDetections(detections, detections), sample.ground_truth)
        return accumulator

    def compute_ap(self, run: Iterable[Detections]) -> float:
        """Return the COCO AP of `run` on the test split."""
        return self.compute_metrics(run).summary["ap"] or 0.0

    def fit_merger(
        self, members: Sequence[ImageDetections], merge: str = "weighted", **options: Any
    ) -> Merger:
        """Fit an ensemble to the `members`' detections on the fit split, with table `options`."""
        dataset = self.get_dataset("fit")
        samples = [
            EnsembleSample(detections, sample.ground_truth)
            for sample, *detections in zip(dataset.samples, *members, strict=True)
        ]
        can_detect = np.ones((len(dataset.names), len(members)), bool)
        names = [f"member {index}" for index in range(len(members))]
        fit_options = TableOptions(**options), MergeSettings(merge)  # type: ignore[arg-type]
        return fit_merger(samples, names, can_detect, dataset.labelled_classes, *fit_options)

    def _read_dataset(self, split: str) -> Dataset:
        return read_dataset(self.get_annotations_path(split), self.images)

    def _run_greedy(
        self, model: str, split: str, method: GreedyMethod = NMS, preset: str = "eval"
    ) -> ImageDetections:
        return [
            recording.map_to_image(
                GreedyNms(recording.candidates[preset], SETTINGS[preset]).run_method(method)
            )
            for recording in self.get_recordings(model, split)
        ]

    def _load_recordings(self, model: str, split: str) -> list[Recording]:
        file = self.cache_directory and self.cache_directory / f"{model}-{split}.pickle"
        if file and file.exists():
            return pickle.loads(file.read_bytes())
        options = Options(
            image=InputOptions(rect=False), runtime=RuntimeOptions(threads=self.threads)
        )
        runner, recordings = ModelRunner(self.get_model_path(model), options), []
        specs = {
            preset: replace(runner.metadata.spec, settings=settings)
            for preset, settings in SETTINGS.items()
        }
        for image, _ in LabelledImages(self.get_dataset(split), track_progress).iter_images():
            outputs = runner.run_network(image)
            candidates = {
                name: outputs.select_candidates(specs[name]) for name in ("eval", "deploy")
            }
            # The identity table adds the context features, but would undo deploy's score cap.
            clustered: dict[str, Detections] = {
                preset: outputs.cluster_member(spec.replace_tables([_CONTEXT_TABLE]))
                for preset, spec in specs.items()
            } | {"deploy": outputs.cluster_member(specs["deploy"])}
            recordings.append(Recording(candidates, clustered, outputs.transform))
        if file:
            file.write_bytes(pickle.dumps(recordings))
        return recordings


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table. Numeric cells are fractions, and are printed as percentages."""
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        cells = (
            f"{100 * float(cell):.2f}" if isinstance(cell, Real) else str(cell) for cell in row
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def run_parts(
    description: str | None, parts: Sequence[Callable[[AccuracyBenchmark], None]]
) -> None:
    """Parse the command line, and run the `parts` that it names without their `report_` prefix."""
    parts_by_name = {part.__name__.removeprefix("report_"): part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(parts_by_name)}; all by default"
    )
    parser.add_argument("--data", type=Path, required=True, help="contains models/ and coco/")
    parser.add_argument("--keep", type=Path, help="A trusted directory that caches the recordings.")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts_by_name):
        parser.error(f"unknown part {unknown.pop()!r}")
    benchmark = AccuracyBenchmark(arguments.data, arguments.keep, arguments.threads)
    for name in arguments.parts or parts_by_name:
        parts_by_name[name](benchmark)

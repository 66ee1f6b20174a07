"""Oriented boxes against Ultralytics: `python -m benchmarks.oriented --data DIRECTORY`.

DOTA scenes are measured as separate tiles of 1024 pixels, and whole. AP is measured at the `eval`
preset, and the best F1 and the time at `deploy`, on one thread.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import torch
from ultralytics.utils.metrics import batch_probiou
from ultralytics.utils.nms import TorchNMS, non_max_suppression

from prae_deploy import Detections, append, postprocess
from prae_deploy.benchmark.timing import time_interleaved
from prae_deploy.data.dataset import GroundTruth, Label
from prae_deploy.data.formats import read_dataset
from prae_deploy.data.images import Image
from prae_deploy.data.labelled_images import LabelledImages, skip_progress
from prae_deploy.data.oriented_boxes import compute_hulls
from prae_deploy.evaluation.accumulator import MethodDetections, MetricAccumulator
from prae_deploy.evaluation.precision import compute_average_precision
from prae_deploy.head_analysis.loader import open_model
from prae_deploy.runtime.backends.onnxruntime import open_session
from prae_deploy.runtime.tiles import ViewRunner
from prae_deploy.spec.settings import ORIENTED_SETTINGS, PRESETS, RuntimeOptions
from prae_deploy.spec.tiles import TileSpec

from .goals import format_maximum_goal, format_minimum_goal
from .recordings import print_table
from .sessions import Array

TILE_SIZE, CLASS_COUNT = 1024, 15
TILES = TileSpec((TILE_SIZE, TILE_SIZE), 0.2, "letterbox", {}, False)
THRESHOLDS = {"deploy": 0.25, "eval": PRESETS["eval"]["score_threshold"]}
NMS_IOUS = 0.3, 0.5, 0.7
# As in Ultralytics' DOTA tools: the part of an object that a tile must hold, and the IoU of the
# NMS that merges tiles.
MIN_VISIBLE_FRACTION, MERGE_IOU = 0.7, 0.3
CP_CLUSTER = "CP-Cluster"

type Metrics = dict[str, MetricAccumulator]


def iter_tiles(image: Image) -> Iterator[tuple[Array, Array]]:
    """Yield the x, y origin and the network input of each tile of `--tile`."""
    size = np.array(image.shape[:2], float)
    for index in range(1, TILES.count_frame_views(image.shape)):
        top, left = TILES.locate_tiles(size, np.array([index], float)).astype(int)
        rgb = image[top : top + TILE_SIZE, left : left + TILE_SIZE, ::-1]
        yield np.array([left, top]), rgb.transpose(2, 0, 1)[None].astype(np.float32) / 255


def crop_labels(objects: GroundTruth, origin: Array) -> GroundTruth:
    """Return the objects in a tile. Those that are mostly outside it are ignored in the metrics."""
    polygons = objects.quadrilaterals - origin
    labels = []
    for polygon, category in zip(polygons, objects.classes, strict=True):
        weights = np.linspace(0.05, 0.95, 10)[:, None]
        first, second = (
            polygon[a] + weights * (polygon[b] - polygon[a]) for a, b in ((0, 1), (3, 2))
        )
        points = first + weights[:, None] * (second - first)
        if fraction := ((points >= 0) & (points < TILE_SIZE)).all(axis=-1).mean():
            box, outline = [*polygon.min(axis=0), *polygon.max(axis=0)], [polygon.ravel().tolist()]
            is_cut = fraction < MIN_VISIBLE_FRACTION
            labels.append(Label(box, category, difficult=is_cut, segmentation=outline))
    return GroundTruth.from_labels(labels)


def run_ultralytics(output: Array, preset: str, iou: float) -> Array:
    """Return rows of cx, cy, w, h, angle, score and class, with the limit of CP-Cluster."""
    (rows,) = non_max_suppression(
        torch.from_numpy(output),
        THRESHOLDS[preset],
        iou,
        multi_label=preset == "eval",
        max_det=ORIENTED_SETTINGS["max_detections"],
        nc=CLASS_COUNT,
        rotated=True,
    )
    return rows.numpy()[:, [0, 1, 2, 3, 6, 4, 5]]


def merge_tiles(tiles: list[Array]) -> Array:
    """Apply Ultralytics' rotated NMS to each class of all tiles' rows."""
    rows, kept = np.concatenate(tiles), []
    for category in np.unique(rows[:, 6]):
        members = torch.from_numpy(rows[rows[:, 6] == category])
        indices = TorchNMS.fast_nms(
            members[:, :5], members[:, 5], MERGE_IOU, iou_func=batch_probiou
        )
        kept.append(members[indices].numpy())
    return np.concatenate([rows[:0], *kept])


def to_detections(rows: Array) -> Detections:
    rows = rows[np.argsort(-rows[:, 5], kind="stable")]
    boxes = rows[:, :5]
    return Detections(
        compute_hulls(boxes), rows[:, 5], rows[:, 6].astype(np.int32), oriented_boxes=boxes
    )


def pair_detections(by_preset: Iterable[Detections]) -> MethodDetections:
    thresholded, ranked = by_preset
    return MethodDetections(thresholded, ranked)


def measure_accuracy(model: Path, annotations: Path) -> tuple[Metrics, Metrics]:
    """Return each method's metrics on the tiles, and on the whole scenes."""
    dataset, session = read_dataset(annotations), open_session(onnx.load(model), threads=1)
    on_tiles, on_scenes = (
        defaultdict[str, MetricAccumulator](lambda: MetricAccumulator(dataset.labelled_classes))
        for _ in range(2)
    )
    tiled = {preset: open_model(append(model, preset, tile=True)) for preset in THRESHOLDS}
    deploy_spec, eval_spec = (x.metadata.spec for x in tiled.values())
    view_runner = ViewRunner(tiled["eval"], RuntimeOptions(threads=1))
    for image, objects in LabelledImages(dataset, skip_progress).iter_images():
        scene_rows = defaultdict[tuple[float, str], list[Array]](list)
        for origin, batch in iter_tiles(image):
            (output,), labels = session.run(None, {"images": batch}), crop_labels(objects, origin)
            clustered = (postprocess(output, "yolov8-obb", preset)[0] for preset in THRESHOLDS)
            on_tiles[CP_CLUSTER].add_image(pair_detections(clustered), labels)
            for iou in NMS_IOUS:
                rows = {preset: run_ultralytics(output, preset, iou) for preset in THRESHOLDS}
                detections = pair_detections(map(to_detections, rows.values()))
                on_tiles[f"Rotated NMS {iou}"].add_image(detections, labels)
                for preset, values in rows.items():
                    values[:, :2] += origin
                    scene_rows[iou, preset].append(values)
        views = view_runner.run_views(image, eval_spec)
        clustered = (views.postprocess(spec)[0] for spec in (deploy_spec, eval_spec))
        on_scenes[CP_CLUSTER].add_image(
            pair_detections(map(views.map_to_image, clustered)), objects
        )
        for iou in NMS_IOUS:
            merged = (to_detections(merge_tiles(scene_rows[iou, preset])) for preset in THRESHOLDS)
            on_scenes[f"Rotated NMS {iou}"].add_image(pair_detections(merged), objects)
    return on_tiles, on_scenes


def print_accuracy(title: str, metrics: Metrics, ap_goal: float, f1_goal: float) -> None:
    """Print each method's metrics, and CP-Cluster's gain over the best of the others."""
    values = {
        name: [
            100 * (x.summary["ap"] or 0),
            100 * compute_average_precision(x.ranked, by_objects=True).mean(),
            100 * x.summary["f1"],
            100 * x.summary["best_f1"],
        ]
        for name, x in metrics.items()
    }
    rows = [[name, *(f"{value:.2f}" for value in row)] for name, row in values.items()]
    gains = np.subtract(values.pop(CP_CLUSTER), np.max([*values.values()], axis=0))
    goals = map(format_minimum_goal, gains, (ap_goal, ap_goal, f1_goal, f1_goal))
    rows.append(["Gain over the best", *goals])
    print_table(title, ["Method", "AP", "AP, classes weighted by objects", "F1", "Best F1"], rows)


def print_times(model: Path, annotations: Path, seconds: float) -> None:
    """Time the fused model and the unfused one, without any NMS, on each scene's first tile."""
    fused = open_session(append(model), threads=1)
    unfused = open_session(onnx.load(model), threads=1)
    methods = {
        "fused": lambda batch: fused.run(None, {"images": batch}),
        "unfused": lambda batch: unfused.run(None, {"images": batch}),
    }
    rows = []
    labelled = LabelledImages(read_dataset(annotations), skip_progress)
    for sample, (image, _) in zip(labelled.dataset.samples, labelled.iter_images(), strict=True):
        timings = time_interleaved(methods, [next(iter_tiles(image))[1]], seconds)
        ratio = timings["fused"].median / timings["unfused"].median
        rows.append([sample.path.stem, format_maximum_goal(ratio, 0.85)])
    print_table("Latency relative to the unfused model", ["Scene", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="contains models/ and dota/")
    parser.add_argument("--only", choices=["accuracy", "time"])
    parser.add_argument("--seconds", type=float, default=5.0, help="the duration of timing per row")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    paths = arguments.data / "models/yolo11n-obb.onnx", arguments.data / "dota/data.yaml"
    if arguments.only != "time":
        on_tiles, on_scenes = measure_accuracy(*paths)
        print_accuracy("Tiles of 1024 pixels", on_tiles, 0.5, -0.3)
        print_accuracy("Whole scenes", on_scenes, 0.0, 0.0)
    if arguments.only != "accuracy":
        print_times(*paths, arguments.seconds)


if __name__ == "__main__":
    main()

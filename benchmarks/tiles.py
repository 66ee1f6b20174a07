"""`--tile` against SAHI and supervision, on mosaics: `python -m benchmarks.tiles --data DIRECTORY`.

All methods get the same tiles and thresholds, and one thread. The peers run the unfused model with
torchvision's NMS in each tile. AP is measured at the `eval` preset; F1 and time at `deploy`.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched, islice
from pathlib import Path
from time import process_time
from typing import Any

import cv2
import numpy as np
import onnx
import supervision
import torch
from sahi.logger import logger as sahi_logger
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction
from torchvision.ops import batched_nms

from prae_deploy import Detections, Detector, append, postprocess
from prae_deploy.data.dataset import Dataset, GroundTruth, Label
from prae_deploy.data.formats import read_dataset
from prae_deploy.data.images import Image
from prae_deploy.data.labelled_images import LabelledImages, skip_progress
from prae_deploy.evaluation.accumulator import MethodDetections, MetricAccumulator
from prae_deploy.runtime.preprocessing import preprocess_images
from prae_deploy.spec.metadata import PAD_VALUE, ModelMetadata
from prae_deploy.spec.settings import Settings

from .goals import format_minimum_goal
from .recordings import print_table
from .sessions import Array, open_plain_session

GRID, CELL_HEIGHT, CELL_WIDTH = 4, 360, 480
FRAME_SIZE = GRID * CELL_HEIGHT, GRID * CELL_WIDTH
TIMED_MOSAIC_COUNT = 10
AP_GAIN_GOAL = 1.5
TILE_NMS_IOU = {"deploy": 0.45, "eval": 0.65}
FUSED = "`--tile`"

type Method = Callable[[Image], Detections]


def iter_mosaics(dataset: Dataset) -> Iterator[tuple[Image, GroundTruth]]:
    """Yield grids of the images, each scaled into its cell, with their labels."""
    for cells in batched(LabelledImages(dataset, skip_progress).iter_images(), GRID**2):
        mosaic, labels = np.full((*FRAME_SIZE, 3), PAD_VALUE, np.uint8), list[Label]()
        for index, (image, objects) in enumerate(cells):
            top, left = index // GRID * CELL_HEIGHT, index % GRID * CELL_WIDTH
            scale = min(CELL_HEIGHT / image.shape[0], CELL_WIDTH / image.shape[1])
            scaled = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            mosaic[top : top + scaled.shape[0], left : left + scaled.shape[1]] = scaled
            boxes = objects.boxes * scale + [left, top, left, top]
            labels += map(Label, boxes, objects.classes, objects.crowd)
        yield mosaic, GroundTruth.from_labels(labels)


class NmsDetector:
    """An unfused model with NMS. While `cache` is a dict, equal images run the network once."""

    def __init__(self, path: Path, metadata: ModelMetadata) -> None:
        self._run, self._metadata = open_plain_session(onnx.load(path)), metadata
        self.cache: dict[bytes, Array] | None = None

    def detect_image(self, preset: str, image: Image) -> Detections:
        batch, (transform,) = preprocess_images([image], self._metadata.preprocessing)
        cache, key = ({}, b"") if self.cache is None else (self.cache, image.tobytes())
        if key not in cache:
            cache[key] = self._run({self._metadata.input: batch})[0]
        limits = {"max_candidates": 30_000, "max_detections": 30_000}
        no_clustering = {"iou_threshold": 1.0, "friend_threshold": 1.0, "vote": False}
        options: dict[str, Any] = limits | no_clustering | {"iterations": 1}
        (rows,) = postprocess(cache[key], self._metadata.family, preset, **options)
        columns = map(torch.from_numpy, (rows.boxes, rows.scores, rows.classes))
        rows = rows[batched_nms(*columns, TILE_NMS_IOU[preset]).numpy()[: Settings.max_detections]]
        rows = Detections(transform.map_boxes_to_image(rows.boxes), rows.scores, rows.classes)
        return rows[(rows.boxes[:, 2:] > rows.boxes[:, :2]).all(axis=1)]


class SahiModel(DetectionModel):
    """`model` is a `Method`."""

    def set_model(self, model: Method, **_: object) -> None:
        self.model = model

    def perform_inference(self, image: Image) -> None:
        self._original_predictions = self.model(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list: Any = None, full_shape_list: Any = None
    ) -> None:
        rows = self._original_predictions
        offsets = {"shift_amount": shift_amount_list[0], "full_shape": full_shape_list[0]}
        self._object_prediction_list_per_image = [
            [
                ObjectPrediction(box, label, str(label), score=score, **offsets)
                for box, label, score in zip(
                    rows.boxes.tolist(), rows.classes.tolist(), rows.scores.tolist(), strict=True
                )
            ]
        ]


def make_peers(detect_tile: Method, metadata: ModelMetadata) -> dict[str, Method]:
    """Return each peer with its default merge and with the other overlap metric, by name."""
    tiles, frame_size = metadata.spec.tiles, np.array(FRAME_SIZE, float)
    assert tiles
    origins = tiles.locate_tiles(
        frame_size, np.arange(tiles.count_frame_views(FRAME_SIZE))[:, None]
    )
    # With the overlaps of the even spread, the peers cut the same tiles to within a pixel.
    steps = [np.diff(np.unique(column)).max() for column in origins.T]
    (height, width), overlaps = tiles.size, np.subtract(tiles.size, steps).astype(int)
    model = SahiModel(
        model=detect_tile, device="cpu", confidence_threshold=metadata.settings.score_threshold
    )

    def run_sahi(image: Image, **options: Any) -> Detections:
        y_ratio, x_ratio = (overlaps + 0.5) / tiles.size
        rgb = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        result = get_sliced_prediction(
            rgb, model, height, width, y_ratio, x_ratio, verbose=0, **options
        )
        rows = [
            (*x.bbox.to_xyxy(), x.score.value, x.category.id) for x in result.object_prediction_list
        ]
        table = np.array(rows, np.float32).reshape(-1, 6)
        return _sort_detections(table[:, :4], table[:, 4], table[:, 5])

    def run_supervision(image: Image, **options: Any) -> Detections:
        slicer = supervision.InferenceSlicer(
            lambda tile: detect_tile(tile).to_supervision(),
            (width, height),
            tuple(overlaps[::-1].tolist()),
            **options,
        )
        result = slicer(image)
        return _sort_detections(result.xyxy, result.confidence, result.class_id)

    return {
        "SAHI": run_sahi,
        "SAHI, NMS by IoU": partial(
            run_sahi, postprocess_type="NMS", postprocess_match_metric="IOU"
        ),
        "InferenceSlicer": run_supervision,
        "InferenceSlicer, NMS by IoS": partial(run_supervision, overlap_metric="IOS"),
    }


def _sort_detections(boxes: Any, scores: Any, classes: Any) -> Detections:
    rows = Detections(boxes.astype(np.float32), scores.astype(np.float32), classes.astype(np.int32))
    return rows[np.argsort(-scores, kind="stable")]


def report_model(path: Path, dataset: Dataset, mosaic_count: int | None) -> None:
    """Print each method's AP, F1 and CPU time, and how `--tile` compares with the best peer."""
    detectors = {x: Detector(append(path, x, tile=True), threads=1) for x in TILE_NMS_IOU}
    nms_detector = NmsDetector(path, detectors["deploy"].card)
    methods: dict[str, dict[str, Method]] = {}
    for preset, detector in detectors.items():
        methods[preset] = make_peers(partial(nms_detector.detect_image, preset), detector.card)
        methods[preset][FUSED] = partial(_detect_one, detector)
    metrics = {name: MetricAccumulator(dataset.labelled_classes) for name in methods["deploy"]}
    seconds = defaultdict(list)
    for index, (mosaic, objects) in enumerate(islice(iter_mosaics(dataset), mosaic_count)):
        cache: dict[bytes, Array] = {}
        for name, accumulator in metrics.items():
            nms_detector.cache = None if index < TIMED_MOSAIC_COUNT else cache
            start = process_time()
            thresholded = methods["deploy"][name](mosaic)
            seconds[name].append(process_time() - start)
            nms_detector.cache = cache
            ranked = methods["eval"][name](mosaic)
            accumulator.add_image(MethodDetections(thresholded, ranked), objects)

    ap, f1 = ({n: m.summary[key] or 0.0 for n, m in metrics.items()} for key in ("ap", "f1"))
    times = {name: np.median(values[:TIMED_MOSAIC_COUNT]) for name, values in seconds.items()}
    print_table(
        f"{path.stem}, {len(seconds[FUSED])} mosaics",
        ("Method", "AP", "F1", "CPU time"),
        [(name, ap[name], f1[name], f"{1000 * times[name]:.0f} ms") for name in metrics],
    )
    peers = metrics.keys() - {FUSED}
    ap_gain, f1_gain = (100 * (x[FUSED] - max(x[name] for name in peers)) for x in (ap, f1))
    speedup = min(times[name] for name in peers) / times[FUSED]
    print(f"\nAP above the best peer: {format_minimum_goal(ap_gain, AP_GAIN_GOAL)}")
    print(f"F1 above the best peer: {format_minimum_goal(f1_gain, 0)}")
    print(f"Speed relative to the fastest peer: {format_minimum_goal(speedup, 1)}")


def _detect_one(detector: Detector, image: Image) -> Detections:
    return detector(image)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["yolov5n", "yolo11n"])
    parser.add_argument("--data", type=Path, required=True, help="contains models/ and coco/")
    parser.add_argument("--split", choices=["fit", "test"], default="test")
    parser.add_argument("--mosaics", type=int, help="Use only this many.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    sahi_logger.setLevel("ERROR")
    coco = arguments.data / "coco"
    dataset = read_dataset(coco / f"{arguments.split}.json", coco / "images")
    for name in arguments.models:
        report_model(arguments.data / "models" / f"{name}.onnx", dataset, arguments.mosaics)


if __name__ == "__main__":
    main()

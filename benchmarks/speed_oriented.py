"""The speed suite's section on oriented boxes. It requires the `ultralytics` package."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import prae_deploy
from benchmarks.checks import check_mutual_agreement
from benchmarks.goals import format_minimum_goal
from benchmarks.workloads import BenchmarkData, Floats
from prae_deploy.benchmark.report import TimingRow, TimingTable
from prae_deploy.benchmark.timing import time_interleaved
from prae_deploy.data.images import find_images, read_image
from prae_deploy.data.oriented_boxes import compute_corners
from prae_deploy.spec.head import AngleCoding, BoxCoding, Field, Head, Level

POSTPROCESS, ULTRALYTICS = "postprocess", "Ultralytics' rotated NMS"
TILE_SIZE, CLASS_COUNT = 1024, 15
# Ultralytics' limits on oriented boxes.
MAX_DETECTIONS, MAX_CANDIDATES = 1000, 30_000
SCORE_THRESHOLDS = {"deploy": 0.25, "eval": 0.01}
DECODED_HEAD = Head(
    (Level(Field(0, 0), Field(0, 4), extras=Field(0, 4 + CLASS_COUNT)),),
    (False,),
    CLASS_COUNT,
    BoxCoding.CXCYWH,
    num_extras=1,
    angle_coding=AngleCoding.RADIANS,
)


def time_oriented(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time `postprocess` and Ultralytics' rotated NMS on the central tile of each DOTA scene."""
    title = "Oriented head tensor to detections"
    if data.directory is None or not (data.directory / "dota").is_dir():
        return TimingTable(f"{title}: requires --data with dota/", "µs", [])
    rows = [
        _time_output(name, output, preset, seconds)
        for name, output in _iter_outputs(data.directory)
        for preset in SCORE_THRESHOLDS
    ]
    return TimingTable(title, "µs", rows)


def _iter_outputs(directory: Path) -> Iterator[tuple[str, Floats]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(directory / "models/yolo11n-obb.onnx", options)
    for path in find_images([directory / "dota/images/val"]):
        image = read_image(path)
        top, left = ((side - TILE_SIZE) // 2 for side in image.shape[:2])
        tile = image[top : top + TILE_SIZE, left : left + TILE_SIZE, ::-1]
        batch = tile.transpose(2, 0, 1)[None].astype(np.float32) / 255
        yield path.stem, session.run(None, {"images": batch})[0]


def _time_output(name: str, output: Floats, preset: str, seconds: float) -> TimingRow:
    from ultralytics.utils.nms import non_max_suppression  # No other section requires it.

    threshold = SCORE_THRESHOLDS[preset]

    def run_postprocess(sample: Floats) -> prae_deploy.Detections:
        return prae_deploy.postprocess(
            sample,
            DECODED_HEAD,
            preset,
            conf=threshold,
            max_detections=MAX_DETECTIONS,
            max_candidates=MAX_CANDIDATES,
        )[0]

    def run_ultralytics(sample: Floats) -> torch.Tensor:
        return non_max_suppression(
            torch.from_numpy(sample),
            threshold,
            multi_label=preset == "eval",
            max_det=MAX_DETECTIONS,
            max_nms=MAX_CANDIDATES,
            nc=CLASS_COUNT,
            rotated=True,
        )[0]

    detections, kept = run_postprocess(output), run_ultralytics(output).numpy()
    corners = compute_corners(kept[:, [0, 1, 2, 3, 6]])
    hulls = np.hstack([corners.min(axis=1), corners.max(axis=1)])
    expected = prae_deploy.Detections(hulls, kept[:, 4], kept[:, 5])
    check_mutual_agreement(f"{POSTPROCESS} and {ULTRALYTICS}", [detections], [expected])
    methods = {POSTPROCESS: run_postprocess, ULTRALYTICS: run_ultralytics}
    timings = time_interleaved(methods, [output], seconds)
    notes = {
        "Candidates": f"{detections.candidates:,}",
        "Speed-up": format_minimum_goal(
            timings[ULTRALYTICS].median / timings[POSTPROCESS].median, 4
        ),
    }
    return TimingRow(f"{name}, {preset}", timings, notes)

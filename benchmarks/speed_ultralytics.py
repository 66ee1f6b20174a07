"""The speed suite's section on whole calls, against Ultralytics' on the same ONNX file."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock

import numpy as np
import onnxruntime
import torch

import prae_deploy
from benchmarks.speed_models import make_full_hd_frames
from benchmarks.workloads import BenchmarkData
from prae_deploy import Detections, Detector, PraeError
from prae_deploy.benchmark.agreement import check_confident_agreement
from prae_deploy.benchmark.report import TimingRow, TimingTable
from prae_deploy.benchmark.timing import time_interleaved
from prae_deploy.data.boxes import compute_iou
from prae_deploy.data.images import Image
from prae_deploy.runtime.drawing import draw_detections

if TYPE_CHECKING:
    from ultralytics.engine.results import Results

TASKS = {"yolo11n": "detect", "yolov8n-seg": "segment", "yolo11n-pose": "pose"}
DETECTOR, SQUARE, PREDICT = "`Detector`", "With `--no-rect`", "`predict`"
_FRAME_COUNT = 10
_MIN_MASK_IOU = 0.8
_MAX_KEYPOINT_ERROR = 0.01  # Of the frame's width.


def time_ultralytics(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time `Detector` and `predict` from a 1080p frame to results, and to a drawing of them."""
    title, frames = (
        "Against Ultralytics, on 1080p frames",
        make_full_hd_frames(data)[:_FRAME_COUNT],
    )
    rows = [
        row
        for name, path in data.extra_models.items()
        for row in _time_model(path, TASKS[name], frames, seconds)
    ]
    return TimingTable(title if rows else f"{title}: requires --data", "ms", rows)


def _time_model(
    path: Path, task: str, frames: Sequence[Image], seconds: float
) -> Iterator[TimingRow]:
    detector = Detector(prae_deploy.append(path), threads=1)
    square = Detector(prae_deploy.append(path, rect=False), threads=1)
    predict = _load_predictor(path, task, frames[0])
    actual = square(frames)
    expected = [_to_detections(predict(frame, retina_masks=True)) for frame in frames]
    for name, detections in {SQUARE: actual, DETECTOR: detector(frames)}.items():
        check_confident_agreement(f"{PREDICT} and {name}", expected, detections, 0.25)
    for pair in zip(expected, actual, strict=True):
        _check_masks_and_keypoints(*pair, frame_width=frames[0].shape[1])

    def draw_frame(run: Detector, frame: Image) -> Image:
        ((detections, _),) = run.iter_detections(frame)
        return draw_detections(frame, detections)

    methods_by_row: dict[str, dict[str, Callable[[Image], object]]] = {
        path.stem: {DETECTOR: detector, SQUARE: square, PREDICT: predict},
        f"{path.stem}, drawn": {
            DETECTOR: partial(draw_frame, detector),
            SQUARE: partial(draw_frame, square),
            PREDICT: lambda frame: predict(frame).plot(),
        },
    }
    for name, methods in methods_by_row.items():
        timings = time_interleaved(methods, frames, 5 * seconds)
        notes = {
            label: f"{timings[PREDICT].compute_ratio(timings[method]).median:.2f}×"
            for label, method in {"Speed-up": DETECTOR, "The same, `--no-rect`": SQUARE}.items()
        }
        yield TimingRow(name, timings, notes)


def _load_predictor(path: Path, task: str, frame: Image) -> Callable[..., "Results"]:
    """Return `predict` for one frame, on one thread. Its first call creates the session."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    open_session = partial(onnxruntime.InferenceSession, sess_options=options)
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(
            os.environ, YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=directory
        ),
        # `predict` has no argument for the session's thread count.
        mock.patch(
            "onnxruntime.InferenceSession", lambda file, _, **rest: open_session(file, **rest)
        ),
    ):
        from ultralytics import YOLO

        model = YOLO(path, task)

        def predict(image: Image, retina_masks: bool = False) -> "Results":
            return model.predict(image, device="cpu", retina_masks=retina_masks, verbose=False)[0]

        predict(frame)
    torch.set_num_threads(1)  # Ultralytics sets its own count when it selects the device.
    return predict


def _to_detections(results: "Results") -> Detections:
    rows = results.boxes.data.numpy()
    detections = Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))
    if results.masks is not None:
        detections.masks = results.masks.data.numpy().astype(bool)
    if results.keypoints is not None:
        detections.keypoints = results.keypoints.data.numpy()
    return detections


def _check_masks_and_keypoints(expected: Detections, actual: Detections, frame_width: int) -> None:
    """Compare the best detection of `expected` with the one of `actual` that overlaps it most."""
    if not (len(expected) and len(actual)):
        return
    row = compute_iou(expected.boxes[:1], actual.boxes).argmax()
    if expected.masks is not None and actual.masks is not None:
        first, second = expected.masks[0], actual.masks[row]
        if (iou := (first & second).sum() / (first | second).sum()) < _MIN_MASK_IOU:
            raise PraeError(f"{PREDICT} and {SQUARE} disagree: mask IoU {iou:.2f}")
    if expected.keypoints is not None and actual.keypoints is not None:
        error = np.median(np.abs(expected.keypoints[0, :, :2] - actual.keypoints[row, :, :2]))
        if error > _MAX_KEYPOINT_ERROR * frame_width:
            raise PraeError(f"{PREDICT} and {SQUARE} disagree: keypoints {error:.0f} pixels apart")

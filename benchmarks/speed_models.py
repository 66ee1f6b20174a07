"""The speed suite's sections on whole models."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import onnx_ir as ir

import prae_deploy
from benchmarks.checks import check_against_torchvision, check_equivalence
from benchmarks.goals import format_maximum_goal, format_minimum_goal
from benchmarks.sessions import open_plain_session
from benchmarks.workloads import BenchmarkData
from prae_deploy.benchmark.models import UNFUSED, Benchmark
from prae_deploy.benchmark.report import TimingRow, TimingTable
from prae_deploy.benchmark.timing import time_interleaved
from prae_deploy.data.images import Image, read_image, write_image
from prae_deploy.data.video import VideoReader
from prae_deploy.graph import io
from prae_deploy.graph.passes.prune import prune_to_outputs
from prae_deploy.graph.passes.sparse.branches import iter_grids
from prae_deploy.head_analysis.loader import LoadedModel, open_model
from prae_deploy.runtime.backends.onnxruntime import Session
from prae_deploy.runtime.preprocessing import preprocess_images
from prae_deploy.spec.calibration import CalibrationTable
from prae_deploy.spec.settings import RuntimeOptions, Settings
from prae_deploy.spec.table_origin import get_table_origin

STANDALONE_METHODS = {"any": "`any`, without our library", "portable": "`portable`"}
SQUARE = "`--no-rect`"
CAMERA_GOALS = {"yolo11n": 0.5, "yolov8n": 0.52, "yolo11n-pose": 0.45, "yolov5n": 0.58}


def time_models(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time each model unfused, with NMS, and fused, with and without the custom-op library."""
    rows = []
    for name, path in data.models.items():
        benchmark = Benchmark(path, data.images[:10])
        for target, method in STANDALONE_METHODS.items():
            _add_standalone_method(benchmark, method, prae_deploy.append(path, target=target))
        timings = benchmark.time_methods(15 * seconds)
        for method, timing in timings.items():
            ratio = {"Relative to unfused": f"{timing.compute_ratio(timings[UNFUSED]).median:.2f}"}
            rows.append(TimingRow(f"{name}: {method}", {"Time": timing}, ratio))
    return TimingTable("Whole models in ONNX Runtime, at deploy", "ms", rows)


def time_sparse(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time sparse heads relative to dense heads and to the unfused model."""
    cases: dict[str, tuple[int, dict[str, Any]]] = {
        "": (1, {}),
        ", two threads": (2, {}),
        ", eval": (1, {"preset": "eval"}),
        ", every cell": (1, {"score_threshold": 0}),
    }
    rows = []
    for name, path in (data.models | data.extra_models).items():
        row, loaded = TimingRow(name, {}), open_model(path)
        metadata, network = loaded.metadata, _remove_sparse_branches(loaded)
        for case, (threads, options) in cases.items():
            variants = {
                key: prae_deploy.append(path, sparse_head=key == "sparse", rect=False, **options)
                for key in ("sparse", "dense")
            }
            check_against_torchvision(path, variants, data.images)
            variants |= {UNFUSED: io.read_proto(path)} if not options else {}
            variants |= {"deleted": network} if not case else {}
            sessions = {
                key: Session(variant, RuntimeOptions(threads=threads), metadata)
                for key, variant in variants.items()
            }
            samples = [sessions["dense"].make_feeds([image], (), {}) for image in data.images]
            methods = {key: session.run_feeds for key, session in sessions.items()}
            timings = time_interleaved(methods, samples, 5 * seconds)
            row.notes[f"Relative to dense{case}"] = (
                f"{timings['sparse'].compute_ratio(timings['dense']).median:.2f}"
            )
            if not options:
                row.notes[f"Relative to unfused{case}"] = (
                    f"{timings['sparse'].compute_ratio(timings[UNFUSED]).median:.2f}"
                )
            if not case:
                row.timings["Sparse"] = timings["sparse"]
                row.notes["Branches deleted, relative to unfused"] = (
                    f"{timings['deleted'].compute_ratio(timings[UNFUSED]).median:.2f}"
                )
        rows.append(row)
    return TimingTable("Sparse heads", "ms", rows)


def time_context(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time an identity context network, since its latency is independent of its weights."""
    rows = []
    for name, path in data.models.items():
        variants = {"No table": prae_deploy.append(path, rect=False)}
        origin = get_table_origin(io.read_metadata(variants["No table"], path))
        for method, neighbor_count in {
            "monotone": None,
            "context": Settings.max_detections,
        }.items():
            table = CalibrationTable.create_identity(neighbor_count, origin)
            variants[method] = prae_deploy.append(path, calibration=table)
        check_against_torchvision(path, variants, data.images)
        sessions = {
            key: Session(variant, RuntimeOptions(threads=1)) for key, variant in variants.items()
        }
        samples = [sessions["context"].make_feeds([image], (), {}) for image in data.images]
        timings = time_interleaved(
            {key: session.run_feeds for key, session in sessions.items()}, samples, 20 * seconds
        )
        ratios = {
            f"Relative to {key.lower()}": str(timings["context"].compute_ratio(timings[key]))
            for key in ("monotone", "No table")
        }
        rows.append(TimingRow(name, timings, ratios))
    return TimingTable("A context network, at deploy", "ms", rows)


def _remove_sparse_branches(model: LoadedModel) -> onnx.ModelProto:
    """Return the dense layers alone, a lower bound for a sparse model. Mutates `model.network`."""
    dense = [
        value
        for grid in iter_grids(model.heads[0])
        for value in (grid.receptive_radius if grid.split else grid.gates)
        if not grid.is_sparse(value)
    ]
    prune_to_outputs(model.network, [*dense, *filter(None, [model.prototypes])])
    return ir.to_proto(model.network)


def time_detector(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time `Detector` from a JPEG file to boxes, and its decoding and preprocessing steps."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{n}.jpg") for n in range(len(data.images))]
        for path, image in zip(paths, data.images, strict=True):
            write_image(path, image)
        images = {path: read_image(path) for path in paths}
        for name, model in data.models.items():
            square = prae_deploy.append(model, rect=False)
            check_against_torchvision(model, {"Detector": square}, data.images)
            detector = prae_deploy.Detector(prae_deploy.append(model), threads=1)
            methods: dict[str, Callable[..., object]] = {
                "Detector": detector,
                "of which, reading": read_image,
                "of which, preprocessing": lambda path, metadata=detector.card: preprocess_images(
                    [images[path]],
                    metadata.preprocessing,
                    transforms=[metadata.get_transform(images[path].shape)],
                ),
            }
            rows.append(TimingRow(name, time_interleaved(methods, paths, seconds)))
    return TimingTable("JPEG to boxes", "ms", rows)


def time_camera(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time `Detector` from a 1080p frame to detections, against the unfused model alone."""
    rows, frames = [], make_full_hd_frames(data)
    for name, path in (data.models | data.extra_models).items():
        fused = {"Detector": prae_deploy.append(path), SQUARE: prae_deploy.append(path, rect=False)}
        check_against_torchvision(path, {SQUARE: fused[SQUARE]}, frames)
        detectors = {key: prae_deploy.Detector(x, threads=1) for key, x in fused.items()}
        metadata = detectors["Detector"].card
        resized = prae_deploy.append(
            path, image_size=metadata.get_transform(frames[0].shape).input_size, rect=False
        )
        expected = prae_deploy.Detector(resized, threads=1)(frames[:3])
        check_equivalence("rect and a resized model", expected, detectors["Detector"](frames[:3]))
        unfused = Session(path, RuntimeOptions(threads=1), metadata)
        feeds = [unfused.make_feeds([frame], (), {}) for frame in frames]
        methods = {key: partial(_call_on_item, x, frames) for key, x in detectors.items()}
        methods[UNFUSED] = partial(_call_on_item, unfused.run_feeds, feeds)
        timings = time_interleaved(methods, range(len(frames)), 10 * seconds)
        ratio, square = (timings[key].compute_ratio(timings[UNFUSED]).median for key in fused)
        notes = {
            "Relative to unfused": format_maximum_goal(ratio, CAMERA_GOALS[name])
            if name in CAMERA_GOALS
            else f"{ratio:.2f}",
            "The same with `--no-rect`": f"{square:.2f}",
        }
        rows.append(TimingRow(name, timings, notes))
    return TimingTable("From a 1080p frame to detections", "ms", rows)


def _call_on_item[T](method: Callable[[T], object], items: Sequence[T], index: int) -> object:
    return method(items[index])


def make_full_hd_frames(data: BenchmarkData) -> list[Image]:
    return [np.asarray(cv2.resize(image, (1920, 1080)), np.uint8) for image in data.images]


def time_frames(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time in-graph preprocessing and video decoding, on 1080p frames that all differ."""
    rows = []
    full_hd = make_full_hd_frames(data)
    with tempfile.TemporaryDirectory() as directory:
        clip = Path(directory, "clip.mp4")
        writer = cv2.VideoWriter(str(clip), cv2.VideoWriter.fourcc(*"mp4v"), 30, (1920, 1080))
        for image, shift in product(full_hd[:4], range(0, 40, 4)):
            writer.write(np.roll(image, shift, axis=1))
        writer.release()
        with VideoReader(clip) as video:
            decoded = [frame.image for frame in video]
        for name, path in data.models.items():
            variants = {
                "Tensor in": prae_deploy.append(path, rect=False),
                "Frame in": prae_deploy.append(path, pixels="bgr", rect=False),
            }
            check_against_torchvision(path, variants, full_hd)
            sessions = {
                key: Session(variant, RuntimeOptions(threads=1))
                for key, variant in variants.items()
            }
            samples = [
                {key: session.make_feeds([image], (), {}) for key, session in sessions.items()}
                for image in full_hd
            ]
            methods = {
                key: lambda feeds, key=key, run=session.run_feeds: run(feeds[key])
                for key, session in sessions.items()
            }
            row = TimingRow(name, timings := time_interleaved(methods, samples, 3 * seconds))
            overhead = np.median(
                np.subtract(timings["Frame in"].each_call, timings["Tensor in"].each_call)
            )
            row.notes["Overhead, ms"] = format_maximum_goal(1e3 * float(overhead), 2)
            for threads in 1, 2:
                detector = prae_deploy.Detector(variants["Tensor in"], threads=threads)
                input_methods: dict[str, Callable[[prae_deploy.Detector], object]] = {
                    "video": lambda run: sum(1 for _ in run.video(clip)),
                    "memory": lambda run: run(decoded),
                }
                input_timings = time_interleaved(input_methods, [detector], seconds)
                ratio = input_timings["memory"].compute_ratio(input_timings["video"]).median
                row.notes[f"Video's frame rate, {threads} thread{'s' * (threads - 1)}"] = (
                    format_minimum_goal(ratio, 0.9)
                )
            rows.append(row)
    return TimingTable("1080p frames", "ms", rows)


def _add_standalone_method(benchmark: Benchmark, name: str, model: onnx.ModelProto) -> None:
    run, names = open_plain_session(model), [value.name for value in model.graph.output]
    detections = benchmark.parse_detections(
        dict(zip(names, run(feeds), strict=True)) for feeds in benchmark.samples
    )
    benchmark.add_method(name, run, detections)

"""Whole models in ONNX Runtime with each post-processing method, and those methods alone."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from ..data.detections import Array, Detections
from ..data.images import Image
from ..errors import MissingExtraError
from ..fusion import fuse_model
from ..graph import io
from ..graph.attachment import AttachedHead
from ..graph.builder import GraphBuilder
from ..graph.passes.sparse import is_sparse
from ..head_analysis.loader import LoadedModel, open_model
from ..runtime.arrays.cluster import postprocess
from ..runtime.backends.onnxruntime import Session, make_dense_model
from ..runtime.detector import make_auxiliary_inputs
from ..runtime.results import parse_detections, split_batch
from ..spec.letterbox import LetterboxTransform
from ..spec.settings import Options
from .agreement import check_agreement, check_confident_agreement
from .graph_nms import add_exporter_nms
from .report import TimingRow, TimingTable
from .timing import Timing, time_interleaved
from .torch_nms import TorchPipeline, copy_to_host, get_nms_threshold

log = logging.getLogger(__name__)

UNFUSED, FUSED, DENSE = "unfused", "fused", "fused, with a dense head"
RECT = "fused, with --rect"
TRUNCATED_NETWORK = "network without its decoding"
ORIGINAL_DECODING = "fused, with the head's own decoding"
TORCHVISION, ONNX_NMS = "torchvision NMS", "ONNX NMS"
POSTPROCESS, NMS_ONLY = "prae_deploy.postprocess", "torchvision's batched_nms, given the candidates"

Feeds = Mapping[str, NDArray[Any]]


class HeadSample(NamedTuple):
    """One image's input to the post-processing methods, as torch tensors."""

    tensors: list[Array]
    candidates: tuple[Array, Array, Array]
    """The boxes, scores and classes that pass the threshold."""


class Benchmark:
    """The methods of running one model, checked for agreement on the same preprocessed images.

    A fused model no longer has its head's decoding, so the baselines start from its last
    convolutions and decode only the candidates. Only the method `RECT` takes an input that depends
    on the frame size, unless the graph itself takes frames.

    Args:
        source: An unfused or a fused model.
        images: The BGR images to time on.
        options: For fusing and for the runtime, which defaults to one thread.

    Raises:
        PraeError: `source` or `options` is invalid, or a method disagrees with the fused model.
    """

    def __init__(
        self, source: io.ModelSource, images: Sequence[Image], options: Options = Options()
    ) -> None:
        self._runtime = replace(options.runtime, threads=options.runtime.threads or 1)
        model = open_model(source, options)
        self.is_unfused = model.fused is None
        self.fused = {FUSED: model.fused or fuse_model(model, options)}
        self.metadata = io.read_metadata(self.fused[FUSED], source)
        if is_sparse(self.fused[FUSED]):
            self.fused[DENSE] = make_dense_model(self.fused[FUSED], "any")
        self.model = None if self.metadata.spec.is_ensemble or self.metadata.spec.tiles else model
        if self.is_unfused:
            unfused_head_options = replace(options, hints=replace(options.hints, fuse_head=False))
            self.model = open_model(source, unfused_head_options)
            if self.model.head != model.head:
                self.fused[ORIGINAL_DECODING] = fuse_model(
                    open_model(source, unfused_head_options), options
                )

        sessions = {name: self._open_session(proto) for name, proto in self.fused.items()}
        self.rect_transforms = [self.metadata.get_transform(image.shape) for image in images]
        self.transforms = [
            LetterboxTransform.from_preprocessing(image.shape, self.metadata.preprocessing)
            for image in images
        ]
        if self.metadata.outputs.pixels:
            self.transforms = self.rect_transforms
        self.samples = [
            sessions[FUSED].make_feeds([image], (), make_auxiliary_inputs(self.metadata, [image]))
            for image in images
        ]
        self.expected_detections = self.parse_detections(
            map(sessions[FUSED].run_feeds, self.samples)
        )
        self.methods: dict[str, Callable[[Feeds], object]] = {}
        self.postprocess_methods: dict[str, Callable[[HeadSample], object]] = {}
        self.head_tensors: list[HeadSample] = []
        """The input of `postprocess_methods` for each sample."""
        if self.model:
            self._add_baselines(source, self.model)
        for name, session in sessions.items():
            self.add_method(
                name, session.run_feeds, self.parse_detections(map(session.run_feeds, self.samples))
            )
        if self.rect_transforms != self.transforms:
            self._add_rect(images)

    def add_method(
        self, name: str, method: Callable[[Feeds], object], detections_per_image: list[Detections]
    ) -> None:
        """Register `method` for `time_methods`.

        Args:
            name: The key of its timing.
            method: Runs on an item of `samples`.
            detections_per_image: Its results, in image pixels.

        Raises:
            PraeError: They disagree with `expected_detections`.
        """
        check_agreement(f"{FUSED} and {name}", self.expected_detections, detections_per_image)
        self.methods[name] = method

    def map_to_images(self, detections_per_image: Sequence[Detections]) -> list[Detections]:
        """Convert each image's boxes from network pixels to image pixels."""
        pairs = zip(detections_per_image, self.transforms, strict=True)
        return [
            replace(detections, boxes=transform.map_boxes_to_image(detections.boxes))
            for detections, transform in pairs
        ]

    def time_methods(self, seconds: float) -> dict[str, Timing]:
        """Time `methods` for about `seconds`, and return their timings by name."""
        return time_interleaved(self.methods, self.samples, seconds)

    def _open_session(self, model: onnx.ModelProto) -> Session:
        return Session(model, self._runtime, self.metadata)

    def _make_image_runner(self, model: onnx.ModelProto) -> Callable[[Feeds], Feeds]:
        session = self._open_session(model)
        return lambda feeds: session.run_feeds({self.metadata.input: feeds[self.metadata.input]})

    def parse_detections(
        self, batches: Iterable[Feeds], transforms: Sequence[LetterboxTransform] = ()
    ) -> list[Detections]:
        """Convert a fused model's outputs for each sample to detections in image pixels."""
        pairs = zip(map(split_batch, batches), transforms or self.transforms, strict=True)
        return [parse_detections(rows[0], transform, self.metadata) for rows, transform in pairs]

    def check_rect_outputs(self, name: str, batches: Iterable[Feeds]) -> None:
        """Raise `PraeError` if the outputs for `rect_transforms` disagree with the fused model."""
        check_confident_agreement(
            f"{FUSED} and {name}",
            self.expected_detections,
            self.parse_detections(batches, self.rect_transforms),
            self.metadata.settings.score_threshold,
        )

    def _add_rect(self, images: Sequence[Image]) -> None:
        session = Session(self.fused[FUSED], self._runtime, self.metadata, allow_rect=True)
        if not session.uses_rect:
            return
        # As many copies as the other methods' fixed batch holds.
        batch_size = len(self.samples[0][self.metadata.input])
        rect_feeds = {}
        for feeds, image, transform in zip(self.samples, images, self.rect_transforms, strict=True):
            batch = [image] * batch_size
            rect_feeds[id(feeds)] = session.make_feeds(
                batch, [transform] * batch_size, make_auxiliary_inputs(self.metadata, batch)
            )
        self.methods[RECT] = lambda feeds: session.run_feeds(rect_feeds[id(feeds)])
        self.check_rect_outputs(RECT, map(session.run_feeds, rect_feeds.values()))

    def _add_baselines(self, source: io.ModelSource, model: LoadedModel) -> None:
        is_complete = self.is_unfused or not model.head.box_coding.is_grid_based
        name = UNFUSED if is_complete else TRUNCATED_NETWORK
        run_network = self._make_image_runner(ir.to_proto(model.network))
        self.methods[name] = (
            self._make_image_runner(io.read_proto(source)) if self.is_unfused else run_network
        )
        if model.head.is_oriented:
            log.warning("the NMS baselines are skipped, since they take only upright boxes")
            return
        try:
            self._add_torchvision(f"{name} + {TORCHVISION}", model, run_network)
        except MissingExtraError as error:
            log.warning("%s", error)
        batch_size = len(self.samples[0][self.metadata.input])
        if batch_size == 1 and not model.head.per_class_boxes:
            self._add_onnx_nms(f"{name} + {ONNX_NMS}", model)

    def _add_torchvision(
        self, name: str, model: LoadedModel, run: Callable[[Feeds], Feeds]
    ) -> None:
        pipeline, torch = TorchPipeline(model.head, self.metadata.settings), import_module("torch")
        torch.set_num_threads(self._runtime.threads)
        names = [tensor.name or "" for tensor in model.heads[0].tensors]

        def run_pipeline(feeds: Feeds) -> list[Detections]:
            outputs = run(feeds)
            return pipeline([torch.from_numpy(outputs[name]) for name in names])

        detections_per_image = copy_to_host([run_pipeline(feeds)[0] for feeds in self.samples])
        self.add_method(name, run_pipeline, self.map_to_images(detections_per_image))

        settings = self.metadata.spec.drop_calibration().settings
        keywords: dict[str, Any] = settings.get_preset_overrides() | {"preset": settings.preset}
        if settings.class_thresholds:
            keywords["class_thresholds"] = dict(settings.class_thresholds)
        for outputs in map(run, self.samples):
            tensors = [torch.from_numpy(outputs[name][:1]) for name in names]
            self.head_tensors.append(
                HeadSample(tensors, pipeline.select_candidates([tensor[0] for tensor in tensors]))
            )
        self.postprocess_methods = {
            POSTPROCESS: lambda sample: postprocess(sample.tensors, model.head, **keywords),
            "torchvision: select, decode and batched_nms": lambda sample: pipeline(sample.tensors),
            NMS_ONLY: lambda sample: pipeline.nms(*sample.candidates, get_nms_threshold(settings)),
        }

    def _add_onnx_nms(self, name: str, model: LoadedModel) -> None:
        network = model.network.clone()
        outputs, count = tuple(network.graph.outputs), len(model.head.channels_last)
        attached, prototypes = AttachedHead(model.head, outputs[:count]), outputs[count:]
        add_exporter_nms(GraphBuilder(network.graph), attached, self.metadata.settings)
        network.graph.outputs.extend(prototypes)
        run = self._make_image_runner(ir.to_proto(network))
        detections_per_image = [
            Detections(boxes, scores, classes)
            for boxes, scores, classes, *_ in (run(feeds).values() for feeds in self.samples)
        ]
        self.add_method(name, run, self.map_to_images(detections_per_image))


def make_timing_table(title: str, timings: Mapping[str, Timing], unit: str = "ms") -> TimingTable:
    """Return a table with a row for each method, and its time relative to the first method."""
    rows = [
        TimingRow(name, {"Time": timing}, {"Calls": f"{timing.calls:,}"})
        for name, timing in timings.items()
    ]
    baseline = rows[0].timings["Time"]
    for row in rows[1:]:
        if row.timings["Time"].calls == baseline.calls:
            row.notes["Of the first row (95% interval)"] = str(
                row.timings["Time"].compute_ratio(baseline)
            )
    return TimingTable(title, unit, rows)

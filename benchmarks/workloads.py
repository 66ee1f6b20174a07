"""Head tensors of real detectors on real images, and variants derived from them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from prae_deploy import _native, demo
from prae_deploy.data.images import Image, find_images, read_image
from prae_deploy.head_analysis.loader import open_model
from prae_deploy.runtime.backends.onnxruntime import Session
from prae_deploy.spec.head import ABSENT, BoxCoding, Field, Head, Level
from prae_deploy.spec.settings import PRESETS, HeadHints, Options, RuntimeOptions

Floats = NDArray[np.float32]
Candidates = tuple[Floats, Floats, NDArray[np.int64]]

IMAGE_COUNT = 20
# The offset between tiled images, in pixels.
_TILE_STRIDE = 640


@dataclass(frozen=True)
class Sample:
    """One batch of head outputs."""

    tensors: list[Floats]
    """The input of `postprocess`."""
    decoded: Floats
    """The peers' input: the same head as one tensor of pixel boxes and probabilities."""


@dataclass(frozen=True)
class Workload:
    """Samples that share a head and a shape."""

    name: str
    head: Head
    samples: list[Sample]
    head_name: str | None = None
    """The `head` argument that a user would pass, if the head has a family name."""

    @property
    def decoded_head(self) -> Head:
        """The head that describes `Sample.decoded`."""
        objectness = self.head.levels[0].objectness != ABSENT
        return make_decoded_head(self.head.num_classes, objectness)


def make_decoded_head(num_classes: int, has_objectness: bool) -> Head:
    """Return YOLOv5's head [B,A,5+C] if `has_objectness`, else YOLOv8's [B,4+C,A]."""
    level = Level(
        Field(0, 0), Field(0, 4 + has_objectness), Field(0, 4) if has_objectness else ABSENT
    )
    return Head((level,), (has_objectness,), num_classes, BoxCoding.CXCYWH)


class BenchmarkData:
    """The models and images of the speed suite.

    Args:
        directory: Contains `models/` and `coco/`. None selects the demo detector and its scenes.

    Attributes:
        get_workload: Returns a model's cached workload: its graph outputs, or with `fused=True` the
            outputs of its last convolutions.
    """

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory
        self.models = {"demo": demo.MODEL}
        self.extra_models: dict[str, Path] = {}
        if directory:
            extra_paths = (
                directory / f"models/{name}.onnx"
                for name in ("yolo11n", "yolo11n-pose", "yolov8n-seg")
            )
            self.extra_models = {path.stem: path for path in extra_paths if path.exists()}
            names = "yolov5n", "yolov8n", "yolox_nano"
            self.models = {name: directory / "models" / f"{name}.onnx" for name in names}
        self.primary_models = list(self.models)[:2]
        self.get_workload = cache(self._make_workload)

    @cached_property
    def images(self) -> list[Image]:
        """The first `IMAGE_COUNT` images."""
        if self.directory is None:
            return [demo.scene(seed)[0] for seed in range(IMAGE_COUNT)]
        return [
            read_image(path) for path in find_images([self.directory / "coco/images"])[:IMAGE_COUNT]
        ]

    def make_empty_workload(self, model: str) -> Workload:
        """Return the workload of `model` on a uniform grey image."""
        blank_image = np.full((480, 640, 3), 114, np.uint8)
        return replace(
            self._make_workload(model, images=[blank_image]), name=f"{model}, empty image"
        )

    def _make_workload(
        self, model: str, fused: bool = False, images: list[Image] | None = None
    ) -> Workload:
        loaded = open_model(self.models[model], Options(hints=HeadHints(fuse_head=fused)))
        session = Session(ir.to_proto(loaded.network), RuntimeOptions(threads=1), loaded.metadata)
        outputs = [list(session.run_images([image]).values()) for image in images or self.images]
        if fused:
            decoded = [sample.decoded for sample in self.get_workload(model).samples]
            samples = list(map(Sample, outputs, decoded))
            return Workload(f"{model}, fused head", loaded.head, samples)
        samples = [Sample(arrays, _decode_head(loaded.head, arrays)) for arrays in outputs]
        name = None if loaded.head.box_coding.is_grid_based else loaded.metadata.family
        return Workload(model, loaded.head, samples, name)


def _decode_head(head: Head, tensors: list[Floats]) -> Floats:
    if not head.box_coding.is_grid_based:
        return tensors[0]
    boxes = _native.decode(head.to_attributes(), tensors)[0]
    flat = np.concatenate([arrays.reshape(1, -1, arrays.shape[-1]) for arrays in tensors], axis=1)
    low, high = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([(low + high) / 2, high - low, flat[..., 4:]], axis=2)


# Variants of a decoded workload, built as [B,A,channels].


def _get_anchor_rows(source: Workload) -> list[Floats]:
    is_channels_last = source.decoded_head.channels_last[0]
    return [
        sample.decoded if is_channels_last else sample.decoded.swapaxes(1, 2)
        for sample in source.samples
    ]


def _make_variant(source: Workload, variant_name: str, tensors: list[Floats]) -> Workload:
    is_channels_last = source.decoded_head.channels_last[0]
    head = make_decoded_head(tensors[0].shape[2] - 4 - is_channels_last, is_channels_last)
    arrays = [
        np.ascontiguousarray(tensor if is_channels_last else tensor.swapaxes(1, 2), "f")
        for tensor in tensors
    ]
    samples = [Sample([array], array) for array in arrays]
    return Workload(f"{source.name}, {variant_name}", head, samples, source.head_name)


def make_batched(source: Workload, size: int) -> Workload:
    """Return `source` in batches of `size`, repeating images as needed."""
    rows = _get_anchor_rows(source)
    starts = range(0, max(len(rows) - size, 0) + 1, size)
    batches = [
        np.concatenate([rows[(start + offset) % len(rows)] for offset in range(size)])
        for start in starts
    ]
    return _make_variant(source, f"batch {size}", batches)


def make_mosaic(source: Workload) -> Workload:
    """Return `source` with the anchors of 2×2 images per sample, as at twice the input size."""
    rows, tensors = _get_anchor_rows(source), []
    for first in range(0, len(rows) - 3, 4):
        tiles = np.concatenate(rows[first : first + 4])
        tiles[..., :2] += _TILE_STRIDE * np.array([[0, 0], [1, 0], [0, 1], [1, 1]], "f")[:, None]
        tensors.append(tiles.reshape(1, -1, tiles.shape[2]))
    return _make_variant(source, "1280", tensors)


def make_single_class(source: Workload) -> Workload:
    """Return `source` with only its first class."""
    end = source.head.levels[0].scores.channel + 1
    return _make_variant(source, "1 class", [rows[..., :end] for rows in _get_anchor_rows(source)])


def make_many_classes(source: Workload, count: int = 1200) -> Workload:
    """Return `source` with `count` classes, of which the added ones score below 1e-4."""
    first, rng, tensors = source.head.levels[0].scores.channel, np.random.default_rng(0), []
    for rows in _get_anchor_rows(source)[:3]:
        scores = rng.random((*rows.shape[:2], count), np.float32) * 1e-4
        scores[..., :: count // source.head.num_classes] = rows[..., first:]
        tensors.append(np.concatenate([rows[..., :first], scores], axis=2))
    return _make_variant(source, f"{count:,} classes", tensors)


def make_dense_crowd(
    object_count: int = 300, boxes_per_object: int = 12, anchor_count: int = 8400
) -> Workload:
    """Generate overlapping objects of one class, with every box above both presets' thresholds."""
    rng, tensors, size = np.random.default_rng(0), [], object_count * boxes_per_object
    for _ in range(5):
        objects = np.hstack(
            [
                rng.uniform(0, 640, (object_count, 2)),
                rng.uniform(20, 40, (object_count, 1)) * [1, 2.5],
            ]
        )
        boxes = objects.repeat(boxes_per_object, axis=0)
        boxes += rng.normal(0, 0.05, boxes.shape) * np.tile(boxes[:, 2:], 2)
        rows = np.zeros((1, anchor_count, 5), np.float32)
        rows[0, rng.permutation(anchor_count)[:size]] = np.hstack(
            [boxes, rng.uniform(0.26, 0.9, (size, 1))]
        )
        tensors.append(rows)
    return _make_variant(
        Workload("generated", make_decoded_head(1, False), [], "yolov8"), "dense crowd", tensors
    )


def make_candidate_sets(source: Workload, size: int) -> list[Candidates]:
    """Return sets of `size` real candidates at `eval`'s threshold, at their original density.

    The images are tiled as often as needed, and each set is a contiguous range of the tiling.
    """
    pool = [
        np.concatenate(part) for part in zip(*_iter_tiled_candidates(source, 3 * size), strict=True)
    ]
    starts = np.linspace(0, len(pool[0]) - size, min(len(pool[0]) // size, 200)).astype(int)
    selections = [start + np.random.default_rng(start).permutation(size) for start in starts]
    return [(pool[0][rows], pool[1][rows], pool[2][rows]) for rows in selections]


def _iter_tiled_candidates(source: Workload, min_count: int) -> Iterator[tuple[NDArray[Any], ...]]:
    images = []
    for sample in source.samples:
        (boxes,), (scores,), _ = _native.decode(source.head.to_attributes(), sample.tensors)
        anchors, classes = np.nonzero(scores > PRESETS["eval"]["candidate_threshold"])
        order = np.argsort(boxes[anchors, 0] + boxes[anchors, 2])
        images.append((boxes[anchors][order], scores[anchors, classes][order], classes[order]))
    repeats = -(-min_count // sum(len(image[1]) for image in images))
    for index, (boxes, scores, classes) in enumerate(images * repeats):
        yield boxes + _TILE_STRIDE * np.array(divmod(index, 4) * 2, "f"), scores, classes

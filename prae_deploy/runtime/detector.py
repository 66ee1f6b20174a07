"""`Detector`, which runs a fused model or an engine on images."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from ..data.detections import Detections
from ..data.files import PathLike, is_engine
from ..data.images import Image, to_image
from ..data.video import Frame, VideoReader
from ..errors import PraeError
from ..spec import nodes
from ..spec.letterbox import LetterboxTransform
from ..spec.metadata import ModelMetadata
from ..spec.options import UNIT_INTERVAL, check_number
from ..spec.settings import Options, RuntimeOptions
from .backends.protocol import InferenceBackend, Tensors
from .results import (
    filter_detections,
    find_output_limits,
    parse_detections,
    remove_lossless_limits,
    split_batch,
)
from .truncation import TruncationWarning, describe_truncation

if TYPE_CHECKING:
    import onnx
    import PIL.Image

    from .rerun import UntruncatedRunner

type ImageSource = PathLike | Image | PIL.Image.Image


class Detector:
    """Runs a fused ONNX model, or a TensorRT engine built from one. It is thread-safe.

    Args:
        model: The path of a fused model or of an engine, or a fused `onnx.ModelProto`.
        device: The ONNX Runtime provider: "cpu", "cuda" or "tensorrt". An engine always runs on
            the current GPU.
        threads: ONNX Runtime's intra-op thread count; None selects its default.
        allow_host_code: Allow an engine that embeds the plugin. Loading it runs the embedded code.
        card: The metadata for a model that has none. For an engine from trtexec, pass the path of
            the fused model that it was built from.

    Attributes:
        card: The model's metadata: class names, preprocessing and settings.
        batch_size: The maximum number of images in one run of the model.

    Raises:
        PraeError: The model is unreadable or not fused, or the device is unavailable.
    """

    def __init__(
        self,
        model: "PathLike | onnx.ModelProto",
        device: str = "cpu",
        threads: int | None = None,
        allow_host_code: bool = False,
        card: ModelMetadata | PathLike | None = None,
    ) -> None:
        source = Path(model).absolute() if isinstance(model, str | os.PathLike) else model
        if not isinstance(card, ModelMetadata | None):
            from ..graph import io

            card = io.read_metadata(io.read_proto(card), card)
        keywords = {"device": device, "threads": threads, "allow_host_code": allow_host_code}
        self._options = Options.from_keywords(keywords, RuntimeOptions).runtime
        self._backend, uses_rect = _open_backend(model, self._options, card)
        self.card: ModelMetadata = self._backend.metadata
        self.batch_size: int = self._backend.max_batch
        # With `pixels`, the graph applies `rect` on any back end.
        uses_rect |= bool(self.card.outputs.pixels)
        self._get_transform = (
            self.card if uses_rect else replace(self.card, rect_stride=0)
        ).get_transform
        self._arguments = source, device, threads, allow_host_code, card

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        """Pickle the constructor's arguments, so that a copy loads the model again."""
        return type(self), self._arguments

    def __call__(
        self,
        images: ImageSource | Iterable[ImageSource],
        score_threshold: float | None = None,
        iou_threshold: float | None = None,
    ) -> list[Detections]:
        """Detect objects in one or more images.

        Args:
            images: A path, a PIL image or a uint8 BGR array, or an iterable of them.
            score_threshold: Replaces the model's. A higher value filters the result of any model; a
                lower one requires a model with `runtime_thresholds`.
            iou_threshold: Replaces the model's. Requires a model with `runtime_thresholds`.

        Returns:
            One `Detections` for each image, in that image's pixels and clipped to it.

        Raises:
            PraeError: An image is unreadable or invalid, or the model cannot apply a threshold.

        Warns:
            TruncationWarning: `max_detections` or `max_candidates` dropped confident boxes.
        """
        return [
            self._finalize_result(*result)
            for result in self.iter_detections(images, score_threshold, iou_threshold)
        ]

    def video(
        self,
        source: PathLike | int,
        score_threshold: float | None = None,
        iou_threshold: float | None = None,
    ) -> Iterator[tuple[Frame, Detections]]:
        """Detect objects in each frame of a video, decoding the next frame concurrently.

        Args:
            source: A file's path, a camera's index or a stream's URL. A live source drops the
                frames that arrive faster than they are processed.
            score_threshold: As for `__call__`.
            iou_threshold: As for `__call__`.

        Yields:
            Each frame with its detections.

        Raises:
            PraeError: The source cannot be opened, is damaged or is interrupted, or the model
                cannot apply a threshold.
        """
        with VideoReader(source) as frames:
            for frame in frames:
                (result,) = self.iter_detections(frame.image, score_threshold, iou_threshold)
                yield frame, self._finalize_result(*result)

    def _finalize_result(self, detections: Detections, limits: list[str]) -> Detections:
        """Warn about `limits`, and convert `lazy_masks` to `masks` in place."""
        for option in limits:
            warnings.warn(
                describe_truncation(option, self.card.settings), TruncationWarning, stacklevel=3
            )
        if detections.lazy_masks:
            detections.masks, detections.lazy_masks = detections.lazy_masks.to_array(), None
        return detections

    def iter_detections(
        self,
        images: ImageSource | Iterable[ImageSource],
        score_threshold: float | None = None,
        iou_threshold: float | None = None,
    ) -> Iterator[tuple[Detections, list[str]]]:
        """Yield each image's detections and the names of the limits that truncated them.

        Masks are left in `lazy_masks`. An image that reaches a limit which the user did not set
        runs again with a higher one. The arguments and errors are those of `__call__`.
        """
        score_threshold, iou_threshold = self.check_thresholds(score_threshold, iou_threshold)
        call_spec = self.card.spec.replace_thresholds(score_threshold, iou_threshold)
        is_filter = score_threshold is not None and not self.card.outputs.runtime_thresholds
        for image, outputs, transform in self.iter_raw_outputs(
            images, score_threshold, iou_threshold
        ):
            spec = call_spec.scale_limits(image.shape)
            detections = parse_detections(outputs, transform, self.card)
            if is_filter:  # A truncated row matters only if some class's threshold would keep it.
                detections = detections[detections.scores > min(spec.get_score_thresholds())]
            limits = find_output_limits(detections, outputs, spec)
            if is_filter:
                detections = filter_detections(detections, spec)
            if limits and spec.raise_limits(limits) and (runner := self._untruncated_runner):
                yield runner.detect_image(image, transform, score_threshold, iou_threshold)
            else:
                yield detections, remove_lossless_limits(limits, detections, spec)

    def check_thresholds(
        self, score_threshold: float | None = None, iou_threshold: float | None = None
    ) -> tuple[float | None, float | None]:
        """Return the thresholds of a call as built-in numbers.

        Raises:
            PraeError: A threshold is outside 0 to 1, or the model cannot apply it.
        """
        settings, is_runtime = self.card.settings, self.card.outputs.runtime_thresholds
        if score_threshold is not None:
            score_threshold = check_number(
                nodes.SCORE_THRESHOLD_INPUT, score_threshold, UNIT_INTERVAL
            )
            if score_threshold < settings.score_threshold and not is_runtime:
                raise _create_fixed_threshold_error(
                    nodes.SCORE_THRESHOLD_INPUT, settings.score_threshold
                )
        if iou_threshold is not None:
            iou_threshold = check_number(nodes.IOU_THRESHOLD_INPUT, iou_threshold, UNIT_INTERVAL)
            if not is_runtime:
                raise _create_fixed_threshold_error(
                    nodes.IOU_THRESHOLD_INPUT, settings.iou_threshold
                )
        return score_threshold, iou_threshold

    @cached_property
    def _untruncated_runner(self) -> "UntruncatedRunner | None":
        """None for an engine, and for a graph whose post-processing another tool has rewritten."""
        if (serialized_model := self._backend.serialized_model) is None:
            return None
        from .rerun import UntruncatedRunner

        try:
            return UntruncatedRunner(serialized_model, self._options)
        except PraeError:
            return None

    def iter_raw_outputs(
        self,
        images: ImageSource | Iterable[ImageSource],
        score_threshold: float | None = None,
        iou_threshold: float | None = None,
    ) -> Iterator[tuple[Image, Tensors, LetterboxTransform]]:
        """Yield each image, its slice of the output tensors, and its letterbox transform.

        The arguments are those of `__call__`. The thresholds are not validated, and reach only a
        model that has threshold inputs.
        """
        is_single_image = isinstance(images, str | bytes) or getattr(images, "ndim", 4) < 4
        sources: Any = images if isinstance(images, Iterable) and not is_single_image else [images]
        for batch in self._iter_batches(map(to_image, sources)):
            transforms = [self._get_transform(image.shape) for image in batch]
            feeds = make_auxiliary_inputs(self.card, batch, score_threshold, iou_threshold)
            outputs = split_batch(self._backend.run_images(batch, transforms, feeds))
            yield from zip(batch, outputs, transforms, strict=False)

    def check_image(self, image: Image, name: object = "the image") -> Image:
        """Return `image`, or raise `PraeError` if the model requires another frame size."""
        if self.card.outputs.frame_size not in (None, image.shape[:2]):
            size = "{}×{}".format(*image.shape)
            raise PraeError(f"{name} is {size}, and the model takes {self.card.input_format}")
        return image

    def _iter_batches(self, images: Iterable[Image]) -> Iterator[Sequence[Image]]:
        """The images of a batch share one input size, and one frame size with `pixels`."""

        def get_batch_key(image: Image) -> tuple[int, ...]:
            if self.card.outputs.pixels:
                return image.shape
            return self._get_transform(image.shape).input_size

        for _, group in groupby(map(self.check_image, images), get_batch_key):
            yield from batched(group, self.batch_size)


def make_auxiliary_inputs(
    metadata: ModelMetadata,
    images: Sequence[Image],
    score_threshold: float | None = None,
    iou_threshold: float | None = None,
) -> Tensors:
    """Return a fused model's inputs other than the images. None selects the stored threshold."""
    feeds: dict[str, NDArray[np.int32 | np.float32]] = {}
    if metadata.outputs.original_coordinates:
        feeds[nodes.IMAGE_SIZES] = np.array([image.shape[:2] for image in images], np.int32)
    if metadata.outputs.runtime_thresholds:
        for name, value in (
            (nodes.SCORE_THRESHOLD_INPUT, score_threshold),
            (nodes.IOU_THRESHOLD_INPUT, iou_threshold),
        ):
            value = getattr(metadata.settings, name) if value is None else value
            feeds[name] = np.array([value], np.float32)
    return feeds


def _open_backend(
    model: "PathLike | onnx.ModelProto", options: RuntimeOptions, metadata: ModelMetadata | None
) -> tuple[InferenceBackend, bool]:
    """Also returns whether the back end takes a float input of any size."""
    # An engine needs no ONNX, which is slow to import on a Jetson.
    if isinstance(model, str | os.PathLike) and is_engine(model):
        from .backends.tensorrt.engine import Engine

        return Engine(model, options.allow_host_code, metadata), False
    from .backends.onnxruntime import Session

    session = Session(model, options, metadata, allow_rect=True)
    return session, session.uses_rect


def _create_fixed_threshold_error(name: str, stored_value: float) -> PraeError:
    return PraeError(
        f"{name} is fixed in this model (stored value: {stored_value:.4g}); "
        "append again with the new value, or with --runtime-thresholds"
    )

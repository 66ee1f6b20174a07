"""A fused model's metadata, and its stored form. Released keys never change their meaning."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from ..errors import PraeError
from .letterbox import (
    LetterboxTransform,
    get_keypoint_columns,
    transform_coordinates,
    transform_oriented_boxes,
)
from .migration import METADATA_MIGRATIONS, METADATA_VERSION
from .postprocess import PostprocessSpec
from .serialization import convert_document, migrate_document, to_document
from .settings import OutputOptions, Settings

METADATA_KEY = "prae_deploy"
ENSEMBLE_FAMILY = "ensemble"
"""The family of an ensemble."""
ORIENTED_TASK: Final = "obb"
"""The task of a model with oriented boxes, as Ultralytics names it."""
PAD_VALUE = 114
GRAYSCALE_WEIGHTS = (0.299, 0.587, 0.114)
"""The weights of red, green and blue."""


@dataclass(frozen=True)
class Preprocessing:
    """An image is resized into `size`, and each pixel of 0 to 255 becomes (pixel − mean) / std."""

    size: tuple[int, int] = (640, 640)
    """Height and width."""
    resize: str = "letterbox"
    channel_order: str = "rgb"
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (255.0, 255.0, 255.0)
    channels: int = 3
    channels_last: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one image in the network's input."""
        return (*self.size, self.channels) if self.channels_last else (self.channels, *self.size)

    def __str__(self) -> str:
        if self.resize == "none":
            size = "{}×{}".format(*self.size) if any(self.size) else "any size"
            return f"uint8 {self.channel_order.upper()} frames of {size}"

        def format_values(values: tuple[float, ...]) -> str:
            return ", ".join(
                f"{value:g}" for value in (values[:1] if len(set(values)) == 1 else values)
            )

        resize_names = {"letterbox": "letterboxed", "corner": "padded right and below"}
        color = "grey" if self.channels == 1 else self.channel_order.upper()
        steps = [
            f"{self.size[0]}×{self.size[1]} {color}",
            resize_names.get(self.resize, "stretched"),
        ]
        steps += [f"minus {format_values(self.mean)}"] if any(self.mean) else []
        steps += [f"divided by {format_values(self.std)}" if set(self.std) != {1} else "not scaled"]
        return ", ".join(steps)


@dataclass(frozen=True)
class ModelMetadata:
    """What a fused model stores about itself, so that later commands need no flags."""

    input: str
    """The name of the image input, or "" for a graph that has none."""
    family: str
    """A `--head` value, or `ensemble`."""
    preprocessing: Preprocessing
    spec: PostprocessSpec
    outputs: OutputOptions
    names: tuple[str, ...] = ()
    task: str = "detect"
    num_extras: int = 0
    """As `Head.decoded_extras_width`."""
    keypoint_shape: tuple[int, int] | None = None
    fingerprint: str = ""
    """Of the detector before it was fused. A calibration table refers to it."""
    network_input: str = ""
    """If the graph converts an NCHW RGB input of 0 to 1 to `preprocessing`, the result's name."""
    input_transform_name: str = ""
    """The graph's per-image transform from the network's pixels to the input's, if they differ."""
    architecture: str = ""
    """The detector's name, if it is known more precisely than `family`."""
    side_outputs: tuple[str, ...] = ()
    """The names of the detector's segmentation outputs, which follow the detections."""
    rect_stride: int = 0
    """With `rect`, the network runs at any multiple of this up to `preprocessing.size`. Else 0."""

    @property
    def settings(self) -> Settings:
        return self.spec.settings

    @property
    def num_classes(self) -> int:
        return self.spec.num_classes

    @property
    def has_dynamic_rows(self) -> bool:
        """Whether the outputs' row count depends on the frame's size."""
        is_fixed = self.outputs.frame_size or "max_detections" in self.spec.explicit_options
        return self.spec.tiles is not None and not is_fixed

    @property
    def is_oriented(self) -> bool:
        return self.task == ORIENTED_TASK

    @property
    def has_coordinate_extras(self) -> bool:
        """Whether the extras are keypoints or oriented boxes."""
        return self.is_oriented or self.keypoint_shape is not None

    @property
    def input_format(self) -> Preprocessing:
        """What the graph's input holds. Frames of any size have size (0, 0)."""
        if self.network_input:
            return Preprocessing(self.preprocessing.size, self.preprocessing.resize)
        if not (order := self.outputs.pixels):
            return self.preprocessing
        height, width = self.outputs.frame_size or (0, 0)
        return Preprocessing((height, width), "none", order, std=(1.0,) * 3, channels_last=True)

    def get_transform(self, image_size: Sequence[int]) -> LetterboxTransform:
        """The position in the network's input of an image whose shape starts with `image_size`."""
        return LetterboxTransform.from_preprocessing(
            image_size, self.preprocessing, rect_stride=self.rect_stride
        )

    def transform_extras(self, extras: Any, transform: Any, xp: Any = np) -> Any:
        """Map keypoints or oriented boxes, and return other `extras` unchanged.

        `transform` and `xp` are those of `transform_coordinates`.
        """
        if self.is_oriented:
            return transform_oriented_boxes(extras, transform, xp)
        if self.keypoint_shape:
            columns = get_keypoint_columns(self.keypoint_shape)
            return transform_coordinates(extras, transform, columns, xp)
        return extras

    def name_of(self, index: int) -> str:
        """The name of class `index`, or the index as text if the model has no names."""
        return self.names[index] if index < len(self.names) else str(index)

    def format_summary(self) -> str:
        """One line with the family, the task, the class count, the preset and the threshold."""
        classes = f"{self.num_classes:,} class{'es' * (self.num_classes > 1)}"
        score = "calibrated score" if self.spec.tables else "score"
        tiles = "tiles of {}×{}, ".format(*self.spec.tiles.size) if self.spec.tiles else ""
        return (
            f"{self.architecture or self.family}, {self.task}, {classes}, {tiles}"
            f"preset {self.settings.preset}, {score} above {self.settings.score_threshold:.4g}"
        )


def serialize_metadata(metadata: ModelMetadata) -> str:
    """The JSON that is stored under `METADATA_KEY`, and in an engine."""
    return json.dumps(to_document(metadata, METADATA_VERSION), ensure_ascii=False)


def parse_metadata(text: str | None, source: object) -> ModelMetadata:
    """Parse metadata of any released format.

    Args:
        text: The stored JSON, or None if the model has none.
        source: The model's name in errors.

    Raises:
        PraeError: The model is not fused, or `text` is invalid.
    """
    if text is None:
        raise PraeError(
            f"{source} has no post-processing yet; "
            "add it with `prae-deploy append MODEL -o fused.onnx`"
        )
    try:
        document = migrate_document(json.loads(text), METADATA_MIGRATIONS, METADATA_VERSION)
        return convert_document(document, ModelMetadata, strict=False)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        reason = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise PraeError(f"cannot read the prae_deploy metadata of {source}: {reason}") from error

"""The description of a head in terms of the model's outputs, as a head file stores it.

`lowering.py` compiles a `Decoding` to a `Head`, the node's attributes. Nothing converts back.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from ..errors import PraeError
from ..spec.head import FIELDS, MAX_LEVELS, BoxCoding
from ..spec.settings import MAX_CLASSES
from .formatting import format_count

Coding = Literal[
    "distances", "yolox", "yolov5", "yolov3", "ssd", "fastestdet", "blazeface", "centerface"
]
AnchorOrder = Literal["channels", "planes", "adjacent"]

ANCHOR_CODINGS: tuple[Coding, ...] = ("yolov5", "yolov3", "ssd")
NATIVE_CODINGS: dict[Coding, BoxCoding] = {
    "yolov5": BoxCoding.ANCHOR,
    "distances": BoxCoding.DISTRIBUTION,
    "yolox": BoxCoding.YOLOX,
}
"""The codings that the node implements. The others are lowered to `BoxCoding.CENTERNET`."""

_MAX_CHANNEL = 1 << 24
_AnchorSide = Annotated[float, Meta(ge=1e-3, le=1e5)]


@dataclass(frozen=True)
class Channels:
    """The location of one field in the model's outputs."""

    outputs: tuple[Annotated[int, Meta(ge=0, le=255)], ...] = ()
    """Output indices: one for each stride, or one for all."""
    channel: Annotated[int, Meta(ge=0, le=_MAX_CHANNEL)] = 0
    """The field's first channel."""
    step: Annotated[int, Meta(ge=0, le=_MAX_CHANNEL)] = 0
    """The channel offset between consecutive anchors."""
    channels_first: bool = False
    """Whether the channel axis precedes the cell axes."""


@dataclass(frozen=True)
class Decoding:
    """The layout and formulas of undecoded outputs. Inconsistent values raise `PraeError`."""

    boxes: Channels
    scores: Channels
    objectness: Channels | None = None
    extras: Channels | None = None
    offsets: Channels | None = None
    """For `centerface`: the two channels of the center. `boxes` then has only the size."""
    anchors: tuple[tuple[tuple[_AnchorSide, _AnchorSide], ...], ...] = ()
    """For each stride, each anchor's width and height in pixels."""
    coding: Coding = "distances"
    """The formula for boxes."""
    strides: tuple[Annotated[int, Meta(ge=1, le=16_384)], ...] = ()
    """In the order of the outputs or their rows."""
    num_classes: Annotated[int, Meta(ge=1, le=MAX_CLASSES)] = 1
    """Includes any background class."""
    anchors_per_cell: Annotated[int, Meta(ge=1, le=MAX_LEVELS)] = 1
    """Used if `anchors` is empty."""
    anchor_order: AnchorOrder = "channels"
    """Whether a cell's anchors are in its channels, in planes of rows, or in adjacent rows."""
    bins: Annotated[int, Meta(ge=1, le=64)] = 1
    """For `distances`: the channel count of each box side."""
    cell_offset: Annotated[float, Meta(ge=0.0, le=1.0)] = 0.5
    """For `distances`: their origin within the cell."""
    in_pixels: bool = False
    """For `distances`: whether their unit is pixels instead of cells."""
    activated: bool = False
    """For `yolov5`: whether the model applies the sigmoid to the boxes."""
    variances: tuple[Annotated[float, Meta(ge=0.0, le=10.0)], ...] = (0.1, 0.2)
    """For `ssd`: the factors of the centers and of the sizes."""
    stretch_grid: bool = False
    """For `ssd`: whether the cell size is the input size divided by the grid size."""
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    """The function that converts the scores to probabilities."""
    background: Literal["none", "first", "last"] = "none"
    """Which class is the background."""
    powers: tuple[Annotated[float, Meta(ge=0.0, le=4.0)], ...] = (1.0, 1.0)
    """The exponents of objectness and of the class score."""
    num_extras: Annotated[int, Meta(ge=0, le=MAX_CLASSES)] = 0
    """The channel count of `extras`."""
    keypoint_size: Annotated[int, Meta(ge=0, le=3)] = 0
    """2 or 3 if the extras are keypoints."""
    keypoint_gain: Annotated[float, Meta(ge=-1e4, le=1e4)] = 1.0
    """The factor of the keypoint coordinates."""
    keypoint_offset: Annotated[float, Meta(ge=-1.0, le=1.0)] = 0.0
    """Their origin within the cell."""
    keypoint_unit: Literal["stride", "anchor"] = "stride"
    """Their unit."""
    angle: Literal["radians", "sigmoid", "fraction"] | None = None
    """For `distances`: if the one extra x is an angle, whether that is x, (sigmoid(x) − 0.25)·π or
    (x − 0.25)·π."""

    def __post_init__(self) -> None:
        anchors, level_count, keypoint_size = self.anchors, len(self.strides), self.keypoint_size
        output_counts = {len(field.outputs) for field in self.fields.values()}
        needs_anchors = (
            self.coding in (*ANCHOR_CODINGS, "blazeface") or self.keypoint_unit == "anchor"
        )
        pairs = self.variances, self.powers, *(pair for level in anchors for pair in level)
        level_total = sum(self.anchor_counts)
        violations = {
            "strides must not be empty": not self.strides,
            f"outputs must have 1 index, or 1 for each of the {level_count} strides": (
                output_counts - {1, level_count}
            ),
            "anchors must list at least one width and height for each stride": (
                (anchors or needs_anchors) and (len(anchors) != level_count or () in anchors)
            ),
            "variances, powers and each anchor must have 2 numbers": {*map(len, pairs)} != {2},
            f"the head has {level_total} anchors over all strides, and the limit is {MAX_LEVELS}": (
                level_total > MAX_LEVELS
            ),
            f"bins={self.bins} requires coding=distances and in_pixels=false": (
                self.bins > 1 and (self.coding != "distances" or self.in_pixels)
            ),
            "offsets and coding=centerface must be set together": (
                bool(self.offsets) != (self.coding == "centerface")
            ),
            "coding=centerface requires keypoint_size=2 for its keypoints": (
                self.offsets and keypoint_size == 3
            ),
            "angle requires coding=distances and num_extras=1": (
                self.angle and (self.coding != "distances" or self.num_extras != 1)
            ),
            "extras and num_extras must be set together": (
                bool(self.extras) != bool(self.num_extras)
            ),
            f"keypoint_size must be 2 or 3, and divide num_extras={self.num_extras}": (
                keypoint_size
                and (keypoint_size == 1 or not self.num_extras or self.num_extras % keypoint_size)
            ),
        }
        for message in filter(violations.get, violations):
            raise PraeError(message)

    @property
    def fields(self) -> dict[str, Channels]:
        """The fields that are present, by name."""
        return {name: field for name in (*FIELDS, "offsets") if (field := getattr(self, name))}

    @property
    def anchor_counts(self) -> list[int]:
        """The anchors per cell, for each stride."""
        return [*map(len, self.anchors)] or [self.anchors_per_cell] * len(self.strides)

    def get_field_width(self, name: str) -> int:
        """Return the channel count per anchor of the field `name`."""
        if self.offsets and name in ("boxes", "offsets"):
            return 2
        return (4 * self.bins, self.num_classes, 1, self.num_extras)[FIELDS.index(name)]

    def __str__(self) -> str:
        parts = [f"{self.coding} boxes"]
        if self.coding == "distances":
            origin = {0.0: "corner", 0.5: "centre"}.get(self.cell_offset, self.cell_offset)
            unit = f"{self.bins} bins" if self.bins > 1 else "pixels" if self.in_pixels else "cells"
            parts = [f"distances in {unit} from the cell's {origin}"]
        if self.offsets:
            parts.append(f"offsets in output {self.offsets.outputs[0]}")
        parts += ["objectness"] * bool(self.objectness)
        parts += [format_count(self.num_classes, "score")]
        parts += [f"a {self.activation}"] * (self.activation != "none")
        parts += [f"background {self.background}"] * (self.background != "none")
        if self.keypoint_size:
            parts.append(f"{self.num_extras // self.keypoint_size} keypoints")
        return ", ".join(parts + ["an angle"] * bool(self.angle))

"""The head as the CpCluster node reads it: its channel locations and its decoding parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import batched
from typing import Any, NamedTuple

FIELDS = ("boxes", "scores", "objectness", "extras")
MAX_LEVELS = 20  # As in plugins/core/problem.h.
ORIENTED_BOX_SIZE = 5  # cx, cy, w, h, angle


class BoxCoding(IntEnum):
    """The conversion of box channels to pixels. `plugins/core/decode.h` has the formulas."""

    XYXY = 0
    CXCYWH = 1
    YXYX = 2
    ANCHOR = 3  # YOLOv5, v7
    DISTRIBUTION = 4  # YOLOv8 and later
    YOLOX = 5
    CENTERNET = 6  # width, height, x offset, y offset, all in cells

    @property
    def is_grid_based(self) -> bool:
        """Whether decoding needs each anchor's row and column."""
        return self >= BoxCoding.ANCHOR


class AngleCoding(IntEnum):
    """The conversion of an oriented head's angle channel to radians, from the x to the y axis."""

    NONE = 0  # Upright boxes
    RADIANS = 1  # YOLO26, and every decoded head
    SIGMOID = 2  # YOLOv8 and 11: (sigmoid - 0.25)·π


class Field(NamedTuple):
    """Consecutive channels of one of the head's tensors."""

    tensor: int
    channel: int


ABSENT = Field(-1, 0)


@dataclass(frozen=True)
class Level:
    """Anchors with equal decoding parameters. A grid with three anchor shapes is three levels."""

    boxes: Field
    scores: Field
    objectness: Field = ABSENT
    extras: Field = ABSENT
    stride: float = 1.0
    anchor: tuple[float, float] = (0.0, 0.0)
    """Width and height in pixels."""
    cells: Field = ABSENT
    """In a sparse head, whose tensors list only some cells: the column and row of each."""

    @property
    def fields(self) -> tuple[Field, ...]:
        dense_fields = self.boxes, self.scores, self.objectness, self.extras
        return dense_fields if self.cells == ABSENT else (*dense_fields, self.cells)

    def remap_tensors(self, tensors: Mapping[int, int]) -> "Level":
        """Return a copy in which each tensor index is replaced by its entry in `tensors`."""
        fields = [x if x == ABSENT else Field(tensors[x.tensor], x.channel) for x in self.fields]
        return Level.from_fields(fields, self.stride, self.anchor)

    @classmethod
    def from_fields(
        cls, fields: Sequence[Field], stride: float, anchor: tuple[float, float]
    ) -> "Level":
        """Create a level from `fields` in the order of `FIELDS`, then optionally the cells."""
        boxes, scores, objectness, extras, *cells = fields
        return cls(boxes, scores, objectness, extras, stride, anchor, *cells)


@dataclass(frozen=True)
class Head:
    """Anchors are numbered level by level, row by row.

    Tensors are [B, C, H, W] or [B, H, W, C] if the coding is on a grid, else [B, C, N] or
    [B, N, C]. All are float32 or all are float16.
    """

    levels: tuple[Level, ...]
    channels_last: tuple[bool, ...]
    """One flag for each tensor."""
    num_classes: int
    box_coding: BoxCoding
    logits: bool = False
    """Whether objectness and class scores need a sigmoid."""
    bins: int = 1
    """Channels for each side of a DISTRIBUTION box. With 1, the channel is the distance itself."""
    cell_offset: float = 0.5
    """The origin of a DISTRIBUTION box's distances within its cell."""
    per_class_boxes: bool = False
    """Class c has its own box, at channel 4c. Not for codings on a grid."""
    num_extras: int = 0
    keypoint_size: int = 0
    """2 or 3 if the extras are undecoded keypoints: (v·gain + offset + cell)·stride for x and y,
    and a sigmoid for the third. With 0, extras pass through unchanged."""
    keypoint_gain: float = 2.0
    keypoint_offset: float = 0.0
    final: bool = False
    """The network has removed its own duplicates, so its boxes are only filtered and sorted."""
    angle_coding: AngleCoding = AngleCoding.NONE
    """Unless NONE, the boxes are oriented: `num_extras` is 1, and that channel is the angle.
    `box_coding` is then CXCYWH or DISTRIBUTION, whose sides are along the box's own axes."""

    @property
    def is_oriented(self) -> bool:
        return self.angle_coding != AngleCoding.NONE

    @property
    def decoded_extras_width(self) -> int:
        """The number of extras in each output row. An angle comes out as the whole oriented box."""
        return ORIENTED_BOX_SIZE if self.is_oriented else self.num_extras

    @property
    def has_objectness(self) -> bool:
        return self.levels[0].objectness != ABSENT

    def drop_unused_tensors(self) -> tuple["Head", list[int]]:
        """Return a copy without unreferenced tensors, and the old indices of the remaining ones."""
        fields = {field for level in self.levels for field in level.fields} - {ABSENT}
        used_indices = sorted({field.tensor for field in fields})
        new_indices = {old: new for new, old in enumerate(used_indices)}
        levels = tuple(level.remap_tensors(new_indices) for level in self.levels)
        channels_last = tuple(self.channels_last[n] for n in used_indices)
        return replace(self, levels=levels, channels_last=channels_last), used_indices

    def to_attributes(self) -> dict[str, Any]:
        """Return the node attributes that `plugins/core/attributes.h` reads. It ignores `final`."""
        scalars = {
            name: scalar_type
            for name, scalar_type in _SCALAR_TYPES.items()
            if name != "final" or self.final
        }
        attributes = {
            "level_fields": [
                int(n) for level in self.levels for field in level.fields for n in field
            ],
            "level_scales": [
                float(n) for level in self.levels for n in (level.stride, *level.anchor)
            ],
            "channels_last": [int(flag) for flag in self.channels_last],
        }
        return attributes | {
            name: scalar_type(getattr(self, name)) for name, scalar_type in scalars.items()
        }

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> "Head":
        """The inverse of `to_attributes`. Other attributes are ignored."""
        numbers, scales = attributes["level_fields"], attributes["level_scales"]
        fields = [Field(*pair) for pair in batched(numbers, 2)]
        pairs = zip(
            batched(fields, 3 * len(fields) // len(scales)), batched(scales, 3), strict=True
        )
        levels = [
            Level.from_fields(level_fields, stride, (width, height))
            for level_fields, (stride, width, height) in pairs
        ]
        scalars = {name: attributes[name] for name in _SCALAR_TYPES if name in attributes}
        scalars["box_coding"] = BoxCoding(scalars["box_coding"])
        scalars["angle_coding"] = AngleCoding(scalars.get("angle_coding", 0))
        return cls(tuple(levels), tuple(map(bool, attributes["channels_last"])), **scalars)


_SCALAR_TYPES: dict[str, type] = {
    "num_classes": int,
    "box_coding": int,
    "logits": int,
    "bins": int,
    "cell_offset": float,
    "per_class_boxes": int,
    "num_extras": int,
    "keypoint_size": int,
    "keypoint_gain": float,
    "keypoint_offset": float,
    "final": int,
    "angle_coding": int,
}

"""The table of detector families, which are the values of `--head`."""

from dataclasses import dataclass, replace

from ..spec.head import BoxCoding
from ..spec.metadata import ORIENTED_TASK, Preprocessing
from ..spec.options import check_choice
from .decoding import Coding


@dataclass(frozen=True)
class Family:
    """An output layout in which each anchor has a box, optional objectness, scores and extras."""

    name: str
    coding: BoxCoding
    """The coding of the boxes in the exported model's output."""
    objectness: bool = False
    channels_last: bool | None = None
    """None for a generic layout, which may also keep boxes and scores in separate tensors."""
    anchors_per_cell: int = 1
    grid_coding: Coding | None = None
    """The coding of the boxes at its last convolutions."""
    cell_offset: float = 0.5
    """The origin of a box's distances within its cell: 0 is the corner."""
    keypoint_codings: tuple[tuple[float, float], ...] = ()
    """Each gain and offset that its keypoints may have."""
    preprocessing: Preprocessing = Preprocessing()
    aliases: tuple[str, ...] = ()
    final: bool = False
    """Whether its outputs have no duplicates."""
    side_outputs: bool = False
    """Whether it may also output prototypes or raw levels."""
    scores_one_class_by_objectness: bool = False
    """Whether the class channel of a one-class model is untrained. No probe can detect that."""

    @property
    def is_generic(self) -> bool:
        return self.channels_last is None

    @property
    def has_fixed_preprocessing(self) -> bool:
        """Whether all its models scale their pixels alike."""
        return self.grid_coding is not None

    @property
    def first_score_channel(self) -> int:
        return 4 + self.objectness

    def __str__(self) -> str:
        channels = f"{self.first_score_channel}+classes"
        return (
            f"[B,{channels},anchors]" if self.channels_last is False else f"[B,anchors,{channels}]"
        )


_YOLOV5 = Family("yolov5", BoxCoding.CXCYWH, True, True, 3, "yolov5", side_outputs=True)
_YOLOX = Family(
    "yolox",
    BoxCoding.YOLOX,
    objectness=True,
    channels_last=True,
    grid_coding="yolox",
    preprocessing=Preprocessing(resize="corner", channel_order="bgr", std=(1.0, 1.0, 1.0)),
)
DETR_FAMILY = Family(
    "detr", BoxCoding.CXCYWH, final=True, preprocessing=Preprocessing(resize="stretch")
)
ROWS_FAMILY = Family("rows", BoxCoding.XYXY, final=True)
TENSORFLOW_FAMILY = Family(
    "tensorflow",
    BoxCoding.YXYX,
    final=True,
    preprocessing=Preprocessing(resize="stretch", std=(1.0, 1.0, 1.0)),
)
# If a graph matches several families, the first is selected.
_TABLE = (
    _YOLOV5,
    replace(_YOLOV5, name="yolov7", scores_one_class_by_objectness=True),
    Family(
        "yolov8",
        BoxCoding.CXCYWH,
        channels_last=False,
        grid_coding="distances",
        keypoint_codings=((2.0, 0.0), (1.0, 0.5)),  # The second is YOLO26's.
        aliases=("yolov9", "yolo11", "yolo12", "yolo26"),
        side_outputs=True,
    ),
    _YOLOX,
    replace(_YOLOX, name="yolox-decoded", coding=BoxCoding.CXCYWH),
    Family("xyxy", BoxCoding.XYXY),
    Family("cxcywh", BoxCoding.CXCYWH),
    Family("yxyx", BoxCoding.YXYX),
    Family("centernet", BoxCoding.CENTERNET, channels_last=False),
    DETR_FAMILY,
    ROWS_FAMILY,
    TENSORFLOW_FAMILY,
)
FAMILIES = {family.name: family for family in _TABLE}
TASK_SUFFIXES = {"segment": "-seg", "pose": "-pose", ORIENTED_TASK: "-obb"}
_TASKS = {suffix[1:]: task for task, suffix in TASK_SUFFIXES.items()}


def find_families(**attributes: object) -> list[Family]:
    """Return the families that have all of the given attribute values, in table order."""
    return [
        family
        for family in FAMILIES.values()
        if all(getattr(family, name) == value for name, value in attributes.items())
    ]


def parse_head_name(name: str | None) -> tuple[Family | None, str | None]:
    """Return the family of a `--head` value, and its task if it ends in -seg, -pose or -obb.

    Raises:
        PraeError: `name` is unknown.
    """
    if name is None:
        return None, None
    stem, _, suffix = str(name).rpartition("-")
    by_name = FAMILIES | {alias: family for family in FAMILIES.values() for alias in family.aliases}
    check_choice("head", stem := stem if suffix in _TASKS else name, list(by_name))
    return by_name[stem], _TASKS.get(suffix)

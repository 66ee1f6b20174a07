"""The result of head recognition."""

from dataclasses import dataclass, field, replace
from typing import Literal

import onnx_ir as ir

from ..graph.attachment import Array, AttachedHead
from ..spec.metadata import Preprocessing
from ..spec.settings import HeadHints
from .decoding import Decoding
from .families import FAMILIES, TASK_SUFFIXES


@dataclass
class HeadAnalysis(AttachedHead):
    """A recognized head, with its task, its preprocessing and the evidence for it."""

    family: str
    """A `--head` value, or the coding of `decoding`."""
    fused: bool = False
    """Whether `tensors` are the last convolutions' outputs, so that the decoding is removed."""
    task: Literal["detect", "segment", "pose", "obb"] = "detect"
    prototypes: ir.Value | None = None
    """[B, E, h, w], for `segment`."""
    side_outputs: tuple[ir.Value, ...] = ()
    """Segmentation outputs that do not belong to the head. The fused model keeps them."""
    architecture: str = ""
    """The detector's name, if the graph identifies it more precisely than `family`."""
    can_run_images: bool = True
    """Whether ONNX Runtime can run the model on sample images."""
    keypoint_shape: tuple[int, int] | None = None
    """For `pose`: the keypoint count, and the values per keypoint."""
    names: tuple[str, ...] = ()
    """Class names from the model's metadata, if it has them."""
    image_size: tuple[int, int] = (640, 640)
    """Height and width: the input's if it is static, else the metadata's, else 640."""
    stride: int = 1
    """The largest stride, whether or not `fused`. The input size must be a multiple of it."""
    hints: HeadHints = HeadHints()
    decoding: Decoding | None = None
    """Set if the model ends before its box decoding."""
    preprocessing: Preprocessing | None = None
    """Set if the graph or the family determines it."""
    has_scale: bool = True
    """Whether its mean and std are determined too."""
    has_family_preprocessing: bool = False
    """Whether the family or the metadata gives its channel order and resize mode."""
    auxiliary_inputs: dict[ir.Value, Array] = field(default_factory=dict)
    """The default values of inputs other than the image, such as a scale factor."""
    reasons: list[str] = field(default_factory=list)
    """The evidence, a sentence each."""
    notes: list[str] = field(default_factory=list)
    """Warnings for the user, such as a decoding that was not fused, or an assumption."""

    @property
    def default_preprocessing(self) -> Preprocessing:
        return FAMILIES[self.family].preprocessing if self.head.final else Preprocessing()

    def to_hints(self) -> HeadHints:
        """Return hints that reproduce this analysis, from the model or from its output arrays."""
        if self.decoding:
            return HeadHints(decoding=self.decoding)
        score_count = self.head.num_classes + (self.hints.background in ("first", "last"))
        name = self.family + TASK_SUFFIXES.get(self.task, "")
        num_classes = score_count if self.head.num_extras else self.hints.num_classes
        return replace(self.hints, head=name, num_classes=num_classes, fuse_head=True)

"""The properties of a flat head that follow from its probes, the hints and the metadata."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
import onnx_ir as ir

from ...errors import PraeError
from ...spec.metadata import ORIENTED_TASK
from ...spec.settings import HeadHints
from ..errors import make_ambiguous_activation_error
from ..exporter_metadata import ExporterMetadata
from ..families import Family, parse_head_name
from ..grids import find_pyramid_strides
from ..layouts import get_default_class_count
from ..probing.box_format import MAX_NORMALIZED, BoxFormat, has_grid, infer_box_format
from ..probing.decode_subgraph import DecodeSubgraph
from ..probing.masks import get_head_outputs
from ..probing.outputs import HeadOutputs
from ..probing.shape_inference import Array


@dataclass(frozen=True)
class ProbeResults:
    """The lazily computed properties of the flat head `outputs`."""

    subgraph: DecodeSubgraph
    outputs: HeadOutputs
    hints: HeadHints
    metadata: ExporterMetadata

    @property
    def explicit_family(self) -> Family | None:
        """The family that `--head` specifies."""
        return parse_head_name(self.hints.head)[0]

    @property
    def explicit_task(self) -> str | None:
        """The task that the suffix of `--head` specifies."""
        return parse_head_name(self.hints.head)[1]

    @cached_property
    def is_probed(self) -> bool:
        """Whether the values respond to the probe logits, and are not placeholders or constants."""
        boxes = self.outputs.boxes
        is_constant = np.array_equal(
            boxes.zero_output[:, :4], boxes.random_output[:, :4], equal_nan=True
        )
        has_image = self.subgraph.shape_inference.image is not None
        return bool(self._boundary) and not is_constant and has_image

    @cached_property
    def box_format(self) -> BoxFormat:
        boxes, size = self.outputs.boxes, self.subgraph.shape_inference.size
        return infer_box_format(
            boxes.zero_output[:, :4], boxes.random_output[:, :4], size, self.is_probed
        )

    @cached_property
    def undecoded_grid_count(self) -> int:
        """The number of convolution grids, if their boxes do not depend on the cell; else 0."""
        if (
            not self.is_probed
            or self.box_format.is_determined
            or self.subgraph.find_feature_maps(self._boundary) != self._boundary
        ):
            return 0
        return len({self.subgraph.shape_inference.get_shape(x)[2:] for x in self._boundary})

    @cached_property
    def prototypes(self) -> ir.Value | None:
        """The output that can be the mask prototypes."""
        inference, extras = self.subgraph.shape_inference, self.outputs.extras
        max_width = extras.channel_count if extras else self._non_box_channel_count - 1
        for value in get_head_outputs(self.subgraph):
            shape = inference.get_shape(value)
            width = shape[1] if len(shape) == 4 and inference.is_float(value) else None
            if width and width <= max_width and width != self.outputs.boxes.anchor_count:
                return value
        return None

    def count_classes(self, has_objectness: bool) -> int:
        """Return the class count, or 0 if `hints.num_classes` exceeds it.

        Probabilities stay within 0 to 1 for any logits, and extras do not.

        Raises:
            PraeError: `hints.activation` is missing for logits, or is set for probabilities.
        """
        hints, channel_count = self.hints, self._non_box_channel_count
        if hints.activation and self._probability_count and self.is_probed:
            raise PraeError("the model's scores are already probabilities; omit --activation")
        score_count = channel_count if hints.activation else self._probability_count
        if not score_count:
            raise make_ambiguous_activation_error(hints)
        if hints.num_classes:
            return hints.num_classes if hints.num_classes + has_objectness <= score_count else 0
        if (hints.activation or not self.is_probed) and self._declared_extra_count < channel_count:
            score_count = min(score_count, channel_count - self._declared_extra_count)
        return score_count - has_objectness

    @cached_property
    def has_objectness(self) -> bool | None:
        """Whether the channel after the box is objectness, or None if that is unknown."""
        score_count = self._probability_count or self._non_box_channel_count
        if not self.outputs.is_packed or score_count == 1:
            return False
        if not self.is_probed:
            return None
        is_always_one = (self.outputs.scores.random_output[:, 4] == 1).all()  # YOLOv6
        if is_always_one or self._depends_on_one_channel_layer[4:6].tolist() == [True, False]:
            return True
        widths = [self.subgraph.shape_inference.get_shape(value)[1] for value in self._boundary]
        return False if score_count in widths else None

    @cached_property
    def is_softmax(self) -> bool:
        """Whether the class scores sum to 1, so that one class may be the background."""
        outputs, start = self.outputs, self._first_score_channel
        if self.hints.activation:
            return self.hints.activation == "softmax"
        if outputs.evaluation_error:
            has_softmax = self.subgraph.has_op_type(["Softmax"], [outputs.scores.value])
            return has_softmax and not outputs.is_packed
        scores = outputs.scores.random_output[:, start : start + self._probability_count]
        return scores.shape[1] > 1 and np.allclose(scores.sum(axis=1), 1, atol=1e-3)

    @property
    def is_final(self) -> bool:
        """Whether the output is rows of a box, a score and a class that belong to no grid."""
        rows, size = self.outputs.boxes, self.subgraph.shape_inference.size
        widths = 6, 6 + self._is_declared_oriented
        if not self.outputs.is_packed or not rows.channels_last or rows.channel_count not in widths:
            return False
        is_pyramid = any(find_pyramid_strides(rows.anchor_count / n, size) for n in (1, 3))
        return not is_pyramid and not (self.is_probed and has_grid(rows.zero_output))

    @cached_property
    def is_oriented(self) -> bool:
        """Whether there is a single extra, and it rotates the boxes about their anchors."""
        if not self.is_probed:
            return self._is_declared_oriented
        extras = self.outputs.extras
        score_count = self._probability_count or self._non_box_channel_count - (not extras)
        extra_count = extras.channel_count if extras else self._non_box_channel_count - score_count
        if not score_count or extra_count != 1:
            return False
        return bool(self._depends_on_one_channel_layer[:2].any()) or self._is_declared_oriented

    def find_normalized_extras(self, num_extras: int) -> list[int]:
        """Return the indices of the extras that are coordinates normalized to the input size."""
        if not self.is_probed or not num_extras:
            return []
        zero_output = (self.outputs.extras or self.outputs.scores).zero_output[:, -num_extras:]
        varies_by_cell = np.ptp(zero_output, axis=0) > 0.25
        return np.flatnonzero(varies_by_cell & (zero_output.max(axis=0) <= MAX_NORMALIZED)).tolist()

    @cached_property
    def _boundary(self) -> list[ir.Value]:
        outputs = self.outputs
        return [] if outputs.evaluation_error else self.subgraph.find_boundary(outputs.values)

    @property
    def _is_declared_oriented(self) -> bool:
        return (self.explicit_task or self.metadata.task) == ORIENTED_TASK

    @property
    def _first_score_channel(self) -> int:
        return 4 * self.outputs.is_packed

    @property
    def _non_box_channel_count(self) -> int:
        return self.outputs.scores.channel_count - self._first_score_channel

    @cached_property
    def _probability_count(self) -> int:
        return self.outputs.scores.count_bounded_channels(self._first_score_channel)

    @cached_property
    def _declared_extra_count(self) -> int:
        """The number of extras that the prototypes, the metadata or `--head` imply."""
        if self.outputs.extras:
            return 0
        if self.is_oriented:
            return 1
        if self.prototypes is not None:
            return self.subgraph.shape_inference.get_shape(self.prototypes)[1]
        if self.metadata.keypoint_shape:
            return prod(self.metadata.keypoint_shape)
        channel_count = self._non_box_channel_count
        return channel_count - get_default_class_count(self.explicit_task, channel_count)

    @cached_property
    def _depends_on_one_channel_layer(self) -> Array:
        """A flag for each channel of the box tensor. Such a layer is objectness or an angle."""
        boxes, get_shape = self.outputs.boxes, self.subgraph.shape_inference.get_shape
        if not (layers := [value for value in self._boundary if get_shape(value)[1] == 1]):
            return np.zeros(boxes.channel_count, bool)
        perturbed = self.subgraph.random_probe.negate_logits(layers)([boxes.value])[0][-1]
        rows = perturbed if boxes.channels_last else perturbed.T
        return ~np.isclose(rows, boxes.random_output).all(axis=0)

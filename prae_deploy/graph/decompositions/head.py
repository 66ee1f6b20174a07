"""Reading a head's tensors, and decoding only the requested anchors."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ...spec.head import ABSENT, ORIENTED_BOX_SIZE, AngleCoding, BoxCoding, Head
from ..boxes import decode_corners
from ..builder import FLOAT, INT64, Tensor
from .oriented import compute_hulls
from .tensor_ops import clip_probability, get_dimension, reduce_sum, to_mask


class ChannelSlice(NamedTuple):
    """One field of all anchors: `width` channels of [B,A,·] or [B,·,A], from `first` on, or all."""

    tensor: Tensor
    axis: int
    width: int
    first: int | None = None

    def slice_field(self, x: Tensor) -> Tensor:
        return x if self.first is None else x.slice(self.axis, self.first, self.first + self.width)

    def reduce_channels(self, *reductions: Callable[[Tensor, int], Tensor]) -> list[Tensor]:
        """[B,A] for each reduction over the channels."""
        field_values = self.slice_field(self.tensor)
        if self.axis == 2 or self.width % 2:
            return [reduce(field_values, self.axis) for reduce in reductions]
        # ONNX Runtime vectorises a middle axis only if at least two entries lie before it.
        halves = field_values.reshape(0, 2, self.width // 2, -1)
        return [reduce(reduce(halves, 2), 1) for reduce in reductions]

    def gather_anchors(self, anchors: Tensor | None) -> Tensor:
        """[B,N,width] for `anchors` [B,N], or for all."""
        builder, rows = self.tensor.builder, self.tensor
        if anchors is not None:
            # Gathering every channel saves a copy of the whole field.
            channels = get_dimension(self.tensor, self.axis)
            shape = channels if self.axis == 2 else builder.Concat(channels, [1], axis=0)
            indices = builder.Expand(anchors.unsqueeze(self.axis), shape)
            rows = builder.GatherElements(self.tensor, indices, axis=3 - self.axis)
        rows = self.slice_field(rows)
        return rows if self.axis == 2 else builder.Transpose(rows, perm=[0, 2, 1])


class AnchorCells(NamedTuple):
    """The grid cells of the selected anchors."""

    xy: Tensor
    """[B,N,2]: column and row."""
    stride: Tensor
    """[B,N,1]"""
    size: Tensor
    """[B,N,2]: the anchor's width and height."""


class HeadDecoder:
    def __init__(self, head: Head, tensors: Sequence[Tensor]) -> None:
        self.head, self.builder, self._tensors = head, tensors[0].builder, tensors
        self._floats = [tensor.cast(FLOAT) for tensor in tensors]
        self.box_count = head.num_classes if head.per_class_boxes else 1
        self.box_size = ORIENTED_BOX_SIZE if head.is_oriented else 4
        self.class_channels = self._get_channels("scores", head.num_classes)
        self._box_channels = self._get_channels("boxes", 4 * head.bins * self.box_count)

    def activate_scores(self, x: Tensor) -> Tensor:
        return clip_probability(self.builder.Sigmoid(x) if self.head.logits else x)

    def decode_objectness(self) -> Tensor | None:
        """[B,A]"""
        if all(level.objectness == ABSENT for level in self.head.levels):
            return None
        return self.activate_scores(
            self._get_channels("objectness", 1).gather_anchors(None).reshape(0, -1)
        )

    def decode_boxes(self, anchors: Tensor) -> Tensor:
        """xyxy [B,N,4], or [B,N·C,4] if each class has its own, or oriented boxes [B,N,5]."""
        builder, coding = self.builder, self.head.box_coding
        raw = self._box_channels.gather_anchors(anchors).reshape(0, -1, 4 * self.head.bins)
        if coding == BoxCoding.XYXY:
            return raw
        if coding == BoxCoding.YXYX:
            return builder.Gather(raw, [1, 0, 3, 2], axis=2)
        if self.head.bins > 1:
            bins = builder.Softmax(raw.reshape(0, 0, 4, self.head.bins), axis=3)
            raw = reduce_sum(bins * np.arange(self.head.bins, dtype=np.float32), 3)
        first, second = raw.slice(2, 0, 2), raw.slice(2, 2, 4)
        grid = self._locate_cells(anchors) if coding.is_grid_based else None
        if self.head.is_oriented:
            return self._decode_oriented(first, second, self.decode_extras(anchors), grid)
        corners = decode_corners(builder, self.head, first, second, *grid or ())
        return builder.Concat(*corners, axis=2)

    def decode_extras(self, anchors: Tensor) -> Tensor:
        """[B,N,E]"""
        head, builder = self.head, self.builder
        raw = self._get_channels("extras", head.num_extras).gather_anchors(anchors)
        if not head.keypoint_size:
            return raw
        cell, stride, _ = self._locate_cells(anchors)
        points = raw.reshape(0, 0, -1, head.keypoint_size)
        offsets = points.slice(3, 0, 2) * float(head.keypoint_gain) + float(head.keypoint_offset)
        decoded = (offsets + cell.unsqueeze(2)) * stride.unsqueeze(2)
        if head.keypoint_size == 3:
            decoded = builder.Concat(decoded, builder.Sigmoid(points.slice(3, 2, 3)), axis=3)
        return decoded.reshape(0, 0, head.num_extras)

    def split_outputs(self, boxes: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the node's outputs `boxes` and `extras` for the final `boxes` of `anchors`."""
        if self.head.is_oriented:
            return compute_hulls(boxes), boxes
        return boxes, self.decode_extras(anchors) if self.head.num_extras else None

    def _decode_oriented(
        self, first: Tensor, second: Tensor, angle: Tensor, grid: AnchorCells | None
    ) -> Tensor:
        builder = self.builder
        if self.head.angle_coding == AngleCoding.SIGMOID:
            angle = (builder.Sigmoid(angle) - 0.25) * math.pi
        if grid is None:
            return builder.Concat(first, second, angle, axis=2)
        offset = (second - first) * 0.5
        perpendicular = builder.Gather(offset, [1, 0], axis=2) * [-1.0, 1.0]
        rotated = offset * builder.Cos(angle) + perpendicular * builder.Sin(angle)
        center = (rotated + (grid.xy + self.head.cell_offset)) * grid.stride
        return builder.Concat(center, (first + second) * grid.stride, angle, axis=2)

    def _get_channels(self, name: str, width: int) -> ChannelSlice:
        fields = [getattr(level, name) for level in self.head.levels]
        axes = [2 if self.head.channels_last[field.tensor] else 1 for field in fields]
        parts = []
        for field, axis in zip(fields, axes, strict=True):
            tensor = self._floats[field.tensor]
            if len(fields) == 1 and not self.head.box_coding.is_grid_based:
                return ChannelSlice(tensor, axis, width, field.channel)
            part = tensor.slice(-1 if axis == 2 else 1, field.channel, field.channel + width)
            part = part.reshape(0, -1, width) if axis == 2 else part.reshape(0, width, -1)
            parts.append(part if axis == axes[0] else self.builder.Transpose(part, perm=[0, 2, 1]))
        return ChannelSlice(self.builder.Concat(*parts, axis=3 - axes[0]), axes[0], width)

    def _locate_cells(self, anchors: Tensor) -> AnchorCells:
        builder, levels = self.builder, self.head.levels
        widths, sizes = [], []
        for level in levels:
            tensor = self._tensors[level.boxes.tensor]
            row_axis = 1 if self.head.channels_last[level.boxes.tensor] else 2
            widths.append(get_dimension(tensor, row_axis + 1))
            sizes.append(get_dimension(tensor, row_axis) * widths[-1])
        starts = builder.Concat(*accumulate(sizes[:-1], initial=builder.to_tensor([0])), axis=0)
        level_indices = reduce_sum(to_mask(~(anchors.unsqueeze(2) < starts)), 2).cast(INT64) - 1
        width = builder.Gather(builder.Concat(*widths, axis=0), level_indices)
        index_in_level = anchors - builder.Gather(starts, level_indices)
        row = index_in_level / width
        xy = builder.Concat((index_in_level - row * width).unsqueeze(2), row.unsqueeze(2), axis=2)
        if levels[0].cells != ABSENT:
            xy = self._get_channels("cells", 2).gather_anchors(anchors)
        strides = np.array([[level.stride] for level in levels], np.float32)
        shapes = np.array([level.anchor for level in levels], np.float32)
        return AnchorCells(
            xy.cast(FLOAT),
            builder.Gather(strides, level_indices),
            builder.Gather(shapes, level_indices),
        )

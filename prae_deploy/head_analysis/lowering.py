"""Compiles a `Decoding` to a `Head` and its tensors, in a graph or on arrays.

Native codings need only views. The others are first converted, cell by cell, to CenterNet's.
"""

from collections.abc import Sequence
from math import pi, prod

from ..errors import PraeError
from ..spec.head import ABSENT, FIELDS, AngleCoding, BoxCoding, Field, Head, Level
from ..spec.letterbox import Size
from .decoding import NATIVE_CODINGS, Channels, Decoding
from .formatting import format_shapes
from .grids import get_grid_size
from .layouts import drop_background_class
from .tensor_math import AnyTensor, ArrayMath, Length, TensorMath

_ANGLE_CODINGS = {
    None: AngleCoding.NONE,
    "radians": AngleCoding.RADIANS,
    "sigmoid": AngleCoding.SIGMOID,
    "fraction": AngleCoding.RADIANS,
}


class Lowering:
    """The `head` and the `tensors` that apply `decoding` to `outputs`.

    Args:
        decoding: The description of `outputs`.
        math: The operations for the type of `outputs`.
        outputs: The model's outputs, each with a batch axis.
        shapes: Their shapes at any input size, validated by `check_shapes`.
        size: The input height and width.

    Raises:
        PraeError: `decoding` requires a static `size`, or has no class but the background.
    """

    def __init__(
        self,
        decoding: Decoding,
        math: TensorMath,
        outputs: Sequence[AnyTensor],
        shapes: Sequence[Sequence[int]],
        size: Sequence[Length],
    ) -> None:
        self._decoding, self._math, self._size = decoding, math, size
        self._outputs, self._shapes = outputs, shapes
        self._grids = [[(side + (x - 1)) // x for side in size] for x in decoding.strides]
        self._view_indices: dict[tuple[int, bool, int, int], int] = {}
        self._channels_last: list[bool] = []
        self._has_native_scores = decoding.activation != "softmax" and decoding.powers == (1, 1)
        self._has_native_boxes = decoding.coding in NATIVE_CODINGS and not decoding.activated
        self.tensors: list[AnyTensor] = []
        levels = [
            self._lower_level(level, anchor_index)
            for level, anchor_count in enumerate(decoding.anchor_counts)
            for anchor_index in range(anchor_count)
        ]
        head = Head(
            tuple(levels),
            tuple(self._channels_last),
            decoding.num_classes,
            NATIVE_CODINGS[decoding.coding] if self._has_native_boxes else BoxCoding.CENTERNET,
            logits=self._has_native_scores and decoding.activation == "sigmoid",
            bins=decoding.bins,
            cell_offset=decoding.cell_offset,
            num_extras=decoding.num_extras,
            keypoint_size=decoding.keypoint_size,
            keypoint_gain=decoding.keypoint_gain,
            keypoint_offset=decoding.keypoint_offset,
            angle_coding=_ANGLE_CODINGS[decoding.angle],
        )
        self.head, indices = drop_background_class(head, decoding.background).drop_unused_tensors()
        self.tensors = [self.tensors[index] for index in indices]

    def _lower_level(self, level: int, anchor_index: int) -> Level:
        decoding, math, stride = self._decoding, self._math, self._decoding.strides[level]
        anchor = decoding.anchors[level][anchor_index] if decoding.anchors else (0.0, 0.0)
        anchor_in_cells = [side / stride for side in anchor]
        fields = {
            name: self._locate_field(channels, level, anchor_index)
            for name, channels in decoding.fields.items()
        }

        def pop_field(name: str) -> AnyTensor:
            index, channel = fields.pop(name)
            tensor = self.tensors[index]
            tensor = tensor if self._channels_last[index] else math.to_channels_last(tensor)
            return math.slice(tensor, 3, channel, channel + decoding.get_field_width(name))

        if decoding.in_pixels and decoding.coding == "distances":
            fields["boxes"] = self._add_tensor(pop_field("boxes") * (1 / stride))
        elif decoding.offsets:
            size = math.exp(self._swap_pairs(pop_field("boxes"), 1))
            center = self._swap_pairs(pop_field("offsets"), 1) + 0.5
            fields["boxes"] = self._add_tensor(math.concat_channels(size, center))
            if decoding.keypoint_size:  # They are fractions of the box, from its top-left corner.
                count = decoding.num_extras // 2
                sizes, centers = (math.concat_channels(*[x] * count) for x in (size, center))
                fractions = self._swap_pairs(pop_field("extras"), count)
                fields["extras"] = self._add_tensor((fractions - 0.5) * sizes + centers)
        elif not self._has_native_boxes:
            boxes = self._convert_to_centernet(pop_field("boxes"), level, anchor_in_cells)
            fields["boxes"] = self._add_tensor(boxes)
        if decoding.angle == "fraction":
            fields["extras"] = self._add_tensor((pop_field("extras") - 0.25) * pi)
        if not self._has_native_scores:
            activate = {"softmax": math.softmax, "sigmoid": math.sigmoid}.get(decoding.activation)
            scores = activate(pop_field("scores")) if activate else pop_field("scores")
            if decoding.objectness:
                objectness = pop_field("objectness")
                objectness = math.sigmoid(objectness) if activate else objectness
                scores = objectness ** decoding.powers[0] * scores ** decoding.powers[1]
            fields["scores"] = self._add_tensor(scores)
        if decoding.keypoint_size and decoding.keypoint_unit == "anchor":
            factors = [*anchor_in_cells, 1.0][: decoding.keypoint_size]
            factors *= decoding.num_extras // decoding.keypoint_size
            fields["extras"] = self._add_tensor(math.scale_channels(pop_field("extras"), factors))
        return Level.from_fields([fields.get(name, ABSENT) for name in FIELDS], stride, anchor)

    def _swap_pairs(self, tensor: AnyTensor, pair_count: int) -> AnyTensor:
        """Reorder channels from y, x to x, y."""
        indices = [index ^ 1 for index in range(2 * pair_count)]
        return self._math.concat_channels(*(self._math.slice(tensor, 3, n, n + 1) for n in indices))

    def _convert_to_centernet(
        self, boxes: AnyTensor, level: int, anchor: Sequence[float]
    ) -> AnyTensor:
        """Return width, height and the center's offset from the cell. All are in cells."""
        decoding, math, stride = self._decoding, self._math, self._decoding.strides[level]
        offset, size = math.slice(boxes, 3, 0, 2), math.slice(boxes, 3, 2, 4)
        is_static = isinstance(self._size[0], int)
        if decoding.coding == "yolov5":
            size = math.scale_channels(size * size, [4 * side for side in anchor])
            offset = offset * 2.0 - 0.5
        elif decoding.coding == "yolov3":
            size, offset = math.scale_channels(math.exp(size), anchor), math.sigmoid(offset)
        elif decoding.coding == "blazeface":
            size, offset = (
                math.scale_channels(size, anchor),
                math.scale_channels(offset, anchor) + 0.5,
            )
        elif decoding.coding == "fastestdet":
            if not is_static:
                raise PraeError("coding=fastestdet requires a model with a static input size")
            size = math.scale_channels(math.sigmoid(size), [x / stride for x in self._size[::-1]])
            offset = math.tanh(offset)
        else:
            offset = math.scale_channels(offset, [decoding.variances[0] * x for x in anchor]) + 0.5
            # A dynamic size is a multiple of every stride.
            if decoding.stretch_grid and is_static and any(side % stride for side in self._size):
                grid = self._grids[level]
                corrections = [self._size[axis] / (grid[axis] * stride) - 1 for axis in (1, 0)]
                centers = math.make_cell_grid(boxes, grid) + 0.5
                offset = offset + math.scale_channels(centers, corrections)
            size = math.scale_channels(math.exp(size * decoding.variances[1]), anchor)
        return math.concat_channels(size, offset)

    def _locate_field(self, channels: Channels, level: int, anchor_index: int) -> Field:
        """Return the field's position in a grid view of its output. Views are created once."""
        order, anchor_counts = self._decoding.anchor_order, self._decoding.anchor_counts
        is_first = channels.channels_first
        output_index = channels.outputs[level % len(channels.outputs)]
        shape, (height, width) = self._shapes[output_index], self._grids[level]
        channel_count, cell_count = shape[1 if is_first else -1], height * width
        # Adjacent channels-last rows are reshaped into the channels of one view.
        anchors_per_view = anchor_counts[level] if order == "adjacent" and not is_first else 1
        plane = anchor_index * (order != "channels" and anchors_per_view == 1)
        if (key := (output_index, is_first, level, plane)) not in self._view_indices:
            math, view = self._math, self._outputs[output_index]
            rows_per_cell = [1 if order == "channels" else count for count in anchor_counts]
            earlier_grids = self._grids[: level * (len(channels.outputs) == 1)]
            start = sum(h * w * n for (h, w), n in zip(earlier_grids, rows_per_cell, strict=False))
            if len(shape) != 4 or rows_per_cell[level] > 1:
                view = math.reshape(
                    view, *((channel_count, -1) if is_first else (-1, channel_count))
                )
                if order == "adjacent" and is_first:
                    view = math.slice(view, 2, start, start + cell_count * anchor_counts[level])
                    view = math.reshape(view, channel_count, cell_count, -1)
                    view = math.slice(view, 3, anchor_index, anchor_index + 1)
                else:
                    start = start + plane * cell_count
                    stop = start + cell_count * anchors_per_view
                    view = math.slice(view, 1 + is_first, start, stop)
                if is_first:
                    view = math.reshape(view, channel_count, height, width)
                else:
                    view = math.reshape(view, height, width, channel_count * anchors_per_view)
            self._view_indices[key] = self._add_tensor(view, channels_last=not is_first).tensor
        step = channels.step if order == "channels" else channel_count * (anchors_per_view > 1)
        return Field(self._view_indices[key], channels.channel + anchor_index * step)

    def _add_tensor(self, tensor: AnyTensor, channels_last: bool = True) -> Field:
        self.tensors.append(tensor)
        self._channels_last.append(channels_last)
        return Field(len(self.tensors) - 1, 0)


def lower_arrays(decoding: Decoding, arrays: Sequence[AnyTensor], size: Size) -> Lowering:
    """Lower `decoding` on the outputs for an input of `size`. A rank-2 array is one image's.

    Raises:
        PraeError: The shapes of `arrays` do not match `decoding`.
    """
    arrays = [array[None] if array.ndim == 2 else array for array in arrays]
    shapes = [tuple(array.shape) for array in arrays]
    check_shapes(decoding, shapes, size)
    return Lowering(decoding, ArrayMath(arrays[0]), arrays, shapes, size)


def check_shapes(decoding: Decoding, shapes: Sequence[Sequence[int]], size: Size) -> None:
    """Raise `PraeError` unless `shapes` have the rows and channels of `decoding` at `size`."""
    has_anchor_rows = decoding.anchor_order != "channels"
    row_counts = [
        prod(get_grid_size(size, stride)) * (anchor_count if has_anchor_rows else 1)
        for stride, anchor_count in zip(decoding.strides, decoding.anchor_counts, strict=True)
    ]
    for name, field in decoding.fields.items():
        min_channel_count = field.channel + decoding.get_field_width(name)
        if not has_anchor_rows:
            min_channel_count += field.step * (max(decoding.anchor_counts) - 1)
        expected_rows = row_counts if len(field.outputs) > 1 else [sum(row_counts)]
        for index, row_count in zip(field.outputs, expected_rows, strict=True):
            if index >= len(shapes):
                raise PraeError(
                    f"the head's {name} are in output {index}, of 0 to {len(shapes) - 1}"
                )
            shape = shapes[index]
            channel_count = shape[1 if field.channels_first else -1] if len(shape) > 2 else 0
            if channel_count < min_channel_count or prod(shape[1:]) != row_count * channel_count:
                raise PraeError(
                    f"at {size[0]}×{size[1]}, the head's {name} need {row_count:,} "
                    f"rows of at least {min_channel_count} channels, "
                    f"and output {index} is {format_shapes([shape])}"
                )

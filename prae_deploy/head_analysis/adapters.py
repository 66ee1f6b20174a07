"""Appends the nodes that convert a graph's tensors to a layout that the CpCluster node reads."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..graph.attachment import AttachedHead
from ..graph.builder import FLOAT, HALF, GraphBuilder, Tensor
from ..spec.head import BoxCoding
from .decoding import Channels, Decoding
from .layouts import repeat_per_grid
from .lowering import Lowering, check_shapes
from .probing.shape_inference import ShapeInference, get_spatial_axes, is_dynamic
from .tensor_math import AnyTensor, Length


class _GraphMath:
    """`TensorMath` that appends nodes to a graph."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder

    def exp(self, x: Tensor) -> Tensor:
        return self._builder.Exp(x)

    def tanh(self, x: Tensor) -> Tensor:
        return self._builder.Tanh(x)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self._builder.Sigmoid(x)

    def softmax(self, x: Tensor) -> Tensor:
        return self._builder.Softmax(x, axis=3)

    def slice(self, x: Tensor, axis: int, start: Length, stop: Length) -> Tensor:
        return self._builder.Slice(x, self._to_vector(start), self._to_vector(stop), [axis])

    def reshape(self, x: Tensor, *shape: Length) -> Tensor:
        return self._builder.Reshape(x, self._to_vector(0, *shape))

    def to_channels_last(self, x: Tensor) -> Tensor:
        return self._builder.Transpose(x, perm=[0, 2, 3, 1])

    def concat_channels(self, *parts: Tensor) -> Tensor:
        return self._builder.Concat(*parts, axis=3)

    def scale_channels(self, x: Tensor, factors: Sequence[float]) -> Tensor:
        return x * np.array(factors, np.float32)

    def make_cell_grid(self, like: Tensor, grid: Sequence[int]) -> Tensor:
        return self._builder.to_tensor(np.indices(grid, np.float32)[::-1].transpose(1, 2, 0))

    def _to_vector(self, *lengths: Length) -> AnyTensor:
        if all(isinstance(length, int) for length in lengths):
            return list(lengths)
        return self._builder.Concat(*([x] if isinstance(x, int) else x for x in lengths), axis=0)


class HeadAdapter:
    """Appends nodes to the graph of `inference`. Those of a rejected hypothesis stay unused."""

    def __init__(self, inference: ShapeInference) -> None:
        self._inference = inference
        self.builder = GraphBuilder(inference.graph)

    def add_batch_axis(self, value: ir.Value) -> ir.Value:
        """Return `value` with a leading axis of length 1."""
        return self.builder.to_tensor(value).unsqueeze(0).value

    def scale_boxes_to_pixels(self, attached: AttachedHead) -> AttachedHead:
        """Return a flat head with its normalized boxes multiplied by the input size."""
        head = attached.head
        box_count = head.num_classes if head.per_class_boxes else 1
        axes = [0, 1] if head.box_coding == BoxCoding.YXYX else [1, 0]
        scales = self.builder.Gather(self._get_image_size().cast(FLOAT), axes * 2 * box_count)
        boxes = self._extract_field(attached, "boxes", 4 * box_count) * scales
        return attached.replace_field("boxes", boxes.value, True)

    def scale_extras_to_pixels(
        self, attached: AttachedHead, indices: Sequence[int]
    ) -> AttachedHead:
        """Likewise for the extras at `indices`, which alternate between x and y."""
        axes = np.full(attached.head.num_extras, 2)
        axes[indices] = np.resize([1, 0], len(indices))
        scales = self.builder.Concat(self._get_image_size().cast(FLOAT), [1.0], axis=0)
        extras = self._extract_field(attached, "extras", len(axes))
        scaled = extras * self.builder.Gather(scales, axes)
        return attached.replace_field("extras", scaled.value, True)

    def apply_softmax(self, attached: AttachedHead) -> AttachedHead:
        """Return a flat head with a softmax over its class logits."""
        logits = self._extract_field(attached, "scores", attached.head.num_classes)
        return attached.replace_field("scores", self.builder.Softmax(logits, axis=2).value, True)

    def lower_decoding(self, decoding: Decoding, outputs: Sequence[ir.Value]) -> AttachedHead:
        """Return the head that applies `decoding` to `outputs`.

        Raises:
            PraeError: The shapes of `outputs` do not match `decoding`.
        """
        inference, image_size = self._inference, self._get_image_size()
        tensors = [
            tensor.unsqueeze(0) if len(inference.get_shape(tensor.value)) == 2 else tensor
            for tensor in map(self.cast_to_float, outputs)
        ]
        shapes = [inference.get_shape(tensor.value) for tensor in tensors]
        check_shapes(decoding, shapes, inference.size)
        size: Sequence[Length] = inference.size
        if is_dynamic(inference.graph, batch=False):
            size = image_size.slice(0, 0, 1), image_size.slice(0, 1, 2)
        lowering = Lowering(decoding, _GraphMath(self.builder), tensors, shapes, size)
        return AttachedHead(lowering.head, tuple(tensor.value for tensor in lowering.tensors))

    def split_into_grids(self, attached: AttachedHead, strides: Sequence[int]) -> AttachedHead:
        """Split a head's single flat tensor into [B,H,W,C] for each of `strides`."""
        (flat,) = attached.tensors
        if not attached.head.channels_last[0]:
            flat = self.builder.Transpose(flat, perm=[0, 2, 1]).value
        channels = Channels((0,))
        grids = self.lower_decoding(Decoding(channels, channels, strides=tuple(strides)), [flat])
        return AttachedHead(repeat_per_grid(attached.head, strides), grids.tensors)

    def unify_dtypes(self, tensors: tuple[ir.Value, ...]) -> tuple[ir.Value, ...]:
        """Return `tensors` as float32, unless all are float16."""
        if set(map(self._inference.get_dtype, tensors)) == {HALF}:
            return tensors
        return tuple(self.cast_to_float(tensor).value for tensor in tensors)

    def cast_to_float(self, value: ir.Value) -> Tensor:
        """Return `value` as float32."""
        tensor = self.builder.to_tensor(value)
        return tensor if self._inference.get_dtype(value) == FLOAT else tensor.cast(FLOAT)

    def _extract_field(self, attached: AttachedHead, name: str, width: int) -> Tensor:
        """Return the field's channels as float32 [B,anchors,width]."""
        index, channel = getattr(attached.head.levels[0], name)
        tensor = self.cast_to_float(attached.tensors[index])
        if not attached.head.channels_last[index]:
            tensor = self.builder.Transpose(tensor, perm=[0, 2, 1])
        is_whole_tensor = self._inference.get_shape(tensor.value)[2] == width
        return tensor if is_whole_tensor else tensor.slice(2, channel, channel + width)

    def _get_image_size(self) -> Tensor:
        """Return the int64 height and width."""
        image = self._inference.image
        if image is None or not is_dynamic(self._inference.graph):
            return self.builder.to_tensor(np.array(self._inference.size, np.int64))
        return self.builder.Gather(self.builder.Shape(image), list(get_spatial_axes(image)))

"""Infers the shape and type of every value of a graph at one input size, without executing it.

ONNX's inference stops at computed shapes, such as Shape → Div → Slice. This module evaluates a
value that depends only on constants and shapes when the inference of a node needs it.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from ...graph.traversal import get_used_values
from ...spec.letterbox import Size

Array = NDArray[Any]
Shape = tuple[Any, ...]
"""Integers, and None for data-dependent dimensions."""

# Shapes, axes and scales have at most this many elements. Weights are never read.
_MAX_SHAPE_TENSOR_SIZE = 64
_MAX_IMAGE_CHANNELS = 4


class EvaluationError(Exception):
    """A value cannot be computed. The message is a noun phrase that names the cause."""


_INFERENCE_ERRORS = (
    EvaluationError,
    ValueError,
    onnx.checker.ValidationError,
    onnx.defs.SchemaError,
    onnx.shape_inference.InferenceError,
)


class ShapeInference:
    """Infers with `batch_size` and `size` for the image input's dynamic dimensions.

    The graph is not modified. Nodes that are appended later are inferred on first access.
    """

    def __init__(self, model: ir.Model, batch_size: int, size: Size) -> None:
        self.graph = model.graph
        self.image = find_image_input(self.graph)
        self.size = get_input_size(self.graph, size)
        self._shapes: dict[ir.Value, Shape | None] = {}
        self._dtypes: dict[ir.Value, ir.DataType | None] = {}
        self._constants: dict[ir.Value, Array | None] = {}
        for value in (*self.graph.inputs, *self.graph.initializers.values()):
            self._add_input(value, batch_size)
        self._add_new_nodes()
        self.batch: int = batch_size if self.image is None else self.get_shape(self.image)[0]

    def get_shape(self, value: ir.Value) -> Shape:
        """Return the shape, which is empty if the rank is unknown."""
        if value not in self._shapes:
            self._add_new_nodes()
        return self._shapes[value] or ()

    def get_dtype(self, value: ir.Value) -> ir.DataType | None:
        if value not in self._dtypes:
            self._add_new_nodes()
        return self._dtypes[value]

    def is_float(self, value: ir.Value) -> bool:
        dtype = self.get_dtype(value)
        return dtype is not None and dtype.is_floating_point()

    def has_static_shape(self, value: ir.Value) -> bool:
        """Whether the rank and all dimensions of `value` are known."""
        return None not in self.get_shape(value) and self._shapes[value] is not None

    def is_constant(self, value: ir.Value) -> bool:
        """Whether the value is the same for every image of this size."""
        self.get_shape(value)
        return value in self._constants

    def evaluate_constant(self, value: ir.Value) -> Array:
        """Return the array of a value for which `is_constant` is true, or raise EvaluationError."""
        node, is_pending = value.producer(), self._constants[value] is None
        if is_pending and (tensor := ir.convenience.get_const_tensor(value)) is not None:
            self._constants[value] = _widen_float16(tensor.numpy())
        elif is_pending and node is not None:
            results = self.evaluate_node(
                node, {source: self.evaluate_constant(source) for source in get_used_values(node)}
            )
            self._constants.update(zip(node.outputs, results, strict=False))
        return np.asarray(self._constants[value])

    def evaluate_node(self, node: ir.Node, inputs: Mapping[ir.Value, Array]) -> list[Array]:
        """Return the outputs of `node` for `inputs`.

        float16 is computed as float32, including the result of a Cast, so that a comparison of two
        decodings measures their formulas and not their rounding.

        Raises:
            EvaluationError: ONNX's reference implementation cannot execute `node`.
        """
        if node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT16:
            return [array.astype(np.float32) for array in inputs.values()]
        feeds = {value.name or "": array for value, array in inputs.items()}
        # Given a node alone, the evaluator ignores the opset.
        graph = onnx.GraphProto(
            node=[ir.serde.serialize_node(node)],
            input=[onnx.ValueInfoProto(name=name) for name in feeds],
            output=[onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name],
        )
        opsets = dict(self.graph.opset_imports)
        if node.op_type == "DequantizeLinear":  # Implemented only from 19, which just adds types.
            opsets[""] = max(opsets[""], 19)
        try:
            evaluator = ReferenceEvaluator(graph, opsets=opsets)
            with np.errstate(all="ignore"):
                return [_widen_float16(np.asarray(array)) for array in evaluator.run(None, feeds)]
        except Exception as error:  # The reference operators raise arbitrary exception types.
            raise EvaluationError(f"its {node.op_type} node {node.name!r}") from error

    def _add_input(self, value: ir.Value, batch_size: int) -> None:
        shape = _get_declared_shape(value)
        if value.const_value is not None:
            self._constants[value] = None
        elif shape:
            default = [batch_size, *[None] * (len(shape) - 1)]
            if value is self.image:
                default[1:] = (
                    (*self.size, 3) if get_spatial_axes(value) == (1, 2) else (3, *self.size)
                )
            shape = tuple(dim or other for dim, other in zip(shape, default, strict=True))
        self._shapes[value], self._dtypes[value] = shape, value.dtype

    def _add_new_nodes(self) -> None:
        for node in self.graph:
            if node.outputs and node.outputs[0] not in self._shapes:
                self._add_node(node)

    def _add_node(self, node: ir.Node) -> None:
        inputs = get_used_values(node)
        inferred = self._infer_outputs(node, inputs)
        for value in node.outputs:
            result = inferred.get(value.name or "", value)
            self._shapes[value] = _merge_shapes(
                _get_declared_shape(result), _get_declared_shape(value)
            )
            self._dtypes[value] = result.dtype or value.dtype
        if node.op_type == "Shape" and self.has_static_shape(inputs[0]):
            axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            self._constants[node.outputs[0]] = np.array(self.get_shape(inputs[0])[axes], np.int64)
        elif all(value in self._constants for value in inputs):
            self._constants.update(dict.fromkeys(node.outputs))

    def _infer_outputs(self, node: ir.Node, inputs: list[ir.Value]) -> dict[str, ir.Value]:
        """Return the typed outputs by name; empty if ONNX cannot infer the operator."""
        if node.op_type == "Constant":
            tensor = ir.convenience.get_const_tensor(node.outputs[0])
            assert tensor is not None
            typed = ir.Value(type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()))
            return {node.outputs[0].name or "": typed}
        opsets = self.graph.opset_imports
        try:
            schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
            types = {
                value.name or "": onnx.helper.make_tensor_type_proto(
                    self._dtypes[value] or 0, self._shapes[value]
                )
                for value in inputs
            }
            data = {
                value.name or "": self._serialize_constant(value)
                for value in inputs
                if self._is_shape_tensor(value)
            }
            imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
            result = onnx.shape_inference.infer_node_outputs(
                schema, ir.serde.serialize_node(node), types, data, opset_imports=imports
            )
        except _INFERENCE_ERRORS:
            return {}
        return {
            name: ir.Value(
                type=ir.serde.deserialize_type_proto_for_type(type_proto),
                shape=ir.serde.deserialize_type_proto_for_shape(type_proto),
            )
            for name, type_proto in result.items()
        }

    def _is_shape_tensor(self, value: ir.Value) -> bool:
        constant = value in self._constants and self.has_static_shape(value)
        return (
            constant
            and len(self.get_shape(value)) < 2
            and prod(self.get_shape(value)) <= _MAX_SHAPE_TENSOR_SIZE
        )

    def _serialize_constant(self, value: ir.Value) -> onnx.TensorProto:
        array, dtype = self.evaluate_constant(value), self._dtypes[value]
        return onnx.numpy_helper.from_array(array.astype(dtype.numpy()) if dtype else array)


def find_image_input(graph: ir.Graph) -> ir.Value | None:
    """Return the first input that is a batch of images, if any."""
    for value in graph.inputs:
        shape = _get_declared_shape(value) or ()
        if len(shape) == 4 and value.const_value is None:
            channels = shape[3] if get_spatial_axes(value) == (1, 2) else shape[1]
            if (channels or 3) <= _MAX_IMAGE_CHANNELS:
                return value
    return None


def make_neutral_input(value: ir.Value, inference: ShapeInference) -> Array:
    """Return the value of an auxiliary input that leaves the boxes in the network's pixels."""
    shape = [dim or 1 for dim in inference.get_shape(value)]
    dtype = inference.get_dtype(value) or ir.DataType.FLOAT
    is_size = value.name == "im_shape" and shape[-1:] == [2]  # PaddleDetection's.
    return np.full(shape, inference.size if is_size else 1, dtype.numpy())


def is_dynamic(graph: ir.Graph, batch: bool = True) -> bool:
    """Whether the image input has a dynamic dimension, counting the batch axis if `batch`."""
    image = find_image_input(graph)
    return image is not None and None in (_get_declared_shape(image) or ())[not batch :]


def get_spatial_axes(image: ir.Value) -> tuple[int, int]:
    """Return the height and width axes of the image input."""
    shape = _get_declared_shape(image) or ()
    return (1, 2) if shape[3] in (1, 3) and shape[1] not in (1, 3) else (2, 3)


def get_input_size(graph: ir.Graph, default: Size) -> Size:
    """Return the image input's height and width, with `default` for dynamic dimensions."""
    if (image := find_image_input(graph)) is None:
        return default
    shape = _get_declared_shape(image) or ()
    height, width = get_spatial_axes(image)
    return shape[height] or default[0], shape[width] or default[1]


def _get_declared_shape(value: ir.Value) -> Shape | None:
    if value.shape is None:
        return None
    return tuple(dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape)


def _merge_shapes(inferred: Shape | None, declared: Shape | None) -> Shape | None:
    if inferred is None or declared is None or len(inferred) != len(declared):
        return declared if inferred is None else inferred
    return tuple(
        other if dim is None else dim for dim, other in zip(inferred, declared, strict=True)
    )


def _widen_float16(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float16 else array

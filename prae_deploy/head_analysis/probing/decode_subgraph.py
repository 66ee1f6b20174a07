"""The decode subgraph, which is the nodes after a detector's last layers, and its probes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod
from types import EllipsisType

import numpy as np
import onnx_ir as ir

from ...graph.traversal import (
    find_producers,
    find_upstream_values,
    get_used_values,
    list_nested_nodes,
)
from .shape_inference import Array, EvaluationError, ShapeInference, make_neutral_input

NMS_OP_TYPES = ("NonMaxSuppression", "EfficientNMS_TRT")

# The index of the weight input, by operator type.
_WEIGHT_INDICES = dict.fromkeys(["Conv", "ConvInteger", "ConvTranspose"], 1)
_WEIGHT_INDICES |= dict.fromkeys(["Gemm", "MatMul", "MatMulInteger"], 1)
_WEIGHT_INDICES |= dict.fromkeys(["QLinearConv", "QLinearMatMul"], 3)
_QUANTIZATION_OP_TYPES = ("QuantizeLinear", "DequantizeLinear")
_PER_CHANNEL_OP_TYPES = ("Add", "Mul", "Cast", "BatchNormalization", *_QUANTIZATION_OP_TYPES)
_LOGIT_RANGE = 6.0
# Some logits are larger, to reach thresholds and clips near 0 and 1, while exp() stays finite.
_EXTREME_INTERVAL, _EXTREME_GAIN = 13, 2.5
_MIN_BINS = 7
# Half a gigabyte for one convolution, of which the subgraph makes several copies.
_MAX_LOGITS = 1 << 27


class DecodeSubgraph:
    """The nodes between the last layers' outputs, called the boundary, and the graph outputs."""

    def __init__(self, inference: ShapeInference) -> None:
        self.shape_inference = inference
        self._layer_outputs = {
            self._find_layer_output(node) for node in inference.graph if self._is_layer(node)
        }
        self.zero_probe = Probe(self, 0.0)
        """All logits are 0, which leaves the grid and the anchors."""
        self.random_probe = Probe(self, _LOGIT_RANGE)

    @property
    def outputs(self) -> list[ir.Value]:
        """A copy of the list of graph outputs."""
        return list(self.shape_inference.graph.outputs)

    @property
    def is_whole_graph(self) -> bool:
        """Whether the graph has no layers, and only post-processes its inputs."""
        return not self._layer_outputs and not any(
            node.domain for node in self.shape_inference.graph
        )

    def is_source(self, value: ir.Value) -> bool:
        """Whether `value` is a layer output, a graph input or a constant."""
        node = value.producer()
        return (
            value in self._layer_outputs or node is None or self.shape_inference.is_constant(value)
        )

    def is_layer_output(self, value: ir.Value) -> bool:
        return value in self._layer_outputs

    def find_boundary(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """Return the outputs of the last layers before `values`, in topological order."""
        upstream = find_upstream_values(values, self.is_source) & self._layer_outputs
        return [
            value
            for node in self.shape_inference.graph
            for value in node.outputs
            if value in upstream
        ]

    def find_feature_maps(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """Return the boundary values of `values` that have a static [B,C,H,W] shape."""
        static_values = filter(self.shape_inference.has_static_shape, self.find_boundary(values))
        return [value for value in static_values if len(self.shape_inference.get_shape(value)) == 4]

    def find_nodes(self, values: Iterable[ir.Value]) -> list[ir.Node]:
        """Return the nodes between the boundary and `values`, in topological order."""
        upstream = find_producers(values, self.is_source)
        return [node for node in self.shape_inference.graph if node in upstream]

    def find_inputs(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """Return the graph inputs that reach `values` without passing through a layer."""
        upstream, inference = find_upstream_values(values, self.is_source), self.shape_inference
        return [
            value
            for value in inference.graph.inputs
            if value in upstream and not inference.is_constant(value)
        ]

    def has_op_type(self, op_types: Sequence[str], values: Iterable[ir.Value]) -> bool:
        """Whether a node between the boundary and `values` has one of `op_types`."""
        return any(contains_op_type(node, op_types) for node in self.find_nodes(values))

    def _is_layer(self, node: ir.Node) -> bool:
        """Whether `node` has trained weights, as opposed to a constant matrix of a decoding."""
        if node.op_type not in _WEIGHT_INDICES or self.shape_inference.is_constant(node.outputs[0]):
            return False
        weight = node.inputs[_WEIGHT_INDICES[node.op_type]]
        if (
            weight is None
            or not self.shape_inference.is_constant(weight)
            or not self.shape_inference.has_static_shape(weight)
        ):
            return "Conv" in node.op_type
        shape = self.shape_inference.get_shape(weight)
        if shape == (4, 4):  # A conversion between box formats.
            return False
        if prod(shape) != max(shape, default=0) or prod(shape) < _MIN_BINS:
            return True
        # The distribution's expectation multiplies by 0, 1, 2, ...
        return not (
            np.diff(self.shape_inference.evaluate_constant(weight).astype(float).ravel()) > 0
        ).all()

    def _find_layer_output(self, layer: ir.Node) -> ir.Value:
        """Return the layer's output after any separate bias, scale and quantization nodes."""
        value = layer.outputs[0]
        while not value.is_graph_output():
            consumers = [node for node in value.consumers() if node.op_type != "Shape"]
            if len(consumers) != 1 or consumers[0].op_type not in _PER_CHANNEL_OP_TYPES:
                break
            others = [other for other in get_used_values(consumers[0]) if other is not value]
            if consumers[0].graph is not layer.graph or not all(map(self._is_per_channel, others)):
                break
            value = consumers[0].outputs[0]
        return value

    def _is_per_channel(self, value: ir.Value) -> bool:
        shape = self.shape_inference.get_shape(value)
        if not self.shape_inference.has_static_shape(value):
            return False
        return prod(shape) == 1 or (
            self.shape_inference.is_constant(value) and prod(shape) in shape
        )


class Probe:
    """Executes `subgraph` on seeded logits, mostly within ±`logit_range`, and caches the results.

    Nodes of `bypassed_op_types` return their first input unchanged.
    """

    def __init__(
        self,
        subgraph: DecodeSubgraph,
        logit_range: float,
        bypassed_op_types: Sequence[str] = _QUANTIZATION_OP_TYPES,
    ) -> None:
        self._subgraph, self._inference = subgraph, subgraph.shape_inference
        self._logit_range, self._bypassed_op_types = logit_range, bypassed_op_types
        self._generator = np.random.default_rng(0)
        self.value_cache: dict[ir.Value, Array] = {}

    def bypass_ops(self, *op_types: str) -> "Probe":
        """Return a probe that has the logits generated so far, and bypasses only `op_types`."""
        other = Probe(self._subgraph, self._logit_range, op_types)
        other.value_cache = {
            key: array for key, array in self.value_cache.items() if self._subgraph.is_source(key)
        }
        return other

    def negate_logits(
        self, sources: Iterable[ir.Value], index: tuple[EllipsisType | int, ...] = (...,)
    ) -> "Probe":
        """Return a copy with the logits of `sources` negated at `index`, to find dependencies."""
        other = self.bypass_ops(*self._bypassed_op_types)
        for value in sources:
            other.value_cache[value] = self._get_source_array(value).copy()
            other.value_cache[value][index] *= -1
        return other

    def __call__(self, values: Sequence[ir.Value]) -> list[Array]:
        """Return the arrays of `values`, or raise `EvaluationError`."""
        required = find_upstream_values(
            values, lambda value: value in self.value_cache or self._subgraph.is_source(value)
        )
        computed = {
            value
            for value in required
            if not (value in self.value_cache or self._subgraph.is_source(value))
        }
        nodes = [node for node in self._inference.graph if not computed.isdisjoint(node.outputs)]
        use_counts = Counter(
            [*values, *(value for node in nodes for value in get_used_values(node))]
        )
        live_arrays: dict[ir.Value, Array] = {}

        def consume_value(value: ir.Value) -> Array:
            use_counts[value] -= 1
            if value not in live_arrays:
                return self._get_source_array(value)
            return live_arrays[value] if use_counts[value] else live_arrays.pop(value)

        for node in nodes:
            inputs = {value: consume_value(value) for value in get_used_values(node)}
            first_input = next(iter(inputs.values()))
            is_bypassed = node.op_type in self._bypassed_op_types and first_input.dtype.kind == "f"
            results = [first_input] if is_bypassed else self._inference.evaluate_node(node, inputs)
            live_arrays.update(zip(node.outputs, results, strict=False))
        self.value_cache.update([(value, consume_value(value)) for value in values])
        return [self.value_cache[value] for value in values]

    def assume_value(self, value: ir.Value, shape: Sequence[int]) -> None:
        """Cache a placeholder in the range 0 to 1 for a `value` that cannot be computed."""
        self.value_cache[value] = self._generator.random(shape, np.float32) * bool(
            self._logit_range
        )

    def _get_source_array(self, value: ir.Value) -> Array:
        if value in self.value_cache:
            return self.value_cache[value]
        if self._inference.is_constant(value):
            return self._inference.evaluate_constant(value)
        shape, dtype = self._inference.get_shape(value), self._inference.get_dtype(value)
        if not self._inference.has_static_shape(value) or dtype is None:
            raise EvaluationError(f"the shape of {value.name!r}")
        if prod(shape) > _MAX_LOGITS:
            raise EvaluationError(f"the size of {value.name!r}")
        if not self._inference.is_float(value):
            self.value_cache[value] = np.ones(shape, dtype.numpy())
        elif self._subgraph.is_layer_output(value):
            self.value_cache[value] = self._generate_logits(shape)
        elif len(shape) < 3:  # A scale factor or a threshold.
            self.value_cache[value] = make_neutral_input(value, self._inference).astype(np.float32)
        else:
            self.assume_value(value, shape)
        return self.value_cache[value]

    def _generate_logits(self, shape: Sequence[int]) -> Array:
        if not self._logit_range:
            return np.zeros(shape, np.float32)
        logits = self._generator.random(shape, np.float32)
        logits -= 0.5
        logits *= 2 * self._logit_range
        logits.reshape(-1)[::_EXTREME_INTERVAL] *= _EXTREME_GAIN
        return logits


def contains_op_type(node: ir.Node, op_types: Sequence[str]) -> bool:
    """Whether `node`, or a node in its subgraphs, has one of `op_types`."""
    return any(inner.op_type in op_types for inner in list_nested_nodes(node))

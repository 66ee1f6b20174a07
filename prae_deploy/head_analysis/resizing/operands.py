"""For each operator that holds a shape in an operand, how that operand follows the input's."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx_ir as ir

from ...graph.traversal import get_used_values
from ...spec.letterbox import Size
from ..probing.shape_inference import ShapeInference
from .factors import AREA, BATCH, HEIGHT, WIDTH, ResizeError, compute_factors
from .reshape import map_reshape_factors

_END_OF_AXIS = np.iinfo(np.int64).max


@dataclass(frozen=True)
class ShapeOperand:
    """A replacement for the integer input `index` of `node`."""

    node: ir.Node
    index: int
    values: Sequence[int]
    """At the original input."""
    factors: Sequence[int]

    @property
    def probed_values(self) -> list[int]:
        return [value * factor for value, factor in zip(self.values, self.factors, strict=True)]


@dataclass(frozen=True)
class ProbedNode:
    """A node of the network, and its copy in the probe, whose inputs are already inferred."""

    node: ir.Node
    original: ShapeInference
    copy: ir.Node
    probe: ShapeInference
    grids: Collection[Size]
    """The original sizes of the network's feature maps, if the probe changes them."""

    @property
    def input_shape(self) -> Sequence[int]:
        return self.original.get_shape(get_used_values(self.node)[0])

    @property
    def probed_input_shape(self) -> Sequence[int]:
        return self.probe.get_shape(get_used_values(self.copy)[0])

    @property
    def output_shape(self) -> Sequence[int]:
        return self.original.get_shape(self.node.outputs[0])

    def compute_input_factors(self) -> list[int]:
        return compute_factors(self.node, self.input_shape, self.probed_input_shape)

    def evaluate_operand(self, index: int) -> tuple[list[int], list[int]]:
        """Return an input's original and probed values. Both are empty if it is omitted."""
        if index >= len(self.node.inputs):
            return [], []
        value, copy = self.node.inputs[index], self.copy.inputs[index]
        if value is None or copy is None:
            return [], []
        if not self.original.is_constant(value):
            raise ResizeError("takes a shape that depends on the pixels", self.node)
        original, probed = (
            self.original.evaluate_constant(value),
            self.probe.evaluate_constant(copy),
        )
        return original.tolist(), probed.tolist()


def _derive_reshape(probed: ProbedNode) -> Iterator[ShapeOperand]:
    source, (original, written) = probed.probed_input_shape, probed.evaluate_operand(1)
    shape = [length or source[axis] for axis, length in enumerate(written)]
    shape = [prod(source) // -prod(shape) if length < 0 else length for length in shape]
    is_computed = original != written and prod(shape) == prod(source)
    try:
        factors = map_reshape_factors(
            probed.node,
            probed.input_shape,
            probed.compute_input_factors(),
            probed.output_shape,
            probed.grids,
        )
    except ResizeError:
        if is_computed:
            return
        raise
    operand = ShapeOperand(probed.node, 1, probed.output_shape, factors)
    # A shape that the graph computes takes precedence, unless its batch is still a constant.
    if shape != operand.probed_values and not (
        is_computed and shape[0] == operand.probed_values[0]
    ):
        yield operand


def _derive_output_size(probed: ProbedNode, index: int) -> Iterator[ShapeOperand]:
    """The `sizes` of a Resize, or the `shape` of an Expand."""
    original, written = probed.evaluate_operand(index)
    shape = probed.output_shape
    if not original or original[1:] != written[1:]:
        return
    factors = probed.compute_input_factors()
    factors = [1] * (len(shape) - len(factors)) + factors
    if len(shape) == 4 and factors[1] == 1 and (shape[2], shape[3]) in probed.grids:
        factors[2:] = HEIGHT, WIDTH
    axes = probed.node.attributes.get_ints("axes") or range(len(shape))
    operand = ShapeOperand(probed.node, index, [shape[x] for x in axes], [factors[x] for x in axes])
    if operand.probed_values != written:
        yield operand


def _derive_slice(probed: ProbedNode) -> Iterator[ShapeOperand]:
    (starts, probed_starts), (ends, probed_ends), (axes, _) = map(
        probed.evaluate_operand, (1, 2, 3)
    )
    if (starts, ends) != (probed_starts, probed_ends):
        return
    factors, new_ends = [1] * len(starts), list(ends)
    for index, axis in enumerate(axes or range(len(starts))):
        length, probed_length = probed.input_shape[axis], probed.probed_input_shape[axis]
        is_whole = starts[index] == 0 and ends[index] >= length
        if length == probed_length:
            continue
        if probed_length == length * AREA and not is_whole:  # One level of concatenated cells.
            factors[index], new_ends[index] = AREA, min(ends[index], length)
        elif probed_length % (length * BATCH) == 0 and not is_whole:
            raise ResizeError("selects images from the batch", probed.node)
        elif ends[index] >= length:
            new_ends[index] = _END_OF_AXIS
        elif ends[index] >= 0:
            raise ResizeError(f"crops a feature map at the index {ends[index]}", probed.node)
    if AREA in factors:
        yield ShapeOperand(probed.node, 1, starts, factors)
    if AREA in factors or new_ends != ends:
        yield ShapeOperand(probed.node, 2, new_ends, factors)


OPERAND_RULES: dict[str, Callable[[ProbedNode], Iterator[ShapeOperand]]] = {
    "Reshape": _derive_reshape,
    "Resize": lambda probed: _derive_output_size(probed, 3),
    "Expand": lambda probed: _derive_output_size(probed, 1),
    "Slice": _derive_slice,
}
"""By operator type. A rule yields nothing for a node that is already right at the probe."""

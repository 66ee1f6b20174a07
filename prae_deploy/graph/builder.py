"""Writing ONNX nodes as array expressions, at whichever opset (11 or later) a model uses.

A local function must use its model's opset, so nodes are traced for the model at hand instead of
being compiled for one opset. The model's own nodes then never need converting.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import cast

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

MIN_OPSET = 11

BOOL, FLOAT, HALF = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.FLOAT16
INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64

# The opset from which an operator takes `axes` as an input instead of an attribute.
_AXES_AS_INPUT = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}
_AXES_AS_INPUT |= dict.fromkeys(["ReduceMax", "ReduceMin", "ReduceMean", "ReduceProd"], 18)

# NumPy's names, so that a formula can take either NumPy or a builder as its array namespace.
_NUMPY_NAMES = {"minimum": "Min", "maximum": "Max"}
_NUMPY_NAMES |= {name: name.title() for name in ("exp", "floor", "round", "sigmoid")}
_NUMPY_NAMES |= {name: name.title() for name in ("atan", "cos", "sin", "sqrt", "where")}

type Operand = Tensor | ir.Value | ArrayLike | None
"""An input of a node. An array is a constant, and None is an omitted input."""
type AttributeValue = int | float | str | Sequence[int] | Sequence[float] | ir.Graph | ir.Attr


type Dimension = int | str | ir.SymbolicDim | None


def is_fixed(dimension: Dimension) -> bool:
    """Return whether `dimension` is static. Some exporters write 0 or -1 for a dynamic one."""
    return isinstance(dimension, int) and dimension > 0


class GraphBuilder:
    """Appends nodes to a graph: `builder.Relu(x)`, `builder.ReduceMax(x, axes=[1], keepdims=0)`.

    Python floats become float32 constants and Python ints become int64 ones.
    """

    def __init__(self, graph: ir.Graph, parent: "GraphBuilder | None" = None) -> None:
        self.graph = graph
        self.opset: int = parent.opset if parent else graph.opset_imports[""]
        self._existing_names: set[str] = parent._existing_names if parent else _collect_names(graph)
        self._counter: count[int] = parent._counter if parent else count()
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Tensor] = {}

    def __getattr__(self, op_type: str) -> Callable[..., "Tensor"]:
        op_type = _NUMPY_NAMES.get(op_type, op_type)
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.add_node(op_type, *inputs, **attributes)[0]

    def add_node(
        self,
        op_type: str,
        *inputs: Operand,
        outputs: int = 1,
        domain: str = "",
        **attributes: object,
    ) -> list["Tensor"]:
        """Append a node.

        Args:
            op_type: The operator.
            *inputs: Its inputs. Arrays and numbers become Constant nodes.
            outputs: The number of outputs.
            domain: The operator's domain.
            **attributes: Its attributes. `axes` becomes an input if the opset requires that.

        Returns:
            The node's outputs, without types or shapes.
        """
        if "axes" in attributes and self.opset >= _AXES_AS_INPUT.get(op_type, self.opset + 1):
            inputs = (*inputs, cast(Sequence[int], attributes.pop("axes")))
        node = ir.node(
            op_type,
            [None if operand is None else self.to_tensor(operand).value for operand in inputs],
            cast(dict[str, AttributeValue], attributes),
            domain=domain,
            outputs=[ir.Value(name=self.make_unique_name(op_type)) for _ in range(outputs)],
        )
        node.name = node.outputs[0].name
        self.graph.append(node)
        return [Tensor(self, value) for value in node.outputs]

    def take(self, values: Operand, indices: Operand, axis: int) -> "Tensor":
        """Add a Gather, with the signature of `np.take`."""
        return self.Gather(values, indices, axis=axis)

    def resize(self, values: Operand, shape: Operand) -> "Tensor":
        """Add a bilinear Resize to `shape`, with half-pixel centers as in OpenCV."""
        omitted = None if self.opset >= 13 else np.zeros(0, np.float32)
        return self.Resize(values, omitted, omitted, shape, mode="linear")

    def to_tensor(self, operand: Operand) -> "Tensor":
        """Wrap a value, or add a Constant. Equal constants share one node."""
        if isinstance(operand, Tensor | ir.Value):
            return Tensor(self, operand.value if isinstance(operand, Tensor) else operand)
        array = np.asarray(operand)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.Constant(value=ir.tensor(array))
        return self._constants[key]

    def make_unique_name(self, hint: str) -> str:
        """Return a name with `hint` that no value or node of the graph has."""
        while (name := f"prae/{hint}_{next(self._counter)}") in self._existing_names:
            pass
        return name

    def add_input(
        self, name: str, dtype: ir.DataType, shape: Sequence[Dimension] | None
    ) -> "Tensor":
        """Append a graph input. A `shape` of None is an unknown rank."""
        dims = None if shape is None else ir.Shape(shape)
        self.graph.inputs.append(ir.Value(name=name, type=ir.TensorType(dtype), shape=dims))
        return Tensor(self, self.graph.inputs[-1])


class Tensor:
    """A value under construction, with NumPy's operators. There is no `>=`: opset 11 has none."""

    __array_ufunc__ = None  # `array * tensor` must reach `__rmul__`.

    def __init__(self, builder: GraphBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: Operand) -> "Tensor":
        return self.builder.Add(self, other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self.builder.Sub(self, other)

    def __rsub__(self, other: Operand) -> "Tensor":
        return self.builder.Sub(other, self)

    def __mul__(self, other: Operand) -> "Tensor":
        return self.builder.Mul(self, other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self.builder.Div(self, other)

    def __pow__(self, other: float) -> "Tensor":
        if other == 1:
            return self
        return self.builder.Sqrt(self) if other == 0.5 else self.builder.Pow(self, other)

    def __gt__(self, other: Operand) -> "Tensor":
        return self.builder.Greater(self, other)

    def __lt__(self, other: Operand) -> "Tensor":
        return self.builder.Less(self, other)

    def __and__(self, other: Operand) -> "Tensor":
        return self.builder.And(self, other)

    def __or__(self, other: Operand) -> "Tensor":
        return self.builder.Or(self, other)

    def __invert__(self) -> "Tensor":
        return self.builder.Not(self)

    __radd__, __rmul__, __floordiv__ = __add__, __mul__, __truediv__

    def cast(self, dtype: ir.DataType) -> "Tensor":
        return self.builder.Cast(self, to=int(dtype))

    def reshape(self, *shape: int) -> "Tensor":
        """Add a Reshape. In `shape`, 0 copies a dimension and -1 is inferred."""
        return self.builder.Reshape(self, list(shape))

    def unsqueeze(self, axis: int) -> "Tensor":
        return self.builder.Unsqueeze(self, axes=[axis])

    def slice(self, axis: int, start: int, stop: int) -> "Tensor":
        return self.builder.Slice(self, [start], [stop], [axis])


def _collect_names(graph: ir.Graph) -> set[str]:
    """Return the names of the graph's values and nodes: a new node is named after its output."""
    nodes = list(graph.all_nodes())
    values = [*graph.inputs, *graph.initializers.values(), *(x for n in nodes for x in n.outputs)]
    return {value.name or "" for value in values} | {node.name or "" for node in nodes}

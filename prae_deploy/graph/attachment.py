"""A head together with the values of the graph that it describes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from .. import _native
from ..spec.head import Field, Head

Array = NDArray[Any]


@dataclass
class AttachedHead:
    """A head, and the graph value for each of its tensor indices."""

    head: Head
    tensors: tuple[ir.Value, ...]

    @classmethod
    def from_tensors(cls, head: Head, tensors: Sequence[ir.Value]) -> "AttachedHead":
        """Keep only the tensors that the head's levels refer to."""
        head, used_indices = head.drop_unused_tensors()
        return cls(head, tuple(tensors[n] for n in used_indices))

    @classmethod
    def from_node(cls, node: ir.Node) -> "AttachedHead":
        """Return the head and the tensors of a CpCluster node."""
        head = Head.from_attributes(
            {name: attribute.value for name, attribute in node.attributes.items()}
        )
        return cls(head, (*filter(None, node.inputs[: len(head.channels_last)]),))

    def replace_field(self, name: str, tensor: ir.Value, channels_last: bool) -> "AttachedHead":
        """Return a copy of a one-level head that reads the field `name` from `tensor`."""
        (level,) = self.head.levels
        head = replace(
            self.head,
            levels=(replace(level, **{name: Field(len(self.tensors), 0)}),),  # type: ignore[arg-type]
            channels_last=(*self.head.channels_last, channels_last),
        )
        return self.from_tensors(head, [*self.tensors, tensor])

    def decode_arrays(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        """Return the boxes, scores and extras of the batch's last image, decoded natively."""
        last_image = [array[-1:].astype("float32", copy=False) for array in arrays]
        return tuple(array[0] for array in _native.decode(self.head.to_attributes(), last_image))

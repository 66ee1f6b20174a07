"""Probes the tensors of a flat head, which have one row per anchor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...errors import PraeError
from ..errors import UnrecognizedHeadError
from .box_format import has_grid
from .decode_subgraph import DecodeSubgraph
from .shape_inference import Array, EvaluationError


@dataclass(frozen=True)
class OutputTensor:
    """A [B,anchors,channels] or [B,channels,anchors] value, and its probe results."""

    value: ir.Value
    channels_last: bool
    zero_output: Array
    """[anchors,channels] from zero logits."""
    random_output: Array
    """[anchors,channels] from random logits."""

    @property
    def anchor_count(self) -> int:
        return self.random_output.shape[0]

    @property
    def channel_count(self) -> int:
        return self.random_output.shape[1]

    @property
    def is_bounded(self) -> bool:
        """Whether all channels stay within 0 to 1."""
        return self.count_bounded_channels() == self.channel_count

    @property
    def is_packed_head(self) -> bool:
        """Whether four box channels precede a probability."""
        return self.count_bounded_channels(4) > 0 and (
            self.count_bounded_channels() < 4 or has_grid(self.zero_output)
        )

    def count_bounded_channels(self, start: int = 0) -> int:
        """Return how many consecutive channels from `start` stay within 0 to 1."""
        values = self.random_output[:, start:]
        is_unbounded = (((values < 0) | (values > 1.001)) & np.isfinite(values)).any(axis=0)
        return int(is_unbounded.argmax()) if is_unbounded.any() else values.shape[1]


@dataclass(frozen=True)
class HeadOutputs:
    """The tensors of a flat head."""

    boxes: OutputTensor
    scores: OutputTensor
    """The same object as `boxes` if one tensor holds both."""
    extras: OutputTensor | None = None
    evaluation_error: str | None = None
    """Why the decode subgraph cannot be evaluated, if it cannot."""

    @property
    def is_packed(self) -> bool:
        return self.boxes is self.scores

    @property
    def values(self) -> list[ir.Value]:
        tensors = (self.boxes, self.scores, self.extras)
        return list(dict.fromkeys(tensor.value for tensor in tensors if tensor))


def probe_or_assume(subgraph: DecodeSubgraph, values: Sequence[ir.Value]) -> str | None:
    """Cache both probes' results for `values`, or placeholders if they cannot be evaluated.

    Returns:
        The cause of the evaluation failure, or None.

    Raises:
        UnrecognizedHeadError: A value is empty.
        PraeError: A value has more than one unknown dimension and cannot be evaluated.
    """
    probes = subgraph.zero_probe, subgraph.random_probe
    try:
        if all(array.size for probe in probes for array in probe(values)):
            return None
    except EvaluationError as error:
        for value in values:
            shape = subgraph.shape_inference.get_shape(value)
            if shape[1:].count(None) > 1:
                raise PraeError(
                    f"the shape of the output {value.name!r} is neither declared nor computable, "
                    f"because of {error}; export the model with a fixed input size"
                ) from error
            for probe in probes:
                probe.assume_value(value, [dim or 1 for dim in shape])
        return str(error)
    raise UnrecognizedHeadError(f"one of the tensors {[x.name for x in values]} is empty")


def probe_tensor(subgraph: DecodeSubgraph, value: ir.Value) -> tuple[OutputTensor, OutputTensor]:
    """Return the channels-last and the channels-first interpretation of a rank-3 `value`."""
    zero, random = (probe([value])[0][-1] for probe in (subgraph.zero_probe, subgraph.random_probe))
    return OutputTensor(value, True, zero, random), OutputTensor(value, False, zero.T, random.T)

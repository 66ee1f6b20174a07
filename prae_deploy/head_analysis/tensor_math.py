"""The operations that lowering needs, as a protocol and its implementation for arrays."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

type AnyTensor = Any
"""A NumPy, CuPy or torch array, or a graph's `Tensor`. They have no common static type."""
type Length = Any
"""An integer, or in a graph with a dynamic input size an int64 [1] `Tensor`."""


class TensorMath(Protocol):
    """Operations on batched tensors. Those on channels take [B,H,W,C]."""

    def exp(self, x: AnyTensor) -> AnyTensor: ...
    def tanh(self, x: AnyTensor) -> AnyTensor: ...
    def sigmoid(self, x: AnyTensor) -> AnyTensor: ...
    def softmax(self, x: AnyTensor) -> AnyTensor: ...
    def slice(self, x: AnyTensor, axis: int, start: Length, stop: Length) -> AnyTensor: ...
    def to_channels_last(self, x: AnyTensor) -> AnyTensor: ...
    def concat_channels(self, *parts: AnyTensor) -> AnyTensor: ...

    def reshape(self, x: AnyTensor, *shape: Length) -> AnyTensor:
        """Reshape the axes after the batch axis."""

    def scale_channels(self, x: AnyTensor, factors: Sequence[float]) -> AnyTensor:
        """Multiply each channel by its factor."""

    def make_cell_grid(self, like: AnyTensor, grid: Sequence[int]) -> AnyTensor:
        """Return the column and row of each cell of `like`, whose H and W are `grid`."""


class ArrayMath:
    """`TensorMath` for the array library of `like`. It never copies from the host."""

    def __init__(self, like: AnyTensor) -> None:
        self._xp = sys.modules[type(like).__module__.partition(".")[0]]

    def exp(self, x: AnyTensor) -> AnyTensor:
        return self._xp.exp(x)

    def tanh(self, x: AnyTensor) -> AnyTensor:
        return self._xp.tanh(x)

    def sigmoid(self, x: AnyTensor) -> AnyTensor:
        return 0.5 + 0.5 * self.tanh(0.5 * x)

    def softmax(self, x: AnyTensor, axis: int = 3) -> AnyTensor:
        weights = self.exp(x - self._xp.amax(x, axis=axis, keepdims=True))
        return weights / weights.sum(axis=axis, keepdims=True)

    def slice(self, x: AnyTensor, axis: int, start: int, stop: int) -> AnyTensor:
        return x[(*[slice(None)] * axis, slice(start, stop))]

    def reshape(self, x: AnyTensor, *shape: int) -> AnyTensor:
        return x.reshape(len(x), *shape)

    def to_channels_last(self, x: AnyTensor) -> AnyTensor:
        return self._xp.moveaxis(x, 1, 3)

    def concat_channels(self, *parts: AnyTensor) -> AnyTensor:
        return self._xp.concatenate(parts, axis=3)

    def scale_channels(self, x: AnyTensor, factors: Sequence[float]) -> AnyTensor:
        # An array of factors would be a host-to-device copy, which a CUDA graph cannot capture.
        scaled = (x[..., index : index + 1] * factor for index, factor in enumerate(factors))
        return self.concat_channels(*scaled)

    def make_cell_grid(self, like: AnyTensor, grid: Sequence[int]) -> AnyTensor:
        ones = self._xp.ones_like(like[:1, ..., :1])
        return self.concat_channels(ones.cumsum(2), ones.cumsum(1)) - 1

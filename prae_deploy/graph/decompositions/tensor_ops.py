"""Array idioms that ONNX has no single operator for. Axis 0 is always the batch.

In ONNX Runtime, `Where` is several times slower than multiplying by a mask, and reducing a middle
axis is ten times slower than reducing the last. Large tensors get neither.
"""

import math

import numpy as np

from ..builder import FLOAT, INT64, Operand, Tensor


def to_mask(condition: Tensor) -> Tensor:
    return condition.cast(FLOAT)


def is_finite(x: Tensor) -> Tensor:
    return x.builder.Abs(x) < math.inf


def is_all_finite(x: Tensor) -> Tensor:
    """Whether every entry along the last axis is finite."""
    return reduce_sum(to_mask(~is_finite(x)), -1) < 0.5


def clip_probability(x: Tensor) -> Tensor:
    """Clip `x` to [0, 1], and replace non-finite entries with 0."""
    return x.builder.Clip(x.builder.Where(is_finite(x), x, 0.0), 0.0, 1.0)


def reduce_sum(x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    return x.builder.ReduceSum(x, axes=[axis], keepdims=int(keepdims))


def reduce_max(x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    return x.builder.ReduceMax(x, axes=[axis], keepdims=int(keepdims))


def get_dimension(x: Tensor, axis: int) -> Tensor:
    """The size of `axis`, as int64 [1]."""
    return x.builder.Gather(x.builder.Shape(x), [axis])


def make_indices(x: Tensor, axis: int) -> Tensor:
    """The indices 0, 1, 2, ... along `axis`."""
    return x.builder.Range(0, x.builder.Gather(x.builder.Shape(x), axis), 1)


def get_column(x: Tensor, index: int) -> Tensor:
    """`x[:, :, index]`"""
    return x.builder.Gather(x, index, axis=2)


def broadcast_pairs(x: Tensor) -> tuple[Tensor, Tensor]:
    """[B,N] as x_i, which varies by row, and as x_j, which varies by column."""
    return x.unsqueeze(2), x.unsqueeze(1)


def gather_elements(x: Tensor, indices: Tensor, width: int | None = None) -> Tensor:
    """Each image's entries of [B,N] or [B,N,width] at its `indices` [B,K]."""
    if width is not None:
        indices = x.builder.Expand(indices.unsqueeze(2), [1, 1, width])
    return x.builder.GatherElements(x, indices, axis=1)


def pad_rows(x: Tensor, row_count: int, rank: int = 2, value: Operand = 0.0) -> Tensor:
    """Append `row_count` rows of `value` on axis 1."""
    return (
        x.builder.Pad(x, [0] * (rank + 1) + [row_count] + [0] * (rank - 2), value)
        if row_count
        else x
    )


def select_top_k(keys: Tensor, k: int | Tensor) -> tuple[Tensor, Tensor]:
    """The `k` highest of `keys` [B,N], which are non-negative, and their indices.

    A fixed `k` may exceed N: the extra entries have key 0 and index 0.
    """
    if isinstance(k, Tensor):
        return apply_top_k(keys, k)
    values, indices = apply_top_k(pad_rows(keys, k, value=-1.0), k)
    return keys.builder.Relu(values), indices * (values > -0.5).cast(INT64)


def sort_by_index(values: Tensor, indices: Tensor, k: int | Tensor) -> tuple[Tensor, Tensor]:
    """Sort [B,k] `values` and their `indices` by ascending index."""
    order = apply_top_k(values.builder.Neg(indices.cast(FLOAT)), k)[1]
    return gather_elements(values, order), gather_elements(indices, order)


def select_top_k_stable(keys: Tensor, k: int | Tensor) -> tuple[Tensor, Tensor]:
    """`select_top_k`, with ties going to the lower index.

    ONNX specifies that for TopK, but OpenVINO reorders ties, which are common in quantised heads.
    So the static form sorts again, by a key that is unique and exact in float32.
    """
    if isinstance(k, Tensor):
        return select_top_k(keys, k)
    return sort_by_value(*select_top_k(keys, k), k)


def sort_by_value(values: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Sort [B,k] `values` and their `indices` by descending value, then by ascending index."""
    values, indices = sort_by_index(values, indices, k)
    lower_count = reduce_sum(to_mask(values.builder.Greater(*broadcast_pairs(values))), 2)
    order = apply_top_k(lower_count * float(k) - np.arange(k, dtype=np.float32), k)[1]
    return gather_elements(values, order), gather_elements(indices, order)


def apply_top_k(keys: Tensor, k: int | Tensor) -> tuple[Tensor, Tensor]:
    values, indices = keys.builder.add_node(
        "TopK", keys, [k] if isinstance(k, int) else k, axis=1, outputs=2
    )
    return values, indices


def get_max_count(counts: Tensor, limit: Operand = math.inf) -> Tensor:
    """The highest of float `counts` as int64 [1]: at least 1, so that no tensor is empty."""
    return counts.builder.Clip(reduce_max(counts.reshape(-1), 0, keepdims=True), 1.0, limit).cast(
        INT64
    )

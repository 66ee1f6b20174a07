"""Running a network at another batch or image size than it was exported with.

Only integer operands that hold shapes are replaced, and each keeps its value at the original
input, so the outputs there do not change. Every node is checked by shape inference, which needs no
runtime.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from ...graph.builder import FLOAT, GraphBuilder, Tensor
from ...graph.passes.prune import prune_to_outputs
from ...spec.head import Head
from ...spec.letterbox import Size
from ..probing.shape_inference import ShapeInference, get_spatial_axes
from .factors import PRIMES, ResizeError
from .operands import ShapeOperand
from .plan import (
    ResizePlan,
    check_node_shapes,
    declare_input,
    get_image_input,
    plan_resize,
)
from .verification import verify_outputs

__all__ = [
    "ResizeError",
    "accepts_size",
    "check_resizable_head",
    "get_declared_dimensions",
    "resize_network",
]

type Dimensions = Sequence[int | None]
"""Batch, height and width. None is dynamic."""


def resize_network(
    model: ir.Model,
    size: Size,
    *,
    batch: int | Literal["dynamic"] | None = None,
    new_size: Size | Literal["dynamic"] | None = None,
    verify: bool = False,
) -> int:
    """Change the dimensions of the image input. Mutates `model`, unless it raises.

    Args:
        model: A sorted network without post-processing.
        size: A height and width that it runs at, for an input that declares none.
        batch: The new batch. None keeps the declared one.
        new_size: The new height and width. None keeps the declared ones.
        verify: Whether to also compare the outputs with the original network's numerically.

    Returns:
        The network's largest stride, of which a dynamic size must be a multiple. It is 1 if a
        fixed size is kept.

    Raises:
        ResizeError: A node needs the original dimensions or combines the images of a batch, or
            `new_size` is not a multiple of the stride.
    """
    dimensions = list(get_declared_dimensions(model))
    if batch is not None:
        dimensions[0] = None if batch == "dynamic" else batch
    if new_size is not None:
        dimensions[1:] = (None, None) if new_size == "dynamic" else new_size
    vary_batch = batch is not None or dimensions[0] is None
    vary_size = new_size is not None or dimensions[1:] == [None, None]
    plan = plan_resize(model, size, vary_batch, vary_size)
    if isinstance(new_size, tuple) and any(side % plan.stride for side in new_size):
        raise ResizeError(f"the height and width must be multiples of the stride {plan.stride}")
    if verify and (plan.operands or vary_batch):
        varied = [None if vary_batch else plan.dimensions[0], *plan.dimensions[1:]]
        varied[1:] = (None, None) if vary_size else varied[1:]
        rewritten = _rewrite_copy(model, plan, varied)
        declare_input(rewritten, varied[0] or "batch", plan.dimensions[1:])
        verify_outputs(model, rewritten, plan, 2 if vary_batch else 1)
    _apply_plan(model, plan, dimensions)
    return plan.stride


def accepts_size(model: ir.Model, size: Size) -> bool:
    """Return whether the image input declares `size`, or leaves it dynamic."""
    _, *declared = get_declared_dimensions(model)
    return all(length in (None, side) for length, side in zip(declared, size, strict=True))


def check_resizable_head(head: Head) -> None:
    """Raise `ResizeError` if a static graph decodes `head`, whose constants then hold its size."""
    if not head.box_coding.is_grid_based:
        raise ResizeError("its boxes are decoded by the graph, with constants for one size")


def get_declared_dimensions(model: ir.Model) -> Dimensions:
    """Return those of the image input, or raise `ResizeError` if `model` has none."""
    image = get_image_input(model)
    lengths = [list(image.shape or ())[axis] for axis in (0, *get_spatial_axes(image))]
    return [length if isinstance(length, int) and length > 0 else None for length in lengths]


def _apply_plan(model: ir.Model, plan: ResizePlan, dimensions: Dimensions) -> None:
    """Check the rewritten network on a copy, and only then rewrite `model`."""
    copy = _rewrite_copy(model, plan, dimensions)
    # What runs on one cell of the coarsest feature map runs on any whole number of them.
    smallest = (1, plan.stride, plan.stride) if plan.stride > 1 else (1, *plan.dimensions[1:])
    larger = [2 * length for length in plan.dimensions]
    first, second = (
        _infer_shapes(copy, [x or y for x, y in zip(dimensions, defaults, strict=True)])
        for defaults in (smallest, larger)
    )

    _replace_operands(model, {node: node for node in model.graph}, plan, dimensions)
    names = "batch", "height", "width"
    batch, *size = (length or name for length, name in zip(dimensions, names, strict=True))
    declare_input(model, batch, size)
    for value, value_copy in zip(model.graph.outputs, copy.graph.outputs, strict=True):
        pairs = zip(first.get_shape(value_copy), second.get_shape(value_copy), strict=True)
        _, *lengths = (x if x == y else None for x, y in pairs)
        value.shape = ir.Shape([batch, *lengths])
        value.dtype = first.get_dtype(value_copy) or FLOAT


def _rewrite_copy(model: ir.Model, plan: ResizePlan, dimensions: Dimensions) -> ir.Model:
    copy = model.clone()
    _replace_operands(copy, dict(zip(model.graph, copy.graph, strict=True)), plan, dimensions)
    return copy


def _infer_shapes(model: ir.Model, dimensions: Sequence[int]) -> ShapeInference:
    """Raises `ResizeError` if a node cannot run at `dimensions`. Mutates the declared shapes."""
    batch, height, width = dimensions
    declare_input(model, batch, (height, width))
    inference = ShapeInference(model, batch, (height, width))
    for node in model.graph:
        if not inference.is_constant(node.outputs[0]):
            check_node_shapes(node, inference)
    return inference


def _replace_operands(
    model: ir.Model, nodes: dict[ir.Node, ir.Node], plan: ResizePlan, dimensions: Dimensions
) -> None:
    """`nodes` maps the nodes that `plan` refers to to those of `model`."""
    if not plan.operands:
        return
    builder = GraphBuilder(model.graph)
    image = get_image_input(model)
    # Batch, height, width, and the 1 of an entry that follows none of them.
    lengths = builder.Concat(
        builder.Gather(builder.Shape(image), [0, *get_spatial_axes(image)]), [1], axis=0
    )
    for operand in plan.operands:
        tensor = _build_operand(lengths, operand, plan.dimensions, dimensions)
        nodes[operand.node].replace_input_with(operand.index, tensor.value)
    model.graph.sort()
    prune_to_outputs(model, list(model.graph.outputs))


def _build_operand(
    lengths: Tensor, operand: ShapeOperand, original: Sequence[int], dimensions: Dimensions
) -> Tensor:
    """Each entry is its original value, times new / original for each dimension that it follows."""
    builder = lengths.builder
    follows = np.array(operand.factors)[:, None] % PRIMES == 0
    is_variable = follows & [length is None for length in dimensions]
    numerators = operand.values * np.where(follows, [x or 1 for x in dimensions], 1).prod(axis=1)
    denominators = np.where(follows, original, 1).prod(axis=1)
    divisors = np.gcd(numerators, denominators)
    numerators, denominators = numerators // divisors, denominators // divisors
    variable_entries = is_variable.any(axis=1)
    if variable_entries.sum() <= (operand.node.op_type == "Reshape"):
        return builder.to_tensor(np.where(variable_entries, -1, numerators // denominators))
    product = builder.to_tensor(numerators)
    for dimension in np.flatnonzero(is_variable.any(axis=0)):
        product *= builder.Gather(lengths, np.where(is_variable[:, dimension], dimension, 3))
    return product / denominators

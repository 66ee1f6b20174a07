"""Fixing a fused model's input shapes for TensorRT, which leaves only the batch dynamic."""

from typing import NamedTuple

import onnx_ir as ir

from ...errors import PraeError
from ...spec.metadata import ModelMetadata

DEFAULT_MAX_BATCH = 8

type Shapes = dict[str, tuple[int, ...]]


class BatchProfile(NamedTuple):
    """The batch sizes of an optimization profile. They are equal for a fixed batch."""

    minimum: int
    optimum: int
    maximum: int


def list_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller must feed. TensorRT treats one with a default as a constant."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def get_dimensions(value: ir.Value) -> tuple[int, ...]:
    """The shape of `value`, with -1 for a dynamic dimension."""
    return tuple(size if isinstance(size, int) and size > 0 else -1 for size in value.shape or ())


def fix_input_shape(
    model: ir.Model, metadata: ModelMetadata, max_batch: int | None = None, usual_batch: int = 1
) -> BatchProfile:
    """Set the image input's height and width to those of `metadata`. Mutates `model`.

    Args:
        model: A model with an image input.
        metadata: Describes that input.
        max_batch: The largest batch, if the batch is dynamic; by default `DEFAULT_MAX_BATCH`.
        usual_batch: The batch size to optimize for.

    Raises:
        PraeError: The model has no image input or no frame size, or `usual_batch` is too large.
    """
    image = next((value for value in model.graph.inputs if value.name == metadata.input), None)
    if image is None:
        raise PraeError("the model has no image input; build it with trtexec instead")
    if not any(metadata.input_format.size):
        raise PraeError("an engine needs frames of one size; give --frame-size H,W")
    batch = next(iter(get_dimensions(image)), -1)
    if batch < 0:
        profile = BatchProfile(1, usual_batch, max_batch or max(DEFAULT_MAX_BATCH, usual_batch))
    else:
        profile = BatchProfile(batch, batch, batch)
    if usual_batch > profile.maximum:
        raise PraeError(f"usual_batch is {usual_batch}, but max_batch is {profile.maximum}")
    image.shape = ir.Shape(["batch" if batch < 0 else batch, *metadata.input_format.shape])
    return profile


def get_dynamic_input_shapes(model: ir.Model, batch: int) -> Shapes:
    """The shape at `batch` of each input that has a dynamic batch, after `fix_input_shape`."""
    shapes = {value.name or "": get_dimensions(value) for value in list_inputs(model)}
    return {name: (batch, *shape[1:]) for name, shape in shapes.items() if -1 in shape}


def format_profile(model: ir.Model, batch: BatchProfile) -> dict[str, str]:
    """The shapes for "min", "opt" and "max", or nothing if every input has a fixed shape.

    They have the syntax of trtexec and of ONNX Runtime's TensorRT provider: `a:1x3x8x8,b:1x2`.
    """
    profile = {}
    for selector, size in zip(("min", "opt", "max"), batch, strict=True):
        if shapes := get_dynamic_input_shapes(model, size):
            entries = (f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
            profile[selector] = ",".join(entries)
    return profile

"""ONNX's Loop, with its body traced from a Python function."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

import onnx_ir as ir

from ..builder import BOOL, FLOAT, INT64, GraphBuilder, Tensor
from .tensor_ops import get_dimension, reduce_max, to_mask


class DecompositionMode(Enum):
    STATIC = auto()
    """No shape depends on a value, and every operator is one that TensorRT 8.5 has."""
    DYNAMIC = auto()
    """Sized by the largest box count of any image in the batch."""
    IMAGE_BY_IMAGE = auto()
    """As DYNAMIC, but in a loop, so that only one image's matrices are held at a time."""


def map_images(
    mode: DecompositionMode, function: Callable[..., Sequence[Tensor]], batches: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Apply `function` to `batches`. It must return floats of a fixed size for each image."""
    if mode != DecompositionMode.IMAGE_BY_IMAGE:
        return function(*batches)
    builder = batches[0].builder
    body, step, condition = create_loop_body(builder)
    results = function(*(body.Gather(batch, step.reshape(1)) for batch in batches))
    set_loop_outputs(
        body, body.Identity(condition), [body.Squeeze(result, axes=[0]) for result in results]
    )
    image_count = builder.Squeeze(get_dimension(batches[0], 0), axes=[0])
    return builder.add_node("Loop", image_count, None, body=body.graph, outputs=len(results))


def iterate_until_converged(update: Callable[[Tensor], Tensor], initial_state: Tensor) -> Tensor:
    """Apply `update` to float [B,N] until nothing changes, which must take at most N iterations."""
    builder = initial_state.builder
    body, _, _ = create_loop_body(builder)
    state = body.add_input(builder.make_unique_name("state"), FLOAT, [None, None])
    next_state = update(state)
    changed = reduce_max(to_mask(~body.Equal(state, next_state)).reshape(-1), 0) > 0.0
    set_loop_outputs(body, changed, [next_state])
    return builder.Loop(
        builder.Squeeze(get_dimension(initial_state, 1), axes=[0]),
        True,
        initial_state,
        body=body.graph,
    )


def create_loop_body(builder: GraphBuilder) -> tuple[GraphBuilder, Tensor, Tensor]:
    """Return the builder of an empty Loop body, and its iteration and condition inputs."""
    body = GraphBuilder(ir.Graph([], [], nodes=[], name=builder.make_unique_name("body")), builder)
    step = body.add_input(builder.make_unique_name("step"), INT64, [])
    return body, step, body.add_input(builder.make_unique_name("condition"), BOOL, [])


def set_loop_outputs(body: GraphBuilder, condition: Tensor, results: Sequence[Tensor]) -> None:
    """Make `condition` and the float `results` the outputs of a Loop body. Mutates its graph."""
    condition.value.dtype, condition.value.shape = BOOL, ir.Shape([])
    for result in results:
        result.value.dtype = FLOAT
    body.graph.outputs.extend(tensor.value for tensor in (condition, *results))

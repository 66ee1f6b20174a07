"""Makes a model's input declare the size that its network runs at."""

import onnx_ir as ir

from ..errors import PraeError
from ..graph.traversal import get_used_values, remove_nodes
from ..spec.letterbox import Size
from .probing.decode_subgraph import DecodeSubgraph
from .probing.shape_inference import (
    ShapeInference,
    find_image_input,
    get_input_size,
    get_spatial_axes,
)

RESIZED_INPUT_MESSAGE = (
    "the model resizes the image itself, so its boxes may not be in the input's pixels; "
    "export it without the Resize node"
)
# Its sides differ from each other and from any channel count, which identifies their axes.
_NON_SQUARE_SIZE = (250, 390)
# A multiple of every stride, which a resize to such a multiple does not change.
_ALIGNED_SIZE = (384, 896)
_MAX_PLACEHOLDER_SIDE = 32
_MIN_DEEP_LAYER_COUNT = 20
_SIZE_INDEPENDENT_OP_TYPES = {"Conv", "ConvTranspose", "BatchNormalization", "MaxPool", "Add"}
_SIZE_INDEPENDENT_OP_TYPES |= {"Relu", "Clip", "Sigmoid", "Constant"}


def free_placeholder_size(graph: ir.Graph) -> None:
    """Make a placeholder input shape dynamic, such as CenterFace's [10,3,32,32]. Mutates `graph`.

    The input of a deep, fully convolutional network is a placeholder if it is one coarsest cell.
    """
    image, op_types = find_image_input(graph), [node.op_type for node in graph]
    if (
        image is not None
        and max(get_input_size(graph, _NON_SQUARE_SIZE)) <= _MAX_PLACEHOLDER_SIDE
        and op_types.count("Conv") >= _MIN_DEEP_LAYER_COUNT
        and {*op_types} <= _SIZE_INDEPENDENT_OP_TYPES
    ):
        for value in (image, *(x for node in graph for x in node.outputs)):
            if value.shape and value.shape.rank() == 4:
                value.shape = ir.Shape(["batch", value.shape[1], None, None])


def find_input_resize(model: ir.Model, subgraph: DecodeSubgraph) -> ir.Node | None:
    """Return the Resize node that changes the image's size before the first layer, if any."""
    inference = subgraph.shape_inference
    for node in inference.graph:
        if node.op_type != "Resize" or subgraph.find_boundary(node.outputs):
            continue
        # Operators of another domain may be layers, and then the input is a feature map.
        if any(producer.domain for producer in subgraph.find_nodes(node.outputs)):
            continue
        if inference.image not in subgraph.find_inputs(node.outputs):
            continue
        for shapes in inference, ShapeInference(model, 1, _ALIGNED_SIZE):
            if shapes.get_shape(get_used_values(node)[0]) != shapes.get_shape(node.outputs[0]):
                return node
    return None


def remove_input_resize(model: ir.Model, subgraph: DecodeSubgraph, resize: ir.Node) -> str:
    """Fix the input at the size that `resize` outputs, and remove that node.

    Args:
        model: Mutated, unless this raises.
        subgraph: Of `model`. Do not reuse it.
        resize: The result of `find_input_resize`.

    Returns:
        The value of the option `resize` that replaces the node.

    Raises:
        PraeError: `resize` changes even an input of its own output size, or that size is unknown.
    """
    image, source = subgraph.shape_inference.image, get_used_values(resize)[0]
    assert image and image.shape
    declared_shape, image_axes = image.shape, get_spatial_axes(image)

    def declare_size(size: Size) -> None:
        sides = dict(zip(image_axes, size, strict=True))
        image.shape = ir.Shape([sides.get(axis, dim) for axis, dim in enumerate(declared_shape)])

    def infer_shapes(size: Size) -> list[tuple[int, ...]]:
        declare_size(size)
        inference = ShapeInference(model, 1, size)
        image.shape = declared_shape
        return [inference.get_shape(value) for value in (source, resize.outputs[0])]

    source_shape, non_square_result = infer_shapes(_NON_SQUARE_SIZE)
    # At a square size, a resize that keeps the aspect ratio has its largest output.
    result = infer_shapes((max(_NON_SQUARE_SIZE),) * 2)[1]
    if not {*_NON_SQUARE_SIZE} <= {*source_shape} or not result or None in result:
        raise PraeError(RESIZED_INPUT_MESSAGE)
    height, width = (result[source_shape.index(side)] for side in _NON_SQUARE_SIZE)
    if infer_shapes((height, width)) != [result, result]:
        raise PraeError(RESIZED_INPUT_MESSAGE)
    declare_size((height, width))
    for node in subgraph.find_nodes([source]):
        for value in node.outputs:
            value.shape = None
    resize.outputs[0].replace_all_uses_with(source)
    remove_nodes(model.graph, {resize})
    return "stretch" if non_square_result == result else "corner"

"""Distinguishes a multi-task model's segmentation masks from the outputs of its detection head."""

from collections import Counter

import onnx_ir as ir

from ..grids import get_grid_size
from ..layouts import MASK_COEFFICIENT_COUNT
from .decode_subgraph import DecodeSubgraph

_MAP_STRIDES = (1, 2, 4, 8, 16, 32)
# Detection levels and mask prototypes are [B,C,H,W] too, but from stride 4 on.
_MASK_STRIDES = (1, 2)
_COARSE_MASK_STRIDES = (4, 8)


def is_mask(subgraph: DecodeSubgraph, value: ir.Value) -> bool:
    """Whether the last two axes of `value` are the image's, so that neither lists anchors."""
    inference = subgraph.shape_inference
    shape = inference.get_shape(value)
    if inference.image is None or inference.is_constant(value) or len(shape) < 2:
        return False
    if len(shape) > 3:
        grids = [get_grid_size(inference.size, stride) for stride in _MASK_STRIDES]
        return len(shape) == 4 and (shape[2:] in grids or shape[1:3] == inference.size)
    grids = [get_grid_size(inference.size, stride) for stride in _MAP_STRIDES]
    grids += [inference.get_shape(layer)[2:] for layer in subgraph.find_feature_maps([value])]
    return shape[-2:] in grids


def is_map_beside_pyramid(subgraph: DecodeSubgraph, value: ir.Value) -> bool:
    """Whether `value` is a segmentation map, unlike the layers that recur on several grids."""
    get_shape = subgraph.shape_inference.get_shape
    layers = subgraph.find_feature_maps([value])
    if not is_segmentation_map(subgraph, value) or not layers:
        return False
    shapes = {get_shape(layer) for layer in subgraph.find_feature_maps(get_head_outputs(subgraph))}
    grid_counts = Counter(shape[1] for shape in shapes)
    has_pyramid = max(grid_counts.values(), default=0) > 1
    return has_pyramid and all(grid_counts[get_shape(layer)[1]] == 1 for layer in layers)


def is_segmentation_map(subgraph: DecodeSubgraph, value: ir.Value) -> bool:
    """Whether `value` is [B,C,H,W] at stride 4 or 8, and lacks the shape of mask prototypes."""
    shape, size = subgraph.shape_inference.get_shape(value), subgraph.shape_inference.size
    grids = [get_grid_size(size, stride) for stride in _COARSE_MASK_STRIDES]
    return shape[2:] in grids and shape[1:] != (MASK_COEFFICIENT_COUNT, *grids[0])


def get_head_outputs(subgraph: DecodeSubgraph) -> list[ir.Value]:
    """Return the graph's outputs without its segmentation masks."""
    return [value for value in subgraph.outputs if not is_mask(subgraph, value)]

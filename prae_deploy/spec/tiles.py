"""The views of a large frame, and the mapping of their candidates to it, on arrays and in graphs.

View 0 is the whole frame, resized. The other views are tiles at the frame's own scale, row by row.
A frame that fits in one tile has only view 0. Sizes are float (height, width) pairs, and `xp` is
NumPy or a graph's `GraphBuilder`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from .head import ABSENT, AngleCoding, BoxCoding, Field, Head, Level
from .letterbox import (
    BOX_COLUMNS,
    Size,
    compute_letterbox,
    make_transform,
    transform_coordinates,
)

EDGE_MARGIN = 6.0
"""In pixels. A candidate this close to an inner edge of its tile may be part of a larger object."""
MAX_TILED_ROWS = 65_536
"""The most detections of a frame by default, and the most candidates of a view."""
MAX_SCORE_ELEMENTS = 2**26
"""The frame's CpCluster node reads a [candidates, classes] matrix, whose size this limits."""

_OUTER_EDGE_DISTANCE = 1e30

type _Array = Any  # A NumPy array or a graph's `Tensor`.


class MappedCandidates(NamedTuple):
    """Candidates in the frame's pixels."""

    boxes: _Array
    extras: _Array
    is_whole: _Array
    """bool [V, K]: false within `EDGE_MARGIN` of a tile edge that is not an edge of the frame."""


@dataclass(frozen=True)
class TileSpec:
    """How a frame is divided into views."""

    size: Size
    """Of a tile, which is the network's input."""
    overlap: float
    """The minimum overlap of neighboring tiles, as a fraction of `size`."""
    resize: str
    """The resize mode of view 0."""
    view_limits: dict[str, int]
    """`max_detections` and `max_candidates` for one view."""
    allows_batch: bool
    """Whether the network takes a batch of any size."""

    def count_views(self, frame_size: _Array, xp: Any = np) -> _Array:
        """Return the number of views, as float [1]."""
        counts = self._count_tiles(frame_size, xp)
        tile_count = xp.take(counts, [0], -1) * xp.take(counts, [1], -1)
        return tile_count + xp.minimum(tile_count - 1.0, 1.0)

    def locate_tiles(self, frame_size: _Array, view_indices: _Array, xp: Any = np) -> _Array:
        """Return the top and left [..., 2] of the tiles `view_indices` [..., 1]; 0 for view 0.

        The tiles are spread evenly, from one edge of the frame to the other.
        """
        counts = self._count_tiles(frame_size, xp)
        tile_indices, column_count = xp.maximum(view_indices - 1.0, 0.0), xp.take(counts, [1], -1)
        rows = _divide_integers(tile_indices, column_count, xp)
        cells = rows * [1.0, 0.0] + (tile_indices - rows * column_count) * [0.0, 1.0]
        return _divide_integers(
            cells * self._get_excess(frame_size, xp), xp.maximum(counts - 1.0, 1.0), xp
        )

    def map_candidates(
        self,
        frame_size: _Array,
        view_indices: _Array,
        boxes: _Array,
        extras: _Array,
        transform_extras: Callable[[_Array, _Array, Any], _Array],
        xp: Any = np,
    ) -> MappedCandidates:
        """Map candidates from the pixels of their views to the frame's, without clipping.

        Args:
            frame_size: [2].
            view_indices: float [V, 1, 1].
            boxes: xyxy [V, K, 4].
            extras: [V, K, E], or None.
            transform_extras: The model's `ModelMetadata.transform_extras`.
            xp: NumPy, or the graph's builder.
        """
        is_tile = xp.minimum(view_indices, 1.0)
        origins = self.locate_tiles(frame_size, view_indices, xp)
        tile_size = np.array(self.size, float)
        # Adding 0 times `frame_size` makes it a tensor in a graph.
        size, offset = compute_letterbox(xp, frame_size, frame_size * 0.0 + tile_size, self.resize)
        resize_gain = (1.0 - is_tile) * (frame_size / size)
        gain, shift = is_tile + resize_gain, origins - offset * resize_gain
        transform = make_transform(xp.take(gain, [1, 0], -1), xp.take(shift, [1, 0], -1), xp)
        extras = transform_extras(extras, transform, xp)

        # Both are to the left, top, right and bottom edges of the tile.
        signs, far_edges = np.array([1.0, 1.0, -1.0, -1.0]), np.array([0.0, 0.0, 1.0, 1.0])
        box_distances = boxes * signs + np.tile(tile_size[::-1], 2) * far_edges
        frame_distances = (
            xp.take(origins, [1, 0, 1, 0], -1) * signs
            + xp.take(self._get_excess(frame_size, xp), [1, 0, 1, 0], -1) * far_edges
        )
        is_inner_edge = xp.minimum(frame_distances, is_tile)
        distances = box_distances + (1.0 - is_inner_edge) * _OUTER_EDGE_DISTANCE
        nearest = reduce(xp.minimum, (xp.take(distances, edge, -1) for edge in range(4)))
        return MappedCandidates(
            transform_coordinates(boxes, transform, BOX_COLUMNS, xp), extras, nearest > EDGE_MARGIN
        )

    def count_frame_views(self, image_shape: Sequence[int]) -> int:
        """Return the number of views of an image whose shape starts with its height and width."""
        return int(self.count_views(np.array(image_shape[:2], float)).item())

    def _get_excess(self, frame_size: _Array, xp: Any) -> _Array:
        """The top and left of the last tile."""
        return xp.maximum(frame_size - np.array(self.size, float), 0.0)

    def _count_tiles(self, frame_size: _Array, xp: Any) -> _Array:
        """The numbers of rows and columns."""
        steps = np.maximum(np.round(np.array(self.size) * (1 - self.overlap)), 1)
        return _divide_integers(self._get_excess(frame_size, xp) + (steps - 1), steps, xp) + 1.0


def make_frame_head(view_head: Head) -> Head:
    """Return the head of a frame's candidates: boxes, one-hot scores and any extras, [1, N, ·].

    Oriented boxes are [1, N, 5], and have no other extras.
    """
    if view_head.is_oriented:
        return Head(
            (Level(Field(0, 0), Field(1, 0), extras=Field(0, 4)),),
            (True, True),
            view_head.num_classes,
            BoxCoding.CXCYWH,
            num_extras=1,
            angle_coding=AngleCoding.RADIANS,
        )
    has_extras = view_head.num_extras > 0
    level = Level(Field(0, 0), Field(1, 0), extras=Field(2, 0) if has_extras else ABSENT)
    return Head(
        (level,),
        (True,) * (2 + has_extras),
        view_head.num_classes,
        BoxCoding.XYXY,
        num_extras=view_head.num_extras,
    )


def _divide_integers(numerator: _Array, denominator: _Array, xp: Any) -> _Array:
    """Floor division of whole floats. The 0.5 keeps it exact where a GPU's division is not."""
    return xp.floor((numerator + 0.5) / denominator)

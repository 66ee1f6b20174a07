"""Message passing and the vote for many candidates, without a matrix over all their pairs."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from ...spec.head import ORIENTED_BOX_SIZE
from ..builder import FLOAT, INT64, Tensor
from ..traversal import find_producers, remove_nodes
from .attributes import ClusterAttributes
from .geometry import compute_iou
from .loops import create_loop_body, set_loop_outputs
from .messages import BoxPairs, update_scores
from .oriented import compute_hulls, compute_prob_iou, remove_quarter_turns
from .tensor_ops import (
    apply_top_k,
    get_column,
    get_dimension,
    reduce_sum,
    to_mask,
)

_BLOCK_SIZE = 128
# Blocks follow a grid of this many cells a side, each of this many pixels.
_CELL_COUNT, _CELL_SIZE = 64.0, 256.0
# Oriented boxes whose hulls are disjoint even at this scale have a ProbIoU below 0.03.
_HULL_SCALE = 2.0


def cluster_in_blocks(
    initial_scores: Tensor,
    boxes: Tensor,
    groups: Tensor | None,
    theta: Tensor,
    attributes: ClusterAttributes,
    is_oriented: bool,
) -> tuple[Tensor, Tensor]:
    """Return the propagated scores and the voted boxes of one image, in dynamic shapes.

    Args:
        initial_scores: [1,N], descending.
        boxes: [1,N,4], or [1,N,5] if `is_oriented`.
        groups: [1,N]. Only boxes of equal value interact; None puts all in one group.
        theta: The IoU threshold of the first iteration.
        attributes: The node's attributes.
        is_oriented: Whether the overlap is ProbIoU.
    """
    builder, p = boxes.builder, initial_scores
    box_size = ORIENTED_BOX_SIZE if is_oriented else 4
    partition = _Partition(boxes, groups, is_oriented)
    suppressors: list[Tensor] = []

    def propagate_block(block: _Block) -> list[Tensor]:
        is_friend = block.overlap > float(attributes["friend_threshold"])
        is_other = ~block.builder.Equal(block.rows, block.columns)
        picks = [
            block.builder.Equal(block.gather_receivers(indices), block.columns)
            for indices in suppressors
        ]
        scores, columns = update_scores(
            block.gather_receivers(p),
            block.gather_senders(p),
            BoxPairs(block.overlap, block.rows > block.columns, is_friend & is_other),
            picks,
            block.builder.to_tensor(theta),
            attributes,
        )
        indices = block.builder.Gather(block.columns.reshape(-1), columns)
        return [scores, block.builder.Where(columns < 0, -1.0, indices.cast(FLOAT))]

    def vote_block(block: _Block) -> list[Tensor]:
        is_voter = block.overlap > float(attributes["vote_threshold"])
        weights = to_mask(is_voter & ~(block.rows > block.columns))
        weights *= block.gather_senders(initial_scores)
        total = block.builder.Max(reduce_sum(weights, 2, keepdims=True), 1e-30)
        columns = [get_column(block.builder.to_tensor(boxes), n) for n in range(box_size)]
        own = [*map(block.gather_receivers, columns)]
        members = [*map(block.gather_senders, columns)]
        offsets = [member - value for member, value in zip(members, own, strict=True)]
        if is_oriented:
            offsets[4], is_swapped = remove_quarter_turns(offsets[4])
            exchanged = is_swapped * (members[3] - members[2])
            offsets[2:4] = offsets[2] + exchanged, offsets[3] - exchanged
        return [
            value + reduce_sum(weights * offset, 2, keepdims=True) / total
            for value, offset in zip(own, offsets, strict=True)
        ]

    for _alpha in attributes["alphas"]:
        p, suppressor_indices = partition.map_blocks(propagate_block)
        suppressors.append(suppressor_indices.cast(INT64))
        theta = theta + float(attributes["iou_step"])
    if attributes["vote_threshold"] < 1:
        boxes = builder.Concat(*(x.unsqueeze(2) for x in partition.map_blocks(vote_block)), axis=2)
    return p, boxes


class _Block:
    """Some receivers, and as senders the candidates of their groups that touch their hull.

    Attributes:
        rows: The receivers' indices in the selection order, [1,R,1].
        columns: The senders' indices, ascending, [1,1,S].
        overlap: [1,R,S].
    """

    def __init__(
        self,
        receivers: Tensor,
        senders: Tensor,
        boxes: Tensor,
        groups: Tensor | None,
        is_oriented: bool,
    ) -> None:
        self.builder = builder = receivers.builder
        self._receivers, self._senders = receivers, senders
        self.rows, self.columns = receivers.reshape(1, -1, 1), self._senders.reshape(1, 1, -1)

        def split_operands(values: Tensor) -> tuple[Tensor, Tensor]:
            senders = values.slice(1, _BLOCK_SIZE, np.iinfo(np.int32).max)
            return values.slice(1, 0, _BLOCK_SIZE).unsqueeze(2), senders.unsqueeze(1)

        members = builder.Concat(receivers, self._senders, axis=0)
        self.overlap = (compute_prob_iou if is_oriented else compute_iou)(
            builder.Gather(boxes, members, axis=1),
            groups and builder.Gather(groups, members, axis=1),
            split_operands,
        )

    def gather_receivers(self, values: Tensor) -> Tensor:
        """[1,R,1] from [1,N]."""
        return self.builder.Gather(values, self._receivers, axis=1).unsqueeze(2)

    def gather_senders(self, values: Tensor) -> Tensor:
        """[1,1,S] from [1,N]."""
        return self.builder.Gather(values, self._senders, axis=1).unsqueeze(1)


class _Partition:
    """Candidates in blocks of equal group and similar position. The order affects only speed."""

    def __init__(self, boxes: Tensor, groups: Tensor | None, is_oriented: bool) -> None:
        self._boxes, self._groups, builder = boxes, groups, boxes.builder
        self._is_oriented = is_oriented
        if is_oriented:
            boxes = compute_hulls(boxes * [1.0, 1.0, _HULL_SCALE, _HULL_SCALE, 1.0])
        x1, y1, x2, y2 = (get_column(boxes, index) for index in range(4))
        intervals = [(x1, x2), (y1, y2)]
        column, row = (
            builder.Clip((start + end) * (0.5 / _CELL_SIZE), 0.0, _CELL_COUNT - 1)
            for start, end in intervals
        )
        keys = builder.Floor(row) * _CELL_COUNT + column
        if groups:
            keys += groups.cast(FLOAT) * _CELL_COUNT**2
            intervals.append((groups.cast(FLOAT),) * 2)
        # An inverted box is reordered, so that every receiver is also a sender.
        self._bounds = [
            bound.reshape(-1)
            for pair in intervals
            for bound in (builder.Min(*pair), builder.Neg(builder.Max(*pair)))
        ]
        self._count = get_dimension(keys, 1)
        order = apply_top_k(keys, self._count)[1]
        self._ranks = apply_top_k(builder.Neg(order.cast(FLOAT)), self._count)[1]
        block_count = (self._count + (_BLOCK_SIZE - 1)) / _BLOCK_SIZE
        self._block_count = builder.Squeeze(block_count, axes=[0])
        # Copies of the last candidate fill the last block.
        last = builder.Expand(builder.Gather(order, [-1], axis=1), [1, _BLOCK_SIZE])
        padded = builder.Concat(order, last, axis=1).reshape(-1)
        self._blocks = builder.Slice(padded, [0], block_count * _BLOCK_SIZE).reshape(
            -1, _BLOCK_SIZE
        )
        self._hulls = [
            builder.ReduceMin(builder.Gather(bound, self._blocks), axes=[1], keepdims=0)
            for bound in self._bounds
        ]

    def map_blocks(self, function: Callable[[_Block], list[Tensor]]) -> list[Tensor]:
        """Return [1,N] for each result of `function`, which has a float for each receiver."""
        builder = self._boxes.builder
        body, step, condition = create_loop_body(builder)
        receivers = body.Gather(self._blocks, step)
        results = function(
            _Block(
                receivers, self._find_senders(step), self._boxes, self._groups, self._is_oriented
            )
        )
        set_loop_outputs(body, body.Identity(condition), [x.reshape(_BLOCK_SIZE) for x in results])
        used_nodes = find_producers(body.graph.outputs, lambda _: False)
        remove_nodes(body.graph, set(body.graph) - used_nodes)
        outputs = builder.add_node(
            "Loop", self._block_count, None, body=body.graph, outputs=len(results)
        )
        return [builder.Gather(x.reshape(-1), self._ranks) for x in outputs]

    def _find_senders(self, block_index: Tensor) -> Tensor:
        """The ascending indices of the candidates that touch the hull of one block."""
        builder = block_index.builder
        hull = [builder.Gather(bound, block_index) for bound in self._hulls]

        def find_touching(bounds: Sequence[Tensor]) -> Tensor:
            """`bounds` are in pairs: the start of an interval, then its negated end."""
            gaps = (hull[index ^ 1] + bound for index, bound in enumerate(bounds))
            return builder.NonZero(~(reduce(builder.Max, gaps) > 0.0)).reshape(-1)

        nearby = builder.Gather(self._blocks, find_touching(self._hulls)).reshape(-1)
        touching = find_touching([builder.Gather(bound, nearby) for bound in self._bounds])
        return builder.Unique(builder.Gather(nearby, touching))

"""Which of the input's dimensions an axis is proportional to.

Shapes are inferred at the original input and at a probe, whose batch, height and width are
multiplied by distinct primes. An axis's *factor*, the ratio of its two lengths, is the product of
the primes of the dimensions that it follows.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ...errors import PraeError

BATCH, HEIGHT, WIDTH = PRIMES = 2, 3, 5
AREA = HEIGHT * WIDTH


class ResizeError(PraeError):
    """The network cannot run at another batch or image size."""

    def __init__(self, reason: str, node: ir.Node | None = None) -> None:
        name = node and (node.name or node.outputs[0].name)
        super().__init__(f"the {node.op_type} node {name!r} {reason}" if node else reason)


def compute_factors(node: ir.Node, original: Sequence[int], probed: Sequence[int]) -> list[int]:
    """Return the factor of each axis of a value that `node` reads.

    Raises:
        ResizeError: An axis changes, but not in proportion to the input's dimensions.
    """
    ratios = [after / before for before, after in zip(original, probed, strict=True)]
    if any(ratio % 1 or (BATCH * AREA) % ratio for ratio in ratios):
        raise ResizeError(f"reads a shape {list(original)} that does not follow the input's", node)
    return [int(ratio) for ratio in ratios]

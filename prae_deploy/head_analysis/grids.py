"""The relation between an input size, strides and the grids of a feature pyramid."""

from collections.abc import Sequence
from math import ceil, isqrt, prod

from ..errors import PraeError
from ..spec.letterbox import Size

# P3 to P5, and P3 to P6.
PYRAMID_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
CELLS_PER_P5_CELL = 16 + 4 + 1


def get_grid_size(size: Size, stride: int) -> Size:
    """Return the row and column count of the grid at `stride` for an input of `size`."""
    return ceil(size[0] / stride), ceil(size[1] / stride)


def get_stride(size: Size, grid: Sequence[int]) -> int:
    """Return the power of two that maps `size` to `grid`, or else their nearest integer ratio."""
    # A size that is not a multiple of the stride is rounded up, which lowers the ratio.
    min_stride = max(ceil(side / cells) for side, cells in zip(size, grid, strict=True))
    power_of_two = 1 << (min_stride - 1).bit_length()
    if get_grid_size(size, power_of_two) == tuple(grid):
        return power_of_two
    return max(round(size[1] / grid[1]), 1)


def get_validated_stride(size: Size, grid: Sequence[int]) -> int:
    """Like `get_stride`, for a grid whose stride no probe can confirm.

    Raises:
        PraeError: No stride maps `size` to `grid`.
    """
    stride = get_stride(size, grid)
    if any(abs(side / stride - cells) >= 1 for side, cells in zip(size, grid, strict=True)):
        raise PraeError(
            f"a grid of {grid[0]}×{grid[1]} cells does not cover a {size[0]}×{size[1]} input "
            "at any stride"
        )
    return stride


def find_square_size(cell_count: float) -> Size | None:
    """Return the square input size that has `cell_count` cells at strides 8, 16 and 32, if any."""
    side = 32 * isqrt(int(cell_count) // CELLS_PER_P5_CELL)
    return (side, side) if side and find_pyramid_strides(cell_count, (side, side)) else None


def find_pyramid_strides(cell_count: float, size: Size) -> tuple[int, ...] | None:
    """Return the entry of `PYRAMID_STRIDES` that gives `cell_count` cells at `size`, if any."""
    for strides in PYRAMID_STRIDES:
        if cell_count == sum(prod(get_grid_size(size, stride)) for stride in strides):
            return strides
    return None

"""Formatting of counts and shapes for messages."""

from collections.abc import Sequence


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`."""
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{plural * (count != 1)}"


def format_shapes(shapes: Sequence[Sequence[object]]) -> str:
    """Return, for example, `[1,?,4] and [1,?,80]`. An unknown dimension is None."""
    dims = [",".join("?" if dim is None else str(dim) for dim in shape) for shape in shapes]
    return " and ".join(f"[{text}]" for text in dims)

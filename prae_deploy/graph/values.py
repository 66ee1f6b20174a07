"""Replacing values of a graph."""

from collections.abc import Sequence

import onnx_ir as ir


def replace_values(old_values: Sequence[ir.Value], new_values: Sequence[ir.Value]) -> None:
    """Give each new value the name, type, shape and uses of the old one."""
    for old, new in zip(old_values, new_values, strict=True):
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

"""Dead code elimination.

ONNX IR's `RemoveUnusedNodesPass` keeps what a dead If or Loop captures, and its `extract` returns
new values, while callers hold references to the existing ones.
"""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass, RemoveUnusedOpsetsPass

from ...spec.nodes import COUNTS
from ..traversal import find_producers, remove_nodes

OPTIONAL = "optional"
"""The key in `ir.Value.meta` that marks an initializer as the default value of an input."""


def prune_to_outputs(model: ir.Model, outputs: Sequence[ir.Value]) -> None:
    """Make `outputs` the graph's outputs. Mutates `model`.

    Ensures that no node, initializer, function or opset is unused, except for initializers that are
    marked `OPTIONAL`. Inputs that are not initializers stay, even if unused.
    """
    graph = model.graph
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    remove_nodes(graph, set(graph) - find_producers(outputs, lambda _: False))
    for name, weight in list(graph.initializers.items()):
        if not weight.uses() and not weight.is_graph_output() and not weight.meta.get(OPTIONAL):
            if weight.is_graph_input():  # Old exporters list the weights as inputs too.
                graph.inputs.remove(weight)
            del graph.initializers[name]
    RemoveUnusedFunctionsPass()(model)
    RemoveUnusedOpsetsPass()(model)


def remove_unused_nodes(model: ir.Model) -> None:
    """Prune `model` to its outputs and the truncation counts (`COUNTS`). Mutates `model`."""
    outputs = list(model.graph.outputs)
    counts = [x for node in model.graph for x in node.outputs if x.name in COUNTS]
    prune_to_outputs(model, [*outputs, *counts])
    model.graph.outputs[:] = outputs

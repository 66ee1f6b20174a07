"""Merging models with different opsets and colliding names into one graph."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ..builder import MIN_OPSET
from ..io import upgrade_opset
from .prune import OPTIONAL


def make_empty_model(models: Sequence[ir.Model]) -> ir.Model:
    """Return a model without nodes, at the highest opsets and IR version of `models`."""
    opsets = {"": MIN_OPSET}
    for model in models:
        for domain, version in model.opset_imports.items():
            opsets[domain] = max(version, opsets.get(domain, version))
    graph = ir.Graph([], [], nodes=[], opset_imports=opsets, name="ensemble")
    return ir.Model(graph, ir_version=max(model.ir_version for model in models))


def inline_model(
    host: ir.Graph, model: ir.Model, image: ir.Value, prefix: str, name: str
) -> list[ir.Value]:
    """Append a copy of `model` to `host`. Mutates `host`; `model` keeps its graph.

    Args:
        host: Its opset must be at least that of `model`.
        model: It must have exactly one input that is not an initializer.
        image: The value of `host` that replaces that input.
        prefix: Prepended to every copied name. It must be unique in `host`.
        name: Identifies `model` in error messages.

    Returns:
        The copies of the model's outputs.

    Raises:
        PraeError: `model` cannot be converted to the opset of `host`.
    """
    model = InlinePass()(model.clone()).model
    model = upgrade_opset(model, host.opset_imports[""], name)
    graph = model.graph
    outputs, nodes, weights = list(graph.outputs), list(graph), list(graph.initializers.values())
    (model_input,) = (value for value in graph.inputs if not value.is_initializer())
    model_input.replace_all_uses_with(image)

    inner_values = [
        v
        for subgraph in graph.subgraphs()
        for v in (*subgraph.inputs, *subgraph.initializers.values())
    ]
    for node in graph.all_nodes():
        node.name = node.name and prefix + node.name
        inner_values += node.outputs
    graph.inputs.clear()
    graph.outputs.clear()
    graph.initializers.clear()
    graph.remove(nodes)
    for value in (*weights, *inner_values):
        value.name = value.name and prefix + value.name
        if value.shape is not None:  # Equal symbolic names in two models are unrelated.
            value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])
    for value in weights:
        value.meta.pop(OPTIONAL, None)  # It is not an input of `host`.
        host.register_initializer(value)
    host.extend(nodes)
    return outputs

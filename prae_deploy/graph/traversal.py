"""Traversing an ONNX graph, including the outer values that its subgraphs capture."""

from collections.abc import Callable, Iterable

import onnx_ir as ir


def find_reachable[T](start: Iterable[T], get_neighbors: Callable[[T], Iterable[T]]) -> set[T]:
    """Return `start` and everything that `get_neighbors` transitively reaches from it."""
    visited, pending = set(), list(start)
    while pending:
        if (item := pending.pop()) not in visited:
            visited.add(item)
            pending += get_neighbors(item)
    return visited


def list_nested_nodes(node: ir.Node) -> list[ir.Node]:
    """Return `node` and the nodes of its subgraphs."""
    graphs = [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
    return [node, *(inner for graph in graphs for inner in graph.all_nodes())]


def get_used_values(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs, and the values of its graph that its subgraphs capture."""
    nodes = list_nested_nodes(node)
    used = [value for nested_node in nodes for value in nested_node.inputs if value is not None]
    return [value for value in dict.fromkeys(used) if len(nodes) == 1 or value.graph is node.graph]


def find_upstream_values(
    values: Iterable[ir.Value], stop: Callable[[ir.Value], bool]
) -> set[ir.Value]:
    """Return `values` and their ancestors. The search ends at values for which `stop` is true."""
    return find_reachable(
        values, lambda v: get_used_values(node) if (node := v.producer()) and not stop(v) else ()
    )


def find_producers(values: Iterable[ir.Value], stop: Callable[[ir.Value], bool]) -> set[ir.Node]:
    """Return the nodes that compute `values` from the values for which `stop` is true."""
    return {
        node for v in find_upstream_values(values, stop) if not stop(v) and (node := v.producer())
    }


def remove_nodes(graph: ir.Graph, nodes: set[ir.Node]) -> None:
    """Remove `nodes`, and the uses that they and their subgraphs have. Mutates `graph`.

    `graph.remove(safe=True)` would leave the subgraphs registered as users of outer values.
    """
    for nested_node in (nested_node for node in nodes for nested_node in list_nested_nodes(node)):
        for index in range(len(nested_node.inputs)):
            nested_node.replace_input_with(index, None)
    graph.remove(nodes)

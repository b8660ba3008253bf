"""Turning a graph's named weights into inputs."""

from __future__ import annotations

import difflib
from collections.abc import Collection

from tensorkiln.errors import InputError
from tensorkiln.graph import Graph, Node, TensorType, Value


def lift_weights(graph: Graph, names: Collection[str]) -> None:
    """The new inputs follow the others, in this order, and are passed down to nested graphs."""
    if not names:
        return
    weights = graph.weights(scalars=True)
    for name in names:
        if name not in weights:
            alike = difflib.get_close_matches(
                str(name), [*weights, *(x.name for x in graph.inputs)]
            )
            hint = f"; is it {alike[0]!r}?" if alike else ""
            raise InputError(f"the graph has no input or float weight named {name!r}{hint}")
    _lift(graph, {name: TensorType.of(weights[name]) for name in names})


def _lift(graph: Graph, types: dict[str, TensorType]) -> None:
    inputs = {name: graph.add_input(name, type) for name, type in types.items()}
    for node in [*graph, graph.end]:
        for port, value in enumerate(node.inputs):
            if value.is_weight and value.name in inputs:
                graph.relink(node, port, inputs[value.name])
        read = {name for nested in node.op.graphs for name in nested.weights(scalars=True)}
        if passed := {name: type for name, type in types.items() if name in read}:
            for nested in node.op.graphs:
                _lift(nested, passed)
            _append_inputs(graph, node, [inputs[name] for name in passed])


def _append_inputs(graph: Graph, node: Node, values: list[Value]) -> None:
    results = [Value(result.type, result.name) for result in node.outputs]
    longer = graph.insert(Node(node.op, [*node.inputs, *values], results), before=node)
    longer.meta.update(node.meta)
    graph.replace(node, results)

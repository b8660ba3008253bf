"""A graph as flat lists, because pickle would follow its links by recursion."""

from __future__ import annotations

from typing import Any

from tensorkiln.graph.ir import Graph, Node, Value


def flatten(graph: Graph) -> tuple[Any, ...]:
    numbers: dict[Value, int] = {}

    def numbered(values: tuple[Value, ...]) -> list[int]:
        return [numbers.setdefault(value, len(numbers)) for value in values]

    inputs = numbered(tuple(graph.inputs))
    nodes = [(node.op, numbered(node.inputs), numbered(node.outputs), node.meta) for node in graph]
    outputs = list(zip(graph.output_names, numbered(graph.outputs), strict=True))
    values = [(value.type, value.name, value.known, value.meta) for value in numbers]
    return (graph.name, graph.guards, graph.meta, graph.edits), values, inputs, nodes, outputs


def unflatten(
    header: tuple[Any, ...],
    flat_values: list[Any],
    inputs: list[int],
    nodes: list[Any],
    outputs: list[tuple[str, int]],
) -> Graph:
    graph = Graph()
    values = []
    for *fields, meta in flat_values:
        values.append(Value(*fields))
        values[-1].meta = meta
    graph.inputs = [values[number] for number in inputs]
    for op, reads, writes, meta in nodes:
        node = Node(op, [values[number] for number in reads], [values[number] for number in writes])
        graph.insert(node).meta = meta
    for name, number in outputs:
        graph.add_output(name, values[number])
    graph.name, graph.guards, graph.meta, graph.edits = header
    return graph

"""A graph as flat lists, because pickle would follow its links by recursion."""

from __future__ import annotations

from typing import Any

from tensorkiln.graph.flat import FlatGraph
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.metadata import Metadata


def flatten(graph: Graph) -> tuple[Any, ...]:
    flat = FlatGraph.of(graph)
    header = (graph.name, graph.guards, graph.meta, graph.edits)
    values = [(value.type, value.name, value.known, value.meta) for value in flat.values]
    return header, values, flat._replace(values=()), [node.meta for node in graph]


def unflatten(
    header: tuple[Any, ...], flat_values: list[Any], flat: FlatGraph, metadata: list[Metadata]
) -> Graph:
    values = []
    for *fields, meta in flat_values:
        values.append(Value(*fields))
        values[-1].meta = meta
    graph = flat._replace(values=values).linked()
    for node, meta in zip(graph, metadata, strict=True):
        node.meta = meta
    graph.name, graph.guards, graph.meta, graph.edits = header
    return graph

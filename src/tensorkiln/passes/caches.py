"""KV caches that are updated in place, and so can neither grow nor be cleared."""

from __future__ import annotations

from collections.abc import Iterable

from tensorkiln.graph import Graph, Node, Value
from tensorkiln.operators import Writer
from tensorkiln.operators.caches import ReserveRows
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.movement import Reshape


def reserve_in_place(graph: Graph, aliases: Iterable[tuple[str, str]]) -> None:
    """Between an output and the input that it overwrites, `ReserveRows` becomes a guard."""
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    inputs = {value.name: value for value in graph.inputs}
    for output, name in aliases:
        start, updates = _updates(outputs[output])
        for node in updates if start is inputs.get(name) else ():
            if isinstance(node.op, ReserveRows):
                Writer.replacing(node).require(node.op.fits(node.inputs[0].type))
                graph.replace(node, node.inputs[:1])


def _updates(value: Value) -> tuple[Value, list[Node]]:
    """The value that this one is an updated version of, and the nodes that lead from there."""
    nodes = []
    while (node := value.producer) and isinstance(node.op, Put | Reshape | ReserveRows):
        nodes.append(node)
        value = node.inputs[0]
    return value, nodes[::-1]

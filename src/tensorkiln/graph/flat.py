"""A graph as flat lists, in which nodes refer to values by number."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorkiln.graph.ir import Graph, Node, Operator, Value


class FlatNode(NamedTuple):
    op: Operator
    reads: Sequence[int]
    writes: Sequence[int]


class FlatGraph(NamedTuple):
    """Only the structure. The name, the guards and the nodes' metadata are the caller's to keep."""

    values: Sequence[Value]
    inputs: Sequence[int]
    nodes: Sequence[FlatNode]
    outputs: Sequence[tuple[str, int]]

    @staticmethod
    def of(graph: Graph) -> FlatGraph:
        numbers: dict[Value, int] = {}

        def numbered(values: Iterable[Value]) -> list[int]:
            return [numbers.setdefault(value, len(numbers)) for value in values]

        inputs = numbered(graph.inputs)
        nodes = [FlatNode(it.op, numbered(it.inputs), numbered(it.outputs)) for it in graph]
        outputs = list(zip(graph.output_names, numbered(graph.outputs), strict=True))
        return FlatGraph(list(numbers), inputs, nodes, outputs)

    def linked(self) -> Graph:
        """The values must belong to no other graph."""
        graph, values = Graph(), self.values
        graph.inputs = [values[number] for number in self.inputs]
        for op, reads, writes in self.nodes:
            graph.insert(Node(op, [values[n] for n in reads], [values[n] for n in writes]))
        for name, number in self.outputs:
            graph.add_output(name, values[number])
        return graph

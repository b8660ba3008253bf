"""Moving nodes within a graph, so that a value is read before it is overwritten."""

from __future__ import annotations

from collections.abc import Callable, Collection

from tensorkiln.graph import Graph, Node
from tensorkiln.operators.size_ops import ReadSizes


def sink(graph: Graph, nodes: Collection[Node]) -> None:
    """Move each of these to just before its first reader. They must define no symbol."""
    waiting: dict[Node | None, int] = {}  # with their old positions
    for position, node in enumerate([*graph, graph.end]):
        if node in nodes:
            waiting[node] = position
            continue
        readers, due = [node], {}
        for reader in readers:
            for producer in (value.producer for value in reader.inputs):
                if producer and producer in waiting:
                    due[waiting.pop(producer)] = producer
                    readers.append(producer)
        for _, producer in sorted(due.items()):
            graph.move(producer, node)


def hoist(node: Node, before: Node, is_movable: Callable[[Node], bool]) -> list[Node]:
    """Move a node, and all that it needs, to just before an earlier one. Lists those nodes.

    Nothing moves if it needs that earlier node, or one that is not movable. A node may rely on any
    guard that is checked before it, and so needs each earlier node that defines a size.
    """
    graph, current, moved = node.graph, node, list[Node]()
    assert graph is not None
    needed: set[Node | None] = {node}
    while True:
        if current in needed or current.op.defines:
            if current is before or not (is_movable(current) or isinstance(current.op, ReadSizes)):
                return []
            moved.append(current)
            needed.update(value.producer for value in current.inputs)
        elif current is before:
            break
        current = graph.preceding(current)
        if current is graph.end:  # it runs earlier already, and what it needs must not move later
            return [node]
    moved.reverse()
    for each in moved:
        graph.move(each, before)
    return moved

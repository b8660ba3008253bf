"""Finding the nodes that a contraction can apply to each sum before it stores it."""

from __future__ import annotations

import heapq
from dataclasses import dataclass

from tensorkiln.graph import Graph, Node, Symbol, Value, sizes
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.movement import Reshape, Transpose, View
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Index, offset_in
from tensorkiln.schedule.layout import Layout
from tensorkiln.schedule.primitives import Copy, SumOfProducts

_MAX_NODES = 48


@dataclass(frozen=True)
class Epilogue:
    """A contraction and the nodes after it, of whose results only the last is read elsewhere."""

    nodes: tuple[Node, ...]
    obstacle: str  # to taking in more

    def last_index(self, index: Index) -> Index:
        """Where the element of the contraction's result that has this index ends up."""
        indices = {self.nodes[0].output: index}
        for node in self.nodes[1:]:
            indices[node.output] = _moved(node, indices)
        return indices[self.nodes[-1].output]


def find_epilogues(graph: Graph, layout: Layout) -> dict[Node, Epilogue]:
    """The epilogue of every node that is in one."""
    positions = {node: number for number, node in enumerate([*graph, graph.end])}
    claimed: dict[Node, Epilogue] = {}
    for node in graph:
        if isinstance(node.op, SumOfProducts):
            longest = _longest(node, layout, positions, claimed)
            claimed.update(dict.fromkeys(longest.nodes, longest))
    return claimed


def _longest(
    first: Node, layout: Layout, positions: dict[Node, int], claimed: dict[Node, Epilogue]
) -> Epilogue:
    """Takes in readers in running order, until one cannot join."""
    column = indexing.loop("column", first.output.shape[-1])
    indices = {first.output: (*indexing.loops_over(first.output.shape[:-1]), column)}
    nodes, longest = [first], [first]
    waiting: list[tuple[int, Node]] = []
    while True:
        value = nodes[-1].output
        offset = offset_in(value.shape, layout.orders[value], indices[value])
        is_dense = column.limit == 1 or indexing.stride_along(offset, column) == 1
        if not waiting and is_dense and not isinstance(nodes[-1].op, View):
            longest = list(nodes)
        if value in layout.stored:
            return Epilogue(tuple(longest), layout.why_stored(value))
        if len(nodes) > _MAX_NODES:
            return Epilogue(tuple(longest), f"an epilogue holds at most {_MAX_NODES} nodes")
        for reader in value.readers:
            if (positions[reader], reader) not in waiting:
                heapq.heappush(waiting, (positions[reader], reader))
        if not waiting:
            return Epilogue(tuple(longest), "nothing reads it")
        _, node = heapq.heappop(waiting)
        obstacle = "is in another epilogue" if node in claimed else _obstacle(node, indices, column)
        if obstacle:
            return Epilogue(tuple(longest), f"{node.origin} {obstacle}")
        indices[node.output] = _moved(node, indices)
        nodes.append(node)


def _obstacle(node: Node, indices: dict[Value, Index], column: Symbol) -> str | None:
    """What is wrong with a node, as one of an epilogue."""
    if isinstance(node.op, Reshape | Transpose | Copy):
        return None
    if not isinstance(node.op, Elementwise):
        return "is not elementwise, so it cannot be in the epilogue of a product"
    inside = [value for value in node.inputs if value in indices]
    index = indices[inside[0]]
    if any((value.shape, indices[value]) != (node.output.shape, index) for value in inside):
        return "broadcasts the sums, or pairs different ones"
    others = [value for value in node.inputs if value not in indices]
    places = [indexing.broadcast_index(index, node.output.shape, value.shape) for value in others]
    is_cheap = all(_is_cheap_to_read(place, column) for place in places)
    return None if is_cheap else "would read its other input at uneven strides"


def _is_cheap_to_read(index: Index, column: Symbol) -> bool:
    varying = [place for place in index if column in sizes.symbols_in([place])]
    return all(indexing.stride_along(place, column) is not None for place in varying)


def _moved(node: Node, indices: dict[Value, Index]) -> Index:
    source = next(value for value in node.inputs if value in indices)
    if isinstance(node.op, Transpose):
        return tuple(indices[source][axis] for axis in node.op.perm)
    if isinstance(node.op, Reshape):
        return indexing.reshaped(indices[source], source.shape, node.op.shape)
    return indices[source]

"""Epilogue fusion: the nodes that a contraction applies to each sum before it stores it."""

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
    """A contraction and the nodes fused after it. Only the last one's result is read elsewhere."""

    nodes: tuple[Node, ...]
    obstacle: str  # why no more nodes were fused

    def last_index(self, index: Index) -> Index:
        """Maps an index of the contraction's result to one of the last node's result."""
        indices = {self.nodes[0].output: index}
        for node in self.nodes[1:]:
            indices[node.output] = _result_index(node, indices)
        return indices[self.nodes[-1].output]


def find_epilogues(graph: Graph, layout: Layout) -> dict[Node, Epilogue]:
    """The epilogue of every node that is in one."""
    positions = {node: number for number, node in enumerate([*graph, graph.end])}
    claimed: dict[Node, Epilogue] = {}
    for node in graph:
        if isinstance(node.op, SumOfProducts):
            longest = _longest_epilogue(node, layout, positions, claimed)
            claimed.update(dict.fromkeys(longest.nodes, longest))
    return claimed


def _longest_epilogue(
    first: Node, layout: Layout, positions: dict[Node, int], claimed: dict[Node, Epilogue]
) -> Epilogue:
    """Adds readers in running order until one cannot be fused, and keeps the best prefix."""
    column = indexing.loop("column", first.output.shape[-1])
    indices = {first.output: (*indexing.loops_over(first.output.shape[:-1]), column)}
    nodes, longest = [first], [first]
    queue: list[tuple[int, Node]] = []
    while True:
        value = nodes[-1].output
        offset = offset_in(value.shape, layout.orders[value], indices[value])
        is_dense = column.limit == 1 or indexing.stride_along(offset, column) == 1
        if not queue and is_dense and not isinstance(nodes[-1].op, View):
            longest = list(nodes)
        if value in layout.stored:
            return Epilogue(tuple(longest), layout.why_stored(value))
        if len(nodes) > _MAX_NODES:
            return Epilogue(tuple(longest), f"an epilogue holds at most {_MAX_NODES} nodes")
        for reader in value.readers:
            if (positions[reader], reader) not in queue:
                heapq.heappush(queue, (positions[reader], reader))
        if not queue:
            return Epilogue(tuple(longest), "nothing reads it")
        _, node = heapq.heappop(queue)
        obstacle = "is in another epilogue" if node in claimed else _obstacle(node, indices, column)
        if obstacle:
            return Epilogue(tuple(longest), f"{node.origin} {obstacle}")
        indices[node.output] = _result_index(node, indices)
        nodes.append(node)


def _obstacle(node: Node, indices: dict[Value, Index], column: Symbol) -> str | None:
    """Why the node cannot be part of the epilogue, if it cannot."""
    if isinstance(node.op, Reshape | Transpose | Copy):
        return None
    if not isinstance(node.op, Elementwise):
        return "is not elementwise, so it cannot be in the epilogue of a product"
    fused = [value for value in node.inputs if value in indices]
    index = indices[fused[0]]
    if any((value.shape, indices[value]) != (node.output.shape, index) for value in fused):
        return "broadcasts the sums, or pairs different ones"
    others = [value for value in node.inputs if value not in indices]
    coords = [indexing.broadcast_index(index, node.output.shape, value.shape) for value in others]
    is_cheap = all(_is_cheap_to_read(coord, column) for coord in coords)
    return None if is_cheap else "would read its other input at uneven strides"


def _is_cheap_to_read(index: Index, column: Symbol) -> bool:
    varying = [coord for coord in index if column in sizes.symbols_in([coord])]
    return all(indexing.stride_along(coord, column) is not None for coord in varying)


def _result_index(node: Node, indices: dict[Value, Index]) -> Index:
    source = next(value for value in node.inputs if value in indices)
    if isinstance(node.op, Transpose):
        return tuple(indices[source][axis] for axis in node.op.perm)
    if isinstance(node.op, Reshape):
        return indexing.reshaped(indices[source], source.shape, node.op.shape)
    return indices[source]

"""Which outputs need each node. A run that wants only some outputs skips the other nodes' steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from tensorkiln.graph import Graph, Node, Symbol, Value, sizes
from tensorkiln.passes.analysis import symbols_of


def outputs_needing(graph: Graph, aliased: Collection[int]) -> dict[Node, tuple[int, ...]]:
    """The outputs' numbers, for each node that not all of them need.

    Any output may rely on a guard, so all need the nodes that give a guard its sizes. Every run
    computes the `aliased` outputs, or it would update only a part of the caller's state.
    """
    every = frozenset(range(len(graph.outputs)))
    if len(every) < 2:
        return {}
    demand = defaultdict[Value | Symbol, frozenset[int]](frozenset)
    demand |= {symbol: every for guard in graph.guards for symbol in guard.symbols}
    for number, value in enumerate(graph.outputs):
        parts: list[Value | Symbol] = [value, *sizes.symbols_in(value.shape)]
        for part in parts:
            demand[part] |= every if number in aliased else {number}
    tracks_symbols, found = any(node.op.defines for node in graph), {}
    for node in reversed(graph):
        results: list[Value | Symbol] = [*node.outputs, *node.op.defines]
        outputs = frozenset[int]().union(*(demand[it] for it in results)) or every
        used: list[Value | Symbol] = [*node.inputs, *(symbols_of(node) if tracks_symbols else ())]
        for needed in used:
            demand[needed] |= outputs
        if outputs != every:
            found[node] = tuple(sorted(outputs))
    return found

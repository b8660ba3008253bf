"""Which outputs need each node. A run that wants only some outputs skips the other nodes' steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from tensorkiln.graph import Graph, Node, Symbol, Value, sizes
from tensorkiln.passes.analysis import defined_symbols, symbols_of

_MAX_OUTPUTS = 128  # a node that so many outputs need always runs


def outputs_needing(graph: Graph, aliased: Collection[int]) -> dict[Node, tuple[int, ...]]:
    """The outputs' numbers, for each node that not all of them need.

    Any output may rely on a guard, so all need the nodes that give a guard its sizes. Every run
    computes the `aliased` outputs, or it would update only a part of the caller's state.
    """
    every = frozenset(range(len(graph.outputs)))
    if len(every) < 2:
        return {}
    demand = defaultdict[Value | Symbol, frozenset[int]](frozenset)

    def joined(*parts: frozenset[int]) -> frozenset[int]:
        if any(part is every for part in parts):
            return every
        outputs = frozenset[int]().union(*parts)
        return outputs if len(outputs) < min(len(every), _MAX_OUTPUTS) else every

    defined = defined_symbols(graph)
    demand |= {symbol: every for guard in graph.guards for symbol in defined & guard.symbols}
    for number, value in enumerate(graph.outputs):
        parts: list[Value | Symbol] = [value, *(defined & sizes.symbols_in(value.shape))]
        for part in parts:
            demand[part] = every if number in aliased else joined(demand[part], frozenset([number]))
    found = {}
    for node in reversed(graph):
        results: list[Value | Symbol] = [*node.outputs, *node.op.defines]
        outputs = joined(*(demand[it] for it in results)) or every
        used: list[Value | Symbol] = [*node.inputs, *(defined and defined & symbols_of(node))]
        for needed in used:
            demand[needed] = joined(demand[needed], outputs)
        if outputs is not every:
            found[node] = tuple(sorted(outputs))
    return found

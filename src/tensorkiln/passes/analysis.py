"""Analyses: functions of a graph whose results are cached until it is edited."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from tensorkiln.graph import Graph, Node, Symbol, sizes

Result = TypeVar("Result")


def analysis(function: Callable[[Graph], Result]) -> Callable[[Graph], Result]:
    """Cache a function of a graph. Editing the graph, or one nested in it, invalidates that."""
    results: WeakKeyDictionary[Graph, tuple[list[int], Result]] = WeakKeyDictionary()

    @wraps(function)
    def cached(graph: Graph) -> Result:
        edits = [part.edits for part in graph.walk()]
        if graph not in results or results[graph][0] != edits:
            results[graph] = (edits, function(graph))
        return results[graph][1]

    return cached


@analysis
def free_symbols(graph: Graph) -> frozenset[Symbol]:
    """The symbols that a graph needs, and that none of its nodes defines."""
    needed = set(symbols_at_edges(graph))
    for node in reversed(graph):
        needed |= symbols_of(node)
        needed.difference_update(node.op.defines)
    return frozenset(needed)


def defined_symbols(graph: Graph) -> set[Symbol]:
    return {symbol for node in graph for symbol in node.op.defines}


def symbols_at_edges(graph: Graph) -> frozenset[Symbol]:
    """The symbols in a graph's guards, and in the shapes of its inputs and outputs."""
    shapes = (size for value in (*graph.inputs, *graph.outputs) for size in value.shape)
    return sizes.symbols_in(shapes).union(*(guard.symbols for guard in graph.guards))


def symbols_of(node: Node) -> frozenset[Symbol]:
    shapes = (size for value in (*node.inputs, *node.outputs) for size in value.shape)
    return sizes.symbols_in(shapes).union(node.op.symbols, *map(free_symbols, node.op.graphs))

"""Removing work that is done twice, or for nothing."""

from __future__ import annotations

from collections.abc import Hashable

from tensorkiln.graph import Graph, Node, Value
from tensorkiln.operators import op_of
from tensorkiln.operators.control import Fail
from tensorkiln.passes.analysis import symbols_at_edges, symbols_of

_LARGEST_COMPARED_CONSTANT = 1024  # bytes


def merge_common_subexpressions(graph: Graph) -> None:
    first: dict[Hashable, Node] = {}
    for node in graph:
        if (op := op_of(node)).is_plain:
            kind = op if op.is_trusted else id(op)  # a user's attributes may compare in any way
            twin = first.setdefault((kind, *map(_identity, node.inputs)), node)
            if twin is not node:
                graph.replace(node, twin.outputs)


def _identity(value: Value) -> Hashable:
    array = value.known if value.is_constant else None
    if array is not None and array.nbytes <= _LARGEST_COMPARED_CONSTANT:
        return value.type, array.tobytes()
    return value


def remove_dead_code(graph: Graph) -> None:
    """A node lives if a result is read, or if a symbol that it defines is."""
    tracks_symbols = any(node.op.defines for node in graph)
    needed = set(symbols_at_edges(graph))
    for node in reversed(graph):
        read = any(value.uses for value in node.outputs) or not needed.isdisjoint(node.op.defines)
        if not read and not isinstance(node.op, Fail):
            graph.remove(node)
        elif tracks_symbols:
            needed |= symbols_of(node)

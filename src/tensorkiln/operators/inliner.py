"""Inlining one graph into another."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorkiln.graph import Graph, Origin, Value
from tensorkiln.operators.base import Op, op_of
from tensorkiln.operators.movement import Reshape
from tensorkiln.operators.terms import Term, Writer

Write: TypeAlias = Callable[[Writer, Op, list[Term]], Sequence[Term]]


def _unchanged(writer: Writer, op: Op, operands: list[Term]) -> list[Term]:
    return writer.apply(op, *operands)


def inline(
    graph: Graph, writer: Writer, arguments: Sequence[Term], write: Write = _unchanged
) -> list[Term]:
    """Add the graph's nodes by `write`, each with its own origin, and return its outputs.

    The arguments must have the inputs' types, and the graph's symbols keep their meaning.
    """
    copies = {value: term.value for value, term in zip(graph.inputs, arguments, strict=True)}

    def copy_of(value: Value) -> Value:
        if value not in copies:
            copies[value] = Value(value.type, value.name, value.known)
        return copies[value]

    for guard, origin in graph.guards.items():
        writer.graph.guards.setdefault(guard, origin)
    for node in graph:
        node_writer = dataclasses.replace(writer, origin=node.meta.get(Origin) or writer.origin)
        operands = [node_writer.term(copy_of(value)) for value in node.inputs]
        results = write(node_writer, _with_own_graphs(op_of(node)), operands)
        for old, new in zip(node.outputs, results, strict=True):
            if new.shape != old.shape:
                (new,) = write(node_writer, Reshape(old.shape), [new])
            copies[old] = new.value
    return [writer.term(copy_of(value)) for value in graph.outputs]


def _with_own_graphs(op: Op) -> Op:
    """Passes edit nested graphs in place, so no two nodes may share one."""
    if not op.graphs:
        return op
    return op.map_attributes(lambda item: item.copy() if isinstance(item, Graph) else None)

"""Writing a graph's nodes into another graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorkiln.graph import Graph, Origin, Value
from tensorkiln.operators.base import Op, op_of
from tensorkiln.operators.movement import Reshape
from tensorkiln.operators.terms import Term, Writer

Write: TypeAlias = Callable[[Writer, Op, list[Term]], Sequence[Term]]


def _as_it_is(writer: Writer, op: Op, operands: list[Term]) -> list[Term]:
    return writer.apply(op, *operands)


def inline(
    graph: Graph, writer: Writer, arguments: Sequence[Term], write: Write = _as_it_is
) -> list[Term]:
    """The graph's outputs for these inputs. Each node is written by `write`, with its own origin.

    The arguments must have the inputs' types, and the graph's symbols keep their meaning.
    """
    twins = {value: term.value for value, term in zip(graph.inputs, arguments, strict=True)}

    def twin(value: Value) -> Value:
        if value not in twins:
            twins[value] = Value(value.type, value.name, value.known)
        return twins[value]

    for guard, origin in graph.guards.items():
        writer.graph.guards.setdefault(guard, origin)
    for node in graph:
        here = dataclasses.replace(writer, origin=node.meta.get(Origin) or writer.origin)
        operands = [here.term(twin(value)) for value in node.inputs]
        results = write(here, _with_own_graphs(op_of(node)), operands)
        for old, new in zip(node.outputs, results, strict=True):
            if new.shape != old.shape:
                (new,) = write(here, Reshape(old.shape), [new])
            twins[old] = new.value
    return [writer.term(twin(value)) for value in graph.outputs]


def _with_own_graphs(op: Op) -> Op:
    """Passes edit nested graphs in place, so no two nodes may share one."""
    if not op.graphs:
        return op
    return op.map_attributes(lambda item: item.copy() if isinstance(item, Graph) else None)

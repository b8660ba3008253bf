"""Replacing composite operators by primitives."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.graph import Graph, Node
from tensorkiln.operators import Op, Term, Writer, op_of
from tensorkiln.operators.random_numbers import Random
from tensorkiln.operators.terms import needs_widening


def lower(graph: Graph, keep: tuple[type[Op], ...] = ()) -> None:
    """Decompose operators into primitives. Afterwards only casts and moves touch half precision."""
    pending = list(reversed(graph))
    while pending:
        node = pending.pop()
        preceding = graph.preceding(node)
        op, writer = op_of(node), Writer.replacing(node)
        inputs = list(map(writer.term, node.inputs))
        results: Term | Sequence[Term] | None = _in_single_precision(op, inputs, node)
        if results is None and not isinstance(op, keep):
            results = op.decompose(writer) if isinstance(op, Random) else op.decompose(*inputs)
        if results is None:
            continue
        terms = [results] if isinstance(results, Term) else results
        values = [
            new.reshape(old.shape).value for new, old in zip(terms, node.outputs, strict=True)
        ]
        added = graph.preceding(node)
        while added is not preceding:
            pending.append(added)
            added = graph.preceding(added)
        graph.replace(node, values)


def _in_single_precision(op: Op, inputs: Sequence[Term], node: Node) -> list[Term] | None:
    if not needs_widening(op, inputs):
        return None
    results = op.results(*(x.widened() for x in inputs))
    return [new.astype(old.dtype) for new, old in zip(results, node.outputs, strict=True)]

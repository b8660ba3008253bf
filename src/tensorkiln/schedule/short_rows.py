"""Laying out a classifier's few scores by column.

A reduction over a short row leaves most of a vector idle, and ends in a slow horizontal step. With
the rows innermost, each lane has a row of its own. Later values follow that layout by themselves.
"""

from __future__ import annotations

from tensorkiln.graph import Graph, Node, Value, sizes
from tensorkiln.operators import Writer
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.reductions import Reduction
from tensorkiln.schedule.primitives import Contract, Copy

_FEW_COLUMNS = range(2, 9)
_FEW_ROWS = 16


def transpose_short_rows(graph: Graph) -> None:
    for node in list(graph):
        if isinstance(node.op, Contract) and _has_short_rows(node.output):
            scores, *later = values = _downstream(_after_epilogue(node.output))
            if any(_reduces_rows(reader) for x in values for reader in x.readers):
                _store_by_column(graph, scores, list(filter(_is_inner, scores.readers)))
                for x in later:
                    if not all(map(_is_inner, x.readers)):
                        _store_by_column(graph, x, x.readers)


def _has_short_rows(x: Value) -> bool:
    is_narrow = x.type.rank == 2 and x.shape[1] in _FEW_COLUMNS
    return is_narrow and not sizes.at_most(x.shape[0], _FEW_ROWS)


def _elementwise_results(x: Value) -> list[Value]:
    results = (it.output for it in x.readers if isinstance(it.op, Elementwise))
    return [it for it in results if it.shape == x.shape]


def _after_epilogue(x: Value) -> Value:
    while len(x.uses) == 1 and (results := _elementwise_results(x)):
        (x,) = results
    return x


def _downstream(x: Value) -> list[Value]:
    """The value, and all of its shape that elementwise operators make of it."""
    found, seen = [x], {x}
    for value in found:
        found += (new := [it for it in _elementwise_results(value) if it not in seen])
        seen.update(new)
    return found


def _reduces_rows(node: Node) -> bool:
    return isinstance(node.op, Reduction) and node.inputs[0].type.axes(node.op.axes) == (1,)


def _is_inner(reader: Node) -> bool:
    """Whether it gains from reading by column. Other readers would impose their own order."""
    return isinstance(reader.op, Elementwise) or _reduces_rows(reader)


def _store_by_column(graph: Graph, x: Value, readers: list[Node]) -> None:
    assert x.producer is not None
    first = next(it for it in (*graph, graph.end) if it in readers)
    by_column = Copy()(Writer(graph, first, x.producer.origin).term(x).transposed()).transposed()
    for reader, port in list(x.uses):
        if reader in readers:
            graph.relink(reader, port, by_column.value)

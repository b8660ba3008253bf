"""Rewrites between a donated input and the output that overwrites it, which has the same shape.

A KV cache can then neither grow nor be cleared. And a *splice*, which concatenates new rows with
slices of a tensor that stay where they were, need only write the new rows.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from tensorkiln.graph import Graph, Node, Size, Value, guards, sizes
from tensorkiln.operators import Writer
from tensorkiln.operators.caches import ReserveRows
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.movement import Concat, Reshape, Slice

_MISFIT = "the concatenation needs {} rows, but the tensor that it overwrites has {}"


class _Splice(NamedTuple):
    """`kept` tells for each piece whether it is a slice of `old` that stays where it was.

    Unless it `is_certain`, as with traced bounds it is not, that needs a result as long as `old`.
    """

    old: Value
    kept: list[bool]
    is_certain: bool


def update_in_place(graph: Graph, aliases: Iterable[tuple[str, str]]) -> None:
    """`ReserveRows` becomes a guard, and a splice becomes scatters."""
    inputs = {value.name: value for value in graph.inputs}
    for output, name in aliases:
        start, updates = _updates(graph.outputs[graph.output_names.index(output)])
        for node in reversed(updates) if start is inputs.get(name) else ():
            if isinstance(node.op, ReserveRows):
                Writer.replacing(node).require(node.op.fits(node.inputs[0].type))
                graph.replace(node, node.inputs[:1])
            elif splice := _as_splice(node):
                graph.replace(node, [_scattered(node, splice)])


def spliced_from(value: Value) -> Value | None:
    """The tensor that updates with a splice among them turn into this one, in the same shape."""
    start, updates = _updates(value)
    has_splice = any(isinstance(it.op, Concat) for it in updates)
    is_reshaped = any(isinstance(it.op, Reshape) for it in updates)
    return start if has_splice and (start.type == value.type or not is_reshaped) else None


def _updates(value: Value) -> tuple[Value, list[Node]]:
    """The value that this one is an updated version of, and the nodes that lead from there.

    Only one splice may be uncertain, since two could change the length and change it back.
    """
    nodes, is_certain = [], True
    while node := value.producer:
        if isinstance(node.op, Put | Reshape | ReserveRows):
            value = node.inputs[0]
        elif (splice := _as_splice(node)) and (is_certain or splice.is_certain):
            value, is_certain = splice.old, is_certain and splice.is_certain
        else:
            break
        nodes.append(node)
    return value, nodes[::-1]


def _as_splice(node: Node) -> _Splice | None:
    if not isinstance(node.op, Concat):
        return None
    axis = node.output.type.axis(node.op.axis)
    length, starts = node.output.shape[axis], _starts(node, axis)
    sources = [_sliced_from(piece, axis) for piece in node.inputs]
    for old in dict.fromkeys(source[0] for source in sources if source):
        growth = length - old.shape[axis]
        shifts = [
            start - source[1] if source and source[0] is old else None
            for start, source in zip(starts, sources, strict=True)
        ]
        kept = [shift in (0, growth) for shift in shifts]  # by the front, or by the back
        if growth == 0 and any(kept):
            return _Splice(old, kept, True)
        may_keep_length = not (sizes.at_most(1, growth) or sizes.at_most(growth, -1))
        if may_keep_length and (shifts[0], shifts[-1]) == (0, growth) and not all(kept):
            return _Splice(old, kept, False)
    return None


def _starts(concat: Node, axis: int) -> list[Size]:
    counts = (piece.shape[axis] for piece in concat.inputs[:-1])
    return sizes.running_totals(counts)


def _sliced_from(piece: Value, axis: int) -> tuple[Value, Size] | None:
    """The tensor that a piece is a range of along this axis, and where it starts in that."""
    node = piece.producer
    if node and isinstance(node.op, Slice) and node.op.step == 1:
        return (node.inputs[0], node.op.start) if piece.type.axis(node.op.axis) == axis else None
    return None


def _scattered(concat: Node, splice: _Splice) -> Value:
    assert isinstance(concat.op, Concat)
    writer, axis = Writer.replacing(concat), concat.output.type.axis(concat.op.axis)
    result, shape = writer.term(splice.old), concat.output.shape
    length = result.shape[axis]
    writer.require(guards.equal(shape[axis], length, _MISFIT))
    leading = [writer.iota(result.shape[it]).along(it, axis + 1) for it in range(axis)]
    pieces = zip(splice.kept, _starts(concat, axis), concat.inputs, strict=True)
    for is_kept, group in groupby(pieces, lambda it: it[0]):
        if not is_kept:
            _, starts, values = zip(*group, strict=True)
            new = concat.op(*map(writer.term, values))
            new = new.ensure_shape(result.type.with_size(axis, new.shape[axis]).shape)
            writer.require(guards.at_most(starts[0] + new.shape[axis], length, _MISFIT))
            rows = writer.iota(length).slice(0, starts[0], new.shape[axis])
            result = Put(distinct=True)(result, new, *leading, rows)
    return result.ensure_shape(shape).value

"""Computing a value of a loop's body for a block of rounds at once, with those as a first axis.

That is possible for the *streams*: the slices that a counter takes from an invariant tensor, and
what is computed from such slices and from invariants alone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, cast

from tensorkiln.graph import Graph, Node, Size, Value, sizes
from tensorkiln.graph.types import MAX_RANK
from tensorkiln.operators import Term, Writer, op_of
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.indexing import Gather, Take
from tensorkiln.operators.linalg import MatMul
from tensorkiln.operators.movement import Concat, Expand, Reshape, Slice, Transpose
from tensorkiln.operators.reductions import Reduction
from tensorkiln.passes.loops.variance import Variance

_ENOUGH_ROWS = 64  # a product with this many gains nothing from more
_BATCHABLE = (Elementwise, Reshape, Expand, Transpose, Slice, Concat, Reduction)


class Source(NamedTuple):
    """How a gather that starts a stream moves along an axis of its input."""

    axis: int
    size: Size
    index_port: int
    step: int

    def rounds_from(self, start: Size) -> Size:
        return (self.size - 1 - start if self.step > 0 else start) // abs(self.step) + 1

    def block(self, operands: Sequence[Term], start: Size, count: Size) -> Term:
        x, *others = (it for port, it in enumerate(operands) if port != self.index_port)
        rows = x.slice(self.axis, start, count, self.step).moveaxis(self.axis, len(others))
        return Take()(rows, *others) if others else rows


class Streams:
    def __init__(self, body: Graph, variance: Variance) -> None:
        self._body, self._variance = body, variance
        self.sources: dict[Node, Source] = {}
        self.values: dict[Value, Node] = {}  # in running order
        for node in filter(variance.is_uniform, body):
            has_room = all(it.type.rank < MAX_RANK for it in node.outputs)  # for the rounds' axis
            if has_room and (self._is_source(node) or self._follows(node)):
                self.values[node.output] = node

    def products(self) -> list[Node]:
        """Those that are faster in a batch, since they then read their weights only once."""
        products = (it for it in self.values.values() if isinstance(it.op, MatMul))
        return [it for it in products if not sizes.at_most(_ENOUGH_ROWS, self.rows(it))]

    def rows(self, product: Node) -> Size:
        shape = product.output.shape
        return sizes.product(shape[:-1]) if product.inputs[0] in self.values else shape[-1]

    def behind(self, products: Sequence[Node]) -> list[Node]:
        """These and the streams' nodes that they need, in running order."""
        needed = {it.output for it in products}
        for value, node in reversed(self.values.items()):
            if value in needed:
                needed.update(node.inputs)
        return [node for value, node in self.values.items() if value in needed]

    def split_products(self) -> bool:
        """Make `[x, h] @ w` a sum of products, if `x` is a stream. Returns whether any was."""
        edits = self._body.edits
        for node in filter(self._has_mixed_rows, self._body):
            writer, joined = Writer.replacing(node), cast(Node, node.inputs[0].producer)
            pieces, weights = list(map(writer.term, joined.inputs)), writer.term(node.inputs[1])
            starts = accumulate((it.shape[-1] for it in pieces), initial=0)
            first, *others = (
                op_of(node)(piece, weights.slice(0, start, piece.shape[-1]))
                for piece, start in zip(pieces, starts, strict=False)
            )
            self._body.replace(node, [sum(others, first).reshape(node.output.shape).value])
        return self._body.edits != edits

    def _has_mixed_rows(self, node: Node) -> bool:
        if not isinstance(node.op, MatMul) or node.output in self.values:
            return False
        (rows, weights), joined = node.inputs, node.inputs[0].producer
        if joined is None or joined.op not in (Concat(-1), Concat(rows.type.rank - 1)):
            return False
        has_few_rows = not sizes.at_most(_ENOUGH_ROWS, sizes.product(rows.shape[:-1]))
        has_stream = any(it in self.values for it in joined.inputs)
        return has_few_rows and has_stream and self._is_weights(weights)

    def _is_source(self, node: Node) -> bool:
        if not isinstance(node.op, Gather | Take):
            return False
        x, *indices = node.inputs
        moving = [
            port for port, it in enumerate(node.inputs) if not self._variance.is_invariant(it)
        ]
        if len(moving) != 1 or moving == [0] or any(it.type.size != 1 for it in indices):
            return False
        (port,) = moving
        axis = x.type.axis(node.op.axis) if isinstance(node.op, Gather) else port - 1
        if step := self._variance.index_step(node.inputs[port], x.shape[axis]):
            self.sources[node] = Source(axis, x.shape[axis], port, step)
        return bool(step)

    def _follows(self, node: Node) -> bool:
        others = [it for it in node.inputs if it not in self.values]
        if len(others) == len(node.inputs):
            return False
        if not isinstance(node.op, MatMul):
            return isinstance(node.op, _BATCHABLE) and all(map(self._variance.is_invariant, others))
        may_swap = type(node.op) is MatMul and node.output.type.rank == 2
        is_usable = node.inputs[0] in self.values or may_swap
        return is_usable and len(others) == 1 and self._is_weights(others[0])

    def _is_weights(self, value: Value) -> bool:
        return value.type.rank == 2 and self._variance.is_invariant(value)


def batched(node: Node, operands: Sequence[Term], are_batched: Sequence[bool], count: Size) -> Term:
    """A node of a stream, for `count` rounds. Operands that `are_batched` have that axis too."""
    op, x, result = op_of(node), operands[0], node.output.type
    pairs = list(zip(operands, are_batched, strict=True))

    def aligned(term: Term) -> Term:
        return term.reshape((count, *[1] * (result.rank + 1 - term.rank), *term.shape[1:]))

    def shifted(axis: int) -> int:
        return node.inputs[0].type.axis(axis) + 1

    match op:
        case MatMul() if not are_batched[0]:
            return op(operands[1].transposed(), x.transposed()).transposed()
        case MatMul():
            return op(*operands)
        case Reshape():
            return x.reshape((count, *result.shape))
        case Expand():
            return aligned(x).expand((count, *result.shape))
        case Transpose():
            return x.transpose(0, *map(shifted, op.perm))
        case Slice():
            return dataclasses.replace(op, axis=shifted(op.axis))(x)
        case Reduction():
            return dataclasses.replace(op, axes=tuple(map(shifted, op.axes)))(x)
        case Concat():
            pieces = (it if has_axis else it.expand((count, *it.shape)) for it, has_axis in pairs)
            return Concat(shifted(op.axis))(*pieces)
    return op(*(aligned(it) if has_axis else it for it, has_axis in pairs))

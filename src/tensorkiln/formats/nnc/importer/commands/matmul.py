"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.nnc.importer.commands.reductions import through_softmax
from tensorkiln.formats.nnc.importer.context import Call, command, gradient
from tensorkiln.operators import Term
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.elementwise import Exp, Log


def _is_transposed(call: Call, operand: int) -> bool:
    first, second = call[("transpose_a", "transpose_b")[operand]]
    return bool(first != second)


def _matrix(call: Call, operand: int, x: Term) -> Term:
    """A vector is one row."""
    x = x.unsqueeze(0) if x.rank == 1 else x
    return x.transposed() if _is_transposed(call, operand) else x


@command("GEMM")
def gemm(call: Call) -> Term:
    a, w = call.inputs(0, 2)
    product = _matrix(call, 0, a) @ _matrix(call, 1, w)
    if call.has(2):
        product += call.input(2)
    return product.squeeze(0) if a.rank == 1 and product.shape[:-1] == (1,) else product


@gradient("GEMM")
def gemm_gradient(call: Call, slot: int) -> Term:
    g = call.input(0)
    if slot == 2:
        return g
    g = g.unsqueeze(0) if g.rank == 1 else g
    other = _matrix(call, 1 - slot, call.input(2 - slot))
    product = other.transposed() @ g if slot else g @ other.transposed()
    return product.transposed() if _is_transposed(call, slot) else product


def _by_head(x: Term) -> Term:
    """`[batch, heads, sequence, features]`, from NNC's order, where rank 3 has one head."""
    x.type.require_rank(3, or_more=True)
    return x.unsqueeze(1) if x.rank == 3 else x.transpose(0, 2, 1, 3)


def _by_position(x: Term, rank: int) -> Term:
    return x.squeeze(1) if rank == 3 else x.transpose(0, 2, 1, 3)


class _Attention(NamedTuple):
    """All by head, with the keys and values repeated for the queries' heads that share them."""

    queries: Term
    keys: Term
    values: Term
    scores: Term
    weights: Term

    @staticmethod
    def of(call: Call, first: int, count: int) -> _Attention:
        """The forward command's `count` inputs start at this slot."""
        queries, keys, values = map(_by_head, call.inputs(first, first + 3))
        keys, values = (_repeated(x, queries) for x in (keys, values))
        scores = (queries @ keys.transposed()) * call["scale"]
        if count > 3 and call.has(first + 3):
            mask = call.input(first + 3)
            scores += mask.unsqueeze(1) if mask.rank == call.input(first).rank == 3 else mask
        if not call["is_causal"]:
            return _Attention(queries, keys, values, scores, Softmax()(scores))
        last_key = scores.positions(2) + (scores.shape[3] - scores.shape[2])
        scores = (scores.positions(3) <= last_key).where(scores, -math.inf)
        weights = (last_key >= 0).where(Softmax()(scores), 0)  # a query may see no key at all
        return _Attention(queries, keys, values, scores, weights)


def _repeated(x: Term, queries: Term) -> Term:
    batch, heads, *rest = x.shape
    shape = (batch, heads, queries.shape[1] // heads, *rest)
    return x.unsqueeze(2).expand(shape).reshape((batch, queries.shape[1], *rest))


@command("SCALED_DOT_PRODUCT_ATTENTION")
def attention(call: Call) -> list[Term]:
    """The result; the logarithm of each softmax's denominator; the result before a projection."""
    parts = _Attention.of(call, 0, len(call.row.inputs))
    y = attended = _by_position(parts.weights @ parts.values, call.input(0).rank)
    if call.has(4):
        y = attended.merge_axes(2, attended.rank) @ call.input(4).transposed()
        y = y + call.input(5) if call.has(5) else y
    peaks = parts.scores.max([3], keepdims=True)
    logarithms = Log()(Exp()(parts.scores - peaks).sum([3])) + peaks.squeeze(3)
    return [y, logarithms.astype(call.output_type(1).dtype), attended]


@gradient("SCALED_DOT_PRODUCT_ATTENTION", results=3)
def attention_gradient(call: Call, slot: int) -> Term:
    count = len(call.row.outputs)
    if slot > 2 or (count > 4 and call.has(7)):
        raise UnsupportedError("only the gradients of queries, keys and values are supported")
    parts = _Attention.of(call, 3, count)
    g = _by_head(call.input(0))
    own = call.input(3 + slot)
    slopes = through_softmax(g @ parts.values.transposed(), parts.weights) * call["scale"]
    if slot == 0:
        return _by_position(slopes @ parts.keys, own.rank)
    repeated = slopes.transposed() @ parts.queries if slot == 1 else parts.weights.transposed() @ g
    heads = _by_head(own).shape[1]
    shared = repeated.split_axis(1, (heads, repeated.shape[1] // heads)).sum([2])
    return _by_position(shared, own.rank)

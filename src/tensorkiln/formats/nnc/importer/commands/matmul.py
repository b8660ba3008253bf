"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.nnc.importer.commands.reductions import through_softmax
from tensorkiln.formats.nnc.importer.context import CommandContext, converts, converts_backward
from tensorkiln.operators import Term
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.elementwise import Exp, Log


def _is_transposed(cmd: CommandContext, operand: int) -> bool:
    first, second = cmd[("transpose_a", "transpose_b")[operand]]
    return bool(first != second)


def _matrix(cmd: CommandContext, operand: int, x: Term) -> Term:
    """A vector is one row."""
    x = x.unsqueeze(0) if x.rank == 1 else x
    return x.transposed() if _is_transposed(cmd, operand) else x


@converts("GEMM")
def gemm(cmd: CommandContext) -> Term:
    a, w = cmd.inputs(0, 2)
    product = _matrix(cmd, 0, a) @ _matrix(cmd, 1, w)
    if cmd.has_input(2):
        product += cmd.input(2)
    return product.squeeze(0) if a.rank == 1 and product.shape[:-1] == (1,) else product


@converts_backward("GEMM")
def gemm_gradient(cmd: CommandContext, slot: int) -> Term:
    g = cmd.input(0)
    if slot == 2:
        return g
    g = g.unsqueeze(0) if g.rank == 1 else g
    other = _matrix(cmd, 1 - slot, cmd.input(2 - slot))
    product = other.transposed() @ g if slot else g @ other.transposed()
    return product.transposed() if _is_transposed(cmd, slot) else product


def _by_head(x: Term) -> Term:
    """`[batch, heads, sequence, features]`, from NNC's order, where rank 3 has one head."""
    x.type.require_rank(3, or_more=True)
    return x.unsqueeze(1) if x.rank == 3 else x.transpose(0, 2, 1, 3)


def _by_position(x: Term, rank: int) -> Term:
    return x.squeeze(1) if rank == 3 else x.transpose(0, 2, 1, 3)


class _Attention(NamedTuple):
    """Each is `[batch, heads, ...]`. Keys and values are repeated for grouped-query attention."""

    queries: Term
    keys: Term
    values: Term
    scores: Term
    weights: Term

    @staticmethod
    def of(cmd: CommandContext, first: int, count: int) -> _Attention:
        """The forward command's `count` inputs start at this slot."""
        queries, keys, values = map(_by_head, cmd.inputs(first, first + 3))
        keys, values = (_repeated(x, queries) for x in (keys, values))
        scores = (queries @ keys.transposed()) * cmd["scale"]
        if count > 3 and cmd.has_input(first + 3):
            mask = cmd.input(first + 3)
            scores += mask.unsqueeze(1) if mask.rank == cmd.input(first).rank == 3 else mask
        if not cmd["is_causal"]:
            return _Attention(queries, keys, values, scores, Softmax()(scores))
        last_key = scores.positions(2) + (scores.shape[3] - scores.shape[2])
        scores = (scores.positions(3) <= last_key).where(scores, -math.inf)
        weights = (last_key >= 0).where(Softmax()(scores), 0)  # a query may see no key at all
        return _Attention(queries, keys, values, scores, weights)


def _repeated(x: Term, queries: Term) -> Term:
    batch, heads, *rest = x.shape
    shape = (batch, heads, queries.shape[1] // heads, *rest)
    return x.unsqueeze(2).expand(shape).reshape((batch, queries.shape[1], *rest))


@converts("SCALED_DOT_PRODUCT_ATTENTION")
def attention(cmd: CommandContext) -> list[Term]:
    """Returns the result, each softmax's log-sum-exp, and the result before the projection."""
    parts = _Attention.of(cmd, 0, len(cmd.row.inputs))
    y = attended = _by_position(parts.weights @ parts.values, cmd.input(0).rank)
    if cmd.has_input(4):
        y = attended.merge_axes(2, attended.rank) @ cmd.input(4).transposed()
        y = y + cmd.input(5) if cmd.has_input(5) else y
    peaks = parts.scores.max([3], keepdims=True)
    logarithms = Log()(Exp()(parts.scores - peaks).sum([3])) + peaks.squeeze(3)
    return [y, logarithms.astype(cmd.output_type(1).dtype), attended]


@converts_backward("SCALED_DOT_PRODUCT_ATTENTION", results=3)
def attention_gradient(cmd: CommandContext, slot: int) -> Term:
    count = len(cmd.row.outputs)
    if slot > 2 or (count > 4 and cmd.has_input(7)):
        raise UnsupportedError("only the gradients of queries, keys and values are supported")
    parts = _Attention.of(cmd, 3, count)
    g = _by_head(cmd.input(0))
    own = cmd.input(3 + slot)
    slopes = through_softmax(g @ parts.values.transposed(), parts.weights) * cmd["scale"]
    if slot == 0:
        return _by_position(slopes @ parts.keys, own.rank)
    repeated = slopes.transposed() @ parts.queries if slot == 1 else parts.weights.transposed() @ g
    heads = _by_head(own).shape[1]
    shared = repeated.split_axis(1, (heads, repeated.shape[1] // heads)).sum([2])
    return _by_position(shared, own.rank)

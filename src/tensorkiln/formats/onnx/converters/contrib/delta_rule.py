"""The gated delta rule, the recurrence of linear attention, in chunks of tokens.

A head's state `S` is a matrix. Each token decays it, writes `u = rate * (v - k @ S)` under its key
by adding `outer(k, u)`, and gives `q @ S`. Token by token, that is several passes over `S` each. A
chunk needs one product to read `S` and one to update it, since what its tokens read of each other's
writes follows from the overlaps of their queries and keys. A single token needs no chunks, and has
a branch of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.attention import group_size
from tensorkiln.formats.onnx.converters.branches import emit_branches
from tensorkiln.formats.onnx.converters.loops import Capture, emit_counted_loop
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.graph import Size, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Exp, Max, Sqrt
from tensorkiln.operators.reductions import CumSum
from tensorkiln.operators.terms import concatenate
from tensorkiln.tensor.dtypes import DType

_CHUNK = 16  # tokens; a power of 2
_TOTAL_DECAY = -200.0  # its exponential is 0 in float32, and unlike -inf it can be subtracted


class Tokens(NamedTuple):
    """Each is `[batch, length, heads, size]`. Adjacent heads may share queries and keys."""

    query: Term
    key: Term
    value: Term
    decay: Term  # a logarithm, for the whole head or for each feature of its keys
    rate: Term | None  # without one, a token writes its value as it is


def delta_rule(
    ctx: NodeContext, tokens: Tokens, state: Term, scale: float, is_transposed: bool
) -> Sequence[Term]:
    """The outputs, the last state, and what each token wrote.

    A head's state has a row for each feature of the keys, or a column if `is_transposed`.
    """
    length, heads = tokens.value.shape[1:3]
    query = tokens.query * (scale or 1 / Sqrt()(state.coerce(tokens.query.shape[3])))
    query = _for_heads(query, sizes.maximum(heads, query.shape[2]))
    query = query.split_axis(2, (heads, group_size(ctx.writer, query.shape[2], heads)))
    others = (it and it.unsqueeze(3) for it in (_for_heads(tokens.key, heads), *tokens[2:]))

    def branch(run: Callable[..., Sequence[Term]]) -> Callable[..., Sequence[Term]]:
        return lambda inner, state, *terms: run(inner, Tokens(*terms), state, is_transposed)

    is_one = ctx.writer.sizes([length], ()).equals(1)
    branches = branch(_one_token), branch(_in_chunks)
    y, state, written = emit_branches(ctx, is_one, *branches, state, query, *others)
    return y.merge_axes(2, 4), state, written.squeeze(3)


def _one_token(ctx: NodeContext, tokens: Tokens, state: Term, is_transposed: bool) -> list[Term]:
    """Here and in `_in_chunks`, an axis after the heads holds the queries that share a state."""
    query, key, value, decay = (it.slice(1, 0, 1) for it in tokens[:4])
    rate = tokens.rate and tokens.rate.slice(1, 0, 1)
    key_axis, value_axis = (-1, -2) if is_transposed else (-2, -1)
    memory, retained = state.unsqueeze(1, 3), Exp()(decay)

    def recalled(x: Term) -> Term:
        return (memory * (x * retained).unsqueeze(value_axis)).sum([key_axis])

    written = rate * (value - recalled(key)) if rate else value
    y = recalled(query) + (query * key).sum([-1], keepdims=True) * written
    update = key.unsqueeze(value_axis) * written.unsqueeze(key_axis)
    state = (memory * retained.unsqueeze(value_axis) + update).reshape(state.shape)
    y = y.expand((*tokens.query.shape[:4], y.shape[4]))  # both branches must spell the length alike
    return [y, state, written.expand(tokens.value.shape)]


def _in_chunks(ctx: NodeContext, tokens: Tokens, state: Term, is_transposed: bool) -> list[Term]:
    query, key, value, decay, rate = tokens
    length = value.shape[1]
    count = sizes.ceildiv(length, _CHUNK)

    def chunked(x: Term) -> Term:
        """`[chunks, batch, heads, group, tokens, size]`. Only queries come in groups."""
        x = x.pad_axis(1, 0, count * _CHUNK - length).split_axis(1, (count, _CHUNK))
        return x.transpose(1, 0, 3, 4, 2, 5)

    def unchunked(x: Term) -> Term:
        return x.transpose(1, 0, 4, 2, 3, 5).merge_axes(1, 3).slice(1, 0, length)

    keys, values = chunked(key), chunked(value)
    readers = concatenate([keys, chunked(query)], 3)
    decayed = CumSum(4)(Max()(chunked(decay), _TOTAL_DECAY).astype(DType.float64))
    overlaps = _overlaps(readers, keys, decayed)
    solver = rate and _solver(overlaps.slice(3, 0, 1), chunked(rate))
    at_end = decayed.slice(4, _CHUNK - 1, 1)
    readers = (readers * _exp(decayed)).merge_axes(3, 5)
    writers, retained = (keys * _exp(at_end - decayed)).squeeze(3), _exp(at_end).squeeze(3)

    def step(scope: Scope, capture: Capture, number: Term, carried: list[Term]) -> list[Term]:
        def own(x: Term) -> Term:
            return capture(x).gather(number)

        (memory,), written = carried, own(values).squeeze(2)
        recalled = own(readers) @ (memory.transposed() if is_transposed else memory)
        if solver:
            written = own(solver).squeeze(2) @ (written - recalled.slice(2, 0, _CHUNK))
        if is_transposed:
            memory = memory * own(retained) + written.transposed() @ own(writers)
        else:
            memory = memory * own(retained).transposed() + own(writers).transposed() @ written
        return [memory, recalled.slice(2, _CHUNK, recalled.shape[2] - _CHUNK), written]

    state, recalled, written = emit_counted_loop(ctx, count, [state], step)
    group, written = query.shape[3], written.unsqueeze(3)
    y = recalled.split_axis(3, (group, _CHUNK)) + overlaps.slice(3, 1, group) @ written
    return [unchunked(y), state, unchunked(written)]


def _for_heads(x: Term, heads: Size) -> Term:
    """With each head repeated for the adjacent ones that share it."""
    group = group_size(x.writer, heads, x.shape[2])
    return x.repeated(2, group, whole=False).reshape(x.type.with_size(2, heads).shape)


def _exp(logarithm: Term) -> Term:
    """Sums of logarithms are float64, so that their differences stay accurate."""
    return Exp()(logarithm.astype(DType.float32))


def _overlaps(readers: Term, keys: Term, decayed: Term) -> Term:
    """How much each token of a chunk reads of what each one up to itself wrote."""
    later, earlier = decayed.unsqueeze(5), decayed.unsqueeze(4)
    kept = (later.positions(4) >= earlier.positions(5)).where(_exp(later - earlier), 0)
    if decayed.shape[5] == 1:
        return (readers @ keys.transposed()) * kept.squeeze(6)
    return (readers.unsqueeze(5) * keys.unsqueeze(4) * kept).sum([6])


def _solver(overlaps: Term, rates: Term) -> Term:
    """The matrix that gives a chunk's writes from their errors against the state before it.

    It inverts a unit lower triangular matrix, in diagonal blocks that double in size.
    """
    rows, columns = overlaps.positions(4), overlaps.positions(5)
    lower = overlaps * rates

    def corners(size: int) -> Term:
        """What joins the blocks of this size in pairs."""
        row, column = rows / size, columns / size
        return ((row / 2).equals(column / 2) & (row > column)).where(lower, 0)

    inverse, size = rows.equals(columns).astype(lower.dtype) - corners(1), 2
    while size < _CHUNK:
        inverse, size = inverse - inverse @ corners(size) @ inverse, 2 * size
    return inverse * rates.transposed()

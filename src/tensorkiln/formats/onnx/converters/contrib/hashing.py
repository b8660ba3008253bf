"""MurmurHash3's 32-bit hash of each element's bytes, which feature hashing uses."""

from __future__ import annotations

from functools import reduce

from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.loops import Capture, emit_loop
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import Schema
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Bitcast, Min, Or, ShiftLeft, ShiftRight, Xor
from tensorkiln.operators.reductions import CumSum
from tensorkiln.operators.text import EncodeText
from tensorkiln.tensor.dtypes import DType


@converts(
    "MurmurHash3",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="X: uint32 | int32 | uint64 | int64 | float | double | string",
        outputs="Y",
        attributes="positive: int = 1, seed: int = 0",
    ),
)
def murmur_hash(ctx: NodeContext, x: Term, *, positive: int, seed: int) -> Term:
    start = ctx.scalar(seed % 2**32, DType.uint32)
    if x.dtype is DType.string:
        state = _absorb_text(ctx, start, x.reshape([x.type.size])).reshape(x.shape)
    else:
        state = _absorb_numbers(start, x)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        state = Xor()(state, ShiftRight()(state, shift)) * factor
    return state if positive == 1 else state.astype(DType.int32)


def _absorb_numbers(state: Term, x: Term) -> Term:
    bits = Bitcast(DType.uint32 if x.dtype.bits == 32 else DType.uint64)(x)
    for shift in range(0, x.dtype.bits, 32):
        state = _absorb(state, ShiftRight()(bits, shift).astype(DType.uint32))
    return Xor()(state, x.dtype.itemsize)


def _absorb_text(ctx: NodeContext, start: Term, texts: Term) -> Term:
    """Each iteration takes one word of every string that still has a whole one."""
    data, lengths = EncodeText(sizes.fresh_symbol("bytes")).results(texts)
    (total,), padded = data.shape, data.astype(DType.uint32).pad_axis(0, 0, 4)
    shifted = (ShiftLeft()(padded.slice(0, it, total + 1), 8 * it) for it in range(4))
    words = reduce(Or(), shifted)  # the little-endian word that starts at each byte
    ends, extra, longest = CumSum(0)(lengths), lengths & 3, lengths.max([0])
    firsts, tails = ends - lengths, ends - extra

    def step(scope: Scope, capture: Capture, counter: Term, state: list[Term]) -> list[Term]:
        place = 4 * counter + capture(firsts)
        word = capture(words).gather(Min()(place, capture(tails)))
        absorbed = (place < capture(tails)).where(_absorb(state[0], word), state[0])
        return [4 * counter + 8 <= capture(longest), absorbed]

    (state,) = emit_loop(ctx, longest >= 4, [start.expand(texts.shape)], step)
    tail = words.gather(tails) & (ShiftLeft()(1, 8 * extra.astype(DType.uint32)) - 1)
    return Xor()(Xor()(state, _scrambled(tail)), lengths.astype(DType.uint32))


def _absorb(state: Term, word: Term) -> Term:
    return _rotated(Xor()(state, _scrambled(word)), 13) * 5 + 0xE6546B64


def _scrambled(word: Term) -> Term:
    return _rotated(word * 0xCC9E2D51, 15) * 0x1B873593


def _rotated(x: Term, count: int) -> Term:
    return ShiftLeft()(x, count) | ShiftRight()(x, 32 - count)

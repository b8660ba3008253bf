"""Means and norms of integers, which do not wrap on the way to a result that fits.

Results are rounded toward zero. Sums and products need none of this: wrapping keeps their low bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tensorkiln.graph import Size
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Add, Exp, Floor, Log, Max, Min, ShiftRight, Sqrt
from tensorkiln.tensor.dtypes import DType

_DIGIT_BITS = 22  # a tensor has at most 2**40 elements, so a sum of such digits fits in int64
_BASE = 2**_DIGIT_BITS


def _digits(x: Term) -> list[Term]:
    """As int64, with the most significant first. Only that one can be negative."""
    wide = x if x.dtype is DType.uint64 else x.astype(DType.int64)
    shifts = reversed(range(0, x.dtype.bits, _DIGIT_BITS))
    first, *others = (ShiftRight()(wide, shift).astype(DType.int64) for shift in shifts)
    return [first, *(digit & (_BASE - 1) for digit in others)]


def _real(x: Term) -> Term:
    return x.astype(DType.float64)


def mean(inputs: Sequence[Term], axes: Sequence[int], count: Size) -> Term:
    """The inputs' sum along the axes, over `count`: long division of their digits' sums."""
    quotient = rest = inputs[0].writer.constant(0, DType.int64)
    divisor = rest.coerce(count)
    for digits in zip(*map(_digits, inputs), strict=True):
        dividend = rest * _BASE + reduce(Add(), digits).sum(axes, True)
        part = dividend / divisor
        quotient, rest = quotient * _BASE + part, dividend - part * divisor
    if inputs[0].dtype.kind == "signed":
        quotient = ((quotient < 0) & (rest > 0)).where(quotient + 1, quotient)
        quotient = ((quotient > 0) & (rest < 0)).where(quotient - 1, quotient)
    return quotient.astype(inputs[0].dtype)


def real_sum(x: Term, axes: Sequence[int]) -> Term:
    """As float64. It is rounded only after large elements have cancelled."""
    sums = (_real(digit.sum(axes, True)) for digit in _digits(x))
    return reduce(lambda high, low: high * _BASE + low, sums)


def norm(x: Term, axes: Sequence[int]) -> Term:
    """The root of the sum of squares: float64's estimate, and a step of Newton's method."""
    bits = x.astype(DType.uint64)
    sizes = (x < 0).where(-bits, bits)
    estimate = Sqrt()((_real(sizes) * _real(sizes)).sum(axes, True))
    root = estimate.astype(DType.uint64)
    (highs, lows), (high, low) = _square(sizes), _square(root)
    excess = _real((highs.sum(axes, True) - high).astype(DType.int64)) * 2.0**64
    step = (excess + (lows.sum(axes, True) - low)) / Max()(2 * estimate, 1)
    whole = Floor()(step + 0.125)
    root = root + whole.astype(DType.int64).astype(DType.uint64)
    # Near a whole number, the squares differ by so little that their low 64 bits tell the side.
    is_below = ((sizes * sizes).sum(axes, True) - root * root).astype(DType.int64) < 0
    root = ((step - whole < 0.25) & is_below).where(root - 1, root)
    highest = root.coerce(x.dtype.highest)
    return (estimate > 2.0**64 * (1 + 1e-9)).where(highest, Min()(root, highest)).astype(x.dtype)


def _square(x: Term) -> tuple[Term, Term]:
    """Of uint64, as `high * 2**64 + low`. `high` is exact, and `low` is a float."""
    top, bottom = ShiftRight()(x, 32), _real(x & (2**32 - 1))
    return top * top, (_real(top) * 2.0**33 + bottom) * bottom


def log_sum_exp(x: Term, axes: Sequence[int]) -> Term:
    """The peak stays an integer, so none of its digits is lost."""
    peak = x.max(axes, True)
    gaps = peak.astype(DType.uint64) - x.astype(DType.uint64)
    rise = Max()(Log()(Exp()(-_real(gaps)).sum(axes, True)), 0)
    floor = peak + rise.astype(x.dtype)
    rounded = ((floor < 0) & (Floor()(rise) < rise)).where(floor + 1, floor)
    return (floor < peak).where(x.dtype.highest, rounded)

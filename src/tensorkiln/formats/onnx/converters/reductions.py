"""Reductions, and cumulative sums and products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from tensorkiln.formats.onnx.context import Integers, NodeContext
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.graph import Size, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Add, Exp, Floor, Log, Max, Min, ShiftRight, Sqrt
from tensorkiln.operators.normalization import log_sum_exp
from tensorkiln.operators.reductions import ArgExtreme, CumProd, CumSum, ReduceProd
from tensorkiln.tensor.dtypes import DType

Axes = tuple[int, ...]
_DIGIT_BITS = 22  # a tensor has at most 2**40 elements, so a sum of such digits fits in int64
_BASE = 2**_DIGIT_BITS


def _mean(x: Term, axes: Axes) -> Term:
    """The standard leaves an empty mean undefined. Exporters rely on ONNX Runtime's 0."""
    count = sizes.product(x.shape[axis] for axis in axes)
    if not x.dtype.is_float:
        return integer_mean([x], axes, sizes.maximum(count, 1))
    if sizes.at_most(1, count):
        return x.mean(axes, True)
    return x.sum(axes, True) / sizes.maximum(count, 1)


def _norm(x: Term, axes: Axes) -> Term:
    return Sqrt()((x * x).sum(axes, True)) if x.dtype.is_float else _integer_norm(x, axes)


def _log_sum(x: Term, axes: Axes) -> Term:
    return Log()(x.sum(axes, True) if x.dtype.is_float else _integer_sum_as_float(x, axes))


def _log_sum_exp(x: Term, axes: Axes) -> Term:
    return log_sum_exp(x, axes) if x.dtype.is_float else _integer_log_sum_exp(x, axes)


_REDUCTIONS: dict[str, Callable[[Term, Axes], Term]] = {
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceMax": lambda x, axes: x.max(axes, True),
    "ReduceMin": lambda x, axes: x.min(axes, True),
    "ReduceProd": lambda x, axes: ReduceProd(axes, True)(x),
    "ReduceMean": _mean,
    "ReduceL1": lambda x, axes: abs(x).sum(axes, True),
    "ReduceL2": _norm,
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes, True),
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
}


@converts(*_REDUCTIONS)
def reduction(
    ctx: NodeContext,
    x: Term,
    axes: Integers | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Term:
    is_empty = isinstance(axes, Term) and axes.type.size == 0
    listed = [] if axes is None or is_empty else ctx.integers(axes)
    chosen = tuple(sorted({x.type.axis(axis) for axis in listed}))
    if not chosen and not noop_with_empty_axes:
        chosen = tuple(range(x.rank))
    result = _REDUCTIONS[ctx.op_type](x.widened(), chosen).astype(x.dtype)
    return result if keepdims else result.squeeze(*chosen)


@converts("ArgMax", "ArgMin")
def arg_extreme(
    ctx: NodeContext, x: Term, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Term:
    found = ArgExtreme(x.type.axis(axis), ctx.op_type == "ArgMin", bool(select_last_index))(x)
    return found if keepdims else found.squeeze(axis)


@converts("CumSum", "CumProd")
def cumulative(ctx: NodeContext, x: Term, axis: Term, *, exclusive: int, reverse: int) -> Term:
    along, adds = x.type.axis(ctx.integer(axis)), ctx.op_type == "CumSum"
    x = x.flip(along) if reverse else x
    if exclusive:
        x = x.pad_axis(along, 1, 0, 0 if adds else 1).slice(along, 0, x.shape[along])
    totals = (CumSum if adds else CumProd)(along)(x)
    return totals.flip(along) if reverse else totals


# Integer reductions, whose intermediates must not overflow when the result fits. Results round
# toward zero. Sums and products need none of this: wrapping keeps their low bits.


def _digits(x: Term) -> list[Term]:
    """Split into int64 digits, most significant first. Only that one can be negative."""
    wide = x if x.dtype is DType.uint64 else x.astype(DType.int64)
    shifts = reversed(range(0, x.dtype.bits, _DIGIT_BITS))
    first, *others = (ShiftRight()(wide, shift).astype(DType.int64) for shift in shifts)
    return [first, *(digit & (_BASE - 1) for digit in others)]


def _real(x: Term) -> Term:
    return x.astype(DType.float64)


def integer_mean(inputs: Sequence[Term], axes: Sequence[int], count: Size) -> Term:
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


def _integer_sum_as_float(x: Term, axes: Sequence[int]) -> Term:
    """The sum as float64, rounded only after large elements have cancelled."""
    sums = (_real(digit.sum(axes, True)) for digit in _digits(x))
    return reduce(lambda high, low: high * _BASE + low, sums)


def _integer_norm(x: Term, axes: Sequence[int]) -> Term:
    """The root of the sum of squares: float64's estimate, and a step of Newton's method."""
    bits = x.astype(DType.uint64)
    magnitudes = (x < 0).where(-bits, bits)
    estimate = Sqrt()((_real(magnitudes) * _real(magnitudes)).sum(axes, True))
    root = estimate.astype(DType.uint64)
    (highs, lows), (high, low) = _square(magnitudes), _square(root)
    excess = _real((highs.sum(axes, True) - high).astype(DType.int64)) * 2.0**64
    step = (excess + (lows.sum(axes, True) - low)) / Max()(2 * estimate, 1)
    whole = Floor()(step + 0.125)
    root = root + whole.astype(DType.int64).astype(DType.uint64)
    # Near an integer root, the squares are so close that their low 64 bits tell which is larger.
    is_below = ((magnitudes * magnitudes).sum(axes, True) - root * root).astype(DType.int64) < 0
    root = ((step - whole < 0.25) & is_below).where(root - 1, root)
    highest = root.coerce(x.dtype.highest)
    return (estimate > 2.0**64 * (1 + 1e-9)).where(highest, Min()(root, highest)).astype(x.dtype)


def _square(x: Term) -> tuple[Term, Term]:
    """The square of a uint64, as `high * 2**64 + low`. `high` is exact, and `low` is a float."""
    top, bottom = ShiftRight()(x, 32), _real(x & (2**32 - 1))
    return top * top, (_real(top) * 2.0**33 + bottom) * bottom


def _integer_log_sum_exp(x: Term, axes: Sequence[int]) -> Term:
    """The maximum stays an integer, so none of its digits is lost."""
    maximum = x.max(axes, True)
    gaps = maximum.astype(DType.uint64) - x.astype(DType.uint64)
    rise = Max()(Log()(Exp()(-_real(gaps)).sum(axes, True)), 0)
    floor = maximum + rise.astype(x.dtype)
    rounded = ((floor < 0) & (Floor()(rise) < rise)).where(floor + 1, floor)
    return (floor < maximum).where(x.dtype.highest, rounded)

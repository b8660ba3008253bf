"""Reductions, cumulative functions and sorting, with NumPy's arguments and result types."""

from __future__ import annotations

import math
from typing import Any

from numpy.typing import DTypeLike

from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.numpy.indexing import take_along_axis
from tensorkiln.frontend.operands import Axes, Operand, as_float, as_rows, axes_of, integer, term_of
from tensorkiln.frontend.tracer import operation
from tensorkiln.graph import guards, sizes
from tensorkiln.operators import Term, reductions
from tensorkiln.operators.elementwise import Max, Pow, Sqrt
from tensorkiln.operators.normalization import log_sum_exp
from tensorkiln.tensor.dtypes import DType


def _summand(x: Operand, dtype: DTypeLike | None) -> Term:
    """Integers add up in 64 bits."""
    term = term_of(x)
    if dtype is not None or term.dtype.is_float:
        return term.astype(term.dtype if dtype is None else DType.of(dtype))
    return term.astype(DType.uint64 if term.dtype.kind == "unsigned" else DType.int64)


def _reduced(kind: type[reductions.OverAxes], x: Term, axis: Axes, keepdims: bool) -> Term:
    axes = axes_of(x, axis)
    return kind(axes, bool(keepdims))(x) if axes else x


def _not_empty(x: Operand, axis: Axes) -> Term:
    term = term_of(x)
    for reduced in axes_of(term, axis):
        message = "an empty axis has no extreme element"
        term.writer.require(guards.at_most(1, term.shape[reduced], message))
    return term


@operation
def sum(
    x: Operand, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Term:
    return _reduced(reductions.ReduceSum, _summand(x, dtype), axis, keepdims)


@operation
def prod(
    x: Operand, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Term:
    return _reduced(reductions.ReduceProd, _summand(x, dtype), axis, keepdims)


@operation
def mean(
    x: Operand, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Term:
    term = as_float(x if dtype is None else _summand(x, dtype))
    averages = _reduced(reductions.ReduceMean, term, axis, keepdims)
    return averages if dtype is None else averages.astype(DType.of(dtype))


@operation
def var(
    x: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Term:
    term = as_float(x if dtype is None else _summand(x, dtype))
    wide = term.widened()
    centred = wide - _reduced(reductions.ReduceMean, wide, axis, True)
    count = wide.coerce(sizes.product(term.shape[it] for it in axes_of(term, axis)))
    squares = _reduced(reductions.ReduceSum, centred * centred, axis, keepdims)
    variance = squares / Max()(count - term_of(ddof, count.dtype), 0)
    return variance.astype(term.dtype if dtype is None else DType.of(dtype))


@operation
def std(
    x: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Term:
    variance = term_of(var(x, axis, dtype, ddof=ddof, keepdims=keepdims))
    return Sqrt()(as_float(variance)).astype(variance.dtype)


@operation
def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Term:
    return _reduced(reductions.ReduceMax, _not_empty(x, axis), axis, keepdims)


@operation
def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Term:
    return _reduced(reductions.ReduceMin, _not_empty(x, axis), axis, keepdims)


@operation
def any(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Term:
    return _reduced(reductions.ReduceMax, term_of(x).astype(DType.bool), axis, keepdims)


@operation
def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Term:
    return _reduced(reductions.ReduceMin, term_of(x).astype(DType.bool), axis, keepdims)


@operation
def count_nonzero(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Any:
    return sum(term_of(x).astype(DType.bool), axis, keepdims=keepdims)


@operation
def norm(
    x: Operand, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Term:
    """Any vector norm. Over several axes, only the Frobenius norm."""
    term = as_float(x)
    wide, is_vector = term.widened(), len(axes_of(term, axis)) == 1
    if ord is None or ord == (2 if is_vector else "fro"):
        result = Sqrt()(_reduced(reductions.ReduceSum, wide * wide, axis, keepdims))
    elif isinstance(ord, str) or not is_vector:
        raise UnsupportedError(f"there is no norm {ord!r} over {len(axes_of(term, axis))} axes")
    elif math.isinf(ord):
        result = term_of((max if ord > 0 else min)(abs(wide), axis, keepdims=keepdims))
    elif ord == 0:
        result = term_of(count_nonzero(term, axis, keepdims=keepdims))
    else:
        powers = _reduced(reductions.ReduceSum, Pow()(abs(wide), ord), axis, keepdims)
        result = Pow()(powers, 1 / ord)
    return result.astype(term.dtype)


@operation
def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Term:
    term = as_float(x)
    axes = axes_of(term, axis)
    result = log_sum_exp(term.widened(), axes).astype(term.dtype) if axes else term
    return result if keepdims else result.squeeze(*axes)


def _along(x: Term, axis: int | None) -> tuple[Term, int]:
    """An axis of None flattens the tensor."""
    return (x.reshape([x.type.size]), 0) if axis is None else (x, x.type.axis(integer(axis)))


def _ordered(x: Operand) -> Term:
    term = term_of(x)
    return term.astype(DType.uint8) if term.dtype is DType.bool else term


def _position_of_extreme(x: Term, axis: int | None, keepdims: bool, least: bool) -> Term:
    row, along = _along(x, axis)
    found = reductions.ArgExtreme(along, least)(row)
    if not keepdims:
        return found.squeeze(along)
    return found.reshape([1] * x.rank) if axis is None else found


@operation
def argmax(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Term:
    return _position_of_extreme(_ordered(x), axis, keepdims, least=False)


@operation
def argmin(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Term:
    return _position_of_extreme(_ordered(x), axis, keepdims, least=True)


@operation
def cumsum(x: Operand, axis: int | None = None, dtype: DTypeLike | None = None) -> Term:
    term, along = _along(_summand(x, dtype), axis)
    return reductions.CumSum(along)(term)


@operation
def cumprod(x: Operand, axis: int | None = None, dtype: DTypeLike | None = None) -> Term:
    term, along = _along(_summand(x, dtype), axis)
    return reductions.CumProd(along)(term)


@operation
def median(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Term:
    term = as_float(_not_empty(x, axis))
    axes = axes_of(term, axis)
    ordered = term_of(sort(as_rows(term, axes))).widened()
    count = ordered.shape[-1]
    low, high, last = (ordered.at(-1, it) for it in ((count - 1) // 2, count // 2, count - 1))
    middle = (abs(low + high) < math.inf).where((low + high) / 2, low / 2 + high / 2)
    middle = last.equals(last).where(middle, math.nan)
    return middle.astype(term.dtype).unsqueeze(*axes if keepdims else ())


@operation
def argsort(
    x: Operand, axis: int | None = -1, kind: str | None = None, *, stable: bool = True
) -> Term:
    """The sort is always stable."""
    term, along = _along(_ordered(x), axis)
    return reductions.ArgSort(along)(term)


@operation
def sort(x: Operand, axis: int | None = -1, kind: str | None = None, *, stable: bool = True) -> Any:
    term, along = _along(term_of(x), axis)
    return take_along_axis(term, argsort(term, along), along)

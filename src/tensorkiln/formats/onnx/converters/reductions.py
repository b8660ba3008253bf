"""Reductions and running totals."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.formats.onnx.context import Integers, NodeContext
from tensorkiln.formats.onnx.converters import integer_reductions
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Log, Sqrt
from tensorkiln.operators.normalization import log_sum_exp
from tensorkiln.operators.reductions import ArgExtreme, CumProd, CumSum, ReduceProd

Axes = tuple[int, ...]


def _mean(x: Term, axes: Axes) -> Term:
    """The standard leaves the mean of nothing open. Exporters count on ONNX Runtime's 0."""
    count = sizes.product(x.shape[axis] for axis in axes)
    if not x.dtype.is_float:
        return integer_reductions.mean([x], axes, sizes.maximum(count, 1))
    if sizes.at_most(1, count):
        return x.mean(axes, True)
    return x.sum(axes, True) / sizes.maximum(count, 1)


def _norm(x: Term, axes: Axes) -> Term:
    return Sqrt()((x * x).sum(axes, True)) if x.dtype.is_float else integer_reductions.norm(x, axes)


def _log_sum(x: Term, axes: Axes) -> Term:
    return Log()(x.sum(axes, True) if x.dtype.is_float else integer_reductions.real_sum(x, axes))


def _log_sum_exp(x: Term, axes: Axes) -> Term:
    return log_sum_exp(x, axes) if x.dtype.is_float else integer_reductions.log_sum_exp(x, axes)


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
    empty = axes is None or (isinstance(axes, Term) and axes.type.size == 0)
    listed = [] if empty or axes is None else ctx.integers(axes)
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
def running(ctx: NodeContext, x: Term, axis: Term, *, exclusive: int, reverse: int) -> Term:
    along, adds = x.type.axis(ctx.integer(axis)), ctx.op_type == "CumSum"
    x = x.flip(along) if reverse else x
    if exclusive:
        x = x.pad_axis(along, 1, 0, 0 if adds else 1).slice(along, 0, x.shape[along])
    totals = (CumSum if adds else CumProd)(along)(x)
    return totals.flip(along) if reverse else totals

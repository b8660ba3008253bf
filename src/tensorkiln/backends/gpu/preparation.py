"""Rewrites that cut one long row into many, because a row keeps only one work-group busy."""

from __future__ import annotations

from tensorkiln.graph import Size, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.reductions import (
    CumSum,
    ReduceMax,
    ReduceMin,
    ReduceProd,
    ReduceSum,
    Reduction,
    neutral_element,
)
from tensorkiln.passes.rewriter import Outcome, Rewrites
from tensorkiln.schedule.primitives import Copy

_PIECES = 256
_FEW_ROWS = 16
_LONG_REDUCTION = 2**15  # a team of work items shares a reduction
_LONG_RUNNING_SUM = 2**11  # a single work item does a running sum

cut_long_rows = Rewrites()


@cut_long_rows.on(ReduceSum, ReduceProd, ReduceMax, ReduceMin)
def reduce_pieces_first(op: Reduction, x: Term) -> Outcome:
    axes = sorted(x.type.axes(op.axes))
    if not axes or axes != list(range(axes[0], axes[-1] + 1)):
        return None
    axis, length = axes[0], sizes.product(x.shape[axis] for axis in axes)
    result = op.infer(x.type)
    if not _is_worth_cutting(result.size, length):
        return None
    fill = neutral_element(op.combine, x.dtype)
    pieces = _cut(x.merge_axes(axis, axes[-1] + 1), axis, fill)
    return type(op)((axis,))(Copy()(type(op)((axis + 1,))(pieces))).reshape(result.shape)


@cut_long_rows.on(CumSum)
def sum_pieces_first(op: CumSum, x: Term) -> Outcome:
    axis = x.type.axis(op.axis)
    length, rows = x.shape[axis], x.type.with_size(axis, 1).size
    if not sizes.at_most(rows, _FEW_ROWS) or sizes.at_most(length, _LONG_RUNNING_SUM):
        return None
    within = CumSum(axis + 1)(_cut(x, axis, 0))
    totals = CumSum(axis)(within.slice(axis + 1, _piece_length(length) - 1, 1))
    before = totals.pad_axis(axis, 1, 0).slice(axis, 0, _PIECES)
    return (before + within).merge_axes(axis, axis + 2).slice(axis, 0, length)


def _is_worth_cutting(rows: Size, length: Size) -> bool:
    """Few rows are cut if they may be long; many, only if the length far exceeds their number."""
    if sizes.at_most(rows, _FEW_ROWS):
        return not sizes.at_most(length, _LONG_REDUCTION)
    return sizes.at_most(rows * _PIECES, length)


def _piece_length(length: Size) -> Size:
    return length // _PIECES + 1  # never 0


def _cut(x: Term, axis: int, fill: float) -> Term:
    shape = (_PIECES, _piece_length(x.shape[axis]))
    return x.pad_axis(axis, 0, sizes.product(shape) - x.shape[axis], fill).split_axis(axis, shape)

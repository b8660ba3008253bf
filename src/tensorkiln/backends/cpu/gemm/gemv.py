"""One row times a matrix that is not constant. Packing it would take longer than the product."""

from __future__ import annotations

from tensorkiln.backends.cpu import casts, costs
from tensorkiln.backends.cpu.formulas import evaluate
from tensorkiln.backends.cpu.gemm.macrokernel import Macrokernel
from tensorkiln.backends.cpu.llvm import Val
from tensorkiln.backends.cpu.points import Point
from tensorkiln.graph import Size, sizes
from tensorkiln.operators.elementwise import Add, Mul
from tensorkiln.schedule.formulas import Apply, Formula, Load, Reduce
from tensorkiln.schedule.kernels import Contraction

_PANELS_AT_ONCE = 64  # their sums stay in the L1 cache, and B is read in runs of whole pages
_ROWS_AT_ONCE = 8
_MAX_DEPTH = 2**13  # a longer sum of rows would need compensating


def is_gemv(kernel: Contraction) -> Size:
    """1 or 0."""
    right, rows = kernel.right, kernel.row.limit
    if not isinstance(right, Formula) or kernel.tap.limit != 1 or kernel.margins:
        return 0
    if not kernel.dtype.is_float or {kernel.left.dtype, right.dtype} != {kernel.dtype}:
        return 0
    if not costs.non_contiguous(right, kernel.inner):
        return sizes.is_zero(rows - 1)
    if not costs.non_contiguous(right, kernel.column):
        return sizes.is_zero(rows - 1) * sizes.is_negative(kernel.inner.limit - _MAX_DEPTH - 1)
    return 0


def write_gemv(
    macro: Macrokernel, kernel: Contraction, point: Point, panels: tuple[Val, Val]
) -> None:
    f, micro, size = point.f, macro.micro, point.routine.size
    left, right = kernel.left, kernel.right
    assert isinstance(right, Formula)
    a = Load(left.dtype, left.buffer, indices=(left.offset + kernel.inner,))
    point = point.at({kernel.row: f.integer(0), kernel.tap: f.integer(0)})
    scratch = point.routine.scratch(_PANELS_AT_ONCE * micro.row_bytes)
    with f.loop(*panels, _PANELS_AT_ONCE) as first:
        end = (first + _PANELS_AT_ONCE).min(panels[1])
        columns = first * micro.nr, (end * micro.nr).min(size(kernel.column.limit))
        sums = scratch + -first * micro.row_bytes  # as if it held all the columns
        if costs.non_contiguous(right, kernel.inner):
            f.clear(scratch, (end - first) * micro.row_bytes)
            _add_rows(kernel, a, right, point, columns, sums)
        else:
            _dot_columns(kernel, a, right, point, columns, sums)
        with f.loop(first, end) as panel:
            row, acc = f.integer(0), sums + panel * micro.row_bytes
            macro.epilogue.write(point, row, f.integer(1), panel * micro.nr, acc)


def _dot_columns(
    kernel: Contraction, a: Load, b: Formula, point: Point, columns: tuple[Val, Val], sums: Val
) -> None:
    product = Apply(kernel.dtype, Mul(), operands=[a, b])
    dot = Reduce(kernel.dtype, Add(), (kernel.inner,), operands=[product])
    with point.f.loop(*columns) as column:
        total = evaluate(dot, point.at({kernel.column: column}))
        point.f.store(total, sums.offset(total.type, column))


def _add_rows(
    kernel: Contraction, a: Load, b: Formula, point: Point, columns: tuple[Val, Val], sums: Val
) -> None:
    f, depth = point.f, point.routine.size(kernel.inner.limit)
    element = casts.register_type(kernel.dtype)
    vector = element.times(f.target.vector_bytes // element.nbytes)
    whole = depth & -_ROWS_AT_ONCE
    for start, stop, count in (f.integer(0), whole, _ROWS_AT_ONCE), (whole, depth, 1):
        with f.loop(start, stop, count) as first:
            factors = [point.at({kernel.inner: first + n}).load(a) for n in range(count)]
            for at in point.iterate(kernel.column, *columns, vector.lanes):
                total = f.constant(vector, 0)
                for n, factor in enumerate(factors):
                    row = evaluate(b, at.at({kernel.inner: first + n}))
                    total = row.multiply_add(factor, total)
                address = sums.offset(element, at.symbols[kernel.column])
                f.store(f.load(vector, address) + total, address)

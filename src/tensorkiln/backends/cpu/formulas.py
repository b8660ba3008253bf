"""Writing the code for a formula at a point."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce

import numpy as np

from tensorkiln.backends.cpu import arithmetic, casts, summation
from tensorkiln.backends.cpu.costs import vectors_together, worth_vectorising
from tensorkiln.backends.cpu.llvm import I64, Operand, Val, Variable
from tensorkiln.backends.cpu.points import Point
from tensorkiln.graph import Symbol, sizes
from tensorkiln.operators.elementwise import Add, Mul
from tensorkiln.operators.reductions import neutral_element
from tensorkiln.schedule import formulas, indexing
from tensorkiln.schedule.formulas import Apply, Formula, Reduce, invariant_reductions


def evaluate(formula: Formula, point: Point) -> Val:
    if formula not in point.known:
        point.known[formula] = _value(formula, point)
    return point.known[formula]


def _value(formula: Formula, point: Point) -> Val:
    match formula:
        case formulas.Constant():
            return casts.constant(point.f, formula.dtype, formula.value)
        case formulas.IndexValue():
            return point.index(formula.indices[0])
        case formulas.Load():
            return point.load(formula)
        case formulas.Store():
            value = evaluate(formula.operands[0], point)
            point.store(formula, value)
            return value
        case formulas.Apply():
            operands = [evaluate(operand, point) for operand in formula.operands]
            return arithmetic.apply(formula.op, formula.operands[0].dtype, *operands)
        case formulas.Select():
            return _chosen(formula, point)
        case formulas.RetryIfNaN():
            return _retried(formula, point)
        case formulas.Lookup():
            return _looked_up(formula, point)
    assert isinstance(formula, Reduce)
    return _reduced(formula, point)


def _chosen(choice: formulas.Select, point: Point) -> Val:
    tests = [point.index(margin) >= 0 for margin in choice.indices]
    tests.sort(key=lambda test: (test.lanes, test.depth))
    inside = evaluate(choice.operands[0], reduce(Point.given, tests, point))
    holds, otherwise = reduce(Val.__and__, tests), choice.operands[1]
    return holds.select(inside, evaluate(otherwise, point.given(~holds)))


def _retried(retry: formulas.RetryIfNaN, point: Point) -> Val:
    first = evaluate(retry.operands[0], point)
    result, failed = Variable(first), first.is_nan()
    with point.f.when((failed if point.mask is None else failed & point.mask).any()):
        result.set(failed.select(evaluate(retry.fallback, point.at({})), first))
    return result.get()


def _looked_up(lookup: formulas.Lookup, point: Point) -> Val:
    f, size = point.f, point.routine.size(lookup.symbol.limit)
    given = evaluate(lookup.operands[0], point).resized(I64)
    position = (given < 0).select(given + size, given)
    is_valid = position.compare("ult", size)
    is_wrong = ~is_valid if point.condition is None else ~is_valid & point.condition
    if point.mask is not None and (point.sparse or given.lanes > 1):
        is_wrong = is_wrong & point.mask
    with (
        f.as_early_as(is_wrong),
        f.when(is_wrong.any()),
        f.loop(0, is_wrong.lanes) as lane,
        f.when(is_wrong.lane(lane)),
    ):
        point.routine.report(lookup.origin, given.lane(lane), size)
    inner = point.given(is_valid).at({lookup.symbol: is_valid.select(position, 0)})
    return evaluate(lookup.operands[1], inner)


# Loops


def settle(body: Formula, point: Point, inner_loops: Sequence[Symbol]) -> None:
    """Work out now the reductions that do not depend on the loops still to come."""
    for reduction in invariant_reductions(body, point.symbols, inner_loops):
        evaluate(reduction, point)


def each_point(
    loops: Sequence[Symbol], body: Formula, point: Point, lanes: int, within: Sequence[Symbol] = ()
) -> Iterator[Point]:
    """Nested loops, of which the last takes `lanes` points at a time. The caller adds `within`."""
    if not loops:
        yield point
        return
    settle(body, point, [*loops, *within])
    extent = point.routine.size(loops[0].limit)
    if len(loops) == 1:
        yield from point.along(loops[0], 0, extent, lanes, vectors_together(body, loops[0]))
        return
    for inner in point.along(loops[0], 0, extent, 1):
        yield from each_point(loops[1:], body, inner, lanes, within)


def _reduced(reduction: Reduce, point: Point) -> Val:
    """Inside a vector loop each lane has its own result. Elsewhere the lanes share the work."""
    (body,) = reduction.operands
    *outer, last = reduction.loops
    f, size = point.f, point.routine.size
    shares = point.lanes == 1 and worth_vectorising(body, last, point.routine.target.lanes)
    lanes = point.routine.target.lanes if shares else 1
    count = indexing.trip_count(reduction.loops)
    block = summation.BLOCK * lanes
    is_sum = reduction.combine == Add() and reduction.dtype.is_float
    is_long = is_sum and not sizes.at_most(count, block)
    part = _Accumulator(reduction, point, lanes)
    total = Variable(f.constant(casts.register_type(reduction.dtype).times(part.width), 0))
    for row in each_point(outer, body, point, 1, within=[last]):
        settle(body, row, [last])
        if is_long:
            with f.loop(0, size(last.limit), block) as first:
                part.take_in(row, first, (first + block).min(size(last.limit)))
                part.carry_into(total)
        else:
            part.take_in(row, 0, size(last.limit))
    totals = total.get() if is_long else part.results()
    return _across_lanes(reduction, totals) if shares else totals


class _Accumulator:
    """A partial result for each lane; `lanes` of them share the reduction's last loop."""

    def __init__(self, reduction: Reduce, point: Point, lanes: int) -> None:
        self._reduction, self._lanes, dtype = reduction, lanes, reduction.dtype
        self._together = vectors_together(reduction, reduction.loops[-1]) if lanes > 1 else 1
        neutral = np.array(neutral_element(reduction.combine, dtype), dtype.numpy)
        self._neutral = casts.constant(point.f, dtype, neutral)
        self.width = max(lanes, point.lanes)
        widths = (self.width, self.width * self._together)
        self._totals = {width: Variable(self._neutral.splat(width)) for width in widths}

    def take_in(self, row: Point, start: Operand, stop: Operand) -> None:
        (body,) = self._reduction.operands
        last = self._reduction.loops[-1]
        is_dot = self._reduction.combine == Add() and isinstance(body, Apply) and body.op == Mul()
        for point in row.along(last, start, stop, self._lanes, self._together):
            total = self._totals[point.lanes]
            if is_dot:
                a, b = (evaluate(operand, point) for operand in body.operands)
                new = a.multiply_add(b, total.get())
            else:
                new = _combined(self._reduction, total.get(), evaluate(body, point))
            if self._lanes > 1 and point.mask is not None:
                new = point.mask.select(new, total.get())
            total.set(new)

    def results(self) -> Val:
        parts = [total.get() for total in self._totals.values()]
        vectors = [vector for part in parts for vector in part.pieces(self.width)]
        return reduce(partial(_combined, self._reduction), vectors)

    def carry_into(self, total: Variable) -> None:
        """Ends a block of a long sum."""
        new, rest = summation.carried(total.get(), self.results())
        total.set(new)
        for width, part in self._totals.items():
            part.set(rest if width == self.width else self._neutral)


def _combined(reduction: Reduce, a: Val, b: Val) -> Val:
    return arithmetic.apply(reduction.combine, reduction.dtype, a, b)


def _across_lanes(reduction: Reduce, totals: Val) -> Val:
    half = totals.lanes // 2
    while half:
        swapped = totals.shuffle(totals, [lane ^ half for lane in range(totals.lanes)])
        totals = _combined(reduction, totals, swapped)
        half //= 2
    return totals.lane(0)

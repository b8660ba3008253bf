"""Code generation for formulas, and for the loops of their reductions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce

import numpy as np

from tensorkiln.backends.cpu import arithmetic, casts, quantization, summation
from tensorkiln.backends.cpu.costs import interleave_factor, worth_vectorising
from tensorkiln.backends.cpu.llvm import I64, Operand, Val, Variable
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.operators.elementwise import Add, Mul
from tensorkiln.operators.reductions import neutral_element
from tensorkiln.schedule import formulas, indexing
from tensorkiln.schedule.formulas import Apply, Formula, Reduce, invariant_reductions


def evaluate(formula: Formula, point: Point) -> Val:
    if formula not in point.values:
        point.values[formula] = _value(formula, point)
    return point.values[formula]


def filled_row(routine: Routine, fill: Formula | None, nbytes: Size) -> Val:
    """Scratch memory that holds a convolution's padding: the scalar `fill`, or zeros."""
    f, row, width = routine.f, routine.scratch(nbytes), routine.target.vector_bytes
    element = f.constant(I64, 0) if fill is None else evaluate(fill, Point(routine))
    with f.loop(0, routine.size(nbytes), width) as offset:
        f.store(element.splat(width // element.type.nbytes), row + offset)
    return row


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
            special = quantization.code_for(formula, partial(evaluate, point=point))
            if special is not None:
                return special
            operands = [evaluate(operand, point) for operand in formula.operands]
            return arithmetic.apply(formula.op, formula.operands[0].dtype, *operands)
        case formulas.Select():
            return _select(formula, point)
        case formulas.RetryIfNaN():
            return _retry(formula, point)
        case formulas.Lookup():
            return _lookup(formula, point)
    assert isinstance(formula, Reduce)
    return _reduce(formula, point)


def _select(choice: formulas.Select, point: Point) -> Val:
    tests = [point.index(margin) >= 0 for margin in choice.indices]
    tests.sort(key=lambda test: (test.lanes, test.depth))
    inside = evaluate(choice.operands[0], reduce(Point.predicated, tests, point))
    holds, otherwise = reduce(Val.__and__, tests), choice.operands[1]
    return holds.select(inside, evaluate(otherwise, point.predicated(~holds)))


def _retry(retry: formulas.RetryIfNaN, point: Point) -> Val:
    first = evaluate(retry.operands[0], point)
    result, failed = Variable(first), first.is_nan()
    with point.f.when((failed if point.mask is None else failed & point.mask).any()):
        result.set(failed.select(evaluate(retry.fallback, point.at({})), first))
    return result.get()


def _lookup(lookup: formulas.Lookup, point: Point) -> Val:
    f, size = point.f, point.routine.size(lookup.symbol.limit)
    raw_index = evaluate(lookup.operands[0], point).resized(I64)
    position = (raw_index < 0).select(raw_index + size, raw_index)
    is_valid = position.compare("ult", size)
    is_invalid = ~is_valid if point.condition is None else ~is_valid & point.condition
    if point.mask is not None and (point.arbitrary_mask or raw_index.lanes > 1):
        is_invalid = is_invalid & point.mask
    with (
        f.as_early_as(is_invalid),
        f.when(is_invalid.any()),
        f.loop(0, is_invalid.lanes) as lane,
        f.when(is_invalid.lane(lane)),
    ):
        point.routine.report_bad_index(lookup.origin, raw_index.lane(lane), size)
    inner = point.predicated(is_valid).at({lookup.symbol: is_valid.select(position, 0)})
    return evaluate(lookup.operands[1], inner)


# Loops


def hoist_reductions(body: Formula, point: Point, inner_loops: Sequence[Symbol]) -> None:
    """Evaluate now the reductions that do not depend on the inner loops."""
    for reduction in invariant_reductions(body, point.symbols, inner_loops):
        evaluate(reduction, point)


def loop_nest(
    loops: Sequence[Symbol], body: Formula, point: Point, lanes: int, within: Sequence[Symbol] = ()
) -> Iterator[Point]:
    """Open nested loops, the last one vectorised. The caller will open `within` inside them."""
    if not loops:
        yield point
        return
    hoist_reductions(body, point, [*loops, *within])
    extent = point.routine.size(loops[0].limit)
    if len(loops) == 1:
        yield from point.iterate(loops[0], 0, extent, lanes, interleave_factor(body, loops[0]))
        return
    for inner in point.iterate(loops[0], 0, extent, 1):
        yield from loop_nest(loops[1:], body, inner, lanes, within)


def _reduce(reduction: Reduce, point: Point) -> Val:
    """In a vectorised loop, each lane has its own reduction. Otherwise this one is vectorised."""
    (body,) = reduction.operands
    *outer, last = reduction.loops
    f, size = point.f, point.routine.size
    is_vectorised = point.lanes == 1 and worth_vectorising(body, last, point.routine.target.lanes)
    lanes = point.routine.target.lanes if is_vectorised else 1
    count = indexing.trip_count(reduction.loops)
    block = summation.BLOCK * lanes
    is_sum = reduction.combine == Add() and reduction.dtype.is_float
    is_long = is_sum and not sizes.at_most(count, block)
    part = _PartialResults(reduction, point, lanes)
    total = Variable(f.constant(casts.register_type(reduction.dtype).times(part.width), 0))
    for row in loop_nest(outer, body, point, 1, within=[last]):
        hoist_reductions(body, row, [last])
        if is_long:
            with f.loop(0, size(last.limit), block) as first:
                part.accumulate(row, first, (first + block).min(size(last.limit)))
                part.flush_into(total)
        else:
            part.accumulate(row, 0, size(last.limit))
    totals = total.get() if is_long else part.results()
    return _horizontal_reduce(reduction, totals) if is_vectorised else totals


class _PartialResults:
    """The accumulators of a reduction whose last loop runs `lanes` iterations at a time."""

    def __init__(self, reduction: Reduce, point: Point, lanes: int) -> None:
        self._reduction, self._lanes, dtype = reduction, lanes, reduction.dtype
        self._interleave = interleave_factor(reduction, reduction.loops[-1]) if lanes > 1 else 1
        neutral = np.array(neutral_element(reduction.combine, dtype), dtype.numpy)
        self._neutral = casts.constant(point.f, dtype, neutral)
        self.width = max(lanes, point.lanes)
        widths = (self.width, self.width * self._interleave)
        self._totals = {width: Variable(self._neutral.splat(width)) for width in widths}

    def accumulate(self, row: Point, start: Operand, stop: Operand) -> None:
        (body,) = self._reduction.operands
        last = self._reduction.loops[-1]
        is_dot = self._reduction.combine == Add() and isinstance(body, Apply) and body.op == Mul()
        for point in row.iterate(last, start, stop, self._lanes, self._interleave):
            total = self._totals[point.lanes]
            if is_dot:
                a, b = (evaluate(operand, point) for operand in body.operands)
                new = a.multiply_add(b, total.get())
            else:
                new = _combine(self._reduction, total.get(), evaluate(body, point))
            if self._lanes > 1 and point.mask is not None:
                new = point.mask.select(new, total.get())
            total.set(new)

    def results(self) -> Val:
        parts = [total.get() for total in self._totals.values()]
        vectors = [vector for part in parts for vector in part.pieces(self.width)]
        return reduce(partial(_combine, self._reduction), vectors)

    def flush_into(self, total: Variable) -> None:
        """End a block of a compensated sum."""
        new, error = summation.compensated_add(total.get(), self.results())
        total.set(new)
        for width, part in self._totals.items():
            part.set(error if width == self.width else self._neutral)


def _combine(reduction: Reduce, a: Val, b: Val) -> Val:
    return arithmetic.apply(reduction.combine, reduction.dtype, a, b)


def _horizontal_reduce(reduction: Reduce, totals: Val) -> Val:
    half = totals.lanes // 2
    while half:
        swapped = totals.shuffle(totals, [lane ^ half for lane in range(totals.lanes)])
        totals = _combine(reduction, totals, swapped)
        half //= 2
    return totals.lane(0)

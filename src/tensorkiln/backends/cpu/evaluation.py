"""Writing the code for a formula at a point."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from tensorkiln.backends.cpu import arithmetic, casts
from tensorkiln.backends.cpu.costs import worth_vectorising
from tensorkiln.backends.cpu.llvm import F64, I64, Val, Variable
from tensorkiln.backends.cpu.points import Point
from tensorkiln.graph import Symbol, sizes
from tensorkiln.operators.elementwise import Add, Mul
from tensorkiln.operators.reductions import neutral_element
from tensorkiln.schedule import formulas
from tensorkiln.schedule.formulas import Formula, Reduce, dependencies
from tensorkiln.tensor.dtypes import DType

_LONGEST_SINGLE_SUM = 2048  # additions into one float32, after which it moves to a float64


def evaluate(formula: Formula, point: Point) -> Val:
    if formula not in point.known:
        point.known[formula] = _value(formula, point)
    return point.known[formula]


def _value(formula: Formula, point: Point) -> Val:
    match formula:
        case formulas.Constant():
            return casts.constant(point.f, formula.dtype, formula.value)
        case formulas.Position():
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
        case formulas.Choose():
            return _chosen(formula, point)
        case formulas.Lookup():
            return _looked_up(formula, point)
    assert isinstance(formula, Reduce)
    return _reduced(formula, point)


def _chosen(choice: formulas.Choose, point: Point) -> Val:
    tests = [point.index(margin) >= 0 for margin in choice.indices]
    tests.sort(key=lambda test: (test.lanes, test.depth))
    inside = evaluate(choice.operands[0], reduce(Point.given, tests, point))
    holds, otherwise = reduce(Val.__and__, tests), choice.operands[1]
    return holds.select(inside, evaluate(otherwise, point.given(~holds)))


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
    needs = dependencies([body])
    unbound = {symbol for part in needs for symbol in part.binds}.union(inner_loops)
    unbound -= point.symbols.keys()
    for part, symbols in needs.items():
        if isinstance(part, Reduce) and symbols.isdisjoint(unbound):
            evaluate(part, point)


def each_point(
    loops: Sequence[Symbol], body: Formula, point: Point, lanes: int, within: Sequence[Symbol] = ()
) -> Iterator[Point]:
    """Nested loops, of which the last takes `lanes` points at a time. The caller adds `within`."""
    if not loops:
        yield point
        return
    settle(body, point, [*loops, *within])
    extent = point.routine.size(loops[0].limit)
    for inner in point.along(loops[0], 0, extent, lanes if len(loops) == 1 else 1):
        yield from each_point(loops[1:], body, inner, lanes, within)


def _reduced(reduction: Reduce, point: Point) -> Val:
    """Inside a vector loop each lane has its own result. Elsewhere the lanes share the work."""
    (body,), last = reduction.operands, reduction.loops[-1]
    shares = point.lanes == 1 and worth_vectorising(body, last, point.routine.target.lanes)
    lanes = point.routine.target.lanes if shares else 1
    neutral = np.array(neutral_element(reduction.combine, reduction.dtype), reduction.dtype.numpy)
    start = casts.constant(point.f, reduction.dtype, neutral).splat(max(lanes, point.lanes))
    count = sizes.product(loop.limit for loop in reduction.loops)
    is_sum = (reduction.combine, reduction.dtype) == (Add(), DType.float32)
    if is_sum and not sizes.at_most(count, _LONGEST_SINGLE_SUM * lanes):
        totals = _long_sum(reduction, point, start, lanes)
    else:
        total = Variable(start)
        for inner in each_point(reduction.loops, body, point, lanes):
            _accumulate(reduction, total, inner, shares)
        totals = total.get()
    return _across_lanes(reduction, totals) if shares else totals


def _long_sum(reduction: Reduce, point: Point, start: Val, lanes: int) -> Val:
    (body,), (*outer, last) = reduction.operands, reduction.loops
    f, block = point.f, _LONGEST_SINGLE_SUM * lanes
    extent, wide = point.routine.size(last.limit), Variable(start.convert("fpext", F64))
    for row in each_point(outer, body, point, 1, within=[last]):
        settle(body, row, [last])
        with f.loop(0, extent, block) as first:
            total = Variable(start)
            for inner in row.along(last, first, (first + block).min(extent), lanes):
                _accumulate(reduction, total, inner, lanes > 1)
            wide.set(wide.get() + total.get().convert("fpext", F64))
    return wide.get().convert("fptrunc", start.type)


def _accumulate(reduction: Reduce, total: Variable, point: Point, shared: bool) -> None:
    (body,), old = reduction.operands, total.get()
    if reduction.combine == Add() and isinstance(body, formulas.Apply) and body.op == Mul():
        a, b = (evaluate(operand, point) for operand in body.operands)
        new = a.multiply_add(b, old)
    else:
        new = arithmetic.apply(reduction.combine, reduction.dtype, old, evaluate(body, point))
    total.set(point.mask.select(new, old) if shared and point.mask is not None else new)


def _across_lanes(reduction: Reduce, totals: Val) -> Val:
    half = totals.lanes // 2
    while half:
        swapped = totals.shuffle(totals, [lane ^ half for lane in range(totals.lanes)])
        totals = arithmetic.apply(reduction.combine, reduction.dtype, totals, swapped)
        half //= 2
    return totals.lane(0)

"""Generates the code by which one work item evaluates a formula at a point of the loop nest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.backends.gpu.kernels import arithmetic
from tensorkiln.backends.gpu.kernels.arithmetic import literal, type_of
from tensorkiln.backends.gpu.kernels.points import Point
from tensorkiln.backends.gpu.kernels.routine import Routine
from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.operators.elementwise import Add, Mul
from tensorkiln.operators.reductions import neutral_element
from tensorkiln.schedule import formulas, indexing
from tensorkiln.schedule.formulas import Apply, Formula, Reduce, invariant_reductions
from tensorkiln.tensor.dtypes import DType

_BLOCK = 256  # additions in each block of a long sum


def evaluate(formula: Formula, point: Point) -> str:
    """Emit the formula's code. Returns the variable or the literal that holds its value."""
    if formula not in point.known:
        point.known[formula] = _value(formula, point)
    return point.known[formula]


def _value(formula: Formula, point: Point) -> str:
    routine, type = point.routine, type_of(formula.dtype)
    match formula:
        case formulas.Constant():
            return literal(formula.dtype, formula.value)
        case formulas.IndexValue(indices=(size,)) if point.is_invariant(size):
            return routine.parameter(size)
        case formulas.IndexValue(indices=(size,)):
            return routine.let(type, point.index(size))
        case formulas.Load():
            element = _element(formula, point)
            return routine.let(type, f"{element} != 0" if formula.dtype is DType.bool else element)
        case formulas.Store():
            value = evaluate(formula.operands[0], point)
            routine.write(f"{_element(formula, point)} = {value};")
            return value
        case formulas.Apply():
            operands = [evaluate(operand, point) for operand in formula.operands]
            dtype = formula.operands[0].dtype
            return routine.let(type, arithmetic.apply(formula.op, dtype, *operands))
        case formulas.Select():
            return _chosen(formula, point)
        case formulas.RetryIfNaN():
            return _retried(formula, point)
        case formulas.Lookup():
            return _looked_up(formula, point)
    assert isinstance(formula, Reduce)
    return reduced(formula, point, each_point(formula.loops, formula.operands[0], point))


def _element(access: formulas.Access, point: Point) -> str:
    elements = point.routine.elements(access.buffer, type_of(access.dtype))
    return f"{elements}[{point.index(access.offset)}]"


def _chosen(choice: formulas.Select, point: Point) -> str:
    routine = point.routine
    result = routine.let(type_of(choice.dtype), "0")
    headings = (f"if ({point.all_hold(choice.indices)})", "else")
    for heading, operand in zip(headings, choice.operands, strict=True):
        with routine.block(heading):
            routine.write(f"{result} = {evaluate(operand, point.nested())};")
    return result


def _retried(retry: formulas.RetryIfNaN, point: Point) -> str:
    routine = point.routine
    result = routine.let(type_of(retry.dtype), evaluate(retry.operands[0], point))
    with routine.block(f"if ({result} != {result})"):
        routine.write(f"{result} = {evaluate(retry.fallback, point.nested())};")
    return result


def _looked_up(lookup: formulas.Lookup, point: Point) -> str:
    routine, size = point.routine, point.index(lookup.symbol.limit)
    given = routine.let("i64", evaluate(lookup.operands[0], point))
    position = routine.let("i64", f"{given} < 0 ? {given} + {size} : {given}")
    result = routine.let(type_of(lookup.dtype), "0")
    with routine.block(f"if ((u64){position} < (u64){size})"):
        inner = point.at({lookup.symbol: routine.let("Index", position, "p")})
        routine.write(f"{result} = {evaluate(lookup.operands[1], inner)};")
    with routine.block("else"):
        routine.report(lookup.origin, given, size)
    return result


# Loops


def each_point(loops: Sequence[Symbol], body: Formula, point: Point) -> Iterator[Point]:
    """Nested loops. A reduction is hoisted out of the loops that it does not depend on."""
    if not loops:
        yield point
        return
    for reduction in invariant_reductions(body, point.symbols.keys() - set(loops), loops):
        evaluate(reduction, point)
    with point.routine.loop(0, point.index(loops[0].limit)) as counter:
        yield from each_point(loops[1:], body, point.at({loops[0]: counter}))


def reduced(reduction: Reduce, point: Point, points: Iterator[Point]) -> str:
    """Emit a reduction over `points`, a generator that emits the loops around each point."""
    routine = point.routine
    dtype = reduction.dtype
    (body,) = reduction.operands
    total = routine.let(type_of(dtype), literal(dtype, neutral_element(reduction.combine, dtype)))
    is_sum = reduction.combine == Add()
    blocks = BlockedSums(
        routine, dtype, [total], indexing.trip_count(reduction.loops) if is_sum else 0
    )
    for inner in points:
        if is_sum and isinstance(body, Apply) and body.op == Mul():
            a, b = (evaluate(operand, inner) for operand in body.operands)
            routine.write(f"{total} = {arithmetic.multiply_add(dtype, a, b, total)};")
        else:
            routine.write(f"{total} = {combined(reduction, total, evaluate(body, inner))};")
        blocks.count(1)
    blocks.finish()
    return total


def combined(reduction: Reduce, a: str, b: str) -> str:
    return arithmetic.apply(reduction.combine, reduction.dtype, a, b)


class BlockedSums:
    """Blocked, compensated sums of at most `length` terms each, as on the cpu back end.

    The caller adds the terms to the `parts`.
    """

    def __init__(self, routine: Routine, dtype: DType, parts: Sequence[str], length: Size) -> None:
        self._routine, self._type, self._parts = routine, type_of(dtype), parts
        is_long = dtype.is_float and not sizes.at_most(length, _BLOCK)
        self._totals = [routine.let(self._type, "0", "total") for _ in parts if is_long]
        self._added = routine.let("u32", "0", "added") if is_long else None

    def count(self, terms: int) -> None:
        """Note that each part got `terms` more, a power of two, and flush a full block."""
        if self._added is None:
            return
        routine = self._routine
        with routine.block(f"if (({self._added} += {terms}) % {_BLOCK} == 0)"):
            for total, part in zip(self._totals, self._parts, strict=True):
                new = routine.let(self._type, f"{total} + {part}")
                routine.write(f"{part} = isfinite({new}) ? {total} - {new} + {part} : 0;")
                routine.write(f"{total} = {new};")

    def finish(self) -> None:
        """Leaves the whole sums in the parts."""
        for total, part in zip(self._totals, self._parts, strict=False):
            self._routine.write(f"{part} += {total};")

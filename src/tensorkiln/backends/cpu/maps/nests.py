"""The plain form of a map kernel: a nest of loops, whose last one is vectorised."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.backends.cpu import casts, costs
from tensorkiln.backends.cpu.formulas import evaluate, loop_nest
from tensorkiln.backends.cpu.llvm import I1, Operand, Val, Variable, interleaved
from tensorkiln.backends.cpu.maps.borders import margins_in, versions
from tensorkiln.backends.cpu.maps.rows import RowPasses, has_row_passes
from tensorkiln.backends.cpu.maps.strides import ShufflingPoint
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.runtime.target import Target
from tensorkiln.schedule import indexing
from tensorkiln.schedule.formulas import (
    Access,
    Formula,
    Load,
    Reduce,
    Store,
    copy_formula,
    dependencies,
    postorder,
)
from tensorkiln.schedule.kernels import Map, loads_in

_SHORT_ROW = 512  # elements; a longer row may be shared between threads


class MapWriter:
    """Tasks divide `units`: the iterations of the outer loops, which may be vectorised."""

    def __init__(self, routine: Routine, kernel: Map) -> None:
        self._routine = routine
        self._body = copy_formula(kernel.body)
        loops, lanes = kernel.loops, _lanes_for(kernel, routine.target)
        self._lanes = lanes if _is_vectorised(kernel, lanes) else 1
        split = _outer_loops(kernel)
        self._outer, self._inner = loops[:split], loops[split:]
        is_outer_vectorised = bool(self._outer) and not self._inner and self._lanes > 1
        self._interleave = (
            costs.interleave_factor(kernel.body, loops[-1]) if is_outer_vectorised else 1
        )
        self._step = self._lanes * self._interleave if is_outer_vectorised else 1
        self.work = costs.trip_count(kernel.body, kernel.loops) * costs.cycles(kernel.body) // lanes
        is_nonempty = sizes.minimum(indexing.trip_count(self._inner), 1)
        self.units = sizes.product(self._extents) * is_nonempty
        routine.mutable.update(kernel.writes)
        self._previous = _previous_result(self._body, self._inner) if kernel.ordered else None
        has_passes = has_row_passes(self._body, self._inner)
        self._passes = RowPasses(routine, self._body, self._inner) if has_passes else None

    @property
    def _extents(self) -> list[Size]:
        extents = [loop.limit for loop in self._outer]
        return extents[:-1] + [sizes.ceildiv(extent, self._step) for extent in extents[-1:]]

    def write(self, first: Val, last: Val) -> None:
        routine, origin = self._routine, ShufflingPoint(self._routine)
        if not self._outer:
            self._write_row(origin)
            return
        *leading, loop = self._outer
        extents = list(map(routine.size, self._extents))
        for coordinates, start, stop in row_ranges(first, last, extents):
            point = origin.at(dict(zip(leading, coordinates, strict=True)))
            if not self._inner:
                end = (stop * self._step).min(routine.size(loop.limit))
                self._write_range(point, loop, start * self._step, end)
            elif self._passes:
                for row in self._passes.rows(point, loop, start, stop):
                    self._write_row(row)
            else:
                for row in point.iterate(loop, start, stop, 1):
                    self._write_row(row)

    def _write_range(self, point: Point, loop: Symbol, start: Val, stop: Val) -> None:
        if _is_long_copy(self._body, loop):
            _copy(self._body, point.at({loop: start}), stop - start)
            return
        for body in versions(self._body, point, [loop]):
            for inner in point.iterate(loop, start, stop, self._lanes, self._interleave):
                _evaluate_body(body, inner)

    def _write_row(self, row: Point) -> None:
        if self._previous:
            self._scan(row, self._previous)
            return
        for body in versions(self._body, row, self._inner):
            for point in self._row_points(body, row.at({})):
                _evaluate_body(body, point)

    def _row_points(self, body: Formula, row: Point) -> Iterator[Point]:
        """A padded row of a vector or two is written out, which makes its masks constants."""
        lanes, length = self._lanes, indexing.trip_count(self._inner)
        is_short = len(self._inner) == 1 and lanes > 1 and length in range(2 * lanes + 1)
        has_reductions = any(isinstance(it, Reduce) for it in postorder([body]))
        if not is_short or not margins_in(body) or has_reductions:
            yield from loop_nest(self._inner, body, row, lanes)
            return
        (stop,) = sizes.fixed([length])
        for start in range(0, stop, lanes):
            point = row.vector(self._inner[0], row.f.integer(start), lanes)
            yield point if start + lanes <= stop else point.masked_to(row.f.integer(stop))

    def _scan(self, row: Point, previous: Load) -> None:
        """The running total stays in a register, rather than wait for its own store."""
        total = Variable(row.f.constant(casts.register_type(previous.dtype), 0))
        for point in loop_nest(self._inner, self._body, row, 1):
            point.values[previous] = total.get()
            total.set(evaluate(self._body, point))


def _is_vectorised(kernel: Map, lanes: int) -> bool:
    if not kernel.loops or (last := kernel.loops[-1]) in kernel.ordered:
        return False
    if kernel.ordered and sizes.at_most(last.limit, costs.FEW_CHANNELS):
        return False  # a load cannot take its value from a masked store that is under way
    return costs.worth_vectorising(kernel.body, last, lanes)


def _outer_loops(kernel: Map) -> int:
    """How many loops the tasks divide. A row that shares a reduction stays in one task."""
    loops = kernel.loops
    if kernel.ordered:
        return loops.index(kernel.ordered[0])
    if ranks := row_ranks(kernel):
        return len(loops) - max(ranks)
    if len(loops) > 1 and sizes.at_most(costs.trip_count(kernel.body, loops[-1:]), _SHORT_ROW):
        return len(loops) - 1
    return len(loops)


def _previous_result(body: Formula, row: Sequence[Symbol]) -> Load | None:
    """In a scan along the row, the load of what the iteration before has stored."""
    if len(row) != 1 or not isinstance(body, Store):
        return None
    place = (body.buffer, sizes.substitute(body.offset, {row[0]: row[0] - 1}))
    return next((it for it in loads_in(body) if (it.buffer, it.offset) == place), None)


def _is_long_copy(body: Formula, loop: Symbol) -> bool:
    """The C library aligns its stores, and does not read the lines that it will overwrite."""
    is_copy = isinstance(body, Store) and [type(it) for it in body.operands] == [Load]
    if not is_copy or sizes.at_most(loop.limit, _SHORT_ROW):
        return False
    return set(costs.lane_strides(body, loop).values()) == {1}


def _copy(store: Formula, point: Point, count: Val) -> None:
    source, target = (point.address(it) for it in postorder([store]) if isinstance(it, Access))
    nbytes, is_volatile = count * store.dtype.itemsize, point.f.constant(I1, 0)
    point.f.invoke("llvm.memmove.p0.p0.i64", target, source, nbytes, is_volatile)


def _evaluate_body(body: Formula, point: Point) -> None:
    """A Store of several operands is that of an unrolled loop over channels."""
    if not isinstance(body, Store) or len(body.operands) == 1:
        evaluate(body, point)
        return
    values = [casts.to_memory(evaluate(it, point)).splat(point.lanes) for it in body.operands]
    element = casts.memory_type(body.dtype)
    if point.lanes == 1:
        for number, value in enumerate(values):
            point.f.store(value, point.address(body).offset(element, number))
        return
    mask = None if point.mask is None else interleaved([point.mask] * len(values))
    point.f.store(interleaved(values), point.address(body), mask)


def _lanes_for(kernel: Map, target: Target) -> int:
    """More than for float32, if a kernel only streams narrower elements in whole vectors."""
    if not kernel.loops or row_ranks(kernel) or costs.non_contiguous(kernel.body, kernel.loops[-1]):
        return target.lanes
    lanes = target.vector_bytes // max(it.dtype.itemsize for it in postorder([kernel.body]))
    extent = kernel.loops[-1].limit
    masks_bytes = target.has_avx512 and not sizes.at_most(extent, lanes)
    while lanes > target.lanes and extent % lanes != 0 and not masks_bytes:
        lanes //= 2
    return max(lanes, target.lanes)


def row_ranges(
    first: Val, last: Val, extents: Sequence[Val]
) -> Iterator[tuple[list[Val], Val, Val]]:
    """Loop over a range of a flattened loop nest, as outer indices and a range of the last loop."""
    for coordinates, _, start, stop in _rows(first, last, extents):
        yield coordinates, start, stop


def _rows(
    first: Val, last: Val, extents: Sequence[Val]
) -> Iterator[tuple[list[Val], Operand, Val, Val]]:
    """Also gives the flat position of each row. A task divides only once for each loop."""
    *outer, length = extents
    if not outer:
        yield [], 0, first, last
        return
    rows = first // length, (last + length - 1) // length
    for coordinates, base, start, stop in _rows(*rows, outer):
        with first.function.loop(start, stop) as index:
            flat = (index + base) * length
            yield [*coordinates, index], flat, (first - flat).max(0), (last - flat).min(length)


def row_ranks(kernel: Map) -> list[int]:
    """For each reduction that is hoisted out of the innermost loops, how many those are."""

    def unused(symbols: frozenset[Symbol]) -> int:
        used = [number + 1 for number, loop in enumerate(kernel.loops) if loop in symbols]
        return len(kernel.loops) - max(used, default=0)

    needs = dependencies([kernel.body])
    return [count for it in needs if isinstance(it, Reduce) and (count := unused(needs[it]))]

"""Map kernels: elementwise work, copies, pooling, and row kernels such as softmax and the norms."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.formulas import each_point, evaluate
from tensorkiln.backends.cpu.llvm import Val
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, Symbol, TensorType, sizes
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer, ravel_index
from tensorkiln.schedule.formulas import (
    Formula,
    Load,
    Reduce,
    Select,
    Store,
    copy_formula,
    dependencies,
)
from tensorkiln.schedule.kernels import Map

_SHORT_ROW = 512  # elements; a longer row may be shared between threads

_WORTH_KEEPING = 8  # cycles


def write_map(routine: Routine, kernel: Map) -> Launch:
    writer = MapWriter(routine, kernel)
    first, last, tasks = routine.share(writer.units, writer.work)
    writer.write(first, last)
    return routine.launch(writer.kind, tasks, writer.work)


class MapWriter:
    """A unit of work is a round of the outer loops, or a few vectors where there are no others."""

    def __init__(self, routine: Routine, kernel: Map) -> None:
        self._routine = routine
        self._body = copy_formula(kernel.body)
        loops = kernel.loops
        lanes = routine.target.lanes
        is_free = bool(loops) and loops[-1] not in kernel.ordered
        is_vectorised = is_free and costs.worth_vectorising(kernel.body, loops[-1], lanes)
        self._lanes = lanes if is_vectorised else 1
        split = 0 if kernel.ordered else self._outer_loops(kernel)
        self._outer, self._inner = loops[:split], loops[split:]
        is_across = bool(self._outer) and not self._inner and self._lanes > 1
        self._together = costs.vectors_together(kernel.body, loops[-1]) if is_across else 1
        self._step = self._lanes * self._together if is_across else 1
        self.kind = "rows" if _row_lengths(kernel) else "map"
        self.work = costs.rounds(kernel.body, loops) * costs.cycles(kernel.body) // lanes
        is_filled = sizes.minimum(indexing.trip_count(self._inner), 1)
        self.units = sizes.product(self._extents) * is_filled
        routine.changing.update(kernel.writes)
        stash_shared_work(routine, self._body, self._inner)

    @property
    def _extents(self) -> list[Size]:
        extents = [loop.limit for loop in self._outer]
        return extents[:-1] + [sizes.ceildiv(extent, self._step) for extent in extents[-1:]]

    @staticmethod
    def _outer_loops(kernel: Map) -> int:
        loops = kernel.loops
        if lengths := _row_lengths(kernel):
            return len(loops) - max(lengths)
        if len(loops) > 1 and sizes.at_most(costs.rounds(kernel.body, loops[-1:]), _SHORT_ROW):
            return len(loops) - 1
        return len(loops)

    def write(self, first: Val, last: Val) -> None:
        for row in self._outer_points(first, last):
            for point in each_point(self._inner, self._body, row, self._lanes):
                evaluate(self._body, point)

    def _outer_points(self, first: Val, last: Val) -> Iterator[Point]:
        routine, origin = self._routine, Point(self._routine)
        if not self._outer:
            yield origin
            return
        *leading, loop = self._outer
        extents = list(map(routine.size, self._extents))
        for places, start, stop in runs(first, last, extents):
            point = origin.at(dict(zip(leading, places, strict=True)))
            end = (stop * self._step).min(routine.size(loop.limit))
            lanes = self._step // self._together
            yield from point.along(loop, start * self._step, end, lanes, self._together)


def runs(first: Val, last: Val, extents: Sequence[Val]) -> Iterator[tuple[list[Val], Val, Val]]:
    """Walk a range of a nest's rounds: places in the outer loops, and a range of the last."""
    if len(extents) == 1:
        yield [], first, last
        return
    f, length = first.function, extents[-1]
    with f.loop(first // length, (last + length - 1) // length) as row:
        places, rest = [], row
        for extent in reversed(extents[1:-1]):
            places.append(rest % extent)
            rest = rest // extent
        start = row * length
        yield [rest, *reversed(places)], (first - start).max(0), (last - start).min(length)


def _row_lengths(kernel: Map) -> list[int]:
    """For each reduction that a row shares, how many of the innermost loops make up that row."""

    def unused(symbols: frozenset[Symbol]) -> int:
        used = [number + 1 for number, loop in enumerate(kernel.loops) if loop in symbols]
        return len(kernel.loops) - max(used, default=0)

    needs = dependencies([kernel.body])
    return [count for it in needs if isinstance(it, Reduce) and (count := unused(needs[it]))]


def stash_shared_work(routine: Routine, body: Formula, row: Sequence[Symbol]) -> None:
    """Edits the formula: the first pass stores such parts in scratch memory; others load them."""
    needs = dependencies([body])
    reductions = [part for part in needs if isinstance(part, Reduce)]
    if any(isinstance(part, Select) for part in needs) or any(it.loops != row for it in reductions):
        return
    passes = [costs.one_pass(root) for root in (*reductions, body)]
    readers = Counter(part for parts in passes for part in parts)
    stashes: dict[Formula, tuple[int, Store, Load]] = {}
    for number, parts in enumerate(passes):
        for part in (it for it in parts if readers[it] == 1):
            for port, operand in enumerate(part.operands):
                is_shared = readers[operand] > 1 and not needs[operand].isdisjoint(row)
                if is_shared and _own_cycles(operand) >= _WORTH_KEEPING:
                    if operand not in stashes:
                        stashes[operand] = (number, *_stash(routine, operand, row))
                    first, store, load = stashes[operand]
                    part.operands[port] = store if number == first else load


def _own_cycles(formula: Formula) -> int:
    return sum(map(costs.own_cycles, costs.one_pass(formula)))


def _stash(routine: Routine, formula: Formula, row: Sequence[Symbol]) -> tuple[Store, Load]:
    shape = tuple(loop.limit for loop in row)
    buffer = Buffer(TensorType(formula.dtype, shape))
    indices = (ravel_index(row, shape),)
    routine.private[buffer] = routine.scratch(buffer.type.nbytes)
    routine.changing.add(buffer)
    store = Store(formula.dtype, buffer, operands=[formula], indices=indices)
    return store, Load(formula.dtype, buffer, indices=indices)

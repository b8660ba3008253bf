"""Map kernels: elementwise work, copies, pooling, and row kernels such as softmax and the norms."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.formulas import evaluate, loop_nest
from tensorkiln.backends.cpu.llvm import Val, interleaved
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, Symbol, TensorType, sizes
from tensorkiln.runtime.assembler import Launch
from tensorkiln.runtime.target import Target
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
    postorder,
)
from tensorkiln.schedule.kernels import Map
from tensorkiln.tensor.dtypes import DType

_SHORT_ROW = 512  # elements; a longer row may be shared between threads
_FEW_CHANNELS = 4
_WORTH_CACHING = 8  # cycles


def write_map(routine: Routine, kernel: Map) -> Launch:
    writer = MapWriter(routine, kernel)
    first, last, tasks = routine.split_by_work(writer.units, writer.work)
    writer.write(first, last)
    return routine.launch(writer.kind, tasks, writer.work)


class MapWriter:
    """Tasks divide `units`: the iterations of the outer loops, which may be vectorised."""

    def __init__(self, routine: Routine, kernel: Map) -> None:
        self._routine = routine
        self._body = copy_formula(kernel.body)
        self._channel = _interleaved_loop(kernel)
        loops = kernel.loops[:-1] if self._channel else kernel.loops
        lanes = _lanes_for(kernel, routine.target)
        is_parallel = bool(loops) and loops[-1] not in kernel.ordered
        is_vectorised = is_parallel and (
            self._channel is not None or costs.worth_vectorising(kernel.body, loops[-1], lanes)
        )
        self._lanes = lanes if is_vectorised else 1
        split = 0 if kernel.ordered else self._outer_loops(kernel, loops)
        self._outer, self._inner = loops[:split], loops[split:]
        is_outer_vectorised = bool(self._outer) and not self._inner and self._lanes > 1
        self._interleave = (
            costs.interleave_factor(kernel.body, loops[-1]) if is_outer_vectorised else 1
        )
        self._step = self._lanes * self._interleave if is_outer_vectorised else 1
        self.kind = "rows" if _row_ranks(kernel) else "map"
        self.work = costs.trip_count(kernel.body, kernel.loops) * costs.cycles(kernel.body) // lanes
        is_nonempty = sizes.minimum(indexing.trip_count(self._inner), 1)
        self.units = sizes.product(self._extents) * is_nonempty
        routine.mutable.update(kernel.writes)
        _cache_common_subexpressions(routine, self._body, self._inner)

    @property
    def _extents(self) -> list[Size]:
        extents = [loop.limit for loop in self._outer]
        return extents[:-1] + [sizes.ceildiv(extent, self._step) for extent in extents[-1:]]

    @staticmethod
    def _outer_loops(kernel: Map, loops: tuple[Symbol, ...]) -> int:
        """How many loops the tasks divide. A row that shares a reduction stays in one task."""
        if ranks := _row_ranks(kernel):
            return len(loops) - max(ranks)
        if len(loops) > 1 and sizes.at_most(costs.trip_count(kernel.body, loops[-1:]), _SHORT_ROW):
            return len(loops) - 1
        return len(loops)

    def write(self, first: Val, last: Val) -> None:
        for row in self._outer_points(first, last):
            for point in loop_nest(self._inner, self._body, row, self._lanes):
                if self._channel is None:
                    evaluate(self._body, point)
                else:
                    self._store_interleaved(point, self._channel)

    def _store_interleaved(self, point: Point, channel: Symbol) -> None:
        assert isinstance(self._body, Store)
        f, (operand,), (count,) = point.f, self._body.operands, sizes.fixed([channel.limit])
        points = [point.at({channel: f.integer(number)}) for number in range(count)]
        values = interleaved([evaluate(operand, it).splat(point.lanes) for it in points])
        mask = None if point.mask is None else interleaved([point.mask] * count)
        f.store(values, points[0].address(self._body), mask)

    def _outer_points(self, first: Val, last: Val) -> Iterator[Point]:
        routine, origin = self._routine, Point(self._routine)
        if not self._outer:
            yield origin
            return
        *leading, loop = self._outer
        extents = list(map(routine.size, self._extents))
        for coordinates, start, stop in row_ranges(first, last, extents):
            point = origin.at(dict(zip(leading, coordinates, strict=True)))
            end = (stop * self._step).min(routine.size(loop.limit))
            lanes = self._step // self._interleave
            yield from point.iterate(loop, start * self._step, end, lanes, self._interleave)


def _interleaved_loop(kernel: Map) -> Symbol | None:
    """A last loop of a few channels that are read from separate planes, as an image's colours are.

    It is unrolled, the loop before it is vectorised, and the vectors are interleaved to be stored.
    """
    store = kernel.body
    if len(kernel.loops) < 2 or kernel.ordered or not isinstance(store, Store):
        return None
    *_, pixel, channel = kernel.loops
    if channel.limit not in range(2, _FEW_CHANNELS + 1) or store.dtype is DType.bool:
        return None
    (operand,) = store.operands
    strides = [indexing.stride_along(store.offset, it) for it in (pixel, channel)]
    if strides != [channel.limit, 1] or any(isinstance(it, Reduce) for it in postorder([operand])):
        return None
    is_planar = costs.non_contiguous(operand, channel) and not costs.non_contiguous(operand, pixel)
    return channel if is_planar else None


def _lanes_for(kernel: Map, target: Target) -> int:
    """More than for float32, if a kernel only streams narrower elements in whole vectors."""
    if (
        not kernel.loops
        or _row_ranks(kernel)
        or costs.non_contiguous(kernel.body, kernel.loops[-1])
    ):
        return target.lanes
    lanes = target.vector_bytes // max(it.dtype.itemsize for it in postorder([kernel.body]))
    while lanes > target.lanes and kernel.loops[-1].limit % lanes != 0:
        lanes //= 2
    return max(lanes, target.lanes)


def row_ranges(
    first: Val, last: Val, extents: Sequence[Val]
) -> Iterator[tuple[list[Val], Val, Val]]:
    """Loop over a range of a flattened loop nest, as outer indices and a range of the last loop."""
    if len(extents) == 1:
        yield [], first, last
        return
    f, length = first.function, extents[-1]
    with f.loop(first // length, (last + length - 1) // length) as row:
        coordinates, rest = [], row
        for extent in reversed(extents[1:-1]):
            coordinates.append(rest % extent)
            rest = rest // extent
        start = row * length
        yield [rest, *reversed(coordinates)], (first - start).max(0), (last - start).min(length)


def _row_ranks(kernel: Map) -> list[int]:
    """For each reduction that is hoisted out of the innermost loops, how many those are."""

    def unused(symbols: frozenset[Symbol]) -> int:
        used = [number + 1 for number, loop in enumerate(kernel.loops) if loop in symbols]
        return len(kernel.loops) - max(used, default=0)

    needs = dependencies([kernel.body])
    return [count for it in needs if isinstance(it, Reduce) and (count := unused(needs[it]))]


def _cache_common_subexpressions(routine: Routine, body: Formula, row: Sequence[Symbol]) -> None:
    """Edit the formula so that costly values, such as a softmax's exponentials, are computed once.

    The first pass over the row stores them in scratch memory, and later passes load them.
    """
    needs = dependencies([body])
    reductions = [part for part in needs if isinstance(part, Reduce)]
    if any(isinstance(part, Select) for part in needs) or any(it.loops != row for it in reductions):
        return
    passes = [costs.same_loop(root) for root in (*reductions, body)]
    readers = Counter(part for parts in passes for part in parts)
    cached: dict[Formula, tuple[int, Store, Load]] = {}
    for number, parts in enumerate(passes):
        for part in (it for it in parts if readers[it] == 1):
            for port, operand in enumerate(part.operands):
                is_shared = readers[operand] > 1 and not needs[operand].isdisjoint(row)
                if is_shared and costs.loop_cycles(operand) >= _WORTH_CACHING:
                    if operand not in cached:
                        cached[operand] = (number, *_row_buffer(routine, operand, row))
                    first, store, load = cached[operand]
                    part.operands[port] = store if number == first else load


def _row_buffer(routine: Routine, formula: Formula, row: Sequence[Symbol]) -> tuple[Store, Load]:
    shape = tuple(loop.limit for loop in row)
    buffer = Buffer(TensorType(formula.dtype, shape))
    indices = (ravel_index(row, shape),)
    routine.thread_local[buffer] = routine.scratch(buffer.type.nbytes)
    routine.mutable.add(buffer)
    store = Store(formula.dtype, buffer, operands=[formula], indices=indices)
    return store, Load(formula.dtype, buffer, indices=indices)

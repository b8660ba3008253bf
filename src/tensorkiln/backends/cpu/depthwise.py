"""Depthwise convolution, vectorised over channels. Neighbouring outputs share their loads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce

from tensorkiln.backends.cpu import casts, costs, summation
from tensorkiln.backends.cpu.formulas import evaluate, filled_row
from tensorkiln.backends.cpu.llvm import PTR, Val, Variable
from tensorkiln.backends.cpu.maps import row_ranges
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, sizes
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import unravel_index
from tensorkiln.schedule.formulas import Accumulator, postorder
from tensorkiln.schedule.kernels import Stencil

_MAX_UNROLLED_TAPS = 16


def write_depthwise(routine: Routine, kernel: Stencil) -> Launch:
    writer = _DepthwiseWriter(routine, kernel)
    *leading, position, _ = kernel.loops
    extents = [*(loop.limit for loop in leading), sizes.ceildiv(position.limit, writer.length)]
    vectors = indexing.trip_count(kernel.loops) // routine.target.lanes
    work = vectors * (kernel.tap.limit + costs.cycles(kernel.body))
    first, last, tasks = routine.split_by_work(sizes.product(extents), work)
    for places, start, stop in row_ranges(first, last, list(map(routine.size, extents))):
        with routine.f.loop(start, stop) as strip:
            symbols = dict(zip([*leading, position], [*places, strip * writer.length], strict=True))
            writer.write_strip(Point(routine, symbols))
    return routine.launch("depthwise", tasks, work)


class _DepthwiseWriter:
    """A strip is `length` outputs along the last axis, whose taps are unrolled if they are few."""

    def __init__(self, routine: Routine, kernel: Stencil) -> None:
        self._routine, self._kernel, self._f = routine, kernel, routine.f
        dtype, last = kernel.dtype, kernel.windows[-1]
        self._vector = casts.register_type(dtype).times(
            routine.target.vector_bytes // dtype.itemsize
        )
        self.length = _strip_length(kernel.loops[-2].limit, routine.target.registers)
        self._unrolled = last.taps if last.taps <= _MAX_UNROLLED_TAPS else 1
        taps = [window.taps for window in kernel.windows]
        self._tap_group = indexing.loop("line", math.prod(taps) // self._unrolled)
        offsets = unravel_index(self._tap_group * self._unrolled, taps)
        self._corner = [
            position * window.stride + offset * window.dilation - window.before
            for window, position, offset in zip(
                kernel.windows, kernel.loops[1:], offsets, strict=False
            )
        ]
        starts = range(0, self.length * last.stride, last.stride)
        self._shifts = sorted(
            {at + tap * last.dilation for at in starts for tap in range(self._unrolled)}
        )
        self._pointers = routine.scratch(self._tap_group.limit * len(self._shifts) * PTR.nbytes)
        row_bytes = kernel.loops[-1].limit * kernel.source.dtype.itemsize
        self._padding = filled_row(routine, kernel.fill, row_bytes)
        self._interleave = _epilogue_vectors(kernel, self._vector.lanes)

    def write_strip(self, point: Point) -> None:
        f, kernel, size = self._f, self._kernel, self._routine.size
        position, channel = kernel.loops[-2:]
        totals = [part for part in postorder([kernel.body]) if isinstance(part, Accumulator)]
        lanes, interleave = self._vector.lanes, self._interleave
        sums = f.stack(self._vector, self.length * interleave)
        is_inside = self._is_inside(point)
        with f.when(~is_inside):
            self._write_pointers(point)
        count = (size(position.limit) - point.symbols[position]).min(self.length)
        for at in point.iterate(channel, 0, size(channel.limit), lanes, interleave):
            with f.loop(0, interleave) as number:
                part = at.vector(channel, at.symbols[channel] + number * lanes, lanes)
                with f.when(is_inside):
                    self._sum(part, sums.offset(self._vector, number), self._direct_inputs)
                with f.when(~is_inside):
                    self._sum(part, sums.offset(self._vector, number), self._indirect_inputs)
            with f.loop(0, count) as number:
                output = at.at({position: point.symbols[position] + number})
                address = sums.offset(self._vector, number * interleave)
                total = f.load(self._vector.times(at.lanes), address)
                output.values.update(dict.fromkeys(totals, total))
                evaluate(kernel.body, output)

    def _is_inside(self, point: Point) -> Val:
        """Whether the strip reads no padding, and so needs no bounds checks."""
        margins: list[Size] = []
        kernel = self._kernel
        for window, position, place in zip(
            kernel.windows, kernel.loops[1:], kernel.places, strict=False
        ):
            extra = self.length - 1 if place is kernel.places[-1] else 0
            start = position * window.stride - window.before
            margins += [start, place.limit - start - extra * window.stride - window.span]
        return reduce(Val.__or__, map(point.index, margins)) >= 0

    def _pixels(self, point: Point, group: Val) -> Iterator[Point]:
        """The inputs that a strip reads for one group of taps."""
        *outer, last = map(point.at({self._tap_group: group}).index, self._corner)
        for shift in self._shifts:
            yield point.at(dict(zip(self._kernel.places, [*outer, last + shift], strict=True)))

    def _write_pointers(self, point: Point) -> None:
        """A strip at an edge gets an indirection buffer, which all its channels share."""
        f, kernel, size = self._f, self._kernel, self._routine.size
        with f.loop(0, size(self._tap_group.limit)) as group:
            pointers = self._pointers.offset(PTR, group * len(self._shifts))
            pixels = self._pixels(point.at({kernel.loops[-1]: f.integer(0)}), group)
            for number, pixel in enumerate(pixels):
                tests = (pixel.symbols[it].compare("ult", size(it.limit)) for it in kernel.places)
                address = reduce(Val.__and__, tests).select(
                    pixel.address(kernel.source), self._padding
                )
                f.store(address, pointers.offset(PTR, number))

    def _direct_inputs(self, point: Point, group: Val) -> list[Val]:
        return [pixel.load(self._kernel.source) for pixel in self._pixels(point, group)]

    def _indirect_inputs(self, point: Point, group: Val) -> list[Val]:
        f, element = self._f, casts.memory_type(self._kernel.source.dtype)
        pointers = self._pointers.offset(PTR, group * len(self._shifts))
        rows = (f.load(PTR, pointers.offset(PTR, n)) for n in range(len(self._shifts)))
        channel, vector = point.symbols[self._kernel.loops[-1]], element.times(point.lanes)
        return [f.load(vector, row.offset(element, channel), point.mask) for row in rows]

    def _sum(self, point: Point, results: Val, read: Callable[[Point, Val], list[Val]]) -> None:
        f, kernel, window = self._f, self._kernel, self._kernel.windows[-1]
        sums = [Variable(f.constant(self._vector, 0)) for _ in range(self.length)]
        for group in self._tap_groups(sums):
            inputs = dict(zip(self._shifts, read(point, group), strict=True))
            for tap in range(self._unrolled):
                at = point.at({kernel.tap: group * self._unrolled + tap})
                weight = casts.cast(at.load(kernel.weights), kernel.weights.dtype, kernel.dtype)
                for number, total in enumerate(sums):
                    x = inputs[number * window.stride + tap * window.dilation]
                    x = casts.cast(x, kernel.source.dtype, kernel.dtype)
                    total.set(x.multiply_add(weight, total.get()))
        for number, total in enumerate(sums):
            f.store(total.get(), results.offset(self._vector, number * self._interleave))

    def _tap_groups(self, sums: list[Variable]) -> Iterator[Val]:
        """Loop over the groups of unrolled taps. A long filter gets compensated summation."""
        f, groups = self._f, self._routine.size(self._tap_group.limit)
        block = summation.BLOCK // self._unrolled
        if not self._vector.is_float or sizes.at_most(self._tap_group.limit, block):
            with f.loop(0, groups) as group:
                yield group
            return
        totals = [Variable(f.constant(self._vector, 0)) for _ in sums]
        with f.loop(0, groups, block) as first:
            with f.loop(first, (first + block).min(groups)) as group:
                yield group
            for total, part in zip(totals, sums, strict=True):
                new, error = summation.compensated_add(total.get(), part.get())
                total.set(new)
                part.set(error)
        for total, part in zip(totals, sums, strict=True):
            part.set(total.get())


def _epilogue_vectors(kernel: Stencil, lanes: int) -> int:
    """How many vectors of channels the epilogue takes at once. They must leave no remainder."""
    channel = kernel.loops[-1]
    counts = range(2, costs.interleave_factor(kernel.body, channel) + 1)
    return max((n for n in counts if channel.limit % (n * lanes) == 0), default=1)


def _strip_length(extent: Size, registers: int) -> int:
    limit = 8 if registers > 16 else 5
    return math.ceil(extent / math.ceil(extent / limit)) if isinstance(extent, int) else limit

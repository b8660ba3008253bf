"""Depthwise convolution, channels last: the loops around the strips, and their epilogue."""

from __future__ import annotations

import math
from functools import reduce

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.convolution.strips import (
    LINE_BYTES,
    MAX_CHANNELS,
    Line,
    Strip,
    StripKernel,
)
from tensorkiln.backends.cpu.convolution.sums import finish_row
from tensorkiln.backends.cpu.formulas import filled_row
from tensorkiln.backends.cpu.llvm import I1, Val, part_of
from tensorkiln.backends.cpu.maps import row_ranges
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Symbol, sizes
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import unravel_index
from tensorkiln.schedule.formulas import Load
from tensorkiln.schedule.kernels import Stencil


def write_depthwise(routine: Routine, kernel: Stencil) -> Launch:
    """Tasks divide the channels only if there are fewer strips than threads."""
    writer, size = DepthwiseWriter(routine, kernel), routine.size
    blocks = sizes.ceildiv(kernel.loops[-1].limit, MAX_CHANNELS)
    parts = sizes.minimum(sizes.ceildiv(THREADS, sizes.maximum(writer.strips, 1)), blocks)
    first, last, tasks = routine.split_by_work(parts * writer.strips, writer.work)
    for (part,), start, stop in row_ranges(first, last, [size(parts), size(writer.strips)]):
        writer.write(start, stop, part_of(part, size(blocks), size(parts)))
    return routine.launch("depthwise", tasks, writer.work)


class DepthwiseWriter:
    """The `strips` are numbered through all rows and images."""

    def __init__(self, routine: Routine, kernel: Stencil) -> None:
        self._routine, self._kernel, self._f = routine, kernel, routine.f
        self._micro = micro = StripKernel.choose(routine.target, kernel)
        *leading, position, channel = kernel.loops
        self.length, self.row_strips = micro.length, sizes.ceildiv(position.limit, micro.length)
        self._extents = [*(loop.limit for loop in leading), self.row_strips]
        self.strips = sizes.product(self._extents)
        vectors = indexing.trip_count(kernel.loops) // routine.target.lanes
        self.work = vectors * (kernel.tap.limit + costs.cycles(kernel.body))
        self._line_count = math.prod(window.taps for window in kernel.windows[:-1])
        self._lines = routine.scratch(self._line_count * LINE_BYTES)
        self._indirection = routine.scratch(micro.indirection_bytes(self._line_count))
        self._sums = routine.scratch(micro.length * micro.sums_stride) + micro.vector_bytes
        pixel_bytes = channel.limit * kernel.source.dtype.itemsize
        self._padding = filled_row(routine, kernel.fill, pixel_bytes)

    def write(self, first: Val, last: Val, blocks: tuple[Val, Val] | None = None) -> None:
        """A range of strips, for a range of the blocks of channels or for all."""
        f, size = self._f, self._routine.size
        *leading, position, channel = self._kernel.loops
        low, high = (it * MAX_CHANNELS for it in blocks) if blocks else (0, size(channel.limit))
        for places, start, stop in row_ranges(first, last, list(map(size, self._extents))):
            row = Point(self._routine, dict(zip(leading, places, strict=True)))
            self._list_lines(row)
            with f.loop(low, high, MAX_CHANNELS) as block:
                end = (block + MAX_CHANNELS).min(size(channel.limit))
                with f.loop(start * self.length, stop * self.length, self.length) as output:
                    self._sum(output, block, end)
                    count = (size(position.limit) - output).min(self.length)
                    self._finish(row, output, count, block, end)

    def _list_lines(self, row: Point) -> None:
        f, kernel, size = self._f, self._kernel, self._routine.size
        *outer, last = kernel.windows
        line = indexing.loop("line", self._line_count)
        taps = unravel_index(line, [window.taps for window in outer])
        with f.loop(0, self._line_count) as number:
            at = row.at({line: number})
            places = [
                at.index(position * window.stride + tap * window.dilation - window.before)
                for window, position, tap in zip(outer, kernel.loops[1:], taps, strict=False)
            ]
            tests = (
                place.compare("ult", size(axis.limit))
                for place, axis in zip(places, kernel.places, strict=False)
            )
            is_inside = reduce(Val.__and__, tests, f.constant(I1, 1))
            first = dict(zip(kernel.places, [*places, f.integer(0)], strict=True))
            first[kernel.loops[-1]] = f.integer(0)
            at = at.at({**first, kernel.tap: number * (last.taps * kernel.group_size)})
            width = is_inside.select(size(kernel.places[-1].limit), 0)
            pixels, weights = at.address(kernel.source), at.address(kernel.weights)
            Line(pixels, width, weights).store(self._lines, number)

    def _sum(self, output: Val, first_channel: Val, end_channel: Val) -> None:
        f, kernel, window = self._f, self._kernel, self._kernel.windows[-1]
        strip = Strip(
            lines=self._lines,
            line_count=f.integer(self._line_count),
            start=output * window.stride - self._routine.size(window.before),
            pixel_bytes=self._stride(kernel.source, kernel.places[-1]),
            weight_bytes=self._stride(kernel.weights, kernel.tap),
            padding=self._padding,
            skips_padding=f.constant(I1, kernel.skips_padding),
            first_channel=first_channel,
            end_channel=end_channel,
            indirection=self._indirection,
            sums=self._sums,
        )
        self._micro.call(f, strip)

    def _stride(self, load: Load, loop: Symbol) -> Val:
        return self._routine.size(indexing.step_of(load.offset, loop) * load.dtype.itemsize)

    def _finish(self, row: Point, output: Val, count: Val, first: Val, end: Val) -> None:
        """The epilogue, for `count` outputs and a range of channels."""
        kernel, micro = self._kernel, self._micro
        with self._f.loop(0, count) as number:
            pixel = row.at({kernel.loops[-2]: output + number})
            sums = self._sums + number * micro.sums_stride
            finish_row(kernel, pixel, (first, end), sums, _interleave(kernel, micro.lanes))


def _interleave(kernel: Stencil, lanes: int) -> int:
    """How many vectors of channels the epilogue takes at once. They must leave no remainder."""
    channel = kernel.loops[-1]
    counts = range(2, costs.interleave_factor(kernel.body, channel) + 1)
    block = sizes.minimum(channel.limit, MAX_CHANNELS)
    whole = (n for n in counts if channel.limit % (n * lanes) == block % (n * lanes) == 0)
    return max(whole, default=1)

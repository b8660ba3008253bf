"""Convolution with channels first, vectorised along the last axis: its loops and its epilogue.

A unit of work is a few filters by a *block* of outputs: several rows, or a part of a long one.
"""

from __future__ import annotations

import dataclasses
import math

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.convolution.columns import write_columns
from tensorkiln.backends.cpu.convolution.sums import finish_row
from tensorkiln.backends.cpu.convolution.tiles import SPOT_BYTES, TileKernel, Tiles
from tensorkiln.backends.cpu.llvm import F32, I64, Val, Variable
from tensorkiln.backends.cpu.maps import row_ranges
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import unravel_index
from tensorkiln.schedule.kernels import PlanarStencil


def write_planar(routine: Routine, kernel: PlanarStencil) -> Launch:
    if kernel.by_columns:
        return write_columns(routine, kernel)
    return _PlanarWriter(routine, kernel).write()


class _PlanarWriter:
    def __init__(self, routine: Routine, kernel: PlanarStencil) -> None:
        self._routine, self._kernel, self._f = routine, kernel, routine.f
        image, filter, *outer, position = kernel.loops
        self._filters, self._term_count = sizes.fixed([filter.limit // kernel.groups, kernel.terms])
        self._micro = micro = TileKernel.choose(
            routine.target, self._filters, self._term_count, kernel.windows[-1].stride
        )
        self._parts = math.ceil(self._filters / micro.filters)  # of a group
        self._rows, vectors = indexing.trip_count(outer), ceildiv(position.limit, micro.lanes)
        # Blocks are smaller if threads would be idle otherwise.
        tiles = image.limit * kernel.groups * self._parts * self._rows * vectors // micro.vectors
        spots = sizes.clamp(tiles // THREADS * micro.vectors, micro.vectors, micro.capacity)
        block_vectors = sizes.clamp(vectors, 1, spots)
        self._block_width, self._block_rows = block_vectors * micro.lanes, spots // block_vectors
        self._terms = routine.scratch(self._term_count * I64.nbytes)
        self._spots = routine.scratch(micro.capacity * SPOT_BYTES)
        self._sums = routine.scratch(micro.filters * micro.sums_stride) + micro.lanes * F32.nbytes

    def write(self) -> Launch:
        f, kernel, size = self._f, self._kernel, self._routine.size
        image, *_, position = kernel.loops
        blocks = ceildiv(self._rows, self._block_rows), ceildiv(position.limit, self._block_width)
        extents = [image.limit, *blocks, kernel.groups * self._parts]
        vectors = indexing.trip_count(kernel.loops) // self._micro.lanes
        work = vectors * (self._term_count // 2 + costs.cycles(kernel.body))
        first, last, tasks = self._routine.split_by_work(sizes.product(extents), work)
        self._list_terms()
        for (number, *block), start, stop in row_ranges(first, last, list(map(size, extents))):
            top, left = block[0] * size(self._block_rows), block[1] * size(self._block_width)
            rows = top, (top + size(self._block_rows)).min(size(self._rows))
            columns = left, (left + size(self._block_width)).min(size(position.limit))
            spot_count = self._list_spots(rows, columns)
            with f.loop(start, stop) as unit:
                group, within = unit // self._parts, unit % self._parts * self._micro.filters
                point = Point(self._routine, {image: number})
                filter, count = group * self._filters + within, self._filters - within
                self._sum(point, group, filter, count, spot_count)
                self._finish(point, filter, count.min(self._micro.filters), rows, columns)
        return self._routine.launch("planar", tasks, work)

    def _offset(self, index: list[Size]) -> Size:
        """The bytes from a group's first input to the one at this channel and these places."""
        strides = (indexing.step_of(self._kernel.source.offset, it) for it in self._kernel.places)
        return (
            sizes.total(at * stride for at, stride in zip(index, strides, strict=True)) * F32.nbytes
        )

    def _list_terms(self) -> None:
        f, windows = self._f, self._kernel.windows
        term, taps = indexing.loop("term", self._term_count), [it.taps for it in windows]
        channel, *places = unravel_index(term, [self._term_count // math.prod(taps), *taps])
        offset = self._offset(
            [channel, *(at * it.dilation for at, it in zip(places, windows, strict=True))]
        )
        with f.loop(0, self._term_count) as number:
            value = Point(self._routine, {term: number}).index(offset)
            f.store(value, self._terms.offset(I64, number))

    def _list_spots(self, rows: tuple[Val, Val], columns: tuple[Val, Val]) -> Val:
        """Returns their number. A row's last vector overlaps the one before it."""
        f, kernel, lanes = self._f, self._kernel, self._micro.lanes
        *_, position = positions = kernel.loops[2:]
        places = [at * it.stride for at, it in zip(positions, kernel.windows, strict=True)]
        count = Variable(f.integer(0))
        with f.loop(*rows) as row, f.loop(*columns, lanes) as column:
            start, number = column.min(columns[1] - lanes).max(0), count.get()
            point = self._row(Point(self._routine, {position: start}), row)
            spot = self._spots + number * SPOT_BYTES
            f.store(point.index(self._offset([0, *places])), spot)
            within = (row - rows[0]) * self._routine.size(self._block_width) + (start - columns[0])
            f.store(within * F32.nbytes, spot + I64.nbytes)
            count.set(number + 1)
        return count.get()

    def _row(self, point: Point, number: Val) -> Point:
        outer, row = self._kernel.loops[2:-1], indexing.loop("row", self._rows)
        at, index = point.at({row: number}), unravel_index(row, [loop.limit for loop in outer])
        return at.at(dict(zip(outer, map(at.index, index), strict=True)))

    def _sum(self, point: Point, group: Val, filter: Val, count: Val, spot_count: Val) -> None:
        f, kernel, routine, micro = self._f, self._kernel, self._routine, self._micro
        channel, *places = kernel.places
        first = {channel: group * routine.size(channel.limit // kernel.groups)}
        source = point.at(first | dict.fromkeys(places, f.integer(0))).address(kernel.source)
        weights = point.address(kernel.weights).offset(F32, filter * self._term_count)
        position = kernel.loops[-1]
        width = routine.size(position.limit)
        tiles = Tiles(
            *(source, weights, count),
            *(self._terms, f.integer(self._term_count), self._spots, spot_count, width, self._sums),
        )
        if not sizes.at_most(position.limit, micro.lanes - 1):
            with f.when(width >= micro.lanes):
                micro.call(f, tiles)
        if not sizes.at_most(micro.lanes, position.limit):
            with f.when(width < micro.lanes):
                dataclasses.replace(micro, is_narrow=True).call(f, tiles)

    def _finish(
        self, point: Point, first: Val, count: Val, rows: tuple[Val, Val], columns: tuple[Val, Val]
    ) -> None:
        """The epilogue, for `count` filters and one block."""
        f, kernel, width = self._f, self._kernel, self._routine.size(self._block_width)
        with f.loop(0, count) as number, f.loop(*rows) as row:
            sums = (self._sums + number * self._micro.sums_stride).offset(
                F32, (row - rows[0]) * width
            )
            start = self._row(point.at({kernel.loops[1]: first + number}), row)
            finish_row(kernel, start, columns, sums)

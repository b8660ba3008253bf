"""Depthwise convolution with channels first, in two dimensions.

With one filter for each input, a tile would load a vector for every product. Here the sums in
registers are a *column* of vectors from adjacent rows, which share their loads. Masks stand for the
padding at the ends of a row, and a row of zeros for that above and below.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.convolution.sums import even_part, finish_row, shifts, slide
from tensorkiln.backends.cpu.formulas import filled_row
from tensorkiln.backends.cpu.llvm import F32, I32, I64, PTR, Function, Module, Val, Variable
from tensorkiln.backends.cpu.maps import row_ranges
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.operators.windows import Window
from tensorkiln.runtime.assembler import Launch
from tensorkiln.runtime.target import Target
from tensorkiln.schedule import indexing
from tensorkiln.schedule.kernels import PlanarStencil

_MAX_HEIGHT = 14
_BLOCK_WIDTH = 256  # outputs of a row in one call, so that the sums stay in the L1 cache


class _Columns(NamedTuple):
    """The arguments of one call."""

    rows: Val  # a pointer for each row that is read
    weights: Val
    start: Val  # the place in a row that the first tap of the first output reads
    width: Val  # of an input row
    outputs: Val  # in a row
    sums: Val


@dataclass(frozen=True)
class ColumnKernel:
    lanes: int
    down: Window
    across: Window
    height: int

    @staticmethod
    def choose(target: Target, windows: tuple[Window, ...], rows: Size) -> ColumnKernel:
        down, across = map(Window.unpadded, windows)
        limit = min(target.registers - 4 - down.taps, _MAX_HEIGHT)
        height = even_part(rows, limit) if isinstance(rows, int) and rows > 0 else min(limit, 8)
        return ColumnKernel(target.lanes, down, across, height)

    @property
    def shifts(self) -> list[int]:
        return shifts(self.down, self.height, self.down.taps)


def _write_microkernel(module: Module, kernel: ColumnKernel) -> Function:
    f, across = Function(module, [PTR, PTR, I64, I64, I64, PTR]), kernel.across
    given, wide = _Columns(*f.parameters), kernel.lanes * across.stride
    with f.loop(0, given.outputs, kernel.lanes) as output:
        sums = [Variable(f.constant(F32.times(kernel.lanes), 0)) for _ in range(kernel.height)]
        with f.loop(0, across.taps) as tap:
            place = given.start + output * across.stride + tap * across.dilation
            low, high = (it.max(0).min(wide).resized(I32) for it in (-place, given.width - place))
            mask = (f.numbers(I32, range(wide)) >= low) & (f.numbers(I32, range(wide)) < high)

            def load(number: int, place: Val = place, mask: Val = mask) -> Val:
                row = f.load(PTR, given.rows.offset(PTR, number))
                x = f.load(F32.times(wide), row.offset(F32, place), mask)
                return x if across.stride == 1 else x.shuffle(x, range(0, wide, across.stride))

            column = given.weights.offset(F32, tap)
            offsets = range(0, kernel.down.taps * across.taps, across.taps)
            factors = [f.load(F32, column.offset(F32, it)) for it in offsets]
            slide(kernel.down, map(load, range(len(kernel.shifts))), factors, sums)
        for row, total in enumerate(sums):
            f.store(total.get(), given.sums.offset(F32, output + row * _BLOCK_WIDTH))
    return f


def write_columns(routine: Routine, kernel: PlanarStencil) -> Launch:
    f, size = routine.f, routine.size
    image, filter, row, position = kernel.loops
    (down, across), (channel, y, x) = kernel.windows, kernel.places
    micro = ColumnKernel.choose(routine.target, kernel.windows, row.limit)
    name = f.module.helper("columns", partial(_write_microkernel, f.module, micro), micro)
    zeros = filled_row(routine, None, x.limit * F32.nbytes)
    spread = f.numbers(I64, [*micro.shifts, 0])  # never a single lane, which would be a scalar
    pointers = routine.scratch(spread.lanes * PTR.nbytes)
    sums = routine.scratch(micro.height * _BLOCK_WIDTH * F32.nbytes)
    blocks = ceildiv(row.limit, micro.height), ceildiv(position.limit, _BLOCK_WIDTH)
    extents = [image.limit, filter.limit, *blocks]
    vectors = indexing.trip_count(kernel.loops) // micro.lanes
    work = vectors * (kernel.terms + costs.cycles(kernel.body))
    first, last, tasks = routine.split_by_work(sizes.product(extents), work)
    for (number, plane, band), start, stop in row_ranges(first, last, list(map(size, extents))):
        point, top = Point(routine, {image: number, filter: plane}), band * micro.height
        corner = {channel: plane // size(filter.limit // kernel.groups)}
        source = point.at(corner | dict.fromkeys((y, x), f.integer(0))).address(kernel.source)
        rows = spread + (top * down.stride - size(down.before))
        inside = source.offset(F32, rows * size(indexing.step_of(kernel.source.offset, y)))
        f.store(rows.compare("ult", size(y.limit)).select(inside, zeros), pointers)
        weights = point.address(kernel.weights).offset(F32, plane * size(kernel.terms))
        with f.loop(start * _BLOCK_WIDTH, stop * _BLOCK_WIDTH, _BLOCK_WIDTH) as left:
            right = (left + _BLOCK_WIDTH).min(size(position.limit))
            place = left * across.stride - size(across.before)
            f.invoke(name, *_Columns(pointers, weights, place, size(x.limit), right - left, sums))
            with f.loop(top, (top + micro.height).min(size(row.limit))) as output:
                totals = sums.offset(F32, (output - top) * _BLOCK_WIDTH)
                finish_row(kernel, point.at({row: output}), (left, right), totals)
    return routine.launch("planar", tasks, work)

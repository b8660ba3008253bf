"""Matrix products and convolutions: the loops around the register tile.

    for each panel of columns
        for each block of the depth that fits the second-level cache
            for each tile of rows
                sum it, prefetching a share of the next block
                after the last block, apply the epilogue while the sums are still near

Every sum runs through the depth in order, so results do not depend on how tasks are cut.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.evaluation import evaluate
from tensorkiln.backends.cpu.llvm import PTR, Val
from tensorkiln.backends.cpu.packing import WeightPacker, write_packing
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.tiles import Tile
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.schedule.formulas import Total, parts_of
from tensorkiln.schedule.kernels import Contraction, Weights

_CACHE_LINE = 64


class Block(NamedTuple):
    """Some whole taps, or a part of one tap's steps."""

    tap: Val
    taps: Val
    step: Val
    steps: Val


class ProductWriter:
    def __init__(self, routine: Routine, packer: WeightPacker, kernel: Contraction) -> None:
        self._routine, self._packer, self._kernel, self._f = routine, packer, kernel, routine.f
        self.tile = tile = Tile.choose(
            routine.target, kernel.left.dtype, kernel.dtype, kernel.column.limit
        )
        self.panels = ceildiv(kernel.column.limit, tile.width)
        self._taps, self._steps = kernel.tap.limit, kernel.inner.limit // tile.group
        fitting = routine.target.cache_bytes // 4 // tile.step_bytes
        self._block_steps = even_share(self._steps, fitting)
        self._block_taps = even_share(self._taps, sizes.maximum(fitting // self._block_steps, 1))
        vectors = kernel.batch.limit * kernel.row.limit * self.panels * tile.vectors
        self.work = vectors * (self._taps * self._steps // 2 + costs.cycles(kernel.body))

    def write(
        self, batch: Val, rows: tuple[Val, Val], panels: tuple[Val, Val], most_rows: Size
    ) -> None:
        """A range of rows by a range of panels."""
        f, tile, size = self._f, self.tile, self._routine.size
        point = Point(self._routine, {self._kernel.batch: batch})
        (first_row, last_row), most_tiles = rows, ceildiv(most_rows, tile.height)
        table = self._point_at_rows(point, first_row, last_row, most_tiles)
        is_one_block = self._block_taps == self._taps and self._block_steps == self._steps
        all_sums = self._routine.scratch(
            (1 if is_one_block else most_tiles) * tile.height * tile.step_bytes
        )
        tiles = (last_row - first_row + (tile.height - 1)) // tile.height
        pace = ((tiles + (tile.step_bytes - 1)) // tiles).min(_CACHE_LINE)
        with f.loop(*panels) as panel:
            for block in self._blocks():
                right, ahead = self._right(point, panel, block)
                resume = (block.tap | block.step) > 0
                is_last = (block.tap + block.taps).equals(size(self._taps))
                is_last &= (block.step + block.steps).equals(size(self._steps))
                with f.loop(0, tiles) as number:
                    row = first_row + number * tile.height
                    height = (last_row - row).min(tile.height)
                    entries = table.offset(
                        PTR, (number * size(self._taps) + block.tap) * tile.height
                    )
                    sums = all_sums + (
                        0 if is_one_block else number * (tile.height * tile.step_bytes)
                    )
                    share = ahead + number * (block.taps * block.steps * pace)
                    left = (entries, block.taps, block.step * tile.total.itemsize, block.steps)
                    f.invoke(
                        tile.function(f.module), height, *left, right, sums, resume, share, pace
                    )
                    with f.when(is_last):
                        self._finish(point, row, height, panel * tile.width, sums)

    def _point_at_rows(self, point: Point, first: Val, last: Val, most_tiles: Size) -> Val:
        """The table `[tiles, taps, height]`. A tap that falls in the padding points at zeros."""
        f, kernel, routine, height = self._f, self._kernel, self._routine, self.tile.height
        table, taps = (
            routine.scratch(most_tiles * self._taps * height * 8),
            routine.size(self._taps),
        )
        if kernel.margins:
            row_bytes = self._steps * kernel.dtype.itemsize
            zeros = routine.scratch(row_bytes)
            f.clear(zeros, routine.size(row_bytes))
        with f.loop(0, last - first) as row, f.loop(0, taps) as tap:
            at = point.at({kernel.row: first + row, kernel.tap: tap})
            address = at.address(kernel.left)
            if kernel.margins:
                address = (reduce(Val.__or__, map(at.index, kernel.margins)) < 0).select(
                    zeros, address
                )
            entry = row // height * taps * height + row % height + tap * height
            f.store(address, table.offset(PTR, entry))
        return table

    def _blocks(self) -> Iterator[Block]:
        """There is one even where the depth is empty, so that the sums are zeros."""
        wanted = (self._taps, self._block_taps, self._steps, self._block_steps)
        f, (taps, block_taps, steps, block_steps) = self._f, map(self._routine.size, wanted)
        with f.loop(0, taps, block_taps) as tap, f.loop(0, steps.max(1), block_steps) as step:
            yield Block(tap, block_taps.min(taps - tap), step, block_steps.min(steps - step))

    def _right(self, point: Point, panel: Val, block: Block) -> tuple[Val, Val]:
        """The block's part of a panel, and what to prefetch while it is in use."""
        kernel, tile, routine = self._kernel, self.tile, self._routine
        if isinstance(kernel.right, Weights):
            packed = routine.address(self._packer.panels(kernel.right.array, tile))
            number = point.index(kernel.right.matrix) * routine.size(self.panels) + panel
            tap = number * routine.size(self._taps) + block.tap
            start = packed + (tap * routine.size(self._steps) + block.step) * tile.step_bytes
            return start, start + block.taps * block.steps * tile.step_bytes
        start = routine.scratch(
            (self._block_taps * self._block_steps + tile.lanes) * tile.step_bytes
        )
        with self._f.loop(0, block.taps) as tap:
            at, target = (
                point.at({kernel.tap: block.tap + tap}),
                start + tap * block.steps * tile.step_bytes,
            )
            write_packing(kernel, tile, at, panel * tile.width, block.step, block.steps, target)
        return start, start

    def _finish(self, point: Point, first_row: Val, height: Val, column: Val, sums: Val) -> None:
        f, kernel, tile = self._f, self._kernel, self.tile
        totals = [part for part in parts_of([kernel.body]) if isinstance(part, Total)]
        stop = column + tile.width
        if self.panels * tile.width != kernel.column.limit:
            stop = stop.min(self._routine.size(kernel.column.limit))
        with f.loop(0, height) as row:
            line = (sums + row * tile.step_bytes).offset(tile.vector.scalar, -column)
            for at in point.at({kernel.row: first_row + row}).along(
                kernel.column, column, stop, tile.lanes
            ):
                total = f.load(
                    tile.vector, line.offset(tile.vector.scalar, at.symbols[kernel.column])
                )
                at.known.update(dict.fromkeys(totals, total))
                evaluate(kernel.body, at)


def even_share(count: Size, most: Size) -> Size:
    """The size of the fewest nearly equal parts of at most `most`. It is never 0."""
    return sizes.maximum(ceildiv(count, sizes.maximum(ceildiv(count, most), 1)), 1)

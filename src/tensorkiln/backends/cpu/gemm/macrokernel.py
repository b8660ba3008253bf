"""Matrix products and convolutions: the loops around the register tile.

    for each panel of columns
        for each block of the depth that fits the second-level cache
            for each tile of rows
                sum it, prefetching a share of the next block
                after the last block, apply the epilogue while the sums are still near

The blocks depend on the depth alone, so results do not depend on how tasks are cut.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.gemm import instructions
from tensorkiln.backends.cpu.gemm.epilogue import Finisher
from tensorkiln.backends.cpu.gemm.microkernel import Block, Tile
from tensorkiln.backends.cpu.gemm.packing import WeightPacker, write_packing
from tensorkiln.backends.cpu.llvm import PTR, Val
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.schedule.kernels import Contraction, Weights

_SHALLOW = 2**13  # steps; up to here the blocks are too few for their sums to drift


class ProductWriter:
    def __init__(self, routine: Routine, packer: WeightPacker, kernel: Contraction) -> None:
        self._routine, self._packer, self._kernel, self._f = routine, packer, kernel, routine.f
        instructions.check_operands(routine.target, kernel)
        columns = kernel.column.limit
        self.tile = tile = Tile.choose(routine.target, kernel.left.dtype, kernel.dtype, columns)
        self.finisher = Finisher(routine, kernel, tile)
        self.panels = ceildiv(columns, tile.width)
        self._taps = kernel.tap.limit
        self._steps = kernel.inner.limit // tile.group
        fitting = routine.target.cache_bytes // 4 // tile.step_bytes
        self._block_steps = _even_share(self._steps, fitting)
        self._block_taps = _even_share(self._taps, sizes.maximum(fitting // self._block_steps, 1))
        self._packed: Val | None = None
        vectors = kernel.batch.limit * kernel.row.limit * ceildiv(columns, tile.lanes)
        self.work = vectors * (self._taps * self._steps // 2 + costs.cycles(kernel.body))

    @property
    def all_panels(self) -> tuple[Val, Val]:
        return self._f.integer(0), self._routine.size(self.panels)

    def write(
        self, batch: Val, rows: tuple[Val, Val], panels: tuple[Val, Val], most_rows: Size
    ) -> None:
        """A range of rows by a range of panels."""
        f, tile, size = self._f, self.tile, self._routine.size
        point = Point(self._routine, {self._kernel.batch: batch})
        first_row, last_row = rows
        most_tiles = ceildiv(most_rows, tile.height)
        table = self._point_at_rows(point, first_row, last_row, most_tiles)
        is_one_block = self._block_taps == self._taps and self._block_steps == self._steps
        sums_stride = 0 if is_one_block else tile.sums_bytes
        all_sums = self._routine.scratch(tile.sums_bytes + (most_tiles - 1) * sums_stride)
        all_totals = None
        if tile.total.is_float and not sizes.at_most(self._taps * self._steps, _SHALLOW):
            all_totals = self._routine.scratch(most_tiles * tile.sums_bytes)
            is_deep = size(self._taps * self._steps) > _SHALLOW
        tiles = (last_row - first_row + (tile.height - 1)) // tile.height
        with f.loop(*panels) as panel:
            for block in self._blocks():
                right = self._right(point, panel, block)
                is_last = (block.tap + block.taps).equals(size(self._taps))
                is_last &= (block.step + block.steps).equals(size(self._steps))
                with f.loop(0, tiles) as number:
                    row, column = first_row + number * tile.height, panel * tile.width
                    height = (last_row - row).min(tile.height)
                    with f.when(is_last):
                        self.finisher.prefetch(point, row, height, column)
                    entries = table.offset(PTR, number * size(self._taps) * tile.height)
                    sums = all_sums + number * sums_stride
                    extent = (height, size(self._kernel.column.limit) - column)
                    tile.add_up(extent, entries, block, right, sums, (number, tiles))
                    if all_totals is not None:
                        with f.when(is_deep):
                            totals = all_totals + number * tile.sums_bytes
                            tile.carry(totals, sums, (block.tap | block.step).equals(0), is_last)
                    with f.when(is_last):
                        self.finisher.write(point, row, height, column, sums)

    def pack_once(self, batch: Val) -> None:
        """Pack all of a right operand that is not constant, for the `write`s that follow."""
        if isinstance(self._kernel.right, Weights):
            return
        f, size, steps = self._f, self._routine.size, self._taps * self._steps
        self._packed = self._room_for(self.panels * steps)
        point = Point(self._routine, {self._kernel.batch: batch})
        zero = f.integer(0)
        with f.loop(*self.all_panels) as panel:
            target = self._packed + panel * size(steps * self.tile.step_bytes)
            self._pack(point, panel, Block(zero, size(self._taps), zero, size(self._steps)), target)

    def _point_at_rows(self, point: Point, first: Val, last: Val, most_tiles: Size) -> Val:
        """The table `[tiles, taps, height]`. A tap that falls in the padding points at zeros."""
        f, kernel, routine, height = self._f, self._kernel, self._routine, self.tile.height
        table = routine.scratch(most_tiles * self._taps * height * PTR.nbytes)
        taps = routine.size(self._taps)
        if kernel.margins:
            zeros = routine.cleared_scratch(self._steps * kernel.dtype.itemsize)
        with f.loop(0, last - first) as row, f.loop(0, taps) as tap:
            at = point.at({kernel.row: first + row, kernel.tap: tap})
            address = at.address(kernel.left)
            if kernel.margins:
                is_padding = reduce(Val.__or__, map(at.index, kernel.margins)) < 0
                address = is_padding.select(zeros, address)
            entry = row // height * taps * height + row % height + tap * height
            f.store(address, table.offset(PTR, entry))
        return table

    def _blocks(self) -> Iterator[Block]:
        """Loop over blocks of the depth. An empty depth has one too, so that the sums are zeros."""
        wanted = (self._taps, self._block_taps, self._steps, self._block_steps)
        f = self._f
        taps, block_taps, steps, block_steps = map(self._routine.size, wanted)
        with f.loop(0, taps, block_taps) as tap, f.loop(0, steps.max(1), block_steps) as step:
            yield Block(tap, block_taps.min(taps - tap), step, block_steps.min(steps - step))

    def _right(self, point: Point, panel: Val, block: Block) -> Val:
        """The block's part of a panel."""
        right, size = self._kernel.right, self._routine.size
        if isinstance(right, Weights):
            packed = self._routine.address(self._packer.panels(right.array, self.tile))
            panel += point.index(right.matrix) * size(self.panels)
        elif self._packed is not None:
            packed = self._packed
        else:
            target = self._room_for(self._block_taps * self._block_steps)
            self._pack(point, panel, block, target)
            return target
        tap = panel * size(self._taps) + block.tap
        return packed + (tap * size(self._steps) + block.step) * self.tile.step_bytes

    def _room_for(self, steps: Size) -> Val:
        """Scratch memory for a panel. Packing may write a vector's worth of steps too many."""
        return self._routine.scratch((steps + self.tile.lanes) * self.tile.step_bytes)

    def _pack(self, point: Point, panel: Val, block: Block, target: Val) -> None:
        kernel, tile = self._kernel, self.tile
        with self._f.loop(0, block.taps) as tap:
            at = point.at({kernel.tap: block.tap + tap})
            part = target + tap * block.steps * tile.step_bytes
            write_packing(kernel, tile, at, panel * tile.width, block.step, block.steps, part)


def _even_share(count: Size, most: Size) -> Size:
    """The size of the fewest nearly equal parts of at most `most`. It is never 0."""
    return sizes.maximum(ceildiv(count, sizes.maximum(ceildiv(count, most), 1)), 1)

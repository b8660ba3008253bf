"""The macrokernel: one thread's loops around the microkernel.

    for each panel of NR columns of B
        for each block of K, sized so that its part of the panel stays in the L2 cache
            for each tile of MR rows of A
                call the microkernel
                after the last block, run the epilogue while the accumulators are in cache

The K blocks do not depend on how the GEMM is divided into tasks, so neither do the results.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce

from tensorkiln.backends.cpu import casts, costs, summation
from tensorkiln.backends.cpu.formulas import filled_row
from tensorkiln.backends.cpu.gemm import instructions
from tensorkiln.backends.cpu.gemm.epilogue import EpilogueWriter
from tensorkiln.backends.cpu.gemm.microkernel import KBlock, Microkernel, Tile
from tensorkiln.backends.cpu.gemm.packing import WeightPacker, pack_at_run_time
from tensorkiln.backends.cpu.llvm import I1, PTR, Function, Module, Type, Val
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Derived, Routine
from tensorkiln.errors import PassError
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.kernels import Contraction, Weights
from tensorkiln.tensor.dtypes import Array

_MAX_UNROLLED_TAPS = 9
_LIGHT_TAP = 4096  # multiply-adds for one row
_BYTES_PER_CYCLE = 16  # from the L2 cache; with few rows, reading B takes longer than multiplying
_MAX_UNCOMPENSATED_STEPS = 2**13  # with a longer K, rounding errors would add up over the blocks


class Macrokernel:
    """Emits the code for a block of C. `work` is an estimate of the whole GEMM's cycles."""

    packs_a = False  # if so, each task repeats that work for its rows

    def __init__(
        self,
        routine: Routine,
        packer: WeightPacker,
        kernel: Contraction,
        micro: Microkernel | None = None,
        unit: int = 1,
    ) -> None:
        """Blocks of K are multiples of `unit` steps."""
        self._routine, self._packer, self._kernel, self._f = routine, packer, kernel, routine.f
        n = kernel.column.limit
        self.micro = micro = micro or microkernel_for(routine.target, kernel)
        self.epilogue = EpilogueWriter(routine, kernel, micro)
        self.panels = ceildiv(n, micro.nr)
        self._taps = kernel.tap.limit
        self._steps = kernel.inner.limit // micro.kr  # for each tap
        max_kc = routine.target.cache_bytes // 4 // micro.row_bytes
        self._block_steps = _block_size(self._steps // unit, max_kc // unit) * unit
        self._block_taps = _block_size(self._taps, sizes.maximum(max_kc // self._block_steps, 1))
        self._is_one_block = (self._block_taps, self._block_steps) == (self._taps, self._steps)
        self._packed_b: Val | None = None
        vectors = kernel.batch.limit * kernel.row.limit * ceildiv(n, micro.lanes)
        arithmetic = vectors * (self._taps * self._steps // 2 + costs.cycles(kernel.body))
        b_bytes = kernel.batch.limit * self.panels * self._taps * self._steps * micro.step_bytes
        self.work = sizes.maximum(arithmetic, b_bytes // _BYTES_PER_CYCLE)

    @property
    def all_panels(self) -> tuple[Val, Val]:
        return self._f.integer(0), self._routine.size(self.panels)

    def write(
        self, batch: Val, rows: tuple[Val, Val], panels: tuple[Val, Val], max_rows: Size
    ) -> None:
        """Compute a range of rows by a range of panels. `max_rows` sizes the scratch memory."""
        f, micro, size = self._f, self.micro, self._routine.size
        point = Point(self._routine, {self._kernel.batch: batch})
        first_row, end_row = rows
        max_tiles = ceildiv(max_rows, micro.mr)
        indirection = self._indirection_buffer(point, first_row, end_row, max_tiles)
        acc_stride = 0 if self._is_one_block else micro.tile_bytes  # with 0, tiles take turns
        accumulators = self._routine.scratch(micro.tile_bytes + (max_tiles - 1) * acc_stride)
        totals, all_steps = None, self._taps * self._steps
        if self._kernel.dtype.is_float and not sizes.at_most(all_steps, _MAX_UNCOMPENSATED_STEPS):
            totals = self._routine.scratch(max_tiles * micro.tile_bytes)
            is_compensated = size(all_steps) > _MAX_UNCOMPENSATED_STEPS
        tiles = (end_row - first_row + (micro.mr - 1)) // micro.mr
        with f.loop(*panels) as panel:
            for block in self._k_blocks():
                b = self._panel_block(point, panel, block)
                is_last = (block.first_tap + block.taps).equals(size(self._taps))
                is_last &= (block.first_step + block.steps).equals(size(self._steps))
                with f.loop(0, tiles) as tile:
                    row, column = first_row + tile * micro.mr, panel * micro.nr
                    m = (end_row - row).min(micro.mr)
                    with f.when(is_last):
                        self.epilogue.prefetch(point, row, m, column)
                    a = indirection.offset(PTR, tile * size(self._taps) * micro.mr)
                    acc = accumulators + tile * size(acc_stride)
                    n = size(self._kernel.column.limit) - column
                    self._multiply(Tile(m, n, a, acc, tile, tiles), block, panel, b)
                    if totals is not None:
                        with f.when(is_compensated):
                            total = totals + tile * micro.tile_bytes
                            is_first = (block.first_tap | block.first_step).equals(0)
                            self._add_compensated(total, acc, is_first, is_last)
                    with f.when(is_last):
                        self.epilogue.write(point, row, m, column, acc)

    def packed(self, weights: Array, kr: int) -> Derived:
        return Derived(weights, partial(self._packer.pack, nr=self.micro.nr, kr=kr))

    def prepack(self, batch: Val) -> None:
        """Pack all of a non-constant B now, so that the `write`s that follow share it."""
        if isinstance(self._kernel.right, Weights):
            return
        f, size, steps = self._f, self._routine.size, self._taps * self._steps
        self._packed_b = self._packing_buffer(self.panels * steps)
        point = Point(self._routine, {self._kernel.batch: batch})
        zero = f.integer(0)
        with f.loop(*self.all_panels) as panel:
            into = self._packed_b + panel * size(steps * self.micro.step_bytes)
            self._pack(point, panel, KBlock(zero, size(self._taps), zero, size(self._steps)), into)

    def _multiply(self, tile: Tile, block: KBlock, panel: Val, b: Val) -> None:
        self.micro.call(tile, block, b)

    def _add_compensated(self, totals: Val, acc: Val, is_first: Val, is_last: Val) -> None:
        f, nbytes = self._f, self.micro.tile_bytes
        vector = casts.register_type(self._kernel.dtype).times(self.micro.lanes)
        name = f"carry_{self._kernel.dtype}_{nbytes}"
        f.module.helper(name, lambda: _write_compensated_add(f.module, vector, nbytes))
        f.invoke(name, totals, acc, is_first, is_last)

    def _indirection_buffer(self, point: Point, first: Val, end: Val, max_tiles: Size) -> Val:
        """Pointers to the rows of A, as `[tiles, taps, MR]`. Those in the padding share one."""
        f, kernel, routine, mr = self._f, self._kernel, self._routine, self.micro.mr
        buffer = routine.scratch(max_tiles * self._taps * mr * PTR.nbytes)
        taps = routine.size(self._taps)
        if kernel.margins:
            padding = filled_row(
                routine, kernel.fill, kernel.inner.limit * kernel.left.dtype.itemsize
            )
        with f.loop(0, end - first) as row:
            pointers = buffer.offset(PTR, row // mr * taps * mr + row % mr)
            for tap in self._each_tap():
                at = point.at({kernel.row: first + row, kernel.tap: tap})
                address = at.address(kernel.left)
                if kernel.margins:
                    is_padding = reduce(Val.__or__, map(at.index, kernel.margins)) < 0
                    address = is_padding.select(padding, address)
                f.store(address, pointers.offset(PTR, tap * mr))
        return buffer

    def _each_tap(self) -> Iterator[Val]:
        """A few are unrolled if each has so little work that finding its place would show."""
        products = self._steps * self._kernel.column.limit
        is_light = self._taps == 1 or sizes.at_most(products, _LIGHT_TAP)
        if isinstance(self._taps, int) and self._taps <= _MAX_UNROLLED_TAPS and is_light:
            yield from map(self._f.integer, range(self._taps))
            return
        with self._f.loop(0, self._routine.size(self._taps)) as tap:
            yield tap

    def _k_blocks(self) -> Iterator[KBlock]:
        """Loop over the blocks of K. An empty K has one too, which zeroes the accumulators."""
        f, counts = self._f, (self._taps, self._block_taps, self._steps, self._block_steps)
        taps, block_taps, steps, block_steps = map(self._routine.size, counts)
        if self._is_one_block:
            yield KBlock(f.integer(0), taps, f.integer(0), steps)
            return
        with f.loop(0, taps, block_taps) as tap, f.loop(0, steps.max(1), block_steps) as step:
            yield KBlock(tap, block_taps.min(taps - tap), step, block_steps.min(steps - step))

    def _panel_block(self, point: Point, panel: Val, block: KBlock) -> Val:
        """The address of one K block of a panel of B. It is packed here unless it already is."""
        right, size = self._kernel.right, self._routine.size
        if isinstance(right, Weights):
            packed = self._routine.address(self.packed(right.array, self.micro.kr))
            panel += point.index(right.matrix) * size(self.panels)
        elif self._packed_b is not None:
            packed = self._packed_b
        else:
            into = self._packing_buffer(self._block_taps * self._block_steps)
            self._pack(point, panel, block, into)
            return into
        tap = panel * size(self._taps) + block.first_tap
        return packed + (tap * size(self._steps) + block.first_step) * self.micro.step_bytes

    def _packing_buffer(self, steps: Size) -> Val:
        """A transposing pack writes `lanes` steps at a time, and so may overrun by that many."""
        return self._routine.scratch((steps + self.micro.lanes) * self.micro.step_bytes)

    def _pack(self, point: Point, panel: Val, block: KBlock, into: Val) -> None:
        kernel, micro = self._kernel, self.micro
        with self._f.loop(0, block.taps) as tap:
            at = point.at({kernel.tap: block.first_tap + tap})
            start = into + tap * block.steps * micro.step_bytes
            pack_at_run_time(kernel, micro, at, panel * micro.nr, block, start)


def microkernel_for(target: Target, kernel: Contraction) -> Microkernel:
    """Refuses operands that it would misread, in case a custom pass produced them."""
    a, b = kernel.left.dtype, kernel.right.dtype
    weights = kernel.right.array if isinstance(kernel.right, Weights) else None
    try:
        instruction = instructions.instruction_for(target, a, b, weights)
    except PassError as error:
        raise error.at(str(kernel.origins[-1])) from None
    is_packable = weights is not None or b is instruction.b
    if (
        instruction.acc is not kernel.dtype
        or kernel.inner.limit % instruction.kr != 0
        or not is_packable
    ):
        operands = f"these {a} and {b} operands with K = {kernel.inner.limit}"
        raise PassError(f"{kernel.origins[-1]}: {target.cpu} cannot multiply {operands}")
    return Microkernel.choose(target, instruction, kernel.column.limit, b)


def _write_compensated_add(module: Module, vector: Type, nbytes: int) -> Function:
    """Add one K block's accumulators to a tile of totals, by Kahan's summation.

    The accumulators are left with the rounding error or, after the last block, with the sums.
    """
    f = Function(module, [PTR, PTR, I1, I1])
    totals, acc, is_first, is_last = f.parameters
    with f.loop(0, nbytes, vector.nbytes) as offset:
        total = is_first.select(0, f.load(vector, totals + offset))
        total, error = summation.compensated_add(total, f.load(vector, acc + offset))
        f.store(total, totals + offset)
        f.store(is_last.select(total, error), acc + offset)
    return f


def _block_size(count: Size, limit: Size) -> Size:
    """The size of the fewest nearly equal blocks of at most `limit`. It is never 0."""
    return sizes.maximum(ceildiv(count, sizes.maximum(ceildiv(count, limit), 1)), 1)

"""The epilogue of a product: from a tile's sums to the stored results."""

from __future__ import annotations

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.formulas import evaluate
from tensorkiln.backends.cpu.gemm.microkernel import Tile
from tensorkiln.backends.cpu.llvm import Val
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.graph import sizes
from tensorkiln.schedule.formulas import Access, Accumulator, postorder
from tensorkiln.schedule.indexing import stride_along
from tensorkiln.schedule.kernels import Contraction


class Finisher:
    def __init__(self, routine: Routine, kernel: Contraction, tile: Tile) -> None:
        self._routine, self._kernel, self._tile = routine, kernel, tile
        self._parts = postorder([kernel.body])
        wanted = costs.vectors_together(kernel.body, kernel.column)
        self._together = max(n for n in range(1, wanted + 1) if tile.vectors % n == 0)

    def prefetch(self, point: Point, first_row: Val, height: Val, column: Val) -> None:
        """The rows that `write` will read and store, so they arrive while the tile is summed."""
        f, kernel = point.f, self._kernel
        with f.loop(first_row, first_row + height) as row:
            at = point.at({kernel.row: row, kernel.column: column})
            for access in filter(self._is_a_row_in_memory, self._parts):
                assert isinstance(access, Access)
                for offset in range(0, self._tile.width * access.dtype.itemsize, CACHE_LINE):
                    f.prefetch(at.address(access) + offset, level=2)

    def _is_a_row_in_memory(self, part: object) -> bool:
        if not isinstance(part, Access) or part.buffer in self._routine.private:
            return False
        kernel, symbols = self._kernel, sizes.symbols_in([part.offset])
        looked_up = {symbol for it in self._parts for symbol in it.binds}
        is_dense = stride_along(part.offset, kernel.column) == 1
        return is_dense and kernel.row in symbols and symbols.isdisjoint(looked_up)

    def write(self, point: Point, first_row: Val, height: Val, column: Val, sums: Val) -> None:
        f, kernel, tile = point.f, self._kernel, self._tile
        totals = [part for part in self._parts if isinstance(part, Accumulator)]
        element, stop = tile.vector.scalar, column + tile.width
        if kernel.column.limit % tile.width != 0:
            stop = stop.min(self._routine.size(kernel.column.limit))
        with f.loop(0, height) as row:
            line = (sums + row * tile.step_bytes).offset(element, -column)
            start = point.at({kernel.row: first_row + row})
            for at in start.along(kernel.column, column, stop, tile.lanes, self._together):
                address = line.offset(element, at.symbols[kernel.column])
                at.known.update(dict.fromkeys(totals, f.load(element.times(at.lanes), address)))
                evaluate(kernel.body, at)

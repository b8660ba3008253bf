"""The epilogue: the fused elementwise operations that turn a tile of accumulators into C."""

from __future__ import annotations

from tensorkiln.backends.cpu import casts, costs
from tensorkiln.backends.cpu.formulas import evaluate
from tensorkiln.backends.cpu.gemm.microkernel import Microkernel
from tensorkiln.backends.cpu.llvm import Val
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.graph import sizes
from tensorkiln.schedule.formulas import Access, Accumulator, postorder
from tensorkiln.schedule.indexing import stride_along
from tensorkiln.schedule.kernels import Contraction


class EpilogueWriter:
    def __init__(self, routine: Routine, kernel: Contraction, micro: Microkernel) -> None:
        self._routine, self._kernel, self._micro = routine, kernel, micro
        self._nodes = postorder([kernel.body])
        wanted = costs.interleave_factor(kernel.body, kernel.column)
        self._interleave = max(n for n in range(1, wanted + 1) if micro.vectors % n == 0)

    def prefetch(self, point: Point, first_row: Val, m: Val, column: Val) -> None:
        """Prefetch what `write` will load and store, so that it arrives during the microkernel."""
        f, kernel = point.f, self._kernel
        if not (accesses := list(filter(self._is_worth_prefetching, self._nodes))):
            return
        with f.loop(first_row, first_row + m) as row:
            at = point.at({kernel.row: row, kernel.column: column})
            for access in accesses:
                assert isinstance(access, Access)
                for offset in range(0, self._micro.nr * access.dtype.itemsize, CACHE_LINE):
                    f.prefetch(at.address(access) + offset, level=2)

    def _is_worth_prefetching(self, node: object) -> bool:
        """Whether it accesses a tensor as large as C, such as a residual, row by row."""
        if not isinstance(node, Access) or node.buffer in self._routine.thread_local:
            return False
        kernel, symbols = self._kernel, sizes.symbols_in([node.offset])
        from_data = {symbol for it in self._nodes for symbol in it.binds}
        is_contiguous = stride_along(node.offset, kernel.column) == 1
        return is_contiguous and kernel.row in symbols and symbols.isdisjoint(from_data)

    def write(self, point: Point, first_row: Val, m: Val, column: Val, acc: Val) -> None:
        """Evaluate the kernel's body for `m` rows of one panel. `acc` has a row stride of NR."""
        f, kernel, micro = point.f, self._kernel, self._micro
        leaves = [node for node in self._nodes if isinstance(node, Accumulator)]
        element, stop = casts.register_type(kernel.dtype), column + micro.nr
        if kernel.column.limit % micro.nr != 0:
            stop = stop.min(self._routine.size(kernel.column.limit))
        with f.loop(0, m) as row:
            acc_row = (acc + row * micro.row_bytes).offset(element, -column)
            start = point.at({kernel.row: first_row + row})
            for at in start.iterate(kernel.column, column, stop, micro.lanes, self._interleave):
                address = acc_row.offset(element, at.symbols[kernel.column])
                at.values.update(dict.fromkeys(leaves, f.load(element.times(at.lanes), address)))
                evaluate(kernel.body, at)

"""The running totals of a block of rows, in scratch memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.llvm import Operand, Val
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.schedule.kernels import Ensemble

_COMBINE = {"add": Val.__add__, "min": Val.min, "max": Val.max}


class Totals:
    """`strides` are those of a row and of a target, in elements."""

    def __init__(
        self, routine: Routine, kernel: Ensemble, size: int, strides: tuple[int, int]
    ) -> None:
        self._routine, self._kernel, self._f, self._strides = routine, kernel, routine.f, strides
        self.element = casts.register_type(kernel.dtype)
        self._start = routine.scratch(size * self.element.nbytes)

    def address(self, row: Operand, target: Operand) -> Val:
        return self._start.offset(self.element, row * self._strides[0] + target * self._strides[1])

    def reset(self, size: Operand) -> None:
        f, vector = self._f, self.element.times(self._f.target.vector_bytes // self.element.nbytes)
        neutral = f.constant(vector, self._kernel.op.neutral)
        with f.loop(0, size, vector.lanes) as place:
            f.store(neutral, self._start.offset(self.element, place))

    def combine(self, address: Val, values: Sequence[Val]) -> None:
        total = self._f.load(values[0].type, address)
        self._f.store(reduce(_COMBINE[self._kernel.op.combine], values, total), address)

    def write_result(self, first: Val, count: Val) -> None:
        f, targets = self._f, self._kernel.op.targets
        result = self._routine.address(self._kernel.result)
        row_stride, target_stride = map(self._routine.size, self._kernel.strides)
        with f.loop(0, count) as row:
            cells = result.offset(self.element, (first + row) * row_stride)
            for target in f.unrolled(targets):
                total = f.load(self.element, self.address(row, target))
                f.store(total, cells.offset(self.element, target_stride * target))

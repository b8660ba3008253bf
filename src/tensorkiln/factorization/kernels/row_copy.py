"""Copying rows between a user's matrix and the padded, aligned rows that the kernels work on."""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cpu.llvm import I1, I64
from tensorkiln.backends.cpu.threadpool.launcher import Job, Task, compiled_kernel
from tensorkiln.factorization.kernels.layouts import RowLayout, ceildiv
from tensorkiln.tensor.dtypes import Array

_BYTES_PER_TASK = 2**18


class RowMap:
    """Padded row `n` is the matrix's row `rows[n]`. Copies go in the matrix's order."""

    def __init__(self, rows: Array, layout: RowLayout) -> None:
        self.padded, self._layout = layout.allocate(len(rows)), layout
        self._padded_rows = np.argsort(rows)
        self._rows = rows[self._padded_rows]

    def gather(self, matrix: Array, threads: int) -> None:
        self._copy(np.ascontiguousarray(matrix, self._layout.dtype.numpy), threads, gathers=True)

    def scatter(self, matrix: Array, threads: int) -> None:
        self._copy(matrix, threads, gathers=False)

    def _copy(self, matrix: Array, threads: int, gathers: bool) -> None:
        job = Job(ceildiv(self.padded.nbytes, _BYTES_PER_TASK), self.padded.nbytes // 4, threads)
        compiled_kernel(_write_copy, self._layout, gathers)(
            job,
            matrix=matrix,
            padded=self.padded,
            rows=self._rows,
            padded_rows=self._padded_rows,
            count=len(self._rows),
        )


def _write_copy(task: Task, layout: RowLayout, gathers: bool) -> None:
    f, used_bytes = task.f, layout.rank * layout.dtype.itemsize
    with f.loop(*task.own_part()) as number:
        row, padded_row = (
            f.load(I64, task.array(it).offset(I64, number)) for it in ("rows", "padded_rows")
        )
        plain = task.array("matrix") + row * used_bytes
        padded = task.array("padded") + padded_row * layout.nbytes
        ends = (padded, plain) if gathers else (plain, padded)
        f.invoke("llvm.memcpy.p0.p0.i64", *ends, f.integer(used_bytes), f.constant(I1, 0))
        if gathers:
            f.clear(padded + used_bytes, f.integer(layout.nbytes - used_bytes))

"""MTTKRP with a user's factor matrices, which are copied to and from the kernels' layout."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from tensorkiln.backends.cpu.llvm import I1, I64
from tensorkiln.backends.cpu.threadpool.launcher import Job, Task, compiled_kernel
from tensorkiln.errors import LimitError
from tensorkiln.factorization.compression import compressed
from tensorkiln.factorization.kernels.layouts import RowLayout
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import SparseTensor, kernel_cache

_WORKSPACE = "padded factors"

_BYTES_PER_TASK = 2**18


def compute_mttkrp(
    tensor: SparseTensor, factors: Mapping[int, Array], mode: int, layout: RowLayout, threads: int
) -> Array:
    """The factors have the tensor's sizes and the layout's rank. That of `mode` may be absent."""
    result = zero_factor(tensor, mode, layout)
    form = compressed(tensor, layout.dtype, threads)
    # Reusing the workspace saves a quarter of the time. Popping it keeps other threads out of it.
    kept_layout, maps = kernel_cache(tensor).pop(_WORKSPACE, (None, []))
    if kept_layout != layout:
        maps = [_RowMap(rows, layout) for rows in form.rows]
    for other, factor in factors.items():
        maps[other].gather(factor, threads)
    form.mttkrp([it.padded for it in maps], mode, maps[mode].padded, layout, threads)
    maps[mode].scatter(result, threads)
    kernel_cache(tensor)[_WORKSPACE] = layout, maps
    return result


def zero_factor(tensor: SparseTensor, mode: int, layout: RowLayout) -> Array:
    """Pages with only the rows of empty slices are never touched, and so take no memory."""
    size = tensor.shape[mode]
    try:
        return np.zeros((size, layout.rank), layout.dtype.numpy)
    except (MemoryError, ValueError):
        gibibytes = size * layout.rank * layout.dtype.itemsize / 2**30
        raise LimitError(
            f"mode {mode} has size {size:,}, and there is not memory enough for a factor of"
            f" {gibibytes:,.0f} GiB; if few of its indices occur, renumber them"
        ) from None


class _RowMap:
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
        job = Job(math.ceil(self.padded.nbytes / _BYTES_PER_TASK), self.padded.nbytes // 4, threads)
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

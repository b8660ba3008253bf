"""The dense part of an ALS step: a factor's new rows and their statistics, in one pass.

NumPy's products would wake BLAS's thread pool, which then spins against ours.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.llvm import Operand, Val, Variable
from tensorkiln.backends.cpu.threadpool.launcher import Job, Task, compiled_kernel
from tensorkiln.factorization.kernels.layouts import RowLayout
from tensorkiln.tensor.dtypes import Array, DType

_BLOCK = 48  # rows, which stay in the cache from one product to the next
_ROWS_PER_TASK = 1024  # at least
_MAX_TASKS = 256

# The rows of a task's workspace. Its Gram matrix comes last.
_MAXIMA, _INNER_PRODUCTS, _TEMPORARY, _GRAM = 0, 1, 2, 2 + _BLOCK


class RowStatistics(NamedTuple):
    """The new rows' Gram matrix, and their inner product with the right-hand side.

    `maxima` has each column's largest element, but at least 0, as SPLATT's max-norm needs.
    """

    gram: Array
    inner_product: float
    maxima: Array


def solve_rows(
    right: Array, root: Array, into: Array, layout: RowLayout, threads: int
) -> RowStatistics:
    """`into[:] = right @ root @ root.T`, from left to right."""
    job = _job(len(right), 3 * layout.rank, layout, threads)
    rank = layout.rank
    spaces = layout.allocate(job.tasks * (_GRAM + rank))
    spaces = spaces.reshape(job.tasks, _GRAM + rank, layout.width)
    spaces[:] = 0
    compiled_kernel(_write_solve, layout)(
        job,
        right=right,
        root=layout.padded(root),
        transposed=layout.padded(root.T),
        into=into,
        spaces=spaces,
        count=len(right),
    )
    return RowStatistics(
        spaces[:, _GRAM:, :rank].sum(axis=0, dtype=np.float64),
        float(spaces[:, _INNER_PRODUCTS, :rank].sum(dtype=np.float64)),
        spaces[:, _MAXIMA, :rank].max(axis=0, initial=0).astype(np.float64),
    )


def gram_matrix(matrix: Array, threads: int) -> Array:
    """`matrix.T @ matrix`, in float64."""
    layout = RowLayout.fitting(DType.float64, matrix.shape[1])
    rows = layout.padded(matrix)
    return solve_rows(rows, np.eye(layout.rank), rows, layout, threads).gram


def scale_columns(rows: Array, scales: Array, layout: RowLayout, threads: int) -> None:
    job = _job(len(rows), 4, layout, threads)
    padded = layout.padded(scales[np.newaxis])
    compiled_kernel(_write_scale, layout)(job, rows=rows, scales=padded, count=len(rows))


def _job(rows: int, cycles_per_vector: int, layout: RowLayout, threads: int) -> Job:
    tasks = min(math.ceil(rows / max(_ROWS_PER_TASK, 4 * layout.rank)), _MAX_TASKS)
    return Job(tasks, rows * layout.width // layout.lanes * cycles_per_vector, threads)


class _Matrix(NamedTuple):
    """The left operand of `_gemm`. Its strides are in bytes."""

    address: Val
    row_stride: int
    column_stride: int


def _write_solve(task: Task, layout: RowLayout) -> None:
    f, rank, stride, itemsize = task.f, layout.rank, layout.nbytes, layout.dtype.itemsize
    workspace = task.array("spaces") + task.number * (_GRAM + rank) * stride
    temporary, gram = workspace + _TEMPORARY * stride, workspace + _GRAM * stride
    first, end = task.own_part()
    with f.loop(first, end, _BLOCK) as start:
        count = (end - start).min(_BLOCK)
        right, new = task.array("right") + start * stride, task.array("into") + start * stride
        root, transposed = task.array("root"), task.array("transposed")
        _gemm(layout, _Matrix(right, stride, itemsize), root, temporary, count, rank)
        _gemm(layout, _Matrix(temporary, stride, itemsize), transposed, new, count, rank)
        _gemm(layout, _Matrix(new, itemsize, stride), new, gram, rank, count, accumulate=True)
        _column_statistics(layout, right, new, count, workspace)


def _gemm(
    layout: RowLayout,
    left: _Matrix,
    right: Val,
    into: Val,
    rows: Operand,
    depth: Operand,
    accumulate: bool = False,
) -> None:
    """A small register-tiled product. A tile that would pass the last row repeats that row."""
    f = into.function
    height = min(4, (f.target.registers - 1) // layout.vectors - 1)
    with layout.each_panel(f) as panel, f.loop(0, rows, height) as top:
        row_numbers = [(top + n).min(f.integer(rows) - 1) for n in range(height)]
        zero = f.constant(layout.vector, 0)
        tile = [[Variable(zero) for _ in range(layout.vectors)] for _ in row_numbers]
        with f.loop(0, depth) as step:
            vectors = layout.load_panel(right + panel + step * layout.nbytes)
            for number, sums in zip(row_numbers, tile, strict=True):
                address = left.address + number * left.row_stride + step * left.column_stride
                scalar = f.load(layout.element, address)
                for total, vector in zip(sums, vectors, strict=True):
                    total.set(scalar.multiply_add(vector, total.get()))
        targets = [into + panel + number * layout.nbytes for number in row_numbers]
        results = [[total.get() for total in sums] for sums in tile]
        if accumulate:
            for row, earlier in zip(results, map(layout.load_panel, targets), strict=True):
                row[:] = [a + b for a, b in zip(row, earlier, strict=True)]
        for row, target in zip(results, targets, strict=True):
            layout.store_panel(row, target)


def _column_statistics(layout: RowLayout, right: Val, new: Val, count: Val, workspace: Val) -> None:
    f, vector = workspace.function, layout.vector
    with f.loop(0, layout.nbytes, vector.nbytes) as column:
        maxima, inner_products = (
            workspace + row * layout.nbytes + column for row in (_MAXIMA, _INNER_PRODUCTS)
        )
        maximum, inner_product = Variable(f.load(vector, maxima)), Variable(f.constant(vector, 0))
        with f.loop(column, count * layout.nbytes, layout.nbytes) as offset:
            numbers = f.load(vector, new + offset)
            maximum.set(maximum.get().max(numbers))
            inner_product.set(
                numbers.multiply_add(f.load(vector, right + offset), inner_product.get())
            )
        f.store(maximum.get(), maxima)
        f.store(f.load(vector, inner_products) + inner_product.get(), inner_products)


def _write_scale(task: Task, layout: RowLayout) -> None:
    f = task.f
    with f.loop(*task.own_part()) as row, layout.each_panel(f) as panel:
        address = task.array("rows") + row * layout.nbytes + panel
        scales = layout.load_panel(task.array("scales") + panel)
        pairs = zip(layout.load_panel(address), scales, strict=True)
        layout.store_panel([numbers * scale for numbers, scale in pairs], address)

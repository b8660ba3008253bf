"""The dense part of a step of ALS: a factor's new rows, and their measures, in one pass.

NumPy's products would wake a second pool of threads, which then spins against ours.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.llvm import Operand, Val, Variable
from tensorkiln.backends.cpu.threadpool.launcher import Job, Task, compiled_kernel
from tensorkiln.factorization.kernels.layouts import RowLayout, ceildiv
from tensorkiln.tensor.dtypes import Array, DType

_BLOCK = 48  # rows, which stay in the cache from one product to the next
_ROWS_PER_TASK = 1024  # at least
_MOST_TASKS = 256

# The rows of a task's workspace. Its Gram matrix comes last.
_PEAKS, _OVERLAPS, _HALFWAY, _GRAM = 0, 1, 2, 2 + _BLOCK


class Measures(NamedTuple):
    """Of new rows: their Gram matrix, and the sum of their products with the right-hand side.

    `peaks` has the largest number in each column, or 0 if that is more.
    """

    gram: Array
    overlap: float
    peaks: Array


def solve_rows(right: Array, root: Array, into: Array, layout: RowLayout, threads: int) -> Measures:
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
    return Measures(
        spaces[:, _GRAM:, :rank].sum(axis=0, dtype=np.float64),
        float(spaces[:, _OVERLAPS, :rank].sum(dtype=np.float64)),
        spaces[:, _PEAKS, :rank].max(axis=0, initial=0).astype(np.float64),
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
    tasks = min(ceildiv(rows, max(_ROWS_PER_TASK, 4 * layout.rank)), _MOST_TASKS)
    return Job(tasks, rows * layout.width // layout.lanes * cycles_per_vector, threads)


class _Matrix(NamedTuple):
    """The left side of a product. Its strides are in bytes."""

    address: Val
    row_stride: int
    column_stride: int


def _write_solve(task: Task, layout: RowLayout) -> None:
    f, rank, stride, itemsize = task.f, layout.rank, layout.nbytes, layout.dtype.itemsize
    space = task.array("spaces") + task.number * (_GRAM + rank) * stride
    halfway, gram = space + _HALFWAY * stride, space + _GRAM * stride
    first, end = task.own_part()
    with f.loop(first, end, _BLOCK) as start:
        count = (end - start).min(_BLOCK)
        right, new = task.array("right") + start * stride, task.array("into") + start * stride
        root, transposed = task.array("root"), task.array("transposed")
        _multiply(layout, _Matrix(right, stride, itemsize), root, halfway, count, rank)
        _multiply(layout, _Matrix(halfway, stride, itemsize), transposed, new, count, rank)
        _multiply(layout, _Matrix(new, itemsize, stride), new, gram, rank, count, adds=True)
        _measure_columns(layout, right, new, count, space)


def _multiply(
    layout: RowLayout,
    left: _Matrix,
    right: Val,
    into: Val,
    rows: Operand,
    depth: Operand,
    adds: bool = False,
) -> None:
    """A tile that would reach past the last row repeats that row."""
    f = into.function
    height = min(4, (f.target.registers - 1) // layout.vectors - 1)
    with layout.each_panel(f) as panel, f.loop(0, rows, height) as top:
        places = [(top + n).min(f.integer(rows) - 1) for n in range(height)]
        zero = f.constant(layout.vector, 0)
        tile = [[Variable(zero) for _ in range(layout.vectors)] for _ in places]
        with f.loop(0, depth) as step:
            vectors = layout.load_panel(right + panel + step * layout.nbytes)
            for place, sums in zip(places, tile, strict=True):
                address = left.address + place * left.row_stride + step * left.column_stride
                scalar = f.load(layout.element, address)
                for total, vector in zip(sums, vectors, strict=True):
                    total.set(scalar.multiply_add(vector, total.get()))
        targets = [into + panel + place * layout.nbytes for place in places]
        results = [[total.get() for total in sums] for sums in tile]
        if adds:
            for row, earlier in zip(results, map(layout.load_panel, targets), strict=True):
                row[:] = [a + b for a, b in zip(row, earlier, strict=True)]
        for row, target in zip(results, targets, strict=True):
            layout.store_panel(row, target)


def _measure_columns(layout: RowLayout, right: Val, new: Val, count: Val, space: Val) -> None:
    f, vector = space.function, layout.vector
    with f.loop(0, layout.nbytes, vector.nbytes) as column:
        peaks, overlaps = (space + row * layout.nbytes + column for row in (_PEAKS, _OVERLAPS))
        peak, overlap = Variable(f.load(vector, peaks)), Variable(f.constant(vector, 0))
        with f.loop(column, count * layout.nbytes, layout.nbytes) as offset:
            numbers = f.load(vector, new + offset)
            peak.set(peak.get().max(numbers))
            overlap.set(numbers.multiply_add(f.load(vector, right + offset), overlap.get()))
        f.store(peak.get(), peaks)
        f.store(f.load(vector, overlaps) + overlap.get(), overlaps)


def _write_scale(task: Task, layout: RowLayout) -> None:
    f = task.f
    with f.loop(*task.own_part()) as row, layout.each_panel(f) as panel:
        address = task.array("rows") + row * layout.nbytes + panel
        scales = layout.load_panel(task.array("scales") + panel)
        pairs = zip(layout.load_panel(address), scales, strict=True)
        layout.store_panel([numbers * scale for numbers, scale in pairs], address)

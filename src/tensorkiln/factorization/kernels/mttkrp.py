"""MTTKRP as a segmented sum, over nonzeros that are sorted by their row of the result.

A row's sum stays in registers, and no two threads write one row. Tasks have equally many nonzeros,
however skewed the rows are. A row belongs to the task in which it starts; a later task's part of it
is a *carry*, which is added afterwards. So the result does not depend on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.backends.cpu import summation
from tensorkiln.backends.cpu.llvm import I64, Operand, Val, Variable
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.backends.cpu.threadpool.launcher import Job, Task, compiled_kernel
from tensorkiln.factorization.kernels.counting_sort import sort_entries
from tensorkiln.factorization.kernels.layouts import EntryLayout, RowLayout
from tensorkiln.tensor.dtypes import Array

_ENTRIES_PER_TASK = 2**14
_LOOKAHEAD = 64  # the prefetch distance for factor rows, in entries
_ENTRY_PREFETCH_BYTES = 4096


class SortedRows:
    """The nonzeros sorted by one mode, whose index is replaced by row pointers, as in CSR."""

    def __init__(self, entries: Array, mode: int, size: int, threads: int) -> None:
        given, self._count = EntryLayout.of(entries), len(entries)
        self._layout = given._replace(modes=given.modes - 1)
        self._entries = self._layout.allocate(self._count + _LOOKAHEAD)
        self._entries[self._count :] = 0
        self._starts = sort_entries(entries, mode, size, self._entries, threads)
        self._tasks = math.ceil(self._count / _ENTRIES_PER_TASK)
        boundaries = np.arange(self._tasks + 1) * _ENTRIES_PER_TASK
        self._first_rows = np.searchsorted(self._starts[:-1], boundaries)
        owners = self._first_rows[1:-1] - 1
        self._carried_rows, self._first_carries = np.unique(owners, return_index=True)

    def multiply(
        self, factors: Sequence[Array], into: Array, rows: RowLayout, threads: int
    ) -> None:
        """`factors` are those of the other modes. Every row of `into` must have a nonzero."""
        carries = rows.allocate(self._tasks)
        cycles = self._count * (len(factors) + 1) * rows.width // rows.lanes * 2
        compiled_kernel(_write_mttkrp, self._layout, rows)(
            Job(self._tasks, cycles, threads),
            entries=self._entries,
            starts=self._starts,
            first_rows=self._first_rows,
            into=into,
            carries=carries,
            **{f"factor{mode}": factor for mode, factor in enumerate(factors)},
        )
        with np.errstate(all="ignore"):
            carried = np.add.reduceat(carries[1:], self._first_carries, dtype=np.float64)
            into[self._carried_rows] += carried


def _write_mttkrp(task: Task, entries: EntryLayout, rows: RowLayout) -> None:
    f, starts = task.f, task.array("starts")
    first_row, end_row = _pair(task.array("first_rows"), task.number)
    first_entry = task.number * _ENTRIES_PER_TASK
    carry = task.array("carries") + task.number * rows.nbytes
    with rows.each_panel(f) as panel, f.loop((first_row - 1).max(0), end_row) as row:
        start, end = _pair(starts, row)
        start = start.max(first_entry)
        end = end.min(first_entry + _ENTRIES_PER_TASK)
        target = (row < first_row).select(carry, task.array("into") + row * rows.nbytes) + panel
        # A long row is summed in blocks, to limit rounding errors. An empty carry has one too.
        with f.loop(start, end.max(start + 1), summation.BLOCK) as first:
            sums = _sums(task, entries, rows, (first, end.min(first + summation.BLOCK)), panel)
            with f.when(first > start):
                for total, earlier in zip(sums, rows.load_panel(target), strict=True):
                    total.set(earlier + total.get())
            rows.store_panel([total.get() for total in sums], target)


def _sums(
    task: Task, entries: EntryLayout, rows: RowLayout, span: tuple[Val, Val], panel: Operand
) -> list[Variable]:
    f, (start, end) = task.f, span
    sums = [Variable(f.constant(rows.vector, 0)) for _ in range(rows.vectors)]
    with f.loop(start * entries.nbytes, end * entries.nbytes, entries.nbytes) as offset:
        entry = task.array("entries") + offset
        _prefetch(task, entries, rows, entry, panel)
        panels = map(rows.load_panel, _factor_rows(task, entries, rows, entry, panel))
        _add_product(sums, entries.load_value(entry), list(panels))
    return sums


def _pair(array: Val, number: Val) -> tuple[Val, Val]:
    f = array.function
    return f.load(I64, array.offset(I64, number)), f.load(I64, array.offset(I64, number + 1))


def _prefetch(
    task: Task, entries: EntryLayout, rows: RowLayout, entry: Val, panel: Operand
) -> None:
    """Into L2, which allows more outstanding misses than L1."""
    task.f.prefetch(entry + _ENTRY_PREFETCH_BYTES, level=2)
    for address in _factor_rows(task, entries, rows, entry + _LOOKAHEAD * entries.nbytes, panel):
        for line in range(0, rows.panel_bytes, CACHE_LINE):
            task.f.prefetch(address + line, level=2)


def _factor_rows(
    task: Task, entries: EntryLayout, rows: RowLayout, entry: Val, panel: Operand
) -> list[Val]:
    return [
        task.array(f"factor{mode}") + panel + entries.load_index(entry, mode) * rows.nbytes
        for mode in range(entries.modes)
    ]


def _add_product(sums: list[Variable], value: Val, panels: list[list[Val]]) -> None:
    for number, total in enumerate(sums):
        *others, last = value, *(panel[number] for panel in panels)
        product = math.prod(others, start=value.like(1))
        total.set(product.multiply_add(last, total.get()))

"""A stable counting sort of entries by their index in one mode."""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cpu.llvm import I32, I64, Val
from tensorkiln.backends.cpu.threadpool.launcher import Job, Task, compiled_kernel
from tensorkiln.factorization.kernels.layouts import EntryLayout
from tensorkiln.tensor.dtypes import Array

_CYCLES_PER_ENTRY = 20
_ENTRIES_PER_COUNTER = 4  # at least, or the tasks' counters would outweigh the entries
_LOOKAHEAD = 24  # entries


def sort_entries(entries: Array, mode: int, size: int, into: Array, threads: int) -> Array:
    """Sort into `into`, and return the `size + 1` row pointers, as in CSR.

    If the records of `into` have one index fewer, that of `mode` is dropped.
    """
    source, target = EntryLayout.of(entries), EntryLayout.of(into)
    tasks = max(1, min(threads, len(entries) // (_ENTRIES_PER_COUNTER * size + 1)))
    job = Job(tasks, len(entries) * _CYCLES_PER_ENTRY, threads)
    counters = np.zeros((tasks, size), np.int64)
    shared = {"count": len(entries), "mode": mode, "size": size}
    compiled_kernel(_write_count, source)(job, entries=entries, counters=counters, **shared)
    starts = np.concatenate([[0], counters.sum(axis=0).cumsum()])
    counters = starts[:-1] + counters.cumsum(axis=0) - counters
    scatter = compiled_kernel(_write_scatter, source, target)
    scatter(job, entries=entries, counters=counters, into=into, **shared)
    return starts


def _write_count(task: Task, layout: EntryLayout) -> None:
    with task.f.loop(*task.own_part()) as number:
        _post_increment(_counter(task, layout, number))


def _write_scatter(task: Task, source: EntryLayout, target: EntryLayout) -> None:
    f, into, mode = task.f, task.array("into"), task.integer("mode")
    with f.loop(*task.own_part()) as number:
        upcoming = _counter(task, source, (number + _LOOKAHEAD).min(task.integer("count") - 1))
        f.prefetch(into + f.load(I64, upcoming) * target.nbytes, level=1)
        entry = task.array("entries") + number * source.nbytes
        destination = into + _post_increment(_counter(task, source, number)) * target.nbytes
        for word in range(target.nbytes // 4):
            source_word = word if source == target else (mode > word).select(word, word + 1)
            f.store(f.load(I32, entry.offset(I32, source_word)), destination.offset(I32, word))


def _counter(task: Task, layout: EntryLayout, number: Val) -> Val:
    """The address of this task's counter for an entry's row."""
    row = layout.load_index(task.array("entries") + number * layout.nbytes, task.integer("mode"))
    return task.array("counters").offset(I64, task.number * task.integer("size")).offset(I64, row)


def _post_increment(counter: Val) -> Val:
    before = counter.function.load(I64, counter)
    counter.function.store(before + 1, counter)
    return before

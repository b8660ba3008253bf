"""Attention's two kernels: their tasks and their cost."""

from __future__ import annotations

from tensorkiln.backends.cpu.attention import softmax
from tensorkiln.backends.cpu.attention.decoding import write_decoding
from tensorkiln.backends.cpu.attention.flash import TILE_ROWS, strip_rows, write_flash
from tensorkiln.backends.cpu.attention.operands import Floats, Row, Task, column_tiles, splat
from tensorkiln.backends.cpu.attention.templates import write_once
from tensorkiln.backends.cpu.llvm import F32, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import sizes
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.kernels import Attend, Heads, MergeSplits

_BYTES_PER_CYCLE = 6  # from memory, where a model's cache is by the time that it is read again
_CYCLES_PER_WEIGHT = 20  # of a partial result
_MERGED_VECTORS = 8


def write_attention(routine: Routine, kernel: Attend) -> Launch:
    return write_once(routine, kernel.heads, _write_attention)


def write_merge(routine: Routine, kernel: MergeSplits) -> Launch:
    return write_once(routine, kernel.heads, _write_merge)


def _write_attention(routine: Routine, heads: Heads) -> Launch:
    """Rows are few if they would leave half of a strip's lanes idle."""
    f, lanes = routine.f, routine.target.lanes
    rows, few = heads.queries * heads.group_size, strip_rows(routine.target) // 2
    tiles = sizes.ceildiv(rows, TILE_ROWS)
    task = Task(routine, heads, routine.task // routine.size(tiles))
    if heads.group_size <= few and not sizes.at_most(few + 1, rows):
        with f.when(routine.size(rows) <= few):
            write_decoding(task)
    if not sizes.at_most(rows, few):
        with f.when(routine.size(rows) > few):
            # Later causal queries see more keys. They go first, which leaves small tasks to steal.
            count = routine.size(tiles)
            write_flash(task, count - 1 - routine.task % count, count)

    multiplying = rows * sizes.ceildiv(heads.key_size + heads.value_size, 2 * lanes)
    nbytes = heads.key_size * heads.keys.dtype.itemsize
    nbytes += heads.value_size * heads.values.dtype.itemsize
    groups = heads.batches * heads.groups
    work = groups * heads.length * (multiplying + nbytes // _BYTES_PER_CYCLE)
    return routine.launch("attention", groups * tiles * heads.splits, work)


def _write_merge(routine: Routine, heads: Heads) -> Launch:
    """A task for each head."""
    count = heads.groups * heads.group_size
    batch, head = routine.task // routine.size(count), routine.task % routine.size(count)
    with routine.f.loop(0, routine.size(heads.queries)) as query:
        _merge(Row(routine, heads, batch, head, query))
    per_split = _CYCLES_PER_WEIGHT + heads.value_size // routine.target.lanes
    work = heads.rows * (heads.splits - 1) * per_split
    return routine.launch("merge", heads.is_split * heads.batches * count, work)


def _merge(row: Row) -> None:
    f, splits, size = row.routine.f, row.routine.size(row.heads.splits), row.heads.value_size
    rising = Variable(f.constant(F32, softmax.FIRST_PEAK))
    with f.loop(0, splits) as split:
        rising.set(rising.get().max(Floats(row.partial(split), 1).scalar(size)))
    peak = rising.get()
    for tile in column_tiles(f, size, _MERGED_VECTORS):
        total, sums = Variable(peak.like(0)), [Variable(splat(f, 0)) for _ in tile]
        with f.loop(0, splits) as split:
            partial = Floats(row.partial(split), 1)
            weight = softmax.weight(partial.scalar(size), peak)
            total.set(partial.scalar(size + 1).multiply_add(weight, total.get()))
            for columns, merged in zip(tile, sums, strict=True):
                merged.set(columns.load(partial.address).multiply_add(weight, merged.get()))
        factor = softmax.normaliser(peak, total.get(), row.sink())
        for columns, merged in zip(tile, sums, strict=True):
            columns.store(merged.get() * factor, row.address(row.heads.result))

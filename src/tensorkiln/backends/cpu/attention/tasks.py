"""Attention's two kernels: their tasks and their cost."""

from __future__ import annotations

from tensorkiln.backends.cpu.attention import softmax
from tensorkiln.backends.cpu.attention.decoding import write_decoding
from tensorkiln.backends.cpu.attention.flash import TILE_ROWS, strip_rows, write_flash
from tensorkiln.backends.cpu.attention.operands import Floats, Row, Task, column_tiles, splat
from tensorkiln.backends.cpu.llvm import F32, Variable
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import sizes
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule import indexing
from tensorkiln.schedule.kernels import Attend, MergeSplits

_BYTES_PER_CYCLE = 6  # from memory, where a model's cache is by the time that it is read again
_CYCLES_PER_WEIGHT = 20  # of a partial result
_MERGED_VECTORS = 8


def write_attention(routine: Routine, kernel: Attend) -> Launch:
    f, lanes = routine.f, routine.target.lanes
    rows, few = kernel.query.limit * kernel.group_size, strip_rows(routine.target) // 2
    tiles = sizes.ceildiv(rows, TILE_ROWS)
    task = Task(routine, kernel, routine.task // routine.size(tiles))
    if kernel.group_size <= few and not sizes.at_most(few + 1, rows):
        with f.when(routine.size(rows) <= few):
            write_decoding(task)
    if not sizes.at_most(rows, few):
        with f.when(routine.size(rows) > few):
            # Later causal queries see more keys. They go first, which leaves small tasks to steal.
            tile = routine.size(tiles - 1) - routine.task % routine.size(tiles)
            write_flash(task, tile, routine.size(tiles))

    groups = indexing.trip_count((kernel.batch, kernel.group))
    multiplying = sizes.ceildiv(kernel.key_size + kernel.value_size, 2 * lanes)
    per_key = rows * multiplying + kernel.bytes_per_key // _BYTES_PER_CYCLE
    work = groups * per_key * kernel.key.limit
    return routine.launch("attention", groups * tiles * kernel.split.limit, work)


def write_merge(routine: Routine, merge: MergeSplits) -> Launch:
    f, kernel = routine.f, merge.attend
    splits, size = routine.size(kernel.split.limit), kernel.value_size
    rows = indexing.trip_count((kernel.batch, kernel.head, kernel.query))
    rows *= sizes.minimum(kernel.split.limit - 1, 1)
    work = rows * kernel.split.limit * (_CYCLES_PER_WEIGHT + size // routine.target.lanes)
    first, last, tasks = routine.split_by_work(rows, work)
    heads, queries = routine.size(kernel.head.limit), routine.size(kernel.query.limit)
    with f.loop(first, last) as number:
        place = {kernel.query: number % queries, kernel.head: number // queries % heads}
        row = Row(kernel, Point(routine, place | {kernel.batch: number // queries // heads}))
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
                columns.store(merged.get() * factor, row.point.address(kernel.result))
    return routine.launch("merge", tasks, work)

"""Attention's two kernels: their tasks and their cost."""

from __future__ import annotations

from tensorkiln.backends.cpu.attention import packed, softmax
from tensorkiln.backends.cpu.attention.direct import DirectProducts, max_height
from tensorkiln.backends.cpu.attention.flash import write_tile
from tensorkiln.backends.cpu.attention.operands import Floats, Row, Task, column_tiles
from tensorkiln.backends.cpu.llvm import F32, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.heads import Attend, Heads, MergeSplits

_BYTES_PER_CYCLE = 6  # from memory, where a model's cache is by the time that it is read again
_CYCLES_PER_WEIGHT = 20  # of a partial result
_FEW_ROWS = 15  # with no more, packing the keys would not pay
_MAX_JOINED = 4  # queries
_MIN_STRIPS = 8  # of a tile that is made only to occupy a thread
_TASKS_PER_THREAD = 3


def write_attention(routine: Routine, kernel: Attend) -> Launch:
    f, heads, lanes = routine.f, kernel.heads, routine.target.lanes
    groups, tiles = heads.batches * heads.groups, _tiles(heads)
    count, queries = routine.size(tiles), routine.size(heads.queries)
    task = Task(routine, heads, routine.task // count)
    few = 0
    for most, together in _direct_variants(heads, routine.target):
        if not sizes.at_most(most + 1, heads.queries) and not sizes.at_most(heads.queries, few):
            with f.when((queries > few) & (queries <= most)):
                products = DirectProducts(
                    task, together * heads.group_size, most * heads.group_size
                )
                write_tile(task, products, f.integer(0), f.integer(1))
        few = most
    if not sizes.at_most(heads.queries, few):
        with f.when(queries > few):
            # Later causal queries see more keys. They go first, which leaves small tasks to steal.
            write_tile(task, packed.PackedProducts(task), count - 1 - routine.task % count, count)

    multiplying = heads.group_rows * ceildiv(heads.key_size + heads.value_size, 2 * lanes)
    nbytes = heads.key_size * heads.keys.dtype.itemsize
    nbytes += heads.value_size * heads.values.dtype.itemsize
    work = groups * heads.length * (multiplying + nbytes // _BYTES_PER_CYCLE)
    return routine.launch("attention", groups * tiles * heads.splits, work)


def _direct_variants(heads: Heads, target: Target) -> list[tuple[int, int]]:
    """Up to how many queries each takes, and how many of those its strips are sized for."""
    few = _FEW_ROWS // heads.group_size
    if isinstance(heads.queries, int):
        return [(few, max(heads.queries, 1))]
    if sizes.at_most(heads.length, heads.queries):
        return []  # few queries have few keys too, and are not worth the time to compile more code
    together = min(max_height(target) // heads.group_size, _MAX_JOINED)
    return [(1, 1), (few, together)] if together > 1 else [(few, 1)]


def _tiles(heads: Heads) -> Size:
    """Of a group. Each packs the keys again, so they are as few as the threads allow.

    Splits divide the keys of a tile, whose rows must then not depend on the threads.
    """
    strips = ceildiv(heads.group_rows, packed.HEIGHT)
    wanted = ceildiv(THREADS * _TASKS_PER_THREAD, sizes.maximum(heads.batches * heads.groups, 1))
    wanted = sizes.maximum(
        wanted * (1 - heads.is_split), strips // (2 * _MIN_STRIPS) * heads.is_split
    )
    one_each = THREADS // sizes.maximum(heads.batches * heads.groups, 1)
    worthwhile = sizes.maximum(strips // _MIN_STRIPS, sizes.minimum(one_each, strips // 2))
    return sizes.maximum(ceildiv(strips, packed.MAX_STRIPS), sizes.minimum(wanted, worthwhile))


def write_merge(routine: Routine, kernel: MergeSplits) -> Launch:
    """A task for each head."""
    heads = kernel.heads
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
        rising.set(rising.get().max(row.partial(split).scalar(0, size)))
    peak, sums = rising.get(), Floats.scratch(row.routine, 1, size)
    total = Variable(peak.like(0))
    sums.clear(1)
    with f.loop(0, splits) as split:
        partial = row.partial(split)
        weight = softmax.weight(partial.scalar(0, size), peak)
        total.set(partial.scalar(0, size + 1).multiply_add(weight, total.get()))
        for (columns,) in column_tiles(f, size, 1):
            merged = sums.vector(0, columns.start)
            sums.store(columns.load(partial.address).multiply_add(weight, merged), 0, columns.start)
    row.finish(sums, peak, total.get())

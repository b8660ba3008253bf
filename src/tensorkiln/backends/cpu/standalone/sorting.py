"""The kernels that sort, select and search."""

from __future__ import annotations

from tensorkiln.backends.cpu.llvm import I8, I64, Val, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.standalone.pointers import (
    Pointer,
    count_where,
    increment,
    operands,
    positions_where,
)
from tensorkiln.backends.cpu.standalone.sorts import Workspace, bytes_per_key, capacity_for
from tensorkiln.graph import Size, sizes
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.schedule.kernels import OperatorKernel

_CYCLES_PER_RESULT = 40
_CYCLES_PER_SEARCH = 50
_CYCLES_PER_ROW = 300
_MIN_PART = 2**13  # keys
_MIN_PARTS, _MAX_PARTS = 4, 32  # each reads the whole row, which fewer do not make up for
_SAMPLES = 512


def write_selection(routine: Routine, kernel: OperatorKernel) -> Launch:
    f, (keys, results) = routine.f, operands(routine, kernel)
    (*batch, columns), wanted = kernel.inputs[0].type.shape, kernel.result.type.shape[-1]
    rows = sizes.product(batch) * sizes.minimum(wanted, 1)
    capacity, parts = capacity_for(columns, wanted), _parts(rows, columns, wanted)
    work = rows * (columns // 4 + wanted * _CYCLES_PER_RESULT + _CYCLES_PER_ROW)
    first, last, tasks = routine.split_by_work(rows * parts, work)
    length, count, sharers = map(routine.size, (columns, wanted, parts))
    with f.loop(first, last) as unit:
        number = unit // sharers
        row, result = keys + number * length, results + number * count
        memory = routine.scratch_of(number, rows, capacity * bytes_per_key(keys.element))
        with f.when(sharers.equals(1)):
            space = Workspace(memory, keys.element, routine.size(capacity))
            space.select(row, length, count, result)
        if parts != 1:
            with f.when(sharers > 1):
                _sort_part(row, length, count, result, memory, unit % sharers, sharers)
    return routine.launch("selection", tasks, work)


def _parts(rows: Size, length: Size, count: Size) -> Size:
    """How many threads share a row. They do so only if it is long, and mostly has to be sorted."""
    spare = sizes.minimum(THREADS // sizes.maximum(rows, 1), length // _MIN_PART, _MAX_PARTS)
    is_worthwhile = sizes.is_negative(sizes.maximum(length - 4 * count, _MIN_PARTS - 1 - spare))
    return sizes.maximum(spare * is_worthwhile, 1)


def _sort_part(
    row: Pointer, length: Val, count: Val, result: Pointer, memory: Val, part: Val, parts: Val
) -> None:
    """A sample sort without a barrier: every part sorts the same sample, and takes one range."""
    f, key = row.f, row.element
    stack = f.stack(I64, _SAMPLES * bytes_per_key(key) // I64.nbytes)
    sample = Workspace(stack, key, f.integer(_SAMPLES))
    with f.loop(0, _SAMPLES) as number:
        sample.keys[number] = row[number * length // _SAMPLES]
    sample.sort(sample.keys, sample.capacity, sample.order)
    ranks = (it % parts * _SAMPLES // parts for it in (part, part + 1))
    low, high = (sample.keys[sample.order[rank]] for rank in ranks)

    def is_before(keys: Val) -> Val:
        return (keys < low) & (part > 0)

    def is_inside(keys: Val) -> Val:
        return ~is_before(keys) & ((keys < high) | part.equals(parts - 1))

    before, inside = (count_where(row, length, it) for it in (is_before, is_inside))
    with f.when(before < count):
        space = Workspace(memory.offset(I8, before * bytes_per_key(key)), key, inside)
        for position in positions_where(row, length, is_inside):
            space.append(row, position)
        space.write_smallest(inside.min(count - before), result + before)


def write_row_sort(routine: Routine, kernel: OperatorKernel) -> Launch:
    """A merge sort, since most comparisons of two rows end at their first keys."""
    f, (keys, result) = routine.f, operands(routine, kernel)
    rows, columns = kernel.inputs[0].type.shape
    count, width = routine.size(rows), routine.size(columns)
    spare = Pointer(routine.scratch_of(f.integer(0), 1, rows * I64.nbytes), I64)
    with f.loop(0, count) as number:
        result[number] = number
    run = Variable(f.integer(1))
    with f.repeat() as leave_if:
        leave_if((length := run.get()) >= count)
        run.set(2 * length)
        with f.loop(0, count) as number:
            spare[number] = result[number]
        with f.loop(0, count - length, 2 * length) as start:
            middle, end = start + length, count.min(start + 2 * length)
            left, right = Variable(start), Variable(middle)
            with f.loop(start, end) as place:
                i, j = left.get(), right.get()
                a, b = spare[i], spare[j.min(end - 1)]
                compared = (j < end).select(width, 0)
                is_right_less = _precedes(keys + b * width, keys + a * width, compared)
                takes_right = is_right_less | i.equals(middle)
                result[place] = takes_right.select(b, a)
                increment(left, takes_right.select(0, 1))
                increment(right, takes_right.select(1, 0))
    return routine.launch("sort", sizes.minimum(rows, 1), rows * _CYCLES_PER_ROW)


def _precedes(a: Pointer, b: Pointer, width: Val) -> Val:
    f = a.f
    column, is_less = Variable(f.integer(0)), Variable(width < 0)
    with f.repeat() as leave_if:
        leave_if((at := increment(column)) >= width)
        x, y = a[at], b[at]
        is_less.set(x < y)
        leave_if(~x.equals(y))
    return is_less.get()


def write_search(routine: Routine, kernel: OperatorKernel) -> Launch:
    f, (edges, x, result) = routine.f, operands(routine, kernel)
    length, queries = (routine.size(it.type.shape[-1]) for it in kernel.inputs)
    work = kernel.result.type.size * _CYCLES_PER_SEARCH
    first, last, tasks = routine.split_by_work(kernel.result.type.size, work)
    with f.loop(first, last) as number:
        row, query = edges + number // queries * length, x[number]
        passed, remaining = Variable(f.integer(0)), Variable(length)
        with f.repeat() as leave_if:
            leave_if((left := remaining.get()).equals(0))
            start, half = passed.get(), left >> 1
            passed.set((row[start + half] <= query).select(start + left - half, start))
            remaining.set(half)
        result[number] = passed.get()
    return routine.launch("search", tasks, work)

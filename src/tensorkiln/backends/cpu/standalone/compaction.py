"""The kernels of `NonZero`."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.llvm import Val, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.standalone.pointers import (
    count_where,
    increment,
    operands,
    positions_where,
)
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.kernels import OperatorKernel
from tensorkiln.schedule.standalone.compaction import BLOCK

_TESTS_PER_CYCLE = 16
_CYCLES_PER_INDEX = 3


def write_count(routine: Routine, kernel: OperatorKernel) -> Launch:
    f, (mask, starts), size = routine.f, operands(routine, kernel), kernel.inputs[0].type.size
    total, length = Variable(f.integer(0)), routine.size(size)
    with f.loop(0, routine.size(kernel.result.type.size)) as block:
        count = count_where(mask + block * BLOCK, (length - block * BLOCK).min(BLOCK), _is_true)
        starts[block] = increment(total, count)
    return routine.launch("count", 1, size // _TESTS_PER_CYCLE)


def write_listing(routine: Routine, kernel: OperatorKernel) -> Launch:
    f, (mask, starts, result) = routine.f, operands(routine, kernel)
    given, counted = (it.type for it in kernel.inputs)
    work = given.size // _TESTS_PER_CYCLE + kernel.result.type.size * _CYCLES_PER_INDEX
    first, last, tasks = routine.split_by_work(counted.size - 1, work)
    *outer, width = (routine.size(it) for it in given.shape)
    count, start = routine.size(kernel.result.type.shape[1]), first * BLOCK
    length = routine.size(given.size).min(last * BLOCK) - start
    place, row_start = Variable(starts[first]), Variable(-width)
    row = [Variable(f.integer(0)) for _ in outer]
    for found in positions_where(mask + start, length, _is_true):
        position, column = start + found, result + increment(place)
        with f.when(position >= row_start.get() + width):  # divisions are slow, so once a row
            row_start.set(position // width * width)
            for coordinate, value in zip(row, _unravelled(position // width, outer), strict=True):
                coordinate.set(value)
        for axis, value in enumerate([*(it.get() for it in row), position - row_start.get()]):
            column[count * axis] = value
    return routine.launch("listing", tasks, work)


def _is_true(flags: Val) -> Val:
    return flags.compare("ne", 0)


def _unravelled(position: Val, shape: Sequence[Val]) -> list[Val]:
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(position % size)
        position = position // size
    return [position, *reversed(coordinates)][: len(shape)]

"""Where attention's operands lie, and how their rows are loaded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.llvm import F32, I32, Function, Operand, Val, part_of
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.schedule.formulas import Load
from tensorkiln.schedule.kernels import Attend
from tensorkiln.tensor.dtypes import DType


class Floats(NamedTuple):
    """A matrix of float32, whose rows are `stride` elements apart."""

    address: Val
    stride: int

    @staticmethod
    def scratch(routine: Routine, rows: int, columns: int) -> Floats:
        """Rows are padded to whole vectors."""
        stride = round_up(columns, routine.target.lanes)
        return Floats(routine.scratch(rows * stride * F32.nbytes), stride)

    def at(self, row: Operand, column: Operand = 0) -> Val:
        return self.address.offset(F32, row * self.stride).offset(F32, column)

    def starting(self, row: Operand, column: Operand = 0) -> Floats:
        return Floats(self.at(row, column), self.stride)

    def scalar(self, row: Operand, column: Operand = 0) -> Val:
        return self.address.function.load(F32, self.at(row, column))

    def vector(self, row: Operand, column: Operand = 0) -> Val:
        f = self.address.function
        return f.load(F32.times(f.target.lanes), self.at(row, column))

    def store(self, value: Val, row: Operand, column: Operand = 0) -> None:
        self.address.function.store(value, self.at(row, column))

    def clear(self, rows: Operand) -> None:
        f = self.address.function
        f.clear(self.address, f.integer(rows * self.stride * F32.nbytes))


class Columns(NamedTuple):
    """The `width` elements of a row, from `start`, that one vector holds."""

    start: Operand
    width: Operand

    def load(self, row: Val, dtype: DType = DType.float32) -> Val:
        """Widened to float32. The other lanes are 0."""
        f, element = row.function, casts.memory_type(dtype)
        vector = f.load(
            element.times(f.target.lanes), row.offset(element, self.start), self._mask(f)
        )
        return casts.cast(vector, dtype, DType.float32)

    def store(self, vector: Val, row: Val) -> None:
        row.function.store(vector, row.offset(F32, self.start), self._mask(row.function))

    def _mask(self, f: Function) -> Val | None:
        return None if self.width == f.target.lanes else lanes_below(f.integer(self.width))


class Row(NamedTuple):
    """One query of one head: `point` binds both, and the batch."""

    kernel: Attend
    point: Point

    def seen_keys(self) -> tuple[Val, Val]:
        """The first key and the end, both among the keys. The end is not before the first."""
        kernel, point = self
        length = point.index(kernel.key.limit)
        first = point.load(kernel.first).max(0).min(length)
        return first, point.load(kernel.end).min(length).max(first)

    def bias(self, key: Operand) -> Val:
        kernel, point = self
        assert kernel.bias is not None
        return point.at({kernel.key: point.f.integer(key)}).address(kernel.bias)

    def sink(self) -> Val | None:
        return self.point.load(self.kernel.sinks) if self.kernel.sinks else None

    def partial(self, split: Val) -> Val:
        """The address of its unscaled sums. Their peak and their total follow."""
        kernel, point = self
        return point.at({kernel.split: split}).address(kernel.partials)


class Task:
    """The rows of one group, and one split of their keys."""

    def __init__(self, routine: Routine, kernel: Attend, number: Val) -> None:
        """`number` counts batches, groups and splits, the last running fastest."""
        self.routine, self.kernel, self.f = routine, kernel, routine.f
        self._splits, groups = routine.size(kernel.split.limit), routine.size(kernel.group.limit)
        self._split, number = number % self._splits, number // self._splits
        self._group = number % groups
        self._point = Point(routine, {kernel.batch: number // groups, kernel.group: self._group})
        self.is_partial = self._splits > 1

    def row(self, query: Val, member: Operand) -> Row:
        kernel = self.kernel
        head = self._group * kernel.group_size + member
        return Row(kernel, self._point.at({kernel.query: query, kernel.head: head}))

    def own_keys(self, first: Val, end: Val) -> tuple[Val, Val]:
        """This split's part of a range."""
        start, stop = part_of(self._split, end - first, self._splits)
        return first + start, first + stop

    def address(self, cache: Load, key: Val) -> Val:
        """Of a row of the keys or of the values."""
        return self._point.at({self.kernel.key: key}).address(cache)

    def prefetch(self, key: Val, level: int) -> None:
        """A key and its value."""
        kernel = self.kernel
        for cache, size in [(kernel.keys, kernel.key_size), (kernel.values, kernel.value_size)]:
            row = self.address(cache, key)
            for offset in self.f.unrolled(size * cache.dtype.itemsize, CACHE_LINE):
                self.f.prefetch(row + offset, level)

    def destination(self, row: Row) -> Val:
        """Where the row's sums go: unscaled to its partial result, or scaled to the result."""
        result = row.point.address(self.kernel.result)
        return self.is_partial.select(row.partial(self._split), result)

    def store_statistics(self, destination: Val, peak: Val, total: Val) -> None:
        with self.f.when(self.is_partial):
            for number, value in enumerate([peak, total], self.kernel.value_size):
                self.f.store(value, destination.offset(F32, number))


def tiles(f: Function, count: int, size: int) -> Iterator[tuple[Operand, int]]:
    """The start and size of each tile. The body is emitted for whole tiles, and for the rest."""
    whole = count - count % size
    if whole == size:
        yield 0, size
    elif whole:
        with f.loop(0, whole, size) as start:
            yield start, size
    if whole < count:
        yield whole, count - whole


def column_tiles(f: Function, count: int, vectors: int) -> Iterator[list[Columns]]:
    """`tiles` of a row, of so many vectors each."""
    lanes = f.target.lanes
    for start, size in tiles(f, count, vectors * lanes):
        yield [Columns(start + at, min(lanes, size - at)) for at in range(0, size, lanes)]


def lanes_below(count: Val) -> Val:
    f, lanes = count.function, count.function.target.lanes
    return f.numbers(I32, range(lanes)) < count.min(lanes).resized(I32)


def splat(f: Function, number: float) -> Val:
    return f.constant(F32.times(f.target.lanes), number)


def round_up(count: int, step: int) -> int:
    return count + -count % step

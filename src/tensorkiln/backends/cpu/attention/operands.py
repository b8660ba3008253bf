"""Where attention's operands lie, and how their rows are loaded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.llvm import F32, I32, I64, Function, Operand, Val, part_of
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.schedule.kernels import Heads, Strided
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
    """One query of one head."""

    routine: Routine
    heads: Heads
    batch: Val
    head: Val
    query: Val

    def address(self, tensor: Strided) -> Val:
        """Of its row of the query, the bias or the result."""
        return _address(self.routine, tensor, self.batch, self.head, self.query)

    def partial(self, split: Val) -> Val:
        index = self.batch, self.head, self.query, split
        return _address(self.routine, self.heads.partials, *index)

    def seen_keys(self) -> tuple[Val, Val]:
        """The first key and the end, both among the keys. The end is not before the first."""
        routine, length = self.routine, self.routine.size(self.heads.length)
        first, end = (
            routine.f.load(I64, _address(routine, it, self.batch, self.query)).min(length)
            for it in (self.heads.first, self.heads.end)
        )
        return first.max(0), end.max(first.max(0))

    def sink(self) -> Val | None:
        routine, sinks = self.routine, self.heads.sinks
        return routine.f.load(F32, _address(routine, sinks, self.head)) if sinks else None


class Task:
    """The rows of one group, and one split of their keys."""

    def __init__(self, routine: Routine, heads: Heads, number: Val) -> None:
        """`number` counts batches, groups and splits, the last running fastest."""
        self.routine, self.heads, self.f = routine, heads, routine.f
        self._splits, groups = routine.size(heads.splits), routine.size(heads.groups)
        self._split, number = number % self._splits, number // self._splits
        self._batch, self._group = number // groups, number % groups
        self.is_partial = self._splits > 1

    def row(self, query: Val, member: Operand) -> Row:
        head = self._group * self.heads.group_size + member
        return Row(self.routine, self.heads, self._batch, head, query)

    def own_keys(self, first: Val, end: Val) -> tuple[Val, Val]:
        """This split's part of a range."""
        start, stop = part_of(self._split, end - first, self._splits)
        return first + start, first + stop

    def address(self, cache: Strided, key: Val) -> Val:
        """Of a row of the keys or of the values."""
        return _address(self.routine, cache, self._batch, self._group, key)

    def prefetch(self, key: Val, level: int, count: int = 1) -> None:
        """So many keys, and their values."""
        heads = self.heads
        for cache, size in [(heads.keys, heads.key_size), (heads.values, heads.value_size)]:
            first, stride = self.address(cache, key), self.routine.size(cache.strides[2])
            for number in range(count):
                row = first.offset(casts.memory_type(cache.dtype), stride * number)
                for offset in self.f.unrolled(size * cache.dtype.itemsize, CACHE_LINE):
                    self.f.prefetch(row + offset, level)

    def destination(self, row: Row) -> Val:
        """Where the row's sums go: unscaled to its partial result, or scaled to the result."""
        return self.is_partial.select(row.partial(self._split), row.address(self.heads.result))

    def store_statistics(self, destination: Val, peak: Val, total: Val) -> None:
        with self.f.when(self.is_partial):
            for number, value in enumerate([peak, total], self.heads.value_size):
                self.f.store(value, destination.offset(F32, number))


def _address(routine: Routine, tensor: Strided, *index: Val) -> Val:
    element = casts.memory_type(tensor.dtype)
    address = routine.address(tensor.buffer).offset(element, routine.size(tensor.start))
    for coordinate, stride in zip(index, tensor.strides, strict=True):
        address = address.offset(element, coordinate * routine.size(stride))
    return address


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

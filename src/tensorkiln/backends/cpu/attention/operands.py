"""Where attention's operands lie, how their rows are loaded, and how results are stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.formulas import evaluate
from tensorkiln.backends.cpu.llvm import F32, I32, Function, Operand, Val, exchanged
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.backends.cpu.transcendental import minimax
from tensorkiln.schedule.formulas import Accumulator, postorder
from tensorkiln.schedule.heads import Heads, Strided
from tensorkiln.tensor.dtypes import DType

_STORED_VECTORS = 8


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

    @property
    def _point(self) -> Point:
        index = self.batch, self.head, self.query
        return Point(self.routine, dict(zip(self.heads.loops, index, strict=False)))

    def address(self, tensor: Strided) -> Val:
        """Of its row of the query or of the result."""
        return _address(self.routine, tensor, self.batch, self.head, self.query)

    def partial(self, split: Val) -> Floats:
        index = self.batch, self.head, self.query, split
        return Floats(_address(self.routine, self.heads.partials, *index), 0)

    def seen_keys(self) -> tuple[Val, Val]:
        """The first key and the end. Unless the range is empty, it lies among the keys."""
        length = self.routine.size(self.heads.length)
        if not self.heads.seen:
            return length.like(0), length
        first, end = (evaluate(it, self._point) for it in self.heads.seen)
        return first.max(0), end.min(length)

    def score(self, products: Val, key: Val, may_overrun: bool = False) -> Val:
        """For a vector of keys, which may run past the last one only if that is said."""
        if not (formula := self.heads.score):
            return products
        point = self._point.vector(self.heads.loops[-1], key, products.lanes)
        point = point.masked_to(self.routine.size(self.heads.length)) if may_overrun else point
        point.values.update(
            {it: products for it in postorder([formula]) if type(it) is Accumulator}
        )
        return evaluate(formula, point)

    def prefetch(self) -> None:
        """Its query, and the place for its result."""
        heads = self.heads
        for tensor, size in (heads.query, heads.key_size), (heads.result, heads.value_size):
            _prefetch_bytes(self.address(tensor), size * F32.nbytes, 2)

    def finish(self, sums: Floats, peak: Val, total: Val) -> None:
        """Store the result: the weighted sums of the values, over the total of the weights."""
        f, heads = self.routine.f, self.heads
        if heads.sink:
            total += minimax.exp(evaluate(heads.sink, self._point) - peak)
        is_empty = total.equals(0)  # its sums are 0, and dividing them by 0 gives NaN
        if heads.zeroed == "none":
            is_empty &= self.routine.size(heads.length).equals(0)
        if heads.zeroed == "nan":
            with f.when(total.is_nan()):
                self._weigh_by_zero(sums)
            is_empty |= total.is_nan()
        _store_row(
            sums,
            heads.value_size,
            total.like(1) / is_empty.select(1, total),
            self.address(heads.result),
        )

    def _weigh_by_zero(self, sums: Floats) -> None:
        """The sums are 0, but for the columns in which a value is not finite."""
        f, heads = self.routine.f, self.heads
        sums.clear(1)
        with f.loop(0, self.routine.size(heads.length)) as key:
            group = self.head // heads.group_size
            value = _address(self.routine, heads.values, self.batch, group, key)
            for (columns,) in column_tiles(f, heads.value_size, 1):
                old = sums.vector(0, columns.start)
                new = columns.load(value, heads.values.dtype).multiply_add(0, old)
                sums.store(new, 0, columns.start)


class Task:
    """The rows of one group, and one split of their keys."""

    def __init__(self, routine: Routine, heads: Heads, number: Val) -> None:
        """`number` counts batches, groups and splits, the last running fastest."""
        self.routine, self.heads, self.f = routine, heads, routine.f
        splits, groups = routine.size(heads.splits), routine.size(heads.groups)
        self.split, number = number % splits, number // splits
        self._batch, self._group = number // groups, number % groups
        self.group_rows = routine.size(heads.group_rows)

    def row(self, number: Val) -> Row:
        size = self.heads.group_size
        head = self._group * size
        head, query = (head, number) if size == 1 else (head + number % size, number // size)
        return Row(self.routine, self.heads, self._batch, head, query)

    def address(self, cache: Strided, key: Val) -> Val:
        """Of a row of the keys or of the values."""
        return _address(self.routine, cache, self._batch, self._group, key)

    def prefetch(self, key: Val, level: int, count: int = 1, groups_ahead: Operand = 0) -> None:
        """So many keys, and their values."""
        heads = self.heads
        for cache, size in [(heads.keys, heads.key_size), (heads.values, heads.value_size)]:
            first = _address(self.routine, cache, self._batch, self._group + groups_ahead, key)
            stride = self.routine.stride(cache.strides[2], cache.buffer)
            for number in range(count):
                row = first.offset(casts.memory_type(cache.dtype), stride * number)
                _prefetch_bytes(row, size * cache.dtype.itemsize, level)

    def finish(self, row: Row, sums: Floats, peak: Val, total: Val) -> None:
        """Store the row's result, or this split's partial result."""
        size, is_partial = self.heads.value_size, self.routine.size(self.heads.splits) > 1
        with self.f.when(~is_partial):
            row.finish(sums, peak, total)
        if self.heads.splits != 1:
            with self.f.when(is_partial):
                partial = row.partial(self.split)
                _store_row(sums, size, 1, partial.address)
                partial.store(peak, 0, size)
                partial.store(total, 0, size + 1)


class Strip(NamedTuple):
    """A few rows of a group. The last strip is filled up with copies of the last row."""

    task: Task
    number: Val  # in its tile
    top: Val  # its first row
    height: int

    def row(self, number: Operand) -> Row:
        return self.task.row((self.top + number).min(self.task.group_rows - 1))

    @property
    def own_rows(self) -> Val:
        """How many are not copies."""
        return (self.task.group_rows - self.top).min(self.height)


def _store_row(sums: Floats, size: int, factor: Operand, address: Val) -> None:
    for tile in column_tiles(address.function, size, _STORED_VECTORS):
        for columns in tile:
            columns.store(sums.vector(0, columns.start) * factor, address)


def _address(routine: Routine, tensor: Strided, *index: Val) -> Val:
    element = casts.memory_type(tensor.dtype)
    address = routine.address(tensor.buffer).offset(element, routine.offset(tensor.start))
    for coordinate, stride in zip(index, tensor.strides, strict=True):
        address = address.offset(element, coordinate * routine.stride(stride, tensor.buffer))
    return address


def _prefetch_bytes(address: Val, nbytes: int, level: int) -> None:
    for offset in address.function.unrolled(nbytes, CACHE_LINE):
        address.function.prefetch(address + offset, level)


def counting(f: Function, start: Operand, stop: Operand) -> Iterator[Val]:
    """A loop, as an iterator that emits its body once."""
    with f.loop(start, stop) as index:
        yield index


def _tiles(f: Function, count: int, size: int) -> Iterator[tuple[Operand, int]]:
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
    """`_tiles` of a row, of nearly equal numbers of at most so many vectors."""
    lanes = f.target.lanes
    needed = math.ceil(count / lanes)
    vectors = math.ceil(needed / math.ceil(needed / vectors))
    for start, size in _tiles(f, count, vectors * lanes):
        yield [Columns(start + at, min(lanes, size - at)) for at in range(0, size, lanes)]


def reduce_each(vectors: list[Val], combine: Callable[[Val, Val], Val]) -> Val:
    """Each vector's lanes combined, as one short vector. Each round halves their number."""
    count, bit = len(vectors), 1
    if count > vectors[0].lanes:
        halves = vectors[: count // 2], vectors[count // 2 :]
        return Val.followed_by(*(reduce_each(it, combine) for it in halves))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, bit = [combine(*exchanged(a, b, bit)) for a, b in pairs], 2 * bit
    (results,) = vectors
    while results.lanes > count:
        results = combine(*results.pieces(results.lanes // 2))
    return results


def lanes_below(count: Val) -> Val:
    f, lanes = count.function, count.function.target.lanes
    return f.numbers(I32, range(lanes)) < count.min(lanes).max(0).resized(I32)


def splat(f: Function, number: float) -> Val:
    return f.constant(F32.times(f.target.lanes), number)


def round_up(count: int, step: int) -> int:
    return count + -count % step

"""Attention for many rows, as for a prompt: flash attention, with the rows in the vectors' lanes.

Queries, scores and sums are held transposed, a *strip* of rows at a time. Both products are then
the same microkernel, which broadcasts keys or values, and the softmax never combines lanes. A task
widens each block of keys and values once for a *tile* of strips. A strip takes only the keys from
its least `first` to its greatest `end`, and masks them only where its rows differ.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce

from tensorkiln.backends.cpu.attention import softmax
from tensorkiln.backends.cpu.attention.operands import (
    Columns,
    Floats,
    Row,
    Task,
    column_tiles,
    splat,
    tiles,
)
from tensorkiln.backends.cpu.llvm import (
    I1,
    I32,
    I64,
    PTR,
    Operand,
    Type,
    Val,
    Variable,
    part_of,
    transposed,
)
from tensorkiln.runtime.target import Target

TILE_ROWS = 128
_BLOCK = 96  # keys
_STRIP_VECTORS = 2
_UNROLLED_VECTORS = 8


def strip_rows(target: Target) -> int:
    return _STRIP_VECTORS * target.lanes


def write_flash(task: Task, tile: Val, tile_count: Val) -> None:
    height = strip_rows(task.routine.target)
    rows = task.routine.size(task.heads.queries * task.heads.group_size)
    first, end = part_of(tile, (rows + (height - 1)) // height, tile_count)
    _Tile(task, first * height, end - first, rows).attend()


class _Table:
    """An integer or an address for each row of a tile."""

    def __init__(self, task: Task, type: Type) -> None:
        self._f, self._type = task.f, type
        self._memory = task.routine.scratch(TILE_ROWS * type.nbytes)

    def __setitem__(self, row: Val, value: Val) -> None:
        self._f.store(value, self._memory.offset(self._type, row))

    def __getitem__(self, row: Val) -> Val:
        return self._f.load(self._type, self._memory.offset(self._type, row))

    def vector(self, row: Val) -> Val:
        type = self._type.times(self._f.target.lanes)
        return self._f.load(type, self._memory.offset(self._type, row))


class _Tile:
    def __init__(self, task: Task, start: Val, strips: Val, all_rows: Val) -> None:
        self._task, self._heads, self._f = task, task.heads, task.f
        heads, routine, target = task.heads, task.routine, task.routine.target
        self._lanes, self._height = target.lanes, strip_rows(target)
        self._offsets = range(0, self._height, self._lanes)  # of a strip's vectors
        self._width = 8 if target.registers > 16 else 6  # of the microkernel, in broadcasts
        self._start, self._rows, self._all_rows = start, strips * self._height, all_rows

        self._firsts, self._ends = _Table(task, I32), _Table(task, I32)
        self._sources, self._biases, self._destinations = (_Table(task, PTR) for _ in range(3))
        self._peaks, self._totals, self._sinks = (
            Floats.scratch(routine, 1, TILE_ROWS) for _ in range(3)
        )
        # Microkernels and transposes may run past the end of a block.
        self._keys = Floats.scratch(routine, _BLOCK + self._width, heads.key_size)
        self._values = Floats.scratch(routine, _BLOCK, heads.value_size)
        self._scores = Floats.scratch(routine, _BLOCK + max(self._width, self._lanes), self._height)
        self._queries = Floats.scratch(routine, TILE_ROWS, heads.key_size)
        self._sums = Floats.scratch(routine, TILE_ROWS, heads.value_size)

    def attend(self) -> None:
        f = self._f
        first, end, has_gaps = self._list_rows()
        start, stop = self._task.own_keys(first, end)
        self._pack_queries()
        self._sums.clear(self._rows)
        with f.loop(start, stop, _BLOCK) as block:
            count = (stop - block).min(_BLOCK)
            self._widen(block, count)
            with f.when(has_gaps):
                self._clear_unseen_values(block, count)
            with f.loop(0, self._rows, self._height) as strip:
                self._attend_strip(strip, block, block + count, stop)
        self._finish()

    def _row(self, number: Val) -> Row:
        """The last strip is filled with copies of the last row, which give the same result."""
        number = (self._start + number).min(self._all_rows - 1)
        return self._task.row(number // self._heads.group_size, number % self._heads.group_size)

    def _strip_of(self, matrix: Floats, row: Val) -> Floats:
        """The transposed queries or sums of a strip, from this row's lane on."""
        lane = row % self._height
        return Floats(matrix.at(row - lane, lane), self._height)

    # Before and after the keys

    def _list_rows(self) -> tuple[Val, Val, Val]:
        """Returns the range of all the keys that are seen, and whether it may have gaps."""
        f, heads = self._f, self._heads
        length = self._task.routine.size(heads.length)
        least, greatest = Variable(length), Variable(f.integer(0))
        has_gaps = Variable(f.constant(I1, 0))
        with f.loop(0, self._rows) as number:
            row = self._row(number)
            first, end = row.seen_keys()
            sees_any, low, high = first < end, least.get(), greatest.get()
            is_apart = sees_any & (low < high) & ((end < low) | (high < first))
            has_gaps.set(has_gaps.get() | is_apart)
            first, end = sees_any.select(first, length), sees_any.select(end, 0)
            least.set(low.min(first))
            greatest.set(high.max(end))
            self._firsts[number], self._ends[number] = first.resized(I32), end.resized(I32)
            self._sources[number] = row.address(heads.query)
            self._destinations[number] = self._task.destination(row)
            if heads.bias:
                self._biases[number] = row.address(heads.bias)
            if (sink := row.sink()) is not None:
                self._sinks.store(sink, 0, number)
        return least.get(), greatest.get().max(least.get()), has_gaps.get()

    def _pack_queries(self) -> None:
        f, heads = self._f, self._heads
        with f.loop(0, self._rows, self._lanes) as row:
            self._peaks.store(splat(f, softmax.FIRST_PEAK), 0, row)
            self._totals.store(splat(f, 0), 0, row)
            packed = self._strip_of(self._queries, row)
            for (columns,) in column_tiles(f, heads.key_size, 1):
                for number, vector in enumerate(self._gather(self._sources, row, columns)):
                    packed.store(vector * heads.scale, columns.start + number)

    def _gather(self, addresses: _Table, row: Val, columns: Columns) -> list[Val]:
        """A vector of rows for each of the columns."""
        return transposed([columns.load(addresses[row + it]) for it in range(self._lanes)])

    def _finish(self) -> None:
        f, task, lanes = self._f, self._task, self._lanes
        with f.loop(0, self._rows, lanes) as row:
            peak, total = self._peaks.vector(0, row), self._totals.vector(0, row)
            sink = self._sinks.vector(0, row) if self._heads.sinks else None
            factor = task.is_partial.select(1, softmax.normaliser(peak, total, sink))
            sums = self._strip_of(self._sums, row)
            for (columns,) in column_tiles(f, self._heads.value_size, 1):
                results = [sums.vector(columns.start + it) * factor for it in range(lanes)]
                for lane, result in enumerate(transposed(results)):
                    columns.store(result, self._destinations[row + lane])
        with f.loop(0, task.is_partial.select(self._rows, 0)) as row:
            statistics = self._peaks.scalar(0, row), self._totals.scalar(0, row)
            task.store_statistics(self._destinations[row], *statistics)

    # A block of keys

    def _widen(self, block: Val, count: Val) -> None:
        f, heads = self._f, self._heads
        with f.loop(0, count) as key:
            for cache, size, wide in [
                (heads.keys, heads.key_size, self._keys),
                (heads.values, heads.value_size, self._values),
            ]:
                source = self._task.address(cache, block + key)
                for tile in column_tiles(f, size, _UNROLLED_VECTORS):
                    for columns in tile:
                        wide.store(columns.load(source, cache.dtype), key, columns.start)
        self._keys.starting(count).clear(self._width)  # stale bits may be subnormal, and so slow

    def _clear_unseen_values(self, block: Val, count: Val) -> None:
        """A weight of 0 would not hide a NaN."""
        f = self._f
        with f.loop(0, count) as key:
            is_seen = Variable(f.constant(I1, 0))
            with f.loop(0, self._rows, self._lanes) as row:
                is_seen.set(is_seen.get() | self._sees(row, block + key).any())
            with f.when(~is_seen.get()):
                self._values.starting(key).clear(1)

    def _sees(self, row: Val, key: Val) -> Val:
        place = key.resized(I32)
        return (self._firsts.vector(row) <= place) & (self._ends.vector(row) > place)

    def _attend_strip(self, strip: Val, block: Val, block_end: Val, last_end: Val) -> None:
        f = self._f

        def extreme(table: _Table, kind: str) -> Val:
            vectors = [table.vector(strip + it) for it in self._offsets]
            return reduce(getattr(Val, kind), vectors).reduced(f"s{kind}").resized(I64)

        start = extreme(self._firsts, "min").max(block)
        stop = extreme(self._ends, "max").min(block_end)
        with f.when(start < stop):
            count = stop - start
            self._score(strip, block, start, count, last_end)
            if (cap := self._heads.softcap) > 0:
                self._rewrite_scores(count, lambda scores, *_: softmax.soft_capped(scores, cap))
            if self._heads.bias:
                self._add_bias(strip, start, count)
            is_edge = (extreme(self._firsts, "max") > start) | (extreme(self._ends, "min") < stop)
            with f.when(is_edge):
                self._mask(strip, start, count)
            decays = self._weigh(strip, count)
            self._add_values(strip, self._values.starting(start - block), count, decays)

    def _score(self, strip: Val, block: Val, start: Val, count: Val, last_end: Val) -> None:
        f, queries = self._f, self._strip_of(self._queries, strip)
        with f.loop(0, count, self._width) as key:
            ahead = start + key + _BLOCK
            with f.loop(ahead, last_end.min(ahead + self._width)) as coming:
                self._task.prefetch(coming, 2)
            keys = self._keys.starting(start - block + key)
            products = self._multiply(
                lambda step, number: keys.scalar(number, step),
                self._width,
                queries,
                self._heads.key_size,
            )
            for number, at, scores in products:
                self._scores.starting(key).store(scores, number, at)

    def _rewrite_scores(self, count: Val, rewrite: Callable[[Val, Val, int], Val]) -> None:
        """`rewrite` takes a vector of scores, its key, and its offset in the strip."""
        with self._f.loop(0, count) as key:
            for at in self._offsets:
                self._scores.store(rewrite(self._scores.vector(key, at), key, at), key, at)

    def _mask(self, strip: Val, start: Val, count: Val) -> None:
        def masked(scores: Val, key: Val, at: int) -> Val:
            return self._sees(strip + at, start + key).select(scores, -math.inf)

        self._rewrite_scores(count, masked)

    def _add_bias(self, strip: Val, start: Val, count: Val) -> None:
        f, heads = self._f, self._heads
        assert heads.bias is not None
        _, by_head, by_query = heads.bias.strides
        if by_query == 0 and (by_head == 0 or heads.group_size == 1):
            shared = Floats(self._biases[strip], 1).starting(start)
            self._rewrite_scores(count, lambda scores, key, _: scores + shared.scalar(key))
            return
        with f.loop(0, self._height, self._lanes) as at, f.loop(0, count, self._lanes) as key:
            scores = self._scores.starting(key, at)
            biases = self._gather(self._biases, strip + at, Columns(start + key, count - key))
            for number, bias in enumerate(biases):
                scores.store(scores.vector(number) + bias, number)

    def _weigh(self, strip: Val, count: Val) -> dict[int, Val]:
        """Turn the scores into weights. Returns the factors for the earlier sums."""
        f, offsets = self._f, self._offsets
        old_peaks = {at: self._peaks.vector(0, strip + at) for at in offsets}
        rising = {at: Variable(old_peaks[at]) for at in offsets}
        with f.loop(0, count) as key:
            for at in offsets:
                rising[at].set(rising[at].get().max(self._scores.vector(key, at)))
        peaks = {at: rising[at].get() for at in offsets}
        totals = {at: Variable(splat(f, 0)) for at in offsets}
        with f.loop(0, count) as key:
            for at in offsets:
                weights = softmax.weight(self._scores.vector(key, at), peaks[at])
                self._scores.store(weights, key, at)
                totals[at].set(totals[at].get() + weights)
        decays = {at: softmax.weight(old_peaks[at], peaks[at]) for at in offsets}
        for at in offsets:
            total = self._totals.vector(0, strip + at).multiply_add(decays[at], totals[at].get())
            self._totals.store(total, 0, strip + at)
            self._peaks.store(peaks[at], 0, strip + at)
        return decays

    def _add_values(self, strip: Val, values: Floats, count: Val, decays: dict[int, Val]) -> None:
        for column, width in tiles(self._f, self._heads.value_size, self._width):
            sums = self._strip_of(self._sums, strip).starting(column)
            products = self._multiply(values.starting(0, column).scalar, width, self._scores, count)
            for number, at, added in products:
                sums.store(sums.vector(number, at).multiply_add(decays[at], added), number, at)

    def _multiply(
        self, left: Callable[[Val, int], Val], width: int, right: Floats, depth: Operand
    ) -> Iterator[tuple[int, int, Val]]:
        """The microkernel: the sums of `left(step, number) * right[step, at]` over the steps."""
        f = self._f
        sums = {(it, at): Variable(splat(f, 0)) for it in range(width) for at in self._offsets}
        with f.loop(0, depth) as step:
            vectors = {at: right.vector(step, at) for at in self._offsets}
            for number in range(width):
                scalar = left(step, number)
                for at, vector in vectors.items():
                    sums[number, at].set(vector.multiply_add(scalar, sums[number, at].get()))
        return ((*place, it.get()) for place, it in sums.items())

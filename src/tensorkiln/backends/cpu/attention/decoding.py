"""Attention for few rows, as when a model generates a token.

A key or value is loaded and widened once for a tile of rows: those of one query or, if a group has
few heads, of several. The next block is prefetched at an even pace through all the passes over this
one, so that memory is never idle.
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
    lanes_below,
    splat,
    tiles,
)
from tensorkiln.backends.cpu.llvm import Operand, Val, Variable, exchanged
from tensorkiln.graph import sizes
from tensorkiln.runtime.target import Target

_BLOCK = 64  # keys
_STEP = 4  # keys, whose dot products are reduced together
_UNROLLED_VECTORS = 4  # of a key
_MAX_VECTORS = 8  # of a value, in one pass
_MAX_JOINED = 4  # queries


def write_decoding(task: Task) -> None:
    f, heads = task.f, task.heads
    queries, single = task.routine.size(heads.queries), _Decoder(task, 1)
    together = min(_max_tile_rows(f.target) // heads.group_size, _MAX_JOINED)
    if together < 2 or sizes.at_most(heads.queries, 1):
        with f.loop(0, queries) as query:
            single.attend(query)
        return
    joint = _Decoder(task, together)
    with f.loop(0, queries, together) as start:
        # Ranges that meet leave no key between them that must not be read.
        firsts, ends = joint.ranges(start)
        can_join = (start + 1 < queries) & (reduce(Val.max, firsts) <= reduce(Val.min, ends))
        with f.when(can_join):
            joint.attend(start)
        with f.when(~can_join), f.loop(start, queries.min(start + together)) as query:
            single.attend(query)


def _max_tile_rows(target: Target) -> int:
    return _accumulators(target) // _STEP


def _accumulators(target: Target) -> int:
    return target.registers * 3 // 4


class _Decoder:
    """For the rows of a fixed number of queries. The last query stands in for those beyond it."""

    def __init__(self, task: Task, queries: int) -> None:
        self._task, self._heads, self._f = task, task.heads, task.f
        heads, routine, rows = task.heads, task.routine, queries * task.heads.group_size
        self._lanes, self._query_count, self._rows = routine.target.lanes, queries, rows
        self._queries = Floats.scratch(routine, rows, heads.key_size)
        self._sums = Floats.scratch(routine, rows, heads.value_size)
        self._scores = Floats.scratch(routine, rows, _BLOCK)
        # A peak or a decay fills a vector. A total is spread over the lanes of one.
        self._peaks, self._decays, self._totals = (
            Floats.scratch(routine, rows, 1) for _ in range(3)
        )

        row_tiles = math.ceil(rows / _max_tile_rows(routine.target))
        self._tile_rows = math.ceil(rows / row_tiles)
        self._tile_vectors = min(_accumulators(routine.target) // self._tile_rows, _MAX_VECTORS)
        passes = row_tiles * (1 + math.ceil(heads.value_size / self._lanes / self._tile_vectors))
        self._prefetches_per_step = math.ceil(_STEP / passes)
        self._prefetched = Variable(task.f.integer(0))
        self._prefetch_end = Variable(task.f.integer(0))

    def ranges(self, query: Val) -> tuple[list[Val], list[Val]]:
        """The first key of each query, and the end of each."""
        rows = map(self._f.integer, range(0, self._rows, self._heads.group_size))
        ranges = [self._row(query, row).seen_keys() for row in rows]
        return [first for first, _ in ranges], [end for _, end in ranges]

    def attend(self, query: Val) -> None:
        f, task, rows = self._f, self._task, self._rows
        firsts, ends = self.ranges(query)
        first, end = reduce(Val.min, firsts), reduce(Val.max, ends)
        start, stop = task.own_keys(first, end)
        self._prefetch_end.set(end)  # this thread is likely to take the next split too
        with f.loop(start, stop.min(start + _BLOCK)) as key:
            task.prefetch(key, 1)
        with f.loop(0, rows) as row:
            self._begin(query, row)
        with f.loop(start, stop, _BLOCK) as block:
            count = (stop - block).min(_BLOCK)
            self._prefetched.set(block + count)
            for top, height in tiles(f, rows, self._tile_rows):
                self._score([top + it for it in range(height)], block, count)
            with f.loop(0, rows) as row:
                self._weigh(query, row, block, count)
            for top, height in tiles(f, rows, self._tile_rows):
                self._add_values([top + it for it in range(height)], block, count)
        with f.loop(0, rows) as row:
            self._finish(query, row)

    def _row(self, query: Val, number: Val) -> Row:
        if self._query_count == 1:
            return self._task.row(query, number)
        last, size = self._task.routine.size(self._heads.queries) - 1, self._heads.group_size
        return self._task.row((query + number // size).min(last), number % size)

    def _begin(self, query: Val, row: Val) -> None:
        f, heads = self._f, self._heads
        source = self._row(query, row).address(heads.query)
        for (columns,) in column_tiles(f, heads.key_size, 1):
            self._queries.store(columns.load(source) * heads.scale, row, columns.start)
        for (columns,) in column_tiles(f, heads.value_size, 1):
            self._sums.store(splat(f, 0), row, columns.start)
        self._peaks.store(splat(f, softmax.FIRST_PEAK), row)
        self._totals.store(splat(f, 0), row)

    def _score(self, rows: list[Operand], block: Val, count: Val) -> None:
        """The last step repeats the last key, so as to read no other."""
        f, heads = self._f, self._heads
        with f.loop(0, count, _STEP) as step:
            self._prefetch()
            places = [block + (step + it).min(count - 1) for it in range(_STEP)]
            keys = [self._task.address(heads.keys, it) for it in places]
            products = [[Variable(splat(f, -0.0)) for _ in keys] for _ in rows]
            for tile in column_tiles(f, heads.key_size, _UNROLLED_VECTORS):
                for columns in tile:
                    queries = [self._queries.vector(row, columns.start) for row in rows]
                    for number, key in enumerate(keys):
                        part = columns.load(key, heads.keys.dtype)
                        for query, sums in zip(queries, products, strict=True):
                            sums[number].set(part.multiply_add(query, sums[number].get()))
            for row, sums in zip(rows, products, strict=True):
                self._scores.store(_lane_sums([it.get() for it in sums]), row, step)

    def _weigh(self, query: Val, row: Val, block: Val, count: Val) -> None:
        """Turn a row's scores into weights."""
        f, heads, old_peak = self._f, self._heads, self._peaks.vector(row)
        peaks, totals = Variable(old_peak), Variable(splat(f, 0))
        with f.loop(0, count, self._lanes) as at:
            is_inside = lanes_below(count - at)
            if self._query_count > 1:
                first, end = (it - (block + at) for it in self._row(query, row).seen_keys())
                is_inside &= lanes_below(end) & ~lanes_below(first)
            scores = is_inside.select(self._scores.vector(row, at), 0)
            scores = softmax.soft_capped(scores, heads.softcap)
            if heads.bias:
                bias = self._row(query, row).address(heads.bias)
                scores += Columns(block + at, count - at).load(bias)
            scores = is_inside.select(scores, -math.inf)
            self._scores.store(scores, row, at)
            peaks.set(peaks.get().max(scores))
        peak = _across_lanes(peaks.get(), Val.max)
        with f.loop(0, count, self._lanes) as at:
            weights = softmax.weight(self._scores.vector(row, at), peak)
            self._scores.store(weights, row, at)
            totals.set(totals.get() + weights)
        decay = softmax.weight(old_peak, peak)
        self._peaks.store(peak, row)
        self._decays.store(decay, row)
        self._totals.store(self._totals.vector(row).multiply_add(decay, totals.get()), row)

    def _add_values(self, rows: list[Operand], block: Val, count: Val) -> None:
        f, heads = self._f, self._heads
        for tile in column_tiles(f, heads.value_size, self._tile_vectors):
            added = [[Variable(splat(f, 0)) for _ in tile] for _ in rows]
            for at in self._places(count):
                value = self._task.address(heads.values, block + at)
                weights = [self._scores.scalar(row, at) for row in rows]
                for number, columns in enumerate(tile):
                    part = columns.load(value, heads.values.dtype)
                    for weight, sums in zip(weights, added, strict=True):
                        sums[number].set(part.multiply_add(weight, sums[number].get()))
            for row, sums in zip(rows, added, strict=True):
                decay = self._decays.vector(row)
                for columns, new in zip(tile, sums, strict=True):
                    old = self._sums.vector(row, columns.start)
                    self._sums.store(old.multiply_add(decay, new.get()), row, columns.start)

    def _places(self, count: Val) -> Iterator[Val]:
        """`range(count)`, with whole steps unrolled."""
        whole = count - count % _STEP
        with self._f.loop(0, whole, _STEP) as step:
            self._prefetch()
            yield from (step + it for it in range(_STEP))
        with self._f.loop(whole, count) as at:
            yield at

    def _finish(self, query: Val, number: Val) -> None:
        task, row = self._task, self._row(query, number)
        peak = self._peaks.scalar(number)
        total = _across_lanes(self._totals.vector(number), Val.__add__).lane(0)
        factor = task.is_partial.select(1, softmax.normaliser(peak, total, row.sink()))
        destination = task.destination(row)
        for (columns,) in column_tiles(self._f, self._heads.value_size, 1):
            columns.store(self._sums.vector(number, columns.start) * factor, destination)
        task.store_statistics(destination, peak, total)

    def _prefetch(self) -> None:
        key, count = self._prefetched.get(), self._prefetches_per_step
        self._task.prefetch(key.min(self._prefetch_end.get() - count), 1, count)
        self._prefetched.set(key + count)


def _lane_sums(vectors: list[Val]) -> Val:
    """The sum of each vector's lanes, as one short vector. Each round halves their number."""
    count, bit = len(vectors), 1
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, bit = [Val.__add__(*exchanged(a, b, bit)) for a, b in pairs], 2 * bit
    (sums,) = vectors
    while sums.lanes > count:
        sums = Val.__add__(*sums.pieces(sums.lanes // 2))
    return sums


def _across_lanes(vector: Val, combine: Callable[[Val, Val], Val]) -> Val:
    """A reduction, whose result is in every lane."""
    lanes = range(vector.lanes)
    for power in range(vector.lanes.bit_length() - 1):
        vector = combine(vector, vector.shuffle(vector, [lane ^ 1 << power for lane in lanes]))
    return vector

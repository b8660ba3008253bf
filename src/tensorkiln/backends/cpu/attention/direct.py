"""Attention's products for few rows, as when a model generates a token.

Keys and values are read where they lie, and widened once for a strip. The next block is prefetched
at an even pace through all the passes over this one, so that memory is never idle.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensorkiln.backends.cpu.attention.flash import Block, outer_products
from tensorkiln.backends.cpu.attention.operands import (
    Columns,
    Floats,
    Strip,
    Task,
    column_tiles,
    reduce_each,
    splat,
)
from tensorkiln.backends.cpu.llvm import Val, Variable
from tensorkiln.runtime.target import Target

_STEP = 4  # keys, whose dot products are reduced together
_UNROLLED_VECTORS = 4  # of a key
_MAX_VECTORS = 8  # of a value, in one pass


def _accumulators(target: Target) -> int:
    return target.registers * 3 // 4


def max_height(target: Target) -> int:
    return _accumulators(target) // _STEP


class DirectProducts:
    block_size = 64
    is_bound_by_arithmetic = False

    def __init__(self, task: Task, rows: int, max_rows: int) -> None:
        """Strips are sized for so many `rows`."""
        self._task, self._heads, self._f = task, task.heads, task.f
        target = task.routine.target
        strips = math.ceil(rows / max_height(target))
        self.height, self.max_rows = math.ceil(rows / strips), max_rows
        self._vectors = min(_accumulators(target) // self.height, _MAX_VECTORS)
        passes = strips * (1 + math.ceil(task.heads.value_size / target.lanes / self._vectors))
        self._prefetches_per_step = math.ceil(_STEP / passes)
        self._prefetched = Variable(task.f.integer(0))

    def open_block(self, block: Block) -> None:
        self._block = block
        with self._f.loop(self._prefetched.get().max(block.start), block.stop) as key:
            self._task.prefetch(key, 1)
        self._prefetched.set(block.stop)

    def score(self, strip: Strip, start: Val, stop: Val, scores: Floats) -> None:
        """The last step repeats the last key, so as to read no other."""
        f, heads = self._f, self._heads
        rows = [strip.row(it).address(heads.query) for it in range(self.height)]
        with f.loop(start, stop, _STEP) as step:
            self._prefetch()
            places = [self._block.base + (step + it).min(stop - 1) for it in range(_STEP)]
            keys = [self._task.address(heads.keys, it) for it in places]
            products = [[Variable(splat(f, -0.0)) for _ in keys] for _ in rows]
            for tile in column_tiles(f, heads.key_size, _UNROLLED_VECTORS):
                for columns in tile:
                    queries = list(map(columns.load, rows))
                    for number, key in enumerate(keys):
                        part = columns.load(key, heads.keys.dtype)
                        for query, sums in zip(queries, products, strict=True):
                            sums[number].set(part.multiply_add(query, sums[number].get()))
            for row, sums in enumerate(products):
                dots = reduce_each([it.get() for it in sums], Val.__add__)
                scores.store(dots * heads.scale, row, step)

    def weighted_values(
        self, start: Val, stop: Val, weights: Floats
    ) -> Iterator[tuple[list[Columns], list[list[Val]]]]:
        values = self._heads.values
        for tile in column_tiles(self._f, self._heads.value_size, self._vectors):

            def value(key: Val, column: int, tile: list[Columns] = tile) -> Val:
                row = self._task.address(values, self._block.base + key)
                return tile[column].load(row, values.dtype)

            shape, keys = (self.height, len(tile)), self._keys(start, stop)
            yield tile, outer_products(self._f, shape, keys, weights.scalar, value)

    def _keys(self, start: Val, stop: Val) -> Iterator[Val]:
        """`range(start, stop)`, with whole steps unrolled."""
        whole = stop - (stop - start) % _STEP
        with self._f.loop(start, whole, _STEP) as step:
            self._prefetch()
            yield from (step + it for it in range(_STEP))
        with self._f.loop(whole, stop) as key:
            yield key

    def _prefetch(self) -> None:
        key, count = self._prefetched.get(), self._prefetches_per_step
        self._task.prefetch(key.min(self._block.prefetch_end - count), 1, count)
        self._prefetched.set(key + count)

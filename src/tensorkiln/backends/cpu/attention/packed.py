"""Attention's products for many rows, as for a prompt or an image.

They are small GEMMs. A block's keys are transposed into panels, and its values made contiguous,
once for all the strips of a tile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensorkiln.backends.cpu.attention.flash import Block, outer_products
from tensorkiln.backends.cpu.attention.operands import (
    Columns,
    Floats,
    Strip,
    Task,
    column_tiles,
    counting,
)
from tensorkiln.backends.cpu.llvm import F32, Val, transposed

HEIGHT, MAX_STRIPS = 6, 128  # of a strip, and in a tile
_MAX_BLOCK = 512  # keys; a strip's scores then stay in the L1 cache
_COPIED_VECTORS = 8


class PackedProducts:
    height, max_rows = HEIGHT, MAX_STRIPS * HEIGHT
    is_bound_by_arithmetic = True

    def __init__(self, task: Task) -> None:
        self._task, self._heads, self._f = task, task.heads, task.f
        heads, routine, target = task.heads, task.routine, task.routine.target
        self._lanes, self._vectors = target.lanes, (target.registers - 2) // (HEIGHT + 1)
        self._panel = panel = self._vectors * self._lanes  # keys
        key_bytes = (heads.key_size + heads.value_size) * F32.nbytes
        fitting = min(target.cache_bytes // 4 // key_bytes, _MAX_BLOCK)
        self.block_size = max(fitting // panel, 1) * panel
        self._keys = Floats.scratch(routine, self.block_size // panel * heads.key_size, panel)
        self._values = Floats.scratch(routine, self.block_size, heads.value_size)

    def open_block(self, block: Block) -> None:
        f, task, heads, lanes = self._f, self._task, self._heads, self._lanes
        self._block, start, stop = block, block.start - block.base, block.stop - block.base
        # Vectors are filled up with real keys, since stale bits may be subnormal, and so slow.
        with f.loop(start - start % self._panel, stop, lanes) as key:
            places = [(block.base + key + it).min(block.stop - 1) for it in range(lanes)]
            rows = [task.address(heads.keys, it) for it in places]
            panel = self._panel_at(key)
            for (columns,) in column_tiles(f, heads.key_size, 1):
                square = transposed([columns.load(it, heads.keys.dtype) for it in rows])
                assert isinstance(columns.width, int)
                for number, vector in enumerate(square[: columns.width]):
                    panel.starting(columns.start).store(vector * heads.scale, number)
        with f.loop(start, stop) as key:
            source = task.address(heads.values, block.base + key)
            for tile in column_tiles(f, heads.value_size, _COPIED_VECTORS):
                for columns in tile:
                    self._values.store(columns.load(source, heads.values.dtype), key, columns.start)

    def _panel_at(self, key: Val) -> Floats:
        return self._keys.starting(key // self._panel * self._heads.key_size, key % self._panel)

    def score(self, strip: Strip, start: Val, stop: Val, scores: Floats) -> None:
        f, heads, lanes = self._f, self._heads, self._lanes
        queries = [Floats(strip.row(it).address(heads.query), 1) for it in range(HEIGHT)]
        with f.loop(HEIGHT, 2 * HEIGHT) as coming:
            strip.row(coming).prefetch()
        with f.loop(start - start % self._panel, stop, self._panel) as key:
            self._prefetch(strip, key)
            panel, into = self._panel_at(key), scores.starting(0, key)
            needed = ((stop - key + (lanes - 1)) // lanes).min(self._vectors)
            for width in f.cases(needed, range(self._vectors, 0, -1)):
                steps = counting(f, 0, heads.key_size)
                products = self._multiply(
                    width, steps, lambda row, at: queries[row].scalar(at), panel
                )
                for row, vectors in enumerate(products):
                    for column, vector in enumerate(vectors):
                        into.store(vector, row, column * lanes)

    def _prefetch(self, strip: Strip, panel: Val) -> None:
        """Each strip fetches its share of the same panel of the next block.

        After the last block, this thread is likely to take the next group's first.
        """
        f, block = self._f, self._block
        share = (block.strips + (self._panel - 1)) // block.strips
        is_last = block.base + self.block_size >= block.prefetch_end
        first = is_last.select(0, block.base + self.block_size) + panel + strip.number * share
        with f.loop(first, block.prefetch_end.min(first + share)) as key:
            self._task.prefetch(key, 2, groups_ahead=is_last.select(1, 0))

    def weighted_values(
        self, start: Val, stop: Val, weights: Floats
    ) -> Iterator[tuple[list[Columns], list[list[Val]]]]:
        f = self._f
        for tile in column_tiles(f, self._heads.value_size, self._vectors):
            values = self._values.starting(0, tile[0].start)
            yield tile, self._multiply(len(tile), counting(f, start, stop), weights.scalar, values)

    def _multiply(
        self, width: int, steps: Iterator[Val], left: Callable[[int, Val], Val], right: Floats
    ) -> list[list[Val]]:
        def vector(step: Val, column: int) -> Val:
            return right.vector(step, column * self._lanes)

        return outer_products(self._f, (HEIGHT, width), steps, left, vector)

"""Flash attention: the loops of one task.

for each block of keys
    for each strip of rows
        for each run of keys that the strip needs; a mask or a window leaves one at most
            multiply by the keys, turn the scores into weights, and multiply by the values
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import product
from operator import itemgetter
from typing import NamedTuple, Protocol

from tensorkiln.backends.cpu.attention.operands import Columns, Floats, Strip, Task, splat
from tensorkiln.backends.cpu.attention.ranges import KeyRanges
from tensorkiln.backends.cpu.attention.softmax import OnlineSoftmax
from tensorkiln.backends.cpu.llvm import Function, Val, Variable, part_of
from tensorkiln.graph.sizes import ceildiv


class Block(NamedTuple):
    """The keys from `base` on, of which the tile needs those from `start` to `stop`."""

    base: Val
    start: Val
    stop: Val
    prefetch_end: Val  # this thread is likely to take the keys up to here next
    strips: Val  # that will read it


class Products(Protocol):
    """The products of a strip with a block's keys and values. Keys count from the block's base."""

    height: int  # of a strip
    block_size: int
    max_rows: int  # of a tile
    is_bound_by_arithmetic: bool

    def open_block(self, block: Block) -> None: ...

    def score(self, strip: Strip, start: Val, stop: Val, scores: Floats) -> None:
        """May write other columns too, up to a vector beyond the block."""

    def weighted_values(
        self, start: Val, stop: Val, weights: Floats
    ) -> Iterable[tuple[list[Columns], list[list[Val]]]]:
        """Yields some columns at a time, with each row's sums for them."""


def write_tile(task: Task, products: Products, tile: Val, tiles: Val) -> None:
    f, routine, heads = task.f, task.routine, task.heads
    height, block_size = products.height, products.block_size
    all_strips = routine.size(ceildiv(heads.group_rows, height))
    first_strip, end_strip = part_of(tile, all_strips, tiles)
    strips, max_strips = end_strip - first_strip, -(-products.max_rows // height)

    def strip_at(number: Val) -> Strip:
        return Strip(task, number, (first_strip + number) * height, height)

    ranges = KeyRanges(strip_at(f.integer(0)), strips * height, max_strips * height)
    if products.is_bound_by_arithmetic:  # or skipping saves nothing, as it reads every key
        ranges.skip_masked_keys()
    softmax = OnlineSoftmax(task, ranges, height, max_strips)
    scores = Floats.scratch(routine, height, block_size + routine.target.lanes)
    all_sums = Floats.scratch(routine, max_strips * height, heads.value_size)

    first, end = ranges.start, ranges.stop
    first_block = first - first % block_size
    with f.loop(first_block, end.max(first_block + 1), block_size) as block:
        block_start, block_end = first.max(block), end.min(block + block_size)
        products.open_block(Block(block, block_start, block_end, ranges.end, strips))
        with f.loop(0, strips) as number:
            strip, sums = strip_at(number), all_sums.starting(number * height)
            with f.when(block.equals(first_block)):
                softmax.begin(strip)
                sums.clear(height)
            for start, stop in ranges.runs(strip, block_start, block_end):
                products.score(strip, start - block, stop - block, scores)
                decays = softmax.weigh(strip, block, start - block, stop - block, scores)
                for columns, added in products.weighted_values(start - block, stop - block, scores):
                    for row, vectors in enumerate(added):
                        for (at, _), new in zip(columns, vectors, strict=True):
                            old = sums.vector(row, at)
                            sums.store(old.multiply_add(decays.scalar(0, row), new), row, at)
            with f.when(block + block_size >= end), f.loop(0, strip.own_rows) as own:
                task.finish(strip.row(own), sums.starting(own), *softmax.statistics(strip, own))


def outer_products(
    f: Function,
    shape: tuple[int, int],
    steps: Iterable[Val],
    left: Callable[[int, Val], Val],
    right: Callable[[Val, int], Val],
) -> list[list[Val]]:
    """The microkernel: the sums of `left(row, step) * right(step, column)`, which are vectors."""
    height, width = shape
    sums = [[Variable(splat(f, 0)) for _ in range(width)] for _ in range(height)]
    # The operands of the inner loop stay in registers, so it runs along the shorter side.
    order = sorted(product(range(height), range(width)), key=itemgetter(int(height < width)))
    for step in steps:
        scalars: dict[int, Val] = {}
        vectors: dict[int, Val] = {}
        for row, column in order:
            if column not in vectors:
                vectors[column] = right(step, column)
            if row not in scalars:
                scalars[row] = left(row, step)
            total = sums[row][column]
            total.set(vectors[column].multiply_add(scalars[row], total.get()))
    return [[total.get() for total in totals] for totals in sums]

"""The register tile: a few rows by a few vectors of sums, which is where products spend their time.

For each step along the depth, the tile loads its vectors from a packed panel of the right
operand, and multiplies them by one broadcast element from each row of the left. Rows are
reached through a table of pointers, so a convolution is the same code with several taps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tensorkiln.backends.cpu import casts, dots
from tensorkiln.backends.cpu.llvm import I1, I64, PTR, Function, Module, Type, Val, Variable
from tensorkiln.backends.cpu.target import CACHE_LINE, Target
from tensorkiln.graph import Size
from tensorkiln.tensor.dtypes import DType

_MOST_ROWS = 8  # each takes a general register for its pointer
_UNROLLED_STEPS = 4


class Block(NamedTuple):
    """Some whole taps, or a part of one tap's steps."""

    tap: Val
    taps: Val
    step: Val
    steps: Val


@dataclass(frozen=True)
class Tile:
    """The last panel may need fewer vectors: one of the numbers in `narrower`."""

    left: DType
    total: DType
    lanes: int
    vectors: int
    height: int
    narrower: tuple[int, ...]

    @staticmethod
    def choose(target: Target, left: DType, total: DType, columns: Size) -> Tile:
        """The shape that loads least for each product, over all the panels."""
        lanes = target.vector_bytes // total.itemsize
        needed = max(math.ceil(columns / lanes), 1) if isinstance(columns, int) else 4
        spare = target.registers - dots.working_registers(target, left)
        heights = {n: min((spare - n) // n, _MOST_ROWS) for n in range(1, 6)}

        def loads(vectors: int) -> float:
            padding = -needed % vectors
            return math.ceil(needed / vectors) + 1.5 * needed / heights[vectors] + padding / 4

        vectors = min((n for n in heights if heights[n] >= 4), key=loads)
        rests = [needed % vectors] if isinstance(columns, int) else range(vectors)
        return Tile(left, total, lanes, vectors, heights[vectors], tuple(filter(None, rests)))

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def group(self) -> int:
        """The elements of one step: narrow ones are multiplied several at a time."""
        return self.total.bits // self.left.bits

    @property
    def vector(self) -> Type:
        return casts.register_type(self.total).times(self.lanes)

    @property
    def step_bytes(self) -> int:
        """The size of one step of a panel, which is also that of one row of sums."""
        return self.width * self.total.itemsize

    @property
    def sums_bytes(self) -> int:
        return self.height * self.step_bytes

    def add_up(
        self,
        extent: tuple[Val, Val],
        table: Val,
        block: Block,
        right: Val,
        sums: Val,
        turn: tuple[Val, Val],
        afresh: bool = False,
    ) -> None:
        """Add a block's products to the sums, which the first block starts `afresh`.

        `extent` is the tile's rows, and the columns from here to the end. `turn` says which tile
        this is, of how many that use the block. Each prefetches its share of what follows it.
        """
        f = table.function
        rows, columns = extent
        number, tiles = turn
        resume = f.constant(I1, 0) if afresh else (block.tap | block.step) > 0
        pace = ((tiles + (self.step_bytes - 1)) // tiles).min(CACHE_LINE)
        ahead = right + block.taps * block.steps * (self.step_bytes + number * pace)
        entries = table.offset(PTR, block.tap * self.height)
        skip = block.step * self.total.itemsize
        left = (entries, block.taps, skip, block.steps)
        needed = ((columns + (self.lanes - 1)) // self.lanes).min(self.vectors)
        for vectors in f.cases(needed, [self.vectors, *self.narrower]):
            name = f"tile_{self.left}_{self.height}x{vectors}_of_{self.vectors}"
            f.module.helper(name, partial(self._function, f.module, vectors))
            f.invoke(name, rows, *left, right, sums, resume, ahead, pace)

    def _function(self, module: Module, vectors: int) -> Function:
        return _TileWriter(module, self, vectors).f


class _TileWriter:
    """The table holds `height` pointers for each tap; `skip` bytes are added to each.

    The sums start from zero unless they `resume`. Meanwhile the memory at `ahead` is
    prefetched, `pace` bytes a step.
    """

    def __init__(self, module: Module, tile: Tile, vectors: int) -> None:
        self.f = f = Function(module, [I64, PTR, I64, I64, I64, PTR, PTR, I1, PTR, I64])
        self._tile, self._vectors = tile, vectors
        rows, self._table, self._taps, self._skip, self._steps, *others = f.parameters
        self._panel, self._sums, self._resume, self._ahead, self._pace = others
        for count in f.cases(rows, range(tile.height, 0, -1)):
            self._write(count)

    def _write(self, rows: int) -> None:
        f, tile, steps = self.f, self._tile, self._steps
        numbers = [row * tile.vectors + n for row in range(rows) for n in range(self._vectors)]
        places = [self._sums.offset(tile.vector, number) for number in numbers]
        sums = [Variable(f.constant(tile.vector, 0)) for _ in places]
        # LLVM regroups a chain of plain additions, and then runs out of registers.
        is_unrolled = rows == tile.height and dots.is_fused(f.target, tile.left)
        with f.when(self._resume):
            for total, place in zip(sums, places, strict=True):
                total.set(f.load(tile.vector, place))
        with f.loop(0, self._taps) as tap:
            entries = self._table.offset(PTR, tap * tile.height)
            lefts = [f.load(PTR, entries.offset(PTR, row)) + self._skip for row in range(rows)]
            panel = self._panel + tap * steps * tile.step_bytes
            ahead = self._ahead + tap * steps * self._pace
            unrolled = steps & -_UNROLLED_STEPS if is_unrolled else 0
            if is_unrolled:
                with f.loop(0, unrolled, _UNROLLED_STEPS) as first:
                    for step in range(_UNROLLED_STEPS):
                        self._step(sums, lefts, panel, ahead, first + step)
            with f.loop(unrolled, steps) as index:
                self._step(sums, lefts, panel, ahead, index)
        for total, place in zip(sums, places, strict=True):
            f.store(total.get(), place)

    def _step(
        self, sums: list[Variable], lefts: list[Val], panel: Val, ahead: Val, step: Val
    ) -> None:
        f, tile = self.f, self._tile
        f.prefetch(ahead + step * self._pace, level=2)
        start, element = panel + step * tile.step_bytes, tile.vector.scalar
        rights = [f.load(tile.vector, start.offset(tile.vector, n)) for n in range(self._vectors)]
        totals = iter(sums)
        for left in lefts:
            spread = f.load(element, left.offset(element, step)).splat(tile.lanes)
            for right, total in zip(rights, totals, strict=False):
                total.set(dots.accumulate(tile.left, total.get(), spread, right))

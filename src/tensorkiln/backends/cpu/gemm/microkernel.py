"""The register tile: a few rows by a few vectors of sums, which is where products spend their time.

For each step along the depth, the tile loads its vectors from a packed panel of the right
operand, and multiplies them by one broadcast element from each row of the left. Rows are
reached through a table of pointers, so a convolution is the same code with several taps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tensorkiln.backends.cpu import casts, summation
from tensorkiln.backends.cpu.gemm import instructions
from tensorkiln.backends.cpu.llvm import I1, I64, PTR, Function, Module, Type, Val, Variable
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.graph import Size
from tensorkiln.runtime.target import Target
from tensorkiln.tensor.dtypes import DType

_MOST_ROWS = 8  # each takes a general register for its pointer
_UNROLLED_STEPS = 4
_LONGEST_RUN = 384  # steps that floats are summed in registers, about as in OpenBLAS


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
        spare = target.registers - instructions.working_registers(target, left)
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
        run_taps = (f.integer(_LONGEST_RUN) // block.steps.max(1)).max(1)
        left = (entries, block.taps, run_taps, skip, block.steps)
        needed = ((columns + (self.lanes - 1)) // self.lanes).min(self.vectors)
        for vectors in f.cases(needed, [self.vectors, *self.narrower]):
            name = f"tile_{self.left}_{self.height}x{vectors}_of_{self.vectors}"
            f.module.helper(name, partial(self._function, f.module, vectors))
            f.invoke(name, rows, *left, right, sums, resume, ahead, pace)

    def carry(self, totals: Val, sums: Val, is_first: Val, is_last: Val) -> None:
        """Carry a block's sums into the totals. After the last block, the sums are the whole."""
        f, name = sums.function, f"carry_{self.total}_{self.sums_bytes}"
        f.module.helper(name, partial(self._carry_function, f.module))
        f.invoke(name, totals, sums, is_first, is_last)

    def _carry_function(self, module: Module) -> Function:
        f, vector = Function(module, [PTR, PTR, I1, I1]), self.vector
        totals, sums, is_first, is_last = f.parameters
        with f.loop(0, self.sums_bytes, vector.nbytes) as offset:
            total = is_first.select(0, f.load(vector, totals + offset))
            total, rest = summation.carried(total, f.load(vector, sums + offset))
            f.store(total, totals + offset)
            f.store(is_last.select(total, rest), sums + offset)
        return f

    def _function(self, module: Module, vectors: int) -> Function:
        return _TileWriter(module, self, vectors).f


class _TileWriter:
    """The table holds `height` pointers for each tap; `skip` bytes are added to each.

    The sums start from zero unless they `resume`. Meanwhile the memory at `ahead` is
    prefetched, `pace` bytes a step.
    """

    def __init__(self, module: Module, tile: Tile, vectors: int) -> None:
        self.f = f = Function(module, [I64, PTR, I64, I64, I64, I64, PTR, PTR, I1, PTR, I64])
        self._tile, self._vectors = tile, vectors
        rows, self._table, self._taps, self._run_taps, self._skip, *others = f.parameters
        self._steps, self._panel, self._sums, self._resume, self._ahead, self._pace = others
        for run in self._runs():
            for count in f.cases(rows, range(tile.height, 0, -1)):
                self._write(count, run)

    def _runs(self) -> Iterator[Block]:
        """Loop over the parts of the block that are each summed from zero, and then added on."""
        f, taps, steps = self.f, self._taps, self._steps
        if not self._tile.total.is_float:
            yield Block(f.integer(0), taps, f.integer(0), steps)
            return
        most_taps = self._run_taps
        with f.loop(0, taps, most_taps) as tap, f.loop(0, steps.max(1), _LONGEST_RUN) as step:
            yield Block(tap, most_taps.min(taps - tap), step, (steps - step).min(_LONGEST_RUN))

    def _write(self, rows: int, run: Block) -> None:
        f, tile, steps = self.f, self._tile, run.steps
        numbers = [row * tile.vectors + n for row in range(rows) for n in range(self._vectors)]
        places = [self._sums.offset(tile.vector, number) for number in numbers]
        sums = [Variable(f.constant(tile.vector, 0)) for _ in places]
        # LLVM regroups a chain of plain additions, and then runs out of registers.
        is_unrolled = rows == tile.height and instructions.is_fused(f.target, tile.left)
        skip = self._skip + run.step * tile.total.itemsize
        with f.loop(run.tap, run.tap + run.taps) as tap:
            entries = self._table.offset(PTR, tap * tile.height)
            lefts = [f.load(PTR, entries.offset(PTR, row)) + skip for row in range(rows)]
            earlier = tap * self._steps + run.step
            panel = self._panel + earlier * tile.step_bytes
            ahead = self._ahead + earlier * self._pace
            unrolled = steps & -_UNROLLED_STEPS if is_unrolled else 0
            if is_unrolled:
                with f.loop(0, unrolled, _UNROLLED_STEPS) as first:
                    for step in range(_UNROLLED_STEPS):
                        self._step(sums, lefts, panel, ahead, first + step)
            with f.loop(unrolled, steps) as index:
                self._step(sums, lefts, panel, ahead, index)
        with f.when(self._resume | ((run.tap | run.step) > 0)):
            for total, place in zip(sums, places, strict=True):
                total.set(f.load(tile.vector, place) + total.get())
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
                total.set(instructions.accumulate(tile.left, total.get(), spread, right))

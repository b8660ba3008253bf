"""The microkernel: an MR x NR tile of accumulators in registers, updated over one block of K.

In each step it loads NR elements from a packed panel of B, broadcasts one element from each of
MR rows of A, and adds their outer product to the accumulators.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.gemm.instructions import Instruction
from tensorkiln.backends.cpu.llvm import I1, I64, PTR, Function, Module, Type, Val, Variable
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.graph import Size
from tensorkiln.runtime.target import Target
from tensorkiln.tensor.dtypes import DType

_MAX_MR = 8  # each row takes a general register for its pointer
MAX_VECTORS = 5  # in a row of a tile
_UNROLLED_PRODUCTS = 24  # multiply-adds in an iteration of the inner loop
_MIN_IDLE_SHARE = 0.03  # of all columns, for the padding to be worth a narrower tile's code
FEW_ROWS = 3
PREFETCH_DISTANCE = 4096  # bytes
_MAX_CHAIN = 384  # steps that floats are summed for before a restart at 0; about OpenBLAS's KC


class KBlock(NamedTuple):
    """A range of K: several whole taps, or a range of the steps of one tap."""

    first_tap: Val
    taps: Val
    first_step: Val
    steps: Val


class Tile(NamedTuple):
    """The part of C that one call of a microkernel computes."""

    m: Val  # rows, at most MR
    n: Val  # columns from this panel to the end of C; more than NR count as NR
    a: Val  # pointers to the rows of A, as `[taps, MR]`
    acc: Val  # the accumulators, as `[MR, NR]`
    number: Val  # which it is, of the `tiles` that read the same panel in turn
    tiles: Val


class Prefetcher(NamedTuple):
    """Fetches B into the cache, `stride` bytes for each step.

    Tiles that share a block of B each fetch a part of the next. For a single tile memory is
    the limit, and it fetches each line shortly before reading it.
    """

    start: Val
    stride: Val

    @staticmethod
    def plan(block: Val, steps: Val, step_bytes: int, tile: Tile) -> Prefetcher:
        stride = ((tile.tiles + (step_bytes - 1)) // tile.tiles).min(CACHE_LINE)
        is_shared = tile.tiles > 1
        distance = is_shared.select(steps * (step_bytes + tile.number * stride), PREFETCH_DISTANCE)
        return Prefetcher(block + distance, is_shared.select(stride, step_bytes))

    def emit(self, step: Val, step_bytes: int, m: int) -> None:
        """A tall tile has enough work to hide the misses that one line for each step leaves."""
        address = self.start + step * self.stride
        if m > FEW_ROWS:
            step.function.prefetch(address, level=2)
            return
        for line in range(0, step_bytes, CACHE_LINE):
            step.function.prefetch(address + line, level=1)


@dataclass(frozen=True)
class Microkernel:
    """The instruction and register blocking of a microkernel, and the code that calls it."""

    instruction: Instruction
    b_type: DType  # as stored; it is widened on loading if the instruction needs that
    lanes: int  # accumulators in one vector register
    mr: int
    vectors: int  # registers for one row of the tile
    edge_vectors: tuple[int, ...]  # the smaller counts that the last panel may need

    @staticmethod
    def choose(
        target: Target,
        instruction: Instruction,
        n: Size,
        b_type: DType | None = None,
        by_blocks: bool = False,
        max_vectors: int = MAX_VECTORS,
    ) -> Microkernel:
        """The blocking that fits the registers and needs the fewest loads for `n` columns.

        One that sums `by_blocks` holds B both packed and unpacked, and a tile of totals too. With
        few registers, the totals are left to spill.
        """
        lanes = target.vector_bytes // instruction.acc.itemsize
        needed = max(math.ceil(n / lanes), 1) if isinstance(n, int) else 4
        registers = target.registers - 1 - instruction.temporaries - by_blocks
        tiles = 2 if by_blocks and registers > 24 else 1
        widths = range(1, max_vectors + 1)
        mr = {n: min((registers // n - 1 - by_blocks) // tiles, _MAX_MR) for n in widths}

        def loads(vectors: int) -> float:
            padding = -needed % vectors
            return math.ceil(needed / vectors) + 1.5 * needed / mr[vectors] + padding / 4

        vectors = min((it for it in mr if mr[it] >= 4 or it == 1), key=loads)
        edges = tuple(range(1, vectors))
        if isinstance(n, int):
            is_worth_it = -needed % vectors > needed * _MIN_IDLE_SHARE
            edges = (needed % vectors,) if is_worth_it else ()
        return Microkernel(instruction, b_type or instruction.b, lanes, mr[vectors], vectors, edges)

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    @property
    def kr(self) -> int:
        return self.instruction.kr

    @property
    def acc_type(self) -> DType:
        return self.instruction.acc

    @property
    def vector(self) -> Type:
        return casts.register_type(self.acc_type).times(self.lanes)

    @property
    def step_bytes(self) -> int:
        """The size of one step of a panel."""
        return self.nr * self.kr * self.b_type.itemsize

    @property
    def row_bytes(self) -> int:
        """The size of one row of accumulators."""
        return self.nr * self.acc_type.itemsize

    @property
    def tile_bytes(self) -> int:
        return self.mr * self.row_bytes

    def widths(self, n: Val) -> Iterator[int]:
        """A switch on the vectors that a panel needs, with `n` columns left."""
        if not self.edge_vectors:
            return iter([self.vectors])
        needed = ((n + (self.lanes - 1)) // self.lanes).min(self.vectors)
        return n.function.cases(needed, [self.vectors, *self.edge_vectors])

    def call(self, tile: Tile, block: KBlock, panel: Val, overwrite: bool = False) -> None:
        """Emit `acc += A @ B` over one block of K, whose part of the packed B is at `panel`.

        The first block overwrites the accumulators, and so does any with `overwrite`.
        """
        f = panel.function
        resume = f.constant(I1, 0) if overwrite else (block.first_tap | block.first_step) > 0
        prefetcher = Prefetcher.plan(panel, block.taps * block.steps, self.step_bytes, tile)
        pointers = tile.a.offset(PTR, block.first_tap * self.mr)
        a_offset = block.first_step * self.acc_type.itemsize
        chain_taps = (f.integer(_MAX_CHAIN) // block.steps.max(1)).max(1)
        arguments = (tile.m, pointers, block.taps, chain_taps, a_offset, block.steps, panel)
        for vectors in self.widths(tile.n):
            types = f"{self.instruction.name}_{self.instruction.a}_{self.b_type}"
            name = f"tile_{types}_{self.mr}x{vectors}_of_{self.vectors}"
            f.module.helper(name, _MicrokernelWriter(f.module, self, vectors).write)
            f.invoke(name, *arguments, tile.acc, resume, *prefetcher)


class _MicrokernelWriter:
    """Writes the function for panels of so many vectors, with a variant for each m up to MR."""

    def __init__(self, module: Module, micro: Microkernel, vectors: int) -> None:
        self._micro, self._vectors = micro, vectors
        self._f = Function(module, [I64, PTR, I64, I64, I64, I64, PTR, PTR, I1, PTR, I64])
        (
            self._m,
            self._indirection,
            self._taps,
            self._chain_taps,  # how many taps make one chain
            self._a_offset,  # bytes to add to each pointer of the indirection buffer
            self._steps,
            self._panel,
            self._acc,
            self._resume,  # whether to add to `acc`, rather than overwrite it
            *prefetching,
        ) = self._f.parameters
        self._prefetcher = Prefetcher(*prefetching)

    def write(self) -> Function:
        f, micro = self._f, self._micro
        spare = f.stack(micro.vector, micro.mr * micro.vectors)
        with f.when((self._taps * self._steps).equals(0)):
            f.clear(self._acc, self._m * micro.row_bytes)
            f.ret()
        for chain in self._chains():
            adds = self._resume | ((chain.first_tap | chain.first_step) > 0)
            self._write_chain(chain, adds.select(spare, self._acc))
            with f.when(adds), f.loop(0, self._m * micro.row_bytes, micro.row_bytes) as row:
                for number in range(self._vectors):
                    old, new = (
                        (it + row).offset(micro.vector, number) for it in (self._acc, spare)
                    )
                    f.store(f.load(micro.vector, old) + f.load(micro.vector, new), old)
        return f

    def _chains(self) -> Iterator[KBlock]:
        """Loop over parts of the K block. Each is summed from 0, which limits rounding errors."""
        f, taps, steps = self._f, self._taps, self._steps
        if not self._micro.acc_type.is_float:
            yield KBlock(f.integer(0), taps, f.integer(0), steps)
            return
        with (
            f.loop(0, taps, self._chain_taps, nonempty=True) as tap,
            f.loop(0, steps, _MAX_CHAIN, nonempty=True) as step,
        ):
            chain_steps = (steps - step).min(_MAX_CHAIN)
            yield KBlock(tap, self._chain_taps.min(taps - tap), step, chain_steps)

    def _write_chain(self, chain: KBlock, sums: Val) -> None:
        f, micro = self._f, self._micro
        a_offset = self._a_offset + chain.first_step * micro.acc_type.itemsize
        last_tap, (start, stride) = chain.first_tap + chain.taps, self._prefetcher
        for m in f.cases(self._m, range(micro.mr, 0, -1)):
            slots = [row * micro.vectors + n for row in range(m) for n in range(self._vectors)]
            registers = [Variable(f.constant(micro.vector, 0)) for _ in slots]
            with f.loop(chain.first_tap, last_tap, nonempty=True) as tap:
                pointers = self._indirection.offset(PTR, tap * micro.mr)
                a_rows = [f.load(PTR, pointers.offset(PTR, row)) + a_offset for row in range(m)]
                steps_before = tap * self._steps + chain.first_step
                panel = self._panel + steps_before * micro.step_bytes
                prefetch = Prefetcher(start + steps_before * stride, stride)
                for step in self._each_step(m, chain.steps):
                    self._write_step(registers, a_rows, panel, prefetch, step)
            for register, slot in zip(registers, slots, strict=True):
                f.store(register.get(), sums.offset(micro.vector, slot))

    def _each_step(self, m: int, steps: Val) -> Iterator[Val]:
        """A whole tile with few accumulators is unrolled, or counting would take its time."""
        f, micro = self._f, self._micro
        is_whole = (m, self._vectors) == (micro.mr, micro.vectors) and micro.instruction.can_unroll
        unroll = math.ceil(_UNROLLED_PRODUCTS / (m * self._vectors)) if is_whole else 1
        unrolled = steps - steps % unroll if unroll > 1 else 0
        if unroll > 1:
            with f.loop(0, unrolled, unroll) as first:
                yield from (first + offset for offset in range(unroll))
        with f.loop(unrolled, steps, nonempty=unroll == 1) as step:
            yield step

    def _write_step(
        self,
        registers: list[Variable],
        a_rows: list[Val],
        panel: Val,
        prefetch: Prefetcher,
        step: Val,
    ) -> None:
        """One rank-KR update of the tile."""
        f, micro = self._f, self._micro
        prefetch.emit(step, micro.step_bytes, len(a_rows))
        start, element = panel + step * micro.step_bytes, micro.vector.scalar
        b_row = [self._load_b(start, n) for n in range(self._vectors)]
        remaining = iter(registers)
        for a_row in a_rows:
            a = f.load(element, a_row.offset(element, step)).splat(micro.lanes)
            for b, acc in zip(b_row, remaining, strict=False):
                acc.set(micro.instruction.step(acc.get(), a, b))

    def _load_b(self, step: Val, number: int) -> Val:
        micro = self._micro
        stored = casts.memory_type(micro.b_type).times(micro.lanes * micro.kr)
        b = self._f.load(stored, step.offset(stored, number))
        return casts.cast(b, micro.b_type, micro.instruction.b).viewed(micro.vector.scalar)

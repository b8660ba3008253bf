"""The microkernel: an MR x NR tile of accumulators in registers, updated over one block of K.

In each step it loads NR elements from a packed panel of B, broadcasts one element from each of
MR rows of A, and adds their outer product to the accumulators.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends.cpu import casts, summation
from tensorkiln.backends.cpu.gemm import instructions
from tensorkiln.backends.cpu.llvm import I1, I64, PTR, Function, Module, Type, Val, Variable
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.graph import Size
from tensorkiln.runtime.target import Target
from tensorkiln.tensor.dtypes import DType

_MAX_MR = 8  # each row takes a general register for its pointer
_K_UNROLL = 4
_MAX_CHAIN = 384  # steps that floats are summed for before a restart at 0; about OpenBLAS's KC


class KBlock(NamedTuple):
    """A range of K: several whole taps, or a range of the steps of one tap."""

    first_tap: Val
    taps: Val
    first_step: Val
    steps: Val


@dataclass(frozen=True)
class Microkernel:
    """The operand types and register blocking of a microkernel, and the code that calls it."""

    a_type: DType
    acc_type: DType
    lanes: int  # accumulators in one vector register
    mr: int
    vectors: int  # registers for one row of the tile
    edge_vectors: tuple[int, ...]  # the smaller counts that the last panel may need

    @staticmethod
    def choose(target: Target, a_type: DType, acc_type: DType, n: Size) -> Microkernel:
        """The blocking that fits the registers and needs the fewest loads for `n` columns."""
        lanes = target.vector_bytes // acc_type.itemsize
        needed = max(math.ceil(n / lanes), 1) if isinstance(n, int) else 4
        registers = target.registers - instructions.temporary_registers(target, a_type)
        mr = {vectors: min((registers - vectors) // vectors, _MAX_MR) for vectors in range(1, 6)}

        def loads(vectors: int) -> float:
            padding = -needed % vectors
            return math.ceil(needed / vectors) + 1.5 * needed / mr[vectors] + padding / 4

        vectors = min((it for it in mr if mr[it] >= 4), key=loads)
        edges = [needed % vectors] if isinstance(n, int) else range(vectors)
        return Microkernel(
            a_type, acc_type, lanes, mr[vectors], vectors, tuple(filter(None, edges))
        )

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    @property
    def kr(self) -> int:
        """The elements of K in one step."""
        return self.acc_type.bits // self.a_type.bits

    @property
    def vector(self) -> Type:
        return casts.register_type(self.acc_type).times(self.lanes)

    @property
    def step_bytes(self) -> int:
        """The size of one step of a panel, and also of one row of accumulators."""
        return self.nr * self.acc_type.itemsize

    @property
    def tile_bytes(self) -> int:
        return self.mr * self.step_bytes

    def call(
        self,
        m: Val,
        n: Val,
        indirection: Val,
        block: KBlock,
        panel: Val,
        acc: Val,
        *,
        tile: Val,
        tiles: Val,
        overwrite: bool = False,
    ) -> None:
        """Emit `acc += A @ B` over one block of K. The first block overwrites `acc`.

        Args:
            m: The rows of this tile, at most MR.
            n: The columns from this panel to the end of C; more than NR count as NR.
            indirection: Pointers to the rows of A, as `[taps, MR]`.
            panel: This block of the packed panel of B.
            acc: The tile of accumulators, as `[MR, NR]`.
            tile: Which of the `tiles` that read this block it is. Each of them prefetches its own
                part of the next block.
            overwrite: Treat any block as the first.
        """
        f = indirection.function
        resume = f.constant(I1, 0) if overwrite else (block.first_tap | block.first_step) > 0
        prefetch_stride = ((tiles + (self.step_bytes - 1)) // tiles).min(CACHE_LINE)
        prefetch = panel + block.taps * block.steps * (self.step_bytes + tile * prefetch_stride)
        pointers = indirection.offset(PTR, block.first_tap * self.mr)
        a_offset = block.first_step * self.acc_type.itemsize
        chain_taps = (f.integer(_MAX_CHAIN) // block.steps.max(1)).max(1)
        arguments = (m, pointers, block.taps, chain_taps, a_offset, block.steps, panel, acc, resume)
        needed = ((n + (self.lanes - 1)) // self.lanes).min(self.vectors)
        for vectors in f.cases(needed, [self.vectors, *self.edge_vectors]):
            name = f"tile_{self.a_type}_{self.mr}x{vectors}_of_{self.vectors}"
            f.module.helper(name, _MicrokernelWriter(f.module, self, vectors).write)
            f.invoke(name, *arguments, prefetch, prefetch_stride)

    def add_compensated(self, totals: Val, acc: Val, is_first: Val, is_last: Val) -> None:
        """Add one K block's accumulators to a tile of totals, by Kahan's summation.

        `acc` is left with the rounding error or, after the last block, with the final sums.
        """
        f, name = acc.function, f"carry_{self.acc_type}_{self.tile_bytes}"
        f.module.helper(name, lambda: self._write_compensated_add(f.module))
        f.invoke(name, totals, acc, is_first, is_last)

    def _write_compensated_add(self, module: Module) -> Function:
        f, vector = Function(module, [PTR, PTR, I1, I1]), self.vector
        totals, acc, is_first, is_last = f.parameters
        with f.loop(0, self.tile_bytes, vector.nbytes) as offset:
            total = is_first.select(0, f.load(vector, totals + offset))
            total, error = summation.compensated_add(total, f.load(vector, acc + offset))
            f.store(total, totals + offset)
            f.store(is_last.select(total, error), acc + offset)
        return f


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
            self._prefetch,
            self._prefetch_stride,  # bytes for each step
        ) = self._f.parameters

    def write(self) -> Function:
        for chain in self._chains():
            for m in self._f.cases(self._m, range(self._micro.mr, 0, -1)):
                self._write_chain(m, chain)
        return self._f

    def _chains(self) -> Iterator[KBlock]:
        """Loop over parts of the K block. Each is summed from 0, which limits rounding errors."""
        f, taps, steps = self._f, self._taps, self._steps
        if not self._micro.acc_type.is_float:
            yield KBlock(f.integer(0), taps, f.integer(0), steps)
            return
        with f.loop(0, taps, self._chain_taps) as tap, f.loop(0, steps.max(1), _MAX_CHAIN) as step:
            yield KBlock(
                tap, self._chain_taps.min(taps - tap), step, (steps - step).min(_MAX_CHAIN)
            )

    def _write_chain(self, m: int, chain: KBlock) -> None:
        f, micro = self._f, self._micro
        slots = [row * micro.vectors + n for row in range(m) for n in range(self._vectors)]
        addresses = [self._acc.offset(micro.vector, slot) for slot in slots]
        registers = [Variable(f.constant(micro.vector, 0)) for _ in slots]
        # LLVM reassociates unrolled additions that are not fused, and then runs out of registers.
        is_unrolled = m == micro.mr and instructions.is_fused(f.target, micro.a_type)
        a_offset = self._a_offset + chain.first_step * micro.acc_type.itemsize
        with f.loop(chain.first_tap, chain.first_tap + chain.taps) as tap:
            pointers = self._indirection.offset(PTR, tap * micro.mr)
            a_rows = [f.load(PTR, pointers.offset(PTR, row)) + a_offset for row in range(m)]
            steps_before = tap * self._steps + chain.first_step
            panel = self._panel + steps_before * micro.step_bytes
            prefetch = self._prefetch + steps_before * self._prefetch_stride
            unrolled = chain.steps & -_K_UNROLL if is_unrolled else 0
            if is_unrolled:
                with f.loop(0, unrolled, _K_UNROLL) as first:
                    for offset in range(_K_UNROLL):
                        self._write_step(registers, a_rows, panel, prefetch, first + offset)
            with f.loop(unrolled, chain.steps) as step:
                self._write_step(registers, a_rows, panel, prefetch, step)
        with f.when(self._resume | ((chain.first_tap | chain.first_step) > 0)):
            for register, address in zip(registers, addresses, strict=True):
                register.set(f.load(micro.vector, address) + register.get())
        for register, address in zip(registers, addresses, strict=True):
            f.store(register.get(), address)

    def _write_step(
        self, registers: list[Variable], a_rows: list[Val], panel: Val, prefetch: Val, step: Val
    ) -> None:
        """One rank-KR update of the tile."""
        f, micro = self._f, self._micro
        f.prefetch(prefetch + step * self._prefetch_stride, level=2)
        start, element = panel + step * micro.step_bytes, micro.vector.scalar
        b_row = [f.load(micro.vector, start.offset(micro.vector, n)) for n in range(self._vectors)]
        remaining = iter(registers)
        for a_row in a_rows:
            a = f.load(element, a_row.offset(element, step)).splat(micro.lanes)
            for b, acc in zip(b_row, remaining, strict=False):
                acc.set(instructions.accumulate(micro.a_type, acc.get(), a, b))

"""The microkernel that reads packed codes, and scales the sums of each group."""

from __future__ import annotations

import math

from tensorkiln.backends.cpu.gemm.blocks.layout import WORD, Layout, Panel
from tensorkiln.backends.cpu.gemm.microkernel import FEW_ROWS, Prefetcher
from tensorkiln.backends.cpu.llvm import F32, I1, I32, I64, PTR, Function, Module, Val, Variable

_UNROLLED_STEPS = 8
_PREFETCH_SPACING = 256  # bytes of B, for a tall tile


class BlockMicrokernelWriter:
    """Writes the function for panels of so many vectors, with a variant for each m up to MR."""

    def __init__(self, module: Module, layout: Layout, vectors: int) -> None:
        self._layout, self._micro, self._vectors = layout, layout.micro, vectors
        planes = [PTR] * (1 + len(layout.parameter_types))
        self._f = Function(module, [I64, PTR, I64, I64, PTR, I1, PTR, I64, *planes])
        self._m, self._indirection, self._first, self._count, self._acc, self._resume, *rest = (
            self._f.parameters
        )
        self._prefetcher = Prefetcher(*rest[:2])
        self._panel = Panel(layout, rest[2], rest[3:])

    def write(self) -> Function:
        f, micro, group = self._f, self._micro, self._layout.group
        vector = F32.times(micro.lanes)
        for m in f.cases(self._m, range(self._micro.mr, 0, -1)):
            rows = [f.load(PTR, self._indirection.offset(PTR, row)) for row in range(m)]
            slots = [row * micro.vectors + n for row in range(m) for n in range(self._vectors)]
            addresses = [self._acc.offset(vector, slot) for slot in slots]
            totals = [Variable(f.constant(vector, 0)) for _ in slots]
            with f.when(self._resume):
                for total, address in zip(totals, addresses, strict=True):
                    total.set(f.load(vector, address))
            with f.loop(self._first // group, (self._first + self._count) // group) as number:
                records = [row + number * self._layout.record_bytes for row in rows]
                k = number * group
                self._add_scaled(totals, self._sums(k, records), k, records)
            for total, address in zip(totals, addresses, strict=True):
                f.store(total.get(), address)
        return f

    def _sums(self, k: Val, records: list[Val]) -> list[list[Variable]]:
        """Those of the group that starts at `k`."""
        f, layout, micro, panel = self._f, self._layout, self._micro, self._panel
        per_word = layout.encoding.per_word
        spacing = max(_PREFETCH_SPACING // layout.word_row_bytes, 1)
        zeros = [] if layout.activation_block else [panel.zero(k, n) for n in range(self._vectors)]
        sums = [[Variable(self._initial(it)) for _ in range(self._vectors)] for it in records]
        steps, words = per_word // micro.kr, layout.group // per_word
        unrolled = math.gcd(words, max(_UNROLLED_STEPS // steps, 1))
        with f.loop(0, words, unrolled) as first:
            for n in range(unrolled):
                number = k // per_word + first + n
                if len(records) <= FEW_ROWS or n % spacing == 0:
                    offset = number - self._first // per_word
                    self._prefetcher.emit(offset, layout.word_row_bytes, len(records))
                packed = panel.words(number, self._vectors)
                for step in range(steps):
                    if layout.activation_block:
                        b_row = [panel.bytes_of(it, step) for it in packed]
                    else:
                        b_row = list(map(panel.float_of, packed, [step] * len(packed), zeros))
                    offset = first * (steps * WORD) + (n * steps + step) * WORD
                    self._write_step(sums, [record + offset for record in records], b_row)
        return sums

    def _write_step(
        self, sums: list[list[Variable]], a_column: list[Val], b_row: list[Val]
    ) -> None:
        for address, row in zip(a_column, sums, strict=True):
            a = self._f.load(self._micro.vector.scalar, address).splat(self._micro.lanes)
            for b, total in zip(b_row, row, strict=True):
                total.set(self._micro.instruction.step(total.get(), a, b))

    def _initial(self, record: Val) -> Val:
        """A fixed zero point costs nothing, if the sums can start from its correction."""
        layout, vector = self._layout, self._micro.vector
        if layout.activation_block and layout.encoding.zero is not None:
            return self._f.load(I32, record + (layout.group + WORD)).splat(vector.lanes)
        return self._f.constant(vector, 0)

    def _add_scaled(
        self, totals: list[Variable], sums: list[list[Variable]], k: Val, records: list[Val]
    ) -> None:
        scales = [self._panel.scale(k, n) for n in range(self._vectors)]
        for row, record in enumerate(records):
            for n, scale in enumerate(scales):
                part, total = sums[row][n].get(), totals[row * self._vectors + n]
                if self._layout.activation_block:
                    part = self._centred(part, record, k, n)
                    scale = scale * self._f.load(F32, record + self._layout.group)
                total.set(part.multiply_add(scale, total.get()))

    def _centred(self, total: Val, record: Val, k: Val, vector: int) -> Val:
        """An integer sum as a float, with the zero point taken out."""
        f, layout, finish = self._f, self._layout, self._micro.instruction.finish
        total = (finish(total) if finish else total).convert("sitofp", F32)
        if layout.encoding.zero is not None:
            return total
        zero = self._panel.zero(k, vector) - layout.shift
        return zero.multiply_add(f.load(F32, record + (layout.group + WORD)), total)

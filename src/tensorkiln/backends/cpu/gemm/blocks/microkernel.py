"""The microkernel that reads packed codes, and scales the sums of each group."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorkiln.backends.cpu.gemm.blocks.layout import Layout, Panel
from tensorkiln.backends.cpu.gemm.microkernel import FEW_ROWS, Prefetcher
from tensorkiln.backends.cpu.llvm import F32, I1, I32, I64, PTR, Function, Module, Val, Variable
from tensorkiln.operators.packed_codes import WORD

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
                if m <= FEW_ROWS:
                    self._panel.prefetch_parameters(k)
                self._add_scaled(totals, self._sums(k, records), k, records)
            for total, address in zip(totals, addresses, strict=True):
                f.store(total.get(), address)
        return f

    def _sums(self, k: Val, records: list[Val]) -> list[list[Variable]]:
        """Those of the group that starts at `k`."""
        f, layout, micro, panel = self._f, self._layout, self._micro, self._panel
        length, vectors = layout.encoding.run, range(self._vectors)
        spacing = max(_PREFETCH_SPACING // layout.run_bytes, 1)
        zeros = [] if layout.activation_block else [panel.parameter("zero", k, n) for n in vectors]
        sums = [[Variable(self._initial(it)) for _ in vectors] for it in records]
        steps, runs = length // micro.kr, layout.group // length
        unrolled = math.gcd(runs, max(_UNROLLED_STEPS // steps, 1))
        with f.loop(0, runs, unrolled) as first:
            for n in range(unrolled):
                number = k // length + first + n
                if len(records) <= FEW_ROWS or n % spacing == 0:
                    offset = number - self._first // length
                    self._prefetcher.emit(offset, layout.run_bytes, len(records))
                run = panel.run(number)
                for step in range(steps):
                    if layout.activation_block:
                        b_row = [run.step(step, it) for it in vectors]
                    else:
                        b_row = [run.float_of(step, it, zeros[it]) for it in vectors]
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
        if layout.activation_block and not layout.needs_float_sums:
            return self._f.load(I32, record + (layout.scale_offset + WORD)).splat(vector.lanes)
        return self._f.constant(vector, 0)

    def _add_scaled(
        self, totals: list[Variable], sums: list[list[Variable]], k: Val, records: list[Val]
    ) -> None:
        for n in range(self._vectors):
            factors = self._factors(k, n)
            for row, record in enumerate(records):
                part, factor = factors(sums[row][n].get(), record)
                total = totals[row * self._vectors + n]
                total.set(part.multiply_add(factor, total.get()))

    def _factors(self, k: Val, vector: int) -> Callable[[Val, Val], tuple[Val, Val]]:
        """From a row's sums and its record, to two floats whose product is the group's share."""
        f, layout, finish = self._f, self._layout, self._micro.instruction.finish
        scale = self._panel.parameter("scale", k, vector)
        if not layout.activation_block:
            return lambda sums, record: (sums, scale)
        if layout.encoding.has_minimums:
            offset = self._panel.parameter("minimum", k, vector)
        elif layout.needs_float_sums:
            offset = self._panel.parameter("zero", k, vector) - layout.shift

        def factors(sums: Val, record: Val) -> tuple[Val, Val]:
            part = (finish(sums) if finish else sums).convert("sitofp", F32)
            row_scale = f.load(F32, record + layout.scale_offset)
            if not layout.needs_float_sums:
                return part, scale * row_scale
            negated_sum = f.load(F32, record + (layout.scale_offset + WORD))
            if layout.encoding.has_minimums:
                return offset.multiply_add(negated_sum, part * scale), row_scale
            return offset.multiply_add(negated_sum, part), scale * row_scale

        return factors

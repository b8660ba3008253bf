"""The GEMM for block-quantised weights.

B stays packed: a lane loads a *word* of 32 bits, which holds consecutive codes of one column. So a
block's scales apply as one vector, and no horizontal sums remain. K is summed in *groups* that lie
within one block, and each group's sums are scaled and added to the tile.

- If activations are to be rounded to bytes, each task packs its rows of A so. The microkernel
  unpacks a word once for all the rows of its tile, and multiplies bytes.
- Otherwise it decodes words to floats. With more than one tile of rows, a panel is decoded once
  into scratch memory instead, for the ordinary microkernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.gemm import instructions
from tensorkiln.backends.cpu.gemm.macrokernel import Macrokernel
from tensorkiln.backends.cpu.gemm.microkernel import (
    PREFETCH_DISTANCE,
    KBlock,
    Microkernel,
    Prefetcher,
    Tile,
)
from tensorkiln.backends.cpu.gemm.packing import WeightPacker
from tensorkiln.backends.cpu.llvm import F32, I1, I8, I32, I64, PTR, Function, Module, Val, Variable
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.quantization import ROUNDER
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.graph import Size
from tensorkiln.operators.quantization import LARGEST_BYTE, SMALLEST_PEAK
from tensorkiln.schedule.kernels import Contraction, Weights
from tensorkiln.schedule.primitives import Encoding
from tensorkiln.tensor.dtypes import DType

_MAX_FLOAT_GROUP = 128
_UNROLLED_STEPS = 8
_WORD = 4  # bytes
_PACKED_AT_ONCE = 256  # elements
_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))


@dataclass(frozen=True)
class _Layout:
    """All that the generated helpers depend on.

    A packed row of A has a *record* for each group: its bytes, its scale, and its sum in the form
    in which the zero point needs it.
    """

    micro: Microkernel
    encoding: Encoding
    activation_block: int
    parameter_types: tuple[DType, ...]

    @property
    def group(self) -> int:
        if not self.activation_block:
            return math.gcd(self.encoding.block, _MAX_FLOAT_GROUP)
        longest = self.micro.instruction.max_steps * self.micro.kr
        return (
            self.activation_block
            if self.activation_block <= longest
            else (math.gcd(self.activation_block, longest))
        )

    @property
    def record_bytes(self) -> int:
        return self.group + 2 * _WORD if self.activation_block else self.group * F32.nbytes

    @property
    def shift(self) -> int:
        """What is subtracted from codes that are too high for an instruction on signed bytes."""
        return 128 if self.micro.instruction.b is DType.int8 and self.encoding.highest > 127 else 0

    @property
    def byte_order(self) -> list[int]:
        """That of a record's bytes, which is the order in which `_Panel.bytes_of` gives B's."""
        per_word = self.encoding.per_word
        steps = per_word // _WORD
        return [
            n - n % per_word + n % _WORD * steps + n // _WORD % steps for n in range(self.group)
        ]

    def correction(self, a_sum: Val) -> Val:
        """An int32 to add for a fixed zero point, or else a float32 to multiply a block's by."""
        if self.encoding.zero is None:
            return (-a_sum).convert("sitofp", F32)
        return a_sum * (self.shift - self.encoding.zero)

    @property
    def word_row_bytes(self) -> int:
        return self.micro.nr * _WORD


class _Panel(NamedTuple):
    """The addresses of one panel's codes, scales and zero points, and the code that reads them."""

    layout: _Layout
    codes: Val
    parameters: Sequence[Val]

    def words(self, word: Val, vectors: int) -> list[Val]:
        vector, row = I32.times(self.layout.micro.lanes), word * self.layout.word_row_bytes
        return [
            word.function.load(vector, (self.codes + row).offset(vector, n)) for n in range(vectors)
        ]

    def scale(self, k: Val, vector: int) -> Val:
        return self._parameter(0, k, vector)

    def zero(self, k: Val, vector: int) -> Val:
        if (zero := self.layout.encoding.zero) is None:
            return self._parameter(1, k, vector)
        return k.function.constant(F32, zero)

    def _parameter(self, number: int, k: Val, vector: int) -> Val:
        dtype, micro = self.layout.parameter_types[number], self.layout.micro
        type = casts.memory_type(dtype).times(micro.lanes)
        row = self.parameters[number].offset(type, k // self.layout.encoding.block * micro.vectors)
        return casts.cast(k.function.load(type, row.offset(type, vector)), dtype, DType.float32)

    def bytes_of(self, word: Val, step: int) -> Val:
        """Four of a word's codes: one from each of its bytes."""
        bits = self.layout.encoding.bits
        if bits == 8:
            return word ^ self.layout.shift * 0x01010101
        return word >> step * bits & ((1 << bits) - 1) * 0x01010101

    def float_of(self, word: Val, step: int, zero: Val) -> Val:
        """One of a word's codes, less its zero point. A multiplication stands in for the shift."""
        encoding = self.layout.encoding
        shift, mask = step * encoding.bits, (1 << encoding.bits) - 1
        if encoding.codebook:
            return _looked_up(encoding.codebook, word >> shift & mask)
        if step == encoding.per_word - 1:
            return (word >> shift).convert("sitofp", F32) - zero
        return (word & mask << shift).convert("sitofp", F32).multiply_add(2.0**-shift, -zero)


def _looked_up(table: Sequence[float], codes: Val) -> Val:
    """By permutations on x86, where a vector holds part of the table; else by a tree of selects."""
    f, lanes = codes.function, codes.lanes
    permute = {8: "llvm.x86.avx2.permps", 16: "llvm.x86.avx512.permvar.sf.512"}.get(lanes)
    can_permute = permute is not None and "avx2" in f.target.features
    if len(table) > (lanes if can_permute else 1):
        half = len(table) // 2
        lower, upper = _looked_up(table[:half], codes), _looked_up(table[half:], codes)
        return (codes & half).equals(0).select(lower, upper)
    if permute is None or not can_permute:
        return f.constant(F32.times(lanes), table[0])
    entries = f.numbers(F32, [table[n % len(table)] for n in range(lanes)])
    return f.call(permute, entries.type, entries, codes)


class BlockMacrokernel(Macrokernel):
    def __init__(self, routine: Routine, packer: WeightPacker, kernel: Contraction) -> None:
        assert isinstance(kernel.right, Weights)
        assert kernel.blocks is not None
        (encoding, activation_block, parameters), target = kernel.blocks, routine.target
        if activation_block:
            instruction = instructions.block_instruction_for(target, encoding.highest)
        else:
            instruction = instructions.instruction_for(target, DType.float32, DType.float32)
        micro = Microkernel.choose(
            target, instruction, kernel.column.limit, by_blocks=activation_block > 0
        )
        types = tuple(DType.of(it.dtype) for it in parameters)
        self._layout = _Layout(micro, encoding, activation_block, types)
        super().__init__(routine, packer, kernel, micro, self._layout.group // micro.kr)
        self.packs_a = activation_block > 0
        self._planes = [packer.pack(kernel.right.array, micro.nr, _WORD)]
        self._planes += [packer.pack(it, micro.nr, 1) for it in parameters]

    def _indirection_buffer(self, point: Point, first: Val, end: Val, max_tiles: Size) -> Val:
        buffer = super()._indirection_buffer(point, first, end, max_tiles)
        f, layout, size = self._f, self._layout, self._routine.size
        if not layout.activation_block:
            return buffer
        depth = self._kernel.inner.limit
        row_bytes = depth // layout.group * layout.record_bytes
        rows = self._routine.scratch(max_tiles * self.micro.mr * row_bytes)
        name = f.module.helper("pack_row", lambda: _write_row_packer(f.module, layout), layout)
        with f.loop(0, end - first) as row:
            pointer, packed = buffer.offset(PTR, row), rows + row * size(row_bytes)
            f.invoke(name, f.load(PTR, pointer), size(depth), packed)
            f.store(packed, pointer)
        return buffer

    def _panel_block(self, point: Point, panel: Val, block: KBlock) -> Val:
        f, layout = self._f, self._layout
        if layout.activation_block:
            return self._panel(panel)[0]
        floats = self._packing_buffer(self._block_steps)
        name = f.module.helper("decode_panel", lambda: _write_decoder(f.module, layout), layout)
        with f.when(self._has_many_rows):
            f.invoke(name, block.first_step, block.steps, floats, *self._panel(panel))
        return floats

    def _multiply(self, tile: Tile, block: KBlock, panel: Val, b: Val) -> None:
        if self._layout.activation_block:
            self._multiply_packed(tile, block, panel)
            return
        with self._f.when(self._has_many_rows):
            super()._multiply(tile, block, panel, b)
        with self._f.when(~self._has_many_rows):
            self._multiply_packed(tile, block, panel)

    @property
    def _has_many_rows(self) -> Val:
        """In the whole product, so that results do not depend on how it is divided into tasks."""
        return self._routine.size(self._kernel.row.limit) > self.micro.mr

    def _panel(self, panel: Val) -> list[Val]:
        strides = (self._routine.size(it.type.nbytes // self.panels) for it in self._planes)
        return [
            self._routine.address(it) + panel * n
            for it, n in zip(self._planes, strides, strict=True)
        ]

    def _multiply_packed(self, tile: Tile, block: KBlock, panel: Val) -> None:
        f, layout, micro = self._f, self._layout, self.micro
        first, count = block.first_step * micro.kr, block.steps * micro.kr
        planes, per_word = self._panel(panel), layout.encoding.per_word
        start = planes[0] + first // per_word * layout.word_row_bytes
        ahead = Prefetcher.plan(start, count // per_word, layout.word_row_bytes, tile)
        for vectors in micro.widths(tile.n):
            writer = _BlockMicrokernelWriter(f.module, layout, vectors)
            name = f.module.helper("block_tile", writer.write, (layout, vectors))
            f.invoke(name, tile.m, tile.a, first, count, tile.acc, first > 0, *ahead, *planes)


class _BlockMicrokernelWriter:
    """Writes the function for panels of so many vectors, with a variant for each m up to MR."""

    def __init__(self, module: Module, layout: _Layout, vectors: int) -> None:
        self._layout, self._micro, self._vectors = layout, layout.micro, vectors
        planes = [PTR] * (1 + len(layout.parameter_types))
        self._f = Function(module, [I64, PTR, I64, I64, PTR, I1, PTR, I64, *planes])
        self._m, self._indirection, self._first, self._count, self._acc, self._resume, *rest = (
            self._f.parameters
        )
        self._prefetcher = Prefetcher(*rest[:2])
        self._panel = _Panel(layout, rest[2], rest[3:])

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
                self._add_scaled(
                    totals, self._sums(number * group, records), number * group, records
                )
            for total, address in zip(totals, addresses, strict=True):
                f.store(total.get(), address)
        return f

    def _sums(self, k: Val, records: list[Val]) -> list[list[Variable]]:
        """Those of the group that starts at `k`."""
        f, layout, micro, panel = self._f, self._layout, self._micro, self._panel
        instruction, per_word = micro.instruction, layout.encoding.per_word
        zeros = [] if layout.activation_block else [panel.zero(k, n) for n in range(self._vectors)]
        sums = [[Variable(self._initial(it)) for _ in range(self._vectors)] for it in records]
        steps, words = per_word // micro.kr, layout.group // per_word
        unrolled = math.gcd(words, max(_UNROLLED_STEPS // steps, 1))
        with f.loop(0, words, unrolled) as first:
            for word in (first + n for n in range(unrolled)):
                number = k // per_word + word
                self._prefetcher.emit(
                    number - self._first // per_word, layout.word_row_bytes, len(records)
                )
                packed = panel.words(number, self._vectors)
                for step in range(steps):
                    if layout.activation_block:
                        b_row = [panel.bytes_of(it, step) for it in packed]
                    else:
                        b_row = list(map(panel.float_of, packed, [step] * len(packed), zeros))
                    for record, row in zip(records, sums, strict=True):
                        address = record + word * (steps * _WORD) + step * _WORD
                        a = f.load(micro.vector.scalar, address).splat(micro.lanes)
                        for b, total in zip(b_row, row, strict=True):
                            total.set(instruction.accumulate(total.get(), a, b))
        return sums

    def _initial(self, record: Val) -> Val:
        """A fixed zero point costs nothing, if the sums can start from its correction."""
        layout, vector = self._layout, self._micro.vector
        is_fixed = layout.activation_block and layout.encoding.zero is not None
        if is_fixed and not self._micro.instruction.finish:
            return self._f.load(I32, record + (layout.group + _WORD)).splat(vector.lanes)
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
        a_sum = record + (layout.group + _WORD)
        total = finish(total) if finish else total
        if layout.encoding.zero is not None:
            return (total + f.load(I32, a_sum) if finish else total).convert("sitofp", F32)
        zero = self._panel.zero(k, vector) - layout.shift
        return zero.multiply_add(f.load(F32, a_sum), total.convert("sitofp", F32))


def _write_decoder(module: Module, layout: _Layout) -> Function:
    """Part of a panel as floats, in the form that the ordinary microkernel reads."""
    f = Function(module, [I64, I64, PTR, PTR, *[PTR] * len(layout.parameter_types)])
    first, count, floats, codes, *parameters = f.parameters
    panel, micro, per_word = (
        _Panel(layout, codes, parameters),
        layout.micro,
        layout.encoding.per_word,
    )
    with f.loop(first, first + count, per_word) as k:
        ahead = codes + k // per_word * layout.word_row_bytes + PREFETCH_DISTANCE
        for line in range(0, layout.word_row_bytes, CACHE_LINE):
            f.prefetch(ahead + line, level=2)
        rows = floats + (k - first) * micro.step_bytes
        for n, word in enumerate(panel.words(k // per_word, micro.vectors)):
            scale, zero = panel.scale(k, n), panel.zero(k, n)
            for step in range(per_word):
                address = rows.offset(micro.vector, step * micro.vectors + n)
                f.store(panel.float_of(word, step, zero) * scale, address)
    return f


def _write_row_packer(module: Module, layout: _Layout) -> Function:
    """`RoundToBytes` of one row of A, as records.

    Several blocks are done at once, to share the horizontal reductions. At the end of the row the
    last block stands in for the missing ones.
    """
    f = Function(module, [PTR, I64, PTR])
    source, depth, packed = f.parameters
    block, group, lanes = layout.activation_block, layout.group, module.target.lanes
    width, at_once = math.gcd(group, lanes), max(min(_PACKED_AT_ONCE // block, 4), 1)
    at_once = 1 << at_once.bit_length() - 1
    with f.loop(0, depth // block, at_once) as first:
        numbers = [(first + n).min(depth // block - 1) for n in range(at_once)]
        blocks = [f.load(F32.times(block), source.offset(F32, it * block)) for it in numbers]
        magnitudes = [abs(it).viewed(I32) for it in blocks]  # as bits, NaN is the largest
        peaks = _reduce_each(Val.max, magnitudes, width).viewed(F32)
        peaks = peaks.max(SMALLEST_PEAK) + (peaks - peaks)  # infinity becomes NaN
        factors, scales = peaks.like(LARGEST_BYTE) / peaks, peaks / LARGEST_BYTE
        rounded = [it * factors.lane(n * width // at_once) + ROUNDER for n, it in enumerate(blocks)]
        groups = [(it.viewed(I32) - _ROUNDER_BITS).pieces(group) for it in rounded]
        for part, codes in enumerate(zip(*groups, strict=True)):
            sums = layout.correction(_reduce_each(Val.__add__, codes, width))
            for n, number in enumerate(numbers):
                record = packed + (number * (block // group) + part) * layout.record_bytes
                narrow = codes[n].resized(I8)
                f.store(narrow.shuffle(narrow, layout.byte_order), record)
                f.store(scales.lane(n * width // at_once), record + group)
                f.store(sums.lane(n * width // at_once), record + (group + _WORD))
    return f


def _reduce_each(combine: Callable[[Val, Val], Val], vectors: Sequence[Val], width: int) -> Val:
    """A vector of `width` lanes, each equal part of which holds the reduction of one vector."""
    vectors, span = [reduce(combine, it.pieces(width)) for it in vectors], width
    while len(vectors) > 1:
        span //= 2
        lower = [lane for lane in range(2 * width) if not lane & span]
        upper = [lane + span for lane in lower]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(a.shuffle(b, lower), a.shuffle(b, upper)) for a, b in pairs]
    (result,) = vectors
    while span := span // 2:
        result = combine(result, result.shuffle(result, [lane ^ span for lane in range(width)]))
    return result

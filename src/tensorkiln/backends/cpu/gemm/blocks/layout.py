"""How block-quantised operands lie in memory, and the code that decodes a panel of B."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.gemm.microkernel import Microkernel
from tensorkiln.backends.cpu.llvm import F32, I16, I32, Val
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.operators.packed_codes import WORD
from tensorkiln.schedule.primitives import SHORT_GROUP, Encoding, Role
from tensorkiln.tensor.dtypes import DType

_MAX_FLOAT_GROUP = 128
_PARAMETERS_AHEAD = 1024  # bytes
_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class Layout:
    """All that the generated helpers depend on.

    A packed row of A has a *record* for each group: its codes, its scale, and its sum in the form
    in which the zero point or the minimum needs it.
    """

    micro: Microkernel
    encoding: Encoding
    activation_block: int
    parameter_types: tuple[DType, ...]

    @property
    def group(self) -> int:
        if not self.activation_block:
            return math.gcd(self.encoding.block, _MAX_FLOAT_GROUP)
        common = math.gcd(self.activation_block, self.encoding.block)
        return math.gcd(common, SHORT_GROUP) if self.micro.instruction.finish else common

    @property
    def needs_float_sums(self) -> bool:
        """Whether a record's sum is a float32, to be multiplied by a zero point or a minimum."""
        return self.encoding.zero is None or self.encoding.has_minimums

    @property
    def record_bytes(self) -> int:
        return self.scale_offset + (2 * WORD if self.activation_block else 0)

    @property
    def scale_offset(self) -> int:
        return self.group * self.micro.instruction.a.itemsize

    @property
    def shift(self) -> int:
        """What is subtracted from codes that are too high for an instruction on signed bytes."""
        return 128 if self.micro.instruction.b is DType.int8 and self.encoding.highest > 127 else 0

    @property
    def code_order(self) -> list[int]:
        """That of a record's codes, which is the order in which `Run.step` gives B's."""
        steps = self.per_word // WORD
        order = np.arange(self.group).reshape(-1, WORD, steps).swapaxes(1, 2)
        order = order.reshape(-1, self.micro.kr, WORD // self.micro.kr).swapaxes(1, 2)
        return list(order.ravel().tolist())

    @property
    def low_bits(self) -> int:
        """Those of a code that lie together. Any others are in the last word of its run."""
        return 4 if 8 % self.encoding.bits else self.encoding.bits

    @property
    def per_word(self) -> int:
        return 8 * WORD // self.low_bits

    @property
    def run_bytes(self) -> int:
        """The size of one run of all a panel's columns."""
        return self.micro.nr * self.encoding.run * self.encoding.bits // 8


class Panel(NamedTuple):
    """The addresses of one panel's codes and parameters, and the code that reads them."""

    layout: Layout
    codes: Val
    parameters: Sequence[Val]

    def run(self, number: Val) -> Run:
        return Run(self.layout, self.codes + number * self.layout.run_bytes)

    def parameter(self, role: Role, k: Val, vector: int) -> Val:
        encoding = self.layout.encoding
        if role == "zero" and encoding.zero is not None:
            return k.function.constant(F32, encoding.zero)
        numbers = (n for n, it in enumerate(encoding.parameters) if it.role == role)
        return reduce(Val.__mul__, (self._entries(number, k, vector) for number in numbers))

    def prefetch_parameters(self, k: Val) -> None:
        for number, dtype in enumerate(self.layout.parameter_types):
            for line in range(0, self.layout.micro.nr * dtype.itemsize, CACHE_LINE):
                k.function.prefetch(self._row(number, k) + (_PARAMETERS_AHEAD + line), level=1)

    def _entries(self, number: int, k: Val, vector: int) -> Val:
        dtype = self.layout.parameter_types[number]
        type = casts.memory_type(dtype).times(self.layout.micro.lanes)
        entries = k.function.load(type, self._row(number, k).offset(type, vector))
        return casts.cast(entries, dtype, DType.float32)

    def _row(self, number: int, k: Val) -> Val:
        """The address of a parameter's entries for the block that holds `k`."""
        layout = self.layout
        nbytes = layout.micro.nr * layout.parameter_types[number].itemsize
        return self.parameters[number] + k // layout.encoding.parameters[number].block * nbytes


class Run(NamedTuple):
    """The words that hold one run of codes, for each column of a panel."""

    layout: Layout
    address: Val

    def step(self, number: int, vector: int) -> Val:
        """The integers that one instruction multiplies: four bytes, or two of them as int16."""
        if self.layout.micro.kr == WORD:
            return self._bytes(number, vector)
        pairs = self._bytes(number // 2, vector).viewed(I16)
        return (pairs >> 8 if number % 2 else pairs & 255).viewed(I32)

    def _bytes(self, step: int, vector: int) -> Val:
        """Four codes: one from each byte of a word."""
        layout, bits = self.layout, self.layout.low_bits
        number, field = divmod(step, layout.per_word // WORD)
        word = self._word(number, vector)
        if bits == 8:
            return word ^ layout.shift * _EACH_BYTE
        low = word >> field * bits & ((1 << bits) - 1) * _EACH_BYTE
        if not (high_bits := layout.encoding.bits - bits):
            return low
        high, place = self._word(layout.encoding.run // layout.per_word, vector), step * high_bits
        high = high >> place - bits if place >= bits else high << bits - place
        return low | high & ((1 << high_bits) - 1 << bits) * _EACH_BYTE

    def float_of(self, step: int, vector: int, zero: Val) -> Val:
        """One code, less its zero point. A multiplication stands in for the shift."""
        encoding, bits = self.layout.encoding, self.layout.low_bits
        if bits == encoding.bits:
            word, shift = self._word(0, vector), step * bits
        else:
            word, bits = self._bytes(step // 8 * 2 + step % 2, vector), 8
            shift = step % 8 // 2 * 8
        mask = (1 << bits) - 1
        if encoding.codebook:
            return _looked_up(encoding.codebook, word >> shift & mask)
        if shift + bits == 8 * WORD:
            return (word >> shift).convert("sitofp", F32) - zero
        return (word & mask << shift).convert("sitofp", F32).multiply_add(2.0**-shift, -zero)

    def _word(self, number: int, vector: int) -> Val:
        micro = self.layout.micro
        type = I32.times(micro.lanes)
        address = self.address.offset(type, number * micro.vectors + vector)
        return address.function.load(type, address, fixed=True)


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

"""How block-quantised operands lie in memory, and the code that decodes a panel of B."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu import casts
from tensorkiln.backends.cpu.gemm.microkernel import Microkernel
from tensorkiln.backends.cpu.llvm import F32, I32, Val
from tensorkiln.schedule.primitives import SHORT_GROUP, Encoding
from tensorkiln.tensor.dtypes import DType

WORD = 4  # bytes
_MAX_FLOAT_GROUP = 128


@dataclass(frozen=True)
class Layout:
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
        if self.micro.instruction.finish:
            return math.gcd(self.activation_block, SHORT_GROUP)
        return self.activation_block

    @property
    def record_bytes(self) -> int:
        return self.group + 2 * WORD if self.activation_block else self.group * F32.nbytes

    @property
    def shift(self) -> int:
        """What is subtracted from codes that are too high for an instruction on signed bytes."""
        return 128 if self.micro.instruction.b is DType.int8 and self.encoding.highest > 127 else 0

    @property
    def byte_order(self) -> list[int]:
        """That of a record's bytes, which is the order in which `Panel.bytes_of` gives B's."""
        steps = self.encoding.per_word // WORD
        order = np.arange(self.group).reshape(-1, WORD, steps).swapaxes(1, 2)
        return list(order.ravel().tolist())

    @property
    def word_row_bytes(self) -> int:
        return self.micro.nr * WORD


class Panel(NamedTuple):
    """The addresses of one panel's codes, scales and zero points, and the code that reads them."""

    layout: Layout
    codes: Val
    parameters: Sequence[Val]

    def words(self, word: Val, vectors: int) -> list[Val]:
        vector = I32.times(self.layout.micro.lanes)
        row = self.codes + word * self.layout.word_row_bytes
        return [row.function.load(vector, row.offset(vector, n)) for n in range(vectors)]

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

"""The table of multiply-accumulate instructions. A GEMM uses the first row that suits it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln.backends.cpu.llvm import I8, I16, I32, Type, Val
from tensorkiln.errors import PassError
from tensorkiln.runtime.target import Target
from tensorkiln.tensor.dtypes import NUMERIC, Array, DType, holds_every_value

_PMADDWD = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}
_PMADDUBSW = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}


@dataclass(frozen=True)
class Instruction:
    """`accumulate(acc, a, b)` adds to each lane of `acc` the dot product of KR elements.

    Both operands are passed as vectors of the accumulator's type, whatever their bits mean. With a
    `finish`, each lane of the accumulator holds two int16 sums, which that adds up.
    """

    name: str
    a: DType
    b: DType
    accumulate: Callable[[Val, Val, Val], Val]
    is_available: Callable[[Target], bool]
    temporaries: int = 0  # registers that it needs besides its operands
    largest_b: float = math.inf  # in magnitude; beyond this it would saturate
    finish: Callable[[Val], Val] | None = None

    @property
    def acc(self) -> DType:
        if self.a.bits >= 32:
            return self.a
        return DType.float32 if self.a.is_float else DType.int32

    def step(self, acc: Val, a: Val, b: Val) -> Val:
        """Unless they are fenced, LLVM reassociates unrolled additions and spills registers."""
        total = self.accumulate(acc, a, b)
        return total.fenced() if self.temporaries and self.acc is DType.int32 else total

    @property
    def can_unroll(self) -> bool:
        return not self.temporaries or self.acc is DType.int32

    @property
    def kr(self) -> int:
        """The elements of K in one step."""
        return self.acc.bits // self.a.bits


def _vpdpbusd(acc: Val, unsigned: Val, signed: Val) -> Val:
    name = f"llvm.x86.avx512.vpdpbusd.{acc.type.nbytes * 8}"
    return acc.function.call(name, acc.type, acc, unsigned.viewed(I8), signed.viewed(I8))


def _vpdpwssd(acc: Val, a: Val, b: Val) -> Val:
    name = f"llvm.x86.avx512.vpdpwssd.{acc.type.nbytes * 8}"
    return acc.function.call(name, acc.type, acc, a.viewed(I16), b.viewed(I16))


def _sdot(acc: Val, a: Val, b: Val) -> Val:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return acc.function.call(name, acc.type, acc, b.viewed(I8), a.viewed(I8))


def _vdpbf16ps(acc: Val, a: Val, b: Val) -> Val:
    halves = (it.viewed(Type("bfloat")) for it in (a, b))
    return acc.function.call("llvm.x86.avx512bf16.dpbf16ps.512", acc.type, acc, *halves)


def _pmaddwd(a: Val, b: Val) -> Val:
    name, type = f"llvm.x86.{_PMADDWD[a.type.nbytes]}", I32.times(a.type.nbytes // 4)
    return a.function.call(name, type, a.viewed(I16), b.viewed(I16))


def _pmaddubsw(unsigned: Val, signed: Val) -> Val:
    """Sums of two products of bytes, which saturate at 16 bits."""
    nbytes = signed.type.nbytes
    name, type = f"llvm.x86.{_PMADDUBSW[nbytes]}", I16.times(nbytes // 2)
    return signed.function.call(name, type, unsigned.viewed(I8), signed.viewed(I8))


def _pair_sums(words: Val) -> Val:
    return _pmaddwd(words, words.viewed(I16).like(1))


def _words(acc: Val, a: Val, b: Val) -> Val:
    return acc + _pmaddwd(a, b)


def _small_bytes(acc: Val, unsigned: Val, signed: Val) -> Val:
    return acc + _pair_sums(_pmaddubsw(unsigned, signed))


def _short_sums(acc: Val, a: Val, b: Val) -> Val:
    return (acc.viewed(I16) + _pmaddubsw(b, a)).viewed(I32)


def _plain(acc: Val, a: Val, b: Val) -> Val:
    return a.multiply_add(b, acc)


def _plain_bytes(acc: Val, unsigned: Val, signed: Val) -> Val:
    for shift in range(0, 32, 8):
        acc += (unsigned >> shift & 255) * (signed << 24 - shift).binary("ashr", 24)
    return acc


def _swapped(accumulate: Callable[[Val, Val, Val], Val]) -> Callable[[Val, Val, Val], Val]:
    return lambda acc, a, b: accumulate(acc, b, a)


def _has_vnni(target: Target) -> bool:
    return ("avx512vnni" if target.has_avx512 else "avxvnni") in target.features


def _has_sdot(target: Target) -> bool:
    return "dotprod" in target.features


def _has_pmaddwd(target: Target) -> bool:
    """At the full vector width: AVX without AVX2 has only 128-bit integer instructions."""
    return target.is_x86 and ("avx2" in target.features or "avx" not in target.features)


def _has_pmaddubsw(target: Target) -> bool:
    return _has_pmaddwd(target) and not target.features.isdisjoint({"sse4.1", "avx2"})


def _has_fma(target: Target) -> bool:
    return "fma" in target.features or not target.is_x86


def _always(target: Target) -> bool:
    return True


_U8, _S8, _S16, _BF16 = DType.uint8, DType.int8, DType.int16, DType.bfloat16
_SDOT = Instruction("sdot", _S8, _S8, _sdot, _has_sdot)

INSTRUCTIONS = (
    Instruction("vpdpbusd", _U8, _S8, _vpdpbusd, _has_vnni),
    _SDOT,
    Instruction("pmaddubsw", _U8, _S8, _small_bytes, _has_pmaddubsw, 2, largest_b=64),
    Instruction("vpdpwssd", _S16, _S16, _vpdpwssd, _has_vnni),
    Instruction("pmaddwd", _S16, _S16, _words, _has_pmaddwd, 1),
    Instruction("bytes", _U8, _S8, _plain_bytes, _always, 8),
    Instruction("vdpbf16ps", _BF16, _BF16, _vdpbf16ps, lambda target: target.has_bf16),
    *(Instruction("fma", it, it, _plain, _has_fma) for it in (DType.float32, DType.float64)),
    *(Instruction("mul", it, it, _plain, _always, 1) for it in NUMERIC if it.bits >= 32),
)

# For activations that the kernel has rounded to between -127 and 127, by codes of a block.
BLOCK_INSTRUCTIONS = (
    Instruction("vpdpbusd", _S8, _U8, _swapped(_vpdpbusd), _has_vnni),
    _SDOT,
    Instruction(
        "paddw", _S8, _U8, _short_sums, _has_pmaddubsw, 1, largest_b=128, finish=_pair_sums
    ),
    Instruction("pmaddubsw", _S8, _U8, _swapped(_small_bytes), _has_pmaddubsw, 2, largest_b=128),
    Instruction("pmaddwd", _S16, _U8, _words, _has_pmaddwd, 1),
    Instruction("bytes", _S8, _U8, _swapped(_plain_bytes), _always, 8),
)


def activation_type(target: Target) -> DType:
    """The kind of byte that the target multiplies by int8 weights."""
    return _S8 if _has_sdot(target) else _U8


def instruction_for(
    target: Target, a: DType, b: DType, weights: Array | None = None, widen_a: bool = False
) -> Instruction:
    """B may be narrower than the instruction's operand, and with `widen_a` so may A."""
    for row in INSTRUCTIONS:
        takes_a = row.a is a or (widen_a and holds_every_value(row.a, a))
        is_suited = takes_a and holds_every_value(row.b, b) and row.is_available(target)
        if is_suited and (row.largest_b == math.inf or _largest(weights) <= row.largest_b):
            return row
    raise PassError(f"{target.cpu} cannot multiply {a} by {b}")


def word_instruction(target: Target) -> Instruction | None:
    """The one for int16, if the target has one."""
    return next((it for it in INSTRUCTIONS if it.a is _S16 and it.is_available(target)), None)


def block_instruction_for(target: Target, highest_code: int, short_sums: bool) -> Instruction:
    rows = (it for it in BLOCK_INSTRUCTIONS if it.is_available(target))
    return next(it for it in rows if highest_code <= it.largest_b and (short_sums or not it.finish))


def fastest_instruction(target: Target, a: DType) -> Instruction:
    rows = (*INSTRUCTIONS, *BLOCK_INSTRUCTIONS)
    return next(it for it in rows if it.a is a and it.is_available(target))


def _largest(weights: Array | None) -> float:
    if weights is None:
        return math.inf
    return max(-int(weights.min(initial=0)), int(weights.max(initial=0)))

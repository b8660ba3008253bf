"""The multiply-accumulate instruction for each type of operand, and which ones a target has.

| A x B               | Accumulator | KR | Instructions                                           |
|---------------------|-------------|----|--------------------------------------------------------|
| uint8 x int8        | int32       | 4  | vpdpbusd; or, for 7-bit weights, pmaddubsw and pmaddwd |
| int16 x int16       | int32       | 2  | pmaddwd                                                |
| bfloat16 x bfloat16 | float32     | 2  | vdpbf16ps                                              |
| any other           | the same    | 1  | a multiplication and an addition, fused where possible |
"""

from __future__ import annotations

from tensorkiln.backends.cpu.llvm import I8, I16, Type, Val
from tensorkiln.errors import PassError
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.kernels import Contraction, Weights
from tensorkiln.tensor.dtypes import Array, DType

_PMADDWD = {
    16: "llvm.x86.sse2.pmadd.wd",
    32: "llvm.x86.avx2.pmadd.wd",
    64: "llvm.x86.avx512.pmaddw.d.512",
}
_PMADDUBSW = "llvm.x86.avx2.pmadd.ub.sw"  # saturates at 16 bits


def accumulate(a_type: DType, acc: Val, a: Val, b: Val) -> Val:
    """Add to each lane of `acc` the dot product of KR elements of `a` and `b`.

    Both operands are passed as vectors of the accumulator's type, whatever their bits mean.
    """
    f, type = acc.function, acc.type
    if a_type is DType.uint8 and not _has_vnni(f.target):
        pairs = f.call(_PMADDUBSW, I16.times(16), a.viewed(I8), b.viewed(I8))
        return acc + f.call(_PMADDWD[type.nbytes], type, pairs, pairs.like(1))
    if a_type is DType.uint8:
        name = f"llvm.x86.avx512.vpdpbusd.{type.nbytes * 8}"
        return f.call(name, type, acc, a.viewed(I8), b.viewed(I8))
    if a_type is DType.int16:
        return acc + f.call(_PMADDWD[type.nbytes], type, a.viewed(I16), b.viewed(I16))
    if a_type is DType.bfloat16:
        halves = (it.viewed(Type("bfloat")) for it in (a, b))
        return f.call("llvm.x86.avx512bf16.dpbf16ps.512", type, acc, *halves)
    return a.multiply_add(b, acc)


def is_fused(target: Target, a_type: DType) -> bool:
    """Whether one instruction both multiplies and adds."""
    has_fma = "fma" in target.features or not target.is_x86
    return _has_vnni(target) if a_type is DType.uint8 else a_type.is_float and has_fma


def temporary_registers(target: Target, a_type: DType) -> int:
    """One for the broadcast of A, one if the product is unfused, one for pmaddwd's ones."""
    if is_fused(target, a_type):
        return 1
    return 3 if a_type is DType.uint8 else 2


def check_operands(target: Target, kernel: Contraction) -> None:
    """Refuse operands that `accumulate` would misread, in case a custom pass produced them."""
    a, acc = kernel.left.dtype, kernel.dtype
    weights = kernel.right.array if isinstance(kernel.right, Weights) else None
    b = kernel.right.dtype
    supported = [(acc, acc)]
    if acc is DType.int32:
        supported += [byte_operand_types(target, weights)] if a is DType.uint8 else []
        supported += [(DType.int16, DType.int16)] if _has_pmaddwd(target) else []
    elif acc is DType.float32 and target.has_bf16:
        supported += [(DType.bfloat16, DType.bfloat16)]
    if (a, b) not in supported or kernel.inner.limit % (acc.bits // a.bits) != 0:
        raise PassError(
            f"{kernel.origins[-1]}: {target.cpu} cannot multiply these {a} and {b} "
            f"operands with K = {kernel.inner.limit}"
        )


def _has_vnni(target: Target) -> bool:
    return ("avx512vnni" if target.has_avx512 else "avxvnni") in target.features


def _has_pmaddwd(target: Target) -> bool:
    """At the full vector width: AVX without AVX2 has only 128-bit integer instructions."""
    return target.is_x86 and ("avx2" in target.features or "avx" not in target.features)


def byte_operand_types(target: Target, weights: Array | None) -> tuple[DType, DType]:
    """The types of A and B for a product of bytes.

    pmaddubsw saturates, so without VNNI bytes are exact only with constant weights of 7 bits.
    Otherwise both operands are widened.
    """
    has_pmaddubsw = "avx2" in target.features and not target.has_avx512
    if _has_vnni(target) or (has_pmaddubsw and _has_seven_bits(weights)):
        return DType.uint8, DType.int8
    return (DType.int16, DType.int16) if _has_pmaddwd(target) else (DType.int32, DType.int32)


def _has_seven_bits(weights: Array | None) -> bool:
    if weights is None:
        return False
    return bool(weights.min(initial=0) >= -64 and weights.max(initial=0) <= 64)

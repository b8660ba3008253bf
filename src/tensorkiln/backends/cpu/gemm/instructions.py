"""The instructions that multiply narrow elements in groups, and the rewrite that feeds them."""

from __future__ import annotations

from tensorkiln.backends.cpu.llvm import I8, I16, Type, Val
from tensorkiln.errors import PassError
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.kernels import Contraction, Weights
from tensorkiln.tensor.dtypes import Array, DType

_PAIRED_PRODUCTS = {
    16: "llvm.x86.sse2.pmadd.wd",
    32: "llvm.x86.avx2.pmadd.wd",
    64: "llvm.x86.avx512.pmaddw.d.512",
}
_PAIRED_BYTES = "llvm.x86.avx2.pmadd.ub.sw"  # saturates at 16 bits


def accumulate(dtype: DType, total: Val, left: Val, right: Val) -> Val:
    """Add to each lane the products of its group. All three come in the type of the total."""
    f, type = total.function, total.type
    if dtype is DType.uint8 and not _has_byte_dot(f.target):
        pairs = f.call(_PAIRED_BYTES, I16.times(16), left.viewed(I8), right.viewed(I8))
        return total + f.call(_PAIRED_PRODUCTS[type.nbytes], type, pairs, pairs.like(1))
    if dtype is DType.uint8:
        name = f"llvm.x86.avx512.vpdpbusd.{type.nbytes * 8}"
        return f.call(name, type, total, left.viewed(I8), right.viewed(I8))
    if dtype is DType.int16:
        return total + f.call(
            _PAIRED_PRODUCTS[type.nbytes], type, left.viewed(I16), right.viewed(I16)
        )
    if dtype is DType.bfloat16:
        halves = (it.viewed(Type("bfloat")) for it in (left, right))
        return f.call("llvm.x86.avx512bf16.dpbf16ps.512", type, total, *halves)
    return left.multiply_add(right, total)


def is_fused(target: Target, dtype: DType) -> bool:
    """Whether one instruction both multiplies and adds."""
    has_fma = "fma" in target.features or not target.is_x86
    return _has_byte_dot(target) if dtype is DType.uint8 else dtype.is_float and has_fma


def working_registers(target: Target, dtype: DType) -> int:
    """The registers for the broadcast element, an unfused product, and the ones that add pairs."""
    if is_fused(target, dtype):
        return 1
    return 3 if dtype is DType.uint8 else 2


def check_operands(target: Target, kernel: Contraction) -> None:
    """Refuse a product that `accumulate` would misread, whichever passes made it."""
    left, total = kernel.left.dtype, kernel.dtype
    weights = kernel.right.array if isinstance(kernel.right, Weights) else None
    right = kernel.right.dtype
    readable = [(total, total)]
    if total is DType.int32:
        readable += [byte_operand_types(target, weights)] if left is DType.uint8 else []
        readable += [(DType.int16, DType.int16)] if _has_pairs(target) else []
    elif total is DType.float32 and target.has_bf16:
        readable += [(DType.bfloat16, DType.bfloat16)]
    if (left, right) not in readable or kernel.inner.limit % (total.bits // left.bits) != 0:
        raise PassError(
            f"{kernel.origins[-1]}: {target.cpu} cannot multiply these {left} and {right} "
            f"operands over a depth of {kernel.inner.limit}"
        )


def _has_byte_dot(target: Target) -> bool:
    return ("avx512vnni" if target.has_avx512 else "avxvnni") in target.features


def _has_pairs(target: Target) -> bool:
    """AVX without AVX2 multiplies integers in only half a vector."""
    return target.is_x86 and ("avx2" in target.features or "avx" not in target.features)


def byte_operand_types(target: Target, weights: Array | None) -> tuple[DType, DType]:
    """Operand types for bytes. Without a dot product, pairs are exact only for 7-bit weights."""
    has_byte_pairs = "avx2" in target.features and not target.has_avx512
    if _has_byte_dot(target) or (has_byte_pairs and _has_seven_bits(weights)):
        return DType.uint8, DType.int8
    return (DType.int16, DType.int16) if _has_pairs(target) else (DType.int32, DType.int32)


def _has_seven_bits(weights: Array | None) -> bool:
    if weights is None:
        return False
    return bool(weights.min(initial=0) >= -64 and weights.max(initial=0) <= 64)

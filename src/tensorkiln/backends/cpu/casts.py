"""How element types are held in registers and in memory, and conversions between them."""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cpu.llvm import F32, F64, I1, I8, I16, I32, Function, Type, Val
from tensorkiln.tensor.dtypes import Array, DType

_HALF = Type("half")


def register_type(dtype: DType) -> Type:
    """Half-precision values are only moved and cast, so they are held as their bits."""
    special = {DType.bool: I1, DType.float32: F32, DType.float64: F64}
    return special.get(dtype) or Type(f"i{dtype.bits}")


def memory_type(dtype: DType) -> Type:
    return I8 if dtype is DType.bool else register_type(dtype)


def to_memory(value: Val) -> Val:
    return value.resized(I8, signed=False) if value.type.scalar == I1 else value


def from_memory(value: Val, dtype: DType) -> Val:
    return value.compare("ne", 0) if dtype is DType.bool else value


def constant(f: Function, dtype: DType, value: Array) -> Val:
    return f.constant(
        register_type(dtype), (value.view(np.int16) if dtype.is_half else value).item()
    )


def cast(x: Val, source: DType, target: DType) -> Val:
    if source is target:
        return x
    if source.is_half:
        wide = _from_float16(x) if source is DType.float16 else _from_bfloat16(x)
        return cast(wide, DType.float32, target)
    if target.is_half:
        single = cast(x, source, DType.float32)
        return _to_float16(single) if target is DType.float16 else _to_bfloat16(single)
    type = register_type(target)
    if target is DType.bool:
        return x.compare("une" if source.is_float else "ne", 0)
    if source.is_float and target.is_float:
        return x.convert("fpext" if target.bits > source.bits else "fptrunc", type)
    if source.is_float:
        return _saturating_cast(x, source, target)
    if target.is_float:
        return x.convert("sitofp" if source.kind == "signed" else "uitofp", type)
    return x.resized(type, signed=source.kind == "signed")


def _saturating_cast(x: Val, source: DType, target: DType) -> Val:
    type = register_type(target)
    if target.precision < source.precision and target is not DType.uint32:
        within = x.is_nan().select(0, x).max(target.lowest).min(target.highest)
        return within.convert("fptosi", I32).resized(type)
    low, high = x <= target.lowest, x >= target.highest + 1
    safe = (low | high | x.is_nan()).select(0, x)
    whole = safe.convert("fptosi" if target.kind == "signed" else "fptoui", type)
    return low.select(target.lowest, high.select(target.highest, whole))


def _from_bfloat16(bits: Val) -> Val:
    return (bits.resized(I32, signed=False) << 16).viewed(F32)


def _to_bfloat16(x: Val) -> Val:
    bits = x.viewed(I32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    return (x.is_nan().select(bits | 0x400000, rounded) >> 16).resized(I16)


def _has_float16_casts(f: Function) -> bool:
    """Without them, LLVM would call a runtime function that the process may lack."""
    return "f16c" in f.target.features or not f.target.is_x86


def _from_float16(bits: Val) -> Val:
    if _has_float16_casts(bits.function):
        return bits.viewed(_HALF).convert("fpext", F32)
    wide = bits.resized(I32, signed=False)
    magnitude = (wide & 0x7FFF) << 13
    finite = (magnitude.viewed(F32) * 2.0**112).viewed(I32)
    unsigned = (magnitude >= 0x7C00 << 13).select(magnitude | 0x7F800000, finite)
    return (unsigned | (wide & 0x8000) << 16).viewed(F32)


def _to_float16(x: Val) -> Val:
    if _has_float16_casts(x.function):
        return x.convert("fptrunc", _HALF).viewed(I16)
    size = abs(x)
    bits = size.viewed(I32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    tiny = (size + 0.5).viewed(I32) - 0x3F000000  # the addition rounds to a multiple of 2**-24
    unsigned = (size < 2.0**-14).select(tiny, normal.min(0x7C00))
    return (x.is_nan().select(0x7E00, unsigned) | (x.viewed(I32) >> 16) & 0x8000).resized(I16)

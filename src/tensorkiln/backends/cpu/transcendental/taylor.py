"""Functions by Taylor's series on a reduced range, with terms enough for float64."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorkiln.backends.cpu.llvm import F32, F64, I64, Val
from tensorkiln.backends.cpu.transcendental.libm import with_libm_fallback
from tensorkiln.backends.cpu.transcendental.minimax import LARGEST_REDUCED_ANGLE, polynomial

_EXPM1 = [1 / math.factorial(n) for n in range(2, 14)]
_LOG = [2 / n for n in range(3, 23, 2)]
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 9)]
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
_ATAN = [(-1) ** n / (2 * n + 1) for n in range(1, 20)]
_ATAN_TERMS_FOR_FLOAT32 = 8

# Cody-Waite splits: all terms but the last have few enough bits to be multiplied exactly.
_LN2 = tuple(map(float.fromhex, ["0x1.62e42feep-1", "0x1.a39ef35793c76p-33"]))
_HALF_PI = tuple(
    map(float.fromhex, ["0x1.921fb544p0", "0x1.0b4611a6p-34", "0x1.3198a2e037073p-69"])
)

_MAGIC = 1.5 * 2**52  # adding it rounds to a whole number, which is left in the low bits
_MAGIC_BITS = 0x4338 << 48


def _reduce_range(x: Val, period: tuple[float, ...]) -> tuple[Val, Val]:
    """The nearest number of periods, as an integer, and the remainder."""
    shifted = x.multiply_add(1 / sum(period), _MAGIC)
    for part in period:
        x = (shifted - _MAGIC).multiply_add(-part, x)
    return shifted.viewed(I64) - _MAGIC_BITS, x


def _power_of_two(exponent: Val) -> Val:
    return ((exponent + 1023) << 52).viewed(F64)


def _expm1_near_zero(x: Val) -> Val:
    return (x * x).multiply_add(polynomial(x, _EXPM1), x)


def exp(x: Val) -> Val:
    exponent, rest = _reduce_range(x.max(-746).min(710), _LN2)
    half = exponent.binary("ashr", 1)  # in two factors, so that subnormals and infinity can result
    return (_expm1_near_zero(rest) + 1) * _power_of_two(half) * _power_of_two(exponent - half)


def expm1(x: Val) -> Val:
    exponent, rest = _reduce_range(x.max(-40).min(710), _LN2)
    half_scale = _power_of_two(exponent - 1)  # the whole might overflow before the result does
    result = half_scale.multiply_add(_expm1_near_zero(rest), half_scale - 0.5) * 2
    return (abs(x) < 2.0**-60).select(x, result)


def tanh(x: Val) -> Val:
    growth = expm1(abs(x).min(20) * 2)
    return (growth / (growth + 2)).intrinsic("copysign", x)


def log(x: Val) -> Val:
    is_tiny = x < 2.0**-1022
    bits = is_tiny.select(x * 2.0**54, x).viewed(I64)
    power = (bits - (0x3FE6A09E << 32)).binary("ashr", 52)  # leaves a mantissa from 0.707 to 1.414
    rest = (bits - (power << 52)).viewed(F64) - 1
    exponent = (is_tiny.select(power - 54, power) + _MAGIC_BITS).viewed(F64) - _MAGIC
    ratio = rest / (rest + 2)  # the logarithm is 2 atanh(ratio)
    square = ratio * ratio
    excess = ratio * (rest - square * polynomial(square, _LOG))
    small = rest - exponent.multiply_add(-_LN2[1], excess)
    ordinary = (x < math.inf).select(exponent.multiply_add(_LN2[0], small), x)
    return (x > 0).select(ordinary, x.equals(0).select(x.like(-math.inf), math.nan))


def log1p(x: Val, logarithm: Callable[[Val], Val]) -> Val:
    """With a first-order correction for the rounding of `1 + x`."""
    rounded = x + 1
    lost = ((rounded > 0) & (rounded < math.inf)).select((x - (rounded - 1)) / rounded, 0)
    return rounded.equals(1).select(x, logarithm(rounded) + lost)


def pow_float32(base: Val, exponent: Val) -> Val:
    """Computed in float64, since `exp` magnifies the error of the logarithm."""
    base, exponent = base.alike(exponent)
    scaled = log(abs(base).convert("fpext", F64)) * exponent.convert("fpext", F64)
    magnitude, half = exp(scaled).convert("fptrunc", F32), exponent * 0.5
    is_even = half.intrinsic("rint").equals(half)
    is_whole = exponent.intrinsic("rint").equals(exponent)
    signed = (is_whole & ~is_even).select(magnitude.intrinsic("copysign", base), magnitude)
    is_special = scaled.is_nan() | ((base < 0) & ~is_whole)
    return with_libm_fallback(signed, is_special, "pow", base, exponent)


def sin_or_cos(x: Val, name: str) -> Val:
    quarters, rest = _reduce_range(x, _HALF_PI)
    quarters, square = quarters + int(name == "cos"), rest * rest
    sine = (rest * square).multiply_add(polynomial(square, _SIN), rest)
    magnitude = (quarters & 1).equals(0).select(sine, polynomial(square, _COS))
    near = (magnitude.viewed(I64) ^ ((quarters >> 1) << 63)).viewed(F64)
    near = x.equals(0).select(x, near) if name == "sin" else near
    return with_libm_fallback(near, abs(x) > LARGEST_REDUCED_ANGLE, name, x)


def atan(x: Val) -> Val:
    """The angle is reduced by pi/4 or pi/2 to within pi/8 of 0."""
    magnitude = abs(x)
    is_middle, is_steep = magnitude > math.tan(math.pi / 8), magnitude > math.tan(3 * math.pi / 8)
    rise = is_steep.select(-1, is_middle.select(magnitude - 1, magnitude))
    slope = rise / is_steep.select(magnitude, is_middle.select(magnitude + 1, 1))
    terms = _ATAN[:_ATAN_TERMS_FOR_FLOAT32] if x.type.scalar == F32 else _ATAN
    angle = (slope * slope * slope).multiply_add(polynomial(slope * slope, terms), slope)
    turned = is_steep.select(angle + math.pi / 2, is_middle.select(angle + math.pi / 4, angle))
    return turned.intrinsic("copysign", x)

"""The common float32 functions, by minimax polynomials. Coefficients start at the lowest power."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from tensorkiln.backends.cpu.llvm import F32, F64, I16, I32, I64, Val
from tensorkiln.backends.cpu.transcendental.libm import with_libm_fallback

_EXP = (1.0, 1.0, 0.49999994, 0.166665211, 0.041668389, 0.0083687352, 0.00138145592)
_SHORT_EXP = (1.0, 0.999999707, 0.499991483, 0.166676376, 0.0418980987, 0.00829028375)
_EXPM1 = [1 / math.factorial(n) for n in range(1, 10)]
_ERF_NEAR = (1.12837911, -0.376119286, 0.112737343, -0.0263602044, 0.00415878277)
_ERF_FAR = (-1.12853324, -0.635654032, -0.105347015, 0.0229447633, -0.00323207956, 0.000216063665)
_TANH_NUMERATOR = (1.0, 0.133839801, 0.00349899661, 2.06612731e-05, 1.34198359e-08)
_TANH_DENOMINATOR = (1.0, 0.46717301, 0.0258902088, 0.000329103932, 7.80473499e-07)
_LOG = (
    *(-0.499999881, 0.333333254, -0.250015825, 0.200019792, -0.166090727),
    *(0.141817361, -0.132429674, 0.129049301, -0.0762241036),
)
_SIN = (-0.166666672, 0.00833333097, -0.00019840867, 2.75253024e-06, -2.38874325e-08)

# Cody-Waite splits: the product of the high part and a small integer is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_PI_HIGH = math.floor(math.pi * 2**28) / 2**28
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
LARGEST_REDUCED_ANGLE = 2**20


def polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def exp(x: Val) -> Val:
    """Very negative inputs, such as masked scores, bypass the underflow, which is slow on Intel."""
    underflows = x < -104
    return underflows.select(0, _exp_in_range(underflows.select(0, x).min(89)))


def _exp_in_range(x: Val) -> Val:
    magic = 1.5 * 2**23  # adding it rounds to a whole number, which is left in the low bits
    shifted = x.multiply_add(1 / math.log(2), magic)
    exponent = shifted - magic
    rest = exponent.multiply_add(-_LN2_LOW, exponent.multiply_add(-_LN2_HIGH, x))
    mantissa, f = polynomial(rest, _EXP), x.function
    if f.target.has_avx512 and x.lanes % 16 == 0:
        return reduce(Val.followed_by, map(_scalef, mantissa.pieces(16), exponent.pieces(16)))
    biased = shifted.viewed(I32) + (254 - 0x4B400000)
    half = biased >> 1  # 2**n is split in two, so that subnormals and infinity can result
    return mantissa * (half << 23).viewed(F32) * ((biased - half) << 23).viewed(F32)


def softmax_weight(x: Val) -> Val:
    """A quicker `exp`, for `x <= 0`. What would be tiny but not 0 is raised to 2**-100.

    Products with it then stay normal, and yet an infinity that it multiplies stays one.
    """
    magic = 1.5 * 2**23 + 127  # as above, but the low bits become a biased exponent
    raised = x.max(-100 * math.log(2))
    shifted = raised.multiply_add(1 / math.log(2), magic)
    mantissa = polynomial((shifted - magic).multiply_add(-math.log(2), raised), _SHORT_EXP)
    if x.function.target.has_avx512 and x.lanes == 16:
        return (x < -104).select(0, _scalef(mantissa, shifted - magic))
    return (x < -104).select(0, mantissa * (shifted.viewed(I32) << 23).viewed(F32))


def _scalef(mantissa: Val, exponent: Val) -> Val:
    f = mantissa.function
    operands = (mantissa, exponent, mantissa, f.constant(I16, -1), f.constant(I32, 4))
    return f.call("llvm.x86.avx512.mask.scalef.ps.512", mantissa.type, *operands, pure=True)


def expm1(x: Val) -> Val:
    """Near 0, where subtracting 1 would cancel digits, by Taylor's series."""
    return (abs(x) < 0.7).select(x * polynomial(x, _EXPM1), exp(x) - 1)


def erf(x: Val) -> Val:
    """Far from 0 it is computed as 1 minus the tail, which GELU needs to the last bit."""
    magnitude = abs(x).min(4)
    far = 1 - _exp_in_range(magnitude * polynomial(magnitude, _ERF_FAR))
    return (magnitude > 0.75).select(far.intrinsic("copysign", x), x * polynomial(x * x, _ERF_NEAR))


def tanh(x: Val) -> Val:
    square = x * x
    ratio = x * polynomial(square, _TANH_NUMERATOR) / polynomial(square, _TANH_DENOMINATOR)
    return (square > 81).select(x, ratio).max(-1).min(1)


def log(x: Val) -> Val:
    is_tiny = x < 2.0**-126
    bits = is_tiny.select(x * 2.0**24, x).viewed(I32)
    power = (bits - 0x3F3504F3).binary("ashr", 23)  # leaves a mantissa from 0.707 to 1.414
    rest = (bits - (power << 23)).viewed(F32) - 1
    exponent = is_tiny.select(power - 24, power).convert("sitofp", F32)
    small = exponent.multiply_add(_LN2_LOW, rest * rest * polynomial(rest, _LOG)) + rest
    ordinary = (x < math.inf).select(exponent.multiply_add(_LN2_HIGH, small), x)
    return (x > 0).select(ordinary, x.equals(0).select(x.like(-math.inf), math.nan))


def sin_or_cos(x: Val, name: str) -> Val:
    """The angle is reduced in float64. The C library takes those too large for that."""
    phase = 0.5 * (name == "cos")
    wide = x.convert("fpext", F64)
    magic = 1.5 * 2**52
    shifted = wide.multiply_add(1 / math.pi, phase) + magic
    turns = shifted - magic - phase
    rest = turns.multiply_add(-_PI_LOW, turns.multiply_add(-_PI_HIGH, wide)).convert("fptrunc", F32)
    square = rest * rest
    sine = rest * square.multiply_add(polynomial(square, _SIN), 1)
    sign = shifted.viewed(I64).resized(I32) << 31
    near = (sine.viewed(I32) ^ sign).viewed(F32)
    near = x.equals(0).select(x, near) if name == "sin" else near
    return with_libm_fallback(near, abs(x) > LARGEST_REDUCED_ANGLE, name, x)

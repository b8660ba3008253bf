"""Functions that follow from others, by identities in which no digits cancel."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorkiln.backends.cpu.llvm import F32, F64, Val
from tensorkiln.backends.cpu.transcendental import minimax, taylor
from tensorkiln.backends.cpu.transcendental.libm import with_libm_fallback

_LARGEST_EXPONENT = 88  # beyond it `exp` may overflow where half of it does not
_LARGEST_SQUARED = 2.0**60


def _by_type(x: Val, single: Callable[[Val], Val], double: Callable[[Val], Val]) -> Val:
    return single(x) if x.type.scalar == F32 else double(x)


def log1p(x: Val) -> Val:
    return taylor.log1p(x, lambda it: _by_type(it, minimax.log, taylor.log))


def tan(x: Val) -> Val:
    sin_or_cos = minimax.sin_or_cos if x.type.scalar == F32 else taylor.sin_or_cos
    return sin_or_cos(x, "sin") / sin_or_cos(x, "cos")


def asin(x: Val) -> Val:
    return taylor.atan(x / ((1 - x) * (x + 1)).intrinsic("sqrt"))


def acos(x: Val) -> Val:
    return taylor.atan(((1 - x) / (x + 1)).intrinsic("sqrt")) * 2


def sinh(x: Val) -> Val:
    growth = _by_type(abs(x), minimax.expm1, taylor.expm1)
    result = ((growth + growth / (growth + 1)) * 0.5).intrinsic("copysign", x)
    return with_libm_fallback(result, abs(x) > _LARGEST_EXPONENT, "sinh", x)


def cosh(x: Val) -> Val:
    power = _by_type(abs(x), minimax.exp, taylor.exp)
    result = power.multiply_add(0.5, x.like(0.5) / power)
    return with_libm_fallback(result, abs(x) > _LARGEST_EXPONENT, "cosh", x)


def asinh(x: Val) -> Val:
    square = x * x
    result = log1p(abs(x) + square / ((square + 1).intrinsic("sqrt") + 1)).intrinsic("copysign", x)
    return with_libm_fallback(result, abs(x) > _LARGEST_SQUARED, "asinh", x)


def acosh(x: Val) -> Val:
    result = (x < 1).select(math.nan, log1p(x - 1 + ((x - 1) * (x + 1)).intrinsic("sqrt")))
    return with_libm_fallback(result, x > _LARGEST_SQUARED, "acosh", x)


def atanh(x: Val) -> Val:
    return (log1p(abs(x) * 2 / (1 - abs(x))) * 0.5).intrinsic("copysign", x)


def fmod_float32(a: Val, b: Val) -> Val:
    """Exact in float64, as long as the quotient has no more digits than a float32."""
    a, b = a.alike(b)
    dividend, divisor = (abs(it).convert("fpext", F64) for it in (a, b))
    quotient = (dividend / divisor).intrinsic("floor")
    rest = (dividend - quotient * divisor).convert("fptrunc", F32).intrinsic("copysign", a)
    return with_libm_fallback(rest, (quotient > 2**24) | rest.is_nan(), "fmod", a, b)

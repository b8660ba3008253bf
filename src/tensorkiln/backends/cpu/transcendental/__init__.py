"""Vectorised exp, log, sin and the like. The rarer functions call the C library.

Every lane runs the same operations, so a result does not depend on its element's position.
Results are within a few units in the last place.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.backends.cpu.llvm import F32, F64, Type, Val
from tensorkiln.backends.cpu.transcendental import identities, minimax, piecewise, taylor
from tensorkiln.backends.cpu.transcendental.libm import call_libm

_VECTOR_FORMS: dict[tuple[str, Type], Callable[..., Val]] = {
    ("cos", F32): lambda x: minimax.sin_or_cos(x, "cos"),
    ("cos", F64): lambda x: taylor.sin_or_cos(x, "cos"),
    ("erf", F32): piecewise.erf,
    ("exp", F32): minimax.exp,
    ("exp", F64): taylor.exp,
    ("expm1", F32): minimax.expm1,
    ("expm1", F64): taylor.expm1,
    ("fmod", F32): identities.fmod_float32,
    ("log", F32): minimax.log,
    ("log", F64): taylor.log,
    ("pow", F32): taylor.pow_float32,
    ("sin", F32): lambda x: minimax.sin_or_cos(x, "sin"),
    ("sin", F64): lambda x: taylor.sin_or_cos(x, "sin"),
    ("tanh", F32): minimax.tanh,
    ("tanh", F64): taylor.tanh,
}
_FOR_BOTH_TYPES = (
    *(identities.acos, identities.acosh, identities.asin, identities.asinh, taylor.atan),
    *(identities.atanh, identities.cosh, identities.log1p, identities.sinh, identities.tan),
)
_VECTOR_FORMS |= {(form.__name__, type): form for form in _FOR_BOTH_TYPES for type in (F32, F64)}


def evaluate(name: str, *operands: Val) -> Val:
    """The function that the C library knows by this name."""
    form = _VECTOR_FORMS.get((name, operands[0].type.scalar))
    return form(*operands) if form else call_libm(name, *operands)

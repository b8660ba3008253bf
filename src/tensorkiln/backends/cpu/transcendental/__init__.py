"""Vectorised exp, log, sin and the like. The rarer functions call the C library.

Every lane runs the same operations, so a result does not depend on its element's position.
Results are within a few units in the last place.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.backends.cpu.llvm import F32, F64, Type, Val
from tensorkiln.backends.cpu.transcendental import minimax, taylor
from tensorkiln.backends.cpu.transcendental.libm import call_libm

_VECTOR_FORMS: dict[tuple[str, Type], Callable[..., Val]] = {
    ("atan", F32): taylor.atan,
    ("atan", F64): taylor.atan,
    ("cos", F32): lambda x: minimax.sin_or_cos(x, "cos"),
    ("cos", F64): lambda x: taylor.sin_or_cos(x, "cos"),
    ("erf", F32): minimax.erf,
    ("exp", F32): minimax.exp,
    ("exp", F64): taylor.exp,
    ("expm1", F32): minimax.expm1,
    ("expm1", F64): taylor.expm1,
    ("log", F32): minimax.log,
    ("log", F64): taylor.log,
    ("log1p", F32): lambda x: taylor.log1p(x, minimax.log),
    ("log1p", F64): lambda x: taylor.log1p(x, taylor.log),
    ("pow", F32): taylor.pow_float32,
    ("sin", F32): lambda x: minimax.sin_or_cos(x, "sin"),
    ("sin", F64): lambda x: taylor.sin_or_cos(x, "sin"),
    ("tanh", F32): minimax.tanh,
    ("tanh", F64): taylor.tanh,
}


def evaluate(name: str, *operands: Val) -> Val:
    """The function that the C library knows by this name."""
    form = _VECTOR_FORMS.get((name, operands[0].type.scalar))
    return form(*operands) if form else call_libm(name, *operands)

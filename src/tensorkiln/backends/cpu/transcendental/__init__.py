"""Vector forms of the common functions; the C library for the rest.

Every lane runs the same operations, so a result does not depend on where its element falls.
Results are within a few units in the last place.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.backends.cpu.llvm import F32, F64, Type, Val
from tensorkiln.backends.cpu.transcendental import fits, series
from tensorkiln.backends.cpu.transcendental.library import from_library

_VECTOR_FORMS: dict[tuple[str, Type], Callable[..., Val]] = {
    ("atan", F32): series.atan,
    ("atan", F64): series.atan,
    ("cos", F32): lambda x: fits.wave(x, "cos"),
    ("cos", F64): lambda x: series.wave(x, "cos"),
    ("erf", F32): fits.erf,
    ("exp", F32): fits.exp,
    ("exp", F64): series.exp,
    ("expm1", F32): fits.expm1,
    ("expm1", F64): series.expm1,
    ("log", F32): fits.log,
    ("log", F64): series.log,
    ("log1p", F32): lambda x: series.log1p(x, fits.log),
    ("log1p", F64): lambda x: series.log1p(x, series.log),
    ("pow", F32): series.single_power,
    ("sin", F32): lambda x: fits.wave(x, "sin"),
    ("sin", F64): lambda x: series.wave(x, "sin"),
    ("tanh", F32): fits.tanh,
    ("tanh", F64): series.tanh,
}


def evaluate(name: str, *operands: Val) -> Val:
    """The function that the C library knows by this name."""
    form = _VECTOR_FORMS.get((name, operands[0].type.scalar))
    return form(*operands) if form else from_library(name, *operands)

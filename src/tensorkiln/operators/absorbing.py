"""Products in which 0 absorbs: 0 times infinity or NaN is 0. The chain rule multiplies by these.

Their own gradients are those of the plain products, so higher derivatives lose nothing at 0.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.operators.base import Sample, operator
from tensorkiln.operators.elementwise import Binary, Div, Mul
from tensorkiln.operators.movement import View
from tensorkiln.tensor.dtypes import FLOATS, Array

if TYPE_CHECKING:
    from tensorkiln.operators.terms import Term

_EDGES = np.array([0, -2, math.inf, math.nan], np.float32)
_PAIRS = (*Binary.samples, Sample(_EDGES[:, None], _EDGES))


def is_ordinary(x: Term) -> bool:
    """Whether it is a constant with no 0, infinity or NaN, so that a plain product is the same."""
    value = x.value
    while value.producer and isinstance(value.producer.op, View):
        value = value.producer.inputs[0]
    return value.array is not None and bool(value.array.all() and np.isfinite(value.array).all())


@operator
class AbsorbingMul(Binary):
    """0 where either input is 0."""

    accepts = FLOATS
    samples = _PAIRS
    gradient = Mul.gradient

    def reference(self, a: Array, b: Array, **_: Any) -> Array:
        return np.where((a == 0) | (b == 0), 0, a * b)

    def decompose(self, a: Term, b: Term) -> Term | None:
        if is_ordinary(a) or is_ordinary(b):
            return a * b
        shape = self.infer(a.type, b.type).shape
        return (a.expand(shape).equals(0) | b.expand(shape).equals(0)).where(0, a * b)


@operator
class AbsorbingDiv(Binary):
    """0 where the dividend is 0 or the divisor is infinite."""

    accepts = FLOATS
    samples = _PAIRS
    gradient = Div.gradient

    def reference(self, a: Array, b: Array, **_: Any) -> Array:
        return np.where((a == 0) | np.isinf(b), 0, a / b)

    def decompose(self, a: Term, b: Term) -> Term | None:
        if is_ordinary(a) or is_ordinary(b):
            return a / b
        shape = self.infer(a.type, b.type).shape
        return (a.expand(shape).equals(0) | abs(b.expand(shape)).equals(math.inf)).where(0, a / b)

"""Products in which 0 absorbs: 0 times infinity or NaN is 0. The chain rule multiplies by these.

Their own gradients are those of the plain products, so higher derivatives lose nothing at 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from tensorkiln.operators.base import Op, Sample, operator
from tensorkiln.operators.convolution import Conv, ConvTranspose
from tensorkiln.operators.elementwise import Binary, Div, Mul
from tensorkiln.operators.linalg import MatMul
from tensorkiln.operators.movement import View
from tensorkiln.operators.terms import Term
from tensorkiln.tensor.dtypes import FLOATS, Array

_EDGES = np.array([0, -2, math.inf, math.nan], np.float32)
_PAIRS = (*Binary.samples, Sample(_EDGES[:, None], _EDGES))


class Absorbing(Op):
    """Differs from the `plain` operator only where that gives NaN."""

    accepts = FLOATS
    plain: ClassVar[type[Op]]

    def as_plain(self, *inputs: Term) -> Term | None:
        """The plain product, if a factor is a constant with no 0, infinity or NaN."""
        is_same = any(map(_is_finite_and_nonzero, inputs[:2]))
        return self.plain(**self.attributes)(*inputs) if is_same else None

    def decompose(self, *inputs: Any, **_: Any) -> Any:
        return self.as_plain(*inputs) or super().decompose(*inputs)


def _is_finite_and_nonzero(x: Term) -> bool:
    value = x.value
    while value.producer and isinstance(value.producer.op, View):
        value = value.producer.inputs[0]
    return value.array is not None and bool(value.array.all() and np.isfinite(value.array).all())


@operator
class AbsorbingMul(Absorbing, Binary):
    """0 where either input is 0."""

    plain = Mul
    samples = _PAIRS
    gradient = Mul.gradient

    def reference(self, a: Array, b: Array, **_: Any) -> Array:
        return np.where((a == 0) | (b == 0), 0, a * b)


@operator
class AbsorbingDiv(Absorbing, Binary):
    """0 where the dividend is 0 or the divisor is infinite."""

    plain = Div
    samples = _PAIRS
    gradient = Div.gradient

    def reference(self, a: Array, b: Array, **_: Any) -> Array:
        return np.where((a == 0) | np.isinf(b), 0, a / b)


@operator
class AbsorbingMatMul(Absorbing, MatMul):
    plain = MatMul
    samples = (*MatMul.samples, Sample(np.diag(_EDGES), np.diag(_EDGES[::-1])))

    def reference(self, a: Array, b: Array) -> Array:
        return absorbing_sums(super().reference, a, b)


@operator
class AbsorbingConv(Absorbing, Conv):
    plain = Conv

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        return self.biased(absorbing_sums(super().reference, x, w), bias)


@operator
class AbsorbingConvTranspose(Absorbing, ConvTranspose):
    plain = ConvTranspose
    convolution = AbsorbingConv

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        return self.biased(absorbing_sums(super().reference, x, w), bias)


def absorbing_sums(sums: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """The result of a sum of products, such as `np.matmul`, if 0 absorbed in each product.

    The finite terms are summed separately. The others are counted by applying `sums` to signs and
    masks.
    """
    plain = sums(a, b)
    if not np.isnan(plain).any():
        return plain

    def count(special: Callable[[Array], Array], other: Callable[[Array], Array]) -> Array:
        pairs = [(special(a), other(b)), (other(a), special(b))]
        return np.add(*(sums(x.astype(np.float64), y.astype(np.float64)) for x, y in pairs))

    def sign(x: Array) -> Array:
        return np.nan_to_num(np.sign(x))

    finite = sums(np.where(np.isfinite(a), a, 0), np.where(np.isfinite(b), b, 0))
    not_finite = count(lambda x: ~np.isfinite(x), lambda x: x != 0)
    balance = count(lambda x: np.isinf(x) * sign(x), sign)  # count of +inf minus count of -inf
    infinite = np.where(abs(balance) == not_finite, np.copysign(np.inf, balance), np.nan)
    return np.where(not_finite == 0, finite, infinite).astype(plain.dtype)

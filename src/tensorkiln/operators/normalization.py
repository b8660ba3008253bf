"""Norms and normalisation layers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.graph import TensorType, guards
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.types import broadcast_guards
from tensorkiln.operators.absorbing_products import AbsorbingDiv
from tensorkiln.operators.base import Op, Sample, common_dtype, operator
from tensorkiln.operators.control import StopGradient
from tensorkiln.operators.elementwise import Binary, Exp, Log, Max, Sqrt
from tensorkiln.operators.terms import Gradients, Term
from tensorkiln.tensor.dtypes import FLOATS, Array


@operator
class Hypot(Binary):
    accepts = FLOATS
    function = np.hypot

    def decompose(self, a: Term, b: Term) -> Term:
        """The larger side is divided out, so that the squares neither overflow nor vanish."""
        larger = Max()(abs(a), abs(b))
        scale = ((larger > 0) & (larger < math.inf)).where(larger, 1)
        length = Sqrt()((a / scale) * (a / scale) + (b / scale) * (b / scale)) * scale
        return (abs(a).equals(math.inf) | abs(b).equals(math.inf)).where(math.inf, length)

    def gradient(self, upstream: Term, y: Term, a: Term, b: Term) -> Gradients:
        """It is 0 at the origin, like that of `abs`."""
        return [upstream * AbsorbingDiv()(side, y) for side in (a, b)]


@operator
class Normalize(Op):
    """Mean 0 and variance 1 over `axes`, then a scale and a bias that broadcast to the input.

    Layer, instance and group norm are this. So is RMS norm, which does not `center`.
    """

    axes: tuple[int, ...]
    epsilon: float = 1e-5
    center: bool = True
    accepts = FLOATS
    samples = (
        Sample((5, 83), (83,), (83,), axes=(-1,)),
        Sample((2, 3, 5, 7), (3, 1, 1), (3, 1, 1), axes=(2, 3)),
        Sample((4, 19), (19,), axes=(1,), center=False),
    )

    def infer(self, x: TensorType, scale: TensorType, bias: TensorType | None = None) -> TensorType:
        x.axes(self.axes)
        common_dtype(x, scale, bias)
        return x

    def guards(self, x: TensorType, *parameters: TensorType) -> Iterator[Guard]:
        return broadcast_guards([parameter.shape for parameter in parameters], x.shape)

    def reference(self, x: Array, scale: Array, bias: Array | None = None) -> Array:
        if x.size == 0:
            return x
        wide = x.astype(np.float64)
        wide = wide - wide.mean(self.axes, keepdims=True) if self.center else wide
        deviation = np.sqrt(np.square(wide).mean(self.axes, keepdims=True) + self.epsilon)
        return np.asarray(wide / deviation * scale + (0 if bias is None else bias))

    def decompose(self, x: Term, scale: Term, bias: Term | None = None) -> Term:
        x = x - x.mean(self.axes, keepdims=True) if self.center else x
        deviation = Sqrt()((x * x).mean(self.axes, keepdims=True) + self.epsilon)
        scaled = x * (1 / deviation) * scale.expand(x.shape)
        return scaled if bias is None else scaled + bias.expand(x.shape)


@operator
class BatchNorm(Op):
    """Normalises axis 1 by statistics that are given."""

    epsilon: float = 1e-5
    accepts = FLOATS
    samples = (Sample((2, 3, 19), (3,), (3,), (3,), (3,), epsilon=100.0),)

    def infer(
        self,
        x: TensorType,
        scale: TensorType,
        bias: TensorType,
        mean: TensorType,
        variance: TensorType,
    ) -> TensorType:
        x.require_rank(2, or_more=True)
        common_dtype(x, scale, bias, mean, variance)
        for parameter in (scale, bias, mean, variance):
            parameter.require_rank(1, "each parameter")
        return x

    def guards(self, x: TensorType, *parameters: TensorType) -> Iterator[Guard]:
        for parameter in parameters:
            yield guards.equal(x.shape[1], parameter.shape[0], "{} channels have {} parameters")

    def reference(self, x: Array, *parameters: Array) -> Array:
        scale, bias, mean, variance = (p.reshape(-1, *[1] * (x.ndim - 2)) for p in parameters)
        return np.asarray((x - mean) / np.sqrt(variance + self.epsilon) * scale + bias)

    def decompose(self, x: Term, *parameters: Term) -> Term:
        scale, bias, mean, variance = (parameter.along(1, x.rank) for parameter in parameters)
        return (x - mean) * (scale / Sqrt()(variance + self.epsilon)) + bias


def moments(x: Term, axes: Sequence[int]) -> tuple[Term, Term]:
    """The mean and the variance, with the axes kept."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return mean, (centred * centred).mean(axes, keepdims=True)


def log_sum_exp(x: Term, axes: Sequence[int]) -> Term:
    """With the axes kept. The shift cancels out, so no gradient needs to go through it."""
    peak = StopGradient()(x.max(axes, keepdims=True))
    shift = (abs(peak) < math.inf).where(peak, 0)
    return Log()(Exp()(x - shift).sum(axes, keepdims=True)) + shift

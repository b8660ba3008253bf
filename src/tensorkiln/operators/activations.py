"""Activation functions, all composed of primitives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tensorkiln.graph import TensorType
from tensorkiln.operators.absorbing_products import AbsorbingMul
from tensorkiln.operators.base import Op, Sample, operator
from tensorkiln.operators.elementwise import Abs, Erf, Exp, Log1p, Max, Tanh, Where, erf
from tensorkiln.operators.terms import Gradients, Term
from tensorkiln.tensor.dtypes import FLOATS, NUMBERS, Array


class Activation(Op):
    accepts = FLOATS
    samples: ClassVar[Sequence[Sample]] = (Sample((3, 37)),)

    def infer(self, x: TensorType) -> TensorType:
        return x


@operator
class Relu(Activation):
    accepts = NUMBERS

    def reference(self, x: Array) -> Array:
        return np.asarray(np.maximum(x, 0))

    def decompose(self, x: Term) -> Term:
        return Max()(x, 0)

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return (x > 0).where(upstream, 0)


@operator
class LeakyRelu(Activation):
    alpha: float = 0.01

    def reference(self, x: Array) -> Array:
        return np.where(x < 0, self.alpha * x, x)

    def decompose(self, x: Term) -> Term:
        return Where()(x < 0, x * self.alpha, x)


@operator
class Sigmoid(Activation):
    def reference(self, x: Array) -> Array:
        return np.asarray(np.exp(-np.logaddexp(0, -x.astype(np.float64))))

    def decompose(self, x: Term) -> Term:
        return 1 / (1 + Exp()(-x))

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream * (y * (1 - y))


@operator
class HardSigmoid(Activation):
    alpha: float = 0.2
    beta: float = 0.5

    def reference(self, x: Array) -> Array:
        return np.asarray(np.clip(self.alpha * x + self.beta, 0, 1))

    def decompose(self, x: Term) -> Term:
        return (x * self.alpha + self.beta).clip(0, 1)


@operator
class Softplus(Activation):
    def reference(self, x: Array) -> Array:
        return np.asarray(np.logaddexp(0, x))

    def decompose(self, x: Term) -> Term:
        return Max()(x, 0) + Log1p()(Exp()(-Abs()(x)))

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream * Sigmoid()(x)


@operator
class Gelu(Activation):
    approximate: bool = False
    samples = (Sample((3, 37)), Sample((3, 37), approximate=True))

    def reference(self, x: Array) -> Array:
        cubic = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        return np.asarray(x / 2 * (1 + (np.tanh(cubic) if self.approximate else erf(x / 2**0.5))))

    def decompose(self, x: Term) -> Term:
        return x * 0.5 * (1 + self._gate(x))

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        """A closed form keeps fewer values for the backward pass than the decomposition would."""
        gate = self._gate(x)
        if self.approximate:
            bell, growth = (1 - gate) * (1 + gate), x + x * x * x * (3 * 0.044715)
        else:
            bell, growth = Exp()(x * x * -0.5), x
        return upstream * ((1 + gate + AbsorbingMul()(bell, growth) * math.sqrt(2 / math.pi)) * 0.5)

    def _gate(self, x: Term) -> Term:
        if self.approximate:
            return Tanh()((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
        return Erf()(x * math.sqrt(0.5))


@dataclass(frozen=True)
class OverAxis(Op):
    axis: int = -1
    accepts = FLOATS
    samples: ClassVar[Sequence[Sample]] = (
        Sample((5, 83)),
        Sample((2, 3, 19), axis=1),
        Sample((3, 0)),
    )

    def infer(self, x: TensorType) -> TensorType:
        x.axis(self.axis)
        return x


@operator
class Softmax(OverAxis):
    def reference(self, x: Array) -> Array:
        weights = np.exp(x - x.max(self.axis, keepdims=True, initial=-np.inf))
        return np.asarray(weights / weights.sum(self.axis, np.float64, keepdims=True))

    def decompose(self, x: Term) -> Term:
        weights = Exp()(x - x.max([self.axis], keepdims=True))
        return weights * (1 / weights.sum([self.axis], keepdims=True))  # the sum is at least 1

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return y * (upstream - (upstream * y).sum([self.axis], keepdims=True))


@operator
class LogSoftmax(OverAxis):
    def reference(self, x: Array) -> Array:
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        log_total = np.logaddexp.reduce(shifted, self.axis, np.float64, keepdims=True)
        return np.asarray(shifted - log_total)

    def decompose(self, x: Term) -> Term:
        """The maximum's own term, 1, is kept out of the sum, where it would swamp small terms."""
        shifted = x - x.max([self.axis], keepdims=True)
        is_peak = shifted.equals(0)
        peaks = is_peak.astype(x.dtype).sum([self.axis], keepdims=True)
        others = is_peak.where(0, Exp()(shifted)).sum([self.axis], keepdims=True)
        return shifted - Log1p()(others + (peaks - 1))

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream - Exp()(y) * upstream.sum([self.axis], keepdims=True)

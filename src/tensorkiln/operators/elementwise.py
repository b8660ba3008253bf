"""The primitive elementwise operators. Inputs broadcast as in NumPy, and share one element type."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from tensorkiln.errors import DTypeError
from tensorkiln.graph import Size, TensorType, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.types import broadcast_guards, broadcast_shapes
from tensorkiln.operators.base import Op, Sample, common_dtype, operator, require_dtype
from tensorkiln.operators.terms import Gradients, Term
from tensorkiln.tensor.dtypes import ANY, BOOL, FLOATS, INTEGERS, NUMBERS, NUMERIC, Array, DType


class Elementwise(Op):
    """Each result depends only on the inputs' elements at the same position."""

    function: ClassVar[Callable[..., Any]]
    on_sizes: ClassVar[Callable[..., Size | None] | None] = None  # `function`, on symbolic sizes

    def guards(self, *inputs: TensorType) -> Iterable[Guard]:
        shapes = [x.shape for x in inputs]
        return broadcast_guards(shapes, broadcast_shapes(*shapes))

    def reference(self, *inputs: Any, **_: Any) -> Array:
        return np.asarray(type(self).function(*inputs))

    def contents(self, *inputs: Array) -> Array | None:
        on_sizes = type(self).on_sizes
        if on_sizes is None:
            return None
        results = np.asarray(np.frompyfunc(on_sizes, len(inputs), 1)(*inputs), object)
        return None if any(size is None for size in results.flat) else results


class Unary(Elementwise):
    accepts = FLOATS
    samples: ClassVar[Sequence[Sample]] = [Sample((3, 37)), Sample(()), Sample((2, 0))]

    def infer(self, x: TensorType) -> TensorType:
        return x


class Binary(Elementwise):
    accepts = NUMBERS
    samples: ClassVar[Sequence[Sample]] = [
        Sample((3, 37), (3, 37)),
        Sample((5, 1, 19), (4, 1)),
        Sample((0, 3), ()),
    ]

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return TensorType(common_dtype(a, b), broadcast_shapes(a.shape, b.shape))


class Comparison(Binary):
    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return super().infer(a, b).with_dtype(DType.bool)


@operator
class Neg(Unary):
    accepts = NUMBERS
    function = np.negative
    on_sizes = staticmethod(lambda x: -x)

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return -upstream


@operator
class Abs(Unary):
    accepts = NUMBERS
    function = np.abs
    on_sizes = staticmethod(lambda x: sizes.maximum(x, -x))

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return (x > 0).where(upstream, (x < 0).where(-upstream, 0))


@operator
class Not(Unary):
    """Logical on bool, bitwise on integers; so are And, Or and Xor."""

    accepts = BOOL | INTEGERS
    function = np.invert


class Rounding(Unary):
    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return None


@operator
class Floor(Rounding):
    function = np.floor


@operator
class Ceil(Rounding):
    function = np.ceil


@operator
class Round(Rounding):
    """To the nearest integer, and halves to the even one."""

    function = np.rint


@operator
class Sqrt(Unary):
    function = np.sqrt

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream * 0.5 / y


@operator
class Exp(Unary):
    function = np.exp

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream * y


@operator
class Log(Unary):
    function = np.log

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream / x


@operator
class Tanh(Unary):
    function = np.tanh

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream * ((1 - y) * (1 + y))


def erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


@operator
class Erf(Unary):
    function = erf

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream * Exp()(-x * x) * (2 / math.sqrt(math.pi))


@operator
class Sin(Unary):
    function = np.sin

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream * Cos()(x)


@operator
class Cos(Unary):
    function = np.cos

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return -upstream * Sin()(x)


@operator
class Tan(Unary):
    function = np.tan

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream * (1 + y * y)


@operator
class Asin(Unary):
    function = np.arcsin

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream / Sqrt()((1 - x) * (1 + x))


@operator
class Acos(Unary):
    function = np.arccos

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return -upstream / Sqrt()((1 - x) * (1 + x))


@operator
class Atan(Unary):
    function = np.arctan

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream / (1 + x * x)


@operator
class Sinh(Unary):
    function = np.sinh

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream * Cosh()(x)


@operator
class Cosh(Unary):
    function = np.cosh

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream * Sinh()(x)


@operator
class Asinh(Unary):
    function = np.arcsinh

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream / Cosh()(y)


@operator
class Acosh(Unary):
    function = np.arccosh

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream / Sinh()(y)


@operator
class Atanh(Unary):
    function = np.arctanh

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream / ((1 - x) * (1 + x))


@operator
class Expm1(Unary):
    function = np.expm1

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream * Exp()(x)


@operator
class Log1p(Unary):
    function = np.log1p

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream / (1 + x)


@operator
class Add(Binary):
    function = np.add
    on_sizes = staticmethod(lambda a, b: a + b)

    def gradient(self, upstream: Term, y: Term, a: Term, b: Term) -> Gradients:
        return upstream, upstream


@operator
class Sub(Binary):
    function = np.subtract
    on_sizes = staticmethod(lambda a, b: a - b)

    def gradient(self, upstream: Term, y: Term, a: Term, b: Term) -> Gradients:
        return upstream, -upstream


@operator
class Mul(Binary):
    function = np.multiply
    on_sizes = staticmethod(lambda a, b: a * b)

    def gradient(self, upstream: Term, y: Term, a: Term, b: Term) -> Gradients:
        return upstream * b, upstream * a


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _divide_sizes(a: Size, b: Size) -> Size | None:
    if not sizes.at_most(0, b):
        return None
    quotient = sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b
    return quotient * sizes.minimum(b, 1)


def _remainder_of_sizes(a: Size, b: Size) -> Size | None:
    quotient = _divide_sizes(a, b)
    return None if quotient is None else (a - quotient * b) * sizes.minimum(b, 1)


@operator
class Div(Binary):
    """Integers round toward zero. For them x / 0 is 0, and lowest / -1 is lowest."""

    function = _divide
    on_sizes = _divide_sizes

    def gradient(self, upstream: Term, y: Term, a: Term, b: Term) -> Gradients:
        share = upstream / b
        return share, -share * y


@operator
class Rem(Binary):
    """The remainder of Div, with the sign of the dividend. An integer's remainder by 0 is 0."""

    function = np.fmod
    on_sizes = _remainder_of_sizes

    def gradient(self, upstream: Term, y: Term, a: Term, b: Term) -> Gradients:
        return upstream, upstream * Round()((y - a) / b)


def _power(a: Array, b: Array) -> Any:
    """With a scalar exponent NumPy may call `sqrt`, which differs at -0 and -inf."""
    a, b = np.broadcast_arrays(a, b)
    return np.power(a.flatten(), b.flatten()).reshape(a.shape)


@operator
class Pow(Binary):
    accepts = FLOATS
    function = _power

    def gradient(self, upstream: Term, y: Term, a: Term, b: Term) -> Gradients:
        """At `0 ** 0`, where the power is discontinuous, the exponent's gradient is 0."""
        base = (a.equals(0) & b.equals(0)).where(1, a)
        return upstream * b * self(a, b - 1), upstream * y * Log()(base)


class MinMax(Binary):
    """NaN propagates. Equal inputs share the gradient."""

    accepts = ANY

    def gradient(self, upstream: Term, y: Term, a: Term, b: Term) -> Gradients:
        share = a.equals(b).where(upstream * 0.5, upstream)
        return [(x.equals(y) | ~x.equals(x)).where(share, 0) for x in (a, b)]


@operator
class Max(MinMax):
    function = np.maximum
    on_sizes = sizes.maximum


@operator
class Min(MinMax):
    function = np.minimum
    on_sizes = sizes.minimum


@operator
class And(Binary):
    accepts = BOOL | INTEGERS
    function = np.bitwise_and


@operator
class Or(Binary):
    accepts = BOOL | INTEGERS
    function = np.bitwise_or


@operator
class Xor(Binary):
    accepts = BOOL | INTEGERS
    function = np.bitwise_xor


@operator
class ShiftLeft(Binary):
    """A count that is negative, or not below the width, shifts every bit out."""

    accepts = INTEGERS
    function = np.left_shift


@operator
class ShiftRight(Binary):
    accepts = INTEGERS
    function = np.right_shift


@operator
class Equal(Comparison):
    accepts = ANY
    takes_strings = True
    function = np.equal
    on_sizes = staticmethod(lambda a, b: sizes.is_zero(a - b))


@operator
class Less(Comparison):
    function = np.less
    on_sizes = staticmethod(lambda a, b: sizes.is_negative(a - b))


@operator
class LessOrEqual(Comparison):
    function = np.less_equal
    on_sizes = staticmethod(lambda a, b: sizes.is_negative(a - b - 1))


@operator
class Where(Elementwise):
    accepts = BOOL
    computes = False
    takes_strings = True
    function = np.where
    on_sizes = staticmethod(lambda condition, a, b: b + condition * (a - b))
    samples = (Sample(np.arange(37) % 3 == 0, (2, 37), ()), Sample(np.array(True), (5,), (2, 1)))

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        return TensorType(common_dtype(a, b), broadcast_shapes(condition.shape, a.shape, b.shape))

    def gradient(self, upstream: Term, y: Term, condition: Term, a: Term, b: Term) -> Gradients:
        return None, condition.where(upstream, 0), condition.where(0, upstream)


@operator
class Cast(Elementwise):
    """Floats become integers by rounding toward zero, saturating, with NaN as 0. Integers wrap."""

    to: DType
    is_arithmetic = False
    samples = tuple(Sample((37,), to=dtype) for dtype in NUMERIC)

    def infer(self, x: TensorType) -> TensorType:
        require_dtype(result := x.with_dtype(self.to), ANY, "the result")
        return result

    def reference(self, x: Array) -> Array:
        if x.dtype.kind != "f" or not self.to.is_integer:
            return x.astype(self.to.widened.numpy).astype(self.to.numpy)
        too_low, too_high = x <= float(self.to.lowest), x >= float(self.to.highest + 1)
        result = np.where(too_low | too_high | np.isnan(x), 0, x).astype(self.to.numpy)
        result[too_low], result[too_high] = self.to.lowest, self.to.highest
        return result

    def contents(self, *inputs: Array) -> Array | None:
        if self.to is not DType.bool:
            return inputs[0]
        return np.asarray(np.frompyfunc(lambda x: 1 - sizes.is_zero(x), 1, 1)(inputs[0]), object)

    def gradient(self, upstream: Term, y: Term, x: Term) -> Gradients:
        return upstream.astype(x.dtype)


@operator
class Bitcast(Elementwise):
    """The same bits, read as another type of the same width."""

    to: DType
    accepts = NUMBERS
    computes = False
    samples = (Sample(np.array([1.5, -2, np.inf], np.float32), to=DType.int32),)

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype.bits != self.to.bits or self.to not in NUMBERS:
            raise DTypeError(f"{x.dtype} cannot be read as {self.to}")
        return x.with_dtype(self.to)

    def reference(self, x: Array) -> Array:
        return x.view(self.to.numpy)

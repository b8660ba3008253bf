"""Elementwise operators, activations and matrix products."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from tensorkiln.formats.onnx.calls import Call, choice
from tensorkiln.formats.onnx.support import converts
from tensorkiln.formats.onnx.tensors import element_type
from tensorkiln.graph import guards, sizes
from tensorkiln.operators import OPERATORS, Term, activations, elementwise
from tensorkiln.operators.einsum import einsum
from tensorkiln.operators.elementwise import Max, Min
from tensorkiln.operators.linalg import Gemm
from tensorkiln.operators.reductions import ArgExtreme
from tensorkiln.passes.rewriting import scalar_of
from tensorkiln.tensor.dtypes import DType

_SAME_NAME = """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cos Cosh Det Equal Exp Expm1 Less
LessOrEqual Log Log1p MatMul Mul Neg Not Or Relu Sigmoid Sin Sinh Softplus Sqrt Sub Tan Tanh Where
Xor BitwiseAnd BitwiseNot BitwiseOr BitwiseXor"""
_FLOAT8_ONLY = ("saturate", "round_mode")


@converts(*_SAME_NAME.split())
def same_name(call: Call, *inputs: Term) -> Term:
    return OPERATORS[call.op_type.removeprefix("Bitwise")]()(*inputs)


@converts("Div")
def divide(call: Call, a: Term, b: Term) -> Term:
    """Shape code that divides by a free size stays simple if that size may not be 0."""
    dividends, divisors = a.value.known, b.value.known
    if dividends is None or divisors is None or divisors.dtype != object or a.dtype is not b.dtype:
        return a / b
    quotient = a / b
    pairs = list(np.broadcast(dividends.astype(object), divisors))
    if not all(sizes.at_most(0, size) for pair in pairs for size in pair):
        return quotient
    for divisor in divisors.flat:
        call.writer.require(guards.at_most(1, divisor, "a size is divided by {1}"))
    held = (dividend // divisor for dividend, divisor in pairs)
    return call.writer.sizes(held, sizes.fixed(quotient.shape)).astype(a.dtype)


@converts("Floor", "Ceil", "Round")
def rounding(call: Call, x: Term) -> Term:
    return x if x.dtype.is_integer else OPERATORS[call.op_type]()(x)


@converts("Erf")
def erf(call: Call, x: Term) -> Term:
    return elementwise.Erf()(x if x.dtype.is_float else x.astype(DType.float64)).astype(x.dtype)


@converts("Greater")
def greater(call: Call, a: Term, b: Term) -> Term:
    return a > b


@converts("GreaterOrEqual")
def greater_or_equal(call: Call, a: Term, b: Term) -> Term:
    return a >= b


@converts("Max", "Min", "Sum")
def variadic(call: Call, *inputs: Term) -> Term:
    return reduce(OPERATORS["Add" if call.op_type == "Sum" else call.op_type](), inputs)


@converts("Mean")
def mean(call: Call, *inputs: Term) -> Term:
    total = reduce(elementwise.Add(), (x.widened() for x in inputs))
    return (total / len(inputs)).astype(inputs[0].dtype)


@converts("Reciprocal")
def reciprocal(call: Call, x: Term) -> Term:
    return 1 / x


@converts("Sign")
def sign(call: Call, x: Term) -> Term:
    signs = (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)
    return x.equals(x).where(signs, x) if x.dtype.is_float else signs


@converts("IsNaN")
def is_nan(call: Call, x: Term) -> Term:
    return ~x.equals(x)


@converts("IsInf")
def is_inf(call: Call, x: Term, *, detect_negative: int, detect_positive: int) -> Term:
    """Nothing equals NaN, so that stands for a sign that is not to be detected."""
    positive = x.equals(math.inf if detect_positive else math.nan)
    return positive | x.equals(-math.inf if detect_negative else math.nan)


@converts("Mod")
def mod(call: Call, a: Term, b: Term, *, fmod: int) -> Term:
    if fmod:
        return elementwise.Rem()(a, b)
    known, divisor = a.value.known, scalar_of(b)
    if known is not None and known.dtype == object and divisor is not None and divisor > 0:
        rests = [size % int(divisor) for size in known.flat]  # shape code, as in padding to blocks
        shape = np.broadcast_shapes(known.shape, sizes.fixed(b.shape))
        return call.writer.sizes(rests, shape).astype(a.dtype)
    return (a.widened() % b.widened()).astype(a.dtype)


@converts("BitShift")
def bit_shift(call: Call, x: Term, count: Term, *, direction: str) -> Term:
    shifts = {"LEFT": elementwise.ShiftLeft(), "RIGHT": elementwise.ShiftRight()}
    return choice(shifts, direction, "the direction")(x, count)


@converts("Pow")
def power(call: Call, x: Term, exponent: Term) -> Term:
    if x.dtype.is_integer and exponent.dtype.is_integer:
        return _integer_power(x, exponent.astype(DType.int64))
    working = x.dtype.widened if x.dtype.is_float else DType.float64
    return elementwise.Pow()(x.astype(working), exponent.astype(working)).astype(x.dtype)


def _integer_power(x: Term, exponent: Term) -> Term:
    """By squaring, which stays exact beyond 2**53. Any base but 0 and ±1 overflows by 64."""
    known = exponent.value.array
    bits = 6 if known is None else min(int(abs(known).max(initial=1)).bit_length(), 6)
    count, result, square = abs(exponent), x.coerce(1), x
    count = (count > 63).where(62 + (count & 1), count)
    for bit in range(bits):
        result = (count & (1 << bit)).equals(0).where(result, result * square)
        square = square * square
    return ((exponent < 0) & ~abs(x).equals(1)).where(0, result)


@converts("Cast", ignoring=_FLOAT8_ONLY)
def cast(call: Call, x: Term, *, to: int) -> Term:
    return x.astype(element_type(to))


@converts("CastLike", ignoring=_FLOAT8_ONLY)
def cast_like(call: Call, x: Term, like: Term) -> Term:
    return x.astype(like.dtype)


@converts("BitCast")
def bit_cast(call: Call, x: Term, *, to: int) -> Term:
    dtype = element_type(to)
    bits = x.astype(DType.uint8) if x.dtype is DType.bool else x
    if dtype is DType.bool:
        return elementwise.Bitcast(DType.uint8)(bits).astype(dtype)
    return elementwise.Bitcast(dtype)(bits)


@converts("Clip")
def clip(
    call: Call, x: Term, min: Term | float | None = None, max: Term | float | None = None
) -> Term:
    for bound, limit in (min, Max()), (max, Min()):
        if bound is not None:
            x = limit(x, x.coerce(bound).reshape(()))
    return x


@converts("LeakyRelu")
def leaky_relu(call: Call, x: Term, *, alpha: float) -> Term:
    return activations.LeakyRelu(alpha)(x)


@converts("PRelu")
def parametric_relu(call: Call, x: Term, slope: Term) -> Term:
    return (x < 0).where(x * slope.expand(x.shape), x)


@converts("HardSigmoid")
def hard_sigmoid(call: Call, x: Term, *, alpha: float, beta: float) -> Term:
    return activations.HardSigmoid(alpha, beta)(x)


@converts("Mish")
def mish(call: Call, x: Term) -> Term:
    """tanh(log(1 + e)) is a ratio of polynomials in e."""
    growth = elementwise.Exp()(Min()(x.widened(), 20))
    rise = growth * (growth + 2)
    return (x.widened() * (rise / (rise + 2))).astype(x.dtype)


@converts("Gelu")
def gelu(call: Call, x: Term, *, approximate: str) -> Term:
    return activations.Gelu(choice({"none": False, "tanh": True}, approximate, "approximate"))(x)


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(call: Call, x: Term, *, axis: int) -> Term:
    """Before opset 13 these work on all the axes from `axis` on, together."""
    axis = x.type.axis(axis)
    rows = x.merge_axes(axis, x.rank) if call.opset < 13 else x
    if call.op_type == "Hardmax":
        peak = ArgExtreme(axis)(rows)
        return rows.positions(axis).equals(peak).astype(x.dtype).reshape(x.shape)
    kind = activations.Softmax if call.op_type == "Softmax" else activations.LogSoftmax
    return kind(axis)(rows).reshape(x.shape)


@converts("Gemm")
def gemm(
    call: Call,
    a: Term,
    b: Term,
    c: Term | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Term:
    c = c if beta else None
    if a.rank == 2 and a.dtype.is_float:
        return Gemm(alpha, beta, bool(transA), bool(transB))(a, b, *([c] if c else []))
    left = a.moveaxis(-1, -2) if transA and a.rank > 1 else a
    product = left.widened() @ (b.transpose(1, 0) if transB else b).widened()
    whole = alpha.is_integer() and beta.is_integer()
    working = product.dtype if whole or a.dtype.is_float else DType.float64
    result = product.astype(working) * alpha
    if c is not None:
        result = result + (c.astype(working) * beta).expand(result.shape)
    return result.astype(a.dtype)


@converts("Einsum")
def summation(call: Call, *inputs: Term, equation: str) -> Term:
    return einsum(equation, *inputs)

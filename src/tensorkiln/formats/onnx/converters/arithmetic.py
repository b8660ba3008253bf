"""Elementwise operators and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.float8 import from_float8, to_float8
from tensorkiln.formats.onnx.converters.granularity import biased
from tensorkiln.formats.onnx.converters.reductions import integer_mean
from tensorkiln.formats.onnx.converters.requirements import with_shape
from tensorkiln.formats.onnx.converters.text import cast_with_text
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import float_schema
from tensorkiln.formats.onnx.tensors import code_type, element_type
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.guards import DIVISION_BY_ZERO, Guard
from tensorkiln.operators import OPERATORS, Term, composites, elementwise
from tensorkiln.operators.activations import Sigmoid
from tensorkiln.operators.base import common_dtype
from tensorkiln.operators.einsum import einsum
from tensorkiln.operators.elementwise import Max, Min, Rem
from tensorkiln.operators.linalg import Gemm
from tensorkiln.operators.movement import Expand, Reshape
from tensorkiln.operators.shape_code import quotients
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.passes.rewriter import scalar_of
from tensorkiln.tensor.dtypes import DType, holds_every_value

_SAME_NAME = """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cos Cosh Det Equal Exp Expm1 Less
LessOrEqual Log Log1p MatMul Mul Neg Not Or Relu Sigmoid Sin Sinh Softplus Sqrt Sub Tan Tanh Where
Xor BitwiseAnd BitwiseNot BitwiseOr BitwiseXor"""
_FLOAT8_ONLY = ("saturate", "round_mode")


@converts(*_SAME_NAME.split())
def same_name(ctx: NodeContext, *inputs: Term) -> Term:
    return OPERATORS[ctx.op_type.removeprefix("Bitwise")]()(*inputs)


@converts("Floor", "Ceil", "Round")
def rounding(ctx: NodeContext, x: Term) -> Term:
    return x if x.dtype.is_integer else OPERATORS[ctx.op_type]()(x)


@converts("Erf")
def erf(ctx: NodeContext, x: Term) -> Term:
    return elementwise.Erf()(x if x.dtype.is_float else x.astype(DType.float64)).astype(x.dtype)


@converts("Greater", "GreaterOrEqual")
def greater(ctx: NodeContext, a: Term, b: Term) -> Term:
    return a > b if ctx.op_type == "Greater" else a >= b


@converts("Max", "Min", "Sum")
def variadic(ctx: NodeContext, *inputs: Term) -> Term:
    return reduce(OPERATORS["Add" if ctx.op_type == "Sum" else ctx.op_type](), inputs)


@converts("Mean")
def mean(ctx: NodeContext, *inputs: Term) -> Term:
    if common_dtype(*(x.type for x in inputs)).is_integer:
        return integer_mean(inputs, (), len(inputs))
    total = reduce(elementwise.Add(), (x.widened() for x in inputs))
    return (total / len(inputs)).astype(inputs[0].dtype)


@converts("Scale", schema=float_schema("input: T", "scale: float = 1"))
@converts("ImageScaler", schema=float_schema("input: T", "scale: float = 1, bias?: floats"))
def scale_image(ctx: NodeContext, x: Term, *, scale: float, bias: Sequence[float] = ()) -> Term:
    y = x.widened() * scale
    if bias:
        x.type.require_rank(4)
        y += with_shape(ctx.writer.constant(bias, y.dtype), x.shape[1:2], "the bias").along(1, 4)
    return y.astype(x.dtype)


@converts("BiasAdd", domain=MICROSOFT, schema=float_schema("X: T, bias: T, skip: T"))
def bias_add(ctx: NodeContext, x: Term, bias: Term, skip: Term) -> Term:
    return biased(x, bias) + with_shape(skip, x.shape, "the skip")


@converts("GatedAdd", domain=MICROSOFT, schema=float_schema("X: T, Y: T, gate: T, weight?: T"))
def gated_add(ctx: NodeContext, x: Term, y: Term, gate: Term, weight: Term | None = None) -> Term:
    gate = Sigmoid()(gate @ weight) if weight else gate
    return x + with_shape(y, x.shape, "Y") * with_shape(gate, (*x.shape[:-1], 1), "the gate")


@converts("Reciprocal")
def reciprocal(ctx: NodeContext, x: Term) -> Term:
    return 1 / x


@converts("Sign")
def sign(ctx: NodeContext, x: Term) -> Term:
    return composites.sign(x)


@converts("IsNaN")
def is_nan(ctx: NodeContext, x: Term) -> Term:
    return ~x.equals(x)


@converts("IsInf")
def is_inf(ctx: NodeContext, x: Term, *, detect_negative: int, detect_positive: int) -> Term:
    """A sign that is not to be detected is compared with NaN, which equals nothing."""
    positive = x.equals(math.inf if detect_positive else math.nan)
    return positive | x.equals(-math.inf if detect_negative else math.nan)


@converts("BitShift")
def bit_shift(ctx: NodeContext, x: Term, count: Term, *, direction: str) -> Term:
    shifts = {"LEFT": elementwise.ShiftLeft(), "RIGHT": elementwise.ShiftRight()}
    return choice(shifts, direction, "the direction")(x, count)


@converts("Pow")
def power(ctx: NodeContext, x: Term, exponent: Term) -> Term:
    if x.dtype.is_integer and exponent.dtype.is_integer:
        return _integer_power(x, exponent.astype(DType.int64))
    keeps_exponent = x.dtype.is_float and _is_exact_in(x.dtype.widened, exponent)
    working = x.dtype.widened if keeps_exponent else DType.float64
    return elementwise.Pow()(x.astype(working), exponent.astype(working)).astype(x.dtype)


def _is_exact_in(dtype: DType, x: Term) -> bool:
    """Rounding an exponent could make an odd one even, and a power magnifies any error."""
    if holds_every_value(dtype, x.dtype) or (array := x.value.array) is None:
        return holds_every_value(dtype, x.dtype)
    with np.errstate(over="ignore"):
        return np.array_equal(array.astype(dtype.numpy), array)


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
def cast(ctx: NodeContext, x: Term, *, to: int, saturate: int = 1) -> Term:
    """A cast to half precision rounds, even where the model declares that type already.

    One from 4 or 2 bits to bytes changes nothing, but must give a value of its own.
    """
    x = from_float8(x, ctx.code_type(x))
    if code_type(to).float8:
        return to_float8(ctx, x, code_type(to), saturate)
    dtype = element_type(to)
    if DType.string in (x.dtype, dtype):
        return cast_with_text(x, dtype)
    return elementwise.Cast(dtype)(x) if dtype.is_half or ctx.code_type(x).bits else x.astype(dtype)


@converts("CastLike", ignoring=_FLOAT8_ONLY)
def cast_like(ctx: NodeContext, x: Term, like: Term) -> Term:
    return cast_with_text(x, like.dtype)


@converts("BitCast")
def bit_cast(ctx: NodeContext, x: Term, *, to: int) -> Term:
    dtype = element_type(to)
    bits = x.astype(DType.uint8) if x.dtype is DType.bool else x
    if dtype is DType.bool:
        return elementwise.Bitcast(DType.uint8)(bits).astype(dtype)
    return elementwise.Bitcast(dtype)(bits)


@converts("Clip")
def clip(
    ctx: NodeContext, x: Term, min: Term | float | None = None, max: Term | float | None = None
) -> Term:
    for bound, limit in (min, Max()), (max, Min()):
        if bound is not None:
            x = limit(x, x.coerce(bound).reshape(()))
    return x


@converts("Gemm")
def gemm(
    ctx: NodeContext,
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
    right = b.transpose(1, 0) if transB else b
    is_exact = a.dtype.is_integer and alpha.is_integer() and beta.is_integer()
    working = a.dtype.widened if is_exact or a.dtype.is_float else DType.float64
    common_dtype(a.type, b.type)

    def scaled(x: Term, factor: float) -> Term:
        """A negative factor wraps into an unsigned type, and the sum wraps back."""
        return x * ctx.scalar(factor, DType.int64 if is_exact else working).astype(working)

    result = scaled(left.astype(working) @ right.astype(working), alpha)
    if c is not None:
        result = result + scaled(c.astype(working), beta).expand(result.shape)
    return result.astype(a.dtype)


@converts("Einsum")
def convert_einsum(ctx: NodeContext, *inputs: Term, equation: str) -> Term:
    return einsum(equation, *inputs)


@converts("Div")
def divide(ctx: NodeContext, a: Term, b: Term) -> Term:
    """Dividing an integer by 0 ends the run, as it does in ONNX Runtime."""
    quotient = _guard_divisor(ctx, a / b, b)
    dividends, divisors = a.value.known, b.value.known
    if dividends is None or divisors is None or divisors.dtype != object:
        return quotient
    if (known := quotients(dividends, divisors)) is None:
        return quotient
    return ctx.writer.sizes(known.flat, known.shape).astype(a.dtype)


@converts("Mod")
def mod(ctx: NodeContext, a: Term, b: Term, *, fmod: int) -> Term:
    if fmod:
        return _guard_divisor(ctx, Rem()(a, b), b)
    known, divisor = a.value.known, scalar_of(b)
    if known is not None and known.dtype == object and divisor and 0 < divisor < 2**31:
        rests = [size % int(divisor) for size in known.flat]  # shape code, as in padding to blocks
        shape = np.broadcast_shapes(known.shape, sizes.fixed(b.shape))
        if all(map(sizes.fits_registers, rests)):
            return ctx.writer.sizes(rests, shape).astype(a.dtype)
    return _guard_divisor(ctx, (a.widened() % b.widened()).astype(a.dtype), b)


def _guard_divisor(ctx: NodeContext, result: Term, divisor: Term) -> Term:
    """The guard is added even if it can never hold: the node may be one that never runs."""
    for magnitude in _magnitudes(divisor) if result.dtype.is_integer else ():
        guard = Guard(sizes.maximum(magnitude - 1, -result.type.size), DIVISION_BY_ZERO, ())
        if not guard.always_holds:
            ctx.scope.graph.guards.setdefault(guard, ctx.origin)
    return result


def _magnitudes(x: Term) -> list[Size]:
    """Sizes that are all positive unless an element is 0."""
    while (node := x.value.producer) and isinstance(node.op, Expand | Reshape):
        x = x.writer.term(node.inputs[0])
    if x.value.array is not None:
        return [int(x.value.array.all())]
    if x.value.known is not None:
        return [sizes.maximum(size, -size) for size in x.value.known.flat]
    has_zero = sizes.fresh_symbol("has_zero")
    ReadSizes((has_zero,)).results(x.equals(0).max(range(x.rank)).astype(DType.int64))
    return [1 - has_zero]

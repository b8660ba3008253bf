"""Elementwise operators and reductions, as NNC's commands."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tensorkiln.formats.nnc.codes import NHWC
from tensorkiln.formats.nnc.exporter.lowering import (
    MAX_KERNEL_RANK,
    Inexpressible,
    command,
    lowers,
    operator_for,
    require_float32,
)
from tensorkiln.graph import Shape, TensorType, sizes
from tensorkiln.graph.types import broadcast_shapes
from tensorkiln.operators import Op, Term, absorbing_products, activations, elementwise, reductions
from tensorkiln.operators.elementwise import Exp, Log, Max, Min, Tanh
from tensorkiln.passes.rewriter import scalar_of
from tensorkiln.tensor.dtypes import DType

_FUNCTIONS: dict[type[Op], str] = {
    elementwise.Exp: "EWEXP",
    elementwise.Log: "EWLOG",
    elementwise.Sqrt: "EWSQRT",
    elementwise.Tanh: "TANH",
    activations.Sigmoid: "SIGMOID",
    activations.Relu: "RELU",
}
_REDUCTIONS: dict[type[Op], str] = {
    reductions.ReduceSum: "REDUCE_SUM",
    reductions.ReduceMean: "REDUCE_MEAN",
    reductions.ReduceMax: "REDUCE_MAX",
    reductions.ReduceMin: "REDUCE_MIN",
}
_MAX_EXPONENT = 8
_EXACT_CONVERSIONS = {
    (DType.float16, DType.float32),
    (DType.float32, DType.float64),
    (DType.float64, DType.float32),
}


def _compact(shapes: Iterable[Shape]) -> list[Shape]:
    """Shapes that broadcast, with neighbouring axes merged if there are too many for ccv."""
    shapes = list(shapes)
    rank = max(map(len, shapes))
    if rank <= MAX_KERNEL_RANK:
        return shapes
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    long = (column for column in columns if set(column) != {1})
    runs = itertools.groupby(long, lambda column: [size == 1 for size in column])
    merged = [tuple(map(sizes.product, zip(*run, strict=True))) for _, run in runs]
    return [tuple(column[number] for column in merged) for number in range(len(shapes))]


def broadcasting(name: str, *operands: Term, **parameters: Any) -> Term:
    shapes = _compact(x.shape for x in operands)
    reshaped = list(map(Term.reshape, operands, shapes))
    result = command(name, broadcast_shapes(*shapes), reshaped, **parameters)
    return result.reshape(broadcast_shapes(*(x.shape for x in operands)))


def _elementwise(name: str, *operands: Term, **parameters: float) -> Term:
    """Most commands do not broadcast, so the operands are expanded to one shape."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    return broadcasting(name, *(x.expand(shape) for x in operands), **parameters)


@lowers(*_FUNCTIONS)
def function(op: Op, x: Term) -> Term:
    return _elementwise(_FUNCTIONS[type(op)], x)


@lowers(activations.LeakyRelu)
def leaky_relu(op: activations.LeakyRelu, x: Term) -> Term:
    return _elementwise("LEAKY_RELU", x, slope=op.alpha)


@lowers(activations.Gelu)
def gelu(op: activations.Gelu, x: Term) -> Term:
    return _elementwise("GELU", x, use_tanh=op.approximate)


@lowers(elementwise.Erf)
def erf(op: Op, x: Term) -> Term:
    """Recovered from GELU, the only command that computes it. The offset avoids subnormals."""
    scaled = x.clip(-10, 10) * math.sqrt(2) + 1e-20
    return _zeroed(activations.Gelu()(scaled) / scaled * 2 - 1, scaled, 0)


@lowers(elementwise.Neg)
def negative(op: Op, x: Term) -> Term:
    return x * -1


@lowers(elementwise.Abs)
def absolute(op: Op, x: Term) -> Term:
    return Max()(x, -x)


@lowers(elementwise.Expm1)
def expm1(op: Op, x: Term) -> Term:
    return Tanh()(x * 0.5) * (Exp()(x) + 1)


@lowers(elementwise.Log1p)
def log1p(op: Op, x: Term) -> Term:
    """Near 0, a second term corrects the rounding error of `x + 1`."""
    near = x.clip(-0.5, 0.5)
    rounded = near + 1
    return Log()(x + 1) + (near - (rounded - 1)) / rounded


@lowers(elementwise.Add, elementwise.Sub)
def add(op: Op, a: Term, b: Term) -> Term:
    if isinstance(op, elementwise.Add) and a.shape == b.shape:
        return _elementwise("EWSUM", a, b)
    return broadcasting("ADD", a, b, a0=1, a1=1 if isinstance(op, elementwise.Add) else -1)


@lowers(elementwise.Mul)
def multiply(op: Op, a: Term, b: Term) -> Term:
    for x, other in (a, b), (b, a):
        if (number := scalar_of(other)) is not None:
            return _elementwise("SCALAR_MUL", x, a0=number)
    return broadcasting("MUL", a, b, a0=1)


@lowers(elementwise.Div)
def divide(op: Op, a: Term, b: Term) -> Term:
    return _elementwise("EWDIV", a, b)


def _zeroed(x: Term, mask: Term, number: float) -> Term:
    """`x`, but 0 where the mask equals the number."""
    return _elementwise("MASKED_FILL", x, mask, a0=number, a1=0)


@lowers(elementwise.Pow)
def power(op: Op, x: Term, exponent: Term) -> Term:
    """Logarithms are used only for fractional exponents, where a negative base gives NaN anyway."""
    number = scalar_of(exponent)
    if number == 0.5:
        return elementwise.Sqrt()(x)
    if number is not None and math.isfinite(number) and number % 1:
        return Exp()(Log()(x) * number)
    if number is None or not 0 < abs(number) <= _MAX_EXPONENT:
        raise Inexpressible("NNC has no command for powers")
    product = reduce(elementwise.Mul(), [x] * int(abs(number)))
    return product if number > 0 else 1 / product


@lowers(Max, Min)
def max_or_min(op: Op, a: Term, b: Term) -> Term:
    bound, absent = ("min", "max") if isinstance(op, Max) else ("max", "min")
    for x, other in (a, b), (b, a):
        if (number := scalar_of(other)) is not None and not math.isnan(number):
            return _elementwise("CLAMP", x, **{bound: number, absent: math.nan})
    return _elementwise(op.name.upper(), a, b)


@dataclass(frozen=True)
class WhereLess(Op):
    """`np.where(a < b, then, otherwise)`, as one operator, since NNC has no tensors of bools."""

    or_equal: bool
    arity = (4, 4)
    pure = False

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[2].with_shape(broadcast_shapes(*(x.shape for x in inputs)))

    def decompose(self, a: Term, b: Term, then: Term, otherwise: Term) -> Term:
        require_float32(a, b)
        holds = _is_at_most(a, b) if self.or_equal else _is_less(a, b)
        return _zeroed(then, holds, 0) + _zeroed(otherwise, holds, 1)


def _is_equal(x: Term, number: float) -> Term:
    """1 or 0."""
    return _elementwise("MASKED_FILL", x.coerce(0), x, a0=number, a1=1)


def _is_less(a: Term, b: Term) -> Term:
    return _is_equal((a - b) * math.inf, -math.inf)


def _is_at_most(a: Term, b: Term) -> Term:
    zero_unless_nan = (Tanh()(a) + Tanh()(b)) * 0
    return _is_equal(_is_less(b, a) + zero_unless_nan, 0)


@lowers(elementwise.Cast)
def cast(op: elementwise.Cast, x: Term) -> Term:
    if x.dtype is op.to:
        return x
    if (x.dtype, op.to) not in _EXACT_CONVERSIONS:
        raise Inexpressible(f"NNC does not convert {x.dtype} to {op.to} as tensorkiln does")
    flat = x.reshape([x.type.size])
    return operator_for("DATATYPE_CONVERSION", [flat], (flat.type.with_dtype(op.to),))(flat)


@lowers(*_REDUCTIONS)
def reduction(op: reductions.OverAxes, x: Term) -> Term:
    kept = [1 if axis in x.type.axes(op.axes) else size for axis, size in enumerate(x.shape)]
    whole, reduced = _compact([x.shape, tuple(kept)])
    axes = [axis for axis, size in enumerate(reduced) if size != whole[axis]]
    return command(_REDUCTIONS[type(op)], reduced, [x.reshape(whole)], axes=axes) if axes else x


@lowers(activations.Softmax)
def softmax(op: activations.Softmax, x: Term) -> Term:
    last = x.moveaxis(op.axis, -1)
    rows = last.merge_axes(0, x.rank - 1)
    probabilities = command("SOFTMAX", rows.shape, [rows], NHWC)
    return probabilities.reshape(last.shape).moveaxis(-1, op.axis)


@lowers(activations.LogSoftmax)
def log_softmax(op: activations.LogSoftmax, x: Term) -> Term:
    shifted = x - x.max([op.axis], keepdims=True)
    return shifted - Log()(Exp()(shifted).sum([op.axis], keepdims=True))


# The products in gradients, where 0 times NaN or infinity is 0


@lowers(absorbing_products.AbsorbingMul)
def absorbing_multiply(op: absorbing_products.AbsorbingMul, a: Term, b: Term) -> Term:
    return op.as_plain(a, b) or _zeroed(_zeroed(a * b, a, 0), b, 0)


@lowers(absorbing_products.AbsorbingDiv)
def absorbing_divide(op: absorbing_products.AbsorbingDiv, a: Term, b: Term) -> Term:
    return op.as_plain(a, b) or _zeroed(_zeroed(a / b, a, 0), abs(b), math.inf)


@lowers(
    absorbing_products.AbsorbingMatMul,
    absorbing_products.AbsorbingConv,
    absorbing_products.AbsorbingConvTranspose,
)
def absorbing_contraction(op: absorbing_products.Absorbing, a: Term, b: Term, *bias: Term) -> Term:
    """The sum of the finite terms, plus the plain sum where a non-finite factor meets a nonzero."""
    if plain := op.as_plain(a, b, *bias):
        return plain
    product = op.plain(**op.attributes)
    special_a, special_b = (1 - _is_equal(x * 0, 0) for x in (a, b))
    nonzero_a, nonzero_b = (1 - _is_equal(x, 0) for x in (a, b))
    counted = product(special_a, nonzero_b) + product(nonzero_a, special_b)
    finite = product(_zeroed(a, special_a, 1), _zeroed(b, special_b, 1), *bias)
    return finite + _zeroed(product(a, b), counted, 0)

"""Activation functions that take attributes, or that are composed of several operators.

The standard defines many as functions, but those round the attributes to the input's type.
"""

from __future__ import annotations

from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.granularity import biased
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import float_schema
from tensorkiln.operators import Term, activations
from tensorkiln.operators.elementwise import Exp, Expm1, Min
from tensorkiln.operators.reductions import ArgExtreme
from tensorkiln.tensor.dtypes import DType


@converts("Elu", "Selu", "Celu")
def exponential_linear(ctx: NodeContext, x: Term, *, alpha: float, gamma: float = 1.0) -> Term:
    wide = x.widened()
    below = Expm1()(wide / alpha if ctx.op_type == "Celu" else wide) * alpha
    return ((wide < 0).where(below, wide) * gamma).astype(x.dtype)


@converts("ThresholdedRelu")
def thresholded_relu(ctx: NodeContext, x: Term, *, alpha: float) -> Term:
    return (x.widened() > alpha).where(x, 0)


@converts("Shrink")
def shrink(ctx: NodeContext, x: Term, *, bias: float, lambd: float) -> Term:
    real = x.widened() if x.dtype.is_float else x.astype(DType.float64)
    is_exact = x.dtype.is_integer and bias.is_integer()
    moved = x if is_exact else real
    step = real.coerce(bias).astype(DType.int64).astype(x.dtype) if is_exact else bias
    shrunk = (real < -lambd).where(moved + step, (real > lambd).where(moved - step, 0))
    return shrunk.astype(x.dtype)


@converts("Swish")
@converts("QuickGelu", domain=MICROSOFT, schema=float_schema("X: T", "alpha: float = 1.702"))
def swish(ctx: NodeContext, x: Term, *, alpha: float) -> Term:
    wide = x.widened()
    return (wide * activations.Sigmoid()(wide * alpha)).astype(x.dtype)


@converts("HardSwish")
def hard_swish(ctx: NodeContext, x: Term) -> Term:
    return x * activations.HardSigmoid(1 / 6, 0.5)(x)


@converts("LeakyRelu")
def leaky_relu(ctx: NodeContext, x: Term, *, alpha: float) -> Term:
    return activations.LeakyRelu(alpha)(x)


@converts("PRelu")
def parametric_relu(ctx: NodeContext, x: Term, slope: Term) -> Term:
    return (x < 0).where(x * slope.expand(x.shape), x)


@converts("HardSigmoid")
def hard_sigmoid(ctx: NodeContext, x: Term, *, alpha: float, beta: float) -> Term:
    return activations.HardSigmoid(alpha, beta)(x)


@converts("Mish")
def mish(ctx: NodeContext, x: Term) -> Term:
    """tanh(log(1 + e)) is a ratio of polynomials in e."""
    growth = Exp()(Min()(x.widened(), 20))
    rise = growth * (growth + 2)
    return (x.widened() * (rise / (rise + 2))).astype(x.dtype)


@converts("Gelu")
def gelu(ctx: NodeContext, x: Term, *, approximate: str) -> Term:
    return activations.Gelu(choice({"none": False, "tanh": True}, approximate, "approximate"))(x)


@converts("Gelu", domain=MICROSOFT, schema=float_schema("X: T"))
@converts("BiasGelu", domain=MICROSOFT, schema=float_schema("A: T, B: T"))
@converts("FastGelu", domain=MICROSOFT, schema=float_schema("X: T, bias?: T"))
def bias_gelu(ctx: NodeContext, x: Term, bias: Term | None = None) -> Term:
    return activations.Gelu(approximate=ctx.op_type == "FastGelu")(biased(x, bias) if bias else x)


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(ctx: NodeContext, x: Term, *, axis: int) -> Term:
    """Before opset 13 these work on all the axes from `axis` on, together."""
    axis = x.type.axis(axis)
    rows = x.merge_axes(axis, x.rank) if ctx.opset < 13 else x
    if ctx.op_type == "Hardmax":
        peak = ArgExtreme(axis).decompose(rows)  # without its guard, as the axis may be empty
        return rows.positions(axis).equals(peak).astype(x.dtype).reshape(x.shape)
    kind = activations.Softmax if ctx.op_type == "Softmax" else activations.LogSoftmax
    return kind(axis)(rows).reshape(x.shape)

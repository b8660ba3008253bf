"""Activation functions that take attributes, or that are composed of several operators.

The standard defines many as functions, but those round the attributes to the input's type.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tensorkiln.errors import FormatError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.granularity import biased, per_tensor
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import float_schema
from tensorkiln.operators import Term, activations
from tensorkiln.operators.elementwise import Exp, Expm1, Min, Tanh
from tensorkiln.operators.reductions import ArgExtreme
from tensorkiln.tensor.dtypes import DType


class NamedActivation(NamedTuple):
    """An activation that another operator names in an attribute, with its parameters' defaults."""

    function: Callable[..., Term]
    defaults: tuple[float, ...] = ()

    def __call__(self, x: Term, *parameters: float) -> Term:
        """As in ONNX Runtime, an activation that has no parameters ignores any that it is given."""
        parameters = parameters if parameters and self.defaults else self.defaults
        if len(parameters) != len(self.defaults):
            counts = f"{len(self.defaults)} parameters, not {len(parameters)}"
            raise FormatError(f"its activation takes {counts}")
        return self.function(x.widened(), *parameters).astype(x.dtype)


def _elu(x: Term, alpha: float) -> Term:
    return (x < 0).where(Expm1()(x) * alpha, x)


def _hard_swish(x: Term) -> Term:
    return x * activations.HardSigmoid(1 / 6, 0.5)(x)


_NAMED = {
    "affine": NamedActivation(lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "celu": NamedActivation(lambda x, alpha: (x < 0).where(Expm1()(x / alpha) * alpha, x), (1.0,)),
    "clip": NamedActivation(Term.clip, (-math.inf, math.inf)),
    "elu": NamedActivation(_elu, (1.0,)),
    "hardsigmoid": NamedActivation(lambda x, *line: activations.HardSigmoid(*line)(x), (0.2, 0.5)),
    "hardswish": NamedActivation(_hard_swish),
    "leakyrelu": NamedActivation(lambda x, alpha: activations.LeakyRelu(alpha)(x), (0.01,)),
    "parametricsoftplus": NamedActivation(
        lambda x, alpha, beta: activations.Softplus()(x * beta) * alpha, (1.0, 1.0)
    ),
    "relu": NamedActivation(activations.Relu()),
    "scaledtanh": NamedActivation(lambda x, alpha, beta: Tanh()(x * beta) * alpha, (1.0, 1.0)),
    "selu": NamedActivation(lambda x, alpha, gamma: _elu(x, alpha) * gamma, (1.6732632, 1.050701)),
    "sigmoid": NamedActivation(activations.Sigmoid()),
    "silu": NamedActivation(lambda x: x * activations.Sigmoid()(x)),
    "softplus": NamedActivation(activations.Softplus()),
    "softsign": NamedActivation(lambda x: x / (1 + abs(x))),
    "tanh": NamedActivation(Tanh()),
    "thresholdedrelu": NamedActivation(lambda x, alpha: (x > alpha).where(x, 0), (1.0,)),
}


def named_activation(name: str) -> NamedActivation:
    return choice(_NAMED, name.lower(), "an activation")


@converts("Elu", "Selu", "Celu")
@converts("ThresholdedRelu", schema=float_schema("X: T", "alpha: float = 1"))
@converts("Affine", schema=float_schema("X: T", "alpha: float = 1, beta: float = 0"))
@converts(
    "ParametricSoftplus", "ScaledTanh", schema=float_schema("X: T", "alpha: float, beta: float")
)
def parametric(
    ctx: NodeContext,
    x: Term,
    *,
    alpha: float,
    beta: float | None = None,
    gamma: float | None = None,
) -> Term:
    return named_activation(ctx.op_type)(x, *(it for it in (alpha, beta, gamma) if it is not None))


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


@converts(
    "ScaledSiLU", domain=MICROSOFT, schema=float_schema("X: T, scale?: V", "alpha: float = 1")
)
def scaled_silu(ctx: NodeContext, x: Term, scale: Term | None = None, *, alpha: float) -> Term:
    wide = x.widened()
    factor = per_tensor(scale, "the scale").astype(wide.dtype) if scale else alpha
    return named_activation("silu")(wide * factor).astype(x.dtype)


@converts("HardSwish")
def hard_swish(ctx: NodeContext, x: Term) -> Term:
    return _hard_swish(x)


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


@converts("BiasSplitGelu", domain=MICROSOFT, schema=float_schema("X: T, bias: T"))
def gated_gelu(ctx: NodeContext, x: Term, bias: Term) -> Term:
    """GEGLU: the second half of the last axis gates the first."""
    total = biased(x, bias)
    halves = total.split_axis(-1, (2, x.shape[-1] // 2))
    return halves.at(-2, 0) * activations.Gelu()(halves.at(-2, 1))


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

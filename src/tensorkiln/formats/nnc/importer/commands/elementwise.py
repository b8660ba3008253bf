"""Arithmetic and activations."""

from __future__ import annotations

import math
from functools import reduce

from tensorkiln.formats.nnc.importer.context import CommandContext, converts, converts_backward
from tensorkiln.operators import Op, Term
from tensorkiln.operators.activations import Gelu, LeakyRelu, Relu, Sigmoid
from tensorkiln.operators.elementwise import Add, Erf, Exp, Log, Max, Min, Mul, Sqrt, Tanh

_FUNCTIONS: dict[str, Op] = {
    "EWEXP": Exp(),
    "EWLOG": Log(),
    "EWSQRT": Sqrt(),
    "TANH": Tanh(),
    "SIGMOID": Sigmoid(),
    "RELU": Relu(),
}
_COMBINATIONS: dict[str, Op] = {"EWSUM": Add(), "EWPROD": Mul(), "MIN": Min(), "MAX": Max()}


def scaled(x: Term, factor: float) -> Term:
    return x if factor == 1 else x * factor


@converts(*_FUNCTIONS)
def function(cmd: CommandContext) -> Term:
    return _FUNCTIONS[cmd.name](cmd.input(0))


@converts_backward("EWEXP", "EWSQRT", "TANH", "SIGMOID", "RELU")
def gradient_by_result(cmd: CommandContext, slot: int) -> Term:
    y = cmd.input(2)
    g = cmd.upstream(y)
    match cmd.name:
        case "EWEXP":
            return g * y
        case "EWSQRT":
            return g * 0.5 / y
        case "TANH":
            return g * (1 - y * y)
        case "SIGMOID":
            return g * y * (1 - y)
    return (y > 0).where(g, 0)


@converts_backward("EWLOG")
def log_gradient(cmd: CommandContext, slot: int) -> Term:
    x = cmd.input(1)
    return cmd.upstream(x) / x


@converts(*_COMBINATIONS)
def combination(cmd: CommandContext) -> Term:
    return reduce(_COMBINATIONS[cmd.name], cmd.inputs())


@converts_backward("EWSUM", "ADD", "SCALAR_MUL")
def linear_gradient(cmd: CommandContext, slot: int) -> Term:
    factor = 1 if cmd.name == "EWSUM" else cmd["a1" if slot else "a0"]
    if cmd.has_input(0):
        return scaled(cmd.input(0), factor)
    return cmd.zero_gradient(slot, 1 + slot) + factor


@converts_backward("EWPROD")
def product_gradient(cmd: CommandContext, slot: int) -> Term:
    factors = cmd.inputs(1, len(cmd.row.inputs) - 1)
    others = [factor for other, factor in enumerate(factors) if other != slot]
    return reduce(Mul(), others, cmd.upstream(factors[0]))


@converts_backward("MIN", "MAX")
def extreme_gradient(cmd: CommandContext, slot: int) -> Term:
    """In a tie both inputs get the whole gradient."""
    own, other = cmd.input(1 + slot), cmd.input(2 - slot)
    loses = own < other if cmd.name == "MAX" else own > other
    return loses.where(0, cmd.upstream(own))


@converts("EWDIV")
def divide(cmd: CommandContext) -> Term:
    return (cmd.input(0) if cmd.has_input(0) else 1) / cmd.input(1)


@converts_backward("EWDIV")
def quotient_gradient(cmd: CommandContext, slot: int) -> Term:
    divisor = cmd.input(2)
    share = cmd.upstream(divisor) / divisor
    return -share * cmd.input(3) if slot else share


@converts("ADD", "SCALAR_MUL")
def add(cmd: CommandContext) -> Term:
    first = scaled(cmd.input(0), cmd["a0"])
    return first + scaled(cmd.input(1), cmd["a1"]) if cmd.has_input(1) else first


@converts("MUL")
def multiply(cmd: CommandContext) -> Term:
    first = scaled(cmd.input(0), cmd["a0"])
    return first * cmd.input(1) if cmd.has_input(1) else first


@converts_backward("MUL")
def multiply_gradient(cmd: CommandContext, slot: int) -> Term:
    other = scaled(cmd.input(2 - slot), cmd["a0"])
    if cmd.has_input(0):
        return cmd.input(0) * other
    return other * (cmd.zero_gradient(slot, 1 + slot) + 1)


@converts("LEAKY_RELU")
def leaky_relu(cmd: CommandContext) -> Term:
    return LeakyRelu(cmd["slope"])(cmd.input(0))


@converts_backward("LEAKY_RELU")
def leaky_relu_gradient(cmd: CommandContext, slot: int) -> Term:
    y = cmd.input(2)
    g = cmd.upstream(y)
    return (y >= 0).where(g, g * cmd["slope"])


@converts("SWISH")
def swish(cmd: CommandContext) -> Term:
    x = cmd.input(0)
    return x * Sigmoid()(x)


@converts_backward("SWISH")
def swish_gradient(cmd: CommandContext, slot: int) -> Term:
    x = cmd.input(1)
    gate = Sigmoid()(x)
    return cmd.upstream(x) * gate * (1 + x * (1 - gate))


@converts("GELU")
def gelu(cmd: CommandContext) -> Term:
    return Gelu(bool(cmd["use_tanh"]))(cmd.input(0))


@converts_backward("GELU")
def gelu_gradient(cmd: CommandContext, slot: int) -> Term:
    """The true derivative. Without `use_tanh`, ccv's CPU kernel doubles its second term."""
    x, root = cmd.input(1), math.sqrt(2 / math.pi)
    if cmd["use_tanh"]:
        curve = Tanh()((x + x * x * x * 0.044715) * root)
        slope = (1 - curve * curve) * (1 + x * x * (3 * 0.044715)) * root
    else:
        curve, slope = Erf()(x * 0.5**0.5), Exp()(x * x * -0.5) * root
    return cmd.upstream(x) * (1 + curve + x * slope) * 0.5


@converts("CLAMP")
def clamp(cmd: CommandContext) -> Term:
    """A bound that is NaN is absent."""
    x = cmd.input(0)
    for bound, limit in (cmd["min"], Max()), (cmd["max"], Min()):
        x = x if math.isnan(bound) else limit(x, bound)
    return x


@converts_backward("CLAMP")
def clamp_gradient(cmd: CommandContext, slot: int) -> Term:
    y = cmd.input(2)
    return ((y <= float(cmd["min"])) | (y >= float(cmd["max"]))).where(0, cmd.upstream(y))


def _masked(cmd: CommandContext, mask: Term) -> Term:
    return mask.equals(mask.writer.constant(cmd["a0"]).astype(mask.dtype))


@converts("MASKED_FILL")
def masked_fill(cmd: CommandContext) -> Term:
    return _masked(cmd, cmd.input(1)).where(cmd["a1"], cmd.input(0))


@converts_backward("MASKED_FILL")
def masked_fill_gradient(cmd: CommandContext, slot: int) -> Term:
    return cmd.zero_gradient(1, 2) if slot else _masked(cmd, cmd.input(2)).where(0, cmd.input(0))

"""Arithmetic and activations."""

from __future__ import annotations

import math
from functools import reduce

from tensorkiln.formats.nnc.importer.context import Call, command, gradient, zeros_for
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


@command(*_FUNCTIONS)
def function(call: Call) -> Term:
    return _FUNCTIONS[call.command](call.input(0))


@gradient("EWEXP", "EWSQRT", "TANH", "SIGMOID", "RELU")
def gradient_by_result(call: Call, slot: int) -> Term:
    y = call.input(2)
    g = call.upstream(y)
    match call.command:
        case "EWEXP":
            return g * y
        case "EWSQRT":
            return g * 0.5 / y
        case "TANH":
            return g * (1 - y * y)
        case "SIGMOID":
            return g * y * (1 - y)
    return (y > 0).where(g, 0)


@gradient("EWLOG")
def log_gradient(call: Call, slot: int) -> Term:
    x = call.input(1)
    return call.upstream(x) / x


@command(*_COMBINATIONS)
def combination(call: Call) -> Term:
    return reduce(_COMBINATIONS[call.command], call.inputs())


@gradient("EWSUM", "ADD", "SCALAR_MUL")
def linear_gradient(call: Call, slot: int) -> Term:
    factor = 1 if call.command == "EWSUM" else call["a1" if slot else "a0"]
    if call.has(0):
        return scaled(call.input(0), factor)
    return zeros_for(call, slot, 1 + slot) + factor


@gradient("EWPROD")
def product_gradient(call: Call, slot: int) -> Term:
    factors = call.inputs(1, len(call.row.inputs) - 1)
    others = [factor for other, factor in enumerate(factors) if other != slot]
    return reduce(Mul(), others, call.upstream(factors[0]))


@gradient("MIN", "MAX")
def extreme_gradient(call: Call, slot: int) -> Term:
    """In a tie both inputs get the whole gradient."""
    own, other = call.input(1 + slot), call.input(2 - slot)
    loses = own < other if call.command == "MAX" else own > other
    return loses.where(0, call.upstream(own))


@command("EWDIV")
def divide(call: Call) -> Term:
    return (call.input(0) if call.has(0) else 1) / call.input(1)


@gradient("EWDIV")
def quotient_gradient(call: Call, slot: int) -> Term:
    divisor = call.input(2)
    share = call.upstream(divisor) / divisor
    return -share * call.input(3) if slot else share


@command("ADD", "SCALAR_MUL")
def add(call: Call) -> Term:
    first = scaled(call.input(0), call["a0"])
    return first + scaled(call.input(1), call["a1"]) if call.has(1) else first


@command("MUL")
def multiply(call: Call) -> Term:
    first = scaled(call.input(0), call["a0"])
    return first * call.input(1) if call.has(1) else first


@gradient("MUL")
def multiply_gradient(call: Call, slot: int) -> Term:
    other = scaled(call.input(2 - slot), call["a0"])
    if call.has(0):
        return call.input(0) * other
    return other * (zeros_for(call, slot, 1 + slot) + 1)


@command("LEAKY_RELU")
def leaky_relu(call: Call) -> Term:
    return LeakyRelu(call["slope"])(call.input(0))


@gradient("LEAKY_RELU")
def leaky_relu_gradient(call: Call, slot: int) -> Term:
    y = call.input(2)
    g = call.upstream(y)
    return (y >= 0).where(g, g * call["slope"])


@command("SWISH")
def swish(call: Call) -> Term:
    x = call.input(0)
    return x * Sigmoid()(x)


@gradient("SWISH")
def swish_gradient(call: Call, slot: int) -> Term:
    x = call.input(1)
    gate = Sigmoid()(x)
    return call.upstream(x) * gate * (1 + x * (1 - gate))


@command("GELU")
def gelu(call: Call) -> Term:
    return Gelu(bool(call["use_tanh"]))(call.input(0))


@gradient("GELU")
def gelu_gradient(call: Call, slot: int) -> Term:
    """The true derivative. Without `use_tanh`, ccv's CPU kernel doubles its second term."""
    x, root = call.input(1), math.sqrt(2 / math.pi)
    if call["use_tanh"]:
        curve = Tanh()((x + x * x * x * 0.044715) * root)
        slope = (1 - curve * curve) * (1 + x * x * (3 * 0.044715)) * root
    else:
        curve, slope = Erf()(x * 0.5**0.5), Exp()(x * x * -0.5) * root
    return call.upstream(x) * (1 + curve + x * slope) * 0.5


@command("CLAMP")
def clamp(call: Call) -> Term:
    """A bound that is NaN is absent."""
    x = call.input(0)
    for bound, limit in (call["min"], Max()), (call["max"], Min()):
        x = x if math.isnan(bound) else limit(x, bound)
    return x


@gradient("CLAMP")
def clamp_gradient(call: Call, slot: int) -> Term:
    y = call.input(2)
    return ((y <= float(call["min"])) | (y >= float(call["max"]))).where(0, call.upstream(y))


def _masked(call: Call, mask: Term) -> Term:
    return mask.equals(mask.writer.constant(call["a0"]).astype(mask.dtype))


@command("MASKED_FILL")
def masked_fill(call: Call) -> Term:
    return _masked(call, call.input(1)).where(call["a1"], call.input(0))


@gradient("MASKED_FILL")
def masked_fill_gradient(call: Call, slot: int) -> Term:
    return zeros_for(call, 1, 2) if slot else _masked(call, call.input(2)).where(0, call.input(0))

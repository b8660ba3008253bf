"""Normalisation layers. Each saves its mean and the inverse of its deviation for its gradient."""

from __future__ import annotations

from tensorkiln.formats.nnc.importer.context import Call, command, gradient, unit_axes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Sqrt
from tensorkiln.operators.normalization import Normalize, moments


def _parameters(call: Call, count: int) -> list[Term]:
    """The scale and the bias. A file may give them more axes than the input, of size 1."""
    x, *parameters = call.inputs(0, 1 + count)
    return [parameter.reshape(parameter.shape[-x.rank :]) for parameter in parameters]


def _inverse_deviation(call: Call, variance: Term) -> Term:
    return 1 / Sqrt()(variance + float(call["epsilon"]))


def _gradient(call: Call, slot: int, x: Term, scale: Term, inverse: Term, center: bool) -> Term:
    """For the input, the scale or the bias. `x` is already centred, if the layer does that."""
    g, normal = call.input(0), x * inverse
    if slot:
        return g * normal if slot == 1 else g
    axes, scaled = unit_axes(inverse.shape, x.rank), g * scale
    rest = scaled - normal * (scaled * normal).mean(axes, keepdims=True)
    return inverse * (rest - scaled.mean(axes, keepdims=True) if center else rest)


@command("LAYER_NORM")
def layer_norm(call: Call) -> tuple[Term, Term, Term]:
    x, axes = call.input(0), tuple(call["axes"])
    parameters = _parameters(call, 2) if call["affine"] else [x.coerce(1)]
    mean, variance = moments(x, axes)
    y = Normalize(axes, call["epsilon"])(x, *parameters)
    return y, mean, _inverse_deviation(call, variance)


@gradient("LAYER_NORM", results=3)
def layer_norm_gradient(call: Call, slot: int) -> Term:
    """Its inputs: three gradients, x, any scale and bias, y, the mean, and the inverse."""
    x = call.input(3)
    scale, saved = (call.input(4), 7) if call["affine"] else (x.coerce(1), 5)
    return _gradient(call, slot, x - call.input(saved), scale, call.input(saved + 1), center=True)


@command("RMSNORM")
def rms_norm(call: Call) -> tuple[Term, Term]:
    x, axes = call.input(0), tuple(call["axes"])
    y = Normalize(axes, call["epsilon"], center=False)(x, *_parameters(call, 1))
    return y, _inverse_deviation(call, (x * x).mean(axes, keepdims=True))


@gradient("RMSNORM", results=2)
def rms_norm_gradient(call: Call, slot: int) -> Term:
    """Its inputs: two gradients, x, the scale, y, and the inverse."""
    return _gradient(call, slot, call.input(2), call.input(3), call.input(5), center=False)


@command("BATCH_NORM")
def batch_norm(call: Call) -> list[Term]:
    """In test mode ccv adds epsilon to the deviation, not to the variance."""
    x, scale, bias, *running = call.inputs(0, 5)
    if call["is_test"]:
        mean, variance = running
        inverse = 1 / (Sqrt()(variance) + call["epsilon"])
        return [(x - mean) * (inverse * scale) + bias, *running, mean, inverse]
    mean, variance = moments(x, unit_axes(scale.shape, x.rank))
    inverse, momentum = _inverse_deviation(call, variance), call["momentum"]
    updated = [
        old * momentum + new.reshape(old.shape) * (1 - momentum)
        for old, new in zip(running, (mean, variance), strict=True)
    ]
    return [(x - mean) * (inverse * scale) + bias, *updated, mean, inverse]


@gradient("BATCH_NORM", results=5)
def batch_norm_gradient(call: Call, slot: int) -> Term:
    """Its inputs: five gradients, x, the scale, and in slots 13 and 14 the mean and inverse."""
    centred = call.input(5) - call.input(13)
    return _gradient(call, slot, centred, call.input(6), call.input(14), center=True)

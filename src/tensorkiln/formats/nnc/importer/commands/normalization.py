"""Normalisation layers. Each saves its mean and the inverse of its deviation for its gradient."""

from __future__ import annotations

from tensorkiln.formats.nnc.importer.context import (
    CommandContext,
    converts,
    converts_backward,
    unit_axes,
)
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Sqrt
from tensorkiln.operators.normalization import Normalize, moments


def _parameters(cmd: CommandContext, count: int) -> list[Term]:
    """The scale and the bias. A file may give them more axes than the input, of size 1."""
    x, *parameters = cmd.inputs(0, 1 + count)
    return [parameter.reshape(parameter.shape[-x.rank :]) for parameter in parameters]


def _inverse_deviation(cmd: CommandContext, variance: Term) -> Term:
    return 1 / Sqrt()(variance + float(cmd["epsilon"]))


def _gradient(
    cmd: CommandContext, slot: int, x: Term, scale: Term, inverse: Term, center: bool
) -> Term:
    """For the input, the scale or the bias. `x` is already centred, if the layer does that."""
    g, normal = cmd.input(0), x * inverse
    if slot:
        return g * normal if slot == 1 else g
    axes, scaled = unit_axes(inverse.shape, x.rank), g * scale
    rest = scaled - normal * (scaled * normal).mean(axes, keepdims=True)
    return inverse * (rest - scaled.mean(axes, keepdims=True) if center else rest)


@converts("LAYER_NORM")
def layer_norm(cmd: CommandContext) -> tuple[Term, Term, Term]:
    x, axes = cmd.input(0), tuple(cmd["axes"])
    parameters = _parameters(cmd, 2) if cmd["affine"] else [x.coerce(1)]
    mean, variance = moments(x, axes)
    y = Normalize(axes, cmd["epsilon"])(x, *parameters)
    return y, mean, _inverse_deviation(cmd, variance)


@converts_backward("LAYER_NORM", results=3)
def layer_norm_gradient(cmd: CommandContext, slot: int) -> Term:
    """Its inputs: three gradients, x, any scale and bias, y, the mean, and the inverse."""
    x = cmd.input(3)
    scale, saved = (cmd.input(4), 7) if cmd["affine"] else (x.coerce(1), 5)
    return _gradient(cmd, slot, x - cmd.input(saved), scale, cmd.input(saved + 1), center=True)


@converts("RMSNORM")
def rms_norm(cmd: CommandContext) -> tuple[Term, Term]:
    x, axes = cmd.input(0), tuple(cmd["axes"])
    y = Normalize(axes, cmd["epsilon"], center=False)(x, *_parameters(cmd, 1))
    return y, _inverse_deviation(cmd, (x * x).mean(axes, keepdims=True))


@converts_backward("RMSNORM", results=2)
def rms_norm_gradient(cmd: CommandContext, slot: int) -> Term:
    """Its inputs: two gradients, x, the scale, y, and the inverse."""
    return _gradient(cmd, slot, cmd.input(2), cmd.input(3), cmd.input(5), center=False)


@converts("BATCH_NORM")
def batch_norm(cmd: CommandContext) -> list[Term]:
    """In test mode ccv adds epsilon to the deviation, not to the variance."""
    x, scale, bias, *current = cmd.inputs(0, 5)
    if cmd["is_test"]:
        mean, variance = current
        inverse = 1 / (Sqrt()(variance) + cmd["epsilon"])
        return [(x - mean) * (inverse * scale) + bias, *current, mean, inverse]
    mean, variance = moments(x, unit_axes(scale.shape, x.rank))
    inverse, momentum = _inverse_deviation(cmd, variance), cmd["momentum"]
    updated = [
        old * momentum + new.reshape(old.shape) * (1 - momentum)
        for old, new in zip(current, (mean, variance), strict=True)
    ]
    return [(x - mean) * (inverse * scale) + bias, *updated, mean, inverse]


@converts_backward("BATCH_NORM", results=5)
def batch_norm_gradient(cmd: CommandContext, slot: int) -> Term:
    """Its inputs: five gradients, x, the scale, and in slots 13 and 14 the mean and inverse."""
    centred = cmd.input(5) - cmd.input(13)
    return _gradient(cmd, slot, centred, cmd.input(6), cmd.input(14), center=True)

"""Reductions, whose axes stay with size 1, and softmax."""

from __future__ import annotations

from tensorkiln.formats.nnc.importer.context import (
    CommandContext,
    as_rows,
    converts,
    converts_backward,
    unit_axes,
)
from tensorkiln.operators import Term
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.elementwise import Sqrt
from tensorkiln.operators.reductions import ArgExtreme
from tensorkiln.tensor.dtypes import DType

_REDUCTIONS = {
    "REDUCE_SUM": Term.sum,
    "REDUCE_MEAN": Term.mean,
    "REDUCE_MAX": Term.max,
    "REDUCE_MIN": Term.min,
}


def _axes(cmd: CommandContext, x: Term) -> list[int]:
    """ccv infers the axes from the result's shape, if that broadcasts to the input's."""
    if declared := cmd.declared(0):
        pairs = zip(reversed(declared.shape), reversed(x.shape), strict=False)
        if all(size in (1, whole) for size, whole in pairs):
            return unit_axes(declared.shape, x.rank)
    return list(cmd["axes"])


@converts(*_REDUCTIONS)
def reduction(cmd: CommandContext) -> Term:
    x = cmd.input(0)
    return _REDUCTIONS[cmd.name](x, _axes(cmd, x), keepdims=True)


@converts_backward("REDUCE_SUM", "REDUCE_MEAN")
def total_gradient(cmd: CommandContext, slot: int) -> Term:
    type = cmd.output_type(0, 1)
    if cmd.has_input(0):
        g = cmd.input(0)
    else:
        axes = type.axes(cmd["axes"])
        shape = [1 if axis in axes else size for axis, size in enumerate(type.shape)]
        g = cmd.scope.writer.constant(1, type.dtype).expand(shape)
    share = g if cmd.name == "REDUCE_SUM" else g / (type.size // g.type.size)
    return share.expand(type.shape)


@converts_backward("REDUCE_MAX", "REDUCE_MIN")
def extreme_gradient(cmd: CommandContext, slot: int) -> Term:
    """Every element that equals the extreme gets the whole gradient."""
    x, y = cmd.inputs(1, 3)
    return x.equals(y).where(cmd.upstream(y), 0)


@converts("REDUCE_NORM2")
def norm(cmd: CommandContext) -> Term:
    x = cmd.input(0)
    return Sqrt()((x * x).sum(_axes(cmd, x), keepdims=True))


@converts_backward("REDUCE_NORM2")
def norm_gradient(cmd: CommandContext, slot: int) -> Term:
    x, y = cmd.inputs(1, 3)
    return cmd.upstream(y) * x / y


@converts("ARGMAX", "ARGMIN")
def position_of_extreme(cmd: CommandContext) -> Term:
    axis, declared = next(iter(cmd["axes"]), 0), cmd.declared(0)
    found = ArgExtreme(axis, least=cmd.name == "ARGMIN")(cmd.input(0))
    return found.astype(declared.dtype if declared else DType.int32)


@converts("SOFTMAX")
def softmax(cmd: CommandContext) -> Term:
    x = cmd.input(0)
    return Softmax(1)(as_rows(x)).reshape(x.shape)


@converts_backward("SOFTMAX")
def softmax_gradient(cmd: CommandContext, slot: int) -> Term:
    y = cmd.input(2)
    return through_softmax(as_rows(cmd.input(0)), as_rows(y)).reshape(y.shape)


def through_softmax(g: Term, y: Term) -> Term:
    """The gradient of a softmax over the last axis."""
    return y * (g - (g * y).sum([-1], keepdims=True))

"""Reductions, whose axes stay with size 1, and softmax."""

from __future__ import annotations

from tensorkiln.formats.nnc.importer.context import Call, as_rows, command, gradient, unit_axes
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


def _axes(call: Call, x: Term) -> list[int]:
    """ccv goes by the result's shape, where that broadcasts to the input's."""
    if declared := call.declared(0):
        pairs = zip(reversed(declared.shape), reversed(x.shape), strict=False)
        if all(size in (1, whole) for size, whole in pairs):
            return unit_axes(declared.shape, x.rank)
    return list(call["axes"])


@command(*_REDUCTIONS)
def reduction(call: Call) -> Term:
    x = call.input(0)
    return _REDUCTIONS[call.command](x, _axes(call, x), keepdims=True)


@gradient("REDUCE_SUM", "REDUCE_MEAN")
def total_gradient(call: Call, slot: int) -> Term:
    type = call.output_type(0, 1)
    if call.has(0):
        g = call.input(0)
    else:
        axes = type.axes(call["axes"])
        shape = [1 if axis in axes else size for axis, size in enumerate(type.shape)]
        g = call.scope.writer.constant(1, type.dtype).expand(shape)
    share = g if call.command == "REDUCE_SUM" else g / (type.size // g.type.size)
    return share.expand(type.shape)


@gradient("REDUCE_MAX", "REDUCE_MIN")
def extreme_gradient(call: Call, slot: int) -> Term:
    """Every element that equals the extreme gets the whole gradient."""
    x, y = call.inputs(1, 3)
    return x.equals(y).where(call.upstream(y), 0)


@command("REDUCE_NORM2")
def norm(call: Call) -> Term:
    x = call.input(0)
    return Sqrt()((x * x).sum(_axes(call, x), keepdims=True))


@gradient("REDUCE_NORM2")
def norm_gradient(call: Call, slot: int) -> Term:
    x, y = call.inputs(1, 3)
    return call.upstream(y) * x / y


@command("ARGMAX", "ARGMIN")
def position_of_extreme(call: Call) -> Term:
    axis, declared = next(iter(call["axes"]), 0), call.declared(0)
    found = ArgExtreme(axis, least=call.command == "ARGMIN")(call.input(0))
    return found.astype(declared.dtype if declared else DType.int32)


@command("SOFTMAX")
def softmax(call: Call) -> Term:
    x = call.input(0)
    return Softmax(1)(as_rows(x)).reshape(x.shape)


@gradient("SOFTMAX")
def softmax_gradient(call: Call, slot: int) -> Term:
    y = call.input(2)
    return through_softmax(as_rows(call.input(0)), as_rows(y)).reshape(y.shape)


def through_softmax(g: Term, y: Term) -> Term:
    """The gradient of a softmax over the last axis."""
    return y * (g - (g * y).sum([-1], keepdims=True))

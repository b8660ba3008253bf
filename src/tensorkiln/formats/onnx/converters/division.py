"""Div and Mod. Dividing an integer by 0 ends the run, as it does in ONNX Runtime."""

from __future__ import annotations

import numpy as np

from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.guards import DIVISION_BY_ZERO, Guard
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Rem
from tensorkiln.operators.movement import Expand, Reshape
from tensorkiln.operators.shape_code import quotients
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.passes.rewriter import scalar_of
from tensorkiln.tensor.dtypes import DType


@converts("Div")
def divide(ctx: NodeContext, a: Term, b: Term) -> Term:
    quotient = _checked(ctx, a / b, b)
    dividends, divisors = a.value.known, b.value.known
    if dividends is None or divisors is None or divisors.dtype != object:
        return quotient
    if (held := quotients(dividends, divisors)) is None:
        return quotient
    return ctx.writer.sizes(held.flat, held.shape).astype(a.dtype)


@converts("Mod")
def mod(ctx: NodeContext, a: Term, b: Term, *, fmod: int) -> Term:
    if fmod:
        return _checked(ctx, Rem()(a, b), b)
    known, divisor = a.value.known, scalar_of(b)
    if known is not None and known.dtype == object and divisor and 0 < divisor < 2**31:
        rests = [size % int(divisor) for size in known.flat]  # shape code, as in padding to blocks
        shape = np.broadcast_shapes(known.shape, sizes.fixed(b.shape))
        if all(map(sizes.fits_registers, rests)):
            return ctx.writer.sizes(rests, shape).astype(a.dtype)
    return _checked(ctx, (a.widened() % b.widened()).astype(a.dtype), b)


def _checked(ctx: NodeContext, result: Term, divisor: Term) -> Term:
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

"""Rewriting even powers of a *root* (`abs`, `sqrt` or `hypot`) so that the root cancels.

`norm(x) ** 2` is smooth at 0, but `norm` is not, so the chain rule would give it a wrong second
derivative there.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import TypeAlias

import numpy as np

from tensorkiln.graph import Value
from tensorkiln.operators import Op, Term, op_of
from tensorkiln.operators.elementwise import Abs, Add, Cast, Div, Min, Mul, Neg, Pow, Sqrt, Where
from tensorkiln.operators.indexing import Gather, Take
from tensorkiln.operators.movement import Reshape, View
from tensorkiln.operators.normalization import Hypot

Apply: TypeAlias = Callable[..., Term]  # writes an operator on some terms

_MAX_DEPTH = 8  # how many producers to search through for a root


def smooth_form(op: Op, operands: list[Term], apply: Apply) -> Term | None:
    """The same function without the root, if the node squares one."""

    def on_wide(op: Op, *terms: Term) -> Term:
        wide = operands[0].dtype.widened
        fits = (wide, *(x.dtype for x in terms if not x.dtype.is_float))
        return apply(op, *(x if x.dtype in fits else apply(Cast(wide), x) for x in terms))

    if isinstance(op, Mul):
        a, b = operands
        if _same(a.value, b.value):
            return _square(a, on_wide)
        return _square_in_product(a, b, on_wide) or _square_in_product(b, a, on_wide)
    exponent = _exponent(op, operands)
    if exponent <= 0 or exponent % 2:
        return None
    square = _square(operands[0], on_wide)
    if square is None or exponent == 2:
        return square
    return on_wide(Pow(), square, square.writer.constant(exponent / 2, square.dtype))


def _square_in_product(multiple: Term, x: Term, apply: Apply) -> Term | None:
    """The smooth form of `multiple * x`, in patterns such as `0.5 * x * x` or `x / 2 * x`."""
    op, inputs = _source(multiple)
    for port in _scaled_ports(op):
        if _same(inputs[port].value, x.value) and (square := _square(x, apply)):
            return apply(op, square, inputs[1 - port])
    return None


def _square(
    x: Term, apply: Apply, scale: Callable[[Term], Term] = lambda x: x, depth: int = _MAX_DEPTH
) -> Term | None:
    """The square of `scale(x)`, if `x` comes from a root.

    The sides of a `hypot` are scaled first, as their squares alone might overflow.
    """
    op, inputs = _source(x)
    if op is None or depth == 0:
        return None
    if isinstance(op, Sqrt) or _exponent(op, inputs) == 0.5:
        return scale(scale(inputs[0]))
    if isinstance(op, Abs | Hypot):
        squares = [apply(Mul(), side, side) for side in map(scale, inputs)]
        return reduce(lambda a, b: apply(Add(), a, b), squares)
    if isinstance(op, Neg | Cast) and inputs[0].dtype.is_float:
        return _square(inputs[0], apply, scale, depth - 1)
    if isinstance(op, View | Gather | Take):
        square = _square(inputs[0], apply, depth=depth - 1)
        return square and scale(scale(apply(op, square, *inputs[1:])))
    if isinstance(op, Min):  # as in Huber's loss
        for root, limit in inputs, inputs[::-1]:
            if square := _square(root, apply, depth=depth - 1):
                capped = apply(Mul(), x, apply(Reshape(x.shape), x))  # hidden from `smooth_form`
                return scale(scale(apply(Where(), root < limit, square, capped)))
    for port in _scaled_ports(op):

        def rescale(side: Term, factor: Term = inputs[1 - port]) -> Term:
            return scale(apply(op, side, factor))

        if square := _square(inputs[port], apply, rescale, depth - 1):
            return square
    return None


def _scaled_ports(op: Op | None) -> range:
    """The inputs in which the operator is linear."""
    return range(2 if isinstance(op, Mul) else 1 if isinstance(op, Div) else 0)


def _exponent(op: Op, operands: list[Term]) -> float:
    """0 unless the node is a fixed power of its first input."""
    if isinstance(op, Pow) and operands[1].rank <= operands[0].rank:
        known = operands[1].value.array
        return float(known.item()) if known is not None and known.size == 1 else 0
    return 0


def _source(x: Term) -> tuple[Op | None, list[Term]]:
    node = x.value.producer
    if node is None or _is_variable(x.value):
        return None, []
    return op_of(node), list(map(x.writer.term, node.inputs))


def _is_variable(x: Value) -> bool:
    """An identity reshape marks a variable. What produced it is not part of the function."""
    node = x.producer
    return node is not None and isinstance(node.op, Reshape) and node.inputs[0].shape == x.shape


def _same(a: Value, b: Value, depth: int = _MAX_DEPTH) -> bool:
    """Structural equality, as of two calls of `norm(x)`. Named weights equal only themselves."""
    if a is b or a.type != b.type:
        return a is b
    if a.producer is None or b.producer is None:
        if a.array is None or b.array is None or a.name or b.name:
            return False
        return np.array_equal(a.array, b.array)
    op, inputs = op_of(a.producer), (a.producer.inputs, b.producer.inputs)
    return (
        depth > 0
        and op.is_foldable
        and op.is_trusted
        and not _is_variable(a)
        and op == b.producer.op
        and len(a.producer.outputs) == 1
        and len(inputs[0]) == len(inputs[1])
        and all(_same(*pair, depth - 1) for pair in zip(*inputs, strict=True))
    )

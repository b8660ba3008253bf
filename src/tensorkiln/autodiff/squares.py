"""Even powers of `abs`, `sqrt` and `hypot`, written without them.

`norm(x) ** 2` is smooth at 0, but `norm` is not, so the chain rule would lose its curvature there.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import TypeAlias

from tensorkiln.operators import Op, Term
from tensorkiln.operators.elementwise import Abs, Add, Cast, Div, Mul, Pow, Sqrt
from tensorkiln.operators.movement import Reshape
from tensorkiln.operators.normalization import Hypot
from tensorkiln.operators.terms import made_by

Apply: TypeAlias = Callable[..., Term]  # writes an operator on some terms


def smooth_form(op: Op, operands: list[Term], apply: Apply) -> Term | None:
    """The same function without the root, if it is an even power of one or of its multiple."""
    exponent = _exponent(op, operands)
    if exponent <= 0 or exponent % 2:
        return None
    wide = operands[0].dtype.widened

    def on_wide(op: Op, *terms: Term) -> Term:
        return apply(op, *(x if x.dtype is wide else apply(Cast(wide), x) for x in terms))

    base, shape = _before_casts(operands[0]), operands[0].shape
    # A reshape to the same shape marks a variable, whose past is no part of the function.
    if (reshape := made_by(base, Reshape)) and reshape[1][0].shape != shape:
        base = _before_casts(reshape[1][0])
    square = _square(base, lambda x: x, on_wide) or _square_of_multiple(base, on_wide)
    if square is not None and square.shape != shape:
        square = apply(Reshape(shape), square)
    if square is None or exponent == 2:
        return square
    return on_wide(Pow(), square, square.writer.constant(exponent / 2, wide))


def _exponent(op: Op, operands: list[Term]) -> float:
    """0 unless the node is a fixed power of its first input."""
    if isinstance(op, Mul):
        a, b = operands
        magnitudes = made_by(a, Abs), made_by(b, Abs)
        if magnitudes[0] and magnitudes[1]:
            (a,), (b,) = magnitudes[0][1], magnitudes[1][1]
        return 2 if a.value is b.value else 0
    if isinstance(op, Pow) and operands[1].rank <= operands[0].rank:
        known = operands[1].value.array
        return float(known.item()) if known is not None and known.size == 1 else 0
    return 0


def _before_casts(x: Term) -> Term:
    while (cast := made_by(x, Cast)) and cast[1][0].dtype.is_float:
        (x,) = cast[1]
    return x


def _square(root: Term, scaled: Callable[[Term], Term], apply: Apply) -> Term | None:
    """The square of `scaled(root)`. Scaling comes first, as the squares alone might overflow."""
    if made := made_by(root, Sqrt):
        return scaled(scaled(made[1][0]))
    sides: tuple[Op, list[Term]] | None = made_by(root, Abs) or made_by(root, Hypot)
    if sides:
        squares = [apply(Mul(), side, side) for side in map(scaled, sides[1])]
        return reduce(lambda a, b: apply(Add(), a, b), squares)
    return None


def _square_of_multiple(x: Term, apply: Apply) -> Term | None:
    made: tuple[Op, list[Term]] | None = made_by(x, Mul) or made_by(x, Div)
    if made is None:
        return None
    op, (a, b) = made
    square = _square(_before_casts(a), lambda it: apply(op, it, b), apply)
    if square is None and isinstance(op, Mul):
        return _square(_before_casts(b), lambda it: apply(op, a, it), apply)
    return square

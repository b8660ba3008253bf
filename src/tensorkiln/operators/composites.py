"""Functions composed of other operators, which tracing and the importers share."""

from __future__ import annotations

from tensorkiln.graph import Size
from tensorkiln.operators.control import StopGradient
from tensorkiln.operators.elementwise import Max, Min, Rem
from tensorkiln.operators.terms import Term, concatenate


def sign(x: Term) -> Term:
    """-1, 0 or 1, and NaN for NaN."""
    signs = (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)
    return x.equals(x).where(signs, StopGradient()(x)) if x.dtype.is_float else signs


def pad_with_copies(x: Term, axis: int, before: Size, after: Size, mode: str) -> Term:
    """Pad an axis with its own elements. The mode is "edge", "wrap", "reflect" or "symmetric"."""
    if (before, after) == (0, 0):
        return x
    head, tail = x.writer.iota(before) - before, x.writer.iota(after) + x.shape[axis]
    return concatenate([_copies(x, axis, head, mode), x, _copies(x, axis, tail, mode)], axis)


def _copies(x: Term, axis: int, positions: Term, mode: str) -> Term:
    """The elements that stand at these positions outside the axis."""
    size = positions.coerce(x.shape[axis])
    if mode == "edge":
        return x.gather(positions.clip(0, size - 1), axis)
    if mode == "wrap":
        return x.gather(positions % size, axis)
    if mode == "symmetric":
        phase = positions % (2 * size)
        return x.gather(Min()(phase, 2 * size - 1 - phase), axis)
    period = Max()(2 * size - 2, 1)
    phase = Rem()(abs(positions), period)
    return x.gather(Min()(phase, period - phase), axis)

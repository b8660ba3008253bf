"""Pooling in several passes: by axes, a window of 13 by 13 takes 26 steps, and not 169."""

from __future__ import annotations

import math

from tensorkiln.graph.estimates import estimate
from tensorkiln.operators import Term
from tensorkiln.operators.windows import MaxPool, Pool, SumPool, Window
from tensorkiln.passes.rewriter import Outcome, Rewrites

_TAPS_A_PASS = 6  # what it costs to store a map and load it again
_MANY_TAPS = 20
_TYPICAL_SIZE = 256

separate_pools = Rewrites()


@separate_pools.on(MaxPool, SumPool)
def pool_first_axis_apart(op: Pool, x: Term) -> Outcome:
    """The strides of the later axes skip results that the first pass has to compute."""
    if not op.windows:
        return None
    axis = next((number for number, it in enumerate(op.windows) if it.taps > 1), 0)
    first, later = op.windows[axis], op.windows[axis + 1 :]
    taps, strides = math.prod(it.taps for it in later), math.prod(it.stride for it in later)
    if (first.taps + _TAPS_A_PASS) * strides + taps >= first.taps * taps:
        return None
    if all(size == 1 for size in op.positions(x.type)[axis + 1 :]):
        return None  # no windows overlap
    x.writer.waive_guards()  # an idle window would refuse an axis that has only its padding
    idle = (Window(1),) * len(op.windows)
    pooled = type(op)(op.windows[: axis + 1] + idle[axis + 1 :])(x.widened())
    return type(op)(idle[: axis + 1] + later)(pooled).astype(x.dtype)


@separate_pools.on(MaxPool)
def take_maxima_of_maxima(op: MaxPool, x: Term) -> Outcome:
    """A long window that slides by one is covered by a few short ones, which may overlap."""
    if not op.windows:
        return None
    *idle, long = sorted(op.windows, key=lambda window: window.taps)
    if long.taps < _MANY_TAPS or long.stride != 1 or any(it != Window(1) for it in idle):
        return None
    positions = op.positions(x.type)[op.windows.index(long)]
    if estimate(positions, _TYPICAL_SIZE) < long.span // 2:
        return None  # the short windows would be many more than the long ones
    count = math.isqrt(long.taps)
    step = long.taps // count
    short = long._replace(taps=long.taps - (count - 1) * step)
    for window in short, Window(count, dilation=step * long.dilation):
        x = MaxPool(tuple(window if it is long else it for it in op.windows))(x)
    return x

"""Long sums of floats, whose error must not grow with their length.

Terms are added up a block at a time. Each block's sum is then carried into a total, and what
that addition rounds away starts the next block's sum, as in Kahan's method.
"""

from __future__ import annotations

import math

from tensorkiln.backends.cpu.llvm import Val, Variable

BLOCK = 256  # additions


def carried(total: Val, part: Val) -> tuple[Val, Val]:
    """The new total, and the rest of `part` that it could not hold."""
    new = total + part
    return new, (abs(new) < math.inf).select(total - new + part, 0)


def carry(total: Variable, part: Variable) -> None:
    new, rest = carried(total.get(), part.get())
    total.set(new)
    part.set(rest)

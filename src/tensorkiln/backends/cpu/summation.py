"""Blocked Kahan summation, so that the error of a long sum of floats does not grow with it.

Terms are summed plainly within a block. Each block's sum is then added to a total, and the rounding
error of that addition starts the next block's sum.
"""

from __future__ import annotations

import math

from tensorkiln.backends.cpu.llvm import Val

BLOCK = 256  # additions


def compensated_add(total: Val, part: Val) -> tuple[Val, Val]:
    """The new total, and the part of `part` that was rounded away."""
    new = total + part
    return new, (abs(new) < math.inf).select(total - new + part, 0)

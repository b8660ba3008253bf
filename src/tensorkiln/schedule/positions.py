"""Indices that need not be read: those of a slice are a formula of the loops, and in range."""

from __future__ import annotations

import numpy as np

from tensorkiln.graph import Size, sizes
from tensorkiln.operators.size_ops import Iota
from tensorkiln.schedule.layout import Layout
from tensorkiln.schedule.lowering import ElementRef


def known_position(layout: Layout, index: ElementRef, size: Size) -> Size | None:
    """The element, if it is of an arithmetic progression that lies within an axis of this size."""
    base, offset = layout.locate(index.value, index.site.index)
    if base.producer and isinstance(base.producer.op, Iota):
        return offset if sizes.at_most(base.shape[0], size) else None
    if base.array is None or base.array.size == 0:
        return None
    numbers = base.array.ravel().astype(np.int64)
    first, last, steps = int(numbers[0]), int(numbers[-1]), np.unique(np.diff(numbers))
    if len(steps) > 1 or min(first, last) < 0 or not sizes.at_most(max(first, last) + 1, size):
        return None
    return first + int(steps.sum()) * offset

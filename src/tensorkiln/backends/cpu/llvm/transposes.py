"""Transposing vectors in registers."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.llvm.builder import Val


def transposed(square: Sequence[Val]) -> list[Val]:
    """As many vectors as they have lanes. Each round swaps one bit of the row and lane numbers."""
    count, rows = len(square), list(square)
    for bit in (1 << power for power in range(count.bit_length() - 1)):
        for number in (it for it in range(count) if not it & bit):
            rows[number], rows[number + bit] = exchanged(rows[number], rows[number + bit], bit)
    return rows


def exchanged(a: Val, b: Val, bit: int) -> tuple[Val, Val]:
    """The lanes of `a` whose number has this bit trade places with those of `b` that lack it."""
    count = a.lanes
    low = [count + lane - bit if lane & bit else lane for lane in range(count)]
    high = [count + lane if lane & bit else lane + bit for lane in range(count)]
    return a.shuffle(b, low), a.shuffle(b, high)

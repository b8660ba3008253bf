"""Guesses at free sizes, for choices that affect only speed."""

from __future__ import annotations

from tensorkiln.graph import sizes
from tensorkiln.graph.sizes import Size


def estimate(size: Size, typical: int) -> int:
    """The size if each symbol is `typical`, or as large as it can be if that is less."""
    values = {symbol: min(typical, symbol.high) for symbol in sizes.symbols_in([size])}
    return max(sizes.evaluate(size, values), 1)

"""Guesses at free sizes, for choices that affect only speed."""

from __future__ import annotations

from tensorkiln.graph import sizes
from tensorkiln.graph.sizes import Size

_TYPICAL_PIXELS = 2**16


def estimate(size: Size, typical: int) -> int:
    """The size if each symbol is `typical`, or as large as it can be if that is less."""
    values = {symbol: min(typical, symbol.high) for symbol in sizes.symbols_in([size])}
    return max(sizes.evaluate(size, values), 1)


def estimate_in_image(size: Size, axes: int) -> int:
    """For a model whose input is a signal, an image or a volume of a usual size."""
    return estimate(size, round(_TYPICAL_PIXELS ** (1 / axes)))

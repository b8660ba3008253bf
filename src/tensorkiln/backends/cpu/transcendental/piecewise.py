"""`erf` by a polynomial for each of 32 intervals, whose coefficients AVX-512 picks by permuting.

That is half the work of one formula for all inputs, and GELU is much of a transformer's epilogues.
"""

from __future__ import annotations

import math
from functools import cache, reduce

import numpy as np

from tensorkiln.backends.cpu.llvm import F32, I32, Val
from tensorkiln.backends.cpu.transcendental import minimax
from tensorkiln.tensor.dtypes import Array

_LANES = 16
_INTERVALS, _DEGREE = 2 * _LANES, 4
_WIDTH = 1 / 8


def erf(x: Val) -> Val:
    """Other numbers of lanes are padded, so that an element's result never depends on its place."""
    if not x.function.target.has_avx512:
        return minimax.erf(x)
    if x.lanes == 1:
        return _erf(x.splat(_LANES)).lane(0)
    padded = x.shuffle(x, [min(it, x.lanes - 1) for it in range(x.lanes + -x.lanes % _LANES)])
    result = reduce(Val.followed_by, map(_erf, padded.pieces(_LANES)))
    return result.shuffle(result, range(x.lanes))


def _erf(x: Val) -> Val:
    f, magnitude = x.function, abs(x).min((_INTERVALS - 1) * _WIDTH)
    magic = 1.5 * 2**23 * _WIDTH  # adding it rounds to a centre, whose number is in the low bits
    shifted = magnitude + magic
    rest, interval = magnitude - (shifted - magic), shifted.viewed(I32)

    def coefficient(table: Array) -> Val:
        low, high = (f.numbers(F32, it.tolist()) for it in np.split(table, 2))
        return f.call("llvm.x86.avx512.vpermi2var.ps.512", x.type, low, interval, high, pure=True)

    result, *others = map(coefficient, _coefficients()[::-1])
    for addend in others:
        result = result.multiply_add(rest, addend)
    return result.intrinsic("copysign", x)


@cache
def _coefficients() -> Array:
    """By power and interval. They interpolate `erf` at Chebyshev's nodes."""
    nodes = np.polynomial.chebyshev.chebpts1(_DEGREE + 1) * _WIDTH / 2
    values = np.vectorize(math.erf)(nodes[:, None] + _WIDTH * np.arange(_INTERVALS))
    table = np.linalg.solve(np.vander(nodes, increasing=True), values)
    # The first interval has no left half, and needs a small relative error: it fits erf(x) / x.
    nodes = (np.polynomial.chebyshev.chebpts1(_DEGREE) + 1) * _WIDTH / 4
    ratios = np.vectorize(math.erf)(nodes) / nodes
    table[:, 0] = 0, *np.linalg.solve(np.vander(nodes, increasing=True), ratios)
    table[:, -1] = 1, *[0] * _DEGREE  # exactly, or GELU would not tend to 0
    return table.astype(np.float32)

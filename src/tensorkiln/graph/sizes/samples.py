"""The values of a size at a few fixed points, each of which gives every symbol a value in range.

A sample is None where the point is impossible, as it is for the counter of an empty loop.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import reduce

from tensorkiln.graph.sizes.expressions import (
    MAX_FREE_SIZE,
    Application,
    Atom,
    Expr,
    Function,
    Size,
    Symbol,
    terms_of,
)

_POINTS = range(6)
_END = 2**63  # as large as the symbol can be
_ON_NUMBERS: dict[Function, Callable[[int, int], int]] = {"floordiv": operator.floordiv, "min": min}


def has_negative_sample(size: Expr) -> bool:
    pending = list(_unsampled(size))
    while pending:
        atom = pending[-1]
        parts = atom.operands if isinstance(atom, Application) else _limit(atom)
        if not atom.samples and (missing := [it for part in parts for it in _unsampled(part)]):
            pending += missing
        else:
            pending.pop().samples = atom.samples or _samples_of(atom)
    return any((_at(size, point) or 0) < 0 for point in _POINTS)


def _unsampled(size: Size) -> Iterator[Atom]:
    return (atom for monomial, _ in terms_of(size) for atom in monomial if not atom.samples)


def _limit(atom: Atom) -> tuple[Size]:
    assert isinstance(atom, Symbol)
    return (atom.limit,)


def _samples_of(atom: Atom) -> tuple[int | None, ...]:
    if isinstance(atom, Application):
        return tuple(_applied(atom, point) for point in _POINTS)
    assert isinstance(atom, Symbol)
    a, b = divmod(hash(atom) % 997**2, 997)
    if atom.low < 0:
        return 0, 1, -1 - a % 7, a, -b, MAX_FREE_SIZE
    is_counter = isinstance(atom.limit, Expr) or atom.limit <= MAX_FREE_SIZE
    free = 0, 1, 2 + a % 7, 999 + a, 999 + b, _END
    wanted = (0, _END, a, 0, _END, _END) if is_counter else free
    limits = [_at(atom.limit, point) or 0 for point in _POINTS]
    return tuple(min(n, it - 1) if it > 0 else None for n, it in zip(wanted, limits, strict=True))


def _applied(atom: Application, point: int) -> int | None:
    """Proofs know only the bounds of a broadcast, so the maximum can stand for it."""
    values = [value for it in atom.operands if (value := _at(it, point)) is not None]
    if len(values) < len(atom.operands) or (atom.function == "floordiv" and values[1] == 0):
        return None
    return reduce(_ON_NUMBERS.get(atom.function, max), values)


def _at(size: Size, point: int) -> int | None:
    if not isinstance(size, Expr):
        return size
    result = 0
    for monomial, term in size.terms:
        for atom in monomial:
            if (value := atom.samples[point]) is None:
                return None
            term *= value
        result += term
    return result

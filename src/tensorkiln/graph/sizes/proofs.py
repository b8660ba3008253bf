"""Proofs of inequalities: by bounds, and else by a short search that looks inside the atoms."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache

from tensorkiln.graph.sizes.expressions import (
    MEMO_ENTRIES,
    Application,
    Atom,
    Expr,
    Size,
    Symbol,
    bounds,
    from_terms,
    without,
)
from tensorkiln.graph.sizes.samples import has_negative_sample

_PROOF_DEPTH = 4
_PROOF_ATTEMPTS = 10_000


def at_most(small: Size, large: Size) -> bool:
    """Whether `small <= large` can be proved. False does not prove the opposite."""
    if bounds(small)[1] <= bounds(large)[0]:
        return True
    return _never_negative(large - small, _PROOF_DEPTH)


def _never_negative(size: Size, depth: int) -> bool:
    if not isinstance(size, Expr):
        return size >= 0
    if size.low >= 0 or size.high < 0:
        return size.low >= 0
    return depth > 0 and _some_lower_bound_holds(size, depth)


@lru_cache(MEMO_ENTRIES)
def _some_lower_bound_holds(size: Expr, depth: int) -> bool:
    """Replace one atom by a bound of it, and try again on the result."""
    choices = sum(len(monomial) for monomial, _ in size.terms)
    depth = min(depth, int(math.log(_PROOF_ATTEMPTS / choices, choices + 1)))
    if depth <= 0 or has_negative_sample(size):
        return False
    for monomial, coefficient in size.terms:
        for atom in monomial:
            if isinstance(atom, Symbol) and (coefficient > 0 or isinstance(atom.limit, int)):
                continue  # its bound is a number, and `size.low` has used that
            others = without(monomial, (atom,)) or ()
            if any(other.low < 0 for other in others):
                continue
            weight = from_terms([(others, coefficient)])
            for cases in _lower_bounds(size - weight * atom, weight, atom, coefficient > 0):
                if all(_never_negative(case, depth - 1) for case in cases):
                    return True
    return False


def _lower_bounds(rest: Size, weight: Size, atom: Atom, adds: bool) -> Iterator[list[Size]]:
    """Sufficient conditions: if all sizes of one list are >= 0, so is `rest + weight * atom`."""
    match atom:
        case Symbol(limit=limit):
            yield [rest + weight * (limit - 1)]
        case Application(function="floordiv", operands=(dividend, int(divisor))):
            yield [rest * divisor + weight * (dividend - (divisor - 1) * adds) + divisor - 1]
        case Application(function="min" | "max" | "group"):
            cases = [rest + weight * operand for operand in atom.operands]
            if (atom.function == "min") == adds:
                yield cases
            else:
                yield from ([case] for case in cases)

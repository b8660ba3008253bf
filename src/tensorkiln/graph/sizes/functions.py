"""The functions of sizes that are not polynomials. Each simplifies its result where it can."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache

from tensorkiln.graph.sizes.expressions import (
    FUNCTIONS,
    MEMO_ENTRIES,
    Application,
    Expr,
    Function,
    Size,
    Symbol,
    bounds,
    from_terms,
    hash_of,
    length,
    terms_of,
    without,
)
from tensorkiln.graph.sizes.proofs import at_most
from tensorkiln.graph.sizes.substitution import substitute

_MAX_OPERANDS = 8  # more are nested
_MAX_TERMS = 16  # in a running total; more are grouped
_MAX_DIVISOR = 2**40  # that nested divisions are merged into, so that it fits a register
_MAX_SEARCHED_LENGTH = 32

# Division


def ceildiv(dividend: Size, divisor: Size) -> Size:
    return floordiv(dividend + divisor - 1, divisor)


@lru_cache(MEMO_ENTRIES)
def floordiv(dividend: Size, divisor: Size) -> Size:
    if divisor == 0:
        return 0
    if not isinstance(divisor, Expr):
        if not isinstance(dividend, Expr):
            return dividend // divisor
        if divisor < 0:
            return floordiv(-dividend, -divisor)
    quotient, rest = _long_division(dividend, divisor)
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, divisor)):
        return quotient
    if isinstance(divisor, Expr):
        return quotient + Application("floordiv", (rest, divisor))
    return quotient + _divide_by_constant(rest, divisor)


def _long_division(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a remainder such that `dividend == quotient * divisor + remainder`."""
    leading, scale = terms_of(divisor)[0]
    if len(terms_of(divisor)) == 1:
        parts = [(without(monomial, leading), n) for monomial, n in terms_of(dividend)]
        whole = from_terms((it, n // scale) for it, n in parts if it is not None and n % scale == 0)
        return whole, dividend - whole * divisor
    quotient: Size = 0
    rest: Size = 0
    while dividend != 0:
        monomial, coefficient = terms_of(dividend)[0]
        factors = without(monomial, leading)
        if factors is not None and coefficient % scale == 0:
            step = from_terms([(factors, coefficient // scale)])
            quotient, dividend = quotient + step, dividend - step * divisor
        else:
            step = from_terms([(monomial, coefficient)])
            rest, dividend = rest + step, dividend - step
    return quotient, rest


def _divide_by_constant(dividend: Size, divisor: int) -> Size:
    varying = [term for term in terms_of(dividend) if term[0]]
    constant = dict(terms_of(dividend)).get((), 0)
    if not 0 <= constant < divisor:
        whole = constant // divisor
        return whole + floordiv(dividend - whole * divisor, divisor)
    common = math.gcd(divisor, *(coefficient for _, coefficient in varying))
    if common > 1:
        reduced = from_terms((monomial, scale // common) for monomial, scale in varying)
        return floordiv(reduced + constant // common, divisor // common)
    match varying:
        case [((Application(function="floordiv", operands=(inner, int(step))),), 1)]:
            if divisor * step <= _MAX_DIVISOR:
                return floordiv(inner + constant * step, divisor * step)
    return Application("floordiv", (dividend, divisor))


# Minimum, maximum and broadcast


def minimum(*sizes: Size) -> Size:
    return _extreme("min", sizes)


def maximum(*sizes: Size) -> Size:
    return _extreme("max", sizes)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def is_negative(size: Size) -> Size:
    """1 where `size < 0`, else 0: multiplying by this stands in for a branch."""
    return 1 if bounds(size)[1] < 0 else clamp(-size, 0, 1)


def is_zero(size: Size) -> Size:
    return 1 - is_negative(size) - is_negative(-size)


@lru_cache(MEMO_ENTRIES)
def _extreme(function: Function, sizes: tuple[Size, ...]) -> Size:
    kept = _unbeaten(function, _flattened(function, sizes))
    if len(kept) > 1:
        cases = [case for size in kept for case in _cases(function, size)]
        if len(cases) > len(kept) and len(fewer := _unbeaten(function, cases)) <= len(kept):
            kept = fewer
    return _commutative(function, kept)


def _unbeaten(function: Function, sizes: Iterable[Size]) -> list[Size]:
    def beats(winner: Size, loser: Size) -> bool:
        return at_most(winner, loser) if function == "min" else at_most(loser, winner)

    kept: list[Size] = []
    for size in sizes:
        if not any(beats(other, size) for other in kept):
            kept = [other for other in kept if not beats(size, other)]
            kept = [_commutative(function, kept)] if len(kept) == _MAX_OPERANDS else kept
            kept.append(size)
    return kept


def _cases(function: Function, size: Size) -> list[Size]:
    """Moves constants inwards, so that `max(max(n - 1, 0) - 1, 0)` becomes `max(n - 2, 0)`."""
    match terms_of(size):
        case [((inner,), 1), ((), constant)]:
            return [it + constant for it in _cases(function, inner)]
        case [((Application(function="floordiv", operands=(dividend, int(divisor))),), 1)]:
            if length(dividend) <= _MAX_SEARCHED_LENGTH:
                return [it // divisor for it in _cases(function, dividend)]
    return list(_flattened(function, [size]))


def broadcast(*sizes: Size) -> Size:
    """The size that these broadcast to, given that they do."""
    return _broadcast(tuple(dict.fromkeys(sizes)))


@lru_cache(MEMO_ENTRIES)
def _broadcast(sizes: tuple[Size, ...]) -> Size:
    candidates = [size for size in dict.fromkeys(_flattened("broadcast", sizes)) if size != 1]
    for size in candidates:
        if all(other is size or _is_one_only_with(size, other) for other in candidates):
            return size
    never_one = [size for size in candidates if not may_be_one(size)]
    return never_one[0] if never_one else _commutative("broadcast", candidates or [1])


def may_be_one(size: Size) -> bool:
    low, high = bounds(size)
    varying = [coefficient for monomial, coefficient in terms_of(size) if monomial]
    constant = dict(terms_of(size)).get((), 0)
    return low <= 1 <= high and (1 - constant) % (math.gcd(*varying) or 1) == 0


def _is_one_only_with(size: Size, other: Size) -> bool:
    """Whether `size == 1` implies `other == 1`, as with `n` and `min(n, 512)`."""
    if isinstance(size, Symbol):
        return length(other) <= _MAX_SEARCHED_LENGTH and substitute(other, {size: 1}) == 1
    return not isinstance(size, Expr)


def _flattened(function: Function, sizes: Iterable[Size]) -> Iterator[Size]:
    for size in sizes:
        if isinstance(size, Application) and size.function == function:
            yield from size.operands if len(size.operands) < _MAX_OPERANDS else [size]
        else:
            yield size


def _commutative(function: Function, operands: list[Size]) -> Size:
    if len(operands) == 1:
        return operands[0]
    ordered = sorted(operands, key=lambda size: (not isinstance(size, Expr), hash_of(size)))
    return Application(function, tuple(ordered))


# Long sums


def running_totals(sizes: Iterable[Size]) -> list[Size]:
    """0, the first size, the sum of the first two, and so on. Long sums become groups."""
    totals: list[Size] = [0]
    for size in sizes:
        totals.append(grouped(totals[-1] + size))
    return totals


def grouped(size: Size) -> Size:
    """A long sum in parentheses: one atom, which arithmetic does not multiply out."""
    return Application("group", (size,)) if len(terms_of(size)) > _MAX_TERMS else size


def ungrouped(size: Size) -> Size:
    """Without the parentheses around terms, so that sums that were grouped differently cancel."""
    plain, pending = [], [size]
    while pending:
        for term in terms_of(pending.pop()):
            match term:
                case ((Application(function="group", operands=(inner,)),), scale):
                    pending.append(inner * scale)
                case _:
                    plain.append(term)
    return from_terms(plain)


FUNCTIONS.update(
    {"floordiv": floordiv, "min": minimum, "max": maximum, "broadcast": broadcast, "group": grouped}
)

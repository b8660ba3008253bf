"""Sizes: integers, or polynomials in symbols and in floor division, min, max and broadcast.

Expressions are kept in a canonical form, so `==` is a cheap proof of equality (and `!=` only
means "not proved equal"). A remainder is `a - b * (a // b)`, so an index that is taken apart
and put together again cancels by plain algebra. What division by zero gives is unspecified.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal, TypeAlias

MAX_FREE_SIZE = 2**31 - 1
_PROOF_DEPTH = 4
_PROOF_ATTEMPTS = 10_000

Size: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"
Function: TypeAlias = Literal["floordiv", "min", "max", "broadcast"]


class Expr:
    """A size that is not known until run time. `low` and `high` bound it, inclusively."""

    __slots__ = ("_hash", "_parts", "high", "low", "symbols", "terms")
    _hash: int
    _parts: tuple[Any, ...]
    low: int
    high: int
    symbols: frozenset[Symbol]
    terms: Terms

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return isinstance(other, Expr) and self._hash == other._hash and self._parts == other._parts

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._parts

    def __add__(self, other: Size) -> Size:
        return from_terms([*self.terms, *terms_of(other)])

    def __mul__(self, other: Size) -> Size:
        pairs = itertools.product(self.terms, terms_of(other))
        return from_terms((_sorted(left + right), a * b) for (left, a), (right, b) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)


class Atom(Expr):
    """A factor of a polynomial's term."""

    __slots__ = ("rank",)
    rank: tuple[bool, str, int]  # sorts factors the same way in every process


class Symbol(Atom):
    """An unknown integer in `range(limit)`, or of either sign if `signed`."""

    __slots__ = ("limit", "name")

    def __init__(self, name: str, limit: Size = MAX_FREE_SIZE + 1, signed: bool = False) -> None:
        self.name, self.limit = name, limit
        self._parts = (name, limit, signed)
        self._hash = hash((zlib.crc32(name.encode()), limit))
        self.low = -(2**63) if signed else 0
        self.high = max(bounds(limit)[1] - 1, 0)
        self.rank = (False, name, self._hash)
        self.symbols = frozenset([self])
        self.terms = (((self,), 1),)

    def __repr__(self) -> str:
        return self.name


class Application(Atom):
    """A floordiv, min, max or broadcast that did not simplify away. Made by the functions below."""

    __slots__ = ("function", "operands")

    def __init__(self, function: Function, operands: tuple[Size, ...]) -> None:
        self.function, self.operands = function, operands
        self._parts = (function, operands)
        self._hash = hash((zlib.crc32(function.encode()), operands))
        self.low, self.high = _application_bounds(function, [bounds(size) for size in operands])
        self.rank = (True, function, self._hash)
        self.symbols = symbols_in(operands)
        self.terms = (((self,), 1),)

    def __repr__(self) -> str:
        if self.function != "floordiv":
            return f"{self.function}({', '.join(map(repr, self.operands))})"
        texts = [f"({size})" if isinstance(size, Sum) else str(size) for size in self.operands]
        return f"({'//'.join(texts)})"


class Sum(Expr):
    """A polynomial that is neither an integer nor a lone atom. Made by arithmetic."""

    __slots__ = ()

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._parts = (terms,)
        self._hash = hash(terms)
        self.symbols = symbols_in(atom for monomial, _ in terms for atom in monomial)
        self.low = self.high = 0
        for monomial, coefficient in terms:
            ends = [coefficient]
            for atom in monomial:
                corners = [end * bound for end in ends for bound in (atom.low, atom.high)]
                ends = [min(corners), max(corners)]
            self.low += ends[0]
            self.high += ends[-1]

    def __repr__(self) -> str:
        texts = []
        for monomial, coefficient in self.terms:
            factors = [] if abs(coefficient) == 1 and monomial else [abs(coefficient)]
            sign = " - " if coefficient < 0 else " + "
            texts.append(sign + "*".join(map(str, [*factors, *monomial])))
        text = "".join(texts)
        return text[3:] if text.startswith(" + ") else f"-{text[3:]}"


_serial_numbers = itertools.count(1)


def fresh_symbol(hint: str = "n", signed: bool = False) -> Symbol:
    """A symbol that equals no other."""
    name = f"{hint}#{next(_serial_numbers)}"
    return Symbol(name, 2**63, signed=True) if signed else Symbol(name)


def parse_size(given: int | str | None) -> Size:
    """A size as users declare one: a number, a name, or None for a fresh symbol."""
    if given is None:
        return fresh_symbol()
    return Symbol(given) if isinstance(given, str) else given.__index__()


def hint_of(symbol: Symbol) -> str | None:
    """The hint that a fresh symbol was made with; None for a symbol that a model names."""
    hint, mark, _ = symbol.name.partition("#")
    return hint if mark else None


# Inspection


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Expr) else (((), size.__index__()),)


def bounds(size: Size) -> tuple[int, int]:
    return (size.low, size.high) if isinstance(size, Expr) else (size, size)


def fixed(sizes: Iterable[Size]) -> tuple[int, ...]:
    """Sizes that are known to hold no symbol, as integers."""
    return tuple(evaluate(size, {}) for size in sizes)


def symbols_in(sizes: Iterable[Size]) -> frozenset[Symbol]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Expr)))


@lru_cache(maxsize=4096)
def length(size: Size) -> int:
    """The number of occurrences of symbols in the expression."""
    if isinstance(size, Application):
        return sum(map(length, size.operands))
    if isinstance(size, Sum):
        return sum(length(atom) for monomial, _ in size.terms for atom in monomial)
    return int(isinstance(size, Symbol))


@lru_cache(maxsize=4096)
def fits_registers(size: Size) -> bool:
    """Whether no intermediate result can overflow 64 bits. At run time the arithmetic saturates."""
    terms = [bounds(from_terms([term])) for term in terms_of(size)]
    lowest, highest = sum(min(low, 0) for low, _ in terms), sum(max(high, 0) for _, high in terms)
    atoms = (atom for monomial, _ in terms_of(size) for atom in monomial)
    operands = (it for atom in atoms if isinstance(atom, Application) for it in atom.operands)
    return max(-lowest, highest) < 2**63 and all(map(fits_registers, operands))


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """The canonical form of a sum of terms: highest degree first, the constant last."""
    totals: dict[Monomial, int] = defaultdict(int)
    for monomial, coefficient in terms:
        totals[monomial] += coefficient
    kept = sorted((term for term in totals.items() if term[1]), key=_term_order)
    match kept:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    return Sum(tuple(kept))


def _sorted(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.rank))


def _term_order(term: tuple[Monomial, int]) -> tuple[Any, ...]:
    return -len(term[0]), [atom.rank for atom in term[0]]


def _application_bounds(function: Function, operands: list[tuple[int, int]]) -> tuple[int, int]:
    lows, highs = zip(*operands, strict=True)
    if function == "min":
        return min(lows), min(highs)
    if function == "max":
        return max(lows), max(highs)
    if function == "broadcast":
        return max(min(lows), 0), max(highs)
    if lows[1] < 0:
        largest = max(-lows[0], highs[0])
        return -largest, largest
    corners = [dividend // max(divisor, 1) for dividend in operands[0] for divisor in operands[1]]
    return min(corners), max(corners)


# Arithmetic


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    return from_terms(term for size in sizes for term in terms_of(size))


def ceildiv(dividend: Size, divisor: Size) -> Size:
    return floordiv(dividend + divisor - 1, divisor)


@lru_cache(maxsize=4096)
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
    quotient: Size = 0
    rest: Size = 0
    while dividend != 0:
        monomial, coefficient = terms_of(dividend)[0]
        factors = _without(monomial, leading)
        if factors is not None and coefficient % scale == 0:
            step = from_terms([(factors, coefficient // scale)])
            quotient, dividend = quotient + step, dividend - step * divisor
        else:
            step = from_terms([(monomial, coefficient)])
            rest, dividend = rest + step, dividend - step
    return quotient, rest


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    remaining = list(monomial)
    for factor in factors:
        if factor not in remaining:
            return None
        remaining.remove(factor)
    return tuple(remaining)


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
            return floordiv(inner + constant * step, divisor * step)
    return Application("floordiv", (dividend, divisor))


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


@lru_cache(maxsize=4096)
def _extreme(function: Function, sizes: tuple[Size, ...]) -> Size:
    def beats(winner: Size, loser: Size) -> bool:
        return at_most(winner, loser) if function == "min" else at_most(loser, winner)

    kept: list[Size] = []
    for size in _flattened(function, sizes):
        if not any(beats(other, size) for other in kept):
            kept = [other for other in kept if not beats(size, other)] + [size]
    return _commutative(function, kept)


def broadcast(*sizes: Size) -> Size:
    """The size that these broadcast to, given that they do."""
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
        return substitute(other, {size: 1}) == 1
    return not isinstance(size, Expr)


def _flattened(function: Function, sizes: Iterable[Size]) -> Iterator[Size]:
    for size in sizes:
        if isinstance(size, Application) and size.function == function:
            yield from size.operands
        else:
            yield size


def _commutative(function: Function, operands: list[Size]) -> Size:
    if len(operands) == 1:
        return operands[0]
    ordered = sorted(operands, key=lambda size: (not isinstance(size, Expr), hash(size)))
    return Application(function, tuple(ordered))


FUNCTIONS: dict[Function, Callable[..., Size]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


# Substitution


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    """`size` with symbols replaced, simplified again."""
    if not isinstance(size, Expr):
        return size
    done: dict[Atom, Size] = {}

    def of_atom(atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            return values.get(atom, atom)
        assert isinstance(atom, Application)
        if atom not in done:
            done[atom] = FUNCTIONS[atom.function](*map(of_size, atom.operands))
        return done[atom]

    def of_size(size: Size) -> Size:
        if not isinstance(size, Expr) or not any(symbol in values for symbol in size.symbols):
            return size
        return total(scale * product(map(of_atom, monomial)) for monomial, scale in size.terms)

    return of_size(size)


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    result = substitute(size, values)
    if isinstance(result, Expr):
        raise KeyError(f"no value for {sorted(map(str, result.symbols))}")
    return result


# Proofs


def at_most(small: Size, large: Size) -> bool:
    """Whether `small <= large` can be proved. False does not prove the opposite."""
    return _never_negative(large - small, _PROOF_DEPTH)


def _never_negative(size: Size, depth: int) -> bool:
    if not isinstance(size, Expr):
        return size >= 0
    if size.low >= 0 or size.high < 0:
        return size.low >= 0
    choices = sum(len(monomial) for monomial, _ in size.terms)
    depth = min(depth, int(math.log(_PROOF_ATTEMPTS / choices, choices + 1)))
    return depth > 0 and _some_lower_bound_holds(size, depth)


@lru_cache(maxsize=16384)
def _some_lower_bound_holds(size: Expr, depth: int) -> bool:
    """Replace one atom by a bound of it, and try again on the result."""
    for monomial, coefficient in size.terms:
        for atom in monomial:
            others = _without(monomial, (atom,)) or ()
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
        case Symbol(limit=Expr() as limit) if not adds:
            yield [rest + weight * (limit - 1)]
        case Application(function="floordiv", operands=(dividend, int(divisor))):
            yield [rest * divisor + weight * (dividend - (divisor - 1) * adds) + divisor - 1]
        case Application(function="min" | "max"):
            cases = [rest + weight * operand for operand in atom.operands]
            if (atom.function == "min") == adds:
                yield cases
            else:
                yield from ([case] for case in cases)

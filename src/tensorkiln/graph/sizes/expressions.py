"""The canonical form of a size. Expressions are interned, so equal ones are the same object."""

from __future__ import annotations

import itertools
import math
import os
import threading
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal, Self, TypeAlias
from weakref import WeakValueDictionary

MAX_FREE_SIZE = 2**31 - 1
MEMO_ENTRIES = 8192
_LONGEST_SHOWN = 48  # atoms; a longer application is shown by its hash

Size: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"
Function: TypeAlias = Literal["floordiv", "min", "max", "broadcast", "group"]

FUNCTIONS: dict[Function, Callable[..., Size]] = {}  # `functions` is built on this, and fills it

_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_interning = threading.RLock()
if hasattr(os, "register_at_fork"):  # or a child could inherit the lock from another thread
    os.register_at_fork(
        before=_interning.acquire,
        after_in_parent=_interning.release,
        after_in_child=_interning.release,
    )


class Expr:
    """A size that is not known until run time. `low` and `high` bound it, inclusively."""

    __slots__ = ("__weakref__", "_hash", "_parts", "high", "length", "low", "symbols", "terms")
    _hash: int  # the same in every process
    _parts: tuple[Any, ...]
    low: int
    high: int
    length: int  # the number of atoms, if it were written out
    symbols: frozenset[Symbol]
    terms: Terms
    _define: Callable[..., None]

    @classmethod
    def _of(cls, *parts: Any) -> Self:
        found: Self = _interned.get(parts) or cls._made_of(parts)
        return found

    @classmethod
    def _made_of(cls, parts: tuple[Any, ...]) -> Any:
        made = object.__new__(cls)
        made._parts = parts
        made._define(*parts)
        with _interning:
            return _interned.setdefault(parts, made)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._parts

    def __add__(self, other: Size) -> Size:
        if isinstance(other, Expr):
            return _add(self, other)
        return _add(self, number) if (number := other.__index__()) else self

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Expr):
            return _multiply(self, other)
        return self if (number := other.__index__()) == 1 else _multiply(self, number)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return _multiply(self, -1)

    def __sub__(self, other: Size) -> Size:
        return 0 if self is other else self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return FUNCTIONS["floordiv"](self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return FUNCTIONS["floordiv"](other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)


class Atom(Expr):
    """A factor of a polynomial's term."""

    __slots__ = ("rank", "samples")
    rank: tuple[bool, str, int]  # sorts factors the same way in every process
    samples: tuple[int | None, ...]  # empty until a proof needs them


class Symbol(Atom):
    """An unknown integer in `range(limit)`, or of either sign if `signed`."""

    __slots__ = ("limit", "name")

    def __new__(cls, name: str, limit: Size = MAX_FREE_SIZE + 1, signed: bool = False) -> Self:
        return cls._of(name, _plain(limit), signed)

    def _define(self, name: str, limit: Size, signed: bool) -> None:
        self.name, self.limit = name, limit
        self._hash = hash((zlib.crc32(name.encode()), limit))
        self.low = -(2**63) if signed else 0
        self.high = max(bounds(limit)[1] - 1, 0)
        self.rank = (False, name, self._hash)
        self.symbols = frozenset([self])
        self.terms, self.length, self.samples = (((self,), 1),), 1, ()

    def __repr__(self) -> str:
        return self.name


class Application(Atom):
    """One of the `FUNCTIONS` that did not simplify away."""

    __slots__ = ("fits_registers", "function", "operands")

    def __new__(cls, function: Function, operands: tuple[Size, ...]) -> Self:
        return cls._of(function, tuple(map(_plain, operands)))

    def _define(self, function: Function, operands: tuple[Size, ...]) -> None:
        self.function, self.operands = function, operands
        self._hash = hash((zlib.crc32(function.encode()), *map(hash_of, operands)))
        self.low, self.high = _application_bounds(function, list(map(bounds, operands)))
        self.rank = (True, function, self._hash)
        self.symbols = symbols_in(operands)
        self.terms, self.length, self.samples = (((self,), 1),), 1 + sum(map(length, operands)), ()
        self.fits_registers: bool = all(map(fits_registers, operands))

    def __repr__(self) -> str:
        if self.length > _LONGEST_SHOWN:
            return f"{self.function}#{self._hash % 2**64:x}"
        if self.function != "floordiv":
            return f"{self.function}({', '.join(map(repr, self.operands))})"
        texts = [f"({size})" if isinstance(size, Sum) else str(size) for size in self.operands]
        return f"({'//'.join(texts)})"


class Sum(Expr):
    """A polynomial that is neither an integer nor a lone atom. Made by arithmetic."""

    __slots__ = ()

    def __new__(cls, terms: Terms) -> Self:
        return cls._of(terms)

    def _define(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(tuple([(monomial, 2 * scale) for monomial, scale in terms]))
        self.symbols = symbols_in([atom for monomial, _ in terms for atom in monomial])
        lowest = highest = length = 0
        for term in terms:
            low, high = _term_bounds(term)
            lowest, highest = lowest + low, highest + high
            for atom in term[0]:
                length += atom.length
        self.low, self.high, self.length = lowest, highest, length

    def __repr__(self) -> str:
        texts = []
        for monomial, coefficient in self.terms:
            factors = [] if abs(coefficient) == 1 and monomial else [abs(coefficient)]
            sign = " - " if coefficient < 0 else " + "
            texts.append(sign + "*".join(map(str, [*factors, *monomial])))
        text = "".join(texts)
        return text[3:] if text.startswith(" + ") else f"-{text[3:]}"


def _plain(size: Size) -> Size:
    return size if isinstance(size, Expr) else size.__index__()


def hash_of(size: Size) -> int:
    """Numbers are doubled, since Python gives -1 and -2 one hash, and hashes order the atoms."""
    return size._hash if isinstance(size, Expr) else 2 * size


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


def length(size: Size) -> int:
    return size.length if isinstance(size, Expr) else 0


def symbols_in(sizes: Iterable[Size]) -> frozenset[Symbol]:
    """Shares an operand's set where it can, since a long sum has many symbols."""
    found: frozenset[Symbol] = frozenset()
    others = []
    for size in sizes:
        if isinstance(size, Expr) and not size.symbols <= found:
            if len(size.symbols) > len(found):
                others.append(found)
                found = size.symbols
            else:
                others.append(size.symbols)
    return found if all(map(found.issuperset, others)) else found.union(*others)


def applications_in(
    size: Size, done: Container[Size], enters: Callable[[Application], bool] = bool
) -> Iterator[Application]:
    """Those that are not `done`, operands first. The caller adds each to `done` as it gets it."""

    def inner(operands: Iterable[Size]) -> list[Application]:
        atoms = (atom for it in operands for monomial, _ in terms_of(it) for atom in monomial)
        return [it for it in atoms if isinstance(it, Application) and it not in done and enters(it)]

    pending = [(it, False) for it in reversed(inner([size]))]
    while pending:
        application, is_ready = pending.pop()
        if is_ready:
            yield application
        elif application not in done:
            pending.append((application, True))
            pending += [(it, False) for it in reversed(inner(application.operands))]


def fits_registers(size: Size) -> bool:
    """Whether no intermediate result can overflow 64 bits. At run time the arithmetic saturates."""
    lowest = highest = 0
    for term in terms_of(size):
        if not all(it.fits_registers for it in term[0] if isinstance(it, Application)):
            return False
        low, high = _term_bounds(term)
        lowest, highest = lowest + min(low, 0), highest + max(high, 0)
    return max(-lowest, highest) < 2**63


def _term_bounds(term: tuple[Monomial, int]) -> tuple[int, int]:
    low = high = term[1]
    for atom in term[0]:
        a, b = atom.low, atom.high
        if a >= 0:
            low, high = low * (a if low >= 0 else b), high * (b if high >= 0 else a)
        else:
            corners = low * a, low * b, high * a, high * b
            low, high = min(corners), max(corners)
    return low, high


def _application_bounds(function: Function, operands: list[tuple[int, int]]) -> tuple[int, int]:
    lows, highs = zip(*operands, strict=True)
    if function == "min":
        return min(lows), min(highs)
    if function in ("max", "group"):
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
    return math.prod(sizes)


def total(sizes: Iterable[Size]) -> Size:
    return from_terms([term for size in sizes for term in terms_of(size)])


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """The canonical form of a sum of terms: highest degree first, the constant last."""
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    return _from_sorted(sorted(kept, key=_term_order) if len(kept) > 1 else kept)


def _from_sorted(terms: list[tuple[Monomial, int]]) -> Size:
    match terms:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    return Sum._of(tuple(terms))


_rank = attrgetter("rank")


def _term_order(term: tuple[Monomial, int]) -> tuple[Any, ...]:
    return -len(term[0]), *map(_rank, term[0])


@lru_cache(MEMO_ENTRIES)
def _add(a: Expr, b: Size) -> Size:
    if isinstance(b, Expr):
        return from_terms(a.terms + b.terms)
    terms = list(a.terms)
    constant = b if terms[-1][0] else b + terms.pop()[1]
    return _from_sorted([*terms, ((), constant)] if constant else terms)


@lru_cache(MEMO_ENTRIES)
def _multiply(a: Expr, b: Size) -> Size:
    if not isinstance(b, Expr):
        return _from_sorted([(monomial, scale * b) for monomial, scale in a.terms]) if b else 0
    pairs = itertools.product(a.terms, b.terms)
    return from_terms([(tuple(sorted(x + y, key=_rank)), m * n) for (x, m), (y, n) in pairs])


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    remaining = list(monomial)
    for factor in factors:
        if factor not in remaining:
            return None
        remaining.remove(factor)
    return tuple(remaining)

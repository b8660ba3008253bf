"""Conditions on sizes that a graph relies on, checked at run time when they cannot be proved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorkiln.errors import Error, LimitError, RunError, ShapeError
from tensorkiln.graph import sizes
from tensorkiln.graph.sizes import Size, Symbol

DIVISION_BY_ZERO = "an integer is divided by 0"
BEYOND = "is beyond"  # in the message of a guard that keeps a stated limit


@dataclass(frozen=True)
class Guard:
    """Holds when `margin >= 0`. Otherwise `message`, filled with `shown`, says what is wrong."""

    margin: Size
    message: str = field(compare=False)
    shown: tuple[Size, ...] = field(compare=False)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return sizes.symbols_in([self.margin, *self.shown])

    @property
    def always_holds(self) -> bool:
        return sizes.at_most(0, self.margin)

    @property
    def never_holds(self) -> bool:
        return sizes.at_most(self.margin, -1)

    def describe(self, shown: Sequence[Size] | None = None) -> str:
        return self.message.format(*(self.shown if shown is None else shown))

    def substitute(self, values: Mapping[Symbol, Size]) -> Guard:
        shown = tuple(sizes.substitute(size, values) for size in self.shown)
        return Guard(sizes.substitute(self.margin, values), self.message, shown)


def error_for(complaint: str) -> Error:
    """What a failed guard raises. Files store a guard's message, so that tells its kind."""
    if BEYOND in complaint:
        return LimitError(complaint)
    return RunError(complaint) if complaint == DIVISION_BY_ZERO else ShapeError(complaint)


def _closeness(a: Size, b: Size) -> Size:
    return 0 if a == b else sizes.minimum(a - b, b - a)


def equal(a: Size, b: Size, message: str) -> Guard:
    return Guard(_closeness(a, b), message, (a, b))


def at_most(small: Size, large: Size, message: str) -> Guard:
    return Guard(large - small, message, (small, large))


def within_symbol_limit(size: Size) -> Guard:
    """For a size that a symbol is to stand for. Proofs rely on every symbol keeping this limit."""
    return at_most(size, sizes.MAX_FREE_SIZE, f"the size {{}} {BEYOND} {{}}")


def broadcasts_to(size: Size, target: Size) -> Guard:
    trivial = size in (1, target)
    margin = 0 if trivial else sizes.maximum(_closeness(size, target), _closeness(size, 1))
    return Guard(margin, "sizes {} and {} do not broadcast", (size, target))

"""Conditions on sizes that a graph relies on, checked at run time when they cannot be proved."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorkiln.errors import Error, LimitError, RunError, ShapeError
from tensorkiln.graph import sizes
from tensorkiln.graph.sizes import Size, Symbol

DIVISION_BY_ZERO = "an integer is divided by 0"
UNUSABLE_BOX = "a box's coordinates are not finite, or it needs too many samples"
BEYOND = "is beyond"  # marks the message of a guard that enforces a documented limit
_WRONG_GUESS = re.compile(r"\(guess (\w+) comes out as (-?\d+)\)")


@dataclass(frozen=True)
class Guard:
    """The condition `margin >= 0`. If it fails, `message` is formatted with the sizes `shown`."""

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


def error_for(message: str) -> Error:
    """The exception for a failed guard. Files store only its message, which decides the class."""
    if BEYOND in message:
        return LimitError(message)
    return RunError(message) if message in (DIVISION_BY_ZERO, UNUSABLE_BOX) else ShapeError(message)


def guessed(name: str, size: Size, outcome: int, message: str) -> Guard:
    """That a guess holds. If it does not, `wrong_guess` reads the truth from the error."""
    message = f"{message} (guess {name} comes out as {{}})"
    return Guard(_equality_margin(size, outcome), message, (size,))


def is_guess(guard: Guard) -> bool:
    return _WRONG_GUESS.search(guard.describe([0] * len(guard.shown))) is not None


def wrong_guess(error: Error) -> tuple[str, int] | None:
    """The name and the true outcome of the guess that caused this error, if one did."""
    found = _WRONG_GUESS.search(str(error))
    return (found[1], int(found[2])) if found else None


def _equality_margin(a: Size, b: Size) -> Size:
    return 0 if a == b else sizes.minimum(a - b, b - a)


def equal(a: Size, b: Size, message: str) -> Guard:
    return Guard(_equality_margin(a, b), message, (a, b))


def at_most(small: Size, large: Size, message: str) -> Guard:
    return Guard(large - small, message, (small, large))


def within_symbol_limit(size: Size) -> Guard:
    """For a size that will be bound to a symbol: proofs assume that symbols keep this limit."""
    return at_most(size, sizes.MAX_FREE_SIZE, f"the size {{}} {BEYOND} {{}}")


def broadcasts_to(size: Size, target: Size) -> Guard:
    trivial = size in (1, target)
    margin = (
        0 if trivial else sizes.maximum(_equality_margin(size, target), _equality_margin(size, 1))
    )
    return Guard(margin, "sizes {} and {} do not broadcast", (size, target))

"""Backtracking over what an import guesses: ranks and branches that only a run can know."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from tensorkiln.errors import GraphError
from tensorkiln.graph import Origin, Size

_MAX_ATTEMPTS = 32

Result = TypeVar("Result")


class Fork(Exception):
    """A guess varies within a run, so its graph must branch on `holds`, which is 0 or 1."""

    def __init__(self, holds: Size, origin: Origin) -> None:
        self.holds, self.origin = holds, origin


class Guesses:
    """The guesses of one graph, in the order in which its conversion makes them."""

    def __init__(self) -> None:
        self._untried: list[list[int]] = []  # for each guess: its outcome, then the alternatives
        self._used = 0

    def next(self, candidates: Sequence[int]) -> int:
        if self._used == len(self._untried):
            self._untried.append(list(candidates))
        self._used += 1
        return self._untried[self._used - 1][0]

    def backtrack(self) -> bool:
        """Change the last guess that has an alternative left, if there is one."""
        del self._untried[self._used :]
        while self._untried and len(self._untried[-1]) == 1:
            self._untried.pop()
        if self._untried:
            del self._untried[-1][0]
        self._used = 0
        return bool(self._untried)


def with_guesses(build: Callable[[Guesses], Result]) -> Result:
    """Backtrack over the guesses until `build` gives a valid graph."""
    guesses, errors = Guesses(), []
    for _ in range(_MAX_ATTEMPTS):
        try:
            return build(guesses)
        except GraphError as error:
            errors.append(error)
            if not guesses.backtrack():
                break
    raise errors[0]

"""The result of a factorisation, and its progress reports."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tensorkiln.tensor.dtypes import Array


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition:
    """The sum over `r` of `weights[r]` times the outer product of the factors' columns `r`.

    The columns have norm 1. `fits` has the fit after each iteration.
    """

    weights: Array
    factors: list[Array]
    fits: tuple[float, ...]

    def __repr__(self) -> str:
        outcome = f"fit {self.fit:.5f} after {self.iterations} iterations"
        return f"<Decomposition of rank {len(self.weights)}, with {outcome}>"

    @property
    def fit(self) -> float:
        """`1 - norm(tensor - model) / norm(tensor)`."""
        return self.fits[-1]

    @property
    def iterations(self) -> int:
        return len(self.fits)


class Iteration(NamedTuple):
    """A finished iteration. `number` counts from 1, and `change` is the change in the fit."""

    number: int
    fit: float
    change: float
    seconds: float


Callback: TypeAlias = Callable[[Iteration], object]

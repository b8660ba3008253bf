"""The random numbers of a run that may have to start again, after a wrong guess.

Each attempt must draw the same ones. Otherwise the outcome that was guessed would be favoured.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np


class Draws:
    """The run takes one seed from each stream, and every attempt starts from those."""

    def __init__(self) -> None:
        self.seeds: dict[str, int] = {}
        self._generators: dict[str, np.random.Generator] = {}

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self._generators, token = {}, _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def _generator(self, name: str, stream: np.random.Generator) -> np.random.Generator:
        if name not in self._generators:
            seed = self.seeds.setdefault(name, int(stream.integers(2**63)))
            self._generators[name] = np.random.default_rng(seed)
        return self._generators[name]


_current = ContextVar[Draws | None]("draws", default=None)


def generator_for(name: str, stream: np.random.Generator) -> np.random.Generator:
    """The stream itself, except during an attempt."""
    draws = _current.get()
    return draws._generator(name, stream) if draws else stream

"""The keys from which random operators make their numbers: a new one each time that a node runs.

A run may have to start again, after a wrong guess. Each attempt must draw the same keys. Otherwise
the outcome that was guessed would be favoured.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from random import Random


class Streams:
    """A program's sequence of keys for each random node. A node's own seed comes first."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._generators: dict[str, Random] = {}

    def next_key(self, name: str, own_seed: int | None) -> int:
        """Any int64."""
        if name not in self._generators:
            derived = None if self._seed is None else f"{self._seed} {name}"
            self._generators.setdefault(name, _seeded(derived if own_seed is None else own_seed))
        generator = self._generators[name]
        if draws := _current.get():
            generator = draws._generator(name, generator)
        return generator.getrandbits(64) - 2**63


class Draws:
    """The run takes one seed from each stream, and every attempt starts from those."""

    def __init__(self) -> None:
        self.seeds: dict[str, int] = {}
        self._generators: dict[str, Random] = {}

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self._generators, token = {}, _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def _generator(self, name: str, stream: Random) -> Random:
        if name not in self._generators:
            self._generators[name] = _seeded(self.seeds.setdefault(name, stream.getrandbits(64)))
        return self._generators[name]


def _seeded(seed: int | str | None) -> Random:
    from random import Random  # most programs draw nothing, and start faster without it

    return Random(seed)


_current = ContextVar[Draws | None]("draws", default=None)

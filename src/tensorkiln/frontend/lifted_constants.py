"""Which of a trace's constants become inputs, so that other values for them need no compile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping

from tensorkiln.graph import Origin
from tensorkiln.tensor.dtypes import Array


class Lifting:
    """Lifts every array, but no number. `arrays` are the new inputs, by name and in order."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}

    def lifts(self, constant: Array, digest: bytes, origin: Origin | None) -> bool:
        return constant.ndim > 0


class LiftingChanges(Lifting):
    """Lifts the arrays and numbers that have differed between traces of one function.

    The others stay constants, which are folded and packed. A constant is known from one trace to
    the next by its line, its type, and how many such came before it.
    """

    def __init__(self, history: Mapping[Hashable, bytes | None]) -> None:
        super().__init__()
        self.history = dict(history)  # each constant's digest, or None once it has changed
        self._counts = Counter[Hashable]()

    def lifts(self, constant: Array, digest: bytes, origin: Origin | None) -> bool:
        kind = origin, constant.dtype, constant.shape
        self._counts[kind] += 1
        place = kind, self._counts[kind]
        if self.history.setdefault(place, digest) != digest:
            self.history[place] = None
        return self.history[place] is None

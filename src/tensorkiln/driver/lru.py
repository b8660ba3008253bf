"""The least-recently-used cache behind every in-memory table of programs."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")

_clock = itertools.count()


class Lru(Generic[Item]):
    """Keeps the `capacity` items that were used last.

    It has no lock, which a fork or an interrupt could leave held. Its table is replaced and never
    resized, so at worst one of two racing `put`s is lost, and that item is built again.
    """

    def __init__(self, capacity: int, items: Iterable[tuple[Hashable, Item]] = ()) -> None:
        self._capacity = capacity
        self._slots: dict[Hashable, list[Any]] = {key: [next(_clock), it] for key, it in items}

    def __reduce__(self) -> tuple[Any, ...]:
        return Lru, (self._capacity, self.items())

    def get(self, key: Hashable) -> Item | None:
        slot = self._slots.get(key)
        if slot is None:
            return None
        slot[0] = next(_clock)
        return slot[1]  # type: ignore[no-any-return]

    def put(self, key: Hashable, item: Item) -> bool:
        """True if an item was replaced or evicted."""
        old = self._slots
        slots: dict[Hashable, list[Any]] = old | {key: [next(_clock), item]}
        if len(slots) > self._capacity:
            del slots[min(slots, key=lambda it: slots[it][0])]
        self._slots = slots
        return len(slots) == len(old)

    def items(self) -> list[tuple[Hashable, Item]]:
        """From the least to the most recently used."""
        ordered = sorted(self._slots.items(), key=lambda pair: pair[1][0])
        return [(key, item) for key, (_, item) in ordered]

"""Which nodes of the user's model a node computes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """Metadata: the user's node that a node stands for, or is a part of.

    `source` is the file and line that made it, where that is known.
    """

    operator: str
    name: str = ""
    source: str = ""

    def __str__(self) -> str:
        if self.name:
            return f"{self.operator} {self.name!r}"
        return f"{self.operator} at {self.source}" if self.source else self.operator


class Provenance:
    """Metadata of a graph under compilation: the model's nodes that have been merged into others.

    The pass engine starts the record, and `Graph.replace` and `Graph.remove` keep it. A merge only
    adds an edge between two origins, so a long chain of merges takes linear time.
    """

    def __init__(self, origins: Iterable[Origin]) -> None:
        self._positions = {origin: n for n, origin in enumerate(dict.fromkeys(origins))}
        self._merged: dict[Origin, list[Origin]] = defaultdict(list)

    def merge(self, origin: Origin, into: Origin) -> None:
        """If no node with `origin` is left in the end, the nodes with `into` do its work."""
        if origin is not into and origin != into:
            self._merged[into].append(origin)

    def claim(self, origins: Iterable[Origin], claimed: set[Origin]) -> tuple[Origin, ...]:
        """These origins and the unclaimed ones merged into them, in the model's order.

        The merged ones are added to `claimed`, so that each is reported once.
        """
        found = list(dict.fromkeys(origins))
        for origin in found:
            for merged in self._merged.pop(origin, ()):
                if merged not in claimed:
                    claimed.add(merged)
                    found.append(merged)
        return tuple(sorted(found, key=lambda it: self._positions.get(it, -1)))

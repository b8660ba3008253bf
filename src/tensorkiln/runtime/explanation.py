"""What a compiled program does, step by step."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.graph import Origin
from tensorkiln.graph.printer import printable
from tensorkiln.runtime.text_format import format_bytes


@dataclass(frozen=True)
class Step:
    """One kernel, or one node that NumPy runs. `depth` counts the loops and branches around it."""

    kind: str
    results: str
    covers: tuple[Origin, ...]
    native: bool = True
    depth: int = 0

    def __str__(self) -> str:
        covered = f": {_listed(self.covers)}" if self.covers else ""
        return f"{self.kind} -> {self.results}{covered}"


def _listed(origins: Sequence[Origin]) -> str:
    """Consecutive traced nodes from one source line show that line once, after the last."""
    names = []
    for _, run in itertools.groupby(origins, key=lambda it: it if it.name else it.source):
        *earlier, last = run
        names += [*(origin.operator for origin in earlier), str(last)]
    return ", ".join(names)


@dataclass(frozen=True)
class Explanation:
    """`arena_bytes` is the memory that the last run worked in; it is None before the first.

    That is the planned arena, the threads' scratch memory, and the blocks that grow on demand: for
    loops, branches, steps in NumPy and sizes that depend on data. Runs pass those blocks on.
    """

    backend: str
    target: str
    steps: tuple[Step, ...]
    weight_bytes: int = 0
    arena_bytes: int | None = None

    @property
    def fallbacks(self) -> list[Step]:
        """The steps that are not native code."""
        return [step for step in self.steps if not step.native]

    def __str__(self) -> str:
        nbytes = self.arena_bytes
        arena = "set by the inputs' sizes" if nbytes is None else format_bytes(nbytes)
        lines = [
            f"back end: {self.backend} ({self.target})",
            f"steps: {len(self.steps)}, of which {len(self.fallbacks)} fall back",
            f"weights: {format_bytes(self.weight_bytes)}",
            f"arena: {arena}",
        ]
        for number, step in enumerate(self.steps):
            lines.append(f"{number:4} {'  ' * step.depth}{step}")
        return "\n".join(map(printable, lines))

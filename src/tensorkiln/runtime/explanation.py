"""What a compiled program does, step by step."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.graph import Origin


@dataclass(frozen=True)
class Step:
    """One kernel, or one node that NumPy runs. `depth` counts the loops and branches around it."""

    kind: str
    results: str
    covers: tuple[Origin, ...]
    native: bool = True
    depth: int = 0

    def __str__(self) -> str:
        covered = f": {', '.join(map(str, self.covers))}" if self.covers else ""
        return f"{self.kind} -> {self.results}{covered}"


@dataclass(frozen=True)
class Explanation:
    """`arena_bytes` is for the sizes of the last run; it is None while some are unknown."""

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
            f"steps: {len(self.steps)}, of which {len(self.fallbacks)} run in NumPy",
            f"weights: {format_bytes(self.weight_bytes)}",
            f"arena: {arena}",
        ]
        for number, step in enumerate(self.steps):
            lines.append(f"{number:4} {'  ' * step.depth}{step}")
        return "\n".join(lines)


def format_bytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:.1f} MiB" if nbytes >= 2**20 else f"{nbytes} bytes"

"""Saying in one line of a table which nodes a kernel covers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tensorkiln.graph import Origin
from tensorkiln.runtime.explanation import Step
from tensorkiln.runtime.measurements import TimedStep

_ROOM_FOR_NAMES = 72  # letters
_ONLY_MOVE = {
    *("cast", "expand", "flatten", "reshape", "slice", "squeeze", "transpose", "unsqueeze"),
    *("asarray", "broadcast_to", "expand_dims", "flip", "index", "moveaxis", "ravel", "swapaxes"),
}


def name_kernels(kernels: Sequence[TimedStep]) -> list[str]:
    """Each line starts with a node that does work there."""
    homes = Counter(origin for kernel in kernels for origin in kernel.step.covers)
    return [_abridged(_telling_first(kernel.step, homes)) for kernel in kernels]


def _telling_first(step: Step, homes: Counter[Origin]) -> list[Origin]:
    """The step's nodes, with those that do its work first.

    Last come nodes that only move data. Before them, in a map, come those that another kernel
    covers too: such a product has only left the map a view of its result.
    """

    def vagueness(origin: Origin) -> tuple[bool, bool]:
        return origin.operator.lower() in _ONLY_MOVE, step.kind == "map" and homes[origin] > 1

    return sorted(step.covers, key=vagueness)


def _abridged(covers: Sequence[Origin]) -> str:
    """The nodes whose names do not fit are counted by their operators."""
    named: list[str] = []
    for origin in map(str, covers):
        if named and len(", ".join([*named, origin])) > _ROOM_FOR_NAMES:
            break
        named.append(origin)
    others = Counter(origin.operator for origin in covers[len(named) :])
    counted = (name if count == 1 else f"{count} {name}" for name, count in others.items())
    return ", ".join([*named, *counted])

"""Placing a graph's vertices in ranks, so that its edges run down, short and nearly straight.

An edge that crosses ranks gets a lane in each, which all the edges from its source share. One
that would cross very many is left out, so the work grows no faster than the graph.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_SPAN = 16  # ranks

_ALWAYS_NARROW_ENOUGH = 16  # vertices in a rank
_SORTING_SWEEPS = 3
_STRAIGHTENING_SWEEPS = 3
_LANE_WEIGHT = 0.001  # lanes give way to boxes


@dataclass(eq=False)
class Slot:
    """A vertex, or a lane if it has no `vertex`. `x` is its middle."""

    width: float = 0
    height: float = 0
    vertex: int | None = None
    x: float = 0
    above: list[Slot] = field(default_factory=list)
    below: list[Slot] = field(default_factory=list)

    def lead_to(self, lower: Slot) -> None:
        self.below.append(lower)
        lower.above.append(self)


class Ranking(NamedTuple):
    """`far` are the edges that were too long to be given lanes."""

    ranks: list[list[Slot]]
    far: list[tuple[int, int]]


def arrange(
    extents: Sequence[tuple[float, float]], edges: Iterable[tuple[int, int]], gap: float
) -> Ranking:
    """Vertices are numbered so that each edge leads to a later one."""
    readers: list[list[int]] = [[] for _ in extents]
    for source, target in edges:
        readers[source].append(target)
    ranking = _with_lanes(extents, readers, _narrowed(_ranks(readers), readers))
    widths = (sum(slot.width + gap for slot in rank) for rank in ranking.ranks)
    reach = max(widths, default=0) / 2  # or a long graph could drift ever further to one side
    for sweep in range(_SORTING_SWEEPS + _STRAIGHTENING_SWEEPS):
        may_sort = sweep < _SORTING_SWEEPS
        for rank in reversed(ranking.ranks):
            _settle(rank, {it: _wanted(it, it.below, reach) for it in rank}, gap, may_sort)
        for rank in ranking.ranks:
            _settle(rank, {it: _wanted(it, it.above, reach) for it in rank}, gap, may_sort)
    return ranking


def _ranks(readers: list[list[int]]) -> list[int]:
    """As early as can be; but a vertex sinks towards its readers if that lengthens nothing."""
    ranks, inputs = [0] * len(readers), [0] * len(readers)
    for source, targets in enumerate(readers):
        for target in targets:
            ranks[target] = max(ranks[target], ranks[source] + 1)
            inputs[target] += 1
    for source, targets in reversed(list(enumerate(readers))):
        if targets and len(targets) >= inputs[source]:
            ranks[source] = min(ranks[target] for target in targets) - 1
    return ranks


def _narrowed(ranks: list[int], readers: list[list[int]]) -> list[int]:
    """A crowded rank spills into the next ones, or a wide graph would be drawn as a line."""
    room = max(_ALWAYS_NARROW_ENOUGH, math.isqrt(len(ranks)))
    taken = Counter[int]()
    ranks = list(ranks)
    for vertex, targets in enumerate(readers):
        while taken[ranks[vertex]] == room:
            ranks[vertex] += 1
        taken[ranks[vertex]] += 1
        for target in targets:
            ranks[target] = max(ranks[target], ranks[vertex] + 1)
    return ranks


def _with_lanes(
    extents: Sequence[tuple[float, float]], readers: list[list[int]], ranks: list[int]
) -> Ranking:
    slots = [Slot(*extent, vertex) for vertex, extent in enumerate(extents)]
    rows: dict[int, list[Slot]] = defaultdict(list)
    far = []
    for source, targets in enumerate(readers):
        rows[ranks[source]].append(slots[source])
        trunk = [slots[source]]
        for target in targets:
            span = ranks[target] - ranks[source]
            if span > MAX_SPAN:
                far.append((source, target))
                continue
            while len(trunk) < span:
                trunk[-1].lead_to(lane := Slot())
                rows[ranks[source] + len(trunk)].append(lane)
                trunk.append(lane)
            trunk[span - 1].lead_to(slots[target])
    return Ranking([rows[rank] for rank in sorted(rows)], far)


def _wanted(slot: Slot, neighbours: list[Slot], reach: float) -> float:
    """Boxes line up with boxes, so that a path that goes around them does not bend them."""
    boxes = [it for it in neighbours if it.vertex is not None]
    guides = boxes if boxes and slot.vertex is not None else neighbours
    middle = statistics.fmean(it.x for it in guides) if guides else slot.x
    return max(-reach, min(middle, reach))


def _settle(rank: list[Slot], wanted: dict[Slot, float], gap: float, may_sort: bool) -> None:
    """The places nearest to those wanted at which nothing overlaps.

    Slots that would overlap are pooled into a block, which stands at the mean of their wishes.
    """
    if may_sort:
        rank.sort(key=wanted.__getitem__)
    distances = ((a.width + b.width) / 2 + gap for a, b in itertools.pairwise(rank))
    offsets = list(itertools.accumulate(distances, initial=0.0))
    blocks: list[tuple[float, float, int]] = []  # a start, its weight, and a number of slots
    for slot, offset in zip(rank, offsets, strict=True):
        start, weight, count = wanted[slot] - offset, _weight(slot), 1
        while blocks and blocks[-1][0] > start:
            earlier, its_weight, its_count = blocks.pop()
            start = (start * weight + earlier * its_weight) / (weight + its_weight)
            weight, count = weight + its_weight, count + its_count
        blocks.append((start, weight, count))
    starts = (start for start, _, count in blocks for _ in range(count))
    for slot, start, offset in zip(rank, starts, offsets, strict=True):
        slot.x = start + offset


def _weight(slot: Slot) -> float:
    return _LANE_WEIGHT if slot.vertex is None else 1

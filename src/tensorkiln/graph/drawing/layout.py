"""Layered (Sugiyama) layout: ranks, then the order and position within each, then edge routes.

An edge gets a dummy vertex in each rank that it crosses, shared by all the edges from its source.
Edges that would cross very many ranks are left out, so the work is linear in the graph's size.
A long graph is wrapped into columns, like a newspaper.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple, TypeAlias

MAX_SPAN = 16  # ranks

_MIN_WIDTH_LIMIT = 16  # any rank may hold this many vertices
_SORTING_SWEEPS = 3
_STRAIGHTENING_SWEEPS = 3
_DUMMY_WEIGHT = 0.001  # dummies give way to boxes
_GUTTER = 70
_SHORTEST_COLUMN = 600
_MIN_WRAP_GAIN = 1.3  # wrapping must show the graph this many times as large
_ARROW = "l-3-5h6z"


@dataclass(eq=False)
class Slot:
    """A place in a rank, with its centre at `x`. It is a dummy if `vertex` is None."""

    width: float = 0
    height: float = 0
    vertex: int | None = None
    x: float = 0
    above: list[Slot] = field(default_factory=list)
    below: list[Slot] = field(default_factory=list)

    def connect(self, lower: Slot) -> None:
        self.below.append(lower)
        lower.above.append(self)


Column: TypeAlias = list[list[Slot]]  # ranks, from the top


class Ranking(NamedTuple):
    """`long_edges` span more than `MAX_SPAN` ranks, and are not routed."""

    ranks: Column
    long_edges: list[tuple[int, int]]


def arrange(
    extents: Sequence[tuple[float, float]], edges: Iterable[tuple[int, int]], gap: float
) -> Ranking:
    """`extents` are the widths and heights of the vertices, in topological order."""
    readers: list[list[int]] = [[] for _ in extents]
    for source, target in edges:
        readers[source].append(target)
    ranking = _insert_dummies(extents, readers, _limit_width(_assign_ranks(readers), readers))
    widths = (sum(slot.width + gap for slot in rank) for rank in ranking.ranks)
    max_x = max(widths, default=0) / 2  # keeps a long graph from drifting to one side
    for sweep in range(_SORTING_SWEEPS + _STRAIGHTENING_SWEEPS):
        may_sort = sweep < _SORTING_SWEEPS
        for rank in reversed(ranking.ranks):
            _place_rank(rank, {it: _barycentre(it, it.below, max_x) for it in rank}, gap, may_sort)
        for rank in ranking.ranks:
            _place_rank(rank, {it: _barycentre(it, it.above, max_x) for it in rank}, gap, may_sort)
    return ranking


def _assign_ranks(readers: list[list[int]]) -> list[int]:
    """Longest-path ranks, after which vertices sink towards their readers if that shortens edges.

    An input that can follow its reader down does not hold it back. So a side branch sinks whole,
    and a vertex with no inputs always ends up just above its first reader.
    """
    ranks, inputs, anchors = ([0] * len(readers) for _ in range(3))
    for source, targets in enumerate(readers):
        follows = not inputs[source] or (len(targets) == 1 and not anchors[source])
        for target in targets:
            ranks[target] = max(ranks[target], ranks[source] + 1)
            inputs[target] += 1
            anchors[target] += not follows
    for source, targets in reversed(list(enumerate(readers))):
        # A leaf with no other input, such as an output, can follow too.
        inner = [it for it in targets if readers[it] or inputs[it] > 1]
        if inner and len(inner) >= anchors[source]:
            ranks[source] = min(ranks[target] for target in inner) - 1
    return ranks


def _limit_width(ranks: list[int], readers: list[list[int]]) -> list[int]:
    """A crowded rank spills into the next ones, or a wide graph would be drawn as a line."""
    limit = max(_MIN_WIDTH_LIMIT, math.isqrt(len(ranks)))
    ranks, counts = list(ranks), Counter[int]()
    for vertex, targets in enumerate(readers):
        while counts[ranks[vertex]] == limit:
            ranks[vertex] += 1
        counts[ranks[vertex]] += 1
        for target in targets:
            ranks[target] = max(ranks[target], ranks[vertex] + 1)
    # Sources rejoin the readers that were pushed down. Isolated vertices fill the emptiest ranks.
    for source in sorted(set(range(len(ranks))).difference(*readers)):
        counts[ranks[source]] -= 1
        if readers[source]:
            above = range(min(ranks[it] for it in readers[source]) - 1, -1, -1)
            ranks[source] = next(rank for rank in above if counts[rank] < limit)
        else:
            ranks[source] = min(counts, key=lambda rank: (counts[rank], rank))
        counts[ranks[source]] += 1
    return ranks


def _insert_dummies(
    extents: Sequence[tuple[float, float]], readers: list[list[int]], ranks: list[int]
) -> Ranking:
    slots = [Slot(*extent, vertex) for vertex, extent in enumerate(extents)]
    rows: dict[int, list[Slot]] = defaultdict(list)
    long_edges = []
    for source, targets in enumerate(readers):
        rows[ranks[source]].append(slots[source])
        chain = [slots[source]]
        for target in targets:
            span = ranks[target] - ranks[source]
            if span > MAX_SPAN:
                long_edges.append((source, target))
                continue
            while len(chain) < span:
                chain[-1].connect(dummy := Slot())
                rows[ranks[source] + len(chain)].append(dummy)
                chain.append(dummy)
            chain[span - 1].connect(slots[target])
    return Ranking([rows[rank] for rank in sorted(rows)], long_edges)


def _barycentre(slot: Slot, neighbours: list[Slot], max_x: float) -> float:
    """A box ignores dummies if it has boxes as neighbours, so passing edges do not deflect it."""
    boxes = [it for it in neighbours if it.vertex is not None]
    guides = boxes if boxes and slot.vertex is not None else neighbours
    middle = statistics.fmean(it.x for it in guides) if guides else slot.x
    return max(-max_x, min(middle, max_x))


def _place_rank(rank: list[Slot], wanted: dict[Slot, float], gap: float, may_sort: bool) -> None:
    """Move the slots as near to their wanted positions as they can get without overlapping.

    This is the pool-adjacent-violators algorithm: overlapping slots form a block at their mean.
    """
    if may_sort:
        rank.sort(key=wanted.__getitem__)
    distances = ((a.width + b.width) / 2 + gap for a, b in itertools.pairwise(rank))
    offsets = list(itertools.accumulate(distances, initial=0.0))
    blocks: list[tuple[float, float, int]] = []  # a start, its weight, and a number of slots
    for slot, offset in zip(rank, offsets, strict=True):
        weight = _DUMMY_WEIGHT if slot.vertex is None else 1
        start, count = wanted[slot] - offset, 1
        while blocks and blocks[-1][0] > start:
            earlier, its_weight, its_count = blocks.pop()
            start = (start * weight + earlier * its_weight) / (weight + its_weight)
            weight, count = weight + its_weight, count + its_count
        blocks.append((start, weight, count))
    starts = (start for start, _, count in blocks for _ in range(count))
    for slot, start, offset in zip(rank, starts, offsets, strict=True):
        slot.x = start + offset


@dataclass
class Layout:
    """`corners` has each vertex's top left corner, and the lists hold SVG path data.

    `turns` connect the bottom of each column to the top of the next.
    """

    width: float = 0
    height: float = 0
    corners: dict[int, tuple[float, float]] = field(default_factory=dict)
    wires: list[str] = field(default_factory=list)
    arrows: list[str] = field(default_factory=list)
    turns: list[str] = field(default_factory=list)


def lay_out(ranks: Column, gap: float, aspect: float | None) -> Layout:
    """Given an `aspect` ratio (width / height), the ranks are wrapped into columns to match it."""
    layout, columns = Layout(), _wrap(ranks, gap, aspect)
    foot: tuple[float, float] | None = None
    for column in columns:
        left, right = _horizontal_bounds(column)
        start = layout.width + (_GUTTER if foot else 0)
        top = 2 * gap if len(columns) > 1 else 0
        bottom = _place_column(layout, column, (start - left, top), gap)
        if foot:
            head = column[0][0].x + start - left
            layout.turns.append(
                f"M{_point(*foot)}v{gap}H{start - _GUTTER / 2:.0f}V0H{head:.0f}v{gap}"
            )
        foot = column[-1][0].x + start - left, bottom + gap
        layout.width, layout.height = start + right - left, max(layout.height, bottom + top)
    return layout


def _wrap(ranks: Column, gap: float, aspect: float | None) -> list[Column]:
    """Choose the number of columns at which a frame of this aspect shows the graph largest."""
    if aspect is None or not ranks:
        return [ranks] if ranks else []
    tops = list(itertools.accumulate((_height(rank) + gap for rank in ranks), initial=0.0))

    def cut(count: int) -> list[Column]:
        places = (top * count // tops[-1] for top in tops)
        groups = itertools.groupby(zip(places, ranks, strict=False), key=itemgetter(0))
        return [[rank for _, rank in group] for _, group in groups]

    def frame_height(columns: list[Column]) -> float:
        width = sum(right - left + _GUTTER for left, right in map(_horizontal_bounds, columns))
        height = max(sum(_height(rank) + gap for rank in column) for column in columns)
        cost = 1 if len(columns) == 1 else _MIN_WRAP_GAIN
        return cost * max(height, width / aspect, _SHORTEST_COLUMN)

    most = math.isqrt(math.ceil(tops[-1] * aspect / _GUTTER))
    return min(map(cut, range(1, most + 2)), key=frame_height)


def _place_column(layout: Layout, column: Column, origin: tuple[float, float], gap: float) -> float:
    """Returns the y of the bottom of the last rank."""
    shift, top = origin
    for rank in column:
        bottom = top + _height(rank)
        for slot in rank:
            x = slot.x + shift
            if slot.vertex is not None:
                layout.corners[slot.vertex] = x - slot.width / 2, top
                if slot.above:
                    layout.arrows.append(f"M{_point(x, top)}{_ARROW}")
            if slot.above and rank is column[0]:
                layout.wires.append(f"M{_point(x, top)}v-{gap}")
            ends = [it.x + shift for it in slot.below] if rank is not column[-1] else [x]
            for end in ends if slot.below else ():
                stem = f"M{_point(x, top + slot.height)}V{bottom:.0f}"
                layout.wires.append(stem + _curve(x, end, bottom, gap))
        top = bottom + gap
    return top - gap


def _curve(start: float, end: float, top: float, gap: float) -> str:
    if abs(end - start) < 1:
        return f"v{gap}"
    controls = f"{_point(start, top + gap * 0.6)} {_point(end, top + gap * 0.1)}"
    return f"C{controls} {_point(end, top + gap - 3)}v3"


def _horizontal_bounds(ranks: Column) -> tuple[float, float]:
    left = min(rank[0].x - rank[0].width / 2 for rank in ranks)
    return left, max(rank[-1].x + rank[-1].width / 2 for rank in ranks)


def _height(rank: list[Slot]) -> float:
    return max(slot.height for slot in rank)


def _point(x: float, y: float) -> str:
    return f"{x:.0f} {y:.0f}"

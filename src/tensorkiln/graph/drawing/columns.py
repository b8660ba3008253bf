"""From ranks to coordinates and wires. A long graph is cut into columns, as a newspaper is."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TypeAlias

from tensorkiln.graph.drawing.layout import Slot

_GUTTER = 70
_SHORTEST_COLUMN = 600
_WORTH_A_CUT = 1.3  # times as large as the graph is shown in one column
_ARROW = "l-3-5h6z"

Column: TypeAlias = list[list[Slot]]


@dataclass
class Sheet:
    """`corners` are the vertices' top left ones. The rest is data for SVG paths.

    `turns` lead from the foot of each column to the head of the next.
    """

    width: float = 0
    height: float = 0
    corners: dict[int, tuple[float, float]] = field(default_factory=dict)
    wires: list[str] = field(default_factory=list)
    arrows: list[str] = field(default_factory=list)
    turns: list[str] = field(default_factory=list)


def typeset(ranks: Column, gap: float, aspect: float | None) -> Sheet:
    """With an `aspect`, which is width over height, there are as many columns as come near it."""
    sheet, columns = Sheet(), _columns(ranks, gap, aspect)
    foot: tuple[float, float] | None = None
    for column in columns:
        left, right = _reach(column)
        start = sheet.width + (_GUTTER if foot else 0)
        top = 2 * gap if len(columns) > 1 else 0
        bottom = _set_column(sheet, column, (start - left, top), gap)
        if foot:
            head = column[0][0].x + start - left
            sheet.turns.append(
                f"M{_point(*foot)}v{gap}H{start - _GUTTER / 2:.0f}V0H{head:.0f}v{gap}"
            )
        foot = column[-1][0].x + start - left, bottom + gap
        sheet.width, sheet.height = start + right - left, max(sheet.height, bottom + top)
    return sheet


def _columns(ranks: Column, gap: float, aspect: float | None) -> list[Column]:
    """Of all the ways to cut, the one that a frame of this aspect shows largest."""
    if aspect is None or not ranks:
        return [ranks] if ranks else []
    tops = list(itertools.accumulate((_height(rank) + gap for rank in ranks), initial=0.0))

    def cut(count: int) -> list[Column]:
        places = (top * count // tops[-1] for top in tops)
        groups = itertools.groupby(zip(places, ranks, strict=False), key=itemgetter(0))
        return [[rank for _, rank in group] for _, group in groups]

    def frame_height(columns: list[Column]) -> float:
        width = sum(right - left + _GUTTER for left, right in map(_reach, columns))
        height = max(sum(_height(rank) + gap for rank in column) for column in columns)
        cost = 1 if len(columns) == 1 else _WORTH_A_CUT
        return cost * max(height, width / aspect, _SHORTEST_COLUMN)

    most = math.isqrt(math.ceil(tops[-1] * aspect / _GUTTER))
    return min(map(cut, range(1, most + 2)), key=frame_height)


def _set_column(sheet: Sheet, column: Column, origin: tuple[float, float], gap: float) -> float:
    """Gives the foot of its last rank."""
    shift, top = origin
    for rank in column:
        bottom = top + _height(rank)
        for slot in rank:
            x = slot.x + shift
            if slot.vertex is not None:
                sheet.corners[slot.vertex] = x - slot.width / 2, top
                if slot.above:
                    sheet.arrows.append(f"M{_point(x, top)}{_ARROW}")
            if slot.above and rank is column[0]:
                sheet.wires.append(f"M{_point(x, top)}v-{gap}")
            ends = [it.x + shift for it in slot.below] if rank is not column[-1] else [x]
            for end in ends if slot.below else ():
                stem = f"M{_point(x, top + slot.height)}V{bottom:.0f}"
                sheet.wires.append(stem + _bend(x, end, bottom, gap))
        top = bottom + gap
    return top - gap


def _bend(start: float, end: float, top: float, gap: float) -> str:
    if abs(end - start) < 1:
        return f"v{gap}"
    controls = f"{_point(start, top + gap * 0.6)} {_point(end, top + gap * 0.1)}"
    return f"C{controls} {_point(end, top + gap - 3)}v3"


def _reach(ranks: Column) -> tuple[float, float]:
    left = min(rank[0].x - rank[0].width / 2 for rank in ranks)
    return left, max(rank[-1].x + rank[-1].width / 2 for rank in ranks)


def _height(rank: list[Slot]) -> float:
    return max(slot.height for slot in rank)


def _point(x: float, y: float) -> str:
    return f"{x:.0f} {y:.0f}"

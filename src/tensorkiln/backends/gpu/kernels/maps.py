"""Map kernels: elementwise work, copies, pooling, and row kernels such as softmax and the norms.

In a row kernel, a *team* of work items strides through each row and reduces it in local memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.backends.gpu.commands import Command, Plan
from tensorkiln.backends.gpu.kernels.arithmetic import type_of
from tensorkiln.backends.gpu.kernels.formulas import combined, each_point, evaluate, reduced
from tensorkiln.backends.gpu.kernels.points import Point
from tensorkiln.backends.gpu.kernels.routine import Module, Routine
from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.schedule import indexing
from tensorkiln.schedule.formulas import (
    Formula,
    Reduce,
    dependencies,
    invariant_reductions,
    postorder,
)
from tensorkiln.schedule.indexing import stride_along
from tensorkiln.schedule.kernels import Map, loads_in

_ELEMENTS_PER_MEMBER = 8  # beyond this, a dense row gets a larger team
_SHORT_STRIDED_ROW = 64
_ROWS_PER_UNIT = 512  # this many keep a device busy even with one work item each
_ITEMS_PER_UNIT = 2048  # the most that a GPU keeps in flight

FAN_IN = 16  # of each level of a team's reduction tree; also the smallest team


def plan_map(module: Module, kernel: Map) -> Plan:
    parts = postorder([kernel.body])
    reductions = [part for part in parts if isinstance(part, Reduce)]
    nested = [
        indexing.trip_count(it.loops) for it in reductions if it.loops[-1:] != kernel.loops[-1:]
    ]
    work = indexing.trip_count(kernel.loops) * (len(parts) + sizes.total(nested))
    return Plan("rows" if reductions else "map", [write_map(module, kernel)], work)


def write_map(module: Module, kernel: Map, enabled: Size = 1) -> Command:
    """A row is one iteration of the outer loops. `enabled` is 1, or 0 to skip the kernel."""
    routine, body = Routine(module), kernel.body
    origin = Point(routine)
    if kernel.ordered:
        outer = tuple(loop for loop in kernel.loops if loop not in kernel.ordered)
    else:
        outer = kernel.loops[: _independent_loops(kernel.loops, body, origin)]
    inner = [loop for loop in kernel.loops if loop not in outer]
    reductions = invariant_reductions(body, outer, inner)
    members, interleaved = _choose_team(routine, reductions, outer, inner)
    rows = origin.index(indexing.trip_count(outer))
    if members == 1:
        row = routine.let("Index", "group * GROUP_SIZE + item", "row")
        with routine.block(f"if ({row} < {rows})"):
            for point in each_point(inner, body, origin.spread(row, outer)):
                evaluate(body, point)
    else:
        team = Team(origin, members, interleaved)
        # A team that has no row of its own still has to reach the barriers.
        start = origin.spread(routine.let("Index", f"least({team.number}, {rows} - 1)"), outer)
        for reduction in reductions:
            start.known[reduction] = team.reduce(reduction, start)
        with routine.block(f"if ({team.number} < {rows})"):
            for point in team.share(inner, body, start):
                evaluate(body, point)
    is_filled = sizes.minimum(indexing.trip_count(inner), 1)
    groups = sizes.ceildiv(indexing.trip_count(outer) * members, routine.group_size)
    return routine.command(groups * is_filled * enabled)


def _choose_team(
    routine: Routine, reductions: list[Reduce], outer: Sequence[Symbol], inner: Sequence[Symbol]
) -> tuple[Size, bool]:
    """How many work items share a row (a run-time size), and whether teams are interleaved."""
    if not reductions:
        return 1, False
    rows, units = indexing.trip_count(outer), routine.module.limits.units
    length = sizes.maximum(
        indexing.trip_count(inner), *(indexing.trip_count(it.loops) for it in reductions)
    )
    has_neighbours = bool(outer) and not sizes.at_most(rows, FAN_IN - 1)
    if has_neighbours and not inner and all(_is_strided(it, outer[-1]) for it in reductions):
        is_idle = exceeds(units * _ROWS_PER_UNIT, rows)
        return 1 + (FAN_IN - 1) * is_idle * exceeds(length, _SHORT_STRIDED_ROW), True
    if sizes.at_most(length, _ELEMENTS_PER_MEMBER + 1):  # a 3x3 window too
        return 1, False
    members: Size = FAN_IN
    for smaller in (FAN_IN, 4 * FAN_IN):
        larger = min(4 * smaller, routine.group_size)
        grows = exceeds(length, smaller * _ELEMENTS_PER_MEMBER)
        if not inner:  # no second pass needs the row in a cache, so a full device is enough
            grows *= exceeds(units * _ITEMS_PER_UNIT, rows * smaller)
        members += (larger - smaller) * grows
    return members, False


def _is_strided(reduction: Reduce, across: Symbol) -> bool:
    """Whether its elements lie nearer to those of the next row than to each other."""
    return _count_dense(reduction, across) >= _count_dense(reduction, reduction.loops[-1])


def _count_dense(formula: Formula, loop: Symbol) -> int:
    return sum(stride_along(load.offset, loop) == 1 for load in loads_in(formula))


def exceeds(size: Size, bound: Size) -> Size:
    """1 where `size > bound`, and else 0."""
    return sizes.is_negative(bound - size)


class Team:
    """A group holds one team or several. `number` counts them through the whole launch.

    Memory accesses should coalesce. So where a row is not dense,
    but the rows beside it are, the teams are `interleaved`.
    """

    def __init__(self, point: Point, size: Size, interleaved: bool) -> None:
        self._routine = routine = point.routine
        self._size = point.index(size)
        teams = routine.let("Index", f"GROUP_SIZE / {self._size}", "teams")
        if interleaved:
            place, member, self._step = f"item % {teams}", f"item / {teams}", teams
        else:
            place = f"item / {self._size}"
            member = f"item % {self._size}"
            self._step = "1"
        self._member = routine.let("Index", member, "member")
        self.number = routine.let("Index", f"group * {teams} + {place}", "team")

    def share(self, loops: Sequence[Symbol], body: Formula, point: Point) -> Iterator[Point]:
        """This member's iterations. Loops that share a reduction stay with one member.

        All members iterate equally often, or else PoCL 3 miscompiles the loops inside.
        """
        routine, split = self._routine, _independent_loops(loops, body, point)
        count = point.index(indexing.trip_count(loops[:split]))
        with routine.loop(0, count, self._size) as first:
            position = routine.let("Index", f"{first} + {self._member}", "p")
            with routine.block(f"if ({position} < {count})"):
                yield from each_point(loops[split:], body, point.spread(position, loops[:split]))

    def reduce(self, reduction: Reduce, point: Point) -> str:
        """Gives every member the result. All of the group's work items must reach this code.

        Each array is read between two barriers and written outside them, so the next
        reduction can use both again at once.
        """
        routine, type = self._routine, type_of(reduction.dtype)
        own = reduced(reduction, point, self.share(reduction.loops, reduction.operands[0], point))
        parts = routine.shared(type, f"parts_{type}", routine.group_size)
        pooled = routine.shared(type, f"pooled_{type}", routine.group_size)
        routine.write(f"{parts}[item] = {own};")
        routine.write("BARRIER;")
        with routine.block(f"if ({self._member} < {FAN_IN})"):
            total = self._gathered(reduction, parts, "item", self._size, FAN_IN)
            routine.write(f"{pooled}[item] = {total};")
        routine.write("BARRIER;")
        leader = f"item - {self._member} * {self._step}"
        return self._gathered(reduction, pooled, leader, f"least({self._size}, {FAN_IN})", 1)

    def _gathered(self, reduction: Reduce, array: str, first: str, stop: str, step: int) -> str:
        """Reduce the entries of work item `first` and of every `step`th member after it."""
        routine, type = self._routine, type_of(reduction.dtype)
        total = routine.let(type, f"{array}[{first}]")
        with routine.loop(step, stop, step) as later:
            entry = routine.let(type, f"{array}[{first} + {later} * {self._step}]")
            routine.write(f"{total} = {combined(reduction, total, entry)};")
        return total


def _independent_loops(loops: Sequence[Symbol], body: Formula, point: Point) -> int:
    """How many of the outer loops can run in parallel without computing a reduction twice."""
    count = len(loops)
    for part, symbols in dependencies([body]).items():
        if isinstance(part, Reduce) and part not in point.known:
            used = [number + 1 for number, loop in enumerate(loops) if loop in symbols]
            count = min(count, max(used, default=0))
    return count

"""Map kernels: elementwise work, copies, pooling, and row kernels such as softmax and the norms."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.gpu.commands import Command, Plan
from tensorkiln.backends.gpu.kernels.formulas import each_point, evaluate
from tensorkiln.backends.gpu.kernels.points import Point
from tensorkiln.backends.gpu.kernels.routine import Module, Routine
from tensorkiln.backends.gpu.kernels.teams import FAN_IN, Team, independent_loops
from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.schedule import indexing
from tensorkiln.schedule.formulas import Formula, Reduce, invariant_reductions, postorder
from tensorkiln.schedule.indexing import stride_along
from tensorkiln.schedule.kernels import Map, loads_in

_ELEMENTS_PER_MEMBER = 8  # beyond this, a dense row gets a larger team
_SHORT_STRIDED_ROW = 64
_ROWS_PER_UNIT = 512  # this many keep a device busy even with one work item each
_ITEMS_PER_UNIT = 2048  # the most that a GPU keeps in flight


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
        outer = kernel.loops[: independent_loops(kernel.loops, body, origin)]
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

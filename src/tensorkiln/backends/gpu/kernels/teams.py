"""Teams: work items that stride through one row together, and reduce in local memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.backends.gpu.kernels.arithmetic import type_of
from tensorkiln.backends.gpu.kernels.formulas import combined, each_point, reduced
from tensorkiln.backends.gpu.kernels.points import Point
from tensorkiln.graph import Size, Symbol
from tensorkiln.schedule import indexing
from tensorkiln.schedule.formulas import Formula, Reduce, dependencies

FAN_IN = 16  # of each level of a team's reduction tree; also the smallest team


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
        routine, split = self._routine, independent_loops(loops, body, point)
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


def independent_loops(loops: Sequence[Symbol], body: Formula, point: Point) -> int:
    """How many of the outer loops can run in parallel without computing a reduction twice."""
    count = len(loops)
    for part, symbols in dependencies([body]).items():
        if isinstance(part, Reduce) and part not in point.known:
            used = [number + 1 for number, loop in enumerate(loops) if loop in symbols]
            count = min(count, max(used, default=0))
    return count

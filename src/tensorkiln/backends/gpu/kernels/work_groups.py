"""Work items that share a row: they take its elements in turn, and pool their results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.backends.gpu.kernels.arithmetic import type_of
from tensorkiln.backends.gpu.kernels.formulas import combined, each_point, reduced
from tensorkiln.backends.gpu.kernels.points import Point
from tensorkiln.graph import Size, Symbol
from tensorkiln.schedule import indexing
from tensorkiln.schedule.formulas import Formula, Reduce, dependencies

FAN = 16  # the members that pool the others' results, and the size of the smallest team


class Team:
    """A group holds one team or several. `number` counts them through the whole launch.

    Neighbouring work items should touch neighbouring elements. So where a row is not dense,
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
        """This member's rounds. The loops that have a reduction in common stay with one member.

        All members go round equally often. Where they do not, PoCL 3 miscompiles the loops inside.
        """
        routine, split = self._routine, independent_loops(loops, body, point)
        count = point.index(indexing.trip_count(loops[:split]))
        with routine.loop(0, count, self._size) as first:
            position = routine.let("Index", f"{first} + {self._member}", "p")
            with routine.block(f"if ({position} < {count})"):
                yield from each_point(loops[split:], body, point.spread(position, loops[:split]))

    def reduce(self, reduction: Reduce, point: Point) -> str:
        """Gives every member the result. All of the group's work items must come here.

        Each array is read between two barriers and written outside them, so the next
        reduction can use both again at once.
        """
        routine, type = self._routine, type_of(reduction.dtype)
        own = reduced(reduction, point, self.share(reduction.loops, reduction.operands[0], point))
        parts = routine.shared(type, f"parts_{type}", routine.group_size)
        pooled = routine.shared(type, f"pooled_{type}", routine.group_size)
        routine.write(f"{parts}[item] = {own};")
        routine.write("BARRIER;")
        with routine.block(f"if ({self._member} < {FAN})"):
            total = self._gathered(reduction, parts, "item", self._size, FAN)
            routine.write(f"{pooled}[item] = {total};")
        routine.write("BARRIER;")
        leader = f"item - {self._member} * {self._step}"
        return self._gathered(reduction, pooled, leader, f"least({self._size}, {FAN})", 1)

    def _gathered(self, reduction: Reduce, array: str, first: str, stop: str, step: int) -> str:
        """What work item `first`, and every `step`th member after it, have put in an array."""
        routine, type = self._routine, type_of(reduction.dtype)
        total = routine.let(type, f"{array}[{first}]")
        with routine.loop(step, stop, step) as later:
            entry = routine.let(type, f"{array}[{first} + {later} * {self._step}]")
            routine.write(f"{total} = {combined(reduction, total, entry)};")
        return total


def independent_loops(loops: Sequence[Symbol], body: Formula, point: Point) -> int:
    """How many of the outer loops can be dealt out without working a reduction out twice."""
    count = len(loops)
    for part, symbols in dependencies([body]).items():
        if isinstance(part, Reduce) and part not in point.known:
            used = [number + 1 for number, loop in enumerate(loops) if loop in symbols]
            count = min(count, max(used, default=0))
    return count

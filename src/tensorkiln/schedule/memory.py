"""The memory plan: which buffers share a slot. Sizes and offsets are computed at run time."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from tensorkiln.graph import Size, sizes
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.steps import Jump, Schedule, Step

_TYPICAL_SIZE = 128  # stands for every symbol when slots are compared


@dataclass(eq=False)
class Slot:
    """Memory that buffers use in turn: part of the arena or, if it `grows`, a block of its own."""

    grows: bool
    sizes: dict[Size, None] = field(default_factory=dict)  # an ordered set, in bytes
    typical_bytes: int = 0


def lifetimes(schedule: Schedule) -> dict[Buffer, range]:
    """The live range of each written buffer, extended over any loop that it enters or leaves."""
    steps = schedule.steps
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for number, step in enumerate(steps):
        for buffer in step.writes:
            first.setdefault(buffer, number)
        last.update(dict.fromkeys([*step.reads, *step.writes], number))
    last.update(dict.fromkeys((it.buffer for it in schedule.outputs), len(steps)))
    enclosing: dict[int, list[range]] = defaultdict(list)
    for start, end in _loops(steps):
        for number in range(start, end + 1):
            enclosing[number].append(range(start, end + 1))
    spans = {}
    for buffer, start in first.items():
        end = last[buffer]
        left = [loop[0] for loop in enclosing[start] if end not in loop]
        entered = [loop[-1] for loop in enclosing[end] if start not in loop]
        spans[buffer] = range(min(left, default=start), max(entered, default=end) + 1)
    return spans


def _loops(steps: list[Step]) -> list[tuple[int, int]]:
    numbers = {step: number for number, step in enumerate(steps)}
    jumps = [(numbers[step.target], numbers[step]) for step in steps if isinstance(step, Jump)]
    return [(start, end) for start, end in jumps if start < end]


def plan_memory(schedule: Schedule, external: Collection[Buffer] = ()) -> dict[Buffer, Slot]:
    """A slot for each buffer that a step writes, except the `external` ones.

    A late output shares its slot with no other buffer, so that the host can give the block away.
    """
    live = {it: span for it, span in lifetimes(schedule).items() if it not in external}
    starting, ending = defaultdict(list), defaultdict(list)
    for buffer, span in live.items():
        starting[span[0]].append(buffer)
        ending[span[-1]].append(buffer)
    known, late = frozenset(schedule.input_symbols), schedule.late_outputs
    symbols = sizes.symbols_in(size for it in live for size in it.type.shape)
    typical = sizes.Substitution(dict.fromkeys(symbols, _TYPICAL_SIZE))
    slots: dict[Buffer, Slot] = {}
    occupants: dict[Slot, Buffer] = {}
    free = {grows: _FreeSlots() for grows in (False, True)}
    for number, step in enumerate(schedule.steps):
        for buffer in starting[number]:
            nbytes = buffer.type.nbytes
            (wanted,) = sizes.fixed([typical(nbytes)])
            # The sizes in a branch that is not taken may be anything.
            grows = step.depth > 0 or buffer not in step.writes
            grows |= not sizes.symbols_in([nbytes]) <= known
            dying = [slots[it] for it in step.may_overwrite if it in ending[number]]
            in_place = [slot for slot in dying if slot.grows == grows]
            if buffer in late:
                slot = Slot(grows)
            else:
                slot = in_place[0] if in_place else free[grows].take(wanted) or Slot(grows)
            slot.sizes[nbytes], slot.typical_bytes = None, max(slot.typical_bytes, wanted)
            slots[buffer], occupants[slot] = slot, buffer
        for slot in (slots[it] for it in ending[number] if occupants[slots[it]] is it):
            free[slot.grows].add(slot)
    return slots


class _FreeSlots:
    """By size. Of equal slots the one freed last comes first, as it may still be in cache."""

    def __init__(self) -> None:
        self._slots: list[Slot] = []

    def add(self, slot: Slot) -> None:
        self._slots.insert(self._first_to_hold(slot.typical_bytes), slot)

    def take(self, typical_bytes: int) -> Slot | None:
        """The best fit or, if all are too small, the largest."""
        if not self._slots:
            return None
        wanted = min(typical_bytes, self._slots[-1].typical_bytes)
        return self._slots.pop(self._first_to_hold(wanted))

    def _first_to_hold(self, typical_bytes: int) -> int:
        return bisect_left(self._slots, typical_bytes, key=lambda slot: slot.typical_bytes)

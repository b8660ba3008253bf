"""The memory plan: which buffers share a slot. Sizes and offsets are computed at run time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache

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

    def add(self, nbytes: Size) -> None:
        self.sizes[nbytes] = None
        self.typical_bytes = max(self.typical_bytes, _typical(nbytes))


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
    for start, end in _loops(steps):
        for buffer in first:
            if first[buffer] < start <= last[buffer] or first[buffer] <= end < last[buffer]:
                first[buffer], last[buffer] = min(first[buffer], start), max(last[buffer], end)
    return {buffer: range(first[buffer], last[buffer] + 1) for buffer in first}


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
    known, late = schedule.input_symbols.keys(), schedule.late_outputs
    slots: dict[Buffer, Slot] = {}
    occupants: dict[Slot, Buffer] = {}
    free: list[Slot] = []
    for number, step in enumerate(schedule.steps):
        for buffer in starting[number]:
            nbytes = buffer.type.nbytes
            # The sizes in a branch that is not taken may be anything.
            grows = step.depth > 0 or buffer not in step.writes
            grows |= not sizes.symbols_in([nbytes]) <= known
            dying = [slots[it] for it in step.may_overwrite if it in ending[number]]
            in_place = [slot for slot in dying if slot.grows == grows]
            if buffer in late:
                slot = Slot(grows)
            else:
                slot = in_place[0] if in_place else _best_fit(free, nbytes, grows)
            slot.add(nbytes)
            slots[buffer], occupants[slot] = slot, buffer
        free += [slots[it] for it in ending[number] if occupants[slots[it]] is it]
    return slots


def _best_fit(free: list[Slot], nbytes: Size, grows: bool) -> Slot:
    """Of equally good slots, the one freed last, which may still be in cache."""

    def misfit(slot: Slot) -> tuple[bool, int]:
        spare = slot.typical_bytes - _typical(nbytes)
        return spare < 0, abs(spare)

    slot = min((it for it in reversed(free) if it.grows == grows), key=misfit, default=None)
    if slot is None:
        return Slot(grows)
    free.remove(slot)
    return slot


@lru_cache(maxsize=1024)
def _typical(nbytes: Size) -> int:
    return sizes.evaluate(nbytes, dict.fromkeys(sizes.symbols_in([nbytes]), _TYPICAL_SIZE))

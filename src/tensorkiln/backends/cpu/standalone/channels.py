"""Looping over the channels of a pixel, a few vectors at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln.backends.cpu.llvm import Operand, Type, Val
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.standalone.pointers import Pointer, first_lanes, lanes_of
from tensorkiln.graph import Size, sizes

MAX_VECTORS = 4


class Chunk(NamedTuple):
    """The channels that are processed together. Offsets are those of a pixel's first channel."""

    first: Val
    lanes: int
    mask: Val | None

    def load(self, data: Pointer, offset: Val) -> Val:
        return (data + self.first).load(offset, self.lanes, self.mask)

    def store(self, data: Pointer, offset: Val, value: Val) -> None:
        (data + self.first).store(offset, value, self.mask)


class Channels:
    """A chunk is narrowed where that leaves fewer lanes idle."""

    def __init__(self, routine: Routine, count: Size, element: Type, vectors: int = MAX_VECTORS):
        self._f, self.count = routine.f, routine.size(count)
        full = lanes_of(routine.f, element)
        lanes = vectors * full
        while isinstance(count, int) and -count % lanes >= min(full, max(lanes // 2, 1)):
            lanes //= 2
        self.lanes, self.chunks = lanes, sizes.ceildiv(count, lanes)
        self.zeros = self._f.constant(element.times(lanes), 0)
        self._has_tail, self._all = count % lanes != 0, routine.size(self.chunks)

    def loop(self, first: Operand = 0, last: Operand | None = None) -> Iterator[Chunk]:
        with self._f.loop(first, self._all if last is None else last) as number:
            start = number * self.lanes
            mask = first_lanes(self.count - start, self.lanes) if self._has_tail else None
            yield Chunk(start, self.lanes, mask)

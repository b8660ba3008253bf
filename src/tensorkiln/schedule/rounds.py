"""The kind of kernel that runs several rounds of a loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.graph import Size, Symbol
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.kernels import Kernel, Map
from tensorkiln.schedule.steps import Read, Step, Transfer


class Skip(NamedTuple):
    """Goes on at a later stage, unless `margin` is negative."""

    margin: Size
    target: int


@dataclass(eq=False)
class Rounds(Kernel):
    """Rounds of a small loop: until the stages have read 0 into `going`, or `limit` are done.

    After each, it appends every item to the block that is paired with it. `status` gets `going`,
    and the number of rounds. The temporaries get no slot in the memory plan.
    """

    stages: list[Map | Transfer | Read | Skip]
    state: list[Buffer]
    items: list[tuple[Buffer, Buffer]]
    going: Symbol
    limit: int
    status: Buffer

    @property
    def temporaries(self) -> list[Buffer]:
        written = (buffer for it in self.stages if isinstance(it, Step) for buffer in it.writes)
        return [it for it in dict.fromkeys(written) if it not in self.state]

    @property
    def reads(self) -> list[Buffer]:
        read = [buffer for it in self.stages if isinstance(it, Step) for buffer in it.reads]
        temporaries = set(self.temporaries)
        return [it for it in (*self.state, *read) if it not in temporaries]

    @property
    def writes(self) -> list[Buffer]:
        return [*self.state, *(block for _, block in self.items), self.status]

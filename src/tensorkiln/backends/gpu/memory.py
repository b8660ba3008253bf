"""The device memory of one run in flight, and the launches that are bound to it."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from tensorkiln.backends.gpu.drivers.base import Work
from tensorkiln.backends.gpu.program import OFFSET_BITS, Launch, LoadedProgram
from tensorkiln.tensor.devices import Place

_MAX_UNTRIMMED = 2**16  # bytes


class _PreparedCall(NamedTuple):
    arguments: list[int]
    launches: list[Launch]


class FrameMemory:
    """Each block is keyed by a register. The frame owns it, unless it came through `attach`.

    Setting a kernel's arguments costs more than launching it, so that is done again only when
    a size or a block has changed.
    """

    def __init__(self, program: LoadedProgram, registers: list[int]) -> None:
        self._program, self._gpu, self._registers = program, program.gpu, registers
        self._places: dict[int, Place] = {}
        self._capacities: dict[int, int] = {}
        self._needed: dict[int, int] = {}  # the most that was asked of each since the last trim
        self._calls: dict[int, _PreparedCall] = {}  # by the word after the CALL, as is `_works`
        self._works: dict[int, list[Work]] = {}
        self._users: dict[int, set[int]] = defaultdict(set)  # the CALLs that use each register
        self._places[0] = self._gpu.allocate(0)  # for empty buffers, whose address is 0
        for register, place in program.weights.items():
            self.attach(register, place)

    @property
    def nbytes(self) -> int:
        return sum(self._capacities.values())

    def trim(self) -> None:
        """Free the large blocks of which less than half was needed since the last trim."""
        for register, capacity in list(self._capacities.items()):
            if capacity > max(2 * self._needed.get(register, 0), _MAX_UNTRIMMED):
                self._drop(register)
                self.reserve(register, 0)  # a register may still point into it
        self._needed.clear()

    def locate(self, address: int) -> Place:
        register, offset = divmod(address, 1 << OFFSET_BITS)
        block, start = self._places[register]
        return Place(block, start + offset)

    def attach(self, register: int, place: Place) -> None:
        self._drop(register)
        self._places[register], self._registers[register] = place, register << OFFSET_BITS

    def reserve(self, register: int, nbytes: int, keep: bool = False) -> Place:
        """A block of at least this size. The register's present block is reused if it fits."""
        capacity = self._capacities.get(register)
        self._needed[register] = max(nbytes, self._needed.get(register, 0))
        if capacity is None or capacity < nbytes:
            old = self._places.get(register) if keep else None
            self._drop(register)  # before the device has to find room for both
            self.attach(register, self._gpu.allocate(nbytes))
            self._capacities[register] = nbytes
            if old and capacity:
                self._gpu.copy(self._places[register], old, capacity)
        self._registers[register] = register << OFFSET_BITS
        return self._places[register]

    def detach(self, register: int) -> None:
        """Forget a block, unless the frame owns it."""
        if register not in self._capacities:
            self._drop(register)

    def works(self, word: int, kernel: int, arguments: list[int]) -> list[Work]:
        call = self._calls.get(word)
        if call is None or call.arguments != arguments:
            call = self._prepare(word, kernel, arguments)
        if word not in self._works:
            self._works[word] = [
                launcher(list(map(self.locate, addresses))) for launcher, addresses in call.launches
            ]
        return self._works[word]

    def _prepare(self, word: int, kernel: int, arguments: list[int]) -> _PreparedCall:
        call = _PreparedCall(arguments, list(self._program.launches(kernel, arguments)))
        for launch in call.launches:
            for address in launch.addresses:
                self._users[address >> OFFSET_BITS].add(word)
        self._works.pop(word, None)
        self._calls[word] = call
        return call

    def _drop(self, register: int) -> None:
        for word in self._users[register]:
            self._works.pop(word, None)
        self._capacities.pop(register, None)
        self._places.pop(register, None)

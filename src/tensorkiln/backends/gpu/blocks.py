"""The device memory of one run in flight, and the launches that are bound to it."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from tensorkiln.backends.gpu.code import OFFSET_BITS
from tensorkiln.backends.gpu.device_program import Launch, Loaded
from tensorkiln.backends.gpu.drivers.base import Work
from tensorkiln.tensor.devices import Place

_LARGEST_KEPT = 2**16  # bytes


class _Call(NamedTuple):
    arguments: list[int]
    launches: list[Launch]


class Blocks:
    """Each block belongs to a register, and to this frame alone unless it is only `held`.

    Setting a kernel's arguments costs more than launching it, so that is done again only when
    a size or a block has changed.
    """

    def __init__(self, loaded: Loaded, registers: list[int]) -> None:
        self._loaded, self._gpu, self._registers = loaded, loaded.gpu, registers
        self._places: dict[int, Place] = {}
        self._capacities: dict[int, int] = {}
        self._needed: dict[int, int] = {}  # the most that was asked of each since the last trim
        self._calls: dict[int, _Call] = {}  # by the word that follows the CALL, as are its works
        self._works: dict[int, list[Work]] = {}
        self._users: dict[int, set[int]] = defaultdict(set)  # for each register
        self._places[0] = self._gpu.allocate(0)  # where an empty buffer's address of 0 leads
        for register, place in loaded.weights.items():
            self.hold(register, place)

    @property
    def nbytes(self) -> int:
        return sum(self._capacities.values())

    def trim(self) -> None:
        """Free the large blocks of which less than half was needed since the last trim."""
        for register, capacity in list(self._capacities.items()):
            if capacity > max(2 * self._needed.get(register, 0), _LARGEST_KEPT):
                self._drop(register)
                self.reserve(register, 0)  # an address may still lead to it
        self._needed.clear()

    def locate(self, address: int) -> Place:
        register, offset = divmod(address, 1 << OFFSET_BITS)
        block, start = self._places[register]
        return Place(block, start + offset)

    def hold(self, register: int, place: Place) -> None:
        self._drop(register)
        self._places[register], self._registers[register] = place, register << OFFSET_BITS

    def reserve(self, register: int, nbytes: int, keep: bool = False) -> Place:
        """A block of at least this size, which is the one there already if that will do."""
        capacity = self._capacities.get(register)
        self._needed[register] = max(nbytes, self._needed.get(register, 0))
        if capacity is None or capacity < nbytes:
            old = self._places.get(register) if keep else None
            self._drop(register)  # before the device has to find room for both
            self.hold(register, self._gpu.allocate(nbytes))
            self._capacities[register] = nbytes
            if old and capacity:
                self._gpu.copy(self._places[register], old, capacity)
        self._registers[register] = register << OFFSET_BITS
        return self._places[register]

    def release(self, register: int) -> None:
        """Let go of a block that is only held."""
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

    def _prepare(self, word: int, kernel: int, arguments: list[int]) -> _Call:
        call = _Call(arguments, list(self._loaded.launches(kernel, arguments)))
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

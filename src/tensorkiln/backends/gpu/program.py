"""A program compiled for a GPU: as plain data, and loaded onto its device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from tensorkiln.backends.gpu.commands import Action, LibraryProduct
from tensorkiln.backends.gpu.drivers.base import Gpu, Launcher
from tensorkiln.graph import Origin
from tensorkiln.graph.draws import Streams
from tensorkiln.operators.evaluator import Evaluator
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.explanation import Step
from tensorkiln.runtime.instructions import HEADER_WORDS, Opcode

# OpenCL buffers have no addresses to do arithmetic on. So an address in a register is a pair: the
# register that owns the block in its high bits, and an offset in these low bits.
OFFSET_BITS = 48
NARROW_REACH = 2**30  # leaves 32-bit indices room to step past the end of a loop


class CommandLayout(NamedTuple):
    """How a command is passed in a CALL: its groups and reach, so many buffers, so many sizes."""

    action: Action
    buffers: int
    sizes: int


class DeviceCode(NamedTuple):
    """`commands` has the commands for each name in the executable's `kernels`."""

    executable: Executable
    commands: dict[str, tuple[CommandLayout, ...]]
    source: str
    lookups: tuple[Origin, ...]
    steps: tuple[Step, ...]


class Instruction(NamedTuple):
    opcode: Opcode
    operands: tuple[int, ...]
    following: int  # the next instruction's word


class Launch(NamedTuple):
    launcher: Launcher
    addresses: list[int]  # of its buffers


class LoadedProgram:
    """What all the runs of a program share: compiled kernels, weights and decoded bytecode."""

    def __init__(self, gpu: Gpu, code: DeviceCode, seed: int | None) -> None:
        self.gpu, self.code, self.evaluator = gpu, code, Evaluator()
        self.streams = Streams(seed)
        self.instructions = dict(_decoded(code.executable.code.tolist()))
        self.weights = {}
        for register, array in code.executable.weights.items():
            self.weights[register] = gpu.allocate(array.nbytes)
            gpu.upload(self.weights[register], array)
        self._narrow = gpu.compile(code.source, wide=False) if code.source else None

    @cached_property
    def _wide(self) -> Any:
        return self.gpu.compile(self.code.source, wide=True)

    def launches(self, kernel: int, arguments: Sequence[int]) -> Iterator[Launch]:
        """The launches of one CALL, given the kernel's register and the values of its arguments."""
        values = iter(arguments)
        for command in self.code.commands[self.code.executable.kernels[kernel]]:
            groups, reach = next(values), next(values)
            addresses = [next(values) for _ in range(command.buffers)]
            numbers = [min(max(next(values), -(2**63)), 2**63 - 1) for _ in range(command.sizes)]
            if groups > 0:
                yield Launch(self._launcher(command.action, groups, reach, numbers), addresses)

    def _launcher(self, action: Action, groups: int, reach: int, numbers: list[int]) -> Launcher:
        if isinstance(action, str):
            module = self._narrow if reach < NARROW_REACH else self._wide
            return self.gpu.launcher(module, action, groups, numbers)
        if isinstance(action, LibraryProduct):
            return self.gpu.product_launcher(action, numbers)
        return lambda places: partial(action, self.gpu, places, numbers)


def _decoded(words: list[int]) -> Iterator[tuple[int, Instruction]]:
    word = 0
    while word < len(words):
        following = word + words[word + 1]
        operands = tuple(words[word + HEADER_WORDS : following])
        yield word, Instruction(Opcode(words[word]), operands, following)
        word = following

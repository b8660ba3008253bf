"""What all the runs of a program share on its device: kernels, weights and instructions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from tensorkiln.backends.gpu.code import DeviceCode
from tensorkiln.backends.gpu.commands import Action, LibraryProduct
from tensorkiln.backends.gpu.drivers.base import Gpu, Launcher
from tensorkiln.operators.evaluator import Evaluator
from tensorkiln.runtime.instructions import HEADER_WORDS, Opcode

NARROW_REACH = 2**30  # leaves 32-bit indices room to step past the end of a loop


class Instruction(NamedTuple):
    opcode: Opcode
    operands: tuple[int, ...]
    following: int  # word


class Launch(NamedTuple):
    launcher: Launcher
    addresses: list[int]  # of its buffers


class Loaded:
    def __init__(self, gpu: Gpu, code: DeviceCode, seed: int | None) -> None:
        self.gpu, self.code, self.evaluator = gpu, code, Evaluator(seed)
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
        """Those of one CALL, given the kernel's register and the values of the others."""
        values = iter(arguments)
        for part in self.code.parts[self.code.executable.kernels[kernel]]:
            groups, reach = next(values), next(values)
            addresses = [next(values) for _ in range(part.buffers)]
            numbers = [min(max(next(values), -(2**63)), 2**63 - 1) for _ in range(part.sizes)]
            if groups > 0:
                yield Launch(self._launcher(part.action, groups, reach, numbers), addresses)

    def _launcher(self, action: Action, groups: int, reach: int, numbers: list[int]) -> Launcher:
        if isinstance(action, str):
            module = self._narrow if reach < NARROW_REACH else self._wide
            return self.gpu.launcher(module, action, groups, numbers)
        if isinstance(action, LibraryProduct):
            return self.gpu.product_launcher(action, numbers)
        return lambda places: partial(action.run, self.gpu, places, numbers)


def _decoded(words: list[int]) -> Iterator[tuple[int, Instruction]]:
    word = 0
    while word < len(words):
        following = word + words[word + 1]
        operands = tuple(words[word + HEADER_WORDS : following])
        yield word, Instruction(Opcode(words[word]), operands, following)
        word = following

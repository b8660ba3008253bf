"""Kernels that Python calls one at a time, outside any program. They run on the same pool."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.interpreter import interpreter_code
from tensorkiln.backends.cpu.llvm import I64, PTR, Function, Module, Type, Val, part_of
from tensorkiln.backends.cpu.system import link
from tensorkiln.backends.cpu.system.toolchain import object_code
from tensorkiln.backends.cpu.target import chosen_target, with_cpu_name
from tensorkiln.backends.cpu.threadpool.layout import MAX_THREADS
from tensorkiln.backends.cpu.threadpool.workers import shared_interpreter
from tensorkiln.runtime.instructions import HEADER_WORDS, Opcode, Register, Stop
from tensorkiln.runtime.target import Target
from tensorkiln.tensor.dtypes import Array

_KERNELS_KEPT = 256
_NEVER_CANCELLED = np.zeros(1, np.int64)


class Task:
    """The function that does one of a kernel's tasks. Its arguments go by name."""

    def __init__(self, module: Module) -> None:
        self.f = Function(module, [PTR, PTR, I64, I64])
        _, self._operands, self.number, _ = self.f.parameters
        self.arguments: dict[str, Val] = {}

    def array(self, name: str) -> Val:
        return self._argument(name, PTR)

    def integer(self, name: str) -> Val:
        return self._argument(name, I64)

    def own_part(self) -> tuple[Val, Val]:
        """This task's part of `range(count)`, where `count` is an argument."""
        return part_of(self.number, self.integer("count"), self.integer("tasks"))

    def _argument(self, name: str, type: Type) -> Val:
        if name not in self.arguments:
            with self.f.at_entry():
                address = self._operands.offset(I64, len(self.arguments))
                self.arguments[name] = self.f.load(type, address)
        return self.arguments[name]


class Job(NamedTuple):
    """`cycles` is a guess at the work of all the tasks. Little work is not shared out."""

    tasks: int
    cycles: int
    threads: int


class StandaloneKernel:
    def __init__(self, target: Target, write: Callable[[Task], None]) -> None:
        module = Module(target)
        task = Task(module)
        write(task)
        self._parameters = tuple(task.arguments)
        module.define(task.f, "kernel")
        self._library = link(object_code(module), ["kernel"])
        self._driver = shared_interpreter(interpreter_code(target))

    def __call__(self, job: Job, **arguments: Array | int) -> None:
        """The caller answers for it that the arrays are dense, and as large as the kernel needs."""
        arguments["tasks"] = job.tasks
        threads = min(job.threads, MAX_THREADS)
        registers = np.zeros(len(Register) + 3, np.int64)
        registers[Register.THREADS], registers[Register.ALLOWANCE] = threads, 2**62
        registers[Register.CANCELLATION] = _NEVER_CANCELLED.ctypes.data
        registers[-3:] = self._library["kernel"], job.tasks, job.cycles
        operands = [*range(len(Register), len(registers))]
        operands += [_word(arguments[name]) for name in self._parameters]
        code = np.array([*_instruction(Opcode.CALL, operands), *_instruction(Opcode.YIELD, [0])])
        while (stop := self._driver.resume(registers.ctypes, code.ctypes)) < 0:
            if stop == Stop.WAKE_WORKERS:
                registers[Register.MISSING_THREADS] = self._driver.wake_workers(threads)


def compiled_kernel(write: Callable[..., None], *constants: Hashable) -> StandaloneKernel:
    """The kernel that `write(task, *constants)` writes. It is compiled when it is first wanted."""
    return _compiled_kernel(chosen_target(), write, constants)


@lru_cache(_KERNELS_KEPT)
def _compiled_kernel(
    target: Target, write: Callable[..., None], constants: tuple[Hashable, ...]
) -> StandaloneKernel:
    return StandaloneKernel(with_cpu_name(target), lambda task: write(task, *constants))


def _instruction(opcode: Opcode, operands: list[int]) -> list[int]:
    return [opcode, HEADER_WORDS + len(operands), *operands]


def _word(argument: Array | int) -> int:
    return argument.ctypes.data if isinstance(argument, np.ndarray) else argument

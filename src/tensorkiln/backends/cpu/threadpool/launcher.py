"""Standalone kernels, which Python calls one at a time, on the same pool as programs."""

from __future__ import annotations

import ctypes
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
from tensorkiln.runtime.cancellation import NEVER
from tensorkiln.runtime.instructions import HEADER_WORDS, Opcode, Register, Stop
from tensorkiln.runtime.target import Target
from tensorkiln.tensor.dtypes import Array

_CACHED_KERNELS = 256


class Task:
    """Builds the function that runs one task of a kernel. Its arguments are passed by name."""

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
    """`cycles` estimates the work of all the tasks. A small job runs on one thread."""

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
        self._interpreter = shared_interpreter(interpreter_code(target))

    def __call__(self, job: Job, **arguments: Array | int) -> None:
        """The caller must make sure that the arrays are dense, and large enough for the kernel."""
        arguments["tasks"] = job.tasks
        threads = min(job.threads, MAX_THREADS)
        registers = np.zeros(len(Register) + 3, np.int64)
        registers[Register.THREADS], registers[Register.TIME_SLICE] = threads, 2**62
        registers[Register.CANCELLATION] = NEVER.address
        registers[-3:] = self._library["kernel"], job.tasks, job.cycles
        operands = [*range(len(Register), len(registers))]
        operands += [_word(arguments[name]) for name in self._parameters]
        code = np.array(
            [*_instruction(Opcode.CALL, operands), *_instruction(Opcode.YIELD, [Stop.DONE])]
        )
        resume, pool = self._interpreter
        registers[Register.CODE], registers[Register.POOL] = code.ctypes.data, pool.address
        while (stop := resume(ctypes.c_void_p(registers.ctypes.data))) != Stop.DONE:
            if stop == Stop.WAKE_WORKERS:
                registers[Register.MISSING_THREADS] = pool.wake(threads)


def compiled_kernel(write: Callable[..., None], *constants: Hashable) -> StandaloneKernel:
    """The kernel that `write(task, *constants)` generates, compiled on first use."""
    return _compiled_kernel(chosen_target(), write, constants)


@lru_cache(_CACHED_KERNELS)
def _compiled_kernel(
    target: Target, write: Callable[..., None], constants: tuple[Hashable, ...]
) -> StandaloneKernel:
    return StandaloneKernel(with_cpu_name(target), lambda task: write(task, *constants))


def _instruction(opcode: Opcode, operands: list[int]) -> list[int]:
    return [opcode, HEADER_WORDS + len(operands), *operands]


def _word(argument: Array | int) -> int:
    return argument.ctypes.data if isinstance(argument, np.ndarray) else argument

"""A compiled program, linked into this process."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from tensorkiln.backends.cpu.llvm.linking import Library
from tensorkiln.backends.cpu.native.sharing import MAX_THREADS
from tensorkiln.backends.cpu.native.workers import shared_driver
from tensorkiln.backends.cpu.target import Target
from tensorkiln.errors import UnsupportedError
from tensorkiln.operators.evaluator import Evaluator
from tensorkiln.runtime.cores import usable_cores
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.explanation import Explanation
from tensorkiln.runtime.frames import Frame
from tensorkiln.runtime.instructions import Register
from tensorkiln.runtime.protocol import Options
from tensorkiln.runtime.storage import WeightStore
from tensorkiln.tensor.dtypes import Array


class NativeRunner:
    def __init__(self, executable: Executable, code: bytes, target: Target, options: Options):
        if not target.runs_here():
            raise UnsupportedError(f"this program was compiled for {target}; compile it again here")
        self._executable, self._code, self._target, self._options = (
            executable,
            code,
            target,
            options,
        )
        self._library = Library([code], executable.kernels.values()) if executable.kernels else None
        self._evaluator = Evaluator(options.seed)
        self._registers = registers = executable.registers.copy()
        registers[Register.THREADS] = min(options.threads or usable_cores(), MAX_THREADS)
        for register, name in executable.kernels.items():
            assert self._library is not None
            registers[register] = self._library[name]
        for register, array in executable.weights.items():
            registers[register] = array.ctypes.data
        self._idle = [self._new_frame()]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self._new_frame()
        try:
            return frame.run(inputs)
        finally:
            self._idle.append(frame)

    def explain(self) -> Explanation:
        executable = self._executable
        weight_bytes = sum(array.nbytes for array in executable.weights.values())
        arena_bytes = next((frame.arena_bytes for frame in self._idle[-1:]), None)
        return Explanation("cpu", str(self._target), executable.steps, weight_bytes, arena_bytes)

    def _new_frame(self) -> Frame:
        return Frame(self._executable, self._registers, shared_driver(), self._evaluator)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._executable, self._code, self._target, self._options)


def _unpickled(
    executable: Executable, code: bytes, target: Target, options: Options
) -> NativeRunner:
    store = WeightStore()
    weights = {register: store.copy(array) for register, array in executable.weights.items()}
    return NativeRunner(dataclasses.replace(executable, weights=weights), code, target, options)

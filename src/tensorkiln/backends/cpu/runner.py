"""A compiled program, linked into this process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensorkiln.backends.cpu.host import AliasingFrame, CpuFrame, StringFrame
from tensorkiln.backends.cpu.system import link
from tensorkiln.backends.cpu.target import runs_here
from tensorkiln.backends.cpu.threadpool.layout import MAX_THREADS
from tensorkiln.backends.cpu.threadpool.workers import shared_interpreter
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph.draws import Streams
from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.runtime.executable import Executable, MachineCode, NumpyCall
from tensorkiln.runtime.explanation import Explanation
from tensorkiln.runtime.frame_pool import FramePool
from tensorkiln.runtime.instructions import Register
from tensorkiln.runtime.protocol import Destinations, Options
from tensorkiln.runtime.threads import useful_threads
from tensorkiln.tensor.dtypes import Array

if TYPE_CHECKING:
    from tensorkiln.operators.evaluator import Evaluator


class NativeRunner:
    """Code that this processor cannot run is not linked. It can still be explained and saved."""

    def __init__(self, code: MachineCode, options: Options) -> None:
        self.code, self._options = code, options
        self.threads = min(useful_threads(options.threads), MAX_THREADS)
        self._evaluator, self._streams = _evaluator_for(code.executable), Streams(options.seed)
        self._registers = code.executable.registers.copy()
        self._frames = FramePool[CpuFrame]()
        if runs_here(code.target):
            self._link()
            self._frames.put_back(self._new_frame())

    def _link(self) -> None:
        executable, registers = self.code.executable, self._registers
        registers[Register.THREADS] = self.threads
        for register, array in executable.weights.items():
            registers[register] = array.ctypes.data
        if executable.kernels:
            self._library = link(self.code.kernels, executable.kernels.values())
            for register, name in executable.kernels.items():
                registers[register] = self._library[name]

    def run(
        self,
        inputs: Sequence[Array],
        cancellation: Cancellation = NEVER,
        into: Destinations = (),
        wanted: frozenset[int] | None = None,
    ) -> list[Array]:
        """If only the outputs of these numbers are `wanted`, the others' arrays hold anything."""
        frame = self._frames.take() or self._new_frame()
        if wanted is not frame.wanted:
            frame.select(wanted)
        results = frame.run(inputs, cancellation, into)
        self._frames.put_back(frame)
        return results

    def explain(self) -> Explanation:
        return self.code.explain(self._frames.arena_bytes)

    def _new_frame(self) -> CpuFrame:
        executable, _, interpreter, target = self.code
        if not runs_here(target):
            raise UnsupportedError(f"this program was compiled for {target}; compile it again here")
        kind = AliasingFrame if executable.aliases else CpuFrame
        kind = kind if executable.strings is None else StringFrame
        linked = self._registers, shared_interpreter(interpreter)
        return kind(executable, *linked, self._evaluator, self._streams)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.code, self._options)


def _evaluator_for(executable: Executable) -> Evaluator | None:
    """None unless a step runs in NumPy, since the operators are slow to import."""
    if not any(isinstance(request, NumpyCall) for request in executable.requests):
        return None
    from tensorkiln.operators.evaluator import Evaluator

    return Evaluator()


def _unpickled(code: MachineCode, options: Options) -> NativeRunner:
    """Pickling loses the weights' alignment, so they are copied."""
    return NativeRunner(code.with_copied_weights(), options)

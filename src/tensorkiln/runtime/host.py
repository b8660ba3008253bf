"""The host interface: everything that a running program needs from the process around it.

Kernels, the interpreter and the thread pool see only int64 registers, which hold plain addresses
and sizes. They never allocate, raise, start a thread or call back. The interpreter returns to its
*host* instead, which does what is asked and resumes it. The native entry points are:

    int64_t tensorkiln_resume(int64_t *registers);
    void tensorkiln_work(int64_t *pool, int64_t thread);  // returns after a spell with no task

To run an `Executable`, a host:

1. Copies `registers`, and stores the addresses of `kernels` and `weights` in the copy. It also sets
   CODE, POOL, THREADS, TIME_SLICE and CANCELLATION. It may clear the `switches` of outputs that it
   does not want.
2. If the inputs' shapes are new, stores `free_sizes` and executes the prologue, from word 0. That
   checks the shapes, lays out the arena and computes the shapes of the preallocated outputs.
3. Stores the addresses of dense inputs and outputs in `arguments`, and executes from `body`.
4. Takes out the outputs that were neither preallocated nor among the `aliases`. Those are in their
   inputs' memory. If the host clears OVERWRITING first, a failure with it still 0 left them intact.

Only a Python host has strings: it gives the program handles for them (`runtime.string_table`).

To execute, it sets NEXT and resumes the interpreter until that returns DONE. For other results:

| Result         | The host                                                                     |
|----------------|------------------------------------------------------------------------------|
| PAUSE          | Fails if the run is cancelled. Python also gets to handle signals            |
| WAKE_WORKERS   | Marks workers 1 to THREADS - 1 awake, and has each call `tensorkiln_work`.   |
|                | It stores in MISSING_THREADS how many it could not start                     |
| FAULT          | Fails with FAULT_INDEX, FAULT_SIZE and node `index_checks[NEXT][FAULT - 1]`  |
| `GuardFailure` | Fails with the request's message                                             |
| `Allocation`   | Provides the memory, aligned to 64 bytes                                     |
| `KeyRequest`   | Stores 64 random bits                                                        |
| `NumpyCall`    | Runs the operator. Only a Python host can                                    |

To fail is simply not to resume: no worker is using the run's memory when the interpreter returns.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence

from tensorkiln.graph.draws import Streams
from tensorkiln.runtime.cancellation import NEVER
from tensorkiln.runtime.executable import (
    Allocation,
    Executable,
    GuardFailure,
    KeyRequest,
    NumpyCall,
    Registers,
)
from tensorkiln.runtime.frame_pool import PooledFrame
from tensorkiln.runtime.instructions import Register, Stop

_NEXT, _DONE = Register.NEXT.value, Stop.DONE.value  # a tiny run would notice an enum's lookup
_ARENA = -1  # stands for its address


class Frame(PooledFrame):
    """A Python host: the registers and memory of one run at a time, which the next run reuses."""

    _resume: Callable[[], int]  # runs the interpreter; returns a `Stop` or a request's number

    def __init__(self, executable: Executable, registers: Registers, streams: Streams) -> None:
        super().__init__()
        self._executable, self._registers, self._streams = executable, registers, streams
        self._arguments = executable.arguments
        self._cancellation = NEVER
        self._shapes: list[tuple[int, ...]] | None = None  # that the prologue last ran for
        self._held: dict[int, int] = {}  # the bytes of each block, by the register of its address

    @abstractmethod
    def _allocate(self, request: Allocation) -> None: ...

    @abstractmethod
    def _call_numpy(self, call: NumpyCall) -> None: ...

    @abstractmethod
    def _check_fault(self) -> None:
        """Raise if a kernel has found an index out of range."""

    def _wake_workers(self) -> None:
        """Only an interpreter that has a thread pool asks for this."""

    def _run_prologue(self, shapes: list[tuple[int, ...]]) -> None:
        for register, (number, axis) in self._executable.free_sizes.items():
            self._registers[register] = shapes[number][axis]
        if self._shapes is None:  # after a trim, the run asks for its blocks again
            self._held.clear()
        self._execute(0)
        self._shapes = shapes
        self._hold(_ARENA, self._registers[self._executable.arena_bytes])

    def _hold(self, address: int, nbytes: int) -> None:
        self._held[address] = nbytes
        self.arena_bytes = sum(self._held.values())

    def _copies(self, request: Allocation) -> int:
        return self._registers[Register.THREADS] if request.per_thread else 1

    def _execute(self, start: int) -> None:
        self._registers[_NEXT] = start
        while (stop := self._resume()) != _DONE:
            self._serve(stop)

    def _serve(self, stop: int) -> None:
        match self._executable.requests[stop] if stop >= 0 else Stop(stop):
            case Stop.PAUSE:
                self._cancellation.check()
            case Stop.WAKE_WORKERS:
                self._wake_workers()
            case Stop.FAULT:
                self._check_fault()
            case GuardFailure() as failure:
                self._check_fault()  # a device reports a fault late, and it may be the cause
                raise failure.error(self._registers)
            case Allocation() as request:
                self._allocate(request)
                if request.needed != self._executable.arena_bytes:
                    capacity = self._registers[request.capacity]
                    self._hold(request.address, capacity * self._copies(request))
            case KeyRequest(register, stream, seed):
                self._registers[register] = self._streams.next_key(stream, seed)
            case NumpyCall() as call:
                self._cancellation.check()
                self._check_fault()
                self._call_numpy(call)

    def _read(self, registers: Sequence[int]) -> tuple[int, ...]:
        return tuple([self._registers[register] for register in registers])

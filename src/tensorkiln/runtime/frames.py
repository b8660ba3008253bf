"""A run in flight: its registers and memory, and Python's part in it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.runtime.executable import Done, Executable, ForeignCall, Growth, Located, Violation
from tensorkiln.runtime.frame_pool import PooledFrame
from tensorkiln.runtime.instructions import Register, Stop
from tensorkiln.runtime.protocol import Destinations
from tensorkiln.runtime.storage import allocate, allocate_block
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.memory import ALIGNMENT

if TYPE_CHECKING:
    from tensorkiln.operators.evaluator import Evaluator

_CYCLES_BETWEEN_PAUSES = 2 * 10**8  # about 50 ms
_MOST_SLACK = 2**30  # bytes that a block grows by beyond what is needed
_SHAPE = attrgetter("shape")


class Driver(NamedTuple):
    """`resume` takes the addresses of the registers and the code.

    `wake_workers` takes the threads that are wanted, and gives how many of them are missing.
    """

    resume: Callable[[Any, Any], int]
    wake_workers: Callable[[int], int]


class Frame(PooledFrame):
    """Used by one run at a time, and kept for the next, which then allocates only its outputs."""

    def __init__(
        self, executable: Executable, registers: Array, driver: Driver, evaluator: Evaluator | None
    ) -> None:
        super().__init__()
        self._executable, self._driver, self._evaluator = executable, driver, evaluator
        own = registers.copy()
        own[Register.ALLOWANCE] = _CYCLES_BETWEEN_PAUSES
        own[Register.CANCELLATION], self._cancellation = NEVER.address, NEVER
        self._registers = own.data.cast("B").cast("q")
        addresses = (ctypes.c_void_p(it.ctypes.data) for it in (own, executable.code))
        self._resume = partial(driver.resume, *addresses)
        self._blocks: dict[int, Array] = {}  # by the register that holds the address
        self._growths: dict[int, Growth] = {}  # likewise, of the blocks that grew since the trim
        self._shapes: list[tuple[int, ...]] | None = None
        self._outputs: list[tuple[tuple[int, ...], np.dtype[Any]]] = []
        written = [it.handle for it in executable.outputs if it.handle is not None]
        self._handles = (*executable.inputs, *written)

    def run(
        self,
        inputs: Sequence[Array],
        cancellation: Cancellation = NEVER,
        into: Destinations = (),
    ) -> list[Array]:
        """An array of `into` that has its output's shape may be written, and given back.

        It must be dense and aligned, of the output's element type, and apart from all the others.
        """
        executable, registers = self._executable, self._registers
        if cancellation is not self._cancellation:
            registers[Register.CANCELLATION] = cancellation.address
            self._cancellation = cancellation
        shapes = list(map(_SHAPE, inputs))
        if shapes != self._shapes:
            results = self._prepare(shapes)
        else:
            results = list(starmap(np.empty, self._outputs))
        if into:
            results = self._redirected(results, into)
        for number, array in enumerate((*inputs, *results)):
            registers[self._handles[number]] = id(array)
        self._drive(executable.body)
        if len(results) < len(executable.outputs):
            for number, output in enumerate(executable.outputs):
                if output.handle is None:
                    results.insert(number, self._view(output.tensor).copy())
        return results

    def trim(self) -> None:
        """Capacities start again from 0, and so show at the next trim what the runs have needed."""
        growths, self._growths, self._shapes = self._growths, {}, None
        needed = {}
        for address, growth in growths.items():
            needed[address] = self._registers[growth.capacity] * self._copies(growth)
            self._registers[growth.capacity] = 0
        self._blocks = {
            at: it for at, it in self._blocks.items() if 2 * needed.get(at, 0) >= it.nbytes
        }
        self.nbytes = sum(block.nbytes for block in self._blocks.values())

    def _prepare(self, shapes: list[tuple[int, ...]]) -> list[Array]:
        """Check the shapes and lay out the arena. Gives arrays for the outputs of known size."""
        executable = self._executable
        for register, (number, axis) in executable.free_sizes.items():
            self._registers[register] = shapes[number][axis]
        self._drive(0)
        early = [it.tensor for it in executable.outputs if it.handle is not None]
        self._outputs = [(self._read(it.shape), it.dtype.numpy) for it in early]
        results = [allocate(shape, dtype) for shape, dtype in self._outputs]
        self._shapes, self.arena_bytes = shapes, self._registers[executable.arena_bytes]
        return results

    def _redirected(self, results: list[Array], into: Destinations) -> list[Array]:
        pairs = zip(self._executable.outputs, into, strict=True)
        offered = (array for output, array in pairs if output.handle is not None)
        return [
            array if array is not None and _fits(array, result) else result
            for result, array in zip(results, offered, strict=True)
        ]

    def _drive(self, start: int) -> None:
        self._registers[0] = start  # Register.NEXT, which would be slower to look up
        while True:
            stop = self._resume()
            request = self._executable.requests[stop] if stop >= 0 else Stop(stop)
            if isinstance(request, Done):
                return
            self._serve(request)

    def _serve(self, request: Stop | Violation | Growth | ForeignCall) -> None:
        match request:
            case Stop.PAUSE:
                self._cancellation.check()
            case Stop.WAKE_WORKERS:
                missing = self._driver.wake_workers(self._registers[Register.THREADS])
                self._registers[Register.MISSING_THREADS] = missing
            case Stop.FAULT:
                self._raise_fault()
            case Violation():
                raise request.error(self._registers)
            case Growth():
                self._grow(request)
            case ForeignCall():
                self._cancellation.check()
                self._run_in_numpy(request)

    def _raise_fault(self) -> None:
        from tensorkiln.operators.indexing import out_of_range  # operators are slow to import

        wanted = (Register.NEXT, Register.FAULT, Register.FAULT_INDEX, Register.FAULT_SIZE)
        word, lookup, index, size = self._read(wanted)
        raise out_of_range(index, size).at(str(self._executable.calls[word].lookups[lookup - 1]))

    def _grow(self, growth: Growth) -> None:
        needed, capacity = self._read((growth.needed, growth.capacity))
        capacity = max(needed, capacity + min(capacity // 2, _MOST_SLACK))
        capacity += -capacity % ALIGNMENT
        old, copies = self._blocks.get(growth.address), self._copies(growth)
        if old is not None and needed * copies <= len(old):  # it was kept at the last trim
            capacity = min(capacity, len(old) // copies)
        else:
            block = allocate_block(capacity * copies)
            if old is not None and growth.keeps_contents:
                block[: len(old)] = old
            self._hold(growth.address, block)
        self._growths[growth.address], self._registers[growth.capacity] = growth, capacity

    def _copies(self, growth: Growth) -> int:
        return self._registers[Register.THREADS] if growth.address == Register.SCRATCH else 1

    def _run_in_numpy(self, call: ForeignCall) -> None:
        assert self._evaluator is not None
        inputs = list(map(self._view, call.inputs))
        for address, result in call.run(self._evaluator, inputs, self._registers):
            self._hold(address, np.array(result, order="C"))

    def _hold(self, address: int, block: Array) -> None:
        old = self._blocks.get(address)
        self.nbytes += block.nbytes - (0 if old is None else old.nbytes)
        self._blocks[address] = block
        self._registers[address] = block.ctypes.data

    def _read(self, registers: Sequence[int]) -> tuple[int, ...]:
        return tuple([self._registers[register] for register in registers])

    def _view(self, tensor: Located) -> Array:
        shape, dtype = self._read(tensor.shape), tensor.dtype.numpy
        if 0 in shape:
            return allocate(shape, dtype)
        nbytes = int(np.prod(shape)) * dtype.itemsize
        memory = (ctypes.c_char * nbytes).from_address(self._registers[tensor.address])
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def _fits(array: Array, result: Array) -> bool:
    return array.shape == result.shape and array.dtype == result.dtype and array.flags.carray

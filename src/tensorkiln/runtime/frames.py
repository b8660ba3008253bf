"""A run in flight: its registers and memory, and Python's part in it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.runtime.executable import Done, Executable, ForeignCall, Growth, Located, Violation
from tensorkiln.runtime.instructions import Register, Stop
from tensorkiln.runtime.storage import ALIGNMENT, aligned_bytes, allocate
from tensorkiln.tensor.dtypes import Array

if TYPE_CHECKING:
    from tensorkiln.operators.evaluator import Evaluator

_CYCLES_BETWEEN_PAUSES = 2 * 10**8  # about 50 ms


class Driver(NamedTuple):
    """`resume` takes the addresses of the registers and the code."""

    resume: Callable[[Any, Any], int]
    wake_workers: Callable[[int], None]


class Frame:
    """Used by one run at a time, and kept for the next, which then allocates only its outputs."""

    def __init__(
        self, executable: Executable, registers: Array, driver: Driver, evaluator: Evaluator | None
    ) -> None:
        self._executable, self._driver, self._evaluator = executable, driver, evaluator
        own = registers.copy()
        own[Register.ALLOWANCE] = _CYCLES_BETWEEN_PAUSES
        self._registers = own.data.cast("B").cast("q")
        self._addresses = [ctypes.c_void_p(it.ctypes.data) for it in (own, executable.code)]
        self._blocks: dict[int, Array] = {}  # by the register that holds the address
        self._shapes: list[tuple[int, ...]] | None = None
        self._outputs: list[tuple[tuple[int, ...], np.dtype[Any]]] = []
        self._handles = [it.handle for it in executable.outputs if it.handle is not None]
        self.arena_bytes: int | None = None

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        executable, registers = self._executable, self._registers
        shapes = [array.shape for array in inputs]
        if shapes != self._shapes:
            results = self._prepare(shapes)
        else:
            results = [np.empty(shape, dtype) for shape, dtype in self._outputs]
        for handle, array in zip(executable.inputs, inputs, strict=False):
            registers[handle] = id(array)
        for handle, array in zip(self._handles, results, strict=False):
            registers[handle] = id(array)
        self._drive(executable.body)
        if len(results) < len(executable.outputs):
            for number, output in enumerate(executable.outputs):
                if output.handle is None:
                    results.insert(number, self._view(output.tensor).copy())
        return results

    def _prepare(self, shapes: list[tuple[int, ...]]) -> list[Array]:
        """Check the shapes and lay out the arena. Gives arrays for the outputs of known size."""
        executable, self._shapes = self._executable, None
        for register, (number, axis) in executable.free_sizes.items():
            self._registers[register] = shapes[number][axis]
        self._drive(0)
        early = [it.tensor for it in executable.outputs if it.handle is not None]
        self._outputs = [(self._read(it.shape), it.dtype.numpy) for it in early]
        results = [allocate(shape, dtype) for shape, dtype in self._outputs]
        self._shapes, self.arena_bytes = shapes, self._registers[executable.arena_bytes]
        return results

    def _drive(self, start: int) -> None:
        self._registers[0] = start  # Register.NEXT
        while True:
            stop = self._driver.resume(*self._addresses)
            request = self._executable.requests[stop] if stop >= 0 else Stop(stop)
            if isinstance(request, Done):
                return
            self._serve(request)

    def _serve(self, request: Stop | Violation | Growth | ForeignCall) -> None:
        match request:
            case Stop.WAKE_WORKERS:
                self._driver.wake_workers(self._registers[Register.THREADS])
            case Stop.FAULT:
                self._raise_fault()
            case Violation(message, origin, shown):
                raise ShapeError(f"{origin}: {message.format(*self._read(shown))}")
            case Growth():
                self._grow(request)
            case ForeignCall():
                self._call(request)

    def _raise_fault(self) -> None:
        from tensorkiln.operators.indexing import out_of_range  # operators are slow to import

        wanted = (Register.NEXT, Register.FAULT, Register.FAULT_INDEX, Register.FAULT_SIZE)
        word, lookup, index, size = self._read(wanted)
        self._registers[Register.FAULT] = 0
        raise out_of_range(index, size).at(str(self._executable.calls[word].lookups[lookup - 1]))

    def _grow(self, growth: Growth) -> None:
        needed, capacity = self._read((growth.needed, growth.capacity))
        capacity = max(needed, capacity + capacity // 2)
        capacity += -capacity % ALIGNMENT
        copies = self._registers[Register.THREADS] if growth.address == Register.SCRATCH else 1
        block = aligned_bytes(capacity * copies)
        if growth.keeps_contents and growth.address in self._blocks:
            old = self._blocks[growth.address]
            block[: len(old)] = old
        self._hold(growth.address, block)
        self._registers[growth.capacity] = capacity

    def _call(self, call: ForeignCall) -> None:
        symbols = dict(zip(call.symbols, self._read(tuple(call.symbols.values())), strict=True))
        for symbol in call.op.defines:
            del symbols[symbol]
        inputs, dtypes = list(map(self._view, call.inputs)), [dtype for _, dtype in call.results]
        assert self._evaluator is not None
        results = self._evaluator.run_op(call.op, call.origin, inputs, dtypes, symbols)
        for (address, _), result in zip(call.results, results, strict=True):
            self._hold(address, np.array(result, order="C"))
        for symbol in call.op.defines:
            self._registers[call.symbols[symbol]] = symbols[symbol]

    def _hold(self, address: int, block: Array) -> None:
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

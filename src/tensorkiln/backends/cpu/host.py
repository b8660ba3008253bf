"""The Python host of the native interpreter. `runtime.host` describes the interface."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import starmap
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.backends.cpu.threadpool.workers import Interpreter
from tensorkiln.graph.draws import Streams
from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.runtime.executable import Allocation, Executable, NumpyCall, TensorRegisters
from tensorkiln.runtime.host import Frame
from tensorkiln.runtime.instructions import Register
from tensorkiln.runtime.output_pool import MIN_POOLED_BYTES, OutputPool, defeats_malloc
from tensorkiln.runtime.protocol import Destinations
from tensorkiln.runtime.storage import allocate, allocate_block
from tensorkiln.runtime.string_table import StringTable
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.memory import ALIGNMENT, DATA_POINTERS

if TYPE_CHECKING:
    from tensorkiln.operators.evaluator import Evaluator

_TIME_SLICE = 2 * 10**8  # cycles: about 50 ms
_MAX_SLACK = 2**30  # bytes that a block may grow by beyond what is needed

_OVERWRITING = Register.OVERWRITING.value
_shape_of = attrgetter("shape")


class CpuFrame(Frame):
    """Once its blocks have grown, a run allocates only its outputs."""

    def __init__(
        self,
        executable: Executable,
        linked_registers: Array,
        interpreter: Interpreter,
        evaluator: Evaluator | None,
        streams: Streams,
    ) -> None:
        registers = linked_registers.copy()
        registers[Register.CODE] = executable.code.ctypes.data
        registers[Register.POOL] = interpreter.pool.address
        registers[Register.TIME_SLICE] = _TIME_SLICE
        registers[Register.CANCELLATION] = NEVER.address
        super().__init__(executable, registers.data.cast("B").cast("q"), streams)
        self._resume = partial(interpreter.resume, ctypes.c_void_p(registers.ctypes.data))
        self._pool, self._evaluator = interpreter.pool, evaluator
        self._blocks: dict[int, Array] = {}  # by the register that holds the address
        self._grown: dict[int, Allocation] = {}  # likewise: the requests since the last trim
        self._output_types: list[tuple[tuple[int, ...], np.dtype[Any]]] = []  # if preallocated
        numbers = range(len(executable.outputs))
        self._new_outputs = [number for number in numbers if number not in executable.aliases]
        self._own_blocks = {it.tensor.address for it in executable.outputs if it.has_own_block}
        self._output_pool = OutputPool()
        self._always_pooled: list[tuple[int, int]] = []  # their numbers and address registers
        self.select(None)

    def select(self, wanted: frozenset[int] | None) -> None:
        """From now on, compute only the outputs of these numbers; or all."""
        self.wanted, outputs = wanted, self._executable.outputs
        numbers = range(len(outputs)) if wanted is None else wanted
        for register, needed_by in self._executable.switches.items():
            self._registers[register] = any(number in numbers for number in needed_by)
        self._copied_outputs = [
            (place, outputs[number].tensor if number in numbers else None)
            for place, number in enumerate(self._new_outputs)
            if not outputs[number].preallocated
        ]

    def run(
        self, inputs: Sequence[Array], cancellation: Cancellation, into: Destinations
    ) -> list[Array]:
        executable, registers = self._executable, self._registers
        if cancellation is not self._cancellation:
            registers[Register.CANCELLATION] = cancellation.address
            self._cancellation = cancellation
        shapes = [*map(_shape_of, inputs)]
        if shapes == self._shapes:
            results, pooled = [*starmap(np.empty, self._output_types)], self._always_pooled
        else:
            results, pooled = self._start_on(shapes)
        for number, address in pooled:
            results[number] = _like(results[number], self._pooled(address, results[number].nbytes))
        if into:
            results = self._with_destinations(results, into)
        arguments = self._arguments
        for number, array in enumerate((*inputs, *results)):  # faster than zip
            registers[arguments[number]] = DATA_POINTERS[id(array) >> 3]
        self._execute(executable.body)
        for number, tensor in self._copied_outputs:
            results.insert(number, self._taken_out(tensor) if tensor else np.empty(0))
        return results

    def _start_on(self, shapes: list[tuple[int, ...]]) -> tuple[list[Array], list[tuple[int, int]]]:
        """Run the prologue for new shapes, allocate the outputs, and say which of them to pool."""
        self._run_prologue(shapes)
        tensors = [it.tensor for it in self._executable.outputs if it.preallocated]
        is_resized = bool(self._output_types)
        self._output_types = [(self._read(it.shape), it.dtype.numpy) for it in tensors]
        results = [*starmap(allocate, self._output_types)]  # this checks the limits too
        large = [
            (number, tensors[number].address)
            for number, result in enumerate(results)
            if result.nbytes >= MIN_POOLED_BYTES
        ]
        is_churning = defeats_malloc([results[number].nbytes for number, _ in large])
        self._always_pooled = large if is_churning else []
        return results, large if is_churning or is_resized else []

    def trim(self) -> None:
        """Capacities restart from 0, so that the next trim sees how much the runs have needed."""
        grown, self._grown, self._shapes = self._grown, {}, None
        needed = {}
        for address, request in grown.items():
            needed[address] = self._registers[request.capacity] * self._copies(request)
            self._registers[request.capacity] = 0
        self._blocks = {
            at: it for at, it in self._blocks.items() if 2 * needed.get(at, 0) >= it.nbytes
        }
        self._output_pool = OutputPool()
        self.nbytes = sum(block.nbytes for block in self._blocks.values())

    # The host interface

    def _allocate(self, request: Allocation) -> None:
        needed, capacity = self._read((request.needed, request.capacity))
        capacity = max(needed, capacity + min(capacity // 2, _MAX_SLACK))
        capacity += -capacity % ALIGNMENT
        old, copies = self._blocks.get(request.address), self._copies(request)
        if request.address in self._own_blocks and needed >= MIN_POOLED_BYTES:
            capacity = needed
            self._set_block(request.address, self._pooled(request.address, needed))
        elif old is not None and needed * copies <= len(old):  # it was kept at the last trim
            capacity = min(capacity, len(old) // copies)
        else:
            block = allocate_block(capacity * copies)
            if old is not None and request.keeps_contents:
                block[: len(old)] = old
            self._set_block(request.address, block)
        self._grown[request.address], self._registers[request.capacity] = request, capacity

    def _call_numpy(self, call: NumpyCall) -> None:
        assert self._evaluator is not None
        inputs = list(map(self._view, call.inputs))
        for address, result in call.run(self._evaluator, inputs, self._registers):
            self._set_block(address, self._stored(result))
            self._hold(address, result.nbytes)

    def _check_fault(self) -> None:
        if check := self._registers[Register.FAULT]:
            from tensorkiln.operators.indexing import out_of_range  # operators are slow to import

            origin = self._executable.index_checks[self._registers[Register.NEXT]][check - 1]
            index, size = self._read((Register.FAULT_INDEX, Register.FAULT_SIZE))
            raise out_of_range(index, size).at(str(origin))

    def _wake_workers(self) -> None:
        missing = self._pool.wake(self._registers[Register.THREADS])
        self._registers[Register.MISSING_THREADS] = missing

    # Memory

    def _with_destinations(self, results: list[Array], into: Destinations) -> list[Array]:
        pairs = zip(self._executable.outputs, into, strict=True)
        offered = (array for output, array in pairs if output.preallocated)
        return [
            array if array is not None and _can_replace(array, result) else result
            for result, array in zip(results, offered, strict=True)
        ]

    def _pooled(self, address: int, nbytes: int) -> Array:
        held = self._output_pool.nbytes
        block = self._output_pool.take(address, nbytes)
        self.nbytes += self._output_pool.nbytes - held
        return block

    def _taken_out(self, tensor: TensorRegisters) -> Array:
        """An output that is in the run's own memory: a copy or, if it is large, its own block."""
        view, address = self._view(tensor), tensor.address
        if address not in self._own_blocks or view.nbytes < MIN_POOLED_BYTES:
            return view.copy()
        block = self._blocks.pop(address)
        self.nbytes -= block.nbytes
        self._registers[self._grown.pop(address).capacity] = 0
        return _like(view, block)

    def _set_block(self, address: int, block: Array) -> None:
        old = self._blocks.get(address)
        self.nbytes += block.nbytes - (0 if old is None else old.nbytes)
        self._blocks[address] = block
        self._registers[address] = block.ctypes.data

    def _stored(self, result: Array) -> Array:
        return np.array(result, order="C")

    def _view(self, tensor: TensorRegisters) -> Array:
        shape, dtype = self._read(tensor.shape), tensor.dtype.numpy
        if 0 in shape:
            return allocate(shape, dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        memory = (ctypes.c_char * nbytes).from_address(self._registers[tensor.address])
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)


class AliasingFrame(CpuFrame):
    """For a program that leaves some outputs in the memory of its inputs."""

    @cached_property
    def _places(self) -> list[int]:
        """Of each output, in a list of the inputs and then the new arrays."""
        new = enumerate(self._new_outputs, len(self._executable.inputs))
        places = self._executable.aliases | {number: place for place, number in new}
        return [places[number] for number in sorted(places)]

    def run(
        self, inputs: Sequence[Array], cancellation: Cancellation, into: Destinations
    ) -> list[Array]:
        self._registers[_OVERWRITING] = 0
        try:
            cancellation.note_overwriting(True)  # which stands if an interrupt cuts the rest short
            arrays = [*inputs, *super().run(inputs, cancellation, into)]
        finally:
            cancellation.note_overwriting(self._registers[_OVERWRITING] != 0)
        return [*map(arrays.__getitem__, self._places)]


class StringFrame(AliasingFrame):
    """For a program with strings, which become handles on their way in, and back on the way out."""

    @cached_property
    def _table(self) -> StringTable:
        return StringTable(self._executable.strings or ())

    def run(
        self, inputs: Sequence[Array], cancellation: Cancellation, into: Destinations
    ) -> list[Array]:
        encoded, table, wanted = list(inputs), self._table, self.wanted
        for number in self._executable.string_inputs:
            encoded[number] = table.encode(inputs[number])
        results = super().run(encoded, cancellation, into)
        for number in self._executable.string_outputs:
            if wanted is None or number in wanted:
                results[number] = table.decode(results[number])
        table.forget_run()
        return results

    def _stored(self, result: Array) -> Array:
        return self._table.encode(result) if result.dtype == object else super()._stored(result)

    def _view(self, tensor: TensorRegisters) -> Array:
        if tensor.dtype is not DType.string:
            return super()._view(tensor)
        return self._table.decode(super()._view(tensor._replace(dtype=DType.int64)))


def _like(array: Array, block: Array) -> Array:
    return np.ndarray(array.shape, array.dtype, block)


def _can_replace(array: Array, result: Array) -> bool:
    return array.shape == result.shape and array.dtype == result.dtype and array.flags.carray

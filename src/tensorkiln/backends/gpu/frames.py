"""A run in flight on a device. Python follows the instructions, and the device trails behind it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.backends.gpu.blocks import Blocks
from tensorkiln.backends.gpu.commands import FAULT
from tensorkiln.backends.gpu.device_program import Loaded
from tensorkiln.operators.indexing import out_of_range
from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.runtime.executable import Done, ForeignCall, Growth, Located, Output, Violation
from tensorkiln.runtime.frame_pool import PooledFrame
from tensorkiln.runtime.instructions import Opcode, Register
from tensorkiln.tensor.devices import DeviceArray
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.memory import Memory

# The work after which the host waits, so that a cancel does not find a long queue ahead of it.
_GPU_ALLOWANCE, _CPU_ALLOWANCE = 2**35, 2**28

_ARITHMETIC: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.MULTIPLY: operator.mul,
    Opcode.FLOORDIV: lambda a, b: a // b if b else 0,
    Opcode.MIN: min,
    Opcode.MAX: max,
    Opcode.BROADCAST: lambda a, b: b if a == 1 else a,
}


class Frame(PooledFrame):
    """Used by one run at a time, and kept for the next, with its arena."""

    def __init__(self, loaded: Loaded) -> None:
        super().__init__()
        self._loaded, self._gpu = loaded, loaded.gpu
        self._executable = executable = loaded.code.executable
        self._registers: list[int] = executable.registers.tolist()
        self._blocks = Blocks(loaded, self._registers)
        self._fault = self._blocks.reserve(Register.FAULT, 3 * FAULT.type.dtype.itemsize)
        self._gpu.clear(self._fault, FAULT.type.dtype.itemsize)
        self._blocks.reserve(Register.SCRATCH, 0)
        outputs = (it.handle for it in executable.outputs if it.handle is not None)
        self._handles = {*executable.inputs, *outputs}
        self._shapes: list[tuple[int, ...]] | None = None
        self._cancellation = NEVER
        self._allowance = _GPU_ALLOWANCE if self._gpu.info.is_gpu else _CPU_ALLOWANCE
        self._queued_work = 0

    def run(
        self, inputs: Sequence[Memory], cancellation: Cancellation, resident: bool
    ) -> list[Memory]:
        executable, self._cancellation = self._executable, cancellation
        self._prepare([array.shape for array in inputs])
        for handle, array in zip(executable.inputs, inputs, strict=True):
            self._take_input(handle, array)
        for output in executable.outputs:
            self._make_room(output, resident)
        self._follow(executable.body)
        self._look_for_fault()
        results = [self._result(output, resident) for output in executable.outputs]
        self._wait()
        for handle in self._handles:
            self._blocks.release(handle)
        self.nbytes = self._blocks.nbytes
        return results

    def trim(self) -> None:
        """Capacities start again from 0, so that the runs ask for what they need."""
        for request in self._executable.requests:
            if isinstance(request, Growth):
                self._registers[request.capacity] = 0
        self._blocks.trim()
        self._shapes, self.nbytes = None, self._blocks.nbytes

    # Inputs and outputs

    def _prepare(self, shapes: list[tuple[int, ...]]) -> None:
        """Check the shapes and lay out the arena."""
        if shapes != self._shapes:
            executable = self._executable
            for register, (number, axis) in executable.free_sizes.items():
                self._registers[register] = shapes[number][axis]
            self._follow(0)
            self._shapes, self.arena_bytes = shapes, self._registers[executable.arena_bytes]

    def _take_input(self, register: int, array: Memory) -> None:
        if isinstance(array, DeviceArray):
            self._blocks.hold(register, array.place)
        else:
            self._gpu.upload(self._blocks.reserve(register, array.nbytes), array)

    def _make_room(self, output: Output, resident: bool) -> None:
        if output.handle is None:
            return
        nbytes = math.prod(self._read(output.tensor.shape)) * output.tensor.dtype.itemsize
        if resident:
            self._blocks.hold(output.handle, self._gpu.allocate(nbytes))
        else:
            self._blocks.reserve(output.handle, nbytes)

    def _result(self, output: Output, resident: bool) -> Memory:
        array = self._view(output.tensor)
        if not resident:
            return array.to_host()
        return array.copy() if output.handle is None else array

    # Instructions

    def _follow(self, word: int) -> None:
        instructions, registers = self._loaded.instructions, self._registers
        while True:
            opcode, operands, word = instructions[word]
            if opcode is Opcode.CALL:
                self._call(word, operands)
            elif opcode is Opcode.JUMP:
                if registers[operands[0]] <= registers[operands[1]]:
                    word = operands[2]
            elif opcode is Opcode.YIELD:
                request = self._executable.requests[operands[0]]
                if isinstance(request, Done):
                    return
                self._serve(request)
            elif opcode is Opcode.COPY:
                self._copy(*self._read(operands))
            elif opcode in (Opcode.LOAD, Opcode.LOAD_BYTE):
                registers[operands[0]] = self._load(opcode, *operands[1:])
            else:
                result, a, b = operands
                registers[result] = _ARITHMETIC[opcode](registers[a], registers[b])

    def _call(self, word: int, operands: tuple[int, ...]) -> None:
        registers = self._registers
        if self._queued_work > self._allowance:
            self._wait()
        self._cancellation.check()
        for work in self._blocks.works(word, operands[0], [registers[it] for it in operands[3:]]):
            work()
        self._queued_work += registers[operands[2]]

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes > 0 and target != source:
            self._gpu.copy(self._blocks.locate(target), self._blocks.locate(source), nbytes)

    def _load(self, opcode: Opcode, register: int, offset: int) -> int:
        """A number that steers the run: a size, a branch's index, or whether a loop goes on."""
        if register in self._handles:  # it holds the address itself, and not an array's
            return self._registers[register]
        self._cancellation.check()
        self._look_for_fault()
        number: Array = np.empty(1, np.int64 if opcode is Opcode.LOAD else np.bool_)
        self._gpu.download(number, self._blocks.locate(self._registers[register] + offset))
        return int(number[0])

    def _serve(self, request: Violation | Growth | ForeignCall) -> None:
        match request:
            case Violation():
                self._look_for_fault()
                raise request.error(self._registers)
            case Growth():
                self._grow(request)
            case ForeignCall():
                self._cancellation.check()
                self._look_for_fault()
                self._run_in_numpy(request)

    def _grow(self, growth: Growth) -> None:
        needed, capacity = self._read((growth.needed, growth.capacity))
        if growth.keeps_contents:
            needed = max(needed, capacity + capacity // 2)
        self._blocks.reserve(growth.address, needed, growth.keeps_contents)
        self._registers[growth.capacity] = needed

    def _run_in_numpy(self, call: ForeignCall) -> None:
        inputs = [self._view(tensor).to_host() for tensor in call.inputs]
        for register, result in call.run(self._loaded.evaluator, inputs, self._registers):
            self._take_input(register, np.asarray(result, order="C"))

    def _look_for_fault(self) -> None:
        """Kernels go on past a bad index with zeros, so it is enough to look before reading."""
        if lookups := self._loaded.code.lookups:
            record = np.empty(3, np.int64)
            self._gpu.download(record, self._fault)
            if lookup := record.view(np.int32)[0]:
                raise out_of_range(*record[1:].tolist()).at(str(lookups[lookup - 1]))

    def _wait(self) -> None:
        self._gpu.wait()
        self._queued_work = 0

    def _read(self, registers: Sequence[int]) -> tuple[int, ...]:
        return tuple([self._registers[register] for register in registers])

    def _view(self, tensor: Located) -> DeviceArray:
        place = self._blocks.locate(self._registers[tensor.address])
        return DeviceArray(self._gpu, place, tensor.dtype.numpy, self._read(tensor.shape))

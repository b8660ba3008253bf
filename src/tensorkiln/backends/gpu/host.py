"""The host of a run on a device. Python interprets the bytecode, and queues work ahead of it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.backends.gpu.commands import FAULT
from tensorkiln.backends.gpu.memory import FrameMemory
from tensorkiln.backends.gpu.program import LoadedProgram
from tensorkiln.operators.indexing import out_of_range
from tensorkiln.runtime.cancellation import Cancellation
from tensorkiln.runtime.executable import Allocation, NumpyCall, Output, TensorRegisters
from tensorkiln.runtime.host import Frame
from tensorkiln.runtime.instructions import Opcode, Register
from tensorkiln.tensor.devices import DeviceArray
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.memory import Memory

# The host waits after queueing this much work, so that a cancel is not stuck behind a long queue.
_GPU_QUEUE_LIMIT, _CPU_QUEUE_LIMIT = 2**35, 2**28

_ARITHMETIC: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.MULTIPLY: operator.mul,
    Opcode.FLOORDIV: lambda a, b: a // b if b else 0,
    Opcode.MIN: min,
    Opcode.MAX: max,
    Opcode.BROADCAST: lambda a, b: b if a == 1 else a,
}


class GpuFrame(Frame):
    def __init__(self, program: LoadedProgram) -> None:
        executable = program.code.executable
        registers = executable.registers.tolist()
        super().__init__(executable, registers, program.streams)
        self._program, self._gpu = program, program.gpu
        self._memory = FrameMemory(program, registers)
        self._fault = self._memory.reserve(Register.FAULT, 3 * FAULT.type.dtype.itemsize)
        self._gpu.clear(self._fault, FAULT.type.dtype.itemsize)
        self._memory.reserve(Register.SCRATCH, 0)
        self._queue_limit = _GPU_QUEUE_LIMIT if self._gpu.info.is_gpu else _CPU_QUEUE_LIMIT
        self._queued_work = 0

    def run(
        self, inputs: Sequence[Memory], cancellation: Cancellation, resident: bool
    ) -> list[Memory]:
        executable, self._cancellation = self._executable, cancellation
        if (shapes := [array.shape for array in inputs]) != self._shapes:
            self._run_prologue(shapes)
        for register, array in zip(executable.inputs, inputs, strict=True):
            self._set_input(register, array)
        for output in executable.outputs:
            if output.preallocated:
                self._set_output(output.tensor, resident)
        self._execute(executable.body)
        self._check_fault()
        results = [self._result(output, resident) for output in executable.outputs]
        self._wait()
        for register in self._arguments:
            self._memory.detach(register)
        self.nbytes = self._memory.nbytes
        return results

    def trim(self) -> None:
        """Capacities restart from 0, so that the runs ask for what they need."""
        for request in self._executable.requests:
            if isinstance(request, Allocation):
                self._registers[request.capacity] = 0
        self._memory.trim()
        self._shapes, self.nbytes = None, self._memory.nbytes

    # Inputs and outputs

    def _set_input(self, register: int, array: Memory) -> None:
        if isinstance(array, DeviceArray):
            self._memory.attach(register, array.place)
        else:
            self._gpu.upload(self._memory.reserve(register, array.nbytes), array)

    def _set_output(self, tensor: TensorRegisters, resident: bool) -> None:
        nbytes = math.prod(self._read(tensor.shape)) * tensor.dtype.itemsize
        if resident:
            self._memory.attach(tensor.address, self._gpu.allocate(nbytes))
        else:
            self._memory.reserve(tensor.address, nbytes)

    def _result(self, output: Output, resident: bool) -> Memory:
        array = self._view(output.tensor)
        if not resident:
            return array.to_host()
        return array if output.preallocated else array.copy()

    # The interpreter

    def _resume(self) -> int:
        instructions, registers = self._program.instructions, self._registers
        word = registers[Register.NEXT]
        while True:
            opcode, operands, word = instructions[word]
            if opcode is Opcode.CALL:
                self._call(word, operands)
            elif opcode is Opcode.JUMP:
                if registers[operands[0]] <= registers[operands[1]]:
                    word = operands[2]
            elif opcode is Opcode.YIELD:
                registers[Register.NEXT] = word
                return operands[0]
            elif opcode is Opcode.COPY:
                self._copy(*self._read(operands))
            elif opcode in (Opcode.LOAD, Opcode.LOAD_BYTE):
                registers[operands[0]] = self._load(opcode, *operands[1:])
            else:
                result, a, b = operands
                registers[result] = _ARITHMETIC[opcode](registers[a], registers[b])

    def _call(self, word: int, operands: tuple[int, ...]) -> None:
        registers = self._registers
        if self._queued_work > self._queue_limit:
            self._wait()
        self._cancellation.check()
        for work in self._memory.works(word, operands[0], [registers[it] for it in operands[3:]]):
            work()
        self._queued_work += registers[operands[2]]

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes > 0 and target != source:
            self._gpu.copy(self._memory.locate(target), self._memory.locate(source), nbytes)

    def _load(self, opcode: Opcode, register: int, offset: int) -> int:
        """Download a scalar for control flow: a size, a branch's index or a loop's condition."""
        self._cancellation.check()
        self._check_fault()
        number: Array = np.empty(1, np.int64 if opcode is Opcode.LOAD else np.bool_)
        self._gpu.download(number, self._memory.locate(self._registers[register] + offset))
        return int(number[0])

    # The host interface

    def _allocate(self, request: Allocation) -> None:
        needed, capacity = self._read((request.needed, request.capacity))
        if request.keeps_contents:
            needed = max(needed, capacity + capacity // 2)
        self._memory.reserve(request.address, needed, request.keeps_contents)
        self._registers[request.capacity] = needed

    def _call_numpy(self, call: NumpyCall) -> None:
        inputs = [self._view(tensor).to_host() for tensor in call.inputs]
        for register, result in call.run(self._program.evaluator, inputs, self._registers):
            self._set_input(register, np.asarray(result, order="C"))

    def _check_fault(self) -> None:
        """Kernels carry on with zeros after a bad index, so only a download needs this check."""
        if lookups := self._program.code.lookups:
            record = np.empty(3, np.int64)
            self._gpu.download(record, self._fault)
            if lookup := record.view(np.int32)[0]:
                raise out_of_range(*record[1:].tolist()).at(str(lookups[lookup - 1]))

    def _wait(self) -> None:
        self._gpu.wait()
        self._queued_work = 0

    def _view(self, tensor: TensorRegisters) -> DeviceArray:
        place = self._memory.locate(self._registers[tensor.address])
        return DeviceArray(self._gpu, place, tensor.dtype.numpy, self._read(tensor.shape))

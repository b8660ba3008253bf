"""The LLVM function that runs one task of a kernel: its arguments, scratch memory and launch."""

from __future__ import annotations

from functools import cached_property

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.llvm import I64, PTR, Function, Module, Val, part_of
from tensorkiln.backends.cpu.llvm.atomics import Atomic
from tensorkiln.graph import Origin, Size, TensorType, sizes
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.runtime.instructions import Register
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.memory import ALIGNMENT

_TASKS_PER_THREAD = 4  # so that work can be stolen from a slow thread
_CYCLES_PER_TASK = 3000
_MAX_TASKS = 2**20


class Routine:
    """Sizes and buffers become numbered arguments, so identical layers get identical code."""

    def __init__(self, module: Module) -> None:
        self.f = Function(module, [PTR, PTR, I64, I64])
        self.target = module.target
        self._registers, self._operands, self.task, self._thread = self.f.parameters
        self._arguments: dict[Size | Buffer, Val] = {}
        self._lookups: dict[Origin, int] = {}
        self._scratch_bytes: Size = 0
        self.thread_local: dict[Buffer, Val] = {}  # buffers in this thread's scratch memory
        self.mutable: set[Buffer] = set()  # loads from these must not be hoisted or merged

    def size(self, size: Size) -> Val:
        """A size that does not depend on the kernel's loops. The caller evaluates it."""
        return self.f.integer(size) if isinstance(size, int) else self._argument(size)

    def address(self, buffer: Buffer) -> Val:
        return self.thread_local[buffer] if buffer in self.thread_local else self._argument(buffer)

    def table(self, array: Array) -> Val:
        """The address of constant data, which becomes one of the program's weights."""
        return self._argument(Buffer(TensorType.of(array), array))

    def scratch(self, nbytes: Size) -> Val:
        """Aligned memory that only this thread uses."""
        start = self._scratch_bytes
        self._scratch_bytes += sizes.ceildiv(nbytes, ALIGNMENT) * ALIGNMENT
        with self.f.at_entry():
            stride = self.f.load(I64, self._register(Register.SCRATCH_STRIDE), fixed=True)
            memory = self.f.load(PTR, self._register(Register.SCRATCH), fixed=True)
            return memory + stride * self._thread + self.size(start)

    @cached_property
    def zeros(self) -> Val:
        """A safe address for a predicated load whose condition is false."""
        with self.f.at_entry():
            widest = I64.times(self.target.lanes * costs.MAX_INTERLEAVE)
            address = self.f.stack(widest)
            self.f.store(self.f.constant(widest, 0), address)
            return address

    def report_bad_index(self, origin: Origin, index: Val, size: Val) -> None:
        """Record an index out of range. The first report wins; the run ends after this kernel."""
        number = self._lookups.setdefault(origin, len(self._lookups) + 1)
        with self.f.when(Atomic(self._register(Register.FAULT)).compare_exchange(0, number)):
            self.f.store(index, self._register(Register.FAULT_INDEX))
            self.f.store(size, self._register(Register.FAULT_SIZE))

    def split_by_work(
        self, units: Size, work: Size, per_thread: int = _TASKS_PER_THREAD
    ) -> tuple[Val, Val, Size]:
        """Like `split`, with no more tasks than `work` cycles are worth."""
        wanted = sizes.clamp(work // _CYCLES_PER_TASK, 1, THREADS * per_thread)
        return self.split(units, wanted)

    def split(self, units: Size, most_tasks: Size = _MAX_TASKS) -> tuple[Val, Val, Size]:
        """Divide `range(units)` evenly. Returns this task's start and end, and the task count."""
        tasks = sizes.minimum(units, most_tasks)
        return *part_of(self.task, self.size(units), self.size(tasks)), tasks

    def launch(self, kind: str, tasks: Size, work: Size) -> Launch:
        name = self.f.module.define_numbered(self.f, "kernel")
        arguments, lookups = tuple(self._arguments), tuple(self._lookups)
        return Launch(name, arguments, tasks, work, self._scratch_bytes, lookups, kind)

    def _argument(self, item: Size | Buffer) -> Val:
        if item not in self._arguments:
            with self.f.at_entry():
                number = self.f.load(I64, self._operands.offset(I64, len(self._arguments)))
                type = PTR if isinstance(item, Buffer) else I64
                self._arguments[item] = self.f.load(type, self._registers.offset(I64, number))
        return self._arguments[item]

    def _register(self, register: Register) -> Val:
        return self._registers.offset(I64, register)

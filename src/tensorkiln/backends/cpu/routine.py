"""The function that runs one task of a kernel, and what it is given."""

from __future__ import annotations

from functools import cached_property

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.llvm import I64, PTR, Function, Module, Val, part_of
from tensorkiln.backends.cpu.llvm.atomics import Atomic
from tensorkiln.graph import Origin, Size, sizes
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.runtime.instructions import Register
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.tensor.memory import ALIGNMENT

_TASKS_PER_THREAD = 4  # so that a thread that is held up can be helped out
_CYCLES_PER_TASK = 3000
_MOST_TASKS = 2**20


class Routine:
    """Sizes and buffers are numbered as they are used, so like kernels get the very same code."""

    def __init__(self, module: Module) -> None:
        self.f = Function(module, [PTR, PTR, I64, I64])
        self.target = module.target
        self._registers, self._operands, self.task, self._thread = self.f.parameters
        self._arguments: dict[Size | Buffer, Val] = {}
        self._lookups: dict[Origin, int] = {}
        self._scratch_bytes: Size = 0
        self.private: dict[Buffer, Val] = {}  # buffers that lie in this thread's scratch memory
        self.changing: set[Buffer] = set()

    def size(self, size: Size) -> Val:
        """A size that does not depend on the kernel's loops. The driver works it out."""
        return self.f.integer(size) if isinstance(size, int) else self._argument(size)

    def address(self, buffer: Buffer) -> Val:
        return self.private[buffer] if buffer in self.private else self._argument(buffer)

    def scratch(self, nbytes: Size) -> Val:
        """Aligned memory that only this thread uses."""
        start = self._scratch_bytes
        self._scratch_bytes += sizes.ceildiv(nbytes, ALIGNMENT) * ALIGNMENT
        with self.f.at_entry():
            stride = self.f.load(I64, self._register(Register.SCRATCH_STRIDE), fixed=True)
            memory = self.f.load(PTR, self._register(Register.SCRATCH), fixed=True)
            return memory + stride * self._thread + self.size(start)

    def cleared_scratch(self, nbytes: Size) -> Val:
        address = self.scratch(nbytes)
        self.f.clear(address, self.size(nbytes))
        return address

    @cached_property
    def zeros(self) -> Val:
        """Where a vector is read from when its own address may be out of range."""
        with self.f.at_entry():
            widest = I64.times(self.target.lanes * costs.INTERLEAVED)
            address = self.f.stack(widest)
            self.f.store(self.f.constant(widest, 0), address)
            return address

    def report(self, origin: Origin, index: Val, size: Val) -> None:
        """An index is out of range. The first report wins, and ends the run after this kernel."""
        number = self._lookups.setdefault(origin, len(self._lookups) + 1)
        with self.f.when(Atomic(self._register(Register.FAULT)).compare_exchange(0, number)):
            self.f.store(index, self._register(Register.FAULT_INDEX))
            self.f.store(size, self._register(Register.FAULT_SIZE))

    def share(self, units: Size, work: Size) -> tuple[Val, Val, Size]:
        """Divide units of work evenly. Gives this task's range of them, and the number of tasks."""
        wanted = sizes.clamp(work // _CYCLES_PER_TASK, 1, THREADS * _TASKS_PER_THREAD)
        return self.share_evenly(units, wanted)

    def share_evenly(self, units: Size, most_tasks: Size = _MOST_TASKS) -> tuple[Val, Val, Size]:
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

"""The LLVM function that runs one task of a kernel: its arguments, scratch memory and launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.llvm import I64, PTR, Function, Module, Type, Val, part_of
from tensorkiln.backends.cpu.llvm.atomics import Atomic
from tensorkiln.graph import Origin, Size, TensorType, sizes
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.runtime.instructions import Register
from tensorkiln.schedule.buffers import Buffer, Offset
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.memory import ALIGNMENT

_TASKS_PER_THREAD = 4  # so that work can be stolen from a slow thread
_CYCLES_PER_TASK = 1500
_MAX_TASKS = 2**20


@dataclass(eq=False)
class Derived:
    """Constant data that is made from some of a kernel's weights, as by packing them."""

    source: Array
    derive: Callable[[Array], Buffer]

    @cached_property
    def buffer(self) -> Buffer:
        return self.derive(self.source)


def argument_of(item: Size | Buffer | Derived | Offset) -> Size | Buffer:
    if isinstance(item, Offset):
        return item.size
    return item.buffer if isinstance(item, Derived) else item


class Routine:
    """Sizes and buffers become numbered arguments, so similar layers get the same function.

    A fixed size becomes a literal again if all the layers that share the function agree on it.
    """

    def __init__(self, module: Module) -> None:
        self.f = Function(module, [PTR, PTR, I64, I64])
        self.target = module.target
        self._registers, self._operands, self.task, self._thread = self.f.parameters
        self.arguments: list[Size | Buffer | Derived | Offset] = []
        self._shared: dict[Hashable, Val] = {}
        self._lookups: dict[Origin, int] = {}
        self._scratch_bytes: Size = 0
        self.thread_local: dict[Buffer, Val] = {}  # buffers in this thread's scratch memory
        self.mutable: set[Buffer] = set()  # loads from these must not be hoisted or merged
        self.has_literal_sizes = False  # without them, LLVM keeps no stack memory in registers

    def size(self, size: Size) -> Val:
        """A size that does not depend on the kernel's loops. The caller evaluates it.

        Each call gives another argument: sizes that are equal in this layer may differ in the next.
        """
        if self.has_literal_sizes and isinstance(size, int):
            return self.f.integer(size)
        self.arguments.append(size)
        return self.f.input(self._registers, self._operands, len(self.arguments) - 1, size)

    def stride(self, size: Size, buffer: Buffer | None) -> Val:
        """Like `size`, for a factor of indices. Those of one buffer share it, and so their code."""
        if (size, buffer) not in self._shared:
            self._shared[size, buffer] = self.size(size)
        return self._shared[size, buffer]

    def address(self, buffer: Buffer | Derived) -> Val:
        if isinstance(buffer, Buffer) and buffer in self.thread_local:
            return self.thread_local[buffer]
        return self._operand(buffer, PTR)

    def offset(self, offset: Offset) -> Val:
        return self._operand(offset, I64)

    def _operand(self, operand: Buffer | Derived | Offset, type: Type) -> Val:
        if operand not in self._shared:
            with self.f.at_entry():
                number = self.f.load(I64, self._operands.offset(I64, len(self.arguments)))
                self._shared[operand] = self.f.load(type, self._registers.offset(I64, number))
            self.arguments.append(operand)
        return self._shared[operand]

    def table(self, array: Array) -> Val:
        """The address of constant data, which becomes one of the program's weights."""
        return self.address(Buffer(TensorType.of(array), array))

    def scratch(self, nbytes: Size) -> Val:
        """Aligned memory that only this thread uses."""
        start = self._scratch_bytes
        self._scratch_bytes += sizes.ceildiv(nbytes, ALIGNMENT) * ALIGNMENT
        with self.f.at_entry():
            stride = self.f.load(I64, self._register(Register.SCRATCH_STRIDE), fixed=True)
            memory = self.f.load(PTR, self._register(Register.SCRATCH), fixed=True)
            return memory + stride * self._thread + self.size(start)

    def scratch_of(self, owner: Val, owners: Size, nbytes: Size) -> Val:
        """Scratch memory for one of some rows, say. Fewer rows than threads take less of it.

        The threads that work for one owner then get the same memory. A routine that uses this must
        not use `scratch`.
        """
        start, nbytes = self._scratch_bytes, sizes.ceildiv(nbytes, ALIGNMENT) * ALIGNMENT
        total = nbytes * sizes.minimum(owners, THREADS)
        self._scratch_bytes += sizes.ceildiv(total, THREADS * ALIGNMENT) * ALIGNMENT
        memory = self.f.load(PTR, self._register(Register.SCRATCH), fixed=True)
        slot = (self.size(owners) <= self.size(THREADS)).select(owner, self._thread)
        return memory + self.size(start * THREADS) + slot * self.size(nbytes)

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
        self, units: Size, work: Size, per_thread: Size = _TASKS_PER_THREAD
    ) -> tuple[Val, Val, Size]:
        """Like `split`, with no more tasks than `work` cycles are worth."""
        wanted = sizes.clamp(work // _CYCLES_PER_TASK, 1, THREADS * per_thread)
        return self.split(units, wanted)

    def split(self, units: Size, most_tasks: Size = _MAX_TASKS) -> tuple[Val, Val, Size]:
        """Divide `range(units)` evenly. Returns this task's start and end, and the task count."""
        tasks = sizes.minimum(units, most_tasks)
        return *part_of(self.task, self.size(units), self.size(tasks)), tasks

    def launch(self, kind: str, tasks: Size, work: Size) -> Launch:
        name = self.f.module.merge(self.f, "kernel")
        arguments = tuple(map(argument_of, self.arguments))
        return Launch(name, arguments, tasks, work, self._scratch_bytes, tuple(self._lookups), kind)

    def _register(self, register: Register) -> Val:
        return self._registers.offset(I64, register)

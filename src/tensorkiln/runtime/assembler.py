"""From a schedule, and a way to launch each of its kernels, to an executable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tensorkiln.errors import GraphError, PassError
from tensorkiln.graph import Origin, Size, Symbol, sizes
from tensorkiln.operators.control import Fail
from tensorkiln.runtime import executable, explanation
from tensorkiln.runtime.executable import Executable, Located
from tensorkiln.runtime.instructions import HEADER_WORDS, Opcode, Register
from tensorkiln.runtime.storage import WeightStore
from tensorkiln.schedule import Schedule, steps
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.kernels import Kernel
from tensorkiln.schedule.memory import Slot, plan_memory
from tensorkiln.tensor.memory import ALIGNMENT

_ARRAY_DATA = object.__basicsize__  # a NumPy array's first field points to its elements

THREADS = Symbol("#threads", 2**15)

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


class Section:
    """Words of code. Its jumps count from its own start until it is placed."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self._targets: list[int] = []

    def emit(self, opcode: Opcode, *operands: int) -> None:
        self.words += [opcode, HEADER_WORDS + len(operands), *operands]

    def jump(self, small: int, large: int, target: int = 0) -> int:
        """Gives the word that holds the target, for `land` to fill in."""
        self.emit(Opcode.JUMP, small, large, target)
        self._targets.append(len(self.words) - 1)
        return self._targets[-1]

    def land(self, jump: int) -> None:
        self.words[jump] = len(self.words)

    @contextmanager
    def unless_at_most(self, small: int, large: int) -> Iterator[None]:
        jump = self.jump(small, large)
        yield
        self.land(jump)

    def placed_at(self, start: int) -> list[int]:
        words = list(self.words)
        for word in self._targets:
            words[word] += start
        return words


class Machine:
    """Sizes that follow from the inputs' shapes are worked out once, in the prologue."""

    def __init__(self, early: Iterable[Symbol]) -> None:
        self.registers = [0] * len(Register)
        self.requests: list[executable.Request] = []
        self.prologue, self.body = Section(), Section()
        self._symbols = {symbol: self.register() for symbol in early}
        self._symbols[THREADS] = Register.THREADS
        self._early = frozenset(self._symbols)
        self._lasting: dict[Size, int] = {}
        self._passing: dict[Size, int] = {}

    def register(self, initial: int = 0) -> int:
        self.registers.append(initial)
        return len(self.registers) - 1

    def request(self, section: Section, request: executable.Request) -> None:
        section.emit(Opcode.YIELD, len(self.requests))
        self.requests.append(request)

    def is_early(self, symbols: frozenset[Symbol]) -> bool:
        return symbols <= self._early

    def define(self, symbol: Symbol) -> int:
        """The register of a symbol that is about to get a new value."""
        self.forget_sizes()
        if symbol not in self._symbols:
            self._symbols[symbol] = self.register()
        return self._symbols[symbol]

    def forget_sizes(self) -> None:
        self._passing.clear()

    def compute(self, section: Section, opcode: Opcode, a: int, b: int) -> int:
        result = self.register()
        section.emit(opcode, result, a, b)
        return result

    def size(self, size: Size) -> int:
        if isinstance(size, Symbol):
            if size not in self._symbols:
                raise GraphError(f"nothing gives the size {size} a value")
            return self._symbols[size]
        is_early = not isinstance(size, sizes.Expr) or self.is_early(size.symbols)
        known, section = (self._lasting, self.prologue) if is_early else (self._passing, self.body)
        if size not in known:
            known[size] = self._evaluated(size, section)
        return known[size]

    def _evaluated(self, size: Size, section: Section) -> int:
        def combined(opcode: Opcode, registers: Iterable[int]) -> int:
            return reduce(lambda a, b: self.compute(section, opcode, a, b), registers)

        if not isinstance(size, sizes.Expr):
            return self.register(min(max(size, _LOWEST), _HIGHEST))
        if isinstance(size, sizes.Application):
            return combined(Opcode[size.function.upper()], map(self.size, size.operands))
        terms: list[list[Size]] = [
            [*atoms] if atoms and scale == 1 else [*atoms, scale] for atoms, scale in size.terms
        ]
        return combined(Opcode.ADD, (combined(Opcode.MULTIPLY, map(self.size, it)) for it in terms))


@dataclass(frozen=True)
class Launch:
    """`work` is a guess at the cycles that all tasks take; `scratch` is bytes for each thread."""

    function: str
    arguments: tuple[Size | Buffer, ...]
    tasks: Size
    work: Size
    scratch: Size
    lookups: tuple[Origin, ...]
    kind: str


def assemble(schedule: Schedule, launches: Mapping[Kernel, Launch]) -> Executable:
    return _Assembler(schedule, launches).assemble()


class _Assembler:
    def __init__(self, schedule: Schedule, launches: Mapping[Kernel, Launch]) -> None:
        self._schedule, self._launches = schedule, launches
        self._machine = machine = Machine(schedule.input_symbols)
        self._addresses: dict[Buffer, int] = defaultdict(machine.register)
        self._kernels: dict[str, int] = defaultdict(machine.register)
        self._capacities: dict[Slot, int] = defaultdict(machine.register)
        self._labels: dict[steps.Label, int] = {}
        self._jumps: dict[steps.Label, list[int]] = defaultdict(list)
        self._calls: dict[int, executable.CallSite] = {}
        self._explained: list[explanation.Step] = []
        self._handles = {buffer: self._handle(buffer) for buffer in schedule.preallocated_outputs}
        self._slots = plan_memory(schedule, external=self._handles)
        homes: dict[Slot, int] = defaultdict(machine.register)
        self._addresses.update({buffer: homes[slot] for buffer, slot in self._slots.items()})
        self._homes = homes

    def assemble(self) -> Executable:
        machine, schedule, store = self._machine, self._schedule, WeightStore()
        inputs = tuple(map(self._handle, schedule.inputs))
        _require_every_buffer_written(schedule)
        for step in schedule.steps:
            self._reserve_for(step)
            self._step(step)
        outputs = [
            executable.Output(self._located(it), self._handles.get(it.buffer))
            for it in schedule.outputs
        ]
        arena_bytes = self._lay_out_arena()
        for section in (machine.prologue, machine.body):
            machine.request(section, executable.Done())
        start = len(machine.prologue.words)
        constants = [(it.data, at) for it, at in self._addresses.items() if it.data is not None]
        return Executable(
            code=np.array(machine.prologue.words + machine.body.placed_at(start), np.int64),
            registers=np.array(machine.registers, np.int64),
            requests=tuple(machine.requests),
            body=start,
            inputs=inputs,
            free_sizes={machine.size(it): at for it, at in schedule.input_symbols.items()},
            outputs=tuple(outputs),
            arena_bytes=arena_bytes,
            kernels={register: name for name, register in self._kernels.items()},
            weights={register: store.keep(data) for data, register in constants},
            calls={start + word: call for word, call in self._calls.items()},
            steps=tuple(self._explained),
        )

    # Memory

    def _handle(self, buffer: Buffer) -> int:
        handle = self._machine.register()
        self._machine.body.emit(Opcode.LOAD, self._addresses[buffer], handle, _ARRAY_DATA)
        return handle

    def _located(self, tensor: steps.Tensor) -> Located:
        shape = tuple(map(self._machine.size, tensor.type.shape))
        return Located(self._addresses[tensor.buffer], tensor.type.dtype, shape)

    def _lay_out_arena(self) -> int:
        machine, prologue = self._machine, self._machine.prologue
        offsets, total = {}, machine.size(0)
        for slot, home in self._homes.items():
            if not slot.grows:
                padded = (machine.size(_aligned(nbytes)) for nbytes in slot.sizes)
                room = reduce(lambda a, b: machine.compute(prologue, Opcode.MAX, a, b), padded)
                offsets[home], total = total, machine.compute(prologue, Opcode.ADD, total, room)
        arena = machine.register()
        self._reserve(prologue, executable.Growth(total, arena, machine.register(), False))
        for home, offset in offsets.items():
            prologue.emit(Opcode.ADD, home, arena, offset)
        return total

    def _reserve_for(self, step: steps.Step) -> None:
        for buffer in step.writes:
            if (slot := self._slots.get(buffer)) and slot.grows:
                needed = self._machine.size(buffer.type.nbytes)
                growth = executable.Growth(needed, self._homes[slot], self._capacities[slot], True)
                self._reserve(self._machine.body, growth)

    def _reserve(self, section: Section, growth: executable.Growth) -> None:
        with section.unless_at_most(growth.needed, growth.capacity):
            self._machine.request(section, growth)

    # Steps

    def _step(self, step: steps.Step) -> None:
        machine, body = self._machine, self._machine.body
        match step:
            case Kernel():
                self._call(step, self._launches[step])
            case steps.NumpyStep():
                self._foreign(step)
            case steps.Check():
                self._check(step)
            case steps.Assign():
                zero = machine.size(0)
                held = [machine.size(size) for size in step.values.values()]
                copies = [machine.compute(body, Opcode.ADD, it, zero) for it in held]
                for symbol, copy in zip(step.values, copies, strict=True):
                    body.emit(Opcode.ADD, machine.define(symbol), copy, zero)
            case steps.Read():
                width = step.source.type.dtype.itemsize
                opcode = Opcode.LOAD_BYTE if width == 1 else Opcode.LOAD
                for number, symbol in enumerate(step.symbols):
                    source = self._addresses[step.source]
                    body.emit(opcode, machine.define(symbol), source, number * width)
            case steps.Transfer():
                start, nbytes = machine.size(step.start), machine.size(step.nbytes)
                target = machine.compute(body, Opcode.ADD, self._addresses[step.target], start)
                body.emit(Opcode.COPY, target, self._addresses[step.source], nbytes)
            case steps.Label():
                machine.forget_sizes()
                self._labels[step] = len(body.words)
                for jump in self._jumps[step]:
                    body.land(jump)
            case steps.Jump():
                zero, margin = machine.size(0), machine.size(step.margin)
                jump = body.jump(zero, margin, self._labels.get(step.target, 0))
                self._jumps[step.target].append(jump)

    def _check(self, step: steps.Check) -> None:
        machine, guard = self._machine, step.guard
        is_early = step.depth == 0 and machine.is_early(guard.symbols)
        section = machine.prologue if is_early else machine.body
        shown = tuple(map(machine.size, guard.shown))
        with section.unless_at_most(machine.size(0), machine.size(guard.margin)):
            machine.request(section, executable.Violation(guard.message, step.origin, shown))

    def _call(self, kernel: Kernel, launch: Launch) -> None:
        machine = self._machine
        if launch.scratch != 0:
            needed = machine.size(launch.scratch)
            scratch = executable.Growth(needed, Register.SCRATCH, Register.SCRATCH_STRIDE, False)
            self._reserve(machine.body, scratch)
        operands = [
            self._addresses[it] if isinstance(it, Buffer) else machine.size(it)
            for it in (launch.tasks, launch.work, *launch.arguments)
        ]
        machine.body.emit(Opcode.CALL, self._kernels[launch.function], *operands)
        call = executable.CallSite(len(self._explained), launch.lookups)
        self._calls[len(machine.body.words)] = call
        results, covered = _describe(kernel.writes), kernel.covers
        self._explained.append(explanation.Step(launch.kind, results, covered, True, kernel.depth))

    def _foreign(self, step: steps.NumpyStep) -> None:
        machine, op = self._machine, step.op
        inputs = tuple(map(self._located, step.inputs))
        symbols = {symbol: machine.size(symbol) for symbol in op.symbols - set(op.defines)}
        symbols |= {symbol: machine.define(symbol) for symbol in op.defines}
        results = tuple((self._addresses[it], it.type.dtype) for it in step.results)
        call = executable.ForeignCall(op, step.origin, inputs, results, symbols)
        machine.request(machine.body, call)
        if not isinstance(op, Fail):
            kind, made = f"{op.name} in NumPy", _describe(step.results)
            self._explained.append(explanation.Step(kind, made, (step.origin,), False, step.depth))


def _require_every_buffer_written(schedule: Schedule) -> None:
    """A fault of the compiler's must not end in reading memory that nothing has provided."""
    written = set(schedule.inputs)
    for step in schedule.steps:
        written.update(step.produces)
    for step in schedule.steps:
        for buffer in step.reads:
            if buffer not in written and buffer.data is None and buffer.type.size != 0:
                raise PassError(f"the schedule reads a {buffer.type} that no step writes")


def _aligned(nbytes: Size) -> Size:
    return sizes.ceildiv(nbytes, ALIGNMENT) * ALIGNMENT


def _describe(buffers: list[Buffer]) -> str:
    return ", ".join(str(buffer.type) for buffer in buffers)

"""The assembler: turns a schedule and its kernels' launches into an executable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import groupby

import numpy as np

from tensorkiln.errors import GraphError, PassError
from tensorkiln.graph import Origin, Size, Symbol, sizes
from tensorkiln.operators.control import Fail
from tensorkiln.runtime import executable, explanation
from tensorkiln.runtime.executable import Allocation, Executable, TensorRegisters
from tensorkiln.runtime.instructions import HEADER_WORDS, Opcode, Register, Stop
from tensorkiln.runtime.storage import WeightStore
from tensorkiln.schedule import Schedule, steps
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.kernels import Kernel
from tensorkiln.schedule.memory import Slot, plan_memory
from tensorkiln.tensor.memory import ALIGNMENT

THREADS = Symbol("#threads", 2**15)

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


class _Section:
    """The prologue or the body. Jump targets are relative to its start until it is placed."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self._targets: list[int] = []

    def emit(self, opcode: Opcode, *operands: int) -> None:
        self.words += [opcode, HEADER_WORDS + len(operands), *operands]

    def jump(self, small: int, large: int, target: int = 0) -> int:
        """Jump if `small <= large`. Returns the word that holds the target, for `patch_jump`."""
        self.emit(Opcode.JUMP, small, large, target)
        self._targets.append(len(self.words) - 1)
        return self._targets[-1]

    def patch_jump(self, jump: int) -> None:
        self.words[jump] = len(self.words)

    @contextmanager
    def unless_at_most(self, small: int, large: int) -> Iterator[None]:
        jump = self.jump(small, large)
        yield
        self.patch_jump(jump)

    def placed_at(self, start: int) -> list[int]:
        words = list(self.words)
        for word in self._targets:
            words[word] += start
        return words


class _Emitter:
    """Allocates registers and emits the arithmetic of sizes.

    Sizes that depend only on the inputs' shapes are computed once, in the prologue.
    """

    def __init__(self, input_symbols: Iterable[Symbol]) -> None:
        self.registers = [0] * len(Register)
        self.requests: list[executable.Request] = []
        self.prologue, self.body = _Section(), _Section()
        self._symbols = {symbol: self.register() for symbol in input_symbols}
        self._symbols[THREADS] = Register.THREADS
        self._prologue_symbols = frozenset(self._symbols)
        self._sizes: dict[Size, int] = {}
        self._body_sizes: list[Size] = []

    def register(self, initial: int = 0) -> int:
        self.registers.append(initial)
        return len(self.registers) - 1

    def request(self, section: _Section, request: executable.Request) -> None:
        section.emit(Opcode.YIELD, len(self.requests))
        self.requests.append(request)

    def in_prologue(self, symbols: frozenset[Symbol]) -> bool:
        return symbols <= self._prologue_symbols

    def define(self, symbol: Symbol) -> int:
        """The register of a symbol that is about to get a new value."""
        if symbol in self._symbols:
            self.forget_sizes()
        else:
            self._symbols[symbol] = self.register()
        return self._symbols[symbol]

    def forget_sizes(self) -> None:
        """The body must compute its sizes again: a symbol changes, or control flow merges."""
        while self._body_sizes:
            del self._sizes[self._body_sizes.pop()]

    def compute(self, section: _Section, opcode: Opcode, a: int, b: int) -> int:
        result = self.register()
        section.emit(opcode, result, a, b)
        return result

    def size(self, size: Size) -> int:
        if isinstance(size, Symbol):
            if size not in self._symbols:
                raise GraphError(f"nothing gives the size {size} a value")
            return self._symbols[size]
        if size not in self._sizes:
            for part in sizes.applications_in(size, self._sizes):
                self._add_size(part)
            self._add_size(size)
        return self._sizes[size]

    def _add_size(self, size: Size) -> None:
        if size in self._sizes:
            return
        in_prologue = not isinstance(size, sizes.Expr) or self.in_prologue(size.symbols)
        self._sizes[size] = self._evaluated(size, self.prologue if in_prologue else self.body)
        self._body_sizes += [] if in_prologue else [size]

    def _evaluated(self, size: Size, section: _Section) -> int:
        def combined(opcode: Opcode, registers: Iterable[int]) -> int:
            return reduce(lambda a, b: self.compute(section, opcode, a, b), registers)

        if not isinstance(size, sizes.Expr):
            return self.register(min(max(size, _LOWEST), _HIGHEST))
        if isinstance(size, sizes.Application):
            if size.function == "group":
                return self.size(size.operands[0])
            return combined(Opcode[size.function.upper()], map(self.size, size.operands))
        terms: list[list[Size]] = [
            [*atoms] if atoms and scale == 1 else [*atoms, scale] for atoms, scale in size.terms
        ]
        return combined(Opcode.ADD, (combined(Opcode.MULTIPLY, map(self.size, it)) for it in terms))


@dataclass(frozen=True)
class Launch:
    """How to call one kernel.

    `work` estimates the cycles of all its tasks, `scratch` is bytes per thread, and `lookups` has
    the node behind each of its index checks.
    """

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
        self._emitter = emitter = _Emitter(schedule.input_symbols)
        self._addresses: dict[Buffer, int] = defaultdict(emitter.register)
        self._kernels: dict[str, int] = defaultdict(emitter.register)
        self._capacities: dict[Slot, int] = defaultdict(emitter.register)
        self._switches: dict[tuple[int, ...], int] = defaultdict(lambda: emitter.register(1))
        self._labels: dict[steps.Label, int] = {}
        self._jumps: dict[steps.Label, list[int]] = defaultdict(list)
        self._index_checks: dict[int, tuple[Origin, ...]] = {}
        self._explained: list[explanation.Step] = []
        self._preallocated = set(schedule.preallocated_outputs)
        self._donated = schedule.donated
        self._slots = plan_memory(schedule, external=self._preallocated | self._donated)
        self._slot_addresses: dict[Slot, int] = defaultdict(emitter.register)
        self._addresses |= {it: self._slot_addresses[slot] for it, slot in self._slots.items()}
        self._addresses |= {it: self._addresses[home] for it, home in schedule.homes.items()}

    def assemble(self) -> Executable:
        emitter, schedule, store = self._emitter, self._schedule, WeightStore()
        inputs = tuple(self._addresses[buffer] for buffer in schedule.inputs)
        _require_every_buffer_written(schedule)
        for needed_by, run in groupby(schedule.steps, lambda step: step.needed_by):
            with self._if_wanted(needed_by):
                for step in run:
                    self._reserve_for(step)
                    self._flag_overwriting(step)
                    self._step(step)
        late = schedule.late_outputs & self._slots.keys()
        outputs = [
            executable.Output(self._tensor(it), it.buffer in self._preallocated, it.buffer in late)
            for it in schedule.outputs
        ]
        arena_bytes = self._lay_out_arena()
        for section in (emitter.prologue, emitter.body):
            section.emit(Opcode.YIELD, Stop.DONE)
        start, vocabulary = len(emitter.prologue.words), schedule.vocabulary
        constants = [(it.data, at) for it, at in self._addresses.items() if it.data is not None]
        return Executable(
            code=np.array(emitter.prologue.words + emitter.body.placed_at(start), np.int64),
            registers=np.array(emitter.registers, np.int64),
            requests=tuple(emitter.requests),
            body=start,
            inputs=inputs,
            free_sizes={emitter.size(it): at for it, at in schedule.input_symbols.items()},
            outputs=tuple(outputs),
            aliases=schedule.aliases,
            arena_bytes=arena_bytes,
            kernels={register: name for name, register in self._kernels.items()},
            weights={register: store.keep(data) for data, register in constants},
            index_checks={start + word: it for word, it in self._index_checks.items()},
            steps=tuple(self._explained),
            switches={register: outputs for outputs, register in self._switches.items()},
            strings=vocabulary.strings if vocabulary else None,
            string_inputs=vocabulary.inputs if vocabulary else (),
            string_outputs=vocabulary.outputs if vocabulary else (),
        )

    # Memory

    def _tensor(self, tensor: steps.Tensor) -> TensorRegisters:
        shape = tuple(map(self._emitter.size, tensor.type.shape))
        return TensorRegisters(self._addresses[tensor.buffer], tensor.type.dtype, shape)

    def _lay_out_arena(self) -> int:
        emitter, prologue = self._emitter, self._emitter.prologue
        offsets, total = {}, emitter.size(0)
        for slot, address in self._slot_addresses.items():
            if not slot.grows:
                padded = (emitter.size(_aligned(nbytes)) for nbytes in slot.sizes)
                nbytes = reduce(lambda a, b: emitter.compute(prologue, Opcode.MAX, a, b), padded)
                offsets[address], total = (
                    total,
                    emitter.compute(prologue, Opcode.ADD, total, nbytes),
                )
        arena = emitter.register()
        self._reserve(prologue, Allocation(total, arena, emitter.register()))
        for address, offset in offsets.items():
            prologue.emit(Opcode.ADD, address, arena, offset)
        return total

    def _reserve_for(self, step: steps.Step) -> None:
        for buffer in step.writes:
            if (slot := self._slots.get(buffer)) and slot.grows:
                needed = self._emitter.size(buffer.type.nbytes)
                address, capacity = self._slot_addresses[slot], self._capacities[slot]
                block = Allocation(needed, address, capacity, keeps_contents=True)
                self._reserve(self._emitter.body, block)

    def _flag_overwriting(self, step: steps.Step) -> None:
        if self._donated and not self._donated.isdisjoint(step.writes):
            zero, one = self._emitter.size(0), self._emitter.size(1)
            self._emitter.body.emit(Opcode.ADD, Register.OVERWRITING, zero, one)

    def _reserve(self, section: _Section, block: Allocation) -> None:
        with section.unless_at_most(block.needed, block.capacity):
            self._emitter.request(section, block)

    # Steps

    @contextmanager
    def _if_wanted(self, outputs: tuple[int, ...] | None) -> Iterator[None]:
        if outputs is None:
            yield
            return
        with self._emitter.body.unless_at_most(self._switches[outputs], self._emitter.size(0)):
            yield
        self._emitter.forget_sizes()

    def _step(self, step: steps.Step) -> None:
        emitter, body = self._emitter, self._emitter.body
        match step:
            case Kernel():
                self._call(step, self._launches[step])
            case steps.NumpyStep():
                self._numpy_call(step)
            case steps.Check():
                self._check(step)
            case steps.Assign():
                zero = emitter.size(0)  # a parallel assignment, so all values are copied first
                values = [emitter.size(size) for size in step.values.values()]
                copies = [emitter.compute(body, Opcode.ADD, it, zero) for it in values]
                for symbol, copy in zip(step.values, copies, strict=True):
                    body.emit(Opcode.ADD, emitter.define(symbol), copy, zero)
            case steps.Read():
                width = step.source.type.dtype.itemsize
                opcode = Opcode.LOAD_BYTE if width == 1 else Opcode.LOAD
                for number, symbol in enumerate(step.symbols):
                    source = self._addresses[step.source]
                    body.emit(opcode, emitter.define(symbol), source, number * width)
            case steps.Draw():
                register = emitter.define(step.symbol)
                emitter.request(body, executable.KeyRequest(register, step.stream, step.seed))
            case steps.Transfer():
                start, nbytes = emitter.size(step.start), emitter.size(step.nbytes)
                target = emitter.compute(body, Opcode.ADD, self._addresses[step.target], start)
                body.emit(Opcode.COPY, target, self._addresses[step.source], nbytes)
            case steps.Label():
                emitter.forget_sizes()
                self._labels[step] = len(body.words)
                for jump in self._jumps[step]:
                    body.patch_jump(jump)
            case steps.Jump():
                zero, margin = emitter.size(0), emitter.size(step.margin)
                jump = body.jump(zero, margin, self._labels.get(step.target, 0))
                self._jumps[step.target].append(jump)

    def _check(self, step: steps.Check) -> None:
        emitter, guard = self._emitter, step.guard
        in_prologue = step.depth == 0 and emitter.in_prologue(guard.symbols)
        section = emitter.prologue if in_prologue else emitter.body
        shown = tuple(map(emitter.size, guard.shown))
        with section.unless_at_most(emitter.size(0), emitter.size(guard.margin)):
            emitter.request(section, executable.GuardFailure(guard.message, step.origin, shown))

    def _call(self, kernel: Kernel, launch: Launch) -> None:
        emitter = self._emitter
        if launch.scratch != 0:
            needed = emitter.size(launch.scratch)
            scratch = Allocation(needed, Register.SCRATCH, Register.SCRATCH_STRIDE, per_thread=True)
            self._reserve(emitter.body, scratch)
        operands = [
            self._addresses[it] if isinstance(it, Buffer) else emitter.size(it)
            for it in (launch.tasks, launch.work, *launch.arguments)
        ]
        emitter.body.emit(Opcode.CALL, self._kernels[launch.function], *operands)
        self._index_checks[len(emitter.body.words)] = launch.lookups
        results, covered = _describe(kernel.writes), kernel.covers
        self._explained.append(explanation.Step(launch.kind, results, covered, True, kernel.depth))

    def _numpy_call(self, step: steps.NumpyStep) -> None:
        emitter, op = self._emitter, step.op
        inputs = tuple(map(self._tensor, step.inputs))
        symbols = {symbol: emitter.size(symbol) for symbol in op.symbols - set(op.defines)}
        symbols |= {symbol: emitter.define(symbol) for symbol in op.defines}
        results = tuple((self._addresses[it.buffer], it.type.dtype) for it in step.results)
        call = executable.NumpyCall(op, step.origin, inputs, results, symbols)
        emitter.request(emitter.body, call)
        if not isinstance(op, Fail):
            kind, made = f"{op.name} in NumPy", _describe(step.results)
            self._explained.append(explanation.Step(kind, made, (step.origin,), False, step.depth))


def _require_every_buffer_written(schedule: Schedule) -> None:
    """A compiler bug must not make a kernel read through an address that was never set."""
    written = set(schedule.inputs)
    for step in schedule.steps:
        written.update(step.produces)
    for step in schedule.steps:
        for buffer in step.reads:
            if buffer not in written and buffer.data is None and buffer.type.size != 0:
                raise PassError(f"the schedule reads a {buffer.type} that no step writes")


def _aligned(nbytes: Size) -> Size:
    return sizes.ceildiv(nbytes, ALIGNMENT) * ALIGNMENT


def _describe(buffers: list[Buffer] | list[steps.Tensor]) -> str:
    return ", ".join(str(buffer.type) for buffer in buffers)

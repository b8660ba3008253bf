"""Generates the native interpreter of the bytecode. `runtime.host` describes how to call it."""

from __future__ import annotations

from functools import cache

from tensorkiln.backends.cpu.llvm import (
    I1,
    I8,
    I64,
    PTR,
    Function,
    Module,
    Operand,
    Type,
    Val,
    Variable,
)
from tensorkiln.backends.cpu.llvm.atomics import Atomic
from tensorkiln.backends.cpu.system.toolchain import object_code
from tensorkiln.backends.cpu.threadpool.layout import RESUME, WORK
from tensorkiln.backends.cpu.threadpool.work_stealing import (
    MAX_SHARED_TASKS,
    Job,
    Pool,
    in_order,
    write_worker,
)
from tensorkiln.runtime.instructions import HEADER_WORDS, Opcode, Register, Stop
from tensorkiln.runtime.target import Target

MIN_PARALLEL_CYCLES = 12_000  # a smaller kernel runs on the calling thread alone
MIN_CYCLES_PER_THREAD = 1_500
_CYCLES_BEFORE_WAKING = 500_000
_CYCLES_PER_INSTRUCTION = 8


@cache
def interpreter_code(target: Target) -> bytes:
    """Object code for the interpreter and for the thread pool's worker loop."""
    module = Module(target)
    module.define(_InterpreterWriter(module).f, RESUME)
    module.define(write_worker(module), WORK)
    return object_code(module)


class _InterpreterWriter:
    def __init__(self, module: Module) -> None:
        self.f = f = Function(module, [PTR], I64)
        (self._registers,) = f.parameters
        code = self._get(Register.CODE, PTR)
        self._pool = Pool(self._get(Register.POOL, PTR))
        self._next = Variable(self._get(Register.NEXT))
        self._cycles_left = Variable(self._get(Register.TIME_SLICE))
        self._backwards = Variable(f.constant(I1, 0))
        cancellation = Atomic(self._get(Register.CANCELLATION, PTR))
        with f.repeat():
            with f.when((self._cycles_left.get() < 0) | (cancellation.get() > 0)):
                self._stop(Stop.PAUSE)
            self._here = self._next.get()
            instruction = code.offset(I64, self._here)
            self._operands = instruction.offset(I64, HEADER_WORDS)
            self._next.set(self._here + f.load(I64, instruction.offset(I64, 1)))
            for opcode in f.cases(f.load(I64, instruction), list(Opcode)):
                self._execute(Opcode(opcode))
            self._spend(_CYCLES_PER_INSTRUCTION)

    def _execute(self, opcode: Opcode) -> None:
        f = self.f
        match opcode:
            case Opcode.JUMP:
                with f.when(self._read(0) <= self._read(1)):
                    self._next.set(self._word(2))
                    self._backwards.set(self._backwards.get() ^ (self._word(2) < self._here))
            case Opcode.LOAD | Opcode.LOAD_BYTE:
                loaded = f.load(
                    I64 if opcode is Opcode.LOAD else I8, self._read(1, PTR) + self._word(2)
                )
                self._write(loaded if opcode is Opcode.LOAD else loaded.compare("ne", 0))
            case Opcode.COPY:
                operands = (self._read(0, PTR), self._read(1, PTR), self._read(2))
                f.invoke("llvm.memmove.p0.p0.i64", *operands, f.constant(I1, 0))
                self._spend(operands[2] >> 4)
            case Opcode.CALL:
                self._call()
            case Opcode.YIELD:
                f.store(f.integer(0), self._registers.offset(I64, Register.MISSING_THREADS))
                self._stop(self._word(0))
            case _:
                self._write(_arithmetic(opcode, self._read(1), self._read(2)))

    def _call(self) -> None:
        """Tasks run backwards in every other round of a loop.

        A round then starts on the data that the last one ended on, which is still in the cache.
        While the pool serves another caller, this one works alone, and asks again after each task.
        """
        f, pool, backwards = self.f, self._pool, self._backwards.get()
        tasks, work = self._read(1), self._read(2).max(0)
        job = Job(self._read(0, PTR), self._registers, self._operands.offset(I64, 3), work)
        threads, done = self._threads_for(tasks, work), Variable(f.integer(0))
        with f.repeat() as leave_if:
            left = tasks - done.get()
            with f.when(threads.min(left) > 1), pool.if_free():
                first, shared = backwards.select(0, done.get()), job._replace(cycles=work // tasks)
                pool.run(shared, first, left, backwards, threads.min(left))
                done.set(tasks)
            leave_if(done.get() >= tasks)
            job.run(in_order(done.get(), 0, tasks, backwards), 0)
            done.set(done.get() + 1)
        self._spend(work)
        with f.when(self._get(Register.FAULT) > 0):
            self._stop(Stop.FAULT)

    def _threads_for(self, tasks: Val, work: Val) -> Val:
        started = self._get(Register.THREADS) - self._get(Register.MISSING_THREADS)
        is_shared = (work > MIN_PARALLEL_CYCLES) & (tasks <= MAX_SHARED_TASKS)
        worthwhile = is_shared.select(work // MIN_CYCLES_PER_THREAD, 1)
        wanted = started.min(tasks).min(worthwhile)
        awake = self._pool.count_awake(wanted)
        with self.f.when(awake < wanted):
            self._wake_if_worthwhile(work)
        return awake

    def _wake_if_worthwhile(self, work: Val) -> None:
        """Waking takes longer than a small model's run, so it waits until enough has added up."""
        f, total = self.f, self._get(Register.WORK_ALONE).intrinsic("sadd.sat", work)
        is_due = total > _CYCLES_BEFORE_WAKING
        f.store(is_due.select(0, total), self._registers.offset(I64, Register.WORK_ALONE))
        with f.when(is_due):
            self._next.set(self._here)  # the CALL is repeated on resuming
            self._stop(Stop.WAKE_WORKERS)

    def _word(self, number: int) -> Val:
        return self.f.load(I64, self._operands.offset(I64, number))

    def _get(self, register: Operand, type: Type = I64) -> Val:
        return self.f.load(type, self._registers.offset(I64, register))

    def _read(self, number: int, type: Type = I64) -> Val:
        return self._get(self._word(number), type)

    def _write(self, value: Val) -> None:
        self.f.store(value.resized(I64, signed=False), self._registers.offset(I64, self._word(0)))

    def _spend(self, cycles: Operand) -> None:
        self._cycles_left.set(self._cycles_left.get().intrinsic("ssub.sat", cycles))

    def _stop(self, reason: Operand) -> None:
        self.f.store(self._next.get(), self._registers.offset(I64, Register.NEXT))
        self.f.ret(self.f.integer(reason))


def _arithmetic(opcode: Opcode, a: Val, b: Val) -> Val:
    match opcode:
        case Opcode.ADD:
            return a.intrinsic("sadd.sat", b)
        case Opcode.MULTIPLY:
            wide = a.resized(Type("i128")) * b.resized(Type("i128"))
            return wide.max(-(2**63)).min(2**63 - 1).resized(I64)
        case Opcode.FLOORDIV:
            dividend, divisor = a.max(1 - 2**63), b.equals(0).select(1, b)
            quotient = dividend.binary("sdiv", divisor)
            rounded_up = (quotient * divisor).compare("ne", dividend) & (dividend ^ divisor < 0)
            return b.equals(0).select(0, rounded_up.select(quotient - 1, quotient))
        case Opcode.MIN:
            return a.min(b)
        case Opcode.MAX:
            return a.max(b)
    return a.equals(1).select(b, a)

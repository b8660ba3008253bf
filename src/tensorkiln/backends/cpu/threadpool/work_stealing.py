"""Generates the native code by which threads share a kernel's tasks.

Each thread gets a contiguous range of tasks, so it tends to read the rows that it wrote in the
previous kernel, and the weights that it read in a loop's previous round. It claims them from the
front, and then steals from the back of the others' ranges. The caller works too, so a worker that
is late or asleep delays nothing.

One that is preempted in the middle of a task delays everyone. So a worker offers its core to the
operating system between tasks, well before its time slice ends. That costs next to nothing on an
idle machine. On a busy one, the worker gets only the time that others leave.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tensorkiln.backends.cpu.llvm import I64, PTR, Function, Module, Operand, Val, Variable, part_of
from tensorkiln.backends.cpu.llvm.atomics import Atomic, relax, yield_core
from tensorkiln.backends.cpu.threadpool.layout import BUSY, LINE_WORDS, QUEUES, awake_word

_FIELD_BITS = 24  # a range is one word: the job's threads, the first task, and the end
_FIELD = MAX_SHARED_TASKS = 2**_FIELD_BITS - 1
_SPIN_CYCLES = 64
_SPINS_BETWEEN_YIELDS = 1000
_SPINS_BEFORE_PARKING = 40_000  # under a millisecond on most processors
_CYCLES_BETWEEN_YIELDS = 600_000


class Job(NamedTuple):
    """A kernel, its arguments, and the estimated cycles of one task."""

    kernel: Val
    registers: Val
    operands: Val
    cycles: Val

    def run(self, task: Val, thread: Operand) -> None:
        f = task.function
        arguments = f"{self.registers}, {self.operands}, {task}, {f.integer(thread)}"
        f.do(f"call void {self.kernel.name}({arguments})")


def in_order(position: Val, first: Operand, end: Val, backwards: Val) -> Val:
    """The task at a position of a range, which is run from its end if `backwards`."""
    return backwards.select(end + first - 1 - position, position)


class _Queue:
    """One thread's tasks. It has its own copy of the job, so that all fits in one cache line."""

    def __init__(self, pool: Val, thread: Val) -> None:
        self._f, start = pool.function, pool.offset(I64, thread * LINE_WORDS + QUEUES)
        words = [start.offset(I64, number) for number in range(3 + len(Job._fields))]
        self.range, self.unfinished = map(Atomic, words[:2])
        self._mirror, *self._job = words[2:]  # the task at position 0, if they run backwards

    def fill(self, job: Job, first: Val, end: Val, backwards: Val, threads: Val) -> None:
        for value, address in zip(job, self._job, strict=True):
            self._f.store(value, address)
        self._f.store(in_order(self._f.integer(0), first, end, backwards), self._mirror)
        self.unfinished.set(end - first)
        self.range.set((threads << _FIELD_BITS | first) << _FIELD_BITS | end)

    @contextmanager
    def drain(self, thread: Val, is_own: Val) -> Iterator[Job]:
        """Run tasks until none is left. The caller's code follows each.

        The job is read only after a task is claimed, since the claim keeps it from ending.
        """
        f = self._f
        with f.repeat() as leave_if:
            word = self.range.get()
            threads, first, end = _fields(word)
            leave_if((first >= end) | (threads <= thread))
            claimed = word + is_own.select(1 << _FIELD_BITS, -1)
            with f.when(self.range.compare_exchange(word, claimed)):
                job = Job(*map(f.load, (PTR, PTR, PTR, I64), self._job))
                job.run(abs(is_own.select(first, end - 1) - f.load(I64, self._mirror)), thread)
                self.unfinished.subtract(f.integer(1))
                yield job


class Pool:
    """The pool's memory, as native code sees it."""

    def __init__(self, address: Val) -> None:
        self._address, self._f = address, address.function
        self._busy = Atomic(address.offset(I64, BUSY))

    def awake(self, thread: Val) -> Atomic:
        return Atomic(self._address.offset(I64, thread + awake_word(0)))

    def count_awake(self, threads: Val) -> Val:
        """How many of the first threads, the caller included, come before one that sleeps."""
        count = Variable(self._f.integer(1))
        with self._f.repeat() as leave_if:
            leave_if(count.get() >= threads)
            leave_if(self.awake(count.get()).get().equals(0))
            count.set(count.get() + 1)
        return count.get()

    @contextmanager
    def if_free(self) -> Iterator[None]:
        """The pool serves one caller at a time."""
        f = self._f
        with f.when(self._busy.get().equals(0)), f.when(self._busy.compare_exchange(0, 1)):
            yield
            self._busy.set(0)

    def run(self, job: Job, first: Val, count: Val, backwards: Val, threads: Val) -> None:
        """Run `count` tasks to their end. There must be one or more for each thread."""
        f = self._f
        with f.loop(0, threads) as thread:
            start, end = (first + it for it in part_of(thread, count, threads))
            _Queue(self._address, thread).fill(job, start, end, backwards, threads)
        with (
            f.loop(0, threads) as owner,
            _Queue(self._address, owner).drain(f.integer(0), owner.equals(0)),
        ):
            pass
        spins = Variable(f.integer(0))
        with f.loop(0, threads) as owner, f.repeat() as leave_if:
            leave_if(_Queue(self._address, owner).unfinished.get().equals(0))
            relax(f)
            spins.set(spins.get() + 1)
            with f.when(spins.get() > _SPINS_BETWEEN_YIELDS + job.cycles // _SPIN_CYCLES * 2):
                yield_core(f)  # the worker may be waiting for this very core


def write_worker(module: Module) -> Function:
    """The worker loop: it spins for jobs, and returns when there has been none for a while.

    It steals only at distances of 1, 2, 4 and so on, or many threads would spend a short job
    reading each other's queues. The caller looks into all of them.
    """
    f = Function(module, [PTR, I64])
    pool, thread = f.parameters
    idle, on_core = Variable(f.integer(0)), Variable(f.integer(0))

    def spend(cycles: Operand) -> None:
        on_core.set(on_core.get() + cycles)
        with f.when(on_core.get() > _CYCLES_BETWEEN_YIELDS):
            yield_core(f)
            on_core.set(f.integer(0))

    with f.repeat() as park_if:
        threads, first, end = _fields(_Queue(pool, thread).range.get())
        with f.when(first < end):
            distance = Variable(f.integer(0))
            with f.repeat() as leave_if:
                owner = thread + distance.get()
                owner = (owner < threads).select(owner, owner - threads)
                with _Queue(pool, owner).drain(thread, owner.equals(thread)) as job:
                    spend(job.cycles)
                distance.set((distance.get() * 2).max(1))
                leave_if(distance.get() >= threads)
            idle.set(f.integer(0))
        relax(f)
        spend(_CYCLES_BETWEEN_YIELDS // _SPINS_BETWEEN_YIELDS)
        idle.set(idle.get() + 1)
        park_if(idle.get() > _SPINS_BEFORE_PARKING)
    Pool(pool).awake(thread).set(0)
    return f


def _fields(word: Val) -> tuple[Val, Val, Val]:
    return word >> 2 * _FIELD_BITS, word >> _FIELD_BITS & _FIELD, word & _FIELD

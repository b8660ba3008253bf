"""Generates the native code by which threads share a kernel's tasks.

Each thread gets a contiguous range of tasks, so it tends to read the rows that it wrote in the
previous kernel. It claims them from the front, and then steals from the back of the others'
ranges. The caller works too, so a worker that is late or asleep delays nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.llvm import I64, PTR, Function, Module, Val, Variable, part_of
from tensorkiln.backends.cpu.llvm.atomics import Atomic, relax
from tensorkiln.backends.cpu.threadpool.layout import (
    BUSY,
    JOB,
    LINE_WORDS,
    THREAD_SLOTS,
    UNFINISHED,
    awake_word,
)

_FIELD_BITS = 24  # a range is one word: the job's threads, the first task, and the end
_FIELD = 2**_FIELD_BITS - 1
_SPINS_BEFORE_PARKING = 40_000  # under a millisecond on most processors


class Pool:
    """The pool's memory, as native code sees it."""

    def __init__(self, address: Val) -> None:
        self.address, self._f = address, address.function
        self.busy = Atomic(address.offset(I64, BUSY))
        self._unfinished = Atomic(address.offset(I64, UNFINISHED))

    def range(self, thread: Val) -> Atomic:
        return Atomic(self.address.offset(I64, thread * LINE_WORDS + THREAD_SLOTS))

    def awake(self, thread: Val) -> Atomic:
        return Atomic(self.address.offset(I64, thread * LINE_WORDS + awake_word(0)))

    def job(self, field: int) -> Val:
        """The address of a field of the current job: its kernel, registers or operands."""
        return self.address.offset(PTR, JOB + field)

    def run(self, job: Sequence[Val], tasks: Val, threads: Val) -> None:
        """Run a job to its end. The caller must have acquired `busy`, which this releases."""
        f = self._f
        for field, value in enumerate(job):
            f.store(value, self.job(field))
        self._unfinished.set(tasks)
        with f.loop(0, threads) as thread:
            first, end = part_of(thread, tasks, threads)
            self.range(thread).set((threads << _FIELD_BITS | first) << _FIELD_BITS | end)
        self.work(f.integer(0), threads)
        with f.repeat() as leave_if:
            leave_if(self._unfinished.get().equals(0))
            relax(f)
        self.busy.set(0)

    def work(self, thread: Val, threads: Val) -> None:
        """The job is read only after a task is claimed, since the claim keeps it from ending."""
        f, done = self._f, Variable(self._f.integer(0))
        with f.loop(0, threads) as distance, f.repeat() as leave_if:
            tasks = self.range((thread + distance) % threads)
            is_own = distance.equals(0)
            word = tasks.get()
            first, end = _ends(word)
            leave_if((first >= end) | (word >> 2 * _FIELD_BITS <= thread))
            with f.when(tasks.compare_exchange(word, word + is_own.select(1 << _FIELD_BITS, -1))):
                job = [f.load(PTR, self.job(field)) for field in range(3)]
                run_task(job, is_own.select(first, end - 1), thread)
                done.set(done.get() + 1)
        with f.when(done.get() > 0):
            self._unfinished.subtract(done.get())


def run_task(job: Sequence[Val], task: Val, thread: Val) -> None:
    kernel, registers, operands = job
    task.function.do(f"call void {kernel.name}({registers}, {operands}, {task}, {thread})")


def write_worker(module: Module) -> Function:
    """The worker loop: it spins for jobs, and returns when there has been none for a while."""
    f = Function(module, [PTR, I64])
    pool = Pool(f.parameters[0])
    thread = f.parameters[1]
    idle = Variable(f.integer(0))
    with f.repeat() as leave_if:
        word = pool.range(thread).get()
        first, end = _ends(word)
        with f.when(first < end):
            pool.work(thread, word >> 2 * _FIELD_BITS)
            idle.set(f.integer(0))
        relax(f)
        idle.set(idle.get() + 1)
        leave_if(idle.get() > _SPINS_BEFORE_PARKING)
    pool.awake(thread).set(0)
    return f


def _ends(word: Val) -> tuple[Val, Val]:
    return word >> _FIELD_BITS & _FIELD, word & _FIELD

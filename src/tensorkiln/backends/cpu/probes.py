"""Instrumentation: tiny kernels between a program's own, which record times and buffer sizes.

Only the copy of a program that is compiled for a profile has them.
"""

from __future__ import annotations

import dataclasses
import time
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.gemm.winograd import best_transform
from tensorkiln.backends.cpu.llvm import I32, I64, Function, Module, Val
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, Symbol, TensorType
from tensorkiln.runtime.assembler import Launch
from tensorkiln.runtime.storage import aligned_bytes
from tensorkiln.runtime.target import Target
from tensorkiln.schedule import Schedule
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.kernels import Contraction, Kernel, compute_steps
from tensorkiln.schedule.memory import lifetimes
from tensorkiln.schedule.steps import NumpyStep, Step
from tensorkiln.schedule.workload import Workload, workload_of
from tensorkiln.tensor.dtypes import Array

PROBE = "probe"
MAX_EVENTS = 100_000

_NUMBER, _NBYTES = Symbol("#number"), Symbol("#nbytes")
_WORKLOAD = tuple(Symbol(f"#{name}") for name in Workload._fields)
_STARTED, _COUNT = range(2)


class Totals(NamedTuple):
    """One step's counters, summed over a run."""

    nanoseconds: float
    calls: float
    operations: float
    data_bytes: float
    weight_bytes: float


class Probes:
    """`schedule` is the given one with probes inserted, and `launches` has their code."""

    def __init__(self, schedule: Schedule, module: Module) -> None:
        self._target = module.target
        self._numbers = {step: number for number, step in enumerate(compute_steps(schedule))}
        self._buffers = {buffer: number for number, buffer in enumerate(lifetimes(schedule))}
        self._state, self._sizes = _table(1, 2), _table(len(self._buffers), 1)
        self._totals = _table(len(self._numbers), len(Totals._fields))
        self._events = _table(MAX_EVENTS, 3)
        writers = (self._write_start, self._write_stop, self._write_record_size)
        self._start, self._stop, self._record_size = (write(Routine(module)) for write in writers)
        self.launches: dict[Kernel, Launch] = {}
        steps = [probed for step in schedule.steps for probed in self._around(step)]
        self.schedule = dataclasses.replace(schedule, steps=steps)

    @property
    def nbytes(self) -> int:
        """The size of the probes' tables, which the program counts among its weights."""
        tables = {it for launch in self.launches.values() for it in launch.arguments}
        return sum(_array(it).nbytes for it in tables if isinstance(it, Buffer))

    def reset(self) -> None:
        _array(self._state)[...] = _array(self._totals)[...] = 0

    def totals(self) -> Array:
        """A row of `Totals` for each step."""
        return _array(self._totals).copy()

    def events(self) -> Array:
        """A row for each call: its step, its start on the clock of `now`, and its nanoseconds."""
        return _array(self._events)[: _array(self._state)[0, _COUNT]].copy()

    def sizes(self) -> dict[Buffer, int]:
        """The largest size that each buffer has had, in bytes."""
        return dict(zip(self._buffers, _array(self._sizes)[:, 0].tolist(), strict=True))

    def _around(self, step: Step) -> list[Step]:
        def probe(launch: Launch, values: dict[Size | Buffer, Size]) -> Kernel:
            kernel = Kernel(depth=step.depth)
            arguments = tuple(values.get(it, it) for it in launch.arguments)
            self.launches[kernel] = dataclasses.replace(launch, arguments=arguments)
            return kernel

        size_probes: list[Step] = [
            probe(self._record_size, {_NUMBER: self._buffers[it], _NBYTES: it.type.nbytes})
            for it in step.writes
        ]
        if not isinstance(step, Kernel | NumpyStep) or step not in self._numbers:
            return [*size_probes, step]
        work = _workload(step, self._target)
        values: dict[Size | Buffer, Size] = dict(zip(_WORKLOAD, work, strict=True))
        stop = probe(self._stop, values | {_NUMBER: self._numbers[step]})
        return [*size_probes, probe(self._start, {}), step, stop]

    def _write_start(self, routine: Routine) -> Launch:
        routine.f.store(_read_clock(routine.f), routine.address(self._state).offset(I64, _STARTED))
        return routine.launch(PROBE, 1, 0)

    def _write_stop(self, routine: Routine) -> Launch:
        f = routine.f
        number = routine.size(_NUMBER)
        state = routine.address(self._state)
        stopped = _read_clock(f)
        started = f.load(I64, state.offset(I64, _STARTED))
        row = routine.address(self._totals).offset(I64, number * len(Totals._fields))
        amounts = [stopped - started, f.integer(1), *map(routine.size, _WORKLOAD)]
        for column, amount in enumerate(amounts):
            f.store(f.load(I64, row.offset(I64, column)) + amount, row.offset(I64, column))
        count = f.load(I64, state.offset(I64, _COUNT))
        with f.when(count < MAX_EVENTS):
            for column, value in enumerate([number, started, stopped - started]):
                f.store(value, routine.address(self._events).offset(I64, count * 3 + column))
            f.store(count + 1, state.offset(I64, _COUNT))
        return routine.launch(PROBE, 1, 0)

    def _write_record_size(self, routine: Routine) -> Launch:
        cell = routine.address(self._sizes).offset(I64, routine.size(_NUMBER))
        routine.f.store(routine.f.load(I64, cell).max(routine.size(_NBYTES)), cell)
        return routine.launch(PROBE, 1, 0)


def _workload(step: Kernel | NumpyStep, target: Target) -> Workload:
    """Winograd's method does fewer multiplications than a direct convolution, on more weights."""
    work = workload_of(step)
    if not isinstance(step, Contraction) or not (transform := best_transform(step, target)):
        return work
    taps, places = step.tap.limit, transform.inputs**2
    operations = work.operations * places // (taps * transform.outputs**2)
    return Workload(operations, work.data_bytes, work.weight_bytes * places // taps)


def now() -> int:
    """In nanoseconds, on the probes' clock."""
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


def _read_clock(f: Function) -> Val:
    timespec = f.stack(I64, 2)
    f.call("clock_gettime", I32, f.constant(I32, time.CLOCK_MONOTONIC), timespec)
    return f.load(I64, timespec) * 10**9 + f.load(I64, timespec.offset(I64, 1))


def _table(rows: int, columns: int) -> Buffer:
    """The program takes it for a constant. It is aligned, so it is used without a copy."""
    cells = aligned_bytes(rows * columns * 8).view(np.int64).reshape(rows, columns)
    cells[...] = 0
    return Buffer(TensorType.of(cells), cells)


def _array(table: Buffer) -> Array:
    assert table.data is not None
    return table.data

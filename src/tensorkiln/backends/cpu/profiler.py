"""The profiler: it runs a schedule with timing probes between the kernels."""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.backend import CpuBackend, machine_code
from tensorkiln.backends.cpu.peaks import gauge_for
from tensorkiln.backends.cpu.probes import PROBE, Probes, Totals, now
from tensorkiln.backends.cpu.runner import NativeRunner
from tensorkiln.runtime.cancellation import NEVER
from tensorkiln.runtime.explanation import Step
from tensorkiln.runtime.measurements import (
    Block,
    Event,
    Measurements,
    Peaks,
    TimedStep,
    time_repeatedly,
)
from tensorkiln.runtime.protocol import Options, Progress, Runner
from tensorkiln.schedule import Schedule
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.kernels import Kernel, compute_steps
from tensorkiln.schedule.memory import Slot, lifetimes, plan_memory
from tensorkiln.schedule.workload import arithmetic_type
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.memory import ALIGNMENT

_RUNS_KEPT = 200
_PEAK_ATTEMPTS = 4


class _Runs(NamedTuple):
    totals: list[Totals]  # each step's medians
    events: tuple[Event, ...]
    on_core: float


class Subject(NamedTuple):
    """What is profiled: a schedule, the user's own `runner` of it, inputs, and their labels."""

    plan: Schedule
    runner: Runner
    inputs: Sequence[Array]
    name: str
    types: dict[str, str]
    made_up: tuple[str, ...]


def measure(
    subject: Subject,
    backend: CpuBackend,
    options: Options,
    seconds: float,
    progress: Progress,
) -> Measurements:
    plan = subject.plan
    module, launches = backend.write_kernels(plan, progress)
    probes = Probes(plan, module)
    progress("making machine code", 0, 1)
    runner = NativeRunner(
        machine_code(probes.schedule, module, launches | probes.launches), options
    )
    progress("timing", 0, 1)
    timing = time_repeatedly(_repeatable(subject.runner, subject), seconds / 2)
    runs = _repeat(_repeatable(runner, subject), probes, seconds / 2)
    progress("measuring the machine's peaks", 0, 1)
    steps = [step for step in runner.code.executable.steps if step.kind != PROBE]
    dtypes = {DType.float32, *map(arithmetic_type, compute_steps(plan))}
    for attempt in range(_PEAK_ATTEMPTS):  # a kernel that beats a peak shows it to be too low
        peaks = gauge_for(module.target, runner.threads).peaks(dtypes, again=attempt > 0)
        kernels = tuple(_timed_steps(subject, steps, runs.totals, peaks))
        if all(it.gflops * 1e9 <= peaks.operations[it.dtype] for it in kernels):
            break
    return Measurements(
        model=subject.name,
        inputs=subject.types,
        made_up=subject.made_up,
        target=str(module.target),
        threads=runner.threads,
        timing=timing._replace(on_core=min(timing.on_core, runs.on_core)),
        peaks=peaks,
        kernels=kernels,
        unfused=tuple(it.unfused if isinstance(it, Kernel) else "" for it in compute_steps(plan)),
        events=runs.events,
        blocks=tuple(_blocks(subject, probes.sizes())),
        weight_bytes=runner.code.executable.weight_bytes - probes.nbytes,
    )


def _repeatable(runner: Runner, subject: Subject) -> Callable[[], object]:
    """Integers that a run overwrites are copied for each, or a position would go out of range."""
    inputs = subject.inputs
    copied = {it for it in subject.plan.aliases.values() if inputs[it].dtype.kind in "biu"}
    if not copied:
        return partial(runner.run, inputs, NEVER)
    return lambda: runner.run([x.copy() if n in copied else x for n, x in enumerate(inputs)], NEVER)


def _repeat(run_once: Callable[[], object], probes: Probes, seconds: float) -> _Runs:
    totals: deque[Array] = deque(maxlen=_RUNS_KEPT)
    shortest, fastest = math.inf, probes.events()

    def run() -> None:
        nonlocal shortest, fastest
        probes.reset()
        start = now()
        run_once()
        if (took := now() - start) < shortest:
            shortest, fastest = took, probes.events() - [0, start, 0]
        totals.append(probes.totals())

    run_once()  # a warm-up, which allocates the memory
    on_core = time_repeatedly(run, seconds).on_core
    events = tuple(Event(step, at / 1e9, took / 1e9) for step, at, took in fastest.tolist())
    return _Runs([Totals(*row) for row in np.median(totals, axis=0).tolist()], events, on_core)


def _timed_steps(
    subject: Subject, explained: list[Step], totals: list[Totals], peaks: Peaks
) -> Iterator[TimedStep]:
    """All weights are read between two uses of one, so their total size sets its bandwidth."""
    known = subject.plan.sizes_for(subject.inputs)
    all_weights = sum(it.weight_bytes / it.calls for it in totals if it.calls)
    all_seconds = sum(it.nanoseconds for it in totals) / 1e9
    for number, (step, total) in enumerate(zip(compute_steps(subject.plan), totals, strict=True)):
        listed, dtype = explained[number], arithmetic_type(step).name
        results = ", ".join(str(it.type.substitute(known)) for it in step.produces)
        seconds = total.nanoseconds / 1e9
        computing = total.operations / peaks.operations[dtype]
        moving = total.data_bytes / peaks.bandwidth(total.data_bytes / max(total.calls, 1))
        moving += total.weight_bytes / peaks.bandwidth(all_weights)
        yield TimedStep(
            number,
            dataclasses.replace(listed, results=results) if total.calls else listed,
            dtype=dtype,
            calls=math.ceil(total.calls),
            seconds=seconds,
            share_of_time=seconds / all_seconds if seconds else 0.0,
            operations=round(total.operations),
            nbytes=round(total.data_bytes + total.weight_bytes),
            share_of_peak=max(computing, moving) / seconds if seconds else 0.0,
            bound="compute" if computing > moving else "memory",
        )


def _blocks(subject: Subject, sizes: Mapping[Buffer, int]) -> Iterator[Block]:
    plan, known = subject.plan, subject.plan.sizes_for(subject.inputs)
    slots = plan_memory(plan, external={*plan.preallocated_outputs, *plan.donated})
    spans = lifetimes(plan)
    offsets = _offsets(slots, sizes)
    working = set(compute_steps(plan))
    places = [place for place, step in enumerate(plan.steps) if step in working]
    for buffer, slot in slots.items():
        first = min(bisect.bisect_left(places, spans[buffer][0]), len(places) - 1)
        last = max(bisect.bisect_right(places, spans[buffer][-1]) - 1, first)
        if sizes[buffer] and places:
            type = str(buffer.type.substitute(known))
            yield Block(type, first, last, offsets[slot], sizes[buffer], slot.grows)


def _offsets(slots: Mapping[Buffer, Slot], sizes: Mapping[Buffer, int]) -> dict[Slot, int]:
    room: dict[Slot, int] = defaultdict(int)
    for buffer, slot in slots.items():
        room[slot] = max(room[slot], sizes[buffer] + -sizes[buffer] % ALIGNMENT)
    offsets, end = {}, 0
    for slot in sorted(room, key=lambda it: it.grows):
        offsets[slot], end = end, end + room[slot]
    return offsets

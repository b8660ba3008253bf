"""Timing runs, and a profile as plain data. Times are in seconds, and rates are per second."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.runtime.explanation import Step

FEWEST_RUNS = 3

_UNDISTURBED = 0.9  # the least `on_core` that gives no warning


class Timing(NamedTuple):
    """`on_core` is the share of the time in which the calling thread was running.

    That thread works or spins throughout a native run, so the rest went to other processes.
    """

    runs: int
    median: float
    fastest: float
    on_core: float


def time_once(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def time_repeatedly(run: Callable[[], object], seconds: float) -> Timing:
    times: list[float] = []
    start, start_on_core = time.perf_counter(), time.thread_time()
    while len(times) < FEWEST_RUNS or time.perf_counter() - start < seconds:
        times.append(time_once(run))
    elapsed = time.perf_counter() - start
    on_core = (time.thread_time() - start_on_core) / elapsed
    return Timing(len(times), statistics.median(times), min(times), on_core)


def disturbance(on_core: float) -> str:
    """A warning if other work disturbed the timing, or else an empty string."""
    if on_core >= _UNDISTURBED:
        return ""
    return f"the machine was busy: the runs had their core for only {on_core:.0%} of the time"


@dataclass(frozen=True)
class Peaks:
    """The machine's roofline: operations by element type, and bandwidth by working-set size."""

    operations: dict[str, float]
    bandwidths: dict[int, float]

    @property
    def memory_bandwidth(self) -> float:
        return self.bandwidths[max(self.bandwidths)]

    @property
    def cache_bandwidth(self) -> float:
        return max(self.bandwidths.values())

    def bandwidth(self, nbytes: float) -> float:
        """The bandwidth for a working set of this size, interpolated between the measured ones."""
        blocks = np.log2(list(self.bandwidths))
        speeds = list(self.bandwidths.values())
        return float(np.interp(np.log2(max(nbytes, 1)), blocks, speeds))


@dataclass(frozen=True)
class TimedStep:
    """One step of `explain()`. Its figures are for one run, over all its `calls`.

    `bound` is "compute" or "memory", and `share_of_peak` is its speed as a fraction of that peak.
    `dtype` is the type of its arithmetic.
    """

    number: int
    step: Step
    dtype: str
    calls: int
    seconds: float
    share_of_time: float
    operations: int
    nbytes: int
    share_of_peak: float
    bound: str

    @property
    def gflops(self) -> float:
        return self.operations / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gbps(self) -> float:
        return self.nbytes / self.seconds / 1e9 if self.seconds else 0.0


class Event(NamedTuple):
    """One call of a step. `start` counts from the start of the run."""

    step: int
    start: float
    seconds: float


class Block(NamedTuple):
    """A result in the arena, from the step that writes it to the last that reads it.

    One that `grows` has memory of its own, which is shown as if it lay after the arena.
    """

    type: str
    first: int
    last: int
    offset: int
    nbytes: int
    grows: bool


@dataclass(frozen=True)
class Measurements:
    """`timing` is of the program without probes. `events` begin the fastest run.

    `unfused` says for each kernel why it was not fused into its consumers.
    """

    model: str
    inputs: dict[str, str]
    made_up: tuple[str, ...]
    target: str
    threads: int
    timing: Timing
    peaks: Peaks
    kernels: tuple[TimedStep, ...]
    unfused: tuple[str, ...]
    events: tuple[Event, ...]
    blocks: tuple[Block, ...]
    weight_bytes: int

    @property
    def gflops(self) -> float:
        return sum(kernel.operations for kernel in self.kernels) / self.timing.median / 1e9

    @property
    def arena_bytes(self) -> int:
        return max((block.offset + block.nbytes for block in self.blocks), default=0)

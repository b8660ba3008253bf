"""What a profile holds, as plain data. Times are in seconds, and speeds are for one second."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.runtime.explanation import Step

FEWEST_RUNS = 3

_UNDISTURBED = 0.9  # of the time


class Timing(NamedTuple):
    """`on_core` is the share of the time in which the calling thread was running.

    That thread works, or spins, all through a native run, so any less was taken by other work.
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
    """A warning, if one is due."""
    if on_core >= _UNDISTURBED:
        return ""
    return f"the machine was busy: the runs had their core for only {on_core:.0%} of the time"


@dataclass(frozen=True)
class Peaks:
    """The operations on each element type, and the bytes read from a block of each size."""

    operations: dict[str, float]
    bandwidths: dict[int, float]

    @property
    def memory_bandwidth(self) -> float:
        return self.bandwidths[max(self.bandwidths)]

    @property
    def cache_bandwidth(self) -> float:
        return max(self.bandwidths.values())

    def bandwidth(self, nbytes: float) -> float:
        """The speed for data of this size, which lies in the nearest cache that can hold it."""
        blocks = np.log2(list(self.bandwidths))
        speeds = list(self.bandwidths.values())
        return float(np.interp(np.log2(max(nbytes, 1)), blocks, speeds))


@dataclass(frozen=True)
class TimedStep:
    """One step of `explain()`. Its figures are for one run, over all its `calls`.

    `share_of_peak` is the time that it would take at the peak that is its `bound`, "compute" or
    "memory", over the time that it takes. `dtype` is that of its arithmetic.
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
    """One call of a step. It starts so long after its run."""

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
    """`timing` is of the program without probes. `events` are the first of the fastest run.

    `unfused` says of each kernel why it does not join its readers.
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

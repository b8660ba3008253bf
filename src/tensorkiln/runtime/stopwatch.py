"""Timing something again and again, and noticing when other work got in its way."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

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

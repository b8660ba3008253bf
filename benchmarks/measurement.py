"""Timing runtimes side by side. Each turn gets a fresh process, so no thread pool outlives it."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import in_new_process, resident_bytes
from runtimes import RUNTIMES, expected_outputs
from suites import Case

_FEWEST_CALLS, _SECONDS = 6, 1.0


class Figures(NamedTuple):
    """A start lasts from that of the process to the first result. The first finds no cache."""

    milliseconds: float
    start_seconds: float
    megabytes: float
    error: float
    first_start_seconds: float


def compare(case: Case, folder: Path, rounds: int) -> dict[str, Figures | str]:
    """Each runtime's best figures, or why it failed. They take turns, so noise hits them alike."""
    expected = expected_outputs(case.path(folder), case.inputs(folder))
    samples: dict[str, list[tuple[float, ...]]] = {runtime: [] for runtime in RUNTIMES}
    failures: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORKILN_CACHE"] = cache
        for runtime in (it for it in list(RUNTIMES) * rounds if it not in failures):
            try:
                *costs, outputs = in_new_process(_measure, runtime, case, folder, time.time())
            except Exception as error:  # a peer may raise anything, or crash
                failures[runtime] = str(error)
            else:
                samples[runtime].append((*costs, relative_error(outputs, expected)))
    return {it: failures[it] if it in failures else _best(samples[it]) for it in RUNTIMES}


def _best(samples: list[tuple[float, ...]]) -> Figures:
    times, starts, peaks, errors = zip(*samples, strict=True)
    return Figures(min(times), min(starts), min(peaks), max(errors), starts[0])


def _measure(
    runtime: str, case: Case, folder: Path, spawned: float
) -> tuple[float, float, float, list[np.ndarray]]:
    run = RUNTIMES[runtime](case.path(folder), case.inputs(folder), case.threads, case.precision)
    run()
    start_seconds = time.time() - spawned
    run()
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(times) < _FEWEST_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        outputs = run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3, start_seconds, resident_bytes("VmHWM") / 2**20, outputs


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest difference, over the largest magnitude of its output."""
    if [it.shape for it in outputs] != [it.shape for it in expected]:
        return np.inf
    errors = [
        np.abs(got.astype(np.float64) - wanted).max() / max(np.abs(wanted).max(), 1e-30)
        for got, wanted in zip(outputs, expected, strict=True)
    ]
    return float(np.nan_to_num(np.max(errors), nan=np.inf))


def speed_ratio(case: Case, results: dict[str, Figures | str]) -> float | None:
    """The time of the fastest peer that is right, over tensorkiln's."""
    times = {
        runtime: figures.milliseconds
        for runtime, figures in results.items()
        if isinstance(figures, Figures) and figures.error <= case.tolerance
    }
    ours = times.pop("tensorkiln", None)
    return min(times.values()) / ours if ours and times else None

"""Timing runtimes side by side. Each turn gets a fresh process, so no thread pool outlives it."""

from __future__ import annotations

import multiprocessing
import re
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from runtimes import RUNTIMES, expected_outputs
from suites import Case

_WARM_UP_CALLS, _FEWEST_CALLS, _SECONDS = 2, 6, 1.0


class Figures(NamedTuple):
    milliseconds: float
    megabytes: float
    error: float


def compare(case: Case, folder: Path, rounds: int) -> dict[str, Figures | str]:
    """Each runtime's best round, or why it failed. They take turns, so noise hits them alike."""
    expected = expected_outputs(case.path(folder), case.inputs(folder))
    samples: dict[str, list[Figures]] = {runtime: [] for runtime in RUNTIMES}
    failures: dict[str, str] = {}
    for runtime in list(RUNTIMES) * rounds:
        if runtime in failures:
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            try:
                *costs, outputs = child.submit(_measure, runtime, case, folder).result()
            except Exception as error:  # a peer may raise anything, or crash
                failures[runtime] = str(error)
            else:
                samples[runtime].append(Figures(*costs, relative_error(outputs, expected)))
    return {name: failures[name] if name in failures else min(samples[name]) for name in RUNTIMES}


def _measure(runtime: str, case: Case, folder: Path) -> tuple[float, float, list[np.ndarray]]:
    run = RUNTIMES[runtime](case.path(folder), case.inputs(folder), case.threads, case.precision)
    for _ in range(_WARM_UP_CALLS):
        run()
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(times) < _FEWEST_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        outputs = run()
        times.append(time.perf_counter() - start)
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return statistics.median(times) * 1e3, int(kilobytes) / 1024, outputs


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

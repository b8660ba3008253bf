"""Measure tensorkiln beside ONNX Runtime and OpenVINO, and print tables in Markdown."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import in_new_process, print_headings, print_row, resident_bytes
from runtimes import RUNTIMES, expected_outputs
from suites import SUITES, Case, cases_named

_MIN_CALLS, _SECONDS = 6, 1.0
_HEADINGS = (
    *("Model", "tensorkiln, ms", "ONNX Runtime, ms", "OpenVINO, ms"),
    *("Speed", "Error", "First start", "Start", "Memory"),
)


class Figures(NamedTuple):
    """A start is timed from process start to the first result. The first start has no cache."""

    milliseconds: float
    start_seconds: float
    megabytes: float
    error: float
    first_start_seconds: float


def compare(case: Case, folder: Path, rounds: int) -> dict[str, Figures | str]:
    """Each runtime's best figures, or its error. They take turns, so that noise affects all."""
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
    while len(times) < _MIN_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        outputs = run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3, start_seconds, resident_bytes("VmHWM") / 2**20, outputs


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest difference, relative to the largest magnitude in that output."""
    if [it.shape for it in outputs] != [it.shape for it in expected]:
        return np.inf
    errors = [
        np.abs(got.astype(np.float64) - wanted).max() / max(np.abs(wanted).max(), 1e-30)
        for got, wanted in zip(outputs, expected, strict=True)
    ]
    return float(np.nan_to_num(np.max(errors), nan=np.inf))


def speed_ratio(case: Case, results: dict[str, Figures | str]) -> float | None:
    """The time of the fastest peer whose outputs are right, divided by tensorkiln's."""
    times = {
        runtime: figures.milliseconds
        for runtime, figures in results.items()
        if isinstance(figures, Figures) and figures.error <= case.tolerance
    }
    ours = times.pop("tensorkiln", None)
    return min(times.values()) / ours if ours and times else None


def print_table(cases: list[Case], folder: Path, rounds: int) -> dict[str, float]:
    """Returns the speed ratio of each case that has one."""
    ratios, first_starts = {}, []
    print_headings(_HEADINGS)
    for case in cases:
        results = compare(case, folder, rounds)
        ours, theirs = results["tensorkiln"], results["onnxruntime"]
        if isinstance(ours, str) or isinstance(theirs, str):
            print(f"{case}: {ours if isinstance(ours, str) else theirs}", file=sys.stderr)
            continue
        if ratio := speed_ratio(case, results):
            ratios[str(case)] = ratio
        first_starts.append(ours.first_start_seconds / theirs.first_start_seconds)
        cells = [
            str(case),
            *(_time(case, result) for result in results.values()),
            f"{ratio:.2f}x" if ratio else "-",
            f"{ours.error:.0e}",
            f"{ours.first_start_seconds:.1f} s, {first_starts[-1]:.1f}x",
            f"{ours.start_seconds / theirs.start_seconds:.2f}x",
            f"{ours.megabytes / theirs.megabytes:.2f}x",
        ]
        print_row(cells)
    if ratios:
        speeds = list(ratios.values())
        print(f"\nSpeed: {_averages(speeds)}. First start: {_averages(first_starts)}.\n")
    return ratios


def _averages(ratios: list[float]) -> str:
    mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
    return f"geometric mean {mean:.2f}x, median {median:.2f}x"


def _time(case: Case, result: Figures | str) -> str:
    if isinstance(result, str):
        return "fails"
    return f"{result.milliseconds:.4g}" if result.error <= case.tolerance else "wrong"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where models.py put the models")
    parser.add_argument("names", nargs="*", help=f"models, or suites: {' '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file for the speed ratios")
    arguments = parser.parse_args()
    tables = [cases_named(name) for name in arguments.names or SUITES]
    for case in (case for table in tables for case in table):
        if not case.path(arguments.folder).exists():
            parser.error(f"there is no {case.path(arguments.folder)}")
    ratios: dict[str, float] = {}
    for table in tables:
        ratios |= print_table(table, arguments.folder, arguments.rounds)
    if arguments.chart and ratios:
        from chart import draw  # or every measured process would import Matplotlib

        draw(ratios, arguments.chart)


if __name__ == "__main__":
    main()

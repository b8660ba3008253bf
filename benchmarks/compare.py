"""Measure tensorkiln beside ONNX Runtime and OpenVINO, and print tables in Markdown."""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path

from harness import print_headings, print_row
from measurement import Figures, compare, speed_ratio
from suites import SUITES, Case, cases_named

_HEADINGS = (
    *("Model", "tensorkiln, ms", "ONNX Runtime, ms", "OpenVINO, ms"),
    *("Speed", "Error", "Compile, s", "Start", "Memory"),
)


def print_table(cases: list[Case], folder: Path, rounds: int) -> dict[str, float]:
    """Gives the speed ratio of each case that has one."""
    ratios = {}
    print_headings(_HEADINGS)
    for case in cases:
        results = compare(case, folder, rounds)
        ours, theirs = results["tensorkiln"], results["onnxruntime"]
        if isinstance(ours, str) or isinstance(theirs, str):
            print(f"{case}: {ours if isinstance(ours, str) else theirs}", file=sys.stderr)
            continue
        if ratio := speed_ratio(case, results):
            ratios[str(case)] = ratio
        cells = [
            str(case),
            *(_time(case, result) for result in results.values()),
            f"{ratio:.2f}x" if ratio else "-",
            f"{ours.error:.0e}",
            f"{ours.first_start_seconds:.1f}",
            f"{ours.start_seconds / theirs.start_seconds:.2f}x",
            f"{ours.megabytes / theirs.megabytes:.2f}x",
        ]
        print_row(cells)
    if ratios:
        mean = statistics.geometric_mean(ratios.values())
        print(f"\nThe geometric mean of the speeds is {mean:.2f}x.\n")
    return ratios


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

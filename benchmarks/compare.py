"""Measure tensorkiln beside ONNX Runtime and OpenVINO, and print tables in Markdown."""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path

from measuring import Figures, compare, speed_ratio
from suites import SUITES, Case

_HEADER = """\
| Model | tensorkiln, ms | ONNX Runtime, ms | OpenVINO, ms | Speed | Error | Peak memory, MB |
|---|--:|--:|--:|--:|--:|--:|"""


def print_table(cases: list[Case], folder: Path, rounds: int) -> dict[str, float]:
    """Gives the speed ratio of each case that has one."""
    ratios = {}
    print(_HEADER)
    for case in cases:
        results = compare(case, folder, rounds)
        if isinstance(ours := results["tensorkiln"], str):
            print(f"{case}: {ours}", file=sys.stderr)
            continue
        if ratio := speed_ratio(case, results):
            ratios[str(case)] = ratio
        times = [_time(case, it) for it in results.values()]
        peaks = [
            f"{it.megabytes:.0f}" if isinstance(it, Figures) else "-" for it in results.values()
        ]
        speed = f"{ratio:.2f}x" if ratio else "-"
        cells = [str(case), *times, speed, f"{ours.error:.0e}", " / ".join(peaks)]
        print(f"| {' | '.join(cells)} |", flush=True)
    if ratios:
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios.values()):.2f}x.\n")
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
    tables = [SUITES.get(name, [Case(name)]) for name in arguments.names or SUITES]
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

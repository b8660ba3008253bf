"""Time single operators beside ONNX Runtime, check their results, and print tables in Markdown.

    python operators.py [PATTERN...] [--threads 1]

A pattern is a regular expression, which is searched for in "family: name". The cases are in
`operator_cases/`. The two runtimes take turns, and a figure is the least time of a call.
"""

from __future__ import annotations

import argparse
import importlib
import math
import pkgutil
import re
import statistics
import sys
import time
from collections.abc import Sequence

import numpy as np
import operator_cases
from harness import print_headings, print_row
from operator_cases import Case
from runtimes import Run, onnxruntime_session

import tensorkiln as tk
from tensorkiln.formats.onnx.converters import all_converters

ROUNDS = 3
SECONDS_A_ROUND = 0.004
DRAW = 0.95  # repeated measurements differ by about this much, so only a lower ratio is a loss


def all_cases() -> dict[str, list[Case]]:
    families = [module.name for module in pkgutil.iter_modules(operator_cases.__path__)]
    return {name: importlib.import_module(f"operator_cases.{name}").CASES for name in families}


def agree(got: np.ndarray, expected: np.ndarray, tolerance: float | None) -> bool:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if tolerance is None or np.array_equal(got, expected):
        return True
    if expected.dtype.kind not in "fiu":
        return False
    got, expected = got.astype(float), expected.astype(float)
    largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return np.allclose(got, expected, rtol=0, atol=tolerance * largest, equal_nan=True)


def least_seconds(run: Run) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < SECONDS_A_ROUND:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def measure(case: Case, threads: int) -> tuple[float, float] | None:
    """The seconds of tensorkiln and of ONNX Runtime, or None if their results differ."""
    model, inputs = case.build()
    program = tk.compile(model, threads=threads, cache=False)
    session = onnxruntime_session(model.SerializeToString(), threads)
    runs = [lambda: list(program.run(inputs).values()), lambda: session.run(None, inputs)]
    results = zip(*(run() for run in runs), strict=True)
    if not all(agree(got, expected, case.tolerance) for got, expected in results):
        return None
    rounds = []
    for _ in range(ROUNDS):
        rounds.append([least_seconds(run) for run in runs])
        if threads > 1:
            time.sleep(0.05)  # until ONNX Runtime's workers have stopped spinning
    ours, theirs = np.min(rounds, axis=0)
    return ours, theirs


def print_family(family: str, cases: Sequence[Case], threads: int) -> dict[str, float | None]:
    """Returns the speed-up of each case."""
    print()
    print_headings([family, "tensorkiln, µs", "ONNX Runtime, µs", "Speed-up"])
    speedups: dict[str, float | None] = {}
    for case in cases:
        if times := measure(case, threads):
            speedup = speedups[case.name] = times[1] / times[0]
            cells = [*(f"{seconds * 1e6:.0f}" for seconds in times), f"{speedup:.2f}x"]
        else:
            speedups[case.name], cells = None, ["wrong", "", ""]
        print_row([f"`{case.name}`", *cells])
    return speedups


def print_summary(speedups: dict[str, float | None]) -> None:
    timed = {name: ratio for name, ratio in speedups.items() if ratio}
    losers = sorted((ratio, name) for name, ratio in timed.items() if ratio < DRAW)
    ratios = list(timed.values()) or [math.nan]
    print(
        f"\n{len(timed)} cases: geometric mean {statistics.geometric_mean(ratios):.2f}x,"
        f" median {statistics.median(ratios):.2f}x, {len(losers)} below {DRAW}x.\n"
    )
    for ratio, name in losers:
        print(f"- {ratio:.2f}x `{name}`")
    for name in sorted(speedups.keys() - timed.keys()):
        print(f"- wrong: `{name}`")


def without_a_case(cases: Sequence[Case]) -> list[str]:
    """The supported operators of the default domain that none of `cases` has."""
    used = {node.op_type for case in cases for node in case.skeleton().graph.node}
    return sorted({name for domain, name in all_converters() if not domain} - used)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    pattern, families = re.compile("|".join(args.patterns)), all_cases()
    speedups: dict[str, float | None] = {}
    for family, cases in families.items():
        if chosen := [case for case in cases if pattern.search(f"{family}: {case.name}")]:
            speedups |= print_family(family, chosen, args.threads)
    if not speedups:
        parser.error("no case matches")
    print_summary(speedups)
    if not args.patterns:
        missing = without_a_case([case for cases in families.values() for case in cases])
        print(f"\nWithout a case: {', '.join(missing) or 'none'}.")
    sys.exit(None in speedups.values())


if __name__ == "__main__":
    main()

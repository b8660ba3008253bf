"""Measure `tk.save` and `tk.load` beside `onnx.save` and `onnx.load`, and print a table."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
from harness import in_new_process, print_headings, print_row, resident_bytes
from suites import Case, cases_named

import tensorkiln as tk
from tensorkiln.graph.interface import Interface
from tensorkiln.operators import Writer
from tensorkiln.tensor.dtypes import DType

_HEADINGS = ("Model", "Weights, MB", "Save, ms", "Time", "Memory", "Load, ms", "Time", "Memory")
_HUGE_ELEMENTS = 625_000_000  # 2.5 GB of float32


class Cost(NamedTuple):
    seconds: float
    extra_bytes: int


def cost_of(action: Callable[[], object]) -> Cost:
    """Without fsync, which `onnx.save` does not call."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident_bytes("VmRSS")
    with mock.patch.object(os, "fsync"):
        start = time.perf_counter()
        result = action()
        seconds = time.perf_counter() - start
    del result
    return Cost(seconds, resident_bytes("VmHWM") - before)


def _warm_up(folder: Path) -> None:
    """Imports are not counted, for either library."""
    graph = tk.jit(lambda x: np.tanh(x)).graph(np.ones(1, np.float32))
    tk.save(graph, folder / "small.sqlite3")
    tk.load(folder / "small.sqlite3")


def _measure(library: str, action: str, source: Path, folder: Path) -> Cost:
    _warm_up(folder)
    module = {"onnx": onnx, "tk": tk}[library]
    path = folder / f"saved.{library}"
    if action == "load":
        return cost_of(lambda: module.load(path))
    model = module.load(source)
    path.unlink(missing_ok=True)
    return cost_of(lambda: module.save(model, path))


def _checked_weight_bytes(case: Case, models: Path, folder: Path) -> int:
    """The stored model must give the very same outputs, and have the same sizes free."""
    graphs = [tk.load(case.path(models)), tk.load(folder / "saved.tk")]
    shapes = [[it.untied(0) for it in Interface.of(graph).inputs] for graph in graphs]
    np.testing.assert_equal(*shapes)
    np.testing.assert_equal(
        *(tk.compile(it, cache=False).run(case.inputs(models)) for it in graphs)
    )
    return sum(array.nbytes for array in graphs[1].constants())


def print_case(case: Case, models: Path, folder: Path, rounds: int) -> None:
    """The libraries take turns, so that noise affects both."""
    turns = [(library, action) for action in ("save", "load") for library in ("tk", "onnx")]
    costs: dict[tuple[str, str], list[Cost]] = {turn: [] for turn in turns}
    for turn in turns * rounds:
        costs[turn].append(in_new_process(_measure, *turn, case.path(models), folder))
    weight_bytes = in_new_process(_checked_weight_bytes, case, models, folder)
    seconds = {turn: statistics.median(it.seconds for it in costs[turn]) for turn in turns}
    cells = [str(case), f"{weight_bytes / 1e6:.0f}"]
    for action in "save", "load":
        ours, theirs = seconds["tk", action], seconds["onnx", action]
        memory = max(it.extra_bytes for it in costs["tk", action]) / weight_bytes
        cells += [f"{ours * 1e3:.0f}", f"{ours / theirs:.2f}x", f"{memory:.2f}x"]
    print_row(cells)


def print_huge_round_trip(folder: Path) -> None:
    """One tensor beyond what SQLite's blobs and ONNX's files can hold."""
    _warm_up(folder)
    table = np.random.default_rng(0).random(_HUGE_ELEMENTS, np.float32)
    path = folder / "huge"
    graph = tk.Graph()
    places = np.array([0, _HUGE_ELEMENTS // 2, _HUGE_ELEMENTS - 1])
    writer = Writer(graph)
    graph.add_output("y", writer.constant(table).gather(writer.input("i", DType.int64, [3])).value)
    loaded: list[tk.Graph] = []
    costs = [cost_of(lambda: tk.save(graph, path)), cost_of(lambda: loaded.append(tk.load(path)))]
    outputs = tk.compile(loaded[0], cache=False).run({"i": places})
    if not np.array_equal(*loaded[0].constants(), table) or any(outputs["y"] != table[places]):
        sys.exit("the tensor has changed")
    for action, cost in zip(("Saving", "Loading"), costs, strict=True):
        memory = cost.extra_bytes / table.nbytes
        print(f"{action} 2.5 GB: {cost.seconds:.1f} s, {memory:.2f}x its size in extra memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where models.py put the models")
    parser.add_argument("names", nargs="*", help="models, suites or huge; else main and huge")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    names = arguments.names or ["main", "huge"]
    cases = [case for name in names if name != "huge" for case in cases_named(name)]
    with tempfile.TemporaryDirectory() as folder:
        if cases:
            print_headings(_HEADINGS)
        for case in cases:
            print_case(case, arguments.folder, Path(folder), arguments.rounds)
        if "huge" in names:
            print_huge_round_trip(Path(folder))


if __name__ == "__main__":
    main()

"""Predict how the models speed up on more cores than this machine has.

    python scaling.py FOLDER [NAME...] [--threads 16 64] [--worst 3]

Each kernel is divided into tasks as it would be for that many threads, and one thread runs and
times them all. So the figures include what a finer division repeats. The prediction deals the tasks
out evenly, and adds the cost of a launch. It leaves out the limits of memory bandwidth and the
traffic between cores, so it is an upper bound. "Serial" is the share of the one-thread time that
is spent in kernels which get one thread.
"""

from __future__ import annotations

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from harness import print_headings, print_row
from suites import Case, cases_named

import tensorkiln as tk
from tensorkiln.backends.cpu import runner
from tensorkiln.backends.cpu.backend import machine_code
from tensorkiln.backends.cpu.interpreter import MIN_CYCLES_PER_THREAD, MIN_PARALLEL_CYCLES
from tensorkiln.backends.cpu.probes import PROBE, Probes
from tensorkiln.backends.cpu.threadpool.workers import ThreadPool
from tensorkiln.diagnostics.replay import Replay
from tensorkiln.driver.options import no_progress
from tensorkiln.runtime.executable import Executable, Registers
from tensorkiln.runtime.instructions import HEADER_WORDS, Opcode
from tensorkiln.runtime.protocol import Options

RUNS = 5
LAUNCH_SECONDS, LAUNCH_SECONDS_A_THREAD = 0.5e-6, 0.05e-6  # assumed


class Kernel(NamedTuple):
    """`seconds` are for all its calls, on one thread."""

    name: str
    seconds: float
    calls: int
    tasks: int
    threads: int

    @property
    def predicted(self) -> float:
        if self.threads <= 1:
            return self.seconds
        launch = LAUNCH_SECONDS + self.threads * LAUNCH_SECONDS_A_THREAD
        return (
            self.seconds * math.ceil(self.tasks / self.threads) / self.tasks + self.calls * launch
        )


def divisions(executable: Executable, registers: Registers) -> Iterator[tuple[int, int]]:
    """The tasks and the estimated cycles of each kernel in the last run, probes included."""
    code, word = executable.code.tolist(), executable.body
    while word < len(code):
        if code[word] == Opcode.CALL:
            _, tasks, cycles = code[word + HEADER_WORDS :][:3]
            yield registers[tasks], registers[cycles]
        word += code[word + 1]


def measure(case: Case, folder: Path, counts: list[int]) -> list[list[Kernel]]:
    """The kernels, as they are divided for each count of threads. The counts take turns."""
    feeds, program = case.inputs(folder), tk.compile(case.path(folder), threads=1)._compiled
    variant, _ = program.run(feeds)
    replay, inputs = Replay(program, variant), [feeds[it] for it in variant.signature.inputs]
    plan = replay.schedule(replay.finished_graph())
    module, launches = replay.cpu_backend("this").write_kernels(plan, no_progress)
    probes = Probes(plan, module)
    code = machine_code(probes.schedule, module, launches | probes.launches)
    runners = [runner.NativeRunner(code, Options(threads=count)) for count in counts]
    totals = defaultdict(list)
    for each in runners * RUNS:
        probes.reset()
        each.run(inputs)
        totals[each].append(probes.totals())
    return [list(kernels_of(each, np.min(totals[each], axis=0))) for each in runners]


def kernels_of(ran: runner.NativeRunner, totals: np.ndarray) -> Iterator[Kernel]:
    executable, rows = ran.code.executable, iter(totals)
    divided = divisions(executable, ran._frames.idle[-1]._registers)
    for step in executable.steps:
        tasks, cycles = next(divided) if step.native else (1, 0)
        if step.kind != PROBE:
            nanoseconds, calls, *_ = next(rows)
            worthwhile = cycles // MIN_CYCLES_PER_THREAD if cycles > MIN_PARALLEL_CYCLES else 1
            threads = min(ran.threads, tasks, worthwhile)
            yield Kernel(f"{step.kind} {step.results}", nanoseconds / 1e9, calls, tasks, threads)


def worst(alone: list[Kernel], shared: list[Kernel], threads: int, count: int) -> Iterator[str]:
    """The kinds of kernel that lose the most against a perfect speed-up."""
    groups = defaultdict(list)
    for old, new in zip(alone, shared, strict=True):
        groups[new.name, new.tasks].append(
            (new.predicted - old.seconds / threads, old.seconds, new.seconds)
        )
    sums = {key: np.sum(rows, axis=0) for key, rows in groups.items()}
    total = sum(it.predicted for it in shared)
    for name, tasks in sorted(sums, key=lambda key: -sums[key][0])[:count]:
        lost, before, after = sums[name, tasks]
        work = after / max(before, 1e-9)
        yield f"loses {lost / total:.0%}: `{name}`, {tasks} tasks, {work:.2f}x the work"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["main"])
    parser.add_argument("--threads", type=int, nargs="+", default=[16])
    parser.add_argument("--worst", type=int, default=3)
    args, notes = parser.parse_args(), []
    columns = [
        f"{it}, {n} threads" for n in args.threads for it in ("Serial", "Predicted speed-up")
    ]
    print_headings(["Model", "One thread, ms", *columns])
    for case in (case for name in args.names for case in cases_named(name)):
        alone, *divided = measure(case, args.folder, [1, *args.threads])
        seconds, cells = sum(it.seconds for it in alone), []
        for threads, shared in zip(args.threads, divided, strict=True):
            serial = sum(
                old.seconds for old, new in zip(alone, shared, strict=True) if new.threads <= 1
            )
            cells += [
                f"{serial / seconds:.1%}",
                f"{seconds / sum(it.predicted for it in shared):.1f}x",
            ]
            notes += [
                f"- {case} at {threads} {it}" for it in worst(alone, shared, threads, args.worst)
            ]
        print_row([str(case), f"{seconds * 1e3:.3g}", *cells])
    print("", *notes, sep="\n")


if __name__ == "__main__":
    with (  # any count of threads is granted, but no worker starts
        mock.patch.object(runner, "useful_threads", int),
        mock.patch.object(ThreadPool, "wake", lambda _, threads: threads - 1),
    ):
        main()

"""What the benchmarks share: fresh processes, their memory, and tables in Markdown."""

from __future__ import annotations

import multiprocessing
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")


def in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    """So that no thread pool, import or memory carries over to the next measurement."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *arguments).result()


def resident_bytes(measure: str) -> int:
    """This process's memory as Linux counts it: "VmRSS" now, or "VmHWM" at its peak."""
    (kilobytes,) = re.findall(rf"{measure}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def print_headings(headings: Sequence[str]) -> None:
    """The first column is for names, and the others for figures."""
    print_row(headings)
    print("|---|" + "--:|" * (len(headings) - 1))


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)

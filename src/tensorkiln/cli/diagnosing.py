"""The commands that run a model and watch it: `profile` and `check`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli.arguments import (
    Backend,
    Cache,
    Inputs,
    MachineCode,
    Model,
    Precision,
    Seconds,
    Sizes,
    Threads,
    output_option,
    parse_sizes,
)
from tensorkiln.cli.arrays import read_inputs
from tensorkiln.cli.drafts import drafts_of
from tensorkiln.cli.opening import GivenFile, program_of
from tensorkiln.cli.terminal import progress_bar, say, say_cropped

_ROWS_ON_SCREEN = 20


def profile(
    model: Model,
    inputs: Inputs = None,
    sizes: Sizes = None,
    html: Annotated[
        Path | None, output_option("--html", "a page with the graph and charts")
    ] = None,
    json: Annotated[Path | None, output_option("--json", "the figures as JSON")] = None,
    trace: Annotated[
        Path | None, output_option("--trace", "a trace for Chrome or Perfetto")
    ] = None,
    seconds: Seconds = 1.0,
    backend: Backend = None,
    threads: Threads = None,
    precision: Precision = None,
    cache: Cache = True,
    machine_code: MachineCode = True,
) -> None:
    """Time each kernel, and hold it against this machine's peaks.

    Inputs that are not given are made up. A screen gets the 20 slowest kernels; a pipe, and
    the files, get them all.
    """
    arrays, chosen = read_inputs(inputs or []), parse_sizes(sizes)
    with drafts_of(html, json, trace) as drafts:
        file = GivenFile.of(model)
        program = program_of(
            file, backend, threads, precision, cache=cache, machine_code=machine_code
        )
        with progress_bar() as report:
            result = program.profile(arrays, sizes=chosen, seconds=seconds, progress=report)
        writers = (result.to_html, result.to_json, result.to_trace)
        for draft, write in zip(drafts, writers, strict=True):
            if draft:
                draft.write(write().encode())
    if sys.stdout.isatty():
        say_cropped(result.to_text(_ROWS_ON_SCREEN))
    else:
        say(result.to_text())
    for path in filter(None, (html, json, trace)):
        say(f"wrote {path}")


def check(
    model: Model,
    inputs: Inputs = None,
    sizes: Sizes = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="The relative error to allow; by default, what rounding explains."
        ),
    ] = None,
    backend: Backend = None,
    threads: Threads = None,
    precision: Precision = None,
    cache: Cache = True,
    machine_code: MachineCode = True,
) -> None:
    """Check the compiled program's results, and find the cause of a wrong one.

    The reference is the unoptimised graph, run in NumPy. If the two differ, the status is 1, and
    the first wrong value and the rewrite or kernel that made it are named. It also finds the
    first NaN, and says what bf16 would cost. Inputs that are not given are made up.
    """
    arrays, chosen = read_inputs(inputs or []), parse_sizes(sizes)
    file = GivenFile.of(model)
    program = program_of(file, backend, threads, precision, cache=cache, machine_code=machine_code)
    with progress_bar() as report:
        verdict = program.check(arrays, sizes=chosen, tolerance=tolerance, progress=report)
    say(str(verdict))
    if not verdict.ok:
        raise typer.Exit(1)

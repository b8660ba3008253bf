"""`tensorkiln check`: compare a program with the reference back end."""

from __future__ import annotations

from typing import Annotated

import typer

from tensorkiln.cli import options
from tensorkiln.cli.arrays import read_arrays
from tensorkiln.cli.files import FileArgument, open_program
from tensorkiln.cli.terminal import echo, progress_bar


def check(
    model: options.Model,
    inputs: options.Inputs = None,
    sizes: options.Sizes = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="The relative error to allow; by default, what rounding explains."
        ),
    ] = None,
    backend: options.Backend = None,
    threads: options.Threads = None,
    precision: options.Precision = None,
    cache: options.Cache = True,
    machine_code: options.MachineCode = True,
) -> None:
    """Check the compiled program's results, and find the cause of a wrong one.

    The reference is the unoptimised graph, run in NumPy. If the two differ, the status is 1, and
    the first wrong value and the rewrite or kernel that made it are named. It also finds the
    first NaN, and says what bf16 and int8 cost. Inputs that are not given are made up.
    """
    arrays, free_sizes = read_arrays(inputs), options.parse_sizes(sizes)
    file = FileArgument.open(model)
    program = open_program(
        file, backend, threads, precision, cache=cache, machine_code=machine_code
    )
    with progress_bar() as report:
        verdict = program.check(arrays, sizes=free_sizes, tolerance=tolerance, progress=report)
    echo(str(verdict))
    if not verdict.ok:
        raise typer.Exit(1)

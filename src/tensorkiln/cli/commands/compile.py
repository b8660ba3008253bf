"""`tensorkiln compile`: write a model's program to a .kiln file."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli import options
from tensorkiln.cli.files import FileArgument, compile_file
from tensorkiln.cli.terminal import echo_written
from tensorkiln.formats.overwrite_guard import require_unused


def compile(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .kiln file.")],
    cpu: Annotated[
        str | None,
        typer.Option(help="Another processor: LLVM's name for it, aarch64 or aarch64+dotprod."),
    ] = None,
    shapes: options.PinnedShapes = None,
    strip: Annotated[bool, typer.Option("--strip", help="Leave out the debug data.")] = False,
    precision: options.Precision = None,
    seed: options.Seed = None,
    cache: options.Cache = True,
) -> None:
    """Compile a model to a program file."""
    file, pinned = FileArgument.open(model), options.parse_shapes(shapes)
    require_unused(output)
    program = compile_file(
        file, precision=precision, seed=seed, cache=cache, shapes=pinned, cpu=cpu
    )
    program.save(output, strip)
    echo_written(output)

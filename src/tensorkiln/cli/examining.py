"""The commands that look into a file: `inspect` and `verify`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

import tensorkiln as tk
from tensorkiln.cli.arguments import Base, parse_base
from tensorkiln.cli.opening import GivenFile, program_of
from tensorkiln.cli.terminal import say

File = Annotated[
    Path,
    typer.Argument(
        help="An ONNX, .sqlite3, .kiln, .npz, .tns, .bin or .mrb file; - is standard input.",
        show_default=False,
    ),
]


def inspect(
    file: File,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    graph: Annotated[bool, typer.Option("--graph", help="Print every node instead.")] = False,
    steps: Annotated[bool, typer.Option("--steps", help="Print the kernels instead.")] = False,
    base: Base = None,
) -> None:
    """Show what a model, a program file, a checkpoint, a sparse tensor or mruby bytecode holds."""
    from tensorkiln.cli.kinds import Choices, kind_of  # a warm `run` has no need of it
    from tensorkiln.cli.kinds.models import read_model
    from tensorkiln.cli.kinds.programs import show_steps

    if as_json + graph + steps > 1:
        raise tk.OptionError("give only one of --json, --graph and --steps")
    given, choices = GivenFile.of(file), Choices(parse_base(base))
    kind = kind_of(given, choices)
    if (graph or steps) and not kind.has_graph:
        raise tk.OptionError(f"{file} is {kind.name}, which has no graph and no steps")
    if graph:
        say(str(read_model(given)))
    elif steps and given.is_program:
        show_steps(kind.read(given, choices))
    elif steps:
        say(str(program_of(given).explain()))
    elif as_json:
        typer.echo(json.dumps(kind.summarise(kind.read(given, choices)), indent=2))
    else:
        kind.show(kind.read(given, choices))


def verify(file: File, base: Base = None) -> None:
    """Check that a file is whole and valid. Nothing in it is run."""
    from tensorkiln.cli.kinds import Choices, kind_of  # a warm `run` has no need of it

    given, choices = GivenFile.of(file), Choices(parse_base(base))
    kind = kind_of(given, choices)
    if kind.verify:
        kind.verify(given)
    else:
        kind.read(given, choices)
    say(f"{file}: ok")

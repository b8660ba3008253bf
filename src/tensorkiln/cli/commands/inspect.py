"""`tensorkiln inspect`: show what a file holds."""

from __future__ import annotations

import json
from typing import Annotated

import typer

import tensorkiln as tk
from tensorkiln.cli import options
from tensorkiln.cli.terminal import echo


def inspect(
    file: options.File,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    graph: Annotated[bool, typer.Option("--graph", help="Print every node instead.")] = False,
    steps: Annotated[bool, typer.Option("--steps", help="Print the kernels instead.")] = False,
    base: options.Base = None,
) -> None:
    """Show what a model, a program file, a checkpoint, a sparse tensor or mruby bytecode holds."""
    from tensorkiln.cli.kinds import KindOptions, identify  # slow to import
    from tensorkiln.cli.kinds.models import Model

    if as_json + graph + steps > 1:
        raise tk.OptionError("give only one of --json, --graph and --steps")
    kind = identify(file, KindOptions(options.parse_base(base)))
    if graph or steps:
        if not isinstance(kind, Model):
            raise tk.OptionError(f"{file} is {kind.name}, which has no graph and no steps")
        echo(str(kind.graph() if graph else kind.steps()))
    elif as_json:
        typer.echo(json.dumps(kind.summary(), indent=2))
    else:
        kind.show()

"""The commands that look into a file: `inspect` and `verify`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import tensorkiln as tk
from tensorkiln.api.loading import graph_of, model_in
from tensorkiln.cli.arguments import GivenFile, program_of
from tensorkiln.cli.summaries import bytecode, models, programs
from tensorkiln.cli.terminal import say
from tensorkiln.errors import ForeignFileError
from tensorkiln.formats.container.cursor import fault
from tensorkiln.formats.container.kiln.programs import ProgramFile
from tensorkiln.graph import Graph

File = Annotated[
    Path,
    typer.Argument(help="An ONNX, .kiln or .mrb file; - is standard input.", show_default=False),
]


def inspect(
    file: File,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    graph: Annotated[bool, typer.Option("--graph", help="Print every node instead.")] = False,
    steps: Annotated[bool, typer.Option("--steps", help="Print the kernels instead.")] = False,
) -> None:
    """Show what a model, a program file or mruby bytecode holds."""
    if as_json + graph + steps > 1:
        raise tk.OptionError("give only one of --json, --graph and --steps")
    given = GivenFile.of(file)
    if graph:
        say(str(tk.load(given.content)))
    elif steps and given.is_program:
        programs.show_steps(ProgramFile(given.content))
    elif steps:
        say(str(program_of(given).explain()))
    else:
        content: Any = _read(given)
        family = programs if given.is_program else bytecode if given.is_bytecode else models
        if as_json:
            typer.echo(json.dumps(family.summarise(content), indent=2))
        else:
            family.show(content)


def verify(file: File) -> None:
    """Check that a file is whole and valid. Nothing in it is run."""
    content = _read(GivenFile.of(file))
    if isinstance(content, ProgramFile):
        programs.stored_steps(content)
        if not content.is_cache_entry:
            content = graph_of(model_in(content))
    if isinstance(content, Graph):
        from tensorkiln.passes.pipeline import validate  # the passes are slow to import

        validate(content)
    say(f"{file}: ok")


def _read(given: GivenFile) -> object:
    if given.is_program:
        return ProgramFile(given.content)
    if given.is_bytecode:
        return tk.load_rite(given.content)
    try:
        return tk.load(given.content)
    except ForeignFileError as error:
        raise fault(0, f"no KILN or RITE header, and {error}") from None

"""The `convert` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import tensorkiln as tk
from tensorkiln.cli.arguments import Base, PinnedShapes, parse_base, parse_shapes
from tensorkiln.cli.opening import GivenFile
from tensorkiln.cli.terminal import say
from tensorkiln.formats.overwrite_guard import require_unused
from tensorkiln.runtime.text_format import format_bytes


def convert(
    source: Annotated[
        Path,
        typer.Argument(help="A model, a checkpoint, an .npz file or a sparse tensor."),
    ],
    destination: Annotated[
        Path, typer.Argument(help="A .sqlite3 file; .npz for a checkpoint; .tns or .bin.")
    ],
    shapes: PinnedShapes = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A tensor to have as an output.")
    ] = None,
    strict_nnc: Annotated[
        bool, typer.Option("--strict-nnc", help="Refuse a graph that ccv could not run.")
    ] = False,
    palette: Annotated[
        int | None, typer.Option(metavar="BITS", help="Palettise a checkpoint's floats: 4 to 8.")
    ] = None,
    base: Base = None,
) -> None:
    """Convert a model to a graph store, or a checkpoint or a sparse tensor to another form."""
    from tensorkiln.cli.kinds import Choices, kind_of  # a warm `run` has no need of it

    given = GivenFile.of(source)
    choices = Choices(
        parse_base(base), parse_shapes(shapes), keep or None, strict_nnc or None, palette
    )
    kind = kind_of(given, choices, destination)
    if kind.convert is None:
        raise tk.OptionError(f"{source} is {kind.name}, which cannot be converted")
    require_unused(destination)
    kind.convert(given, destination, choices)
    say(f"wrote {destination} ({format_bytes(destination.stat().st_size)})")

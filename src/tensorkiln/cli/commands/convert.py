"""`tensorkiln convert`: write a file in another format."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli import options
from tensorkiln.cli.terminal import echo_written
from tensorkiln.formats.overwrite_guard import require_unused


def convert(
    source: Annotated[
        Path, typer.Argument(help="A model, a checkpoint, an .npz file or a sparse tensor.")
    ],
    destination: Annotated[
        Path, typer.Argument(help="A .sqlite3 file; .npz for a checkpoint; .tns or .bin.")
    ],
    shapes: options.PinnedShapes = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A tensor to have as an output.")
    ] = None,
    strict_nnc: Annotated[
        bool, typer.Option("--strict-nnc", help="Refuse a graph that ccv could not run.")
    ] = False,
    palette: Annotated[
        int | None, typer.Option(metavar="BITS", help="Palettise a checkpoint's floats: 4 to 8.")
    ] = None,
    base: options.Base = None,
) -> None:
    """Convert a model to a graph store, or a checkpoint or a sparse tensor to another form."""
    from tensorkiln.cli.kinds import KindOptions, identify  # slow to import

    pinned = options.parse_shapes(shapes)
    given = KindOptions(options.parse_base(base), pinned, keep or None, strict_nnc or None, palette)
    kind = identify(source, given, destination)
    require_unused(destination)
    kind.convert(destination)
    echo_written(destination)

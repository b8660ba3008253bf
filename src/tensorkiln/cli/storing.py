"""The commands that keep compiled programs: `compile` and `cache`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import tensorkiln as tk
from tensorkiln.cli.arguments import (
    Cache,
    Model,
    PinnedShapes,
    Precision,
    Seed,
    parse_shapes,
)
from tensorkiln.cli.opening import GivenFile, compile_file
from tensorkiln.cli.terminal import say, show_table
from tensorkiln.driver.cache import cache_folder, entries, size_limit, trim
from tensorkiln.formats.overwrite_guard import require_unused
from tensorkiln.runtime.text_format import format_bytes


def compile(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .kiln file.")],
    cpu: Annotated[
        str | None, typer.Option(help="Another processor: LLVM's name for it, or aarch64.")
    ] = None,
    shapes: PinnedShapes = None,
    strip: Annotated[bool, typer.Option("--strip", help="Leave out the debug data.")] = False,
    precision: Precision = None,
    seed: Seed = None,
    cache: Cache = True,
) -> None:
    """Compile a model to a program file."""
    file, pinned = GivenFile.of(model), parse_shapes(shapes)
    require_unused(output)
    program = compile_file(
        file, precision=precision, seed=seed, cache=cache, shapes=pinned, cpu=cpu
    )
    program.save(output, strip)
    say(f"wrote {output} ({format_bytes(output.stat().st_size)})")


def cache(
    action: Annotated[str, typer.Argument(help="show or clear.")] = "show",
    clear: Annotated[bool, typer.Option("--clear", help="The same as the action.")] = False,
) -> None:
    """Show the compile cache, or clear it."""
    if action not in ("show", "clear"):
        raise tk.OptionError(f"the action cannot be {action!r}; it may be show, clear")
    try:
        if clear or action == "clear":
            trim(0)
        sizes = [status.st_size for status in entries().values()]
    except OSError as error:
        raise tk.OptionError(f"cannot {action} {cache_folder()}: {error.strerror}") from None
    used = f"{format_bytes(sum(sizes))} of at most {format_bytes(size_limit())}"
    say(str(cache_folder()), style="bold")
    show_table(("", ""), [("entries", len(sizes)), ("size", used)])

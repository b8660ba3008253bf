"""`tensorkiln cache`: show or clear the compile cache."""

from __future__ import annotations

from typing import Annotated

import typer

import tensorkiln as tk
from tensorkiln.cli.terminal import echo, echo_table
from tensorkiln.driver.cache import cache_folder, entries, size_limit, trim
from tensorkiln.runtime.text_format import format_bytes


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
    echo(str(cache_folder()), style="bold")
    echo_table(("", ""), [("entries", len(sizes)), ("size", used)])

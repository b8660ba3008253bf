"""The list of commands, and how errors and notices reach the terminal."""

from __future__ import annotations

import sys
import warnings
from typing import Annotated

import typer

import tensorkiln as tk
from tensorkiln.cli import examining, running, storing
from tensorkiln.cli.terminal import say

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    *(running.run, running.bench, running.demo),
    *(storing.compile, storing.cache),
    *(examining.inspect, examining.verify),
):
    app.command()(command)


def main() -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", tk.Notice)
            warnings.showwarning = _show_notice
            app(prog_name="tensorkiln")
    except tk.Error as error:
        say(f"error: {error}", stderr=True)
        sys.exit(1)
    except MemoryError as error:
        say(f"error: there is not enough memory: {error}", stderr=True)
        sys.exit(1)


def _show_notice(message: Warning | str, *place: object, **more: object) -> None:
    say(f"notice: {message}", stderr=True)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"tensorkiln {tk.__version__}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compile ONNX models to native code, and run them."""

"""The list of commands, and how errors and notices reach the terminal."""

from __future__ import annotations

import io
import sys
import warnings
from typing import Annotated

import typer

import tensorkiln as tk
from tensorkiln.cli import (
    converting,
    devices,
    diagnosing,
    examining,
    explaining,
    factoring,
    running,
    storing,
)
from tensorkiln.cli.terminal import complain, say
from tensorkiln.errors import translate_exhaustion
from tensorkiln.formats.overwrite_guard import overwrite_guard

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    running.run,
    running.bench,
    running.demo,
    diagnosing.profile,
    diagnosing.check,
    explaining.explain,
    factoring.cpd,
    devices.devices,
    storing.compile,
    storing.cache,
    examining.inspect,
    examining.verify,
    converting.convert,
):
    summary, _, _ = (command.__doc__ or "").partition("\n")
    app.command(short_help=summary)(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), overwrite_guard(), translate_exhaustion():
            warnings.simplefilter("always", tk.Notice)
            warnings.showwarning = _show_notice
            app(prog_name="tensorkiln")
    except tk.Error as error:
        complain("error", error)
        sys.exit(1)


def _show_notice(message: Warning | str, *place: object, **more: object) -> None:
    complain("notice", message)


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
    """Compile ONNX models and graph stores to native code, run them, and see what they do.

    Start with `tensorkiln demo`. Each command has its own --help.
    """

"""The list of commands, and how errors and notices reach the terminal."""

from __future__ import annotations

import io
import sys
import warnings
from contextlib import suppress
from typing import Annotated

import typer

import tensorkiln as tk
from tensorkiln.cli.commands.bench import bench
from tensorkiln.cli.commands.cache import cache
from tensorkiln.cli.commands.chat import chat
from tensorkiln.cli.commands.check import check
from tensorkiln.cli.commands.compile import compile
from tensorkiln.cli.commands.convert import convert
from tensorkiln.cli.commands.cpd import cpd
from tensorkiln.cli.commands.demo import demo
from tensorkiln.cli.commands.devices import devices
from tensorkiln.cli.commands.explain import explain
from tensorkiln.cli.commands.generate import generate
from tensorkiln.cli.commands.inspect import inspect
from tensorkiln.cli.commands.profile import profile
from tensorkiln.cli.commands.run import run
from tensorkiln.cli.commands.verify import verify
from tensorkiln.cli.terminal import echo, echo_message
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
    *(run, bench, demo, profile, check, explain, generate, chat, cpd),
    *(devices, compile, cache, inspect, verify, convert),
):
    summary, _, _ = (command.__doc__ or "").partition("\n")
    app.command(short_help=summary)(command)


def run_command() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a name's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), overwrite_guard(), translate_exhaustion():
            warnings.simplefilter("always", tk.Notice)
            warnings.showwarning = _show_notice
            app(prog_name="tensorkiln")
    except tk.Error as error:
        echo_message("error", error)
        sys.exit(1)
    except OSError as error:  # files have errors of their own, so this is a full disk or the like
        with suppress(OSError):
            echo_message("error", error if error.filename else f"cannot write: {error.strerror}")
        with suppress(OSError):
            sys.stdout.close()  # or Python would try again as it exits
        sys.exit(1)


def _show_notice(message: Warning | str, *args: object, **kwargs: object) -> None:
    echo_message("notice", message)


def _show_version(wanted: bool) -> None:
    if wanted:
        echo(f"tensorkiln {tk.__version__}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compile ONNX models, graph stores and language models to native code, and run them.

    Start with `tensorkiln demo`. Each command has its own --help.
    """

"""Terminal output. Names come from model files, so markup and escape codes stay plain text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from rich.console import Console
from rich.text import Text

from tensorkiln.graph.printer import printable
from tensorkiln.runtime.protocol import Progress
from tensorkiln.runtime.text_format import format_bytes, format_table

# Control characters but for tabs and line ends, and those that reorder the text around them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


def echo(text: str, *, stderr: bool = False, style: str = "") -> None:
    """Text with a `style` is a heading, and stays on one line."""
    lines = [text] if style else text.split("\n")
    Console(stderr=stderr).print(Text("\n".join(map(printable, lines)), style), soft_wrap=True)


def echo_message(kind: str, message: object) -> None:
    """Print an error or a notice. A line break with no indent came from a name, and is escaped."""
    lines = f"{kind}: {message}".split("\n  ")
    echo("\n  ".join(map(printable, lines)), stderr=True)


def echo_stream(pieces: Iterable[str]) -> None:
    """Print prose as it comes, and end its last line. Joiners and unusual spaces are kept."""

    def show(text: str) -> None:
        print(_CONTROLS.sub(lambda control: printable(control[0]), text), end="", flush=True)

    held, last = "", ""
    try:
        for last in pieces:
            text, held = held + last.removesuffix("\r"), "\r" * last.endswith("\r")
            show(text)
    finally:
        show("" if last.endswith("\n") else held + "\n")


def echo_cropped(text: str) -> None:
    """Print, truncating the lines that would wrap."""
    console = Console()
    for line in text.split("\n"):
        console.print(Text(printable(line)), no_wrap=True, overflow="ellipsis")


def echo_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are never wrapped, so that a name can be searched for and copied."""
    heading, *lines = format_table([headings, *rows], "<" * len(headings)).split("\n")
    if heading:
        echo(heading, style="bold")
    if lines:
        echo("\n".join(lines))


def echo_written(path: Path) -> None:
    echo(f"wrote {path} ({format_bytes(path.stat().st_size)})")


@contextmanager
def progress_bar(logs: bool = False) -> Iterator[Progress]:
    """Drawn on standard error if that is a terminal, and erased afterwards.

    Otherwise `logs` prints a line for each activity.
    """
    console = Console(stderr=True)
    if not console.is_terminal:
        announce = cache(lambda activity: echo(f"{activity}...", stderr=True))
        yield lambda activity, done, total: announce(activity) if logs else None
        return
    from rich import progress  # slow to import

    label = progress.TextColumn("{task.description}")
    columns = (progress.SpinnerColumn(), label, progress.BarColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("compile")
        yield lambda activity, done, total: bar.update(
            task, description=activity, completed=done, total=total
        )

"""Printing. Names come from model files, so nothing here is read as markup or as an escape code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from tensorkiln.graph.printer import printable
from tensorkiln.runtime.protocol import Progress
from tensorkiln.runtime.text_format import format_table


def say(text: str, *, stderr: bool = False, style: str = "") -> None:
    """Text with a `style` is a heading, and stays on one line."""
    lines = [text] if style else text.split("\n")
    Console(stderr=stderr).print(Text("\n".join(map(printable, lines)), style), soft_wrap=True)


def complain(kind: str, message: object) -> None:
    """A message's own lines are indented. Any other line break came with a name in it."""
    lines = f"{kind}: {message}".split("\n  ")
    say("\n  ".join(map(printable, lines)), stderr=True)


def say_cropped(text: str) -> None:
    """Print, but cut short the lines that would wrap."""
    console = Console()
    for line in text.split("\n"):
        console.print(Text(printable(line)), no_wrap=True, overflow="ellipsis")


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are never folded, so that a name can be searched for and copied."""
    heading, *lines = format_table([headings, *rows], "<" * len(headings)).split("\n")
    if heading:
        say(heading, style="bold")
    if lines:
        say("\n".join(lines))


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Drawn on standard error if that is a terminal, and wiped afterwards."""
    console = Console(stderr=True)
    columns = (bars.SpinnerColumn(), bars.TextColumn("{task.description}"), bars.BarColumn())
    with bars.Progress(
        *columns,
        bars.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("compile")

        def report(activity: str, done: int, total: int) -> None:
            bar.update(task, description=activity, completed=done, total=total)

        yield report

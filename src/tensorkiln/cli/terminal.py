"""Terminal output. Names come from model files, so markup and escape codes stay plain text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.text import Text

from tensorkiln.graph.printer import printable
from tensorkiln.runtime.protocol import Progress
from tensorkiln.runtime.text_format import format_bytes, format_table


def echo(text: str, *, stderr: bool = False, style: str = "") -> None:
    """Text with a `style` is a heading, and stays on one line."""
    lines = [text] if style else text.split("\n")
    Console(stderr=stderr).print(Text("\n".join(map(printable, lines)), style), soft_wrap=True)


def echo_message(kind: str, message: object) -> None:
    """Print an error or a notice. A line break with no indent came from a name, and is escaped."""
    lines = f"{kind}: {message}".split("\n  ")
    echo("\n  ".join(map(printable, lines)), stderr=True)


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
def progress_bar() -> Iterator[Progress]:
    """Drawn on standard error if that is a terminal, and erased afterwards."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda activity, done, total: None
        return
    from rich import progress  # slow to import

    label = progress.TextColumn("{task.description}")
    columns = (progress.SpinnerColumn(), label, progress.BarColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("compile")
        yield lambda activity, done, total: bar.update(
            task, description=activity, completed=done, total=total
        )

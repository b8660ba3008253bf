"""The files that a command writes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from tensorkiln.formats.output_files import replacing


@contextmanager
def drafts_of(*paths: Path | None) -> Iterator[list[BinaryIO | None]]:
    """A draft for each path that is given. Opened before the work, a wrong path wastes none."""
    with ExitStack() as stack:
        yield [stack.enter_context(replacing(path)) if path else None for path in paths]

"""The files that a command writes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from tensorkiln.errors import OptionError
from tensorkiln.formats.writing import replacing


@contextmanager
def drafts_of(*paths: Path | None, sparing: list[Path]) -> Iterator[list[BinaryIO | None]]:
    """A draft for each path that is given, none of which may be a file in `sparing`.

    They are opened before the work, so that a wrong path wastes none of it.
    """
    taken = set(map(os.path.realpath, sparing))
    for path in filter(None, paths):
        if os.path.realpath(path) in taken:
            raise OptionError(f"{path} is already an input or an output; choose another name")
        taken.add(os.path.realpath(path))
    with ExitStack() as stack:
        yield [stack.enter_context(replacing(path)) if path else None for path in paths]

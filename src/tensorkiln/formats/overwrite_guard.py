"""Keeps a command from writing onto a file that it reads, or twice onto one file.

Every reader reports its file here, and so does every writer, so a command needs no check of its
own. Files are compared by device and inode, which sees through links and other spellings.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from tensorkiln.errors import OptionError


class _Files(NamedTuple):
    inputs: set[Hashable]
    outputs: dict[Hashable, Path]


_GUARDED: ContextVar[_Files | None] = ContextVar("guarded files", default=None)


@contextmanager
def overwrite_guard() -> Iterator[None]:
    """Spans one command. Outside it, the other functions here do nothing."""
    token = _GUARDED.set(_Files(set(), {}))
    try:
        yield
    finally:
        _GUARDED.reset(token)


def note_input(status: os.stat_result) -> None:
    if files := _GUARDED.get():
        identity = (status.st_dev, status.st_ino)
        if identity in files.outputs:
            raise _refusal(files.outputs[identity])
        files.inputs.add(identity)


def note_output(path: Path) -> None:
    if files := _GUARDED.get():
        require_unused(path)
        files.outputs[_identity(path)] = path


def require_unused(path: Path) -> None:
    """For finding out before a long job that its result could not be written."""
    if files := _GUARDED.get():
        identity = _identity(path)
        if identity in files.inputs or identity in files.outputs:
            raise _refusal(path)


def _identity(path: Path) -> Hashable:
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _refusal(path: Path) -> OptionError:
    return OptionError(f"{path} is already an input or an output; choose another name")

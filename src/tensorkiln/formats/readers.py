"""What the readers of all formats share, above all errors that say where."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from tensorkiln.errors import Error, FormatError

_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


@contextmanager
def errors_at(place: object) -> Iterator[None]:
    """Errors that are raised inside are led by this place: a file, a row or a tensor."""
    try:
        yield
    except Error as error:
        raise error.at(str(place)) from None


@contextmanager
def file_errors(name: object, *others: type[Exception]) -> Iterator[None]:
    """The system's errors, and these `others`, become "cannot read" with the file's name."""
    caught: tuple[type[Exception], ...] = (OSError, *others)
    try:
        yield
    except Error:
        raise
    except caught as error:
        reason = getattr(error, "strerror", None) or error
        raise FormatError(f"cannot read {name}: {reason}") from None


@contextmanager
def well_formed() -> Iterator[None]:
    """For taking apart what a file holds, where any slip means that the file is at fault."""
    try:
        yield
    except Error:
        raise
    except _MALFORMED as error:
        raise FormatError(f"its content is malformed: {error!r}") from None


def map_file(file: BinaryIO) -> mmap.mmap:
    """The whole file, read-only. The mapping keeps a file descriptor open while it lives."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def read_into(file: BinaryIO, target: memoryview) -> None:
    """For bytes that the file is known to have, so that a lack means it was cut meanwhile."""
    if file.readinto(target) != target.nbytes:  # type: ignore[attr-defined]
        raise FormatError("it changed while it was being read; load it again")

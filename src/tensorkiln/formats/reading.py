"""What the readers of all formats share: errors that say where, and files that stay unchanged."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

import xxhash

from tensorkiln.errors import Error, FormatError

_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_PIECE_BYTES = 2**18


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


@dataclass(frozen=True)
class StampedFile:
    """A file as it was at one moment: its size, and when it was last written."""

    path: Path
    nbytes: int
    written_ns: int

    @staticmethod
    def now(path: Path) -> StampedFile:
        with file_errors(path):
            status = path.stat()
        return StampedFile(path, status.st_size, status.st_mtime_ns)

    def require_unchanged(self) -> None:
        if StampedFile.now(self.path) != self:
            raise FormatError(f"{self.path} has changed since it was loaded; load it again")

    @contextmanager
    def opened(self) -> Iterator[BufferedReader]:
        with file_errors(self.path), self.path.open("rb") as file:
            yield file
        self.require_unchanged()

    def digest(self) -> bytes:
        """Read in pieces: a mapping would count against the process's memory."""
        hasher, piece = xxhash.xxh3_128(), memoryview(bytearray(_PIECE_BYTES))
        with self.opened() as file:
            while nbytes := file.readinto(piece):
                hasher.update(piece[:nbytes])
        return hasher.digest()

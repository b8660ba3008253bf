"""Opening a user's file, so that one load never sees two contents of it."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import xxhash

from tensorkiln.errors import FormatError
from tensorkiln.formats.overwrite_guard import note_input
from tensorkiln.formats.readers import file_errors

_PIECE_BYTES = 2**18


@contextmanager
def open_input(path: str | os.PathLike[str]) -> Iterator[io.BufferedReader]:
    """All readers open files by this. It fails if the file was written to while it was open."""
    with open(path, "rb") as file:
        before = os.fstat(file.fileno())
        note_input(before)
        yield file
        after = os.fstat(file.fileno())
    is_written = (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns)
    if is_written and stat.S_ISREG(before.st_mode):
        raise changed_while_read(path)


def changed_while_read(name: object) -> FormatError:
    return FormatError(f"{name} changed while it was being read; load it again")


def digest_of(file: BinaryIO, spans: Iterable[tuple[int, int]]) -> bytes:
    """A hash of the bytes in each (offset, length). It is read in pieces, to spare memory."""
    hasher = xxhash.xxh3_128()
    piece = memoryview(bytearray(_PIECE_BYTES))
    for offset, length in spans:
        file.seek(offset)
        while nbytes := file.readinto(piece[:length]):  # type: ignore[attr-defined]
            hasher.update(piece[:nbytes])
            length -= nbytes
    return hasher.digest()


class InputFile:
    """A path or bytes, which may be opened several times. That fails once the file has changed.

    The `content` of a pipe, which can be read only once, is its bytes.
    """

    def __init__(self, given: str | os.PathLike[str] | bytes | bytearray | memoryview) -> None:
        self.content: Path | bytes
        self._status: os.stat_result | None = None
        if not isinstance(given, str | os.PathLike):
            self.name, self.content = "the data", bytes(given)
            return
        self.name = os.fsdecode(given)
        with file_errors(self.name, ValueError):
            status = os.stat(self.name)
            if stat.S_ISREG(status.st_mode):
                self.content, self._status = Path(self.name).absolute(), status
                note_input(status)
            else:
                with open_input(self.name) as file:
                    self.content = file.read()

    def __str__(self) -> str:
        return self.name

    @property
    def path(self) -> Path | None:
        return None if isinstance(self.content, bytes) else self.content

    @property
    def nbytes(self) -> int:
        if isinstance(self.content, bytes):
            return len(self.content)
        assert self._status is not None
        return self._status.st_size

    def head(self, nbytes: int) -> bytes:
        """Its first bytes, which tell what kind of file it is even while it is being written."""
        if isinstance(self.content, bytes):
            return self.content[:nbytes]
        with file_errors(self), open(self.content, "rb") as file:
            return file.read(nbytes)

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        if isinstance(self.content, bytes):
            yield io.BytesIO(self.content)
            return
        with file_errors(self), open_input(self.content) as file:
            self._require_same(os.fstat(file.fileno()))
            yield file

    def read(self) -> bytes:
        with self.opened() as file:
            return file.read()

    def digest(self) -> bytes:
        with self.opened() as file:
            return digest_of(file, [(0, self.nbytes)])

    def require_unchanged(self) -> None:
        if self.path:
            with file_errors(self):
                self._require_same(self.path.stat())

    def _require_same(self, status: os.stat_result) -> None:
        assert self._status is not None
        if stamp_of(status) != stamp_of(self._status):
            raise changed_while_read(self)


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """Differs once a file is replaced or written to. Unlike `mtime`, `ctime` cannot be set back."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

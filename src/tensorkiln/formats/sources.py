"""Where a model comes from. Hashing one needs no onnx, which is slow to import.

An `OnnxFile` or a `StoreFile` is a model as its user has it. What graphs and programs keep is a
`ModelSource`, which refers to no file of the user's.
"""

from __future__ import annotations

import os
import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash
from numpy.typing import ArrayLike

from tensorkiln.errors import FormatError, LimitError
from tensorkiln.formats.documents import Document
from tensorkiln.formats.external_weights import ExternalWeights
from tensorkiln.formats.input_files import InputFile, changed_while_read
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Assumptions

SQLITE_MAGIC = b"SQLite format 3\0"
MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit; larger models keep their weights outside


def model_file(source: object) -> InputFile:
    if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        return InputFile(source)
    import onnx
    from google.protobuf.message import EncodeError

    if not isinstance(source, onnx.ModelProto):
        kind = type(source).__name__
        raise FormatError(f"a model is a path, bytes or an onnx.ModelProto, not a {kind}")
    try:
        return InputFile(source.SerializeToString())
    except (EncodeError, ValueError):
        raise _too_large("the model") from None


def _too_large(name: object) -> LimitError:
    return LimitError(f"{name} is beyond the 2 GiB that an ONNX file can hold")


def magic_of(file: InputFile) -> bytes:
    """Its first bytes, which tell what kind of file it is."""
    if file.path and is_open_database(file.path):
        return SQLITE_MAGIC
    return file.head(len(SQLITE_MAGIC))


@dataclass(frozen=True)
class ModelSource:
    """An ONNX model in memory. The location of an external tensor is the number of a constant."""

    skeleton: bytes
    constants: tuple[ArrayLike, ...] = ()

    def digest(self) -> bytes:
        return Document(self.skeleton, self.constants).digest()

    def instantiate(self, assumptions: Assumptions | None = None) -> Graph:
        from tensorkiln.formats.onnx.importer import import_model

        return import_model(self, assumptions)


class OnnxFile:
    """Its digest leaves out the `external` weights, since only parsing it tells where they are."""

    def __init__(self, file: InputFile, mmap: bool = False) -> None:
        if file.nbytes > MAX_FILE_BYTES:
            raise _too_large(file)
        self.file, self.external = file, ExternalWeights(file.path, mmap)
        self._digest: bytes | None = None

    def digest(self) -> bytes:
        self._digest = self.file.digest()
        return self._digest

    def read(self) -> bytes:
        """The very content that `digest` stood for."""
        content = self.file.read()
        if self._digest not in (None, xxhash.xxh3_128_digest(content)):
            raise changed_while_read(self.file)
        return content

    def instantiate(self) -> Graph:
        from tensorkiln.formats.onnx.skeleton import read_source

        return read_source(self).instantiate()


@dataclass(frozen=True)
class StoreFile:
    """A graph store, which other programs may be using."""

    file: InputFile

    def digest(self) -> bytes | None:
        """None while it is in use, since its bytes then do not tell what SQLite would read."""
        path = self.file.path
        with suppress(FormatError):
            if not (path and (is_open_database(path) or pending_log(path))):
                return self.file.digest()
        return None

    def instantiate(self) -> Graph:
        from tensorkiln.formats.nnc.store import read_store

        return read_store(self.file)


def pending_log(database: Path) -> Path | None:
    """A file beside an SQLite database that holds changes which it lacks, or must be rid of."""
    for log in (Path(os.path.realpath(database) + suffix) for suffix in ("-wal", "-journal")):
        with suppress(FormatError):  # its writer may remove it at any moment
            if os.path.isfile(log) and any(InputFile(log).head(8)):  # a finished one has zeros
                return log
    return None


def is_open_database(path: Path) -> bool:
    """Whether this process may have a connection to it.

    Then only SQLite may open the file, since closing it would drop that connection's POSIX locks.
    """
    if "sqlite3" not in sys.modules or not _is_open(path):
        return False
    import sqlite3

    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as connection:
            return bool(connection.execute("PRAGMA page_count").fetchone()[0])
    except sqlite3.Error as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT  # as it looks in mid-transaction


def _is_open(path: Path) -> bool:
    with suppress(OSError):
        status = path.stat()
        for descriptor in os.listdir("/dev/fd"):
            with suppress(OSError):
                if os.path.samestat(os.fstat(int(descriptor)), status):
                    return True
    return False

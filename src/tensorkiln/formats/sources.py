"""Where a model comes from. Hashing one needs no onnx, which is slow to import."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from numpy.typing import ArrayLike

from tensorkiln.errors import FormatError, LimitError
from tensorkiln.formats.documents import Document
from tensorkiln.formats.reading import StampedFile, file_errors
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Assumptions

SQLITE_MAGIC = b"SQLite format 3\0"
MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit; larger models keep their weights outside
_HEAD_BYTES = len(SQLITE_MAGIC)


@dataclass(frozen=True)
class ModelSource:
    """`external_files` are the files of weights that have been asked for, as they were then.

    A model out of a program file has `constants` in their place.
    """

    content: StampedFile | bytes
    constants: tuple[ArrayLike, ...] = ()
    external_files: dict[str, StampedFile] = field(default_factory=dict)

    @staticmethod
    def of(source: object) -> ModelSource:
        if isinstance(source, bytes | bytearray | memoryview):
            return ModelSource(bytes(source))
        if isinstance(source, str | os.PathLike):
            path = Path(source).absolute()
            with file_errors(path):  # a pipe can be read only once
                return ModelSource(StampedFile.now(path) if path.is_file() else path.read_bytes())
        import onnx

        if isinstance(source, onnx.ModelProto):
            return ModelSource(source.SerializeToString())
        kind = type(source).__name__
        raise FormatError(f"a model is a path, bytes or an onnx.ModelProto, not a {kind}")

    def __str__(self) -> str:
        return str(self.path or "the data")

    @property
    def path(self) -> Path | None:
        return None if isinstance(self.content, bytes) else self.content.path

    def head(self) -> bytes:
        """Its first bytes, which tell what kind of file it is."""
        if isinstance(self.content, bytes):
            return self.content[:_HEAD_BYTES]
        with self.content.opened() as file:
            return file.read(_HEAD_BYTES)

    def require_unchanged(self) -> None:
        if not isinstance(self.content, bytes):
            self.content.require_unchanged()

    def read(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content
        with self._file().opened() as file:
            return file.read()

    def digest(self) -> bytes:
        if isinstance(self.content, bytes):
            return Document(self.content, self.constants).digest()
        return self._file().digest()

    def _file(self) -> StampedFile:
        assert isinstance(self.content, StampedFile)
        if self.content.nbytes > MAX_FILE_BYTES:
            raise LimitError(f"{self} is beyond the 2 GiB that an ONNX file can hold")
        return self.content

    def external_file(self, location: str) -> StampedFile:
        """A file of weights that the model refers to. It must lie in the model's folder."""
        if self.path is None:
            raise FormatError(f"its elements are in {location!r}, so load the model by its path")
        try:
            path = (self.path.parent / location).resolve()
            is_file = path.is_file()
        except (OSError, ValueError) as error:
            raise FormatError(f"cannot read its file of weights, {location!r}: {error}") from None
        # Download caches link the model and its weights into one other folder.
        folders = (self.path.parent.resolve(), self.path.resolve().parent)
        if not any(map(path.is_relative_to, folders)):
            raise FormatError(f"its file of weights, {location!r}, is outside the model's folder")
        if not is_file:
            raise FormatError(f"its file of weights, {location!r}, is missing")
        file = self.external_files.setdefault(location, StampedFile.now(path))
        file.require_unchanged()
        return file

    def instantiate(self, assumptions: Assumptions | None = None) -> Graph:
        from tensorkiln.formats.onnx import import_model

        return import_model(self, assumptions)


@dataclass(frozen=True)
class StoreSource:
    """A graph store. Its digest covers the changes that wait in a log beside it."""

    file: ModelSource

    def digest(self) -> bytes:
        content = self.file.content
        if isinstance(content, bytes):
            return self.file.digest()
        log = pending_log(content.path)
        return content.digest() + (StampedFile.now(log).digest() if log else b"")

    def instantiate(self) -> Graph:
        from tensorkiln.formats.nnc.store import read_store

        return read_store(self.file)


def pending_log(database: Path) -> Path | None:
    """A file beside an SQLite database that holds changes which it lacks, or must be rid of."""
    for log in (Path(os.path.realpath(database) + suffix) for suffix in ("-wal", "-journal")):
        # One that is done with is emptied, or starts with zeros.
        if os.path.isfile(log) and any(ModelSource.of(log).head()):
            return log
    return None

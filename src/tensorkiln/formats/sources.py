"""Where an ONNX model comes from. Hashing one needs no onnx, which is slow to import."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import TypeAlias

import xxhash
from numpy.typing import ArrayLike

from tensorkiln.errors import FormatError, LimitError
from tensorkiln.formats.documents import Document
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Assumptions

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit; larger models keep their weights outside
_PIECE_BYTES = 2**18

Stamp: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class StampedFile:
    """A file as it was at one moment: its size, and when it was last written."""

    path: Path
    stamp: Stamp

    @staticmethod
    def now(path: Path) -> StampedFile:
        with _reading(path):
            status = path.stat()
        return StampedFile(path, (status.st_size, status.st_mtime_ns))

    def require_unchanged(self) -> None:
        if StampedFile.now(self.path) != self:
            raise FormatError(f"{self.path} has changed since it was loaded; load it again")

    @contextmanager
    def opened(self) -> Iterator[BufferedReader]:
        with _reading(self.path), self.path.open("rb") as file:
            yield file
        self.require_unchanged()

    def digest(self) -> bytes:
        """Read in pieces: a mapping would count against the process's memory."""
        hasher, piece = xxhash.xxh3_128(), memoryview(bytearray(_PIECE_BYTES))
        with self.opened() as file:
            while nbytes := file.readinto(piece):
                hasher.update(piece[:nbytes])
        return hasher.digest()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None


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
            with _reading(path):  # a pipe can be read only once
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

    def magic(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content[:4]
        with self.content.opened() as file:
            return file.read(4)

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
        if self.content.stamp[0] > MAX_FILE_BYTES:
            raise LimitError(f"{self} is beyond the 2 GiB that an ONNX file can hold")
        return self.content

    def external_file(self, location: str) -> StampedFile:
        """It must lie in the model's folder."""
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

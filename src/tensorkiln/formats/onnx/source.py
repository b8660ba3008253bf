"""Where a model comes from, kept so that it can be imported again for other inputs."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from tensorkiln.errors import FormatError, LimitError

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit; larger models keep their weights outside


@dataclass(frozen=True)
class ModelSource:
    """A file as it was at one moment, or a model's bytes."""

    content: Path | bytes
    stamp: tuple[int, int] | None = None

    @staticmethod
    def of(source: object) -> ModelSource:
        if isinstance(source, onnx.ModelProto):
            return ModelSource(source.SerializeToString())
        if isinstance(source, bytes | bytearray | memoryview):
            return ModelSource(bytes(source))
        if not isinstance(source, str | os.PathLike):
            kind = type(source).__name__
            raise FormatError(f"a model is a path, bytes or an onnx.ModelProto, not a {kind}")
        path = Path(source).absolute()
        return ModelSource(path, _stamp(path))

    def __str__(self) -> str:
        return str(self.content) if isinstance(self.content, Path) else "the data"

    @property
    def path(self) -> Path | None:
        return self.content if isinstance(self.content, Path) else None

    def parse(self) -> onnx.ModelProto:
        data = self._read()
        try:
            model = onnx.ModelProto.FromString(data)
        except DecodeError:
            raise FormatError(f"{self} is not an ONNX model, or is cut short") from None
        if not model.graph.output or not model.opset_import:
            lacking = "opset" if model.graph.output else "graph with outputs"
            raise FormatError(f"{self} is not an ONNX model, or is cut short: it has no {lacking}")
        return model

    def _read(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content
        stamp = _stamp(self.content)
        if stamp != self.stamp:
            raise FormatError(f"{self} has changed since it was loaded; load it again")
        if stamp[0] > MAX_FILE_BYTES:
            raise LimitError(f"{self} is beyond the 2 GiB that an ONNX file can hold")
        try:
            return self.content.read_bytes()
        except OSError as error:
            raise FormatError(f"cannot read {self}: {error.strerror}") from None


def as_text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not valid UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    return status.st_size, status.st_mtime_ns

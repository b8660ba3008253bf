"""Where a tensor is read from, and which kind of file that is."""

from __future__ import annotations

import gzip
import io
import mmap
import os
import re
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from tensorkiln.errors import Error, FormatError
from tensorkiln.formats.reading import errors_at, file_errors, map_file

TEXT_SUFFIXES = (".tns", ".coo")

_GZIP_MAGIC = b"\x1f\x8b"
_HEAD_BYTES = 4096
_BINARY_HEAD = re.compile(rb"\0{4}([\x04\x08]\0{7}){2}")
_ONNX_HEAD = re.compile(rb"\x08[^\0]")
_TEXT_ENTRY = re.compile(rb'^[ \t"]*\d[\d.e+"]*[ \t,;]+[-+."\d]', re.MULTILINE)
_WORTH_MAPPING = 2**16  # bytes


@dataclass(frozen=True)
class Source:
    """The `content` of a pipe, which can be read only once, is its bytes."""

    name: str
    content: Path | bytes

    @staticmethod
    def of(given: object) -> Source:
        if isinstance(given, bytes | bytearray | memoryview):
            return Source("the data", bytes(given))
        if not isinstance(given, str | os.PathLike):
            raise FormatError(
                f"a tensor is read from a path or bytes, not a {type(given).__name__}"
            )
        path = Path(given)
        with named_in_errors(str(path)):
            return Source(str(path), path if path.is_file() else path.read_bytes())

    def open(self) -> BinaryIO:
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        return self.content.open("rb")

    def unpacked(self) -> BinaryIO:
        if not self.is_gzipped():
            return self.open()
        content = self.content
        return cast(BinaryIO, gzip.open(content if isinstance(content, Path) else self.open()))

    def mapped(self) -> bytes | mmap.mmap:
        with self.open() as file:
            if isinstance(self.content, bytes) or self.nbytes() < _WORTH_MAPPING:
                return file.read()
            return map_file(file)

    def nbytes(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size

    def head(self) -> bytes:
        with self.open() as file:
            return file.read(_HEAD_BYTES)

    def is_gzipped(self) -> bool:
        return self.head().startswith(_GZIP_MAGIC)

    def is_binary(self) -> bool:
        """SPLATT goes by the name alone. Here a binary file is known under any other name too."""
        is_named_so = self.name.lower().removesuffix(".gz").endswith(".bin")
        return is_named_so or bool(_BINARY_HEAD.match(self.head()))

    def looks_like_tensor(self) -> bool:
        """For telling it from a model. `load` itself takes any file for a tensor."""
        head = self.head()
        if self.is_binary():
            return not _ONNX_HEAD.match(head)
        has_entry = not _ONNX_HEAD.match(head) and bool(_TEXT_ENTRY.search(head))
        return has_entry or self.is_gzipped() or self.name.lower().endswith(TEXT_SUFFIXES)


def identity(given: object) -> Hashable:
    """The same on ranks that see one and the same file. None for what is not a readable file."""
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(given):
        return None
    try:
        status, head = os.stat(given), Source.of(given).head()
    except (OSError, Error):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, head


@contextmanager
def named_in_errors(name: str) -> Iterator[None]:
    """Whatever goes wrong inside, in reading, unpacking or parsing, is told of this file."""
    with file_errors(name, EOFError, zlib.error), errors_at(name):
        yield

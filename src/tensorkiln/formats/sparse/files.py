"""A file of a sparse tensor, and the detection of its format."""

from __future__ import annotations

import gzip
import os
import re
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast

from tensorkiln.errors import Error, FormatError
from tensorkiln.formats.input_files import InputFile, stamp_of
from tensorkiln.formats.readers import errors_at, file_errors

TEXT_SUFFIXES = (".tns", ".coo")
HEAD_BYTES = 4096

_GZIP_MAGIC = b"\x1f\x8b"
_BINARY_HEAD = re.compile(rb"\0{4}([\x04\x08]\0{7}){2}")
_ONNX_HEAD = re.compile(rb"\x08[^\0]")
_TEXT_ENTRY = re.compile(rb'^[ \t"]*\d[\d.e+"]*[ \t,;]+[-+."\d]', re.MULTILINE)


class SparseFile(InputFile):
    @staticmethod
    def of(given: object) -> SparseFile:
        if not isinstance(given, str | os.PathLike | bytes | bytearray | memoryview):
            raise FormatError(
                f"a tensor is read from a path or bytes, not a {type(given).__name__}"
            )
        return SparseFile(given)

    @contextmanager
    def unpacked(self) -> Iterator[BinaryIO]:
        with self.opened() as file:
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if self.is_gzipped() else file

    def is_gzipped(self) -> bool:
        return self.head(HEAD_BYTES).startswith(_GZIP_MAGIC)

    def is_binary(self) -> bool:
        """SPLATT decides by the name alone. Here a binary header is recognised under any name."""
        is_named_so = self.name.lower().removesuffix(".gz").endswith(".bin")
        return is_named_so or bool(_BINARY_HEAD.match(self.head(HEAD_BYTES)))

    def looks_like_tensor(self) -> bool:
        """For telling a tensor from a model. `load` itself tries any file."""
        head = self.head(HEAD_BYTES)
        if self.is_binary():
            return not _ONNX_HEAD.match(head)
        has_entry = not _ONNX_HEAD.match(head) and bool(_TEXT_ENTRY.search(head))
        return has_entry or self.is_gzipped() or self.name.lower().endswith(TEXT_SUFFIXES)


def identity(given: object) -> Hashable:
    """Equal on ranks that see the same file. None if it is not a readable file."""
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(given):
        return None
    try:
        status, head = os.stat(given), SparseFile.of(given).head(HEAD_BYTES)
    except (OSError, Error):
        return None
    return stamp_of(status), head


@contextmanager
def named_in_errors(name: str) -> Iterator[None]:
    """Prefix any error in reading, decompressing or parsing with the file's name."""
    with file_errors(name, EOFError, zlib.error), errors_at(name):
        yield

"""A container's bytes, from a path, from memory, or from a stream that need not seek."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, TypeAlias

from tensorkiln.errors import FormatError
from tensorkiln.formats.container.sections import Framing
from tensorkiln.formats.reading import errors_at, file_errors, map_file

Readable: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO"
FramingOf: TypeAlias = Callable[[bytes], Framing]  # is given the magic and the version

_PIECE_BYTES = 2**22
_WORTH_MAPPING = 2**22  # bytes


@contextmanager
def opened(source: Readable, framing_of: FramingOf) -> Iterator[memoryview]:
    """A large file is mapped, for as long as any view of it lives. Errors name the source."""
    is_path = isinstance(source, str | os.PathLike)
    name = str(source if is_path else getattr(source, "name", "the data"))
    with file_errors(name, ValueError), errors_at(name):
        content = _content(source, framing_of)
    with errors_at(name):
        yield content


def _content(source: Readable, framing_of: FramingOf) -> memoryview:
    if isinstance(source, bytes | bytearray | memoryview):
        return memoryview(bytes(source))
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and status.st_size >= _WORTH_MAPPING:
                return memoryview(map_file(file))
            return _streamed(file, framing_of)
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        kind = type(source).__name__
        raise FormatError(f"expected a path, bytes or a binary stream, not a {kind}")
    return _streamed(source, framing_of)


def _streamed(stream: BinaryIO, framing_of: FramingOf) -> memoryview:
    """Stops at the container's end. Memory grows as bytes arrive, whatever the header claims."""
    content = bytearray()

    def read_to(size: int) -> None:
        while (lacking := size - len(content)) > 0:
            if not (piece := stream.read(min(lacking, _PIECE_BYTES))):
                return
            content.extend(piece)

    read_to(8)
    framing = framing_of(bytes(content))
    read_to(framing.header_bytes)
    read_to(framing.declared_size(memoryview(bytes(content))))
    return memoryview(content)

"""A container's bytes, from a path, from memory, or from a stream that need not seek."""

from __future__ import annotations

import io
import mmap
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, TypeAlias

from tensorkiln.errors import Error, FormatError
from tensorkiln.formats.container.sections import Framing

Readable: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO"
FramingOf: TypeAlias = Callable[[bytes], Framing]  # is given the magic and the version

_PIECE_BYTES = 2**22
_WORTH_MAPPING = 2**22  # bytes; a mapping keeps a file descriptor open


@contextmanager
def opened(source: Readable, framing_of: FramingOf) -> Iterator[memoryview]:
    """A large file is mapped, for as long as any view of it lives. Errors name the source."""
    is_path = isinstance(source, str | os.PathLike)
    name = str(source if is_path else getattr(source, "name", "the data"))
    try:
        content = _content(source, framing_of)
    except Error as error:
        raise error.at(name) from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FormatError(f"cannot read {name}: {reason}") from None
    try:
        yield content
    except Error as error:
        raise error.at(name) from None


def _content(source: Readable, framing_of: FramingOf) -> memoryview:
    if isinstance(source, bytes | bytearray | memoryview):
        return memoryview(bytes(source))
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and status.st_size >= _WORTH_MAPPING:
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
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

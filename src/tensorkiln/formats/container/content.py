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
from tensorkiln.formats.input_files import open_input
from tensorkiln.formats.readers import errors_at, file_errors, map_file, read_into
from tensorkiln.runtime.storage import aligned_bytes

Readable: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO"
FramingOf: TypeAlias = Callable[[bytes], Framing]  # is given the magic and the version

_HEAD_BYTES = 64
_PIECE_BYTES = 2**22
WORTH_MAPPING = 2**22  # bytes


@contextmanager
def opened(source: Readable, framing_of: FramingOf, mmap: bool = False) -> Iterator[memoryview]:
    """Yields a copy of the content. Errors are prefixed with the source's name.

    With `mmap`, memory is not copied, and a large file is mapped for as long as a view of it lives.
    """
    is_path = isinstance(source, str | os.PathLike)
    name = str(source if is_path else getattr(source, "name", "the data"))
    with file_errors(name, ValueError), errors_at(name):
        content = _content(source, framing_of, mmap)
    with errors_at(name):
        yield content


def _content(source: Readable, framing_of: FramingOf, mmap: bool) -> memoryview:
    if isinstance(source, bytes | bytearray | memoryview):
        return memoryview(source).cast("B") if mmap else memoryview(bytes(source))
    if isinstance(source, str | os.PathLike):
        with open_input(source) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size < WORTH_MAPPING:
                return _streamed(file, framing_of)
            if mmap:
                return memoryview(map_file(file))
            head = file.peek(_HEAD_BYTES)[:_HEAD_BYTES]
            declared = framing_of(head[:8]).declared_size(memoryview(head))
            read_into(file, content := aligned_bytes(min(declared, status.st_size)).data)
            return content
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

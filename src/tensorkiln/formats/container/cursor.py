"""A bounds-checked reader of big-endian fields."""

from __future__ import annotations

import struct
from typing import Any

from tensorkiln.errors import FormatError


def fault(offset: int, reason: str) -> FormatError:
    return FormatError(f"at offset {offset}: {reason}")


class Cursor:
    """A position in one part of a file. Offsets count from the start of the file."""

    def __init__(self, file: memoryview, offset: int, end: int, part: str) -> None:
        self._file, self.offset, self.end, self.part = file, offset, end, part

    @property
    def remaining(self) -> int:
        return self.end - self.offset

    def copy(self) -> Cursor:
        return Cursor(self._file, self.offset, self.end, self.part)

    def take(self, nbytes: int, what: str) -> memoryview:
        if nbytes > self.remaining:
            reason = f"{what} needs {nbytes} bytes, but {self.part} has {self.remaining} left"
            raise fault(self.offset, reason)
        self.offset += nbytes
        return self._file[self.offset - nbytes : self.offset]

    def split(self, nbytes: int, what: str) -> Cursor:
        """A cursor over the next bytes, which this one steps over."""
        self.take(nbytes, what)
        return Cursor(self._file, self.offset - nbytes, self.offset, what)

    def fields(self, layout: str, what: str) -> tuple[Any, ...]:
        """`layout` is a format string of the `struct` module."""
        return struct.unpack(f">{layout}", self.take(struct.calcsize(f">{layout}"), what))

    def number(self, layout: str, what: str) -> int:
        return int(self.fields(layout, what)[0])

    def count(self, layout: str, items: str, least_bytes: int) -> int:
        """Read a count, and check that so many items, of `least_bytes` each, fit in the rest."""
        start, count = self.offset, self.number(layout, f"the number of {items}")
        if count * least_bytes > self.remaining:
            raise fault(start, f"{count} {items} do not fit in what is left of {self.part}")
        return count

    def align(self, multiple: int) -> None:
        self.take(-self.offset % multiple, "padding")

    def finish(self) -> None:
        if self.remaining:
            raise fault(self.offset, f"{self.part} has {self.remaining} bytes after its records")

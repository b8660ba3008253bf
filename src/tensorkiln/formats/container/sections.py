"""What both formats share: a header with version and size, tagged sections, and an end marker."""

from __future__ import annotations

import struct
from typing import NamedTuple

from tensorkiln.formats.container.cursor import Cursor, fault

END = b"END\0"


class Framing(NamedTuple):
    """A header has the magic, the version, `before_size` more bytes, the size, and the rest.

    A section's head has its tag, its size with the head, and `after_section_size` more bytes.
    """

    header_bytes: int
    size_layout: str
    before_size: int = 0
    after_section_size: int = 0

    @property
    def head_bytes(self) -> int:
        return 4 + struct.calcsize(f">{self.size_layout}") + self.after_section_size

    def declared_size(self, file: memoryview) -> int:
        """The file's size as its header gives it. The rest of the file may be absent."""
        header = Cursor(file, 0, len(file), "the file").split(self.header_bytes, "the header")
        header.take(8 + self.before_size, "the version")
        offset, size = header.offset, header.number(self.size_layout, "the size")
        if size < self.header_bytes + self.head_bytes:
            raise fault(offset, f"a size of {size} leaves no room for the header and END")
        return size


class Section(NamedTuple):
    """`size` is as stored. `body` is never advanced; readers take a copy."""

    tag: bytes
    offset: int
    size: int
    body: Cursor

    @property
    def name(self) -> str:
        return name_of(self.tag)


def name_of(tag: bytes) -> str:
    return tag.rstrip(b"\0").decode("ascii", "backslashreplace")


def read_sections(file: memoryview, framing: Framing) -> dict[bytes, Section]:
    """The sections by tag, in file order, END included. Bytes past the stated size are ignored."""
    size, sections = framing.declared_size(file), {}
    if size > len(file):
        raise fault(len(file), f"the file is cut short: its header declares {size} bytes")
    cursor = Cursor(file, framing.header_bytes, size, "the file")
    while END not in sections:
        if not cursor.remaining:
            raise fault(size, "there is no END section")
        section = _next_section(cursor, framing)
        if section.tag in sections:
            raise fault(section.offset, f"there is a second {section.name} section")
        sections[section.tag] = section
    if cursor.remaining:
        raise fault(cursor.offset, f"END comes before the declared size of {size} bytes")
    return sections


def _next_section(cursor: Cursor, framing: Framing) -> Section:
    offset = cursor.offset
    layout = f"4s{framing.size_layout}{framing.after_section_size}x"
    tag, size = cursor.fields(layout, "a section's head")
    part = f"the {name_of(tag)} section"
    if size < framing.head_bytes and tag != END:
        raise fault(offset, f"{part} has a size of {size}, less than its own head")
    return Section(tag, offset, size, cursor.split(max(size - framing.head_bytes, 0), part))

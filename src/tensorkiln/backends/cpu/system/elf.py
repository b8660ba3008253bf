"""A minimal ELF linker for LLVM's x86-64 output: position-independent code and constants."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln.backends.cpu.system.archives import members
from tensorkiln.backends.cpu.system.pages import PROCESS, CodePages
from tensorkiln.errors import UnsupportedError

_SYMBOL_TABLE, _RELOCATIONS = 2, 4  # types of section
_SHF_ALLOC = 2  # the flag of a section that is loaded
_STB_GLOBAL = 1  # the binding of a symbol that other files see
_RELATIVE = {2, 4}  # R_X86_64_PC32 and R_X86_64_PLT32
_JUMP_TO_NEXT_WORD = b"\xff\x25\0\0\0\0"  # jmp [rip]


class _Section(NamedTuple):
    type: int
    flags: int
    content: bytes
    link: int
    applies_to: int
    alignment: int


class _Symbol(NamedTuple):
    name: str
    offset: int | None  # in the image; None if it is defined elsewhere
    is_global: bool


class ElfLibrary:
    """The loaded sections, followed by a jump stub for each external function that they call."""

    def __init__(self, code: bytes) -> None:
        self._image = bytearray()
        self._offsets: dict[str, int] = {}
        relocations = [it for member in members(code).values() for it in self._load(member)]
        for place, symbol, addend in relocations:
            target = self._resolve(symbol.name) if symbol.offset is None else symbol.offset
            struct.pack_into("<i", self._image, place, target + addend - place)
        self._pages = CodePages(self._image)
        self._image.clear()

    def __getitem__(self, name: str) -> int:
        return self._pages.address + self._offsets[name]

    def _load(self, file: bytes) -> Iterator[tuple[int, _Symbol, int]]:
        """Append an object file to the image, and give the place, symbol and addend of each fix."""
        sections, starts = _sections(file), {}
        for number, section in enumerate(sections):
            if section.flags & _SHF_ALLOC:
                starts[number] = self._append(section.content, section.alignment)
        symbols = list(_symbols(sections, starts))
        self._offsets |= {
            name: offset for name, offset, is_global in symbols if is_global and offset is not None
        }
        for section in sections:
            if section.type == _RELOCATIONS and section.applies_to in starts:
                for offset, type, symbol, addend in struct.iter_unpack("<QIIq", section.content):
                    if type not in _RELATIVE:
                        raise UnsupportedError(f"the machine code has a relocation of type {type}")
                    yield starts[section.applies_to] + offset, symbols[symbol], addend

    def _append(self, content: bytes, alignment: int) -> int:
        self._image += bytes(-len(self._image) % max(alignment, 1)) + content
        return len(self._image) - len(content)

    def _resolve(self, name: str) -> int:
        if name not in self._offsets:
            self._offsets[name] = self._append(_jump_stub(name), 16)
        return self._offsets[name]


def _symbols(sections: list[_Section], starts: dict[int, int]) -> Iterator[_Symbol]:
    table = next(it for it in sections if it.type == _SYMBOL_TABLE)
    names = sections[table.link].content
    for name_at, info, section, value in struct.iter_unpack("<IBxHQ8x", table.content):
        name = names[name_at : names.index(0, name_at)].decode()
        offset = starts[section] + value if section in starts else None
        yield _Symbol(name, offset, info >> 4 == _STB_GLOBAL)


def _sections(code: bytes) -> list[_Section]:
    start, count = struct.unpack_from("<40xQ12xH", code)
    headers = struct.iter_unpack("<4xIQ8xQQIIQ8x", code[start : start + 64 * count])
    return [
        _Section(type, flags, code[offset : offset + size], *others)
        for type, flags, offset, size, *others in headers
    ]


def _jump_stub(name: str) -> bytes:
    try:
        function = PROCESS[name]
    except AttributeError:
        raise UnsupportedError(f"the machine code calls {name}, which this process lacks") from None
    return _JUMP_TO_NEXT_WORD + bytes(ctypes.cast(function, ctypes.c_void_p))

"""A minimal ELF linker for LLVM's x86-64 output: position-independent code and constants."""

from __future__ import annotations

import ctypes
import struct
from typing import NamedTuple

from tensorkiln.backends.cpu.system.pages import PROCESS, CodePages
from tensorkiln.errors import UnsupportedError

_SYMBOL_TABLE, _RELOCATIONS = 2, 4  # types of section
_SHF_ALLOC = 2  # the flag of a section that is loaded
_RELATIVE = {2, 4}  # R_X86_64_PC32 and R_X86_64_PLT32
_JUMP_TO_NEXT_WORD = b"\xff\x25\0\0\0\0"  # jmp [rip]


class _Section(NamedTuple):
    type: int
    flags: int
    content: bytes
    link: int
    applies_to: int
    alignment: int


class ElfLibrary:
    """The loaded sections, followed by a jump stub for each external function that they call."""

    def __init__(self, code: bytes) -> None:
        sections, self._image, starts = _sections(code), bytearray(), {}
        for number, section in enumerate(sections):
            if section.flags & _SHF_ALLOC:
                starts[number] = self._append(section.content, section.alignment)
        symbols = self._place_symbols(sections, starts)
        for section in sections:
            if section.type == _RELOCATIONS and section.applies_to in starts:
                self._relocate(section.content, starts[section.applies_to], symbols)
        self._offsets, self._pages = dict(symbols), CodePages(self._image)
        self._image.clear()

    def __getitem__(self, name: str) -> int:
        return self._pages.address + self._offsets[name]

    def _append(self, content: bytes, alignment: int) -> int:
        self._image += bytes(-len(self._image) % max(alignment, 1)) + content
        return len(self._image) - len(content)

    def _place_symbols(
        self, sections: list[_Section], starts: dict[int, int]
    ) -> list[tuple[str, int]]:
        """Each symbol's name and its offset in the image. An undefined one gets a stub."""
        table = next(it for it in sections if it.type == _SYMBOL_TABLE)
        symbols = []
        names = sections[table.link].content
        for name_at, section, value in struct.iter_unpack("<I2xHQ8x", table.content):
            name = names[name_at : names.index(0, name_at)].decode()
            if name and section == 0:
                symbols.append((name, self._append(_jump_stub(name), 16)))
            else:
                symbols.append((name, starts.get(section, 0) + value))
        return symbols

    def _relocate(self, entries: bytes, start: int, symbols: list[tuple[str, int]]) -> None:
        for offset, type, symbol, addend in struct.iter_unpack("<QIIq", entries):
            if type not in _RELATIVE:
                raise UnsupportedError(f"the machine code has a relocation of type {type}")
            place = start + offset
            struct.pack_into("<i", self._image, place, symbols[symbol][1] + addend - place)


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

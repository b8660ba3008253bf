"""A whole RITE file: its header, its CRC, and its sections in turn."""

from __future__ import annotations

import binascii
from dataclasses import dataclass

from tensorkiln.errors import translate_exhaustion
from tensorkiln.formats.container.content import Readable, opened
from tensorkiln.formats.container.cursor import Cursor, fault
from tensorkiln.formats.container.rite.debug_info import read_dbg, read_line, read_lvar
from tensorkiln.formats.container.rite.ireps import Irep, as_name, read_ireps
from tensorkiln.formats.container.rite.versions import Dialect
from tensorkiln.formats.container.sections import END, read_sections

# In this order, since DBG overrides LINE.
_DEBUG_SECTIONS = {b"LINE": read_line, b"DBG\0": read_dbg, b"LVAR": read_lvar}


@dataclass(frozen=True)
class Bytecode:
    """What a `.mrb` file holds. A section is (name, offset, size); only old files have a `crc`."""

    ident: str
    version: str
    size: int
    crc: int | None
    compiler_name: str
    compiler_version: str
    vm_version: str
    sections: list[tuple[str, int, int]]
    irep: Irep


@translate_exhaustion()
def load_rite(source: Readable) -> Bytecode:
    """Read and check an mruby bytecode file, given as a path, as bytes or as a binary stream."""
    with opened(source, lambda start: Dialect.of(start).framing) as file:
        return _read(file, Dialect.of(bytes(file[:8])))


def _read(file: memoryview, dialect: Dialect) -> Bytecode:
    sections = read_sections(file, dialect.framing)
    size = dialect.framing.declared_size(file)
    header = Cursor(file, 8, size, "the file")
    crc = header.number("H", "the CRC") if dialect.is_old else None
    if crc is not None and crc != (actual := crc16(file[header.offset : size])):
        raise fault(8, f"the file is damaged: its CRC is {actual:#06x}, not the stored {crc:#06x}")
    name, version = map(as_name, header.fields("4x4s4s", "the compiler's name"))

    if b"IREP" not in sections:
        raise fault(sections[END].offset, "there is no IREP section")
    records = sections[b"IREP"].body.copy()
    vm_version = as_name(bytes(records.take(4, "the VM's version")))
    ireps = read_ireps(records, dialect)
    for section in (sections[tag] for tag in _DEBUG_SECTIONS if tag in sections):
        if section.offset < records.offset:
            raise fault(section.offset, f"{section.name} comes before IREP")
        body = section.body.copy()
        _DEBUG_SECTIONS[section.tag](body, ireps, dialect)
        body.finish()
    listed = [(it.name, it.offset, it.size) for it in sections.values()]
    return Bytecode(
        dialect.magic, dialect.version, size, crc, name, version, vm_version, listed, ireps[0]
    )


def crc16(data: memoryview | bytes) -> int:
    """XMODEM's polynomial, but without the 16 zero bits that XMODEM appends."""
    return binascii.crc_hqx(data[:-2], 0) ^ int.from_bytes(data[-2:])

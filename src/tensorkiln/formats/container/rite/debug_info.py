"""The debug sections: each scope's line numbers (DBG or LINE) and locals' names (LVAR)."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorkiln.formats.container.cursor import Cursor, fault
from tensorkiln.formats.container.rite.ireps import (
    NO_NAME,
    Irep,
    as_name,
    check_record_size,
    read_string,
)
from tensorkiln.formats.container.rite.versions import Dialect


class _Span(NamedTuple):
    """Code from one file. Each entry is a pc, and the line that holds from there on."""

    first: int
    file: str
    entries: list[tuple[int, int]]


def read_dbg(cursor: Cursor, ireps: Sequence[Irep], dialect: Dialect) -> None:
    files = _names(cursor, "H", "file names")
    for irep in ireps:
        start, size = cursor.offset, cursor.number("I", "a record's size")
        _set_lines(irep, [_span(cursor, files) for _ in range(cursor.count("H", "spans", 11))])
        check_record_size(cursor, start, size)


def read_line(cursor: Cursor, ireps: Sequence[Irep], dialect: Dialect) -> None:
    for irep in ireps:
        cursor.take(4, "a record's size")
        file = as_name(read_string(cursor, "a file name"))
        lines = _line_of_each_pc(cursor, 0, cursor.count("I", "lines", 2))
        _set_lines(irep, [_Span(0, file, lines)])


def read_lvar(cursor: Cursor, ireps: Sequence[Irep], dialect: Dialect) -> None:
    names = _names(cursor, "I", "names")
    for irep in ireps:
        if irep.nlocals == 0:
            raise fault(cursor.offset, "LVAR lists a scope whose nlocals is 0, without even self")
        irep.locals = []
        irep.local_registers = [] if dialect.is_old else None
        for _ in range(irep.nlocals - 1):
            number = cursor.number("H", "a local")
            irep.locals.append(None if number == NO_NAME else _named(cursor, names, number))
            if irep.local_registers is not None:
                irep.local_registers.append(cursor.number("H", "a local's register"))


def _names(cursor: Cursor, count_layout: str, what: str) -> list[str]:
    count = cursor.count(count_layout, what, 2)
    return [as_name(read_string(cursor, "a name")) for _ in range(count)]


def _named(cursor: Cursor, names: list[str], number: int) -> str:
    """`number` is the field just read."""
    if number >= len(names):
        raise fault(cursor.offset - 2, f"name {number} is out of range; there are {len(names)}")
    return names[number]


def _span(cursor: Cursor, files: list[str]) -> _Span:
    first, number = cursor.fields("IH", "a span")
    file = _named(cursor, files, number)
    count, type = cursor.fields("IB", "a span")
    match type:
        case 0:
            return _Span(first, file, _line_of_each_pc(cursor, first, count))
        case 1:
            return _Span(first, file, [*struct.iter_unpack(">IH", cursor.take(6 * count, "lines"))])
        case 2:
            return _Span(first, file, [*_packed_lines(cursor.split(count, "a table of lines"))])
    raise fault(cursor.offset - 1, f"there is no table of lines of type {type}")


def _line_of_each_pc(cursor: Cursor, first: int, count: int) -> list[tuple[int, int]]:
    return list(enumerate(cursor.fields(f"{count}H", "a table of lines"), first))


def _packed_lines(cursor: Cursor) -> Iterator[tuple[int, int]]:
    pc = line = 0
    while cursor.remaining:
        pc += _varint(cursor)
        line = (line + _varint(cursor)) % 2**32  # a step backwards is stored as a large number
        yield pc, line


def _varint(cursor: Cursor) -> int:
    start, value = cursor.offset, 0
    for shift in range(0, 35, 7):
        byte = cursor.number("B", "a packed number")
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise fault(start, "a packed number is longer than 5 bytes")


def _set_lines(irep: Irep, spans: list[_Span]) -> None:
    """Keep the entries at which the file or the line changes. Of those at one pc, the last wins."""
    places = {}
    for span, end in zip(spans, [*(it.first for it in spans[1:]), irep.ilen], strict=False):
        for pc, line in span.entries:
            if max(pc, span.first) < min(end, irep.ilen):
                places[max(pc, span.first)] = (span.file, line)
    irep.filename = next((span.file for span in reversed(spans) if span.first == 0), None)
    irep.lines = []
    for pc in sorted(places):
        if not irep.lines or irep.lines[-1][1:] != places[pc]:
            irep.lines.append((pc, *places[pc]))

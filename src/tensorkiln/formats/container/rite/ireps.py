"""The IREP section: a tree of scopes, each with its code, handlers, pool and symbols."""

from __future__ import annotations

import struct
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tensorkiln.errors import FormatError, LimitError
from tensorkiln.formats.container.cursor import Cursor, fault
from tensorkiln.formats.container.rite.versions import Dialect

MAX_DEPTH = 256
NO_NAME = 0xFFFF

_INFINITIES = {b"i": b"inf", b"I": b"-inf"}


class BigInteger(NamedTuple):
    """A negative base means a negative number."""

    base: int
    digits: str


Literal: TypeAlias = bytes | int | float | BigInteger


@dataclass
class Irep:
    """One scope. A handler is (kind, begin, end, target), and a line is (pc, file, line).

    Code units are big-endian. Locals and lines are None unless the file has them.
    """

    nlocals: int
    nregs: int
    ilen: int
    iseq: bytes
    handlers: list[tuple[int, int, int, int]]
    pool: list[Literal]
    symbols: list[str | None]
    locals: list[str | None] | None = None
    local_registers: list[int] | None = None
    filename: str | None = None
    lines: list[tuple[int, str, int]] | None = None
    children: list[Irep] = field(default_factory=list)


def read_ireps(records: Cursor, dialect: Dialect) -> list[Irep]:
    """In pre-order, as every section lists them. The first is the root."""
    try:
        return _tree(records.copy(), dialect)
    except FormatError as error:
        if dialect.version != "0300":
            raise
        try:
            return _tree(records.copy(), dialect._replace(terminated_digits=True))
        except FormatError:
            raise error from None


def _tree(cursor: Cursor, dialect: Dialect) -> list[Irep]:
    unfinished = [_record(cursor, dialect)]  # each with the number of children that it declares
    ireps = [unfinished[0][0]]
    while unfinished:
        parent, wanted = unfinished[-1]
        if len(parent.children) == wanted:
            unfinished.pop()
            continue
        if len(unfinished) == MAX_DEPTH:
            reason = f"scopes nest beyond the limit of {MAX_DEPTH} levels"
            raise LimitError(str(fault(cursor.offset, reason)))
        unfinished.append(_record(cursor, dialect))
        ireps.append(unfinished[-1][0])
        parent.children.append(ireps[-1])
    cursor.finish()
    return ireps


def _record(cursor: Cursor, dialect: Dialect) -> tuple[Irep, int]:
    start, count_layout = cursor.offset, "I" if dialect.is_old else "H"
    size, nlocals, nregs, children = cursor.fields("IHHH", "a scope's record")
    handler_count = 0 if dialect.is_old else cursor.count("H", "handlers", 13)
    ilen = cursor.count("H" if dialect.version == "0200" else "I", "code units", dialect.unit_bytes)
    iseq = _code(cursor, dialect, ilen)
    handlers = [cursor.fields("BIII", "a handler") for _ in range(handler_count)]
    literal = _old_literal if dialect.is_old else _literal
    pool = [literal(cursor, dialect) for _ in range(cursor.count(count_layout, "literals", 3))]
    symbols = [_symbol(cursor) for _ in range(cursor.count(count_layout, "symbols", 2))]
    if not dialect.pads_code:
        check_record_size(cursor, start, size)
    return Irep(nlocals, nregs, ilen, iseq, handlers, pool, symbols), children


def check_record_size(cursor: Cursor, start: int, size: int) -> None:
    if cursor.offset - start != size:
        raise fault(start, f"a record declares {size} bytes, but holds {cursor.offset - start}")


def _code(cursor: Cursor, dialect: Dialect, ilen: int) -> bytes:
    if dialect.pads_code:
        cursor.align(4)
    code = bytes(cursor.take(ilen * dialect.unit_bytes, "the code"))
    if dialect.magic == "RITE" or dialect.unit_bytes == 1:
        return code
    units = array("I", code)
    units.byteswap()
    return units.tobytes()


def _old_literal(cursor: Cursor, dialect: Dialect) -> Literal:
    start, kind = cursor.offset, cursor.number("B", "a literal's kind")
    if kind > 2:
        raise fault(start, f"there is no literal of kind {kind}")
    text = read_string(cursor, "a literal")
    if kind == 0:
        return text
    try:
        return int(text) if kind == 1 else float(_INFINITIES.get(text, text))
    except ValueError:
        raise fault(start, f"the literal {text[:40]!r} is not a number") from None


def _literal(cursor: Cursor, dialect: Dialect) -> Literal:
    start, kind = cursor.offset, cursor.number("B", "a literal's kind")
    match kind:
        case 0:
            return _terminated(cursor, read_string(cursor, "a string"))
        case 1 | 3:
            return cursor.number("i" if kind == 1 else "q", "an integer")
        case 5:
            return float(struct.unpack("<d", cursor.take(8, "a float"))[0])
        case 7 if dialect.version >= "0300":
            length, base = cursor.fields("Bb", "a big integer")
            digits = bytes(cursor.take(length, "a big integer"))
            if dialect.terminated_digits:
                _terminated(cursor, digits)
            return BigInteger(base, as_name(digits))
    raise fault(start, f"there is no literal of kind {kind}")


def _symbol(cursor: Cursor) -> str | None:
    length = cursor.number("H", "a symbol's length")
    if length == NO_NAME:
        return None
    return as_name(_terminated(cursor, bytes(cursor.take(length, "a symbol"))))


def _terminated(cursor: Cursor, text: bytes) -> bytes:
    if cursor.number("B", "a string's NUL") != 0:
        raise fault(cursor.offset - 1, "a string does not end with NUL")
    return text


def read_string(cursor: Cursor, what: str) -> bytes:
    return bytes(cursor.take(cursor.number("H", f"the length of {what}"), what))


def as_name(text: bytes) -> str:
    return text.decode(errors="backslashreplace")

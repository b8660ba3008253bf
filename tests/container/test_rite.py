import json
import math
import struct
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from streams import Trickle

import tensorkiln as tk
from tensorkiln.cli.kinds.bytecode import summarise
from tensorkiln.formats.container.rite.ireps import MAX_DEPTH
from tensorkiln.formats.container.rite.reader import crc16

DATA = Path(__file__).parents[1] / "data" / "rite"
GOLDEN = sorted(DATA.glob("*.mrb"))


def parsed(text):
    """mruby's own reading of a float's text can be a last bit off."""
    return json.loads(text, parse_float=lambda number: pytest.approx(float(number), rel=1e-15))


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_a_file_reads_as_its_own_mruby_read_it(path):
    bytecode, data = tk.load_rite(path), path.read_bytes()
    expected = parsed(path.with_suffix(".json").read_text(encoding="utf-8"))
    assert json.loads(json.dumps(summarise(bytecode))) == expected
    assert tk.load_rite(data) == tk.load_rite(Trickle(data)) == bytecode


def test_a_stream_is_left_just_after_the_file():
    old, new = ((DATA / f"{version}-tiny.mrb").read_bytes() for version in ("1.4.1", "3.4.0"))
    stream = Trickle(old + new + b"rest", most=1000)
    assert [tk.load_rite(stream).version for _ in range(2)] == ["0004", "0300"]
    assert stream.read() == b"rest"
    assert tk.load_rite(old + b"rest") == tk.load_rite(old)


def test_the_crc_is_not_xmodem():
    assert crc16(b"123456789") == 0xBEEF


# Files made by hand, in version 0300 unless they say otherwise


def section(tag, body=b"", size=None):
    return tag + struct.pack(">I", 8 + len(body) if size is None else size) + body


def record(children=0, nlocals=1, ilen=1, pool=(), symbols=b"\0\0", more=0):
    literals = struct.pack(">H", len(pool)) + b"".join(pool)
    body = struct.pack(">4HI", nlocals, 2, children, 0, ilen) + b"\x69" + literals + symbols
    return struct.pack(">I", 4 + len(body) + more) + body


def irep(*records):
    return section(b"IREP", b"0300" + b"".join(records or [record()]))


def dbg(file=0, type=2, table=b"\0\7", count=None):
    span = struct.pack(">HIHIB", 1, 0, file, len(table) if count is None else count, type) + table
    return section(b"DBG\0", b"\0\1\0\4a.rb" + struct.pack(">I", 4 + len(span)) + span)


END = section(b"END\0")


def rite(*sections, version=b"0300", size=None):
    body = b"".join(sections)
    size = 20 + len(body) if size is None else size
    return b"RITE" + version + struct.pack(">I", size) + b"MATZ0000" + body


def old_rite(*literals):
    pool = b"".join(struct.pack(">BH", kind, len(text)) + text for kind, text in literals)
    body = struct.pack(">3HII", 1, 2, 0, 0, len(literals)) + pool + bytes(4)
    sections = section(b"IREP", b"0000" + struct.pack(">I", 4 + len(body)) + body) + END
    rest = struct.pack(">I", 22 + len(sections)) + b"MATZ0000" + sections
    return b"RITE0002" + struct.pack(">H", crc16(rest)) + rest


def test_forms_that_no_tested_compiler_writes():
    scope = record(pool=[b"\1" + struct.pack(">i", -5)], symbols=b"\0\1\xff\xff")
    root = tk.load_rite(rite(irep(scope), section(b"NEWS", b"?"), dbg(), END)).irep
    assert (root.pool, root.symbols, root.lines) == ([-5], [None], [(0, "a.rb", 7)])
    infinities = old_rite((2, b"i"), (2, b"I"), (2, b"inf"), (2, b"-inf"))
    assert tk.load_rite(infinities).irep.pool == [math.inf, -math.inf] * 2


def nested(depth):
    return rite(irep(*[record(children=1)] * (depth - 1), record()), END)


def test_the_deepest_tree_can_be_printed():
    assert (
        json.dumps(summarise(tk.load_rite(nested(MAX_DEPTH))), indent=1).count("nregs") == MAX_DEPTH
    )


LVAR = section(b"LVAR", bytes(4))
REFUSED = {
    "less than its own head": rite(section(b"IREP", size=0), END),
    "the IREP section needs 999": rite(section(b"IREP", size=1007), END),
    "no END section": rite(irep()),
    "leaves no room": rite(irep(), END, size=27),
    "cut short: its header declares": rite(irep(), END, size=2**32 - 1),
    "END comes before": rite(irep(), END, LVAR),
    "4294967295 code units do not fit": rite(irep(record(ilen=2**32 - 1)), END),
    "65535 symbols do not fit": rite(irep(record(symbols=b"\xff\xff")), END),
    "a symbol needs 9": rite(irep(record(symbols=b"\0\1\0\x09")), END),
    "4294967295 names do not fit": rite(irep(), section(b"LVAR", b"\xff" * 4), END),
    "a table of lines needs": rite(irep(), dbg(type=0, count=2**32 - 1), END),
    "LVAR comes before IREP": rite(LVAR, irep(), END),
    "DBG comes before IREP": rite(dbg(), irep(), END),
    "LINE comes before IREP": rite(section(b"LINE"), irep(), END),
    "no IREP section": rite(END),
    "a second IREP": rite(irep(), irep(), END),
    "a second LVAR": rite(irep(), LVAR, LVAR, END),
    "nest beyond the limit": nested(10_000),
    "version 0301 is not one of": rite(irep(), END, version=b"0301"),
    "has no ETIR form": b"ETIR" + rite(irep(), END)[4:],
    "no literal of kind 4": rite(irep(record(pool=[b"\4\0\0"])), END),
    "no literal of kind 3": old_rite((3, b"1")),
    "is not a number": old_rite((1, b"one")),
    "lines of type 3": rite(irep(), dbg(type=3), END),
    "longer than 5 bytes": rite(irep(), dbg(table=b"\x80" * 6), END),
    "name 1 is out of range": rite(irep(), dbg(file=1), END),
    "name 0 is out of range": rite(irep(record(nlocals=2)), section(b"LVAR", bytes(6)), END),
    "nlocals is 0": rite(irep(record(nlocals=0)), LVAR, END),
    "IREP section has 1 bytes after": rite(irep(record(), b"\0"), END),
    "LVAR section has 2 bytes after": rite(irep(), section(b"LVAR", bytes(6)), END),
    "a record declares": rite(irep(record(more=1)), END),
    "its CRC is": old_rite((0, b"abc")).replace(b"abc", b"abd"),
    "not a RITE file": b"puts 1",
}


@pytest.mark.parametrize("reason", REFUSED)
@pytest.mark.parametrize("wrap", [bytes, Trickle])
def test_a_bad_file_is_refused_with_a_reason_and_an_offset(reason, wrap):
    with pytest.raises(tk.Error, match=rf"at offset \d+: .*{reason}"):
        tk.load_rite(wrap(REFUSED[reason]))


@pytest.mark.parametrize("version", ["1.4.1", "3.4.0"])
def test_every_truncation_is_refused(version):
    data = (DATA / f"{version}-tiny.mrb").read_bytes()
    for length in range(len(data)):
        for source in data[:length], Trickle(data[:length]):
            with pytest.raises(tk.FormatError, match=r"at offset \d+"):
                tk.load_rite(source)


@given(st.sampled_from(GOLDEN), st.dictionaries(st.integers(10, 4000), st.integers(0, 255)))
def test_changes_under_a_matching_crc_are_read_or_refused(path, changes):
    data = bytearray(path.read_bytes())
    for place, byte in changes.items():
        data[place % len(data)] = byte
    if data[4:8] < b"0200":
        data[8:10] = crc16(data[10:]).to_bytes(2)
    try:
        outcome = json.dumps(summarise(tk.load_rite(data)))
    except tk.Error as error:
        outcome = str(error)
    assert "at offset" in outcome or "iseq" in outcome

"""The tables that mark a file as written by tensorkiln: its format version and its checksums."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterable

import xxhash

from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.formats.nnc.database import Table, as_text, table_names

FORMAT_VERSION = 1
PREFIX = "tensorkiln_"
TRIGGER = "tensorkiln_replaced"

# The checksums of a graph have these names. Those of a checkpoint have its tensors' names.
GRAPH_TABLE_NAMES = frozenset(
    ["graph", "tensor_symbol", "graph_exec_symbol", "tensor_bind"]
    + [PREFIX + it for it in ("model", "weight", "piece", "size", "graph", "value", "node")]
)

VERSION = Table("tensorkiln_version", {"format_version": "INTEGER"}, "format_version")
CHECKSUMS = Table("tensorkiln_checksum", {"name": "TEXT", "checksum": "TEXT"}, "name")


def write_version(connection: sqlite3.Connection) -> None:
    VERSION.clear(connection)
    VERSION.insert(connection, [(FORMAT_VERSION,)])


def read_version(connection: sqlite3.Connection) -> int | None:
    """None for a file without extra tables."""
    if not any(name.startswith(PREFIX) for name in table_names(connection)):
        return None
    match VERSION.select(connection):
        case [(int(version),)] if version > FORMAT_VERSION:
            raise UnsupportedError(
                f"table {VERSION.name}: the file has format version {version}, and needs a newer "
                f"tensorkiln; this one reads up to version {FORMAT_VERSION}"
            )
        case [(int(version),)] if version > 0:
            return int(version)
    raise FormatError(f"table {VERSION.name} must have one row, with a positive format_version")


def write_checksums(
    connection: sqlite3.Connection,
    checksums: Iterable[tuple[str, str]],
    is_kept: Callable[[str], bool],
) -> None:
    """Replace the checksums, except the kept ones: a graph and a checkpoint may share the table."""
    old = read_checksums(connection) if CHECKSUMS.name in table_names(connection) else {}
    CHECKSUMS.clear(connection)
    CHECKSUMS.insert(connection, [it for it in old.items() if is_kept(it[0])])
    CHECKSUMS.insert(connection, [it for it in checksums if not is_kept(it[0])])


def read_checksums(connection: sqlite3.Connection) -> dict[str, bytes]:
    """By name. Anything without a checksum is not verified, so deleting one accepts an edit."""
    return {as_text(name): sum for name, sum in CHECKSUMS.select(connection) if sum is not None}


def table_checksum(connection: sqlite3.Connection, table: Table) -> str:
    """A hash of the rows as SQL's literals, in any order. Weights have checksums of their own."""
    cells = [f"quote({column})" for column in table.columns if column not in ("data", "checksum")]
    joined = f"printf('{','.join(['%s'] * len(cells))}', {', '.join(cells)})"
    lines = sorted(line for (line,) in table.select(connection, [joined]))
    return xxhash.xxh3_64_hexdigest(b"\n".join(lines))

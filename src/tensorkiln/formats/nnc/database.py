"""SQLite's tables, and reading a database without writing to it."""

from __future__ import annotations

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tensorkiln.errors import Error, FormatError
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.sqlite_files import SQLITE_MAGIC, is_open_database, magic_of, pending_log

BUSY_SECONDS = 5.0  # how long another program's lock is waited for

_FORMER_COLUMNS = {"inc": "stride"}  # in NNC's files from before September 2022
_NEEDS_TO_WRITE = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN)


class Table(NamedTuple):
    """`columns` maps each name to its SQL type."""

    name: str
    columns: dict[str, str]
    key: str

    def create(self, connection: sqlite3.Connection) -> None:
        columns = ", ".join(f"{name} {kind}" for name, kind in self.columns.items())
        connection.execute(f"CREATE TABLE {self.name} ({columns}, PRIMARY KEY ({self.key}))")

    def clear(self, connection: sqlite3.Connection) -> None:
        """Delete its rows, or create it if it is missing."""
        if self.name in table_names(connection):
            connection.execute(f"DELETE FROM {self.name}")
        else:
            self.create(connection)

    def insert(self, connection: sqlite3.Connection, rows: Iterable[Sequence[object]]) -> None:
        """Text may be given as bytes, since NNC's names need not be valid UTF-8."""
        marks = ("CAST(? AS TEXT)" if kind == "TEXT" else "?" for kind in self.columns.values())
        connection.executemany(f"INSERT INTO {self.name} VALUES ({', '.join(marks)})", rows)

    def select(self, connection: sqlite3.Connection, columns: Iterable[str] = ()) -> list[Any]:
        """The rows in the order that they were written. Text comes as bytes."""
        if self.name not in table_names(connection):
            raise FormatError(f"the table {self.name} is missing")
        listed = ", ".join(columns or self.columns)
        try:
            return connection.execute(f"SELECT {listed} FROM {self.name} ORDER BY rowid").fetchall()
        except sqlite3.Error as error:
            raise FormatError(f"table {self.name}: {error}") from None

    def is_in(self, connection: sqlite3.Connection) -> bool:
        """Whether the file has this table. A user's table of the same name has other columns."""
        return self.columns_in(connection) >= self.columns.keys()

    def columns_in(self, connection: sqlite3.Connection) -> set[str]:
        found = (as_text(row[1]) for row in connection.execute(f"PRAGMA table_xinfo({self.name})"))
        return {_FORMER_COLUMNS.get(name, name) for name in found}


def table_names(connection: sqlite3.Connection) -> set[str]:
    rows = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
    return {as_text(name) for (name,) in rows}


def as_blob(cell: object) -> bytes:
    """SQLite lets any cell hold a number."""
    if not isinstance(cell, bytes):
        raise FormatError(f"it holds the number {cell}")
    return cell


def as_text(cell: object) -> str:
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell or "")


@contextmanager
def reading(source: InputFile) -> Iterator[sqlite3.Connection]:
    """A read-only snapshot of the database. Errors are prefixed with the file's name."""
    try:
        if not magic_of(source).startswith(SQLITE_MAGIC):
            raise FormatError("it is not an SQLite database")
        with ExitStack() as stack:
            yield _open_read_only(source, stack)
    except (sqlite3.Error, UnicodeDecodeError) as error:  # the latter if its message is corrupt
        raise FormatError(f"{source}: SQLite cannot read it: {error}") from None
    except Error as error:
        raise error.at(str(source)) from None


def _open_read_only(source: InputFile, stack: ExitStack) -> sqlite3.Connection:
    """SQLite's locks guard the read, except where taking them would write beside the file."""
    if source.path is None:
        content = bytearray(source.read())
        content[18:20] = b"\1\1"  # a database in memory cannot have a write-ahead log
        connection = stack.enter_context(connect(":memory:"))
        connection.deserialize(content)
        return connection
    file = InputFile(source.path)  # the file may have changed since `source` was opened
    path = Path(os.path.realpath(source.path))
    if os.path.exists(f"{path}-shm") or not _has_write_ahead_log(file):
        connection = stack.enter_context(connect(f"{path.as_uri()}?mode=ro"))
        try:
            connection.executescript("BEGIN; SELECT count(*) FROM sqlite_master")
            return connection
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF not in _NEEDS_TO_WRITE:
                raise
    if log := pending_log(path):
        copy = stack.enter_context(_copy_with_log(file, log))
        return stack.enter_context(connect(copy.as_uri()))
    stack.callback(file.require_unchanged)
    return stack.enter_context(connect(f"{path.as_uri()}?immutable=1"))


def _has_write_ahead_log(file: InputFile) -> bool:
    """Judged by the file's header. A connection in that mode would create a -shm file."""
    assert file.path is not None
    return not is_open_database(file.path) and file.head(20)[18:] == b"\2\2"


def connect(uri: str) -> closing[sqlite3.Connection]:
    connection = sqlite3.connect(uri, BUSY_SECONDS, uri=True, isolation_level=None)
    connection.text_factory = bytes
    return closing(connection)


@contextmanager
def _copy_with_log(file: InputFile, log: Path) -> Iterator[Path]:
    """After a crash, SQLite has to write in order to apply a log or to undo a journal."""
    originals = {"copy": file, f"copy-{log.name.rpartition('-')[2]}": InputFile(log)}
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            for name, original in originals.items():
                shutil.copyfile(original.name, Path(folder, name))
        except OSError as error:
            raise FormatError(f"cannot copy it to apply {log.name}: {error.strerror}") from None
        for original in originals.values():
            original.require_unchanged()
        yield Path(folder, "copy")


def check_integrity(source: InputFile) -> None:
    """SQLite's integrity check, which also reads the pages that loading skips."""
    with reading(source) as connection:
        (finding,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
        if finding != b"ok":
            raise FormatError(f"SQLite finds it damaged: {as_text(finding)}")

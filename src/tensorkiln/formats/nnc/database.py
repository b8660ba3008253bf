"""Opening SQLite files without writing to them, and making them whole or not at all."""

from __future__ import annotations

import shutil
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tensorkiln.errors import Error, FormatError, OptionError
from tensorkiln.formats.reading import StampedFile
from tensorkiln.formats.sources import SQLITE_MAGIC, ModelSource, pending_log
from tensorkiln.formats.writing import replacing

_PAGE_BYTES = 2**16  # the largest, which moves weights fastest
_SMALL_PAGE_BYTES = 2**12
_FEW_BYTES = 2**22


class Table(NamedTuple):
    """`columns` maps each name to its SQL type."""

    name: str
    columns: dict[str, str]
    key: str

    def create(self, connection: sqlite3.Connection) -> None:
        columns = ", ".join(f"{name} {kind}" for name, kind in self.columns.items())
        connection.execute(f"CREATE TABLE {self.name} ({columns}, PRIMARY KEY ({self.key}))")

    def insert(self, connection: sqlite3.Connection, rows: Iterable[Sequence[object]]) -> None:
        """Text may be given as bytes, since NNC's names need not be valid UTF-8."""
        marks = ("CAST(? AS TEXT)" if kind == "TEXT" else "?" for kind in self.columns.values())
        connection.executemany(f"INSERT INTO {self.name} VALUES ({', '.join(marks)})", rows)

    def select(self, connection: sqlite3.Connection, columns: Iterable[str] = ()) -> list[Any]:
        """The rows in the order that they were written. Text comes as bytes."""
        self.require(connection)
        listed = ", ".join(columns or self.columns)
        try:
            return connection.execute(f"SELECT {listed} FROM {self.name} ORDER BY rowid").fetchall()
        except sqlite3.Error as error:
            raise FormatError(f"table {self.name}: {error}") from None

    def require(self, connection: sqlite3.Connection) -> None:
        if self.name not in table_names(connection):
            raise FormatError(f"the table {self.name} is missing")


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
def reading(source: ModelSource) -> Iterator[sqlite3.Connection]:
    """Errors that are raised inside are led by the file's name."""
    try:
        if not source.head().startswith(SQLITE_MAGIC):
            raise FormatError("it is not an SQLite database")
        with _connected(source) as connection:
            connection.text_factory = bytes
            connection.execute("BEGIN")
            yield connection
        source.require_unchanged()
    except sqlite3.Error as error:
        raise FormatError(f"{source}: SQLite cannot read it: {error}") from None
    except Error as error:
        raise error.at(str(source)) from None


@contextmanager
def _connected(source: ModelSource) -> Iterator[sqlite3.Connection]:
    """Only an immutable database is read without making files beside it."""
    with ExitStack() as stack:
        if source.path is None:
            location = ":memory:"
        elif log := pending_log(source.path):
            location = stack.enter_context(_copy_with_log(source.path, log)).as_uri()
        else:
            location = f"{source.path.as_uri()}?immutable=1"
        connection = sqlite3.connect(location, uri=True, isolation_level=None)
        stack.callback(connection.close)
        if source.path is None:
            content = bytearray(source.read())
            content[18:20] = b"\1\1"  # a database in memory cannot have a write-ahead log
            connection.deserialize(content)
        yield connection


@contextmanager
def _copy_with_log(path: Path, log: Path) -> Iterator[Path]:
    """SQLite has to write in order to apply a log, or to undo what a journal lists."""
    stamped = StampedFile.now(log)
    with tempfile.TemporaryDirectory() as folder:
        try:
            copy = shutil.copyfile(path, Path(folder, path.resolve().name))
            shutil.copyfile(log, Path(folder, log.name))
        except OSError as error:
            raise FormatError(f"cannot copy it to apply {log.name}: {error.strerror}") from None
        stamped.require_unchanged()
        yield copy


def check_integrity(source: ModelSource) -> None:
    """SQLite's own check, which reaches the pages that loading has no need of."""
    with reading(source) as connection:
        (finding,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
        if finding != b"ok":
            raise FormatError(f"SQLite finds it damaged: {as_text(finding)}")


@contextmanager
def writing(path: Path, nbytes: int) -> Iterator[sqlite3.Connection]:
    """A new database for `nbytes` of weights. It is a draft, so it needs no journal."""
    page_bytes = _PAGE_BYTES if nbytes > _FEW_BYTES else _SMALL_PAGE_BYTES
    try:
        with replacing(path) as draft:
            if log := pending_log(path):  # SQLite would apply it to the new file
                raise OptionError(f"cannot write {path}: it is in use, or has changes in {log}")
            with closing(sqlite3.connect(draft.name, isolation_level=None)) as connection:
                connection.text_factory = bytes
                connection.executescript(
                    f"PRAGMA page_size = {page_bytes}; PRAGMA journal_mode = OFF;"
                    "PRAGMA synchronous = OFF; BEGIN"
                )
                yield connection
                connection.execute("COMMIT")
    except (sqlite3.Error, UnicodeEncodeError) as error:
        raise OptionError(f"cannot write {path}: {error}") from None

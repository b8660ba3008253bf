"""Looking at an SQLite file without disturbing those who have it open."""

from __future__ import annotations

import os
import sys
from contextlib import closing, suppress
from pathlib import Path

from tensorkiln.errors import FormatError
from tensorkiln.formats.input_files import InputFile

SQLITE_MAGIC = b"SQLite format 3\0"


def magic_of(file: InputFile) -> bytes:
    """The first bytes of any file, which tell its format."""
    if file.path and is_open_database(file.path):
        return SQLITE_MAGIC
    return file.head(len(SQLITE_MAGIC))


def pending_log(database: Path) -> Path | None:
    """The write-ahead log or hot journal that SQLite must apply before the database is read."""
    for log in (Path(os.path.realpath(database) + suffix) for suffix in ("-wal", "-journal")):
        with suppress(FormatError):  # its writer may remove it at any moment
            if os.path.isfile(log) and any(InputFile(log).head(8)):  # a finished one has zeros
                return log
    return None


def is_open_database(path: Path) -> bool:
    """Whether this process may have a connection to it.

    Then only SQLite may open the file, since closing it would drop that connection's POSIX locks.
    """
    if "sqlite3" not in sys.modules or not _is_open(path):
        return False
    import sqlite3

    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as connection:
            return bool(connection.execute("PRAGMA page_count").fetchone()[0])
    except sqlite3.Error as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT  # as it looks in mid-transaction


def _is_open(path: Path) -> bool:
    with suppress(OSError):
        status = path.stat()
        for descriptor in os.listdir("/dev/fd"):
            with suppress(OSError):
                if os.path.samestat(os.fstat(int(descriptor)), status):
                    return True
    return False

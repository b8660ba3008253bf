"""Atomically replacing some tables of an SQLite file, and keeping the rest of it."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from tensorkiln.errors import FormatError, OptionError, UnsupportedError
from tensorkiln.formats.nnc import manifest
from tensorkiln.formats.nnc.database import Table, as_text, connect
from tensorkiln.formats.output_files import (
    Draft,
    output_errors,
    output_target,
    remove_abandoned_drafts,
    sync_folder,
)
from tensorkiln.formats.sqlite_files import pending_log

Fill: TypeAlias = Callable[[sqlite3.Connection], None]

_PAGE_BYTES = 2**16  # the largest, which moves weights fastest
_SMALL_PAGE_BYTES = 2**12
_SMALL_FILE_BYTES = 2**22


def replace_tables(path: Path, tables: Sequence[Table], fill: Fill, nbytes: int) -> None:
    """`fill` creates the new tables, with about `nbytes` of weights. It may be called twice."""
    page_bytes = _PAGE_BYTES if nbytes > _SMALL_FILE_BYTES else _SMALL_PAGE_BYTES
    settings = f"PRAGMA page_size = {page_bytes};"  # a file that has tables keeps its own
    with output_errors(path, sqlite3.Error, UnicodeError):
        target = output_target(path)
        is_new = not target.exists() and not pending_log(target)  # SQLite discards a stray log
        if not (is_new and _create(target, fill, settings)):
            _update(path, target, tables, fill, settings)


def _create(target: Path, fill: Fill, settings: str) -> bool:
    """Write a temporary file with no journal, and rename it. False if the target has appeared."""
    with Draft(target.parent, 0o666, named=True) as draft:
        with connect(f"{draft.path.as_uri()}?nolock=1") as connection:
            connection.executescript(
                f"{settings} PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
                "PRAGMA auto_vacuum = FULL; BEGIN"  # so that it shrinks with a smaller graph
            )
            fill(connection)
            connection.execute("COMMIT")
        draft.sync()
        is_first = draft.rename_unless_taken(target)
    sync_folder(target.parent)
    return is_first


def _update(path: Path, target: Path, tables: Sequence[Table], fill: Fill, settings: str) -> None:
    remove_abandoned_drafts(target.parent)
    if target.exists() and target.stat().st_size == 1:  # which SQLite would take for empty
        raise OptionError(f"cannot write {path}: file is not a database")
    with connect(target.as_uri()) as connection:
        try:
            connection.executescript(
                f"{settings} PRAGMA secure_delete = ON; PRAGMA foreign_keys = OFF; BEGIN EXCLUSIVE"
            )
            _require_replaceable(connection, tables, path)
            attached = list(_users_indexes_and_triggers(connection, tables))
            for table in tables:
                connection.execute(f"DROP TABLE IF EXISTS {table.name}")
            fill(connection)
            for statement in attached:
                connection.execute(statement)
            connection.execute("COMMIT")
        except BaseException:
            with suppress(sqlite3.Error):  # after a failed write, only a read undoes the journal
                connection.rollback()
                connection.executescript("PRAGMA busy_timeout = 0; PRAGMA schema_version")
            raise


def _require_replaceable(
    connection: sqlite3.Connection, tables: Sequence[Table], path: Path
) -> None:
    """NNC's tables have common names, such as `graph`, which a user's own may have too."""
    try:
        with suppress(FormatError):  # a damaged version is replaced with the rest
            manifest.read_version(connection)
    except UnsupportedError as error:
        raise error.at(f"cannot write {path}") from None
    for table in tables:
        if (found := table.columns_in(connection)) and found != table.columns.keys():
            raise OptionError(
                f"cannot write {path}: its table {table.name} has other columns than tensorkiln"
                " writes, and would be lost; rename it, or save to another file"
            )


def _users_indexes_and_triggers(
    connection: sqlite3.Connection, tables: Sequence[Table]
) -> Iterator[str]:
    """The statements that recreate them, since dropping a table drops them too."""
    names = {table.name for table in tables}
    query = "SELECT name, tbl_name, sql FROM sqlite_master WHERE type IN ('index', 'trigger')"
    for name, table, statement in connection.execute(query):
        if statement and as_text(table).lower() in names and as_text(name) != manifest.TRIGGER:
            yield statement.decode()

"""Streaming tensors into and out of SQLite's blobs, without a second copy in memory."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence

import numpy as np
import xxhash

from tensorkiln.errors import FormatError
from tensorkiln.formats.nnc.database import Table
from tensorkiln.graph import TensorType, sizes
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.memory import raw_bytes

MAX_BLOB_BYTES = 10**9 - 2**16  # SQLite's usual limit is on the whole row
STEP_BYTES = 2**18

# Selecting `data` itself would load it.
LENGTH_OF_DATA = "CASE typeof(data) WHEN 'null' THEN NULL WHEN 'blob' THEN length(data) ELSE 0 END"


def checksum(array: Array) -> str:
    return xxhash.xxh3_64_hexdigest(raw_bytes(array))


def insert_with_data(
    connection: sqlite3.Connection,
    table: Table,
    row: Sequence[object],
    data: memoryview,
    padding: bytes = b"",
) -> None:
    """Add a row whose last column is `data`. Large data is streamed, to spare SQLite's copies."""
    marks = "?, " * len(row)
    if len(data) <= STEP_BYTES:
        connection.execute(
            f"INSERT INTO {table.name} VALUES ({marks}?)", (*row, b"".join([data, padding]))
        )
        return
    statement = f"INSERT INTO {table.name} VALUES ({marks}zeroblob(?))"
    rowid = connection.execute(statement, (*row, len(data) + len(padding))).lastrowid
    with connection.blobopen(table.name, "data", rowid or 0) as blob:
        blob.write(data)
        blob.write(padding)


def require_length(stored: int, needed: int, type: TensorType) -> None:
    if stored < needed:
        raise FormatError(f"its data is cut short: {type} takes {needed} bytes, not {stored}")


def read_into(
    connection: sqlite3.Connection, table: Table, rowid: int, target: memoryview
) -> bytes:
    """Fill the target from a row's `data`, and return the bytes that follow."""
    with connection.blobopen(table.name, "data", rowid, readonly=True) as blob:
        for start in range(0, len(target), STEP_BYTES):
            part = target[start : start + STEP_BYTES]
            part[:] = blob.read(len(part))
        return blob.read()


def read_array(
    connection: sqlite3.Connection, table: Table, rowid: int, length: int, type: TensorType
) -> tuple[Array, bytes]:
    """The elements in a blob of this length, and its padding."""
    require_length(length, sizes.evaluate(type.nbytes, {}), type)
    array = np.empty(sizes.fixed(type.shape), type.dtype.numpy)
    return array, read_into(connection, table, rowid, raw_bytes(array))

"""NNC's checkpoints: named tensors in one table."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import (
    FormatError,
    LimitError,
    OptionError,
    UnsupportedError,
    UnsupportedSizeError,
)
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.nnc import blobs, codes, database, manifest
from tensorkiln.formats.nnc.database import Table, as_text
from tensorkiln.formats.nnc.palettes import Palette
from tensorkiln.formats.nnc.tables import NNC_TABLES, pack_ints, unpack_ints
from tensorkiln.formats.nnc.transactions import replace_tables
from tensorkiln.formats.readers import errors_at, well_formed
from tensorkiln.graph import TensorType, sizes
from tensorkiln.graph.types import check_limits
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.memory import raw_bytes

TENSORS = Table(
    "tensors",
    {
        "name": "TEXT",
        **dict.fromkeys(("type", "format", "datatype"), "INTEGER"),
        **dict.fromkeys(("dim", "data"), "BLOB"),
    },
    "name",
)

# ccv updates a checkpoint by replacing its rows, and knows nothing of their checksums.
_FORGET_CHECKSUMS = f"""
    CREATE TRIGGER {manifest.TRIGGER} AFTER INSERT ON {TENSORS.name}
    BEGIN DELETE FROM {manifest.CHECKSUMS.name} WHERE name = new.name; END
"""


class Entry(NamedTuple):
    """A row without its data. The high half of `device` names an application's own codec."""

    name: str
    type: TensorType
    palette: Palette | None = None
    device: int = codes.CPU_MEMORY
    format: int = codes.NHWC

    @property
    def nbytes(self) -> int:
        count = sizes.evaluate(self.type.size, {})
        return self.palette.nbytes(count) if self.palette else count * self.type.dtype.itemsize

    def require_storable(self) -> None:
        if self.nbytes > blobs.MAX_BLOB_BYTES:
            raise LimitError(f"{self.type} is beyond the limit of 1 GB on SQLite's blobs")
        if reason := codes.why_unsupported(self.type):
            is_limit = self.type.rank > codes.MAX_AXES
            raise UnsupportedSizeError(reason) if is_limit else UnsupportedError(reason)


class StoredTensor(NamedTuple):
    """A tensor as it is stored, in an array of bytes."""

    entry: Entry
    data: Array

    @staticmethod
    def of(name: str, array: Array, palette: Palette | None = None) -> StoredTensor:
        entry = Entry(name, TensorType.of(array), palette)
        entry.require_storable()
        data = palette.encode(array) if palette else raw_bytes(array)
        return StoredTensor(entry, np.frombuffer(data, np.uint8))

    def unpacked(self) -> Array:
        type, palette = self.entry.type, self.entry.palette
        count = sizes.evaluate(type.size, {})
        flat = palette.decode(self.data, count) if palette else self.data.view(type.dtype.numpy)
        return flat.reshape(sizes.fixed(type.shape))


def is_checkpoint(connection: sqlite3.Connection) -> bool:
    """Whether a file has tensors and no graph."""
    return has_tensors(connection) and not _graph_table_names(connection)


def has_tensors(connection: sqlite3.Connection) -> bool:
    return TENSORS.is_in(connection)


def _graph_table_names(connection: sqlite3.Connection) -> frozenset[str]:
    """The checksum names that a graph in the same file uses, and so no tensor can."""
    has_graph = any(table.is_in(connection) for table in NNC_TABLES)
    return manifest.GRAPH_TABLE_NAMES if has_graph else frozenset()


def list_checkpoint(source: InputFile) -> list[Entry]:
    with database.reading(source) as connection:
        manifest.read_version(connection)
        return [entry for entry, _, _ in _rows(connection)]


def read_checkpoint(
    source: InputFile, names: Sequence[str] | None = None
) -> Iterator[StoredTensor]:
    """All its tensors, or those of these names, one at a time."""
    with database.reading(source) as connection:
        checksums = manifest.read_checksums(connection) if manifest.read_version(connection) else {}
        for name in _graph_table_names(connection):
            checksums.pop(name, None)
        rows = {row[0].name: row for row in _rows(connection)}
        for name in rows if names is None else names:
            if name not in rows:
                raise OptionError(f"there is no tensor {name!r}")
            with errors_at(_describe(name)):
                tensor = _read_tensor(connection, *rows[name])
                if checksums.get(name) not in (None, blobs.checksum(tensor.data).encode()):
                    raise FormatError("it is damaged: it does not match its checksum")
            yield tensor


def _rows(connection: sqlite3.Connection) -> Iterator[tuple[Entry, int, int]]:
    columns = [*list(TENSORS.columns)[:-1], "rowid", blobs.LENGTH_OF_DATA]
    seen = set()
    for stored, device, format, datatype, dim, rowid, length in TENSORS.select(connection, columns):
        with errors_at(_describe(stored)):
            with well_formed():
                name = as_text(stored)
                palette = Palette.of(datatype) if datatype & codes.PALETTISED else None
                dtype = palette.dtype if palette else codes.element_type(datatype & 0xFFFFFFFF)
                type = TensorType(dtype, codes.shape_in(unpack_ints(dim)))
                entry = Entry(name, type, palette, int(device or 0), format)
            check_limits(type)
            if name in seen:
                raise FormatError("two rows have this name, as far as it is valid UTF-8")
        seen.add(name)
        yield entry, rowid, length or 0


def _read_tensor(
    connection: sqlite3.Connection, entry: Entry, rowid: int, length: int
) -> StoredTensor:
    if codec := entry.device >> 32:
        raise UnsupportedError(f"it is in an application's own encoding, number {codec:#x}")
    blobs.require_length(length, entry.nbytes, entry.type)
    if length > entry.nbytes and not entry.palette:
        raise FormatError(f"{entry.type} takes {entry.nbytes} bytes, but {length} are stored")
    stored = TensorType(DType.uint8, (length,))
    return StoredTensor(entry, blobs.read_array(connection, TENSORS, rowid, length, stored)[0])


def write_checkpoint(
    tensors: Callable[[], Iterable[StoredTensor]], path: Path, nbytes: int
) -> None:
    """`nbytes` is an estimate of their total size."""

    def fill(connection: sqlite3.Connection) -> None:
        TENSORS.create(connection)
        checksums = []
        for tensor in tensors():
            name, type, palette, device, format = tensor.entry
            datatype = palette.datatype if palette else codes.DATATYPES[type.dtype]
            row = (name, device, format, datatype, pack_ints(codes.padded(sizes.fixed(type.shape))))
            blobs.insert_with_data(connection, TENSORS, row, tensor.data.data)
            checksums.append((name, blobs.checksum(tensor.data)))
        manifest.write_version(connection)
        manifest.write_checksums(connection, checksums, _graph_table_names(connection).__contains__)
        connection.execute(_FORGET_CHECKSUMS)

    replace_tables(path, [TENSORS], fill, nbytes)


def _describe(name: object) -> str:
    return f"table {TENSORS.name}, row {as_text(name)!r}"

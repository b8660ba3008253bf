"""Reading and writing NNC's four tables. The classes of the rows give the columns."""

from __future__ import annotations

import sqlite3
import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeVar, get_type_hints

from tensorkiln.errors import FormatError, LimitError
from tensorkiln.formats.nnc import blobs
from tensorkiln.formats.nnc.codes import padded, shape_in, stored_type
from tensorkiln.formats.nnc.database import Table, as_blob
from tensorkiln.formats.nnc.references import check_references
from tensorkiln.formats.nnc.rows import (
    BindRow,
    ExecRow,
    GraphRow,
    Ints,
    Name,
    SymbolicGraph,
    Tables,
    TensorRow,
)
from tensorkiln.formats.readers import errors_at
from tensorkiln.graph.ir import MAX_NESTING
from tensorkiln.tensor.memory import raw_bytes
from tensorkiln.tensor.strided_views import dense_strides

Row = TypeVar("Row", GraphRow, TensorRow, ExecRow, BindRow)

_ANNOTATIONS = {kind: get_type_hints(kind) for kind in (GraphRow, TensorRow, ExecRow, BindRow)}
_SQL_TYPES: dict[object, str] = {int: "INTEGER", int | None: "INTEGER", Name | None: "TEXT"}


def _table(name: str, kind: type[Row], key: str) -> Table:
    columns = {
        column: _SQL_TYPES.get(annotation, "BLOB")
        for column, annotation in _ANNOTATIONS[kind].items()
    }
    columns.pop("padding", None)
    return Table(name, columns, key)


GRAPHS = _table("graph", GraphRow, "graph")
TENSORS = _table("tensor_symbol", TensorRow, "id, graph")
EXECS = _table("graph_exec_symbol", ExecRow, "id, graph")
BINDS = _table("tensor_bind", BindRow, "id, graph")
NNC_TABLES = (GRAPHS, TENSORS, EXECS, BINDS)


def read_tables(connection: sqlite3.Connection) -> Tables:
    """The checked rows, without those that an earlier, larger graph left in the file."""
    graphs = {row[0]: row for row in GRAPHS.select(connection)}
    parts = _reachable(graphs)
    tensors = _tensor_rows(connection)
    execs = {row[:2]: row for row in EXECS.select(connection)}
    for number, part in parts.items():
        for id in range(part.row.tensor_symbol_size):
            part.tensors.append(_parsed(TensorRow, _found(tensors, TENSORS, id, number)))
        for id in range(part.row.exec_symbol_size):
            part.execs.append(_parsed(ExecRow, _found(execs, EXECS, id, number)))
    tables = Tables(parts, read_binds(connection))
    check_references(tables)
    return tables


def _reachable(graphs: dict[int, Sequence[Any]]) -> dict[int, SymbolicGraph]:
    if 0 not in graphs:
        raise FormatError("table graph has no row 0")
    parts: dict[int, SymbolicGraph] = {}
    pending, depths = [0], {0: 0}
    for number in pending:
        if depths[number] > MAX_NESTING:
            raise LimitError(f"graphs are nested beyond the limit of {MAX_NESTING} levels")
        row = _parsed(GraphRow, graphs[number])
        parts[number] = SymbolicGraph(row)
        for child in row.sub_graphs:
            if child not in graphs:
                raise FormatError(f"{row}: sub_graphs names graph {child}, which is missing")
            if child in depths:
                fault = "so the sub-graphs form a cycle, or one has two parents"
                raise FormatError(f"{row}: sub_graphs names graph {child} again, {fault}")
            pending.append(child)
            depths[child] = depths[number] + 1
    return parts


def _tensor_rows(connection: sqlite3.Connection) -> dict[Any, Sequence[Any]]:
    """Before September 2022 an alias had the sizes that it steps over, `inc`, and no strides."""
    present = {row[1] for row in connection.execute("PRAGMA table_info(tensor_symbol)")}
    if b"inc" not in present:
        return {row[:2]: row for row in TENSORS.select(connection)}
    columns = ["inc" if column == "stride" else column for column in TENSORS.columns]
    rows: dict[Any, Sequence[Any]] = {}
    for stored in TENSORS.select(connection, columns):
        row = _parsed(TensorRow, stored)
        strides = dense_strides(shape_in(row.stride))
        rows[stored[:2]] = _stored(row._replace(stride=padded(strides)))
    return rows


def _found(rows: dict[Any, Sequence[Any]], table: Table, id: int, graph: int) -> Sequence[Any]:
    if (id, graph) not in rows:
        raise FormatError(f"table {table.name} lacks id {id} of graph {graph}")
    return rows[id, graph]


def read_binds(connection: sqlite3.Connection) -> list[BindRow]:
    binds = []
    columns = [*list(BINDS.columns)[:-1], "rowid", blobs.LENGTH_OF_DATA]
    for *stored, rowid, length in BINDS.select(connection, columns):
        bind = _parsed(BindRow, stored)
        if length is not None:
            with errors_at(bind):
                type = stored_type(bind.datatype, bind.dim)
                data, padding = blobs.read_array(connection, BINDS, rowid, length, type)
            bind = bind._replace(data=data, padding=padding)
        binds.append(bind)
    return binds


def _parsed(kind: type[Row], stored: Sequence[Any]) -> Row:
    cells = []
    for (column, annotation), cell in zip(_ANNOTATIONS[kind].items(), stored, strict=False):
        try:
            cells.append(_cell(annotation, cell))
        except FormatError as error:
            place = kind(*stored, *[None] * (len(kind._fields) - len(stored)))
            raise error.at(f"{place}: {column}") from None
    return kind(*cells)


def _cell(annotation: object, cell: object) -> Any:
    if annotation == Ints:
        return unpack_ints(cell)
    if cell is None:
        return 0 if annotation is int else None
    if _SQL_TYPES.get(annotation) != "INTEGER":
        return as_blob(cell)
    if isinstance(cell, bytes) and cell.isdigit() and len(cell) <= 48:  # see `_stored`
        return int(cell)
    if not isinstance(cell, int):
        raise FormatError("it is not an integer")
    return cell


def unpack_ints(cell: object) -> Ints:
    blob = b"" if cell is None else as_blob(cell)
    if len(blob) % 4:
        raise FormatError(f"it is cut short: {len(blob)} bytes are no list of int32")
    return struct.unpack(f"<{len(blob) // 4}i", blob)


@lru_cache(256)
def pack_ints(numbers: Ints) -> bytes | None:
    return struct.pack(f"<{len(numbers)}i", *numbers) or None


def write_tables(connection: sqlite3.Connection, tables: Tables) -> None:
    for table in NNC_TABLES:
        table.create(connection)
    parts = tables.graphs.values()
    GRAPHS.insert(connection, (_stored(part.row) for part in parts))
    TENSORS.insert(connection, (_stored(row) for part in parts for row in part.tensors))
    EXECS.insert(connection, (_stored(row) for part in parts for row in part.execs))
    for bind in tables.binds:
        *head, data, padding = _stored(bind)
        if data is None:
            BINDS.insert(connection, [(*head, None)])
        else:
            blobs.insert_with_data(connection, BINDS, head, raw_bytes(data), padding)


def _stored(row: Iterable[Any]) -> list[Any]:
    cells = [pack_ints(cell) if type(cell) is tuple else cell for cell in row]
    if isinstance(row, TensorRow) and row.alias_ref and any(row.ofs) and not row.is_dead:
        # ccv reads as many bytes of `ofs` as `flags` has, so that is spelled with 48 digits.
        cells[TensorRow._fields.index("flags")] = b"%048d" % row.flags
    return cells

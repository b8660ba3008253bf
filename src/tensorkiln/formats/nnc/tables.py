"""Reading, validating and writing NNC's four tables. The row classes define the columns."""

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
from tensorkiln.formats.nnc.rows import (
    NO_TENSOR,
    BindRow,
    ExecRow,
    GraphRow,
    Ints,
    Name,
    SymbolicGraph,
    Tables,
    TensorRow,
    counter_level,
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
    """The validated rows, without stale ones that an earlier, larger graph left in the file."""
    graphs = _reachable_graphs({row[0]: row for row in GRAPHS.select(connection)})
    tensors = _tensor_rows(connection)
    execs = {row[:2]: row for row in EXECS.select(connection)}
    for number, graph in graphs.items():
        for id in range(graph.row.tensor_symbol_size):
            graph.tensors.append(_parse_row(TensorRow, _find_row(tensors, TENSORS, id, number)))
        for id in range(graph.row.exec_symbol_size):
            graph.execs.append(_parse_row(ExecRow, _find_row(execs, EXECS, id, number)))
    tables = Tables(graphs, _read_binds(connection))
    _check_references(tables)
    return tables


def _reachable_graphs(graphs: dict[int, Sequence[Any]]) -> dict[int, SymbolicGraph]:
    if 0 not in graphs:
        raise FormatError("table graph has no row 0")
    reached: dict[int, SymbolicGraph] = {}
    pending, depths = [0], {0: 0}
    for number in pending:
        if depths[number] > MAX_NESTING:
            raise LimitError(f"graphs are nested beyond the limit of {MAX_NESTING} levels")
        row = _parse_row(GraphRow, graphs[number])
        reached[number] = SymbolicGraph(row)
        for child in row.sub_graphs:
            if child not in graphs:
                raise FormatError(f"{row}: sub_graphs names graph {child}, which is missing")
            if child in depths:
                reason = "so the sub-graphs form a cycle, or one has two parents"
                raise FormatError(f"{row}: sub_graphs names graph {child} again, {reason}")
            pending.append(child)
            depths[child] = depths[number] + 1
    return reached


def _tensor_rows(connection: sqlite3.Connection) -> dict[Any, Sequence[Any]]:
    """Before September 2022 an alias stored the shape of its base, `inc`, instead of strides."""
    present = {row[1] for row in connection.execute("PRAGMA table_info(tensor_symbol)")}
    if b"inc" not in present:
        return {row[:2]: row for row in TENSORS.select(connection)}
    columns = ["inc" if column == "stride" else column for column in TENSORS.columns]
    rows: dict[Any, Sequence[Any]] = {}
    for stored in TENSORS.select(connection, columns):
        row = _parse_row(TensorRow, stored)
        strides = dense_strides(shape_in(row.stride))
        rows[stored[:2]] = _to_cells(row._replace(stride=padded(strides)))
    return rows


def _find_row(rows: dict[Any, Sequence[Any]], table: Table, id: int, graph: int) -> Sequence[Any]:
    if (id, graph) not in rows:
        raise FormatError(f"table {table.name} lacks id {id} of graph {graph}")
    return rows[id, graph]


def _read_binds(connection: sqlite3.Connection) -> list[BindRow]:
    binds = []
    columns = [*list(BINDS.columns)[:-1], "rowid", blobs.LENGTH_OF_DATA]
    for *stored, rowid, length in BINDS.select(connection, columns):
        bind = _parse_row(BindRow, stored)
        if length is not None:
            with errors_at(bind):
                type = stored_type(bind.datatype, bind.dim)
                data, padding = blobs.read_array(connection, BINDS, rowid, length, type)
            bind = bind._replace(data=data, padding=padding)
        binds.append(bind)
    return binds


def _parse_row(kind: type[Row], stored: Sequence[Any]) -> Row:
    cells = []
    for (column, annotation), cell in zip(_ANNOTATIONS[kind].items(), stored, strict=False):
        try:
            cells.append(_parse_cell(annotation, cell))
        except FormatError as error:
            place = kind(*stored, *[None] * (len(kind._fields) - len(stored)))
            raise error.at(f"{place}: {column}") from None
    return kind(*cells)


def _parse_cell(annotation: object, cell: object) -> Any:
    if annotation == Ints:
        return unpack_ints(cell)
    if cell is None:
        return 0 if annotation is int else None
    if _SQL_TYPES.get(annotation) != "INTEGER":
        return as_blob(cell)
    if isinstance(cell, bytes) and cell.isdigit() and len(cell) <= 48:  # see `_to_cells`
        return int(cell)
    if not isinstance(cell, int):
        raise FormatError("it is not an integer")
    return cell


def unpack_ints(cell: object) -> Ints:
    blob = b"" if cell is None else as_blob(cell)
    if len(blob) % 4:
        raise FormatError(f"it is cut short: {len(blob)} bytes are not a list of int32")
    return struct.unpack(f"<{len(blob) // 4}i", blob)


@lru_cache(256)
def pack_ints(numbers: Ints) -> bytes | None:
    return struct.pack(f"<{len(numbers)}i", *numbers) or None


def write_tables(connection: sqlite3.Connection, tables: Tables) -> None:
    for table in NNC_TABLES:
        table.create(connection)
    reached = tables.graphs.values()
    GRAPHS.insert(connection, (_to_cells(graph.row) for graph in reached))
    TENSORS.insert(connection, (_to_cells(row) for graph in reached for row in graph.tensors))
    EXECS.insert(connection, (_to_cells(row) for graph in reached for row in graph.execs))
    for bind in tables.binds:
        *head, data, padding = _to_cells(bind)
        if data is None:
            BINDS.insert(connection, [(*head, None)])
        else:
            blobs.insert_with_data(connection, BINDS, head, raw_bytes(data), padding)


def _to_cells(row: Iterable[Any]) -> list[Any]:
    cells = [pack_ints(cell) if type(cell) is tuple else cell for cell in row]
    if isinstance(row, TensorRow) and row.alias_ref and any(row.ofs) and not row.is_dead:
        # A bug in ccv reads as many bytes of `ofs` as `flags` has, so `flags` gets 48 digits.
        cells[TensorRow._fields.index("flags")] = b"%048d" % row.flags
    return cells


def _check_references(tables: Tables) -> None:
    """Check that every reference names an existing row. Dead rows are exempt."""
    parents = {child: graph for graph in tables.graphs.values() for child in graph.row.sub_graphs}
    for number, graph in tables.graphs.items():
        children = [tables.graphs[child] for child in graph.row.sub_graphs]
        _check_graph(graph)
        for tensor in graph.tensors:
            if not tensor.is_dead:
                _check_tensor(tensor, graph, parents.get(number), children)
        for row in graph.execs:
            if not row.is_dead:
                _check_exec(row, graph, children)
    for bind in tables.binds:
        if bind.graph not in tables.graphs:
            raise FormatError(f"{bind}: there is no such graph")
        _require_within(bind, "id", [bind.id], range(len(tables.graphs[bind.graph].tensors)))


def _check_graph(graph: SymbolicGraph) -> None:
    row = graph.row
    _require_count(row, "breakpoints", row.breakpoint_size)
    for column in ("sources", "destinations", "breakpoints"):
        _require_within(row, column, getattr(row, column), range(len(graph.execs)))
    _require_count(row, "backward_tensor_symbol_idx", row.backward_tensor_symbol_size)
    _require_count(row, "backward_exec_symbol_idx", row.backward_exec_symbol_size)
    # ccv drops the last rows once they are freed, and leaves them in its maps. So only gradients
    # have a bound: the tensor table's length just after they were made.
    gradients = range(NO_TENSOR, max(len(graph.tensors), row.backward_exec_symbol_size))
    _require_within(row, "backward_tensor_symbol_idx", row.backward_tensor_symbol_idx, gradients)


def _check_tensor(
    row: TensorRow,
    graph: SymbolicGraph,
    parent: SymbolicGraph | None,
    children: list[SymbolicGraph],
) -> None:
    for column in ("assign_ref", "r_assign_ref", "bypass_ref", "r_bypass_ref", "alias_ref"):
        _require_within(row, column, [getattr(row, column)], range(len(graph.tensors) + 1))
    _require_within(row, "p_ref", [row.p_ref], range(len(parent.tensors) + 1 if parent else 1))
    for ref, child in zip(row.s_ref, children, strict=False):
        _require_within(row, "s_ref", [ref], range(len(child.tensors) + 1))
    if row.alias_ref and graph.tensors[row.base].alias_ref:
        raise FormatError(f"{row}: alias_ref names an alias")


def _check_exec(row: ExecRow, graph: SymbolicGraph, children: list[SymbolicGraph]) -> None:
    _require_count(row, "inputs", row.input_size)
    _require_count(row, "outputs", row.output_size)
    _require_count(row, "graph_ref", row.graph_ref_size)
    slots = range(NO_TENSOR, len(graph.tensors))
    _require_within(row, "inputs", _without_counters(row.inputs), slots)
    _require_within(row, "outputs", row.outputs, slots)
    _require_within(row, "outgoings", row.outgoings, range(len(graph.execs)))
    _require_within(row, "graph_ref", row.graph_ref, range(1, len(children) + 1))
    if row.command == "WHILE":
        _require_count(row, "graph_ref", 1)
        _require_count(row, "p_while_inputs", row.p_while_input_size or 0)
        body_slots = range(len(children[row.graph_ref[0] - 1].tensors))
        _require_within(row, "p_while_inputs", _without_counters(row.p_while_inputs), body_slots)
    elif row.command == "CASE_OF":
        start, count = row.case_of_argument_offset or 0, row.case_of_argument_size or 0
        _require_within(row, "case_of_argument_offset", [start], range(len(row.inputs) + 1))
        _require_within(row, "case_of_argument_size", [count], range(len(row.inputs) - start + 1))


def _without_counters(slots: Iterable[int]) -> list[int]:
    return [slot for slot in slots if counter_level(slot) is None]


def _require_count(row: Row, column: str, count: int) -> None:
    if (found := len(getattr(row, column))) != count:
        raise FormatError(f"{row}: {column} should have {count} entries, but has {found}")


def _require_within(row: Row, column: str, numbers: Iterable[int], allowed: range) -> None:
    for number in numbers:
        if number not in allowed:
            raise FormatError(f"{row}: {column} holds {number}, which is out of range")

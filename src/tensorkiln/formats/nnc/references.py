"""Checking that the rows of NNC's tables refer to rows that are there."""

from __future__ import annotations

from collections.abc import Iterable

from tensorkiln.errors import FormatError
from tensorkiln.formats.nnc.rows import (
    NO_TENSOR,
    BindRow,
    ExecRow,
    GraphRow,
    SymbolicGraph,
    Tables,
    TensorRow,
    counter_level,
)

_Row = GraphRow | TensorRow | ExecRow | BindRow


def check_references(tables: Tables) -> None:
    """Dead rows may hold anything."""
    parents = {child: part for part in tables.graphs.values() for child in part.row.sub_graphs}
    for number, part in tables.graphs.items():
        children = [tables.graphs[child] for child in part.row.sub_graphs]
        _check_graph(part)
        for tensor in part.tensors:
            if not tensor.is_dead:
                _check_tensor(tensor, part, parents.get(number), children)
        for row in part.execs:
            if not row.is_dead:
                _check_exec(row, part, children)
    for bind in tables.binds:
        if bind.graph not in tables.graphs:
            raise FormatError(f"{bind}: there is no such graph")
        _require_within(bind, "id", [bind.id], range(len(tables.graphs[bind.graph].tensors)))


def _check_graph(part: SymbolicGraph) -> None:
    row = part.row
    _require_count(row, "breakpoints", row.breakpoint_size)
    for column in ("sources", "destinations", "breakpoints"):
        _require_within(row, column, getattr(row, column), range(len(part.execs)))
    _require_count(row, "backward_tensor_symbol_idx", row.backward_tensor_symbol_size)
    _require_count(row, "backward_exec_symbol_idx", row.backward_exec_symbol_size)
    # ccv drops the last rows once they are freed, and leaves them in its maps. So only gradients
    # have a bound: the tensor table's length just after they were made.
    gradients = range(NO_TENSOR, max(len(part.tensors), row.backward_exec_symbol_size))
    _require_within(row, "backward_tensor_symbol_idx", row.backward_tensor_symbol_idx, gradients)


def _check_tensor(
    row: TensorRow, part: SymbolicGraph, parent: SymbolicGraph | None, children: list[SymbolicGraph]
) -> None:
    for column in ("assign_ref", "r_assign_ref", "bypass_ref", "r_bypass_ref", "alias_ref"):
        _require_within(row, column, [getattr(row, column)], range(len(part.tensors) + 1))
    _require_within(row, "p_ref", [row.p_ref], range(len(parent.tensors) + 1 if parent else 1))
    for ref, child in zip(row.s_ref, children, strict=False):
        _require_within(row, "s_ref", [ref], range(len(child.tensors) + 1))
    if row.alias_ref and part.tensors[row.base].alias_ref:
        raise FormatError(f"{row}: alias_ref names an alias")


def _check_exec(row: ExecRow, part: SymbolicGraph, children: list[SymbolicGraph]) -> None:
    _require_count(row, "inputs", row.input_size)
    _require_count(row, "outputs", row.output_size)
    _require_count(row, "graph_ref", row.graph_ref_size)
    slots = range(NO_TENSOR, len(part.tensors))
    _require_within(row, "inputs", _without_counters(row.inputs), slots)
    _require_within(row, "outputs", row.outputs, slots)
    _require_within(row, "outgoings", row.outgoings, range(len(part.execs)))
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


def _require_count(row: _Row, column: str, count: int) -> None:
    if (found := len(getattr(row, column))) != count:
        raise FormatError(f"{row}: {column} should have {count} entries, but has {found}")


def _require_within(row: _Row, column: str, numbers: Iterable[int], allowed: range) -> None:
    for number in numbers:
        if number not in allowed:
            raise FormatError(f"{row}: {column} holds {number}, which is out of range")

"""Turning a command into nodes, or into an opaque one if its meaning is not known."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.formats.nnc.database import as_text
from tensorkiln.formats.nnc.importer.context import MEANINGS, Call
from tensorkiln.formats.nnc.importer.scopes import Scope
from tensorkiln.formats.nnc.opaque import EMPTY_SLOT, Opaque
from tensorkiln.formats.nnc.parameters import INFO_BYTES
from tensorkiln.formats.nnc.rows import ExecRow
from tensorkiln.formats.readers import errors_at
from tensorkiln.graph import Origin, TensorType
from tensorkiln.operators import Term
from tensorkiln.tensor.dtypes import DType

_WITHOUT_PARAMETERS = ("NOOP", "WHILE", "CASE_OF")


def execute(scope: Scope, order: Iterable[ExecRow]) -> None:
    for row in order:
        scope.running, scope.origin = row, origin_of(row)
        with errors_at(row):
            _execute(Call(scope, row))


def origin_of(row: ExecRow) -> Origin:
    return Origin(row.command, as_text(row.name) or f"exec {row.id} of graph {row.graph}")


def _execute(call: Call) -> None:
    scope, row = call.scope, call.row
    given = [slot for slot in range(len(row.inputs)) if call.has(slot)]
    wanted = [slot for slot in range(len(row.outputs)) if call.wants(slot)]
    if given:
        for slot in wanted:
            scope.formats[row.outputs[slot]] = call.input_format(given[0])
    try:
        results = _results(call)
    except UnsupportedError as error:
        if row.command in _WITHOUT_PARAMETERS:
            raise
        results = _opaque_results(call, given, wanted, str(error))
    for slot in wanted:
        if slot >= len(results):
            raise FormatError(f"{row.command} has no output {slot}")
        if result := results[slot]:
            scope.write(row.outputs[slot], result)


def _results(call: Call) -> Sequence[Term | None]:
    row = call.row
    if row.command not in MEANINGS:
        raise UnsupportedError("tensorkiln does not know what this command computes")
    if row.command not in _WITHOUT_PARAMETERS:
        if row.cmd_info and len(row.cmd_info) != INFO_BYTES:
            fault = f"its cmd_info has {len(row.cmd_info)} bytes, not {INFO_BYTES}"
            raise UnsupportedError(f"{fault}, so it is cut short or from another version of NNC")
        if not call.scope.guessed.isdisjoint(row.inputs):
            raise UnsupportedError("it reads a tensor whose shape only an opaque command knows")
    results = MEANINGS[row.command](call)
    return [results] if isinstance(results, Term) else results


def _opaque_results(
    call: Call, given: list[int], wanted: list[int], reason: str
) -> list[Term | None]:
    scope, row, inputs = call.scope, call.row, list(map(call.input, given))
    guess = inputs[0].type if inputs else TensorType(DType.float32, (1,))
    scope.guessed.update(row.outputs[slot] for slot in wanted if not call.declared(slot))
    reads, writes = (
        tuple(scope.format_of(id) if slot in used else EMPTY_SLOT for slot, id in enumerate(ids))
        for ids, used in ((row.inputs, given), (row.outputs, wanted))
    )
    types = tuple(call.declared(slot) or guess for slot in wanted)
    blocks = ((row.cmd_info or b"").hex(), (row.hint or b"").hex())
    op = Opaque(row.cmd_cmd, types, reads, writes, *blocks, reason)
    results = dict(zip(wanted, scope.writer.apply(op, *inputs), strict=True))
    return [results.get(slot) for slot in range(len(row.outputs))]

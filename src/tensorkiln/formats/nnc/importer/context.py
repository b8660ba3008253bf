"""Converting NNC's commands to nodes: the table of converters, and what each is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from tensorkiln.autodiff.cotangents import unbroadcast
from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.formats.nnc.database import as_text
from tensorkiln.formats.nnc.importer.scopes import Scope
from tensorkiln.formats.nnc.opaque import EMPTY_SLOT, Opaque
from tensorkiln.formats.nnc.parameters import INFO_BYTES, Hint, unpack_parameters
from tensorkiln.formats.nnc.rows import NO_TENSOR, ExecRow
from tensorkiln.formats.readers import errors_at
from tensorkiln.graph import Origin, Shape, TensorType
from tensorkiln.operators import Term
from tensorkiln.tensor.dtypes import DType

_WITHOUT_PARAMETERS = ("NOOP", "WHILE", "CASE_OF")

Converter: TypeAlias = Callable[["CommandContext"], Term | Sequence[Term | None]]
Gradient: TypeAlias = Callable[["CommandContext", int], Term]
Registered = TypeVar("Registered", bound=Converter)

_CONVERTERS: dict[str, Converter] = {}


class CommandContext:
    """One exec symbol being converted. Operands go by slot number; `cmd[name]` is a parameter."""

    def __init__(self, scope: Scope, row: ExecRow) -> None:
        self.scope, self.row = scope, row
        self.name = row.command.removesuffix("_BACKWARD")
        self.hint = Hint.unpack(row.hint or b"")

    def __getitem__(self, name: str) -> Any:
        return self._parameters[name]

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        return unpack_parameters(self.name, self.row.cmd_info or b"")

    def forward(self) -> CommandContext | None:
        """This command, or for a backward one its forward command, if that is still in the file."""
        if self.row.command == self.name:
            return self
        execs, id = self.scope.nnc_graph.execs, self.row.pair_ref - 1
        if id in range(len(execs)) and not execs[id].is_dead and execs[id].command == self.name:
            return CommandContext(self.scope, execs[id])
        return None

    def has_input(self, slot: int) -> bool:
        return slot < len(self.row.inputs) and self.row.inputs[slot] != NO_TENSOR

    def has_output(self, slot: int) -> bool:
        return bool(self.scope.nnc_graph.bases(self.row.outputs[slot : slot + 1]))

    def input(self, slot: int) -> Term:
        if not self.has_input(slot):
            raise FormatError(f"it needs a tensor in input {slot}")
        return self.scope.read(self.row.inputs[slot])

    def inputs(self, start: int = 0, stop: int | None = None) -> list[Term]:
        """The inputs in a range of slots. It is an error if there are none."""
        stop = len(self.row.inputs) if stop is None else stop
        return [self.input(slot) for slot in range(start, max(stop, start + 1))]

    def input_format(self, slot: int) -> int:
        return self.scope.format_of(self.row.inputs[slot])

    def output_format(self, slot: int) -> int:
        return self.scope.format_of(self.row.outputs[slot])

    def declared(self, slot: int) -> TensorType | None:
        return self.scope.declared(self.row.outputs[slot]) if self.has_output(slot) else None

    def declared_input(self, slot: int) -> TensorType | None:
        ids = self.row.inputs[slot : slot + 1]
        return self.scope.declared(ids[0]) if self.scope.nnc_graph.bases(ids) else None

    def output_type(self, slot: int, fallback_input: int = 0) -> TensorType:
        return self.declared(slot) or self.input(fallback_input).type

    def upstream(self, like: Term) -> Term:
        """A backward command's gradient of the result, where an empty slot stands for ones."""
        return self.input(0) if self.has_input(0) else like.coerce(1).expand(like.shape)

    def zero_gradient(self, slot: int, forward: int) -> Term:
        """The gradient of labels, masks and indices. `forward` is the slot that holds them."""
        type = self.output_type(slot, forward)
        return self.scope.writer.constant(0, type.dtype).expand(type.shape)


def converts(*names: str) -> Callable[[Registered], Registered]:
    """Register the converter of these commands, which returns the value of each output slot."""

    def register(converter: Registered) -> Registered:
        _CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def converts_backward(*names: str, results: int = 1) -> Callable[[Gradient], Gradient]:
    """Register their backward commands, by a function from a slot to that input's gradient.

    A backward command's inputs are the gradients of the forward command's `results`, then its
    inputs, then its results. Each gradient is summed over the axes along which its input was
    broadcast.
    """

    def register(derivative: Gradient) -> Gradient:
        def summed(cmd: CommandContext, slot: int) -> Term:
            term, forward = derivative(cmd, slot), results + slot
            if not cmd.declared(slot) and not cmd.has_input(forward):
                return term
            wanted = cmd.output_type(slot, forward)
            return term if term.type.size == wanted.size else unbroadcast(term, wanted.shape)

        def converter(cmd: CommandContext) -> list[Term | None]:
            slots = range(len(cmd.row.outputs))
            return [summed(cmd, slot) if cmd.has_output(slot) else None for slot in slots]

        converts(*(f"{name}_BACKWARD" for name in names))(converter)
        return derivative

    return register


def unit_axes(shape: Shape, rank: int) -> list[int]:
    """The axes along which a shape is broadcast, at this rank."""
    aligned = ((1,) * rank + shape)[len(shape) :]
    return [axis for axis, size in enumerate(aligned) if size == 1]


def as_rows(x: Term) -> Term:
    """NNC's losses and softmax see one row for each entry of the first axis."""
    return x.unsqueeze(0) if x.rank == 1 else x.merge_axes(1, x.rank)


def convert_commands(scope: Scope, order: Iterable[ExecRow]) -> None:
    for row in order:
        scope.current, scope.origin = row, origin_of(row)
        with errors_at(row):
            _convert_command(CommandContext(scope, row))


def origin_of(row: ExecRow) -> Origin:
    return Origin(row.command, as_text(row.name) or f"exec {row.id} of graph {row.graph}")


def _convert_command(cmd: CommandContext) -> None:
    scope, row = cmd.scope, cmd.row
    given = [slot for slot in range(len(row.inputs)) if cmd.has_input(slot)]
    wanted = [slot for slot in range(len(row.outputs)) if cmd.has_output(slot)]
    if given:
        for slot in wanted:
            scope.formats[row.outputs[slot]] = cmd.input_format(given[0])
    try:
        results = _convert_known(cmd)
    except UnsupportedError as error:
        if row.command in _WITHOUT_PARAMETERS:
            raise
        results = _convert_opaque(cmd, given, wanted, str(error))
    for slot in wanted:
        if slot >= len(results):
            raise FormatError(f"{row.command} has no output {slot}")
        if result := results[slot]:
            scope.write(row.outputs[slot], result)


def _convert_known(cmd: CommandContext) -> Sequence[Term | None]:
    row = cmd.row
    if row.command not in _CONVERTERS:
        raise UnsupportedError("tensorkiln does not know what this command computes")
    if row.command not in _WITHOUT_PARAMETERS:
        if row.cmd_info and len(row.cmd_info) != INFO_BYTES:
            reason = f"its cmd_info has {len(row.cmd_info)} bytes, not {INFO_BYTES}"
            raise UnsupportedError(f"{reason}, so it is cut short or from another version of NNC")
        if not cmd.scope.untyped.isdisjoint(row.inputs):
            raise UnsupportedError("it reads a tensor whose shape only an opaque command knows")
    results = _CONVERTERS[row.command](cmd)
    return [results] if isinstance(results, Term) else results


def _convert_opaque(
    cmd: CommandContext, given: list[int], wanted: list[int], reason: str
) -> list[Term | None]:
    scope, row, inputs = cmd.scope, cmd.row, list(map(cmd.input, given))
    guess = inputs[0].type if inputs else TensorType(DType.float32, (1,))
    scope.untyped.update(row.outputs[slot] for slot in wanted if not cmd.declared(slot))
    reads, writes = (
        tuple(scope.format_of(id) if slot in used else EMPTY_SLOT for slot, id in enumerate(ids))
        for ids, used in ((row.inputs, given), (row.outputs, wanted))
    )
    types = tuple(cmd.declared(slot) or guess for slot in wanted)
    blocks = ((row.cmd_info or b"").hex(), (row.hint or b"").hex())
    op = Opaque(row.cmd_cmd, types, reads, writes, *blocks, reason)
    results = dict(zip(wanted, scope.writer.apply(op, *inputs), strict=True))
    return [results.get(slot) for slot in range(len(row.outputs))]

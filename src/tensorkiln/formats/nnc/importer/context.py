"""One use of a command, and the table of what each command computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from tensorkiln.autodiff.cotangents import unbroadcast
from tensorkiln.errors import FormatError
from tensorkiln.formats.nnc.importer.scopes import Scope
from tensorkiln.formats.nnc.parameters import Hint, unpack_parameters
from tensorkiln.formats.nnc.rows import NO_TENSOR, ExecRow
from tensorkiln.graph import Shape, TensorType
from tensorkiln.operators import Term

Meaning: TypeAlias = Callable[["Call"], Term | Sequence[Term | None]]
Gradient: TypeAlias = Callable[["Call", int], Term]
Defined = TypeVar("Defined", bound=Meaning)

MEANINGS: dict[str, Meaning] = {}


class Call:
    """Inputs and outputs are counted by their slots. `call[name]` is a parameter."""

    def __init__(self, scope: Scope, row: ExecRow) -> None:
        self.scope, self.row = scope, row
        self.command = row.command.removesuffix("_BACKWARD")
        self.hint = Hint.unpack(row.hint or b"")

    def __getitem__(self, name: str) -> Any:
        return self._parameters[name]

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        return unpack_parameters(self.command, self.row.cmd_info or b"")

    def forward(self) -> Call | None:
        """This command, or the one that it is the gradient of, if that is still in the file."""
        if self.row.command == self.command:
            return self
        execs, id = self.scope.part.execs, self.row.pair_ref - 1
        if id in range(len(execs)) and not execs[id].is_dead and execs[id].command == self.command:
            return Call(self.scope, execs[id])
        return None

    def has(self, slot: int) -> bool:
        return slot < len(self.row.inputs) and self.row.inputs[slot] != NO_TENSOR

    def wants(self, slot: int) -> bool:
        return bool(self.scope.part.bases(self.row.outputs[slot : slot + 1]))

    def input(self, slot: int) -> Term:
        if not self.has(slot):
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
        return self.scope.declared(self.row.outputs[slot]) if self.wants(slot) else None

    def declared_input(self, slot: int) -> TensorType | None:
        ids = self.row.inputs[slot : slot + 1]
        return self.scope.declared(ids[0]) if self.scope.part.bases(ids) else None

    def output_type(self, slot: int, or_as_input: int = 0) -> TensorType:
        return self.declared(slot) or self.input(or_as_input).type

    def upstream(self, like: Term) -> Term:
        """A backward command's gradient of the result, where an empty slot stands for ones."""
        return self.input(0) if self.has(0) else like.coerce(1).expand(like.shape)


def command(*names: str) -> Callable[[Defined], Defined]:
    """Define what these commands give in their outputs."""

    def define(meaning: Defined) -> Defined:
        MEANINGS.update(dict.fromkeys(names, meaning))
        return meaning

    return define


def gradient(*names: str, results: int = 1) -> Callable[[Gradient], Gradient]:
    """Define the backward commands of these, as the gradient of the input in one slot.

    They read the gradients of the forward's `results`, its inputs, and then its results. What
    the function gives is summed over the axes that the input was broadcast along.
    """

    def define(derivative: Gradient) -> Gradient:
        def summed(call: Call, slot: int) -> Term:
            term, forward = derivative(call, slot), results + slot
            if not call.declared(slot) and not call.has(forward):
                return term
            wanted = call.output_type(slot, forward)
            return term if term.type.size == wanted.size else unbroadcast(term, wanted.shape)

        def meaning(call: Call) -> list[Term | None]:
            slots = range(len(call.row.outputs))
            return [summed(call, slot) if call.wants(slot) else None for slot in slots]

        command(*(f"{name}_BACKWARD" for name in names))(meaning)
        return derivative

    return define


def unit_axes(shape: Shape, rank: int) -> list[int]:
    """The axes along which a shape is broadcast, at this rank."""
    aligned = ((1,) * rank + shape)[len(shape) :]
    return [axis for axis, size in enumerate(aligned) if size == 1]


def zeros_for(call: Call, slot: int, forward: int) -> Term:
    """The gradient of labels, masks and indices."""
    type = call.output_type(slot, forward)
    return call.scope.writer.constant(0, type.dtype).expand(type.shape)


def as_rows(x: Term) -> Term:
    """NNC's losses and softmax see one row for each entry of the first axis."""
    return x.unsqueeze(0) if x.rank == 1 else x.merge_axes(1, x.rank)

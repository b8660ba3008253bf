"""Donated arguments of a traced function: the results that take their memory, and its runs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence

from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.driver.donation import StateUpdate, unfit_to_overwrite
from tensorkiln.driver.jit.arguments import is_plain_object
from tensorkiln.errors import Notice, out_of_memory
from tensorkiln.frontend.scopes import users_frame
from tensorkiln.graph import Graph, Value
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.indexing import Put
from tensorkiln.runtime.cancellation import Cancellation
from tensorkiln.tensor.dense import DenseTensor
from tensorkiln.tensor.devices import HOST
from tensorkiln.tensor.dtypes import Array

_MAX_DISTANCE = 8  # elementwise nodes between an argument and the result that updates it
_REMEDY = "pass other arrays, or refill these and say so with the function's `refilled` method"


def paired(graph: Graph, donated: Mapping[str, object]) -> tuple[tuple[str, str], ...]:
    """The aliases: for each donated input, the output of its type that is most like its update.

    Splices and scatters come first, then the nearest elementwise function of it, then any output.
    """
    from tensorkiln.passes.donation import spliced_from  # these import the compiler
    from tensorkiln.schedule.in_place import update_chain

    inputs = {value: number for number, value in enumerate(graph.inputs) if value.name in donated}
    likely = []
    for port, output in enumerate(graph.outputs):
        if (source := spliced_from(output)) in inputs:  # its length may be known only in a run
            likely.append((-len(graph), port, inputs[source]))
        start, updates = update_chain(output)
        for distance, source in [(-len(updates), start), *_elementwise_sources(output)]:
            if source in inputs and source.type == output.type:
                likely.append((distance, port, inputs[source]))
    outputs = dict(enumerate(graph.outputs))  # like `inputs`, those that have no partner yet
    pairs = {}
    for _, port, number in sorted(likely):
        if port in outputs and graph.inputs[number] in inputs:
            del outputs[port], inputs[graph.inputs[number]]
            pairs[port] = graph.inputs[number]
    for value in inputs:
        fitting = next((port for port in outputs if outputs[port].type == value.type), None)
        if fitting is not None:
            del outputs[fitting]
            pairs[fitting] = value
        elif value.type.rank:
            _report_unused(value.name, f"finds no result of its type, {value.type}")
    return tuple((graph.output_names[port], pairs[port].name) for port in sorted(pairs))


def _elementwise_sources(output: Value) -> Iterator[tuple[int, Value]]:
    level = {output}
    for distance in range(1, _MAX_DISTANCE + 1):
        nodes = (it.producer for it in level if it.producer)
        level = {x for it in nodes if isinstance(it.op, Elementwise | Put) for x in it.inputs}
        yield from ((distance, value) for value in level)


def report_unreachable(donated: Mapping[str, object]) -> None:
    """Of the leaves whose own memory a run never gets."""
    for name, leaf in donated.items():
        if isinstance(leaf, DenseTensor) and (
            leaf.device != HOST or leaf.memory_shape != leaf.shape
        ):
            _report_unused(name, "is packed, or on a device")
        elif is_plain_object(leaf):
            _report_unused(name, "is not an array, nor a tuple, list or dict of them")


def _report_unused(name: str, reason: str) -> None:
    message = f"the donated argument {name!r} {reason}, so it is not overwritten"
    warnings.warn(message, Notice, stacklevel=users_frame()[1])


class DonatingRunner:
    """Runs a trace that has aliases. It must not overwrite the arrays that it has `captured`."""

    def __init__(self, program: CompiledModel, captured: list[Array]) -> None:
        assert program.default is not None
        self._variant, self._captured = program.default, captured
        self._donated = [name for _, name in program.options.aliases]
        self._others = [*self._variant.signature.inputs.keys() - self._donated]

    def run(self, arrays: Sequence[Array], cancellation: Cancellation) -> list[Array]:
        """For inputs that have been checked, in the graph's order."""
        inputs = dict(zip(self._variant.signature.inputs, arrays, strict=True))
        with self.update_for(inputs, cancellation) as update:
            try:
                return [*self._variant.run(inputs, update, None, False, None).values()]
            except MemoryError as error:
                raise out_of_memory(error) from None

    def update_for(
        self,
        inputs: dict[str, Array],
        cancellation: Cancellation,
        leaves: Mapping[str, object] | None = None,
    ) -> StateUpdate:
        """The context for a run. In `inputs`, a copy replaces each array that must be spared."""
        given, state = inputs.copy(), {name: inputs[name] for name in self._donated}
        others = [*map(inputs.__getitem__, self._others), *self._captured]
        for name, reason in unfit_to_overwrite(state, others).items():
            _report_unused(name, reason)
            array = state.pop(name)
            inputs[name] = array.astype(array.dtype.newbyteorder("="), order="C")
        return StateUpdate(state, given, _REMEDY, cancellation, leaves)

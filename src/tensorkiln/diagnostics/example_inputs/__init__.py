"""Making up the inputs that a user has not given, so that the model runs on them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from tensorkiln.diagnostics.example_inputs.elements import made_up_array
from tensorkiln.diagnostics.example_inputs.shapes import FreeSizes
from tensorkiln.driver.inputs import normalised
from tensorkiln.errors import InputError, RunError, ShapeError
from tensorkiln.graph import Graph, TensorType
from tensorkiln.graph.interface import Interface
from tensorkiln.graph.printer import printable
from tensorkiln.runtime.text_format import format_inputs
from tensorkiln.tensor.dtypes import Array

MAX_ATTEMPTS = 32

Result = TypeVar("Result")


class Example(NamedTuple, Generic[Result]):
    """All the inputs, the names of those that were `made_up`, and what their run gave."""

    inputs: dict[str, Array]
    made_up: tuple[str, ...]
    result: Result

    @property
    def types(self) -> dict[str, str]:
        return {name: str(TensorType.of(array)) for name, array in self.inputs.items()}

    def describe(self) -> dict[str, str]:
        return format_inputs(self.types, self.made_up)


def run_on_example(
    interface: Interface,
    load: Callable[[], Graph],
    given: Mapping[str, object],
    sizes: Mapping[str, int] | None,
    run: Callable[[dict[str, Array]], Result],
) -> Example[Result]:
    """Tries one choice of free sizes after another. `load` is called if an input is missing."""
    arrays = _given_arrays(given, interface)
    free = FreeSizes(interface, arrays, {} if sizes is None else sizes)
    if not free.missing:
        return Example(arrays, (), run(arrays))
    graph, failures = load(), []
    for choice in itertools.islice(free.choices(graph), MAX_ATTEMPTS):
        shapes = {it.name: free.shape(it, choice) for it in free.missing}
        symbols = free.symbols(graph, choice)
        made = {it.name: made_up_array(it, shapes[it.name], graph, symbols) for it in free.missing}
        inputs = normalised(arrays | made, interface)
        try:
            return Example(inputs, tuple(made), run(inputs))
        except (InputError, RunError, ShapeError) as error:
            tried = ", ".join(f"{name}={size}" for name, size in choice.items()) or "no free size"
            hint = f"the inputs were made up, with {tried}; give the inputs, or other sizes"
            failures.append(type(error)(f"{error}\n  hint: {printable(hint)}"))
    raise failures[0]


def _given_arrays(given: Mapping[str, object], interface: Interface) -> dict[str, Array]:
    if not isinstance(given, Mapping):
        raise InputError(f"inputs must be a dict of arrays by name, not {type(given).__name__}")
    declared = (*interface.inputs, *interface.optional)
    if given.keys() - {it.name for it in declared}:
        normalised(dict.fromkeys(it.name for it in interface.inputs) | dict(given), interface)
    return normalised(given, Interface((), interface.outputs, optional=declared))

"""The `shapes` option: sizes that a model leaves free, fixed for one compile."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tensorkiln.driver.options import Shapes
from tensorkiln.errors import OptionError
from tensorkiln.graph import Graph, Symbol
from tensorkiln.graph.interface import (
    Assumptions,
    Declaration,
    Interface,
    Template,
    interface_of,
    is_size_name,
)
from tensorkiln.passes.validation import pin_sizes


def pin_shapes(graph: Graph, shapes: Shapes | None) -> tuple[Interface, Graph | None]:
    """The graph is used up. The new one is None if it must still be specialised on its inputs."""
    template, interface = Template.of(graph), interface_of(graph)
    if shapes is None:
        return interface, graph if template is None or template.complete else None
    interface = _pinned_interface(interface, shapes)
    if template is None:
        _pin_inputs(graph, interface)
        return interface, graph
    graph.dismantle()  # a new import may resolve ranks and branches that this one could not
    declared = {it.name: it.shape for it in interface.inputs if it.shape is not None}
    pinned = template.importer.import_with(Assumptions(shapes=declared))
    return interface, pinned if isinstance(pinned, Graph) else None


def _pinned_interface(interface: Interface, shapes: Shapes) -> Interface:
    """A named size is pinned in every input that has it, unless that input says otherwise."""
    names = [declared.name for declared in interface.inputs]
    for name in shapes.keys() - set(names):
        raise OptionError(
            f"shapes names {name!r}, but the inputs are {', '.join(map(repr, names))}"
        )
    inputs = [_pinned(it, shapes[it.name]) if it.name in shapes else it for it in interface.inputs]
    named = {
        old: new
        for before, after in zip(interface.inputs, inputs, strict=True)
        for old, new in zip(before.shape or (), after.shape or (), strict=False)
        if isinstance(old, str) and isinstance(new, int) and is_size_name(old)
    }

    def with_named_sizes(declared: Declaration) -> Declaration:
        if declared.shape is None:
            return declared
        shape = (
            named.get(size, size) if isinstance(size, str) else size for size in declared.shape
        )
        return dataclasses.replace(declared, shape=tuple(shape))

    return dataclasses.replace(interface, inputs=tuple(map(with_named_sizes, inputs)))


def _pinned(declared: Declaration, given: Sequence[int | None]) -> Declaration:
    if not declared.admits(given):
        role = f"the shape of {declared.name!r}"
        raise OptionError(f"{role} cannot be {list(given)}, as the model declares {declared}")
    pairs = zip(declared.shape or given, given, strict=True)
    return dataclasses.replace(declared, shape=tuple(a if b is None else b for a, b in pairs))


def _pin_inputs(graph: Graph, interface: Interface) -> None:
    """Give a graph that cannot be imported again the sizes that its interface has."""
    values: dict[Symbol, int] = {}
    for value, declared in zip(graph.inputs, interface.inputs, strict=True):
        for size, pinned in zip(value.shape, declared.shape or (), strict=True):
            if not isinstance(size, Symbol) or not isinstance(pinned, int):
                continue
            if values.setdefault(size, pinned) != pinned:
                raise OptionError(f"the size {size} cannot be both {values[size]} and {pinned}")
    pin_sizes(graph, values)

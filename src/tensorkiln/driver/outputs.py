"""The `outputs` option: other values of a graph in place of its own outputs."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.errors import OptionError, UnsupportedError
from tensorkiln.graph import Graph, Value
from tensorkiln.graph.interface import Template
from tensorkiln.passes.redundancy import remove_dead_code


def checked_names(names: object, option: str) -> Sequence[str] | None:
    if names is None:
        return None
    if not isinstance(names, list | tuple) or not all(isinstance(it, str) for it in names):
        raise OptionError(f"{option} must be a list of names, not {names!r}")
    return list(dict.fromkeys(names))


def with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    """The graph is changed. It keeps all its inputs."""
    if list(names) == graph.output_names:
        return graph
    if (template := Template.of(graph)) and not template.complete:
        raise UnsupportedError("this model's form depends on its inputs, so it keeps its outputs")
    named: dict[str, list[Value]] = {}
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        named.setdefault(value.name, []).append(value)
    named |= {name: [value] for name, value in zip(graph.output_names, graph.outputs, strict=True)}
    for name in names:
        if len(found := named.get(name, [])) != 1:
            known = ", ".join(map(repr, graph.output_names))
            count = len(found) or "no"
            raise OptionError(f"{count} values are named {name!r}; the model's outputs are {known}")
    graph.set_outputs([])
    for name in names:
        graph.add_output(name, *named[name])
    remove_dead_code(graph)
    return graph

"""Loading a graph with the options of `tk.load`: other outputs, and predicates for NNC's files."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tensorkiln.driver.options import checked_names
from tensorkiln.driver.sources import Source, StoreFile
from tensorkiln.errors import DTypeError, Error, OptionError, ShapeError, UnsupportedError
from tensorkiln.formats.nnc.importer.graphs import OriginalRows
from tensorkiln.formats.nnc.importer.predicates import Site, keys_of
from tensorkiln.formats.nnc.opaque import opaque_reasons
from tensorkiln.formats.nnc.store import read_store
from tensorkiln.frontend.tracing import call_on_terms
from tensorkiln.graph import Graph, Value
from tensorkiln.graph.interface import Template
from tensorkiln.operators import Writer
from tensorkiln.passes.redundancy import remove_dead_code

Predicates: TypeAlias = Mapping[Any, Callable[..., Any]]

_CONTROL_COMMANDS = ("WHILE", "CASE_OF")


def load_graph(
    source: Source, outputs: Sequence[str] | None, predicates: Predicates | None = None
) -> Graph:
    """A loop or branch that is left without a predicate has an opaque node in its place."""
    names, tracer = checked_names("outputs", outputs), _PredicateTracer(predicates)
    if names is not None and not names:
        raise OptionError("outputs must name at least one tensor")
    if isinstance(source, StoreFile):
        graph = read_store(source.file, names, tracer)
    else:
        graph = source.graph()
    original = OriginalRows.of(graph)
    tracer.refuse_unknown_keys(original)
    if names is not None and not original:  # NNC's importer has chosen them already
        _choose_outputs(graph, names)
    return graph


def _choose_outputs(graph: Graph, names: Sequence[str]) -> None:
    """The graph keeps all its inputs."""
    if list(names) == graph.output_names:
        return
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


class _PredicateTracer:
    """Traces the user's function for a loop or branch, when NNC's importer asks for it."""

    def __init__(self, predicates: Predicates | None) -> None:
        self._functions = {} if predicates is None else predicates
        is_mapping = isinstance(self._functions, Mapping)
        if not is_mapping or not all(map(callable, self._functions.values())):
            raise OptionError(f"predicates must be a dict of functions, not {predicates!r}")

    def __call__(self, site: Site) -> Graph | None:
        key = next((key for key in site.keys if key in self._functions), None)
        if key is None:
            return None
        try:
            return _traced(self._functions[key], site)
        except Error as error:
            raise error.at(f"the predicate {key!r}") from None

    def refuse_unknown_keys(self, original: OriginalRows | None) -> None:
        """A graph that is not from NNC's own tables takes no predicates at all."""
        parts = original.tables.graphs.values() if original else ()
        rows = [row for part in parts for row in part.execs if row.command in _CONTROL_COMMANDS]
        known = dict.fromkeys(key for row in rows if not row.is_dead for key in keys_of(row)[::-1])
        for key in self._functions:
            if key not in known:
                choices = ", ".join(map(repr, known)) or "none"
                raise OptionError(f"predicates names {key!r}, but the model takes {choices}")


def _traced(function: Callable[..., Any], site: Site) -> Graph:
    try:
        inspect.signature(function).bind(*site.arguments)
    except TypeError:
        takes = ", ".join(map(str, site.arguments)) or "nothing"
        raise OptionError(f"it must take {takes}") from None
    graph = Graph()
    writer = Writer(graph)
    arguments = [writer.input("", type.dtype, type.shape) for type in site.arguments]
    results = call_on_terms(function, arguments, writer)
    if [result.type.size for result in results] != [1]:
        raise ShapeError(f"it must give one element, not {[it.type for it in results]}")
    if site.row.command == "CASE_OF" and results[0].dtype.is_float:
        raise DTypeError(f"it must give the number of a branch, not a {results[0].dtype}")
    graph.add_output("", results[0].value)
    return graph


def require_predicates(graph: Graph) -> None:
    reasons = opaque_reasons(graph)
    lines = [f"{it}: {reasons[it]}" for it in reasons if it.operator in _CONTROL_COMMANDS]
    if lines:
        raise OptionError("\n  ".join(["NNC's files hold no predicates:", *lines]))

"""The `predicates` option: the functions that NNC's files lack for their loops and branches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tensorkiln.errors import DTypeError, Error, OptionError, ShapeError
from tensorkiln.formats.nnc.importer.graphs import OriginalRows
from tensorkiln.formats.nnc.importer.predicates import Site, keys_of
from tensorkiln.formats.nnc.opaque import opaque_reasons
from tensorkiln.frontend.tracing import call_on_terms
from tensorkiln.graph import Graph
from tensorkiln.operators import Writer

Predicates: TypeAlias = Mapping[Any, Callable[..., Any]]

_DECIDING_COMMANDS = ("WHILE", "CASE_OF")


class Tracing:
    """Gives the graph of the function that is listed for a loop or branch."""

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

    def refuse_strangers(self, original: OriginalRows | None) -> None:
        """Of a graph that is not from NNC's rows, every predicate is one."""
        parts = original.tables.graphs.values() if original else ()
        rows = [row for part in parts for row in part.execs if row.command in _DECIDING_COMMANDS]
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
    lines = [f"{it}: {reasons[it]}" for it in reasons if it.operator in _DECIDING_COMMANDS]
    if lines:
        raise OptionError("\n  ".join(["NNC's files hold no predicates:", *lines]))

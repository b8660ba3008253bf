"""From a whole file's rows to a graph, which keeps them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.errors import FormatError, OptionError
from tensorkiln.formats.nnc.importer import commands  # noqa: F401, as it lists their meanings
from tensorkiln.formats.nnc.importer.execution import execute
from tensorkiln.formats.nnc.importer.names import labels
from tensorkiln.formats.nnc.importer.predicates import PredicateFinder, Site
from tensorkiln.formats.nnc.importer.scopes import File, Frame, Scope
from tensorkiln.formats.nnc.rows import Address, Tables
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Interface, Unneeded
from tensorkiln.passes.redundancy import remove_dead_code


@dataclass(frozen=True)
class OriginalRows:
    """Metadata: the rows that a graph was read from, and what completes them.

    Single-assignment form has no ids, maps or written aliases, so a graph is saved as these rows
    for as long as it has this `revision` and these names of `inputs`. `outputs` are the ids of
    its outputs' tensors.
    """

    tables: Tables
    inputs: Sequence[str]
    outputs: tuple[int, ...]
    predicates: Mapping[Address, Graph]
    revision: int

    @staticmethod
    def of(graph: Graph) -> OriginalRows | None:
        original = graph.meta.get(OriginalRows)
        if original is None or original.revision != graph.revision:
            return None
        return original if original.inputs == [x.name for x in graph.inputs] else None


def import_tables(
    tables: Tables,
    outputs: Mapping[str, int] | None,
    predicate_at: PredicateFinder,
) -> Graph:
    """Without `outputs`, they are the results that nothing reads."""
    predicates: dict[Address, Graph | None] = {}

    def once_each(site: Site) -> Graph | None:
        address = (site.row.graph, site.row.id)
        if address not in predicates:
            predicates[address] = predicate_at(site)
        return predicates[address]

    file = File(tables, once_each)
    graph, part = file.graph, tables.graphs[0]
    scope = Scope(file, part, Frame(graph))
    if not scope.order and outputs is None:
        raise FormatError(f"{part.row}: no command lies on a path from a source to a destination")
    read = {id for row in scope.order for id in part.bases(row.inputs)}
    execute(scope, scope.order)
    if outputs is None:
        unread = _in_order_of_binds(tables, [(0, id) for id in scope.written - read])
        outputs = {name: id for name, (_, id) in _labelled(tables, unread).items()}
    if not outputs:
        raise FormatError("every result is read by a command, so choose some with outputs=")
    for name, id in outputs.items():
        _require_value(scope, id, read)
        graph.add_output(name, scope.read(id).value)
    for id in read - scope.written:
        scope.read(id)  # some commands list an input that they never look at
    for nested in reversed(graph.walk()):
        remove_dead_code(nested)
    _settle_inputs(file)
    given = {address: function for address, function in predicates.items() if function}
    inputs = [x.name for x in graph.inputs]
    graph.meta.set(OriginalRows(tables, inputs, tuple(outputs.values()), given, graph.revision))
    return graph


def _settle_inputs(file: File) -> None:
    graph = file.graph
    addresses = _in_order_of_binds(file.tables, file.inputs)
    for name, address in _labelled(file.tables, addresses).items():
        file.inputs[address].name = name
    graph.inputs = [file.inputs[address] for address in addresses]
    declared = zip(graph.inputs, Interface.of(graph).inputs, strict=True)
    graph.meta.set(Unneeded(tuple(it for value, it in declared if not value.uses)))
    graph.inputs = [value for value in graph.inputs if value.uses]


def _require_value(scope: Scope, id: int, read: set[int]) -> None:
    if id not in range(len(scope.part.tensors)):
        raise FormatError(f"an output is tensor {id}, which is out of range")
    row = scope.part.tensors[id]
    is_stored = (0, row.base) in scope.file.binds or (0, row.base) in scope.file.fills
    if row.base not in scope.written and row.base not in read and not is_stored:
        raise OptionError(f"{row} cannot be an output, as no command that runs writes it")


def _in_order_of_binds(tables: Tables, addresses: Collection[Address]) -> list[Address]:
    """ccv's callers know tensors by their places among the binds. The others follow by id."""
    places = {(bind.graph, bind.id): place for place, bind in enumerate(tables.binds)}
    return sorted(addresses, key=lambda address: (places.get(address, len(places)), address))


def _labelled(tables: Tables, addresses: list[Address]) -> dict[str, Address]:
    rows = [tables.graphs[number].tensors[id] for number, id in addresses]
    return dict(zip(labels(rows), addresses, strict=True))

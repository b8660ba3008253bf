"""Importing a whole file: its commands, and the choice and naming of inputs and outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.errors import FormatError, OptionError
from tensorkiln.formats.nnc.database import as_text
from tensorkiln.formats.nnc.importer import commands  # noqa: F401, since it registers them
from tensorkiln.formats.nnc.importer.context import convert_commands
from tensorkiln.formats.nnc.importer.predicates import PredicateFinder, Site
from tensorkiln.formats.nnc.importer.scopes import Frame, ImportState, Scope
from tensorkiln.formats.nnc.rows import Address, Tables, TensorRow
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Interface, Unneeded
from tensorkiln.passes.redundancy import remove_dead_code

_MAX_LISTED_NAMES = 60


@dataclass(frozen=True)
class OriginalRows:
    """Metadata: the rows that a graph was imported from, with its outputs' ids and its predicates.

    SSA form loses ids, gradient maps and writes through aliases. So a graph is saved as these rows
    while its `revision` and the names of its `inputs` are unchanged.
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
    tables: Tables, outputs: Mapping[str, int] | None, predicate_at: PredicateFinder
) -> Graph:
    """Without `outputs`, they are the results that nothing reads."""
    predicates: dict[Address, Graph | None] = {}

    def cached_predicate(site: Site) -> Graph | None:
        address = (site.row.graph, site.row.id)
        if address not in predicates:
            predicates[address] = predicate_at(site)
        return predicates[address]

    file = ImportState(tables, cached_predicate)
    graph, nnc_graph = file.graph, tables.graphs[0]
    scope = Scope(file, nnc_graph, Frame(graph))
    if not scope.order and outputs is None:
        raise FormatError(
            f"{nnc_graph.row}: no command lies on a path from a source to a destination"
        )
    read = {id for row in scope.order for id in nnc_graph.bases(row.inputs)}
    convert_commands(scope, scope.order)
    if outputs is None:
        unread = _in_order_of_binds(tables, [(0, id) for id in scope.written - read])
        outputs = {name: id for name, (_, id) in _by_name(tables, unread).items()}
    if not outputs:
        raise FormatError("every result is read by a command, so choose some with outputs=")
    for name, id in outputs.items():
        _require_value(scope, id, read)
        graph.add_output(name, scope.read(id).value)
    for id in read - scope.written:
        scope.read(id)  # some commands list an input that they never look at
    for nested in reversed(graph.walk()):
        remove_dead_code(nested)
    _name_and_order_inputs(file)
    given = {address: function for address, function in predicates.items() if function}
    inputs = [x.name for x in graph.inputs]
    graph.meta.set(OriginalRows(tables, inputs, tuple(outputs.values()), given, graph.revision))
    return graph


def _name_and_order_inputs(file: ImportState) -> None:
    graph = file.graph
    addresses = _in_order_of_binds(file.tables, file.inputs)
    for name, address in _by_name(file.tables, addresses).items():
        file.inputs[address].name = name
    graph.inputs = [file.inputs[address] for address in addresses]
    declared = zip(graph.inputs, Interface.of(graph).inputs, strict=True)
    graph.meta.set(Unneeded(tuple(it for value, it in declared if not value.uses)))
    graph.inputs = [value for value in graph.inputs if value.uses]


def _require_value(scope: Scope, id: int, read: set[int]) -> None:
    if id not in range(len(scope.nnc_graph.tensors)):
        raise FormatError(f"an output is tensor {id}, which is out of range")
    row = scope.nnc_graph.tensors[id]
    is_stored = (0, row.base) in scope.file.binds or (0, row.base) in scope.file.fills
    if row.base not in scope.written and row.base not in read and not is_stored:
        raise OptionError(f"{row} cannot be an output, as no command that runs writes it")


def _in_order_of_binds(tables: Tables, addresses: Collection[Address]) -> list[Address]:
    """ccv's callers know tensors by their places among the binds. The others follow by id."""
    places = {(bind.graph, bind.id): place for place, bind in enumerate(tables.binds)}
    return sorted(addresses, key=lambda address: (places.get(address, len(places)), address))


def _by_name(tables: Tables, addresses: list[Address]) -> dict[str, Address]:
    rows = [tables.graphs[number].tensors[id] for number, id in addresses]
    return dict(zip(_unique_names(rows), addresses, strict=True))


def _unique_names(rows: Sequence[TensorRow]) -> list[str]:
    """NNC's names are optional and may repeat. Those tensors get a name that ends with their id."""
    names = [as_text(row.name) for row in rows]
    counts = Counter(names)
    chosen = []
    for row, name in zip(rows, names, strict=True):
        if not name or counts[name] > 1:
            name = _name_with_id(row)
            while counts[name]:
                name += "_"
            counts[name] += 1
        chosen.append(name)
    return chosen


def _name_with_id(row: TensorRow) -> str:
    return f"{as_text(row.name) or 'tensor'}_{row.id}"


def find_tensors(names: Iterable[str], rows: Iterable[TensorRow]) -> dict[str, int]:
    """The id for each name. `name_7` and `tensor_7` also work, unless a tensor has that name."""
    live = [row for row in rows if not row.is_dead]
    named: dict[str, list[TensorRow]] = {}
    for row in live:
        if row.name:
            named.setdefault(as_text(row.name), []).append(row)
    for row in live:
        for name in _name_with_id(row), f"tensor_{row.id}":
            named.setdefault(name, [row])
    ids = {}
    for name in names:
        if name not in named:
            raise OptionError(
                f"there is no tensor {name!r}; there are {_listed(_unique_names(live))}"
            )
        if len(named[name]) > 1:
            choices = _listed(list(map(_name_with_id, named[name])))
            raise OptionError(f"several tensors are named {name!r}; ask for one of {choices}")
        ids[name] = named[name][0].id
    return ids


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
    return (
        f"{shown}, and {len(names) - _MAX_LISTED_NAMES} more"
        if names[_MAX_LISTED_NAMES:]
        else shown
    )

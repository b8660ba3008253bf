"""The symbol table that turns NNC's mutable tensors into SSA values, and the order of commands."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from tensorkiln.errors import DTypeError, FormatError, ShapeError
from tensorkiln.formats.nnc import rows
from tensorkiln.formats.nnc.codes import NHWC, stored_type
from tensorkiln.formats.nnc.database import as_text
from tensorkiln.formats.nnc.importer.aliases import Contents, View, read_through, write_through
from tensorkiln.formats.nnc.importer.predicates import PredicateFinder
from tensorkiln.formats.nnc.rows import Address, BindRow, ExecRow, SymbolicGraph, Tables, TensorRow
from tensorkiln.formats.readers import errors_at
from tensorkiln.graph import Graph, Origin, TensorType, Value
from tensorkiln.operators import Term, Writer


@dataclass
class ImportState:
    """What all the scopes of one import share."""

    tables: Tables
    predicate_at: PredicateFinder
    graph: Graph = field(default_factory=Graph)
    inputs: dict[Address, Value] = field(default_factory=dict)
    visits: Counter[int] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        graphs = self.tables.graphs.values()
        self._parents = {child: it for it in graphs for child in it.row.sub_graphs}
        self.binds: dict[Address, list[BindRow]] = {}
        self.fills: dict[Address, int] = {}
        for bind in self.tables.binds:
            if bind.data is not None:
                self.binds.setdefault(self._outermost(self.row_of(bind)), []).append(bind)
        for row in (row for nnc_graph in graphs for row in nnc_graph.tensors if not row.is_dead):
            if row.flags & (rows.STARTS_AS_ZEROS | rows.STARTS_AS_ONES):
                self.fills[self._outermost(row)] = 0 if row.flags & rows.STARTS_AS_ZEROS else 1

    def row_of(self, bind: BindRow) -> TensorRow:
        return self.tables.graphs[bind.graph].tensors[bind.id]

    def _outermost(self, row: TensorRow) -> Address:
        """Follow aliases and links to parent graphs, to the symbol that owns the elements."""
        while not row.is_dead:
            row = self.tables.graphs[row.graph].tensors[row.base]
            if row.is_dead or not row.p_ref:
                break
            row = self._parents[row.graph].tensors[row.p_ref - 1]
        return row.graph, row.id


class Frame:
    """A graph under construction. A nested one captures outer values as inputs."""

    def __init__(self, graph: Graph, outer: Frame | None = None) -> None:
        self.graph, self.outer = graph, outer
        self.captured: dict[Value, Value] = {}

    def capture(self, term: Term) -> Value:
        """A term of this graph or of one around it, as a value of this one."""
        if term.writer.graph is self.graph or self.outer is None:
            return term.value
        if term.value.is_constant:
            return Value(term.type, term.value.name, term.value.known)
        return self.parameter_for(self.outer.capture(term))

    def parameter_for(self, outer: Value) -> Value:
        if outer not in self.captured:
            self.captured[outer] = self.graph.add_input("", outer.type)
        return self.captured[outer]


class Scope:
    """The tensors' values during one conversion of an NNC graph. Nodes are added to `frame`."""

    def __init__(
        self, file: ImportState, nnc_graph: SymbolicGraph, frame: Frame, parent: Scope | None = None
    ) -> None:
        self.file, self.nnc_graph, self.frame, self.parent = file, nnc_graph, frame, parent
        self.order = execution_order(nnc_graph)
        self.written = set(self.written_by(self.order))
        self.origin: Origin | None = None
        self.current: ExecRow | None = None
        self.counter: Term | None = None
        self.formats: dict[int, int] = {}  # of the tensors that declare none
        self.untyped: set[int] = set()  # results of opaque commands, whose types are guesses
        self._contents: dict[int, Contents] = {}

    @property
    def writer(self) -> Writer:
        return Writer(self.frame.graph, origin=self.origin)

    def written_by(self, order: Iterable[ExecRow]) -> list[int]:
        return list(dict.fromkeys(id for row in order for id in self.nnc_graph.bases(row.outputs)))

    def local(self, term: Term) -> Term:
        return self.writer.term(self.frame.capture(term))

    def declared(self, id: int) -> TensorType | None:
        """A shared tensor that has no type of its own has the parent's."""
        row = self.nnc_graph.tensors[id]
        if row.is_auto:
            return self.parent.declared(row.p_ref - 1) if self.parent and row.p_ref else None
        with errors_at(row):
            return stored_type(row.datatype, row.dim)

    def format_of(self, id: int) -> int:
        if id < 0:
            return NHWC
        row = self.nnc_graph.tensors[id]
        if id in self.formats and not self.declared(id):
            return self.formats[id]
        if row.is_auto and row.p_ref and self.parent:
            return self.parent.format_of(row.p_ref - 1)
        return row.format or NHWC

    def read(self, id: int) -> Term:
        if id < 0:
            return self._counter(rows.counter_level(id))
        row = self._live(id)
        if row.base not in self._contents:
            self._contents[row.base] = Contents(self._initial(self._live(row.base)))
        contents = self._contents[row.base]
        view = self._view(row, contents.whole) if row.alias_ref else None
        if view and (written := contents.recently_written(view)):
            return self.local(written)
        whole = self.local(contents.whole)
        if contents.writes:
            whole = write_through(whole, contents.writes)
            self._contents[row.base] = Contents(whole)
        return read_through(whole, view) if view else whole

    def write(self, id: int, term: Term) -> None:
        """The term is reshaped to the tensor's declared shape, if it has one."""
        row = self._live(id)
        term = self._conform(row, self.local(term))
        if not row.alias_ref:
            term.value.name = term.value.name or as_text(row.name)
            self._contents[id] = Contents(term)
            return
        if row.base not in self._contents:
            self._contents[row.base] = Contents(self.prior_contents(row.base))
        contents = self._contents[row.base]
        contents.writes.append((self._view(row, contents.whole), term))

    def prior_contents(self, id: int, type: TensorType | None = None) -> Term:
        """What a tensor holds where no command has written it."""
        row = self._live(id)
        if id in self._contents or row.alias_ref:
            return self.read(id)
        if row.p_ref and self.parent:
            outer = self.parent.prior_contents(row.p_ref - 1, self.declared(id) or type)
            return self._conform(row, self.local(outer))
        return self._stored(row) or self._filled(row, 0, type)

    def _initial(self, row: TensorRow) -> Term:
        if row.p_ref and self.parent:
            return self._conform(row, self.local(self.parent.read(row.p_ref - 1)))
        if stored := self._stored(row):
            return stored
        updated_in_place = self.nnc_graph.bases(self.current.outputs) if self.current else []
        if row.id in self.written and row.id not in updated_in_place:
            raise FormatError(f"{row} is read before the command that writes it has run")
        inputs, address = self.file.inputs, (row.graph, row.id)
        if address not in inputs:
            inputs[address] = self.file.graph.add_input("", self._type_of(row))
        return Writer(self.file.graph).term(inputs[address])

    def _stored(self, row: TensorRow) -> Term | None:
        """A tensor's initial value from its fill flag and its binds, if it has any."""
        fill = self.file.fills.get((row.graph, row.id))
        term = None if fill is None else self._filled(row, fill)
        for bind in self.file.binds.get((row.graph, row.id), ()):
            assert bind.data is not None
            bound = self.file.row_of(bind)
            data = self.writer.term(Value.constant(bind.data, as_text(bound.name)))
            if bound.alias_ref:
                base = term or self._filled(row, 0)
                view = self._view(bound, base)
                term = write_through(base, [(view, data.reshape(view.shape))])
            else:
                term = self._conform(row, data)
        return term

    def _filled(self, row: TensorRow, fill: int, type: TensorType | None = None) -> Term:
        type = type if type and row.is_auto else self._type_of(row)
        return self.writer.constant(fill, type.dtype).expand(type.shape)

    def _type_of(self, row: TensorRow) -> TensorType:
        if (type := self.declared(row.id)) is None:
            raise FormatError(f"{row} has no shape, and no command gives it one")
        return type

    def _conform(self, row: TensorRow, term: Term) -> Term:
        declared = self.declared(row.id) or term.type
        message = f"{row} is {declared}, but is given {term.type}"
        if declared.dtype is not term.dtype:
            raise DTypeError(message)
        if declared.size != term.type.size:
            raise ShapeError(message)
        return term.reshape(declared.shape)

    def _view(self, alias: TensorRow, base: Term) -> View:
        if alias.is_auto or stored_type(alias.datatype, alias.dim).dtype is not base.dtype:
            raise FormatError(f"{alias}: an alias must have a shape, and its base's element type")
        return View.of(alias, base)

    def _counter(self, level: int | None) -> Term:
        scope: Scope | None = self
        for _ in range(min(level or 0, len(self.file.tables.graphs))):
            scope = scope and scope.parent
        if level is None or scope is None or scope.counter is None:
            raise FormatError("it reads an empty slot, or the counter of a loop that is not there")
        return self.local(scope.counter)

    def _live(self, id: int) -> TensorRow:
        if (row := self.nnc_graph.tensors[id]).is_dead:
            raise FormatError(f"{row} is used, but is marked as dead")
        return row


def execution_order(nnc_graph: SymbolicGraph, stops: Iterable[int] = ()) -> list[ExecRow]:
    """The commands on a path from a source to one of the `stops`, or else to a destination."""
    live = {row.id: row for row in nnc_graph.execs if not row.is_dead}
    following = {id: [it for it in row.outgoings if it in live] for id, row in live.items()}
    preceding: dict[int, list[int]] = {id: [] for id in live}
    for id, others in following.items():
        for other in others:
            preceding[other].append(id)
    on_path = _reached(nnc_graph.row.sources or live, following)
    on_path &= _reached(stops or nnc_graph.row.destinations or live, preceding)
    rows = [row for id, row in live.items() if id in on_path]
    sorter = TopologicalSorter({row.id: preceding[row.id] for row in rows})
    for reader, writer in _dependencies(nnc_graph, rows):
        sorter.add(reader, writer)
    try:
        return [live[id] for id in sorter.static_order() if id in on_path]
    except CycleError as error:
        cycle = error.args[1]
        raise FormatError(f"{live[cycle[0]]}: the commands {cycle} form a cycle") from None


def _reached(starts: Iterable[int], edges: Mapping[int, list[int]]) -> set[int]:
    pending = [id for id in starts if id in edges]
    seen = set(pending)
    while pending:
        new = set(edges[pending.pop()]) - seen
        seen |= new
        pending += new
    return seen


def _dependencies(nnc_graph: SymbolicGraph, rows: list[ExecRow]) -> Iterable[tuple[int, int]]:
    """(reader, writer) pairs, which `outgoings` may lack. Two aliases count as disjoint."""
    writers: dict[int, list[int]] = defaultdict(list)
    writers_of_parts: dict[int, list[int]] = defaultdict(list)
    for row in rows:
        for id in (id for id in row.outputs if id >= 0):
            writers[id].append(row.id)
            if nnc_graph.tensors[id].alias_ref:
                writers_of_parts[nnc_graph.tensors[id].base].append(row.id)
    for row in rows:
        for id in (id for id in row.inputs if id >= 0):
            tensor = nnc_graph.tensors[id]
            others = writers[tensor.base] if tensor.alias_ref else writers_of_parts[id]
            yield from ((row.id, it) for it in (*writers[id], *others) if it != row.id)

"""The value that each of a graph's tensors has, as its commands are gone through."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from tensorkiln.errors import DTypeError, FormatError, ShapeError
from tensorkiln.formats.nnc import rows
from tensorkiln.formats.nnc.codes import NHWC, stored_type
from tensorkiln.formats.nnc.database import as_text
from tensorkiln.formats.nnc.importer.aliases import Contents, View, read_through, write_through
from tensorkiln.formats.nnc.importer.predicates import PredicateFinder
from tensorkiln.formats.nnc.importer.topological_sort import running_order
from tensorkiln.formats.nnc.rows import Address, BindRow, ExecRow, SymbolicGraph, Tables, TensorRow
from tensorkiln.formats.readers import errors_at
from tensorkiln.graph import Graph, Origin, TensorType, Value
from tensorkiln.operators import Term, Writer


@dataclass
class File:
    """What all the scopes of one import share."""

    tables: Tables
    predicate_at: PredicateFinder
    graph: Graph = field(default_factory=Graph)
    inputs: dict[Address, Value] = field(default_factory=dict)
    visits: Counter[int] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        parts = self.tables.graphs.values()
        self._parents = {child: part for part in parts for child in part.row.sub_graphs}
        self.binds: dict[Address, list[BindRow]] = {}
        self.fills: dict[Address, int] = {}
        for bind in self.tables.binds:
            if bind.data is not None:
                self.binds.setdefault(self._home(self.row_of(bind)), []).append(bind)
        for row in (row for part in parts for row in part.tensors if not row.is_dead):
            if row.flags & (rows.STARTS_AS_ZEROS | rows.STARTS_AS_ONES):
                self.fills[self._home(row)] = 0 if row.flags & rows.STARTS_AS_ZEROS else 1

    def row_of(self, bind: BindRow) -> TensorRow:
        return self.tables.graphs[bind.graph].tensors[bind.id]

    def _home(self, row: TensorRow) -> Address:
        """The outermost of the rows that stand for one tensor's elements."""
        while not row.is_dead:
            row = self.tables.graphs[row.graph].tensors[row.base]
            if row.is_dead or not row.p_ref:
                break
            row = self._parents[row.graph].tensors[row.p_ref - 1]
        return row.graph, row.id


class Frame:
    """A graph that is being built. A nested one takes what it needs of the outer as inputs."""

    def __init__(self, graph: Graph, outer: Frame | None = None) -> None:
        self.graph, self.outer = graph, outer
        self.captured: dict[Value, Value] = {}

    def reach(self, term: Term) -> Value:
        """A term of this graph or of one around it, as a value of this one."""
        if term.writer.graph is self.graph or self.outer is None:
            return term.value
        if term.value.is_constant:
            return Value(term.type, term.value.name, term.value.known)
        return self.parameter_for(self.outer.reach(term))

    def parameter_for(self, outer: Value) -> Value:
        if outer not in self.captured:
            self.captured[outer] = self.graph.add_input("", outer.type)
        return self.captured[outer]


class Scope:
    """One visit to a graph of the file, whose nodes go into a frame."""

    def __init__(
        self, file: File, part: SymbolicGraph, frame: Frame, parent: Scope | None = None
    ) -> None:
        self.file, self.part, self.frame, self.parent = file, part, frame, parent
        self.order = running_order(part)
        self.written = set(self.written_by(self.order))
        self.origin: Origin | None = None
        self.running: ExecRow | None = None
        self.counter: Term | None = None
        self.formats: dict[int, int] = {}  # of the tensors that declare none
        self.guessed: set[int] = set()  # those whose types only an opaque command knows
        self._contents: dict[int, Contents] = {}

    @property
    def writer(self) -> Writer:
        return Writer(self.frame.graph, origin=self.origin)

    def written_by(self, order: Iterable[ExecRow]) -> list[int]:
        return list(dict.fromkeys(id for row in order for id in self.part.bases(row.outputs)))

    def local(self, term: Term) -> Term:
        return self.writer.term(self.frame.reach(term))

    def declared(self, id: int) -> TensorType | None:
        """A shared tensor that has no type of its own has the parent's."""
        row = self.part.tensors[id]
        if row.is_auto:
            return self.parent.declared(row.p_ref - 1) if self.parent and row.p_ref else None
        with errors_at(row):
            return stored_type(row.datatype, row.dim)

    def format_of(self, id: int) -> int:
        if id < 0:
            return NHWC
        row = self.part.tensors[id]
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
        if view and (part := contents.recently_written(view)):
            return self.local(part)
        whole = self.local(contents.whole)
        if contents.writes:
            whole = write_through(whole, contents.writes)
            self._contents[row.base] = Contents(whole)
        return read_through(whole, view) if view else whole

    def write(self, id: int, term: Term) -> None:
        """A declared shape wins over the term's own."""
        row = self._live(id)
        term = self._fitted(row, self.local(term))
        if not row.alias_ref:
            term.value.name = term.value.name or as_text(row.name)
            self._contents[id] = Contents(term)
            return
        if row.base not in self._contents:
            self._contents[row.base] = Contents(self.background(row.base))
        contents = self._contents[row.base]
        contents.writes.append((self._view(row, contents.whole), term))

    def background(self, id: int, type: TensorType | None = None) -> Term:
        """What a tensor holds where no command has written it."""
        row = self._live(id)
        if id in self._contents or row.alias_ref:
            return self.read(id)
        if row.p_ref and self.parent:
            outer = self.parent.background(row.p_ref - 1, self.declared(id) or type)
            return self._fitted(row, self.local(outer))
        return self._stored(row) or self._filled(row, 0, type)

    def _initial(self, row: TensorRow) -> Term:
        if row.p_ref and self.parent:
            return self._fitted(row, self.local(self.parent.read(row.p_ref - 1)))
        if stored := self._stored(row):
            return stored
        updated_in_place = self.part.bases(self.running.outputs) if self.running else []
        if row.id in self.written and row.id not in updated_in_place:
            raise FormatError(f"{row} is read before the command that writes it has run")
        inputs, address = self.file.inputs, (row.graph, row.id)
        if address not in inputs:
            inputs[address] = self.file.graph.add_input("", self._type_of(row))
        return Writer(self.file.graph).term(inputs[address])

    def _stored(self, row: TensorRow) -> Term | None:
        """The elements that the file gives a tensor."""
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
                term = self._fitted(row, data)
        return term

    def _filled(self, row: TensorRow, fill: int, type: TensorType | None = None) -> Term:
        type = type if type and row.is_auto else self._type_of(row)
        return self.writer.constant(fill, type.dtype).expand(type.shape)

    def _type_of(self, row: TensorRow) -> TensorType:
        if (type := self.declared(row.id)) is None:
            raise FormatError(f"{row} has no shape, and no command gives it one")
        return type

    def _fitted(self, row: TensorRow, term: Term) -> Term:
        declared = self.declared(row.id) or term.type
        complaint = f"{row} is {declared}, but is given {term.type}"
        if declared.dtype is not term.dtype:
            raise DTypeError(complaint)
        if declared.size != term.type.size:
            raise ShapeError(complaint)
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
        if (row := self.part.tensors[id]).is_dead:
            raise FormatError(f"{row} is used, but is marked as dead")
        return row

"""Building rows that ccv accepts: dense ids, linked sub-graphs and explicit dependencies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorkiln.formats.nnc import blobs, codes
from tensorkiln.formats.nnc.codes import COMMANDS, DATATYPES, NHWC, padded
from tensorkiln.formats.nnc.opaque import ANY_FORMAT
from tensorkiln.formats.nnc.parameters import Hint, pack_parameters
from tensorkiln.formats.nnc.rows import (
    BindRow,
    ExecRow,
    GraphRow,
    Ints,
    Name,
    SymbolicGraph,
    Tables,
    TensorRow,
    short_name,
)
from tensorkiln.graph import Origin, TensorType, Value, sizes
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.strided_views import dense_strides

_EMPTY_INFO, _NO_HINT = pack_parameters("NOOP"), Hint().pack()


class TensorSymbol(NamedTuple):
    """A tensor symbol that is not an alias."""

    builder: GraphBuilder
    id: int


class Constant(NamedTuple):
    """It gets a tensor symbol only when a command reads it."""

    array: Array
    name: str = ""


class TensorRef(NamedTuple):
    """A value of the exported graph. Its shape may differ from that of its storage."""

    type: TensorType
    storage: TensorSymbol | Constant

    @staticmethod
    def constant(array: Array, name: str = "") -> TensorRef:
        return TensorRef(TensorType.of(array), Constant(array, name))


class TensorRefs(dict[Value, TensorRef]):
    """The reference for each value of one graph. Those of constants are made on demand."""

    def __missing__(self, value: Value) -> TensorRef:
        assert value.array is not None
        return self.setdefault(value, TensorRef.constant(value.array, value.name))

    def of(self, values: Iterable[Value]) -> list[TensorRef]:
        return [self[value] for value in values]


class FileBuilder:
    """Builds all the tables. `unsupported` has the reason for each node that ccv cannot run."""

    def __init__(self) -> None:
        self.builders: list[GraphBuilder] = []
        self.binds: list[BindRow] = []
        self.unsupported: dict[Origin, str] = {}
        self.reserved: set[Name | None] = set()  # the names of inputs and outputs
        self._constants: dict[int, tuple[Array, TensorSymbol]] = {}
        self.root = GraphBuilder(self)

    def bind(self, id: int, data: Array | None = None) -> BindRow:
        row = self.root.tensors[id]
        return BindRow(id, 0, row.type, row.format, row.datatype, row.dim, data)

    def constant_symbol(self, constant: Constant, format: int) -> TensorSymbol:
        """Constants live in the root, so that those of several sub-graphs are stored once."""
        array, type = constant.array, TensorType.of(constant.array)
        if id(array) not in self._constants:
            symbol = TensorSymbol(self.root, self.root.declare(type, constant.name, format))
            self._constants[id(array)] = (array, symbol)
            if array.nbytes > blobs.MAX_BLOB_BYTES:
                self.unsupported[Origin("constant", constant.name)] = "it is too large for a blob"
            elif not codes.why_unsupported(type):
                self.binds.append(self.bind(symbol.id, array))
        return self._constants[id(array)][1]

    def tables(self) -> Tables:
        return Tables({builder.number: builder.finish() for builder in self.builders}, self.binds)


class GraphBuilder:
    """Builds one symbolic graph. `shared` maps the parent's tensor ids to ids in this graph."""

    def __init__(self, file: FileBuilder, parent: GraphBuilder | None = None) -> None:
        self.file, self.parent, self.number = file, parent, len(file.builders)
        self.row = GraphRow(self.number)
        self.tensors: list[TensorRow] = []
        self.execs: list[ExecRow] = []
        self.shared: dict[int, int] = {}
        self._aliases: dict[TensorRow, int] = {}
        self._writers: dict[int, list[int]] = defaultdict(list)
        self._outgoings: dict[int, list[int]] = defaultdict(list)
        file.builders.append(self)
        if parent:
            parent.row = parent.row._replace(sub_graphs=(*parent.row.sub_graphs, self.number))
            self.row = self.row._replace(p=parent.number, p_idx=len(parent.row.sub_graphs))

    def declare(self, type: TensorType, name: str = "", format: int = NHWC) -> int:
        """Add a tensor symbol. If NNC cannot represent the type, the symbol is left untyped."""
        short = short_name(name)
        row = TensorRow(len(self.tensors), self.number, name=short, type=0, format=0)
        if not codes.why_unsupported(type):
            row = row._replace(
                type=codes.CPU_MEMORY,
                format=format or NHWC,
                datatype=DATATYPES[type.dtype],
                dim=dims_of(type),
            )
        self.tensors.append(row._replace(name=None) if short in self.file.reserved else row)
        return row.id

    def ref(self, id: int, type: TensorType) -> TensorRef:
        return TensorRef(type, TensorSymbol(self, id))

    def refs(self, ids: Iterable[int], values: Iterable[Value]) -> list[TensorRef]:
        return [self.ref(id, value.type) for id, value in zip(ids, values, strict=True)]

    def edit(self, id: int, **columns: Any) -> None:
        self.tensors[id] = self.tensors[id]._replace(**columns)

    def base(self, ref: TensorRef, format: int = ANY_FORMAT) -> int:
        if isinstance(ref.storage, Constant):
            return self._capture(self.file.constant_symbol(ref.storage, format))
        return self._capture(ref.storage)

    def _capture(self, symbol: TensorSymbol) -> int:
        if symbol.builder is self or self.parent is None:
            return symbol.id
        outer = self.parent._capture(symbol)
        if outer not in self.shared:
            self.shared[outer] = self.link(outer)
        return self.shared[outer]

    def link(self, outer: int) -> int:
        """Add a tensor symbol that stands for one of the parent's."""
        assert self.parent is not None
        row, id = self.parent.tensors[outer], len(self.tensors)
        earlier = (*row.s_ref, *[0] * self.row.p_idx)[: self.row.p_idx - 1]
        self.parent.edit(outer, s_ref=(*earlier, id + 1))
        same = {column: getattr(row, column) for column in ("name", "type", "format", "datatype")}
        self.tensors.append(TensorRow(id, self.number, p_ref=outer + 1, dim=row.dim, **same))
        return id

    def symbol(self, ref: TensorRef, format: int = ANY_FORMAT) -> int:
        """The value's tensor, or an alias of it in the right shape and format."""
        row = self.tensors[self.base(ref, format)]
        if row.is_auto or (row.dim == dims_of(ref.type) and format in (ANY_FORMAT, row.format)):
            return row.id
        shape = sizes.fixed(ref.type.shape) or (1,)
        return self.alias(row.id, shape, dense_strides(shape), (), format or row.format)

    def alias(
        self, base: int, shape: Ints, strides: Sequence[int], offsets: Ints, format: int = NHWC
    ) -> int:
        row = TensorRow(
            id=0,
            graph=self.number,
            alias_ref=base + 1,
            ofs=padded(offsets),
            stride=padded(strides),
            format=format,
            datatype=self.tensors[base].datatype,
            dim=padded(shape),
        )
        if row not in self._aliases:
            self._aliases[row] = len(self.tensors)
            self.tensors.append(row._replace(id=len(self.tensors)))
        return self._aliases[row]

    def add_exec(self, code: int, name: str, inputs: Ints, outputs: Ints, **columns: Any) -> int:
        """Add an exec symbol, with an edge from each one that writes a tensor that it reads."""
        id, graph = len(self.execs), SymbolicGraph(self.row, self.tensors)
        for writer in {writer for base in graph.bases(inputs) for writer in self._writers[base]}:
            self._outgoings[writer].append(id)
        for base in graph.bases(outputs):
            self._writers[base].append(id)
        row = ExecRow(
            id=id,
            graph=self.number,
            input_size=len(inputs),
            output_size=len(outputs),
            inputs=inputs,
            outputs=outputs,
            name=short_name(name),
            cmd_cmd=codes.signed(code),
            **{"cmd_info": _EMPTY_INFO, "hint": _NO_HINT, **columns},
        )
        self.execs.append(row)
        return id

    def copy(self, ref: TensorRef, target: int) -> None:
        source = self.symbol(ref, self.tensors[target].format)
        self.add_exec(COMMANDS["DATA_TRANSFER"], "", (source,), (target,))

    def finish(self) -> SymbolicGraph:
        if not self.execs:
            self.add_exec(COMMANDS["NOOP"], "", (), ())
        ids = range(len(self.execs))
        for first in self.row.breakpoints:
            self._outgoings[first] = [id for id in self._sources() if id != first]
        row = self.row._replace(
            tensor_symbol_size=len(self.tensors),
            exec_symbol_size=len(self.execs),
            sources=self._sources(),
            destinations=tuple(id for id in ids if not self._outgoings[id]),
        )
        execs = [it._replace(outgoings=tuple(self._outgoings[it.id])) for it in self.execs]
        return SymbolicGraph(row, self.tensors, execs)

    def _sources(self) -> Ints:
        later = {id for ids in self._outgoings.values() for id in ids}
        return tuple(id for id in range(len(self.execs)) if id not in later)


def dims_of(type: TensorType) -> Ints:
    """A scalar is one element."""
    return padded(sizes.fixed(type.shape) or (1,))

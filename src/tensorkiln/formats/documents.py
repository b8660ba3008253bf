"""Objects as JSON text and a list of arrays. Only listed classes are made; nothing is pickled.

A tuple is a JSON list. Any other compound is an object with one key, which says what it is.
"""

from __future__ import annotations

import dataclasses
import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from types import UnionType
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.formats.readers import well_formed
from tensorkiln.graph import Graph, Operator, Origin, TensorType, Value, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.interface import Declaration, Interface
from tensorkiln.graph.ir import FlatGraph, FlatNode
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.memory import raw_bytes

_RECORDS = (TensorType, Origin, Guard, Declaration, Interface)


class Document(NamedTuple):
    text: bytes
    arrays: tuple[ArrayLike, ...] = ()

    def digest(self) -> bytes:
        hasher = xxhash.xxh3_128(self.text)
        for array in map(np.asarray, self.arrays):
            hasher.update(repr(TensorType.of(array)).encode())
            hasher.update(raw_bytes(array))
        return hasher.digest()


def encode(item: object, records: Iterable[type] = (), strip: bool = False) -> Document:
    """`records` are more dataclasses or named tuples to allow. `strip` drops source lines."""
    encoder = Encoder(records, strip)
    content = encoder.encode(item)
    text = json.dumps({"atoms": encoder.atoms, "content": content}, separators=(",", ":"))
    return Document(text.encode(), tuple(encoder.arrays))


def decode(document: Document, records: Iterable[type] = ()) -> Any:
    with well_formed():
        parsed = json.loads(document.text)
        decoder = Decoder(records, dict(enumerate(map(np.asarray, document.arrays))))
        for atom in parsed["atoms"]:
            decoder.add_atom(*atom)
        return decoder.decode(parsed["content"])


@cache
def _fields(kind: type) -> Sequence[str]:
    return getattr(kind, "_fields", None) or [it.name for it in dataclasses.fields(kind)]


def _attribute_record(name: str) -> type | None:
    """The class of an operator or a window. Those are slow to import, and seldom needed."""
    from tensorkiln.operators import OPERATORS
    from tensorkiln.operators.windows import Window

    return Window if name == "Window" else OPERATORS.get(name)


class Encoder:
    """Sizes refer to a table of `atoms`, because they share their parts many times over."""

    def __init__(self, records: Iterable[type], strip: bool = False) -> None:
        self._records, self._strip = {*_RECORDS, *records}, strip
        self.atoms: list[list[object]] = []
        self.arrays: list[Array] = []
        self._atom_numbers: dict[sizes.Atom, int] = {}
        self._array_numbers: dict[int, int] = {}

    def encode(self, item: object) -> object:
        match item:
            case np.generic():
                return item.item()
            case None | int() | float() | str():
                return item
            case DType():
                return {"dtype": item.name}
            case sizes.Expr():
                terms = [[scale, *map(self._atom, atoms)] for atoms, scale in item.terms]
                return {"size": terms}
            case np.ndarray():
                return {"array": self.array(item)}
            case dict():
                return {"dict": self.encode(tuple(item.items()))}
            case Graph():
                return {"graph": self.graph(item)}
            case tuple() | list() if type(item) in (tuple, list):
                return list(map(self.encode, item))
        return self.record(item)

    def record(self, item: Any) -> dict[str, dict[str, object]]:
        kind = type(item)
        if kind not in self._records and _attribute_record(kind.__name__) is not kind:
            raise UnsupportedError(f"a {kind.__name__} cannot be stored")
        if self._strip and isinstance(item, Origin):
            item = Origin(item.operator, item.name)
        names = _fields(item.__class__)
        return {kind.__name__: {name: self.encode(getattr(item, name)) for name in names}}

    def array(self, array: Array) -> int:
        if id(array) not in self._array_numbers:
            self._array_numbers[id(array)] = len(self.arrays)
            self.arrays.append(array)
        return self._array_numbers[id(array)]

    def _atom(self, atom: sizes.Atom) -> int:
        if atom not in self._atom_numbers:
            is_symbol = isinstance(atom, sizes.Symbol)
            for part in [atom] if is_symbol else sizes.applications_in(atom, self._atom_numbers):
                self.atoms.append(self._definition(part))
                self._atom_numbers[part] = len(self.atoms) - 1
        return self._atom_numbers[atom]

    def _definition(self, atom: sizes.Atom) -> list[object]:
        if isinstance(atom, sizes.Application):
            return [atom.function, *map(self.encode, atom.operands)]
        assert isinstance(atom, sizes.Symbol)
        if (hint := sizes.hint_of(atom)) is not None:
            return ["fresh", hint, atom.low < 0]
        if atom != sizes.Symbol(atom.name):
            raise UnsupportedError(f"the size {atom} has bounds of its own, which cannot be stored")
        return ["named", atom.name]

    def graph(self, graph: Graph) -> object:
        flat = FlatGraph.of(graph)
        values = [(it.type, it.name, it.known if it.is_constant else None) for it in flat.values]
        parts = {
            "name": graph.name,
            "inputs": flat.inputs,
            "nodes": [(*it, node.origin) for it, node in zip(flat.nodes, graph, strict=True)],
            "outputs": flat.outputs,
            "values": values,
            "guards": graph.guards,
        }
        return {name: self.encode(part) for name, part in parts.items()}


class Decoder:
    def __init__(self, records: Iterable[type], arrays: Mapping[int, Array]) -> None:
        self._records = {kind.__name__: kind for kind in (*_RECORDS, *records)}
        self._arrays = arrays
        self._atoms: list[sizes.Size] = []

    def add_atom(self, kind: Any, *parts: Any) -> None:
        """A fresh symbol is made anew, or it could meet one of this process's own."""
        if kind == "named":
            self._atoms.append(sizes.Symbol(parts[0]))
        else:
            make = sizes.fresh_symbol if kind == "fresh" else sizes.FUNCTIONS[kind]
            self._atoms.append(make(*map(self.decode, parts)))

    def decode(self, item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(self.decode, item))
        if not isinstance(item, dict):
            return item
        ((kind, content),) = item.items()
        match kind:
            case "dtype":
                return DType[content]
            case "size":
                return sizes.total(self._term(*term) for term in content)
            case "array":
                return self._arrays[content]
            case "dict":
                return dict(self.decode(content))
            case "graph":
                return self.graph(content)
        record = self._records.get(kind) or _attribute_record(kind)
        if record is None:
            raise UnsupportedError(f"it holds a {kind}, which this version does not know")
        return record(**self._each_decoded(content))

    def graph(self, content: Any) -> Graph:
        return _assembled(**self._each_decoded(content))

    def _each_decoded(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: self.decode(part) for name, part in fields.items()}

    def _term(self, scale: int, *atoms: int) -> sizes.Size:
        return sizes.product(self._atoms[number] for number in atoms) * scale


def require_instances(kind: type | UnionType, *items: object) -> None:
    """JSON can put anything anywhere, and a checksum does not tell who wrote it."""
    for item in items:
        if not isinstance(item, kind):
            raise FormatError(f"its content is malformed: {reprlib.repr(item)} is out of place")


def _check_graph_parts(
    name: str,
    nodes: Sequence[Any],
    outputs: Sequence[Any],
    values: Sequence[Any],
    guards: dict[Guard, Origin],
) -> None:
    """Only that each is of its class. Whether they fit together is for validation."""
    require_instances(str, name, *(label for label, _ in outputs))
    for type, label, _ in values:
        require_instances(str, label)
        require_instances(DType, type.dtype)
        require_instances(tuple, type.shape)
        require_instances(int | sizes.Expr, *type.shape)
    require_instances(Operator, *(op for op, *_ in nodes))
    for origin in (*(origin for *_, origin in nodes), *guards.values()):
        require_instances(str, origin.operator, origin.name, origin.source)
    for guard in guards:
        require_instances(int | sizes.Expr, guard.margin, *guard.shown)
        guard.describe()  # its message must take its sizes


def _assembled(
    name: str,
    inputs: Sequence[int],
    nodes: Sequence[tuple[Operator, Sequence[int], Sequence[int], Origin]],
    outputs: Sequence[tuple[str, int]],
    values: Sequence[tuple[TensorType, str, Array | None]],
    guards: dict[Guard, Origin],
) -> Graph:
    _check_graph_parts(name, nodes, outputs, values, guards)
    made = [
        Value(type, label) if array is None else Value.constant(array, label)
        for type, label, array in values
    ]
    graph = FlatGraph(made, inputs, [FlatNode(*node[:3]) for node in nodes], outputs).to_graph()
    for node, (*_, origin) in zip(graph, nodes, strict=True):
        node.meta.set(origin)
    graph.name, graph.guards = name, guards
    return graph

"""Objects as JSON text and a list of arrays. Only listed classes are made; nothing is pickled.

A tuple is a JSON list. Any other compound is an object with one key, which says what it is.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from tensorkiln.errors import Error, FormatError, UnsupportedError
from tensorkiln.graph import Graph, Operator, Origin, TensorType, Value, sizes
from tensorkiln.graph.flat import FlatGraph, FlatNode
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.interface import Declaration, Interface
from tensorkiln.tensor.dtypes import Array, DType

_RECORDS = (TensorType, Origin, Guard, Declaration, Interface)
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Document(NamedTuple):
    text: bytes
    arrays: tuple[ArrayLike, ...] = ()

    def digest(self) -> bytes:
        hasher = xxhash.xxh3_128(self.text)
        for array in map(np.asarray, self.arrays):
            hasher.update(repr(TensorType.of(array)).encode())
            hasher.update(raw_bytes(array))
        return hasher.digest()


def raw_bytes(array: Array) -> memoryview:
    """The elements in order, little-endian."""
    dense = np.ascontiguousarray(array, DType.of(array.dtype).numpy)
    return dense.reshape(-1).view(np.uint8).data


def encode(item: object, records: Iterable[type] = (), strip: bool = False) -> Document:
    """`records` are more dataclasses or named tuples to allow. `strip` drops source lines."""
    encoder = _Encoder({*_RECORDS, *records}, strip)
    content = encoder.encode(item)
    text = json.dumps({"atoms": encoder.atoms, "content": content}, separators=(",", ":"))
    return Document(text.encode(), tuple(encoder.arrays))


def decode(document: Document, records: Iterable[type] = ()) -> Any:
    try:
        parsed = json.loads(document.text)
        decoder = _Decoder({kind.__name__: kind for kind in (*_RECORDS, *records)}, document)
        for atom in parsed["atoms"]:
            decoder.add_atom(*atom)
        return decoder.decode(parsed["content"])
    except Error:
        raise
    except _MALFORMED as error:
        raise FormatError(f"its content is malformed: {error!r}") from None


def _attribute_record(name: str) -> type | None:
    """What operators are made of. They are slow to import, and most programs hold none."""
    from tensorkiln.operators import OPERATORS
    from tensorkiln.operators.windows import Window

    return Window if name == "Window" else OPERATORS.get(name)


class _Encoder:
    """Sizes refer to a table of `atoms`, because they share their parts many times over."""

    def __init__(self, records: set[type], strip: bool) -> None:
        self._records, self._strip = records, strip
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
                return {"array": self._array(item)}
            case dict():
                return {"dict": self.encode(tuple(item.items()))}
            case Graph():
                return {"graph": self._graph(item)}
            case tuple() | list() if type(item) in (tuple, list):
                return list(map(self.encode, item))
        return self._record(item)

    def _record(self, item: Any) -> object:
        kind = type(item)
        is_listed = kind in self._records or _attribute_record(kind.__name__) is kind
        if not is_listed or not kind.__module__.startswith("tensorkiln."):
            raise UnsupportedError(f"a {kind.__name__} cannot be stored")
        if self._strip and isinstance(item, Origin):
            item = Origin(item.operator, item.name)
        names = getattr(item, "_fields", None) or [it.name for it in dataclasses.fields(item)]
        return {kind.__name__: {name: self.encode(getattr(item, name)) for name in names}}

    def _array(self, array: Array) -> int:
        if id(array) not in self._array_numbers:
            self._array_numbers[id(array)] = len(self.arrays)
            self.arrays.append(array)
        return self._array_numbers[id(array)]

    def _atom(self, atom: sizes.Atom) -> int:
        if atom not in self._atom_numbers:
            self.atoms.append(self._definition(atom))
            self._atom_numbers[atom] = len(self.atoms) - 1
        return self._atom_numbers[atom]

    def _definition(self, atom: sizes.Atom) -> list[object]:
        if isinstance(atom, sizes.Call):
            return [atom.function, *map(self.encode, atom.operands)]
        assert isinstance(atom, sizes.Symbol)
        if (hint := sizes.hint_of(atom)) is not None:
            return ["fresh", hint, atom.low < 0]
        if atom != sizes.Symbol(atom.name):
            raise UnsupportedError(f"the size {atom} has bounds of its own, which cannot be stored")
        return ["named", atom.name]

    def _graph(self, graph: Graph) -> object:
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


class _Decoder:
    def __init__(self, records: dict[str, type], document: Document) -> None:
        self._records, self._arrays = records, list(map(np.asarray, document.arrays))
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
        fields = {name: self.decode(part) for name, part in content.items()}
        if kind == "graph":
            return _assembled(**fields)
        record = self._records.get(kind) or _attribute_record(kind)
        if record is None:
            raise UnsupportedError(f"it holds a {kind}, which this version does not know")
        return record(**fields)

    def _term(self, scale: int, *atoms: int) -> sizes.Size:
        return sizes.product(self._atoms[number] for number in atoms) * scale


def _assembled(
    name: str,
    inputs: Sequence[int],
    nodes: Sequence[tuple[Operator, Sequence[int], Sequence[int], Origin]],
    outputs: Sequence[tuple[str, int]],
    values: Iterable[tuple[TensorType, str, Array | None]],
    guards: dict[Guard, Origin],
) -> Graph:
    made = [
        Value(type, label) if array is None else Value.constant(array, label)
        for type, label, array in values
    ]
    graph = FlatGraph(made, inputs, [FlatNode(*node[:3]) for node in nodes], outputs).linked()
    for node, (*_, origin) in zip(graph, nodes, strict=True):
        node.meta.set(origin)
    graph.name, graph.guards = name, guards
    return graph

"""A lossless copy of a graph in tensorkiln's own tables, as JSON encoded by `documents`."""

from __future__ import annotations

import dataclasses
import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from tensorkiln.errors import FormatError
from tensorkiln.formats.documents import (
    Decoder,
    Document,
    Encoder,
    decode,
    encode,
    require_instances,
)
from tensorkiln.formats.nnc.database import Table
from tensorkiln.formats.nnc.opaque import Opaque
from tensorkiln.formats.readers import errors_at, well_formed
from tensorkiln.graph import Graph, Node, Operator, Origin, Shape, TensorType, Value
from tensorkiln.graph.interface import Declaration, Declared, Interface, interface_of
from tensorkiln.graph.ir import FlatGraph
from tensorkiln.graph.sizes import Expr
from tensorkiln.tensor.dtypes import Array, DType

_NUMBER, _TEXT = "INTEGER", "TEXT"

SIZES = Table("tensorkiln_size", {"id": _NUMBER, "definition": _TEXT}, "id")
GRAPHS = Table(
    "tensorkiln_graph",
    {"graph": _NUMBER, **dict.fromkeys(("name", "inputs", "outputs", "guards"), _TEXT)},
    "graph",
)
VALUES = Table(
    "tensorkiln_value",
    {
        **dict.fromkeys(("graph", "id"), _NUMBER),
        **dict.fromkeys(("name", "dtype", "shape"), _TEXT),
        "weight": _NUMBER,
    },
    "graph, id",
)
NODES = Table(
    "tensorkiln_node",
    {
        **dict.fromkeys(("graph", "position"), _NUMBER),
        **dict.fromkeys(("operator", "attributes", "inputs", "outputs"), _TEXT),
        **dict.fromkeys(("origin", "name", "source"), _TEXT),
    },
    "graph, position",
)
GRAPH_TABLES = (SIZES, GRAPHS, VALUES, NODES)


class GraphTableWriter(Encoder):
    """Graphs are numbered as they are encountered, so a nested one comes after its parent."""

    def __init__(self) -> None:
        super().__init__([Opaque])
        self.names: dict[int, str] = {}  # by the `id` of each array
        self._graphs: list[Graph] = []
        self._shapes: dict[Shape, str] = {}

    def graph(self, graph: Graph) -> int:
        self._graphs.append(graph)
        return len(self._graphs) - 1

    def text(self, item: object) -> str:
        return json.dumps(self.encode(item))

    def rows(self) -> dict[str, list[Any]]:
        """The rows for all the numbered graphs, by table name."""
        graphs, values, nodes = [], [], []
        for number, graph in enumerate(self._graphs):
            flat = FlatGraph.of(graph)
            edges = map(self.text, (flat.inputs, flat.outputs, graph.guards))
            graphs.append((number, graph.name, *edges))
            values += [(number, id, *self._value(it)) for id, it in enumerate(flat.values)]
            for position, (node, (op, *ids)) in enumerate(zip(graph, flat.nodes, strict=True)):
                origin = node.origin
                source = (origin.operator, origin.name, origin.source)
                nodes.append((number, position, *self._operator(op), *map(str, ids), *source))
        atoms = [(id, json.dumps(atom)) for id, atom in enumerate(self.atoms)]
        return {SIZES.name: atoms, GRAPHS.name: graphs, VALUES.name: values, NODES.name: nodes}

    def _value(self, value: Value) -> tuple[object, ...]:
        if value.shape not in self._shapes:
            self._shapes[value.shape] = self.text(value.shape)
        weight = None
        if value.is_constant and value.known is not None:
            weight = self.array(value.known)
            self.names.setdefault(id(value.known), value.name)
        return value.name, value.dtype.name, self._shapes[value.shape], weight

    def _operator(self, op: Operator) -> tuple[str, str]:
        ((name, attributes),) = self.record(op).items()
        return name, json.dumps(attributes) if attributes else "{}"


class GraphTableReader(Decoder):
    def __init__(self, connection: sqlite3.Connection, weights: Mapping[int, Array]) -> None:
        super().__init__([Opaque], weights)
        self._graphs: dict[int, Graph] = {}
        self._type, self._operator = cache(self._parse_type), cache(self._parse_operator)
        for id, definition in sorted(SIZES.select(connection)):
            with _reading_row(SIZES, id):
                self.add_atom(*json.loads(definition))
        values, nodes = _by_graph(VALUES, connection), _by_graph(NODES, connection)
        for number, *header in sorted(GRAPHS.select(connection), reverse=True):
            with _reading_row(GRAPHS, number):
                self._graphs[number] = self._build_graph(header, values[number], nodes[number])

    def graph(self, content: Any) -> Graph:
        """Graphs are built innermost first and each can be taken once, which rules out cycles."""
        if content not in self._graphs:
            raise FormatError(f"graph {content} is missing, used twice, or part of a cycle")
        return self._graphs.pop(content)

    def parsed(self, text: bytes) -> Any:
        return self.decode(json.loads(text.decode()))

    def _parse_type(self, dtype: bytes, shape: bytes) -> TensorType:
        type = TensorType(DType[dtype.decode()], self.parsed(shape))
        if not all(isinstance(size, int | Expr) for size in type.shape):
            raise FormatError(f"{shape.decode()} is not a shape")
        return type

    def _parse_operator(self, name: bytes, attributes: bytes) -> Operator:
        op = self.decode({name.decode(): json.loads(attributes.decode())})
        if not isinstance(op, Operator):
            raise FormatError(f"{name.decode()} is not an operator")
        return op

    def _build_graph(
        self, header: list[bytes], value_rows: list[Any], node_rows: list[Any]
    ) -> Graph:
        graph, values = Graph(header[0].decode()), _Values()
        for _, id, name, dtype, shape, weight in value_rows:
            type = self._type(dtype, shape)
            array = None if weight is None else self._arrays[weight]
            if array is not None and (array.dtype, array.shape) != (type.dtype.numpy, type.shape):
                raise FormatError(f"value {id} is {type}, but weight {weight} is not")
            values[id] = Value(type, name.decode(), array)
        for _, _, name, attributes, reads, writes, *origin in node_rows:
            node = Node(self._operator(name, attributes), values.of(reads), values.of(writes))
            graph.insert(node).meta.set(Origin(*map(bytes.decode, origin)))
        graph.inputs = values.of(header[1])
        for name, id in self.parsed(header[2]):
            graph.add_output(str(name), values[id])
        graph.guards = dict(self.parsed(header[3]))
        return graph


class _Values(dict[int, Value]):
    def __missing__(self, id: int) -> Value:
        raise FormatError(f"it refers to value {id}, which is not in table {VALUES.name}")

    def of(self, listed: bytes) -> list[Value]:
        return [self[int(id)] for id in listed[1:-1].split(b",") if id]


def _by_graph(table: Table, connection: sqlite3.Connection) -> dict[int, list[Any]]:
    grouped = defaultdict(list)
    with _reading_row(table, "keys"):
        for row in sorted(table.select(connection)):
            grouped[row[0]].append(row)
    return grouped


@contextmanager
def _reading_row(table: Table, key: object) -> Iterator[None]:
    with errors_at(f"table {table.name}, row {key}"), well_formed():
        yield


def encode_description(graph: Graph) -> str:
    """The model's producer, its properties and its names for sizes, as JSON."""
    interface = interface_of(graph)
    description = {
        "facts": dict(interface.facts),
        "properties": dict(interface.properties),
        "inputs": {it.name: it.shape for it in interface.inputs},
        "outputs": {it.name: it.shape for it in interface.outputs},
    }
    if wrapped := [it for it in interface.outputs if it.is_container or it.nullable]:
        description["containers"] = json.loads(encode(wrapped).text)
    return json.dumps(description)


def apply_description(graph: Graph, text: str) -> None:
    """Set a graph's interface from what `encode_description` wrote."""
    description, own = json.loads(text), Interface.of(graph)
    interface = Interface(
        tuple(_as_declared(it, description.get("inputs", {})) for it in own.inputs),
        tuple(_as_declared(it, description.get("outputs", {})) for it in own.outputs),
        facts=dict(description["facts"]),
        properties=dict(description["properties"]),
    )
    if "containers" in description:
        wrapped = decode(Document(json.dumps(description["containers"]).encode()))
        require_instances(Declaration, *wrapped)
        by_name = {it.name: it for it in (*interface.outputs, *wrapped)}
        interface = dataclasses.replace(
            interface, outputs=tuple(by_name[it] for it in description["outputs"])
        )
    graph.meta.set(interface)
    graph.meta.set(Declared(graph.revision))


def _as_declared(own: Declaration, shapes: Mapping[str, Sequence[Any] | None]) -> Declaration:
    """Only free sizes take their declared names, since some may have been pinned."""
    declared = shapes.get(own.name)
    if own.shape is None or declared is None or len(declared) != len(own.shape):
        return own
    pairs = zip(own.shape, declared, strict=True)
    shape = (size if isinstance(size, int) else name for size, name in pairs)
    return dataclasses.replace(own, shape=tuple(shape))

"""Values, nodes and graphs.

A graph is a list of nodes in execution order, in static single assignment form. A nested graph is
closed: it reads only its own inputs and constants, though it shares the enclosing size symbols.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tensorkiln.errors import GraphError
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.metadata import Metadata
from tensorkiln.graph.printer import format_graph
from tensorkiln.graph.provenance import Origin, Provenance
from tensorkiln.graph.sizes import Expr, Size, Symbol, substitute, symbols_in
from tensorkiln.graph.types import Shape, TensorType
from tensorkiln.tensor.dtypes import Array, DType

MAX_NESTING = 32


@dataclass(frozen=True)
class Operator:
    """What a node does, as far as the graph cares: a name and immutable attributes."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The graphs nested in this operator."""
        return ()

    @property
    def defines(self) -> tuple[Symbol, ...]:
        """The size symbols that are bound when this operator runs."""
        return ()

    @property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols that the attributes mention, nested graphs aside."""
        items = list(self.attributes.values())
        for item in items:
            if isinstance(item, tuple):
                items += item
            elif isinstance(item, TensorType):
                items += item.shape
        return symbols_in(items)

    def substitute(self, values: Mapping[Symbol, Size]) -> Self:
        def replace(item: object) -> object:
            if isinstance(item, Expr):
                return substitute(item, values)
            return item.substitute(values) if isinstance(item, TensorType) else None

        return self.map_attributes(replace)

    def map_attributes(self, replace: Callable[[object], object]) -> Self:
        """This operator with each item of its attributes replaced; None keeps the item."""

        def mapped(item: object) -> object:
            if isinstance(item, tuple):
                parts = [mapped(part) for part in item]
                unchanged = all(new is old for new, old in zip(parts, item, strict=True))
                return item if unchanged else getattr(item, "_make", tuple)(parts)
            replacement = replace(item)
            return item if replacement is None else replacement

        old = self.attributes
        changes = {name: new for name in old if (new := mapped(old[name])) is not old[name]}
        return dataclasses.replace(self, **changes) if changes else self


class Value:
    """A tensor in a graph: an input, a constant, or a node's result.

    `known` holds the elements if they are known at compile time. For a small integer tensor it may
    be an array of objects, which are symbolic sizes.
    """

    __slots__ = ("known", "meta", "name", "producer", "type", "uses")

    def __init__(self, type: TensorType, name: str = "", known: Array | None = None) -> None:
        self.type = type
        self.name = name
        self.known = known
        self.producer: Node | None = None
        self.uses: dict[tuple[Node, int], None] = {}  # an ordered set of (reader, port)
        self.meta = Metadata()

    @staticmethod
    def constant(array: Array, name: str = "") -> Value:
        frozen = array.view()
        frozen.flags.writeable = False
        return Value(TensorType.of(array), name, frozen)

    def __repr__(self) -> str:
        return f"<Value {self.name!r}: {self.type}>"

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def is_constant(self) -> bool:
        return self.producer is None and self.known is not None

    @property
    def is_weight(self) -> bool:
        return self.is_constant and self.dtype.is_float and bool(self.name)

    @property
    def array(self) -> Array | None:
        """The elements, if all are known as plain numbers."""
        return None if self.known is None or self.known.dtype == object else self.known

    @property
    def source(self) -> str:
        """Where this value comes from, for messages."""
        if self.producer is not None:
            return f"from {self.producer.origin}"
        role = "constant" if self.is_constant else "input"
        return f"{role} {self.name!r}" if self.name else role

    @property
    def readers(self) -> list[Node]:
        """The nodes that read this value. A graph's `end` reads its outputs."""
        return list({node: None for node, _ in self.uses})


class Node:
    """One application of an operator. Edit it through its graph, which maintains `uses`."""

    __slots__ = ("_next", "_previous", "graph", "inputs", "meta", "op", "outputs")

    def __init__(self, op: Operator, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.meta = Metadata()
        self.graph: Graph | None = None
        self._previous = self._next = self

    def __repr__(self) -> str:
        return f"<Node {self.origin}>"

    @property
    def origin(self) -> Origin:
        return self.meta.get(Origin) or Origin(self.op.name)

    @property
    def output(self) -> Value:
        """The result of a node that has only one."""
        (value,) = self.outputs
        return value


class Graph:
    """Inputs, nodes in execution order, named outputs, and the guards that they rely on."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.inputs: list[Value] = []
        self.output_names: list[str] = []
        self.guards: dict[Guard, Origin] = {}
        self.meta = Metadata()
        self.edits = 0
        self.end = Node(Operator(), (), ())  # the linked list's sentinel; it reads the outputs
        self.end.graph = self
        self._length = 0
        self._nests = False  # whether any node has ever had a graph of its own

    def __len__(self) -> int:
        return self._length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Node]:
        """Iterate over a snapshot of the nodes, skipping any that are removed meanwhile."""
        nodes = []
        node = self.end._next
        while node is not self.end:
            nodes.append(node)
            node = node._next
        return (node for node in nodes if node.graph is self)

    def __reversed__(self) -> Iterator[Node]:
        return (node for node in reversed(list(self)) if node.graph is self)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self)} nodes>"

    def __str__(self) -> str:
        return format_graph(self)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        """In a traced function, the outputs by name. Inputs go by position, name or in a dict.

        A weight may be given by its name too, in place of the stored one.
        """
        if len(arguments) == 1 and isinstance(arguments[0], Mapping):
            return self(**arguments[0], **named)
        for given in (*arguments, *named.values()):
            if isinstance(given, Traced):
                return given.call_graph(self, arguments, named)
        raise GraphError(
            "a graph is called on traced values, which tk.ops.asarray makes in a traced function; "
            "to run it on arrays, compile it"
        )

    def to_dot(self) -> str:
        """The graph in Graphviz's language."""
        from tensorkiln.graph import drawing  # slow to import

        return drawing.to_dot(drawing.diagram_of(self))

    def to_svg(self) -> str:
        """A picture of the graph, which notebooks display automatically."""
        from tensorkiln.graph import drawing  # slow to import

        return drawing.to_svg(drawing.diagram_of(self))

    _repr_svg_ = to_svg

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.end.inputs

    @property
    def revision(self) -> int:
        """Changes with every edit, also of a nested graph."""
        return hash(tuple(graph.edits for graph in self.walk()))

    def walk(self) -> list[Graph]:
        """This graph and all that are nested in it, outer ones first."""
        graphs = [self]
        for graph in graphs:
            if graph._nests:
                graphs.extend(nested for node in graph for nested in node.op.graphs)
        return graphs

    def constants(self) -> list[Array]:
        """The arrays that this graph and those nested in it read, each once."""
        nodes = (node for graph in self.walk() for node in [*graph, graph.end])
        read = (value for node in nodes for value in node.inputs if value.is_constant)
        return list({id(x.known): x.known for x in read if x.known is not None}.values())

    def weights(self, *, scalars: bool = False) -> dict[str, Array]:
        """The float constants that have names, here and in nested graphs.

        `scalars` are mostly an exporter's exponents and epsilons, which are not to be trained.
        """
        nodes = (node for graph in self.walk() for node in [*graph, graph.end])
        read = (value for node in nodes for value in node.inputs if value.is_weight)
        named = {value.name: value.known for value in read if value.known is not None}
        return {name: array for name, array in named.items() if scalars or array.ndim}

    def preceding(self, node: Node) -> Node:
        """The node that runs just before this one, or `end` if it is the first."""
        return node._previous

    def add_input(self, name: str, type: TensorType) -> Value:
        value = Value(type, name)
        self.inputs.append(value)
        self.edits += 1
        return value

    def add_output(self, name: str, value: Value) -> None:
        value.uses[self.end, len(self.outputs)] = None
        self.end.inputs += (value,)
        self.output_names.append(name)
        self.edits += 1

    def set_outputs(self, values: Iterable[Value]) -> None:
        """Replace all the outputs by unnamed ones, as a nested graph has."""
        for port, value in enumerate(self.outputs):
            del value.uses[self.end, port]
        self.end.inputs, self.output_names = (), []
        for value in values:
            self.add_output("", value)

    def insert(self, node: Node, before: Node | None = None) -> Node:
        """Put a new node before another, or last."""
        following = before or self.end
        node._previous, node._next = following._previous, following
        node._previous._next = following._previous = node
        node.graph = self
        for port, value in enumerate(node.inputs):
            value.uses[node, port] = None
        for value in node.outputs:
            value.producer = node
        self._nests = self._nests or bool(node.op.graphs)
        self._length += 1
        self.edits += 1
        return node

    def remove(self, node: Node) -> None:
        if any(value.uses for value in node.outputs):
            raise GraphError(f"{node.origin} cannot be removed while its results are read")
        provenance = self.meta.get(Provenance)
        for port, value in enumerate(node.inputs):
            del value.uses[node, port]
            if provenance and value.producer and value.known is None:
                provenance.merge(value.producer.origin, node.origin)  # a rewrite may bypass it
        node._previous._next, node._next._previous = node._next, node._previous
        node._previous = node._next = node
        node.graph, node.inputs = None, ()  # frees weights at once
        self._length -= 1
        self.edits += 1

    def move(self, node: Node, before: Node) -> None:
        """Move a node to just before another."""
        node._previous._next, node._next._previous = node._next, node._previous
        self._length -= 1
        self.insert(node, before)

    def relink(self, node: Node, port: int, value: Value) -> None:
        """Set one input of a node, or one output of the graph, to another value."""
        del node.inputs[port].uses[node, port]
        node.inputs = (*node.inputs[:port], value, *node.inputs[port + 1 :])
        value.uses[node, port] = None
        self.edits += 1

    def replace(self, node: Node, values: Iterable[Value]) -> None:
        """Remove a node, and give its readers these values in place of its results."""
        provenance = self.meta.get(Provenance)
        for old, new in zip(node.outputs, values, strict=True):
            new.name = new.name or old.name
            if provenance and new.known is None:  # no kernel computes what has been folded
                origin = node.origin
                for successor in filter(None, [new.producer, *old.readers]):
                    provenance.merge(origin, successor.origin)
            for reader, port in list(old.uses):
                self.relink(reader, port, new)
        self.remove(node)

    def dismantle(self) -> None:
        """Empty a graph. Its reference cycles would keep its weights until a garbage collection."""
        for graph in self.walk():
            for node in [*graph, graph.end]:
                for value in (*node.inputs, *node.outputs):
                    value.uses.clear()
                    value.producer = None
                node.inputs, node.graph = (), None
                node._previous = node._next = node
            graph.end.graph, graph._length = graph, 0
            graph.output_names.clear()
            graph.meta = Metadata()  # a template has the weights too
            graph.edits += 1

    def copy(self) -> Graph:
        """An independent graph that shares only the constants' arrays and metadata items."""
        copies: dict[Graph, Graph] = {}

        def copy_of(item: object) -> Graph | None:
            return copies[item] if isinstance(item, Graph) else None

        for graph in reversed(self.walk()):
            flat = FlatGraph.of(graph)
            values = [Value(value.type, value.name, value.known) for value in flat.values]
            for new, old in zip(values, flat.values, strict=True):
                new.meta.update(old.meta)
            copy = copies[graph] = flat._replace(values=values).to_graph()
            for node, original in zip(copy, graph, strict=True):
                node.op = node.op.map_attributes(copy_of) if node.op.graphs else node.op
                node.meta.update(original.meta)
            copy.name, copy.guards, copy.edits = graph.name, dict(graph.guards), graph.edits
            copy.meta.update(graph.meta)
        return copies[self]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the flat form, since pickle would follow the links by recursion."""
        flat = FlatGraph.of(self)
        values = [(value.type, value.name, value.known, value.meta) for value in flat.values]
        state = {name: getattr(self, name) for name in ("name", "guards", "meta", "edits")}
        return _unpickle, (flat._replace(values=()), values, [node.meta for node in self]), state


class FlatNode(NamedTuple):
    op: Operator
    reads: Sequence[int]
    writes: Sequence[int]


class FlatGraph(NamedTuple):
    """A graph's structure as lists, in which values are referred to by number.

    It leaves out the graph's name and guards, and the nodes' metadata.
    """

    values: Sequence[Value]
    inputs: Sequence[int]
    nodes: Sequence[FlatNode]
    outputs: Sequence[tuple[str, int]]

    @staticmethod
    def of(graph: Graph) -> FlatGraph:
        numbers: dict[Value, int] = {}

        def numbered(values: Iterable[Value]) -> list[int]:
            return [numbers.setdefault(value, len(numbers)) for value in values]

        inputs = numbered(graph.inputs)
        nodes = [FlatNode(it.op, numbered(it.inputs), numbered(it.outputs)) for it in graph]
        outputs = list(zip(graph.output_names, numbered(graph.outputs), strict=True))
        return FlatGraph(list(numbers), inputs, nodes, outputs)

    def to_graph(self) -> Graph:
        """Link the values into a new graph. They must belong to no other."""
        graph, values = Graph(), self.values
        graph.inputs = [values[number] for number in self.inputs]
        for op, reads, writes in self.nodes:
            graph.insert(Node(op, [values[n] for n in reads], [values[n] for n in writes]))
        for name, number in self.outputs:
            graph.add_output(name, values[number])
        return graph


def _unpickle(flat: FlatGraph, rows: list[Any], node_metadata: list[Metadata]) -> Graph:
    values = []
    for *fields, meta in rows:
        values.append(Value(*fields))
        values[-1].meta = meta
    graph = flat._replace(values=values).to_graph()
    for node, meta in zip(graph, node_metadata, strict=True):
        node.meta = meta
    return graph


class Traced:
    """The base of the front end's tracer, to which calls of graphs and operators dispatch."""

    __slots__ = ()

    def call_graph(self, graph: Graph, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def call_operator(self, op: Operator, operands: Sequence[Any]) -> Any:
        raise NotImplementedError

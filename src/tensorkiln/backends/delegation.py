"""User-defined back ends, which take the nodes that they support and leave the rest to `cpu`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tensorkiln.errors import OptionError
from tensorkiln.graph import Graph, Node, Origin, TensorType, Value
from tensorkiln.operators import Op, Writer, op_of
from tensorkiln.passes import Engine
from tensorkiln.passes.pipeline import add_validation
from tensorkiln.runtime import protocol
from tensorkiln.runtime.protocol import Options, Progress, Runner
from tensorkiln.tensor.dtypes import Array


class Backend:
    """The base of a user's back end. What it does not take runs on `cpu`."""

    def add_passes(self, engine: Engine) -> None:
        """Add stages and passes, which run before any node is offered."""

    def takes(self, node: Node) -> bool:
        """Whether this back end runs the node. Those in loops and branches are offered too."""
        return True

    def compile(self, graph: Graph) -> Callable[..., Array | Sequence[Array]]:
        """Compile consecutive nodes that it took, to a function from inputs to outputs."""
        raise OptionError(f"{type(self).__name__} takes nodes, but has no method `compile`")


@dataclass(frozen=True)
class Delegated(Op):
    """Nodes that a user's back end has compiled."""

    backend: str
    function: Callable[..., Any]
    types: tuple[TensorType, ...]
    arity = (0, math.inf)
    computes = False
    pure = False

    @property
    def name(self) -> str:
        return f"back end {self.backend!r}"

    @property
    def is_trusted(self) -> bool:
        return False

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return self.types

    def reference(self, *inputs: Array) -> Any:
        return self.function(*inputs)


class Delegating:
    """A user's back end, in front of the one that runs the rest."""

    def __init__(self, name: str, custom: Backend, rest: protocol.Backend) -> None:
        self._name, self._custom, self._rest = name, custom, rest

    def add_stages(self, engine: Engine, options: Options) -> None:
        self._custom.add_passes(engine)
        add_validation(engine, "delegate")
        engine.add_pass("delegate", self._delegate, "delegate")
        self._rest.add_stages(engine, options)

    def build(self, graph: Graph, options: Options, progress: Progress) -> Runner:
        return self._rest.build(graph, options, progress)

    def _delegate(self, graph: Graph) -> None:
        for is_taken, nodes in groupby(list(graph), self._is_taken):
            if is_taken:
                self._replace(graph, list(nodes))

    def _is_taken(self, node: Node) -> bool:
        """A back end sees only arrays, so it gets no control flow and no symbolic attributes."""
        op = op_of(node)
        return op.is_foldable and not op.symbols and bool(self._custom.takes(node))

    def _replace(self, graph: Graph, nodes: list[Node]) -> None:
        inside = set(nodes)
        read = dict.fromkeys(value for node in nodes for value in node.inputs)
        inputs = [x for x in read if x.producer not in inside and not x.is_constant]
        made = (value for node in nodes for value in node.outputs)
        outputs = [value for value in made if not inside.issuperset(value.readers)]
        function = self._custom.compile(_subgraph(nodes, inputs, outputs))
        if not callable(function):
            raise OptionError(f"`compile` of {self._name!r} must give a function, not {function!r}")
        op = Delegated(self._name, function, tuple(value.type for value in outputs))
        origin = Origin(", ".join(dict.fromkeys(str(node.origin) for node in nodes)))
        writer = Writer(graph, nodes[0], origin)
        for old, new in zip(outputs, writer.apply(op, *map(writer.term, inputs)), strict=True):
            for reader, port in list(old.uses):
                graph.relink(reader, port, new.value)
        for node in reversed(nodes):
            graph.remove(node)


def _subgraph(nodes: list[Node], inputs: list[Value], outputs: list[Value]) -> Graph:
    graph = Graph()
    copies = {x: graph.add_input(f"input{port}", x.type) for port, x in enumerate(inputs)}

    def copy_of(value: Value) -> Value:
        return copies.setdefault(value, Value(value.type, value.name, value.known))

    for node in nodes:
        copy = Node(node.op, list(map(copy_of, node.inputs)), list(map(copy_of, node.outputs)))
        graph.insert(copy).meta.update(node.meta)
    for port, value in enumerate(outputs):
        graph.add_output(f"output{port}", copy_of(value))
    return graph

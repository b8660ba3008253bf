"""`tk.Builder`: making a graph port by port, and checking how the ports are connected."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.errors import DTypeError, GraphError, ShapeError
from tensorkiln.graph import Graph, Origin, Symbol, TensorType, sizes
from tensorkiln.graph.interface import Bindings
from tensorkiln.graph.sizes import parse_size
from tensorkiln.operators import Op, Term, Writer
from tensorkiln.operators.catalogue import operator_named
from tensorkiln.tensor.dtypes import Array, DType, require_unmasked


class Builder:
    """Calls chain, and may come in any order. `build` checks the whole."""

    def __init__(self) -> None:
        self._netlist = _Netlist()

    def node(self, name: str, op: Op | type[Op] | str, **attributes: Any) -> Self:
        """Add a node. `op` is an operator or its name."""
        if name in self._netlist.nodes:
            raise GraphError(f"there is already a node named {name!r}")
        try:
            self._netlist.nodes[name] = operator_named(op, attributes)
        except GraphError as error:
            raise error.at(f"node {name!r}") from None
        return self

    def link(self, source: str, source_port: int, target: str, target_port: int) -> Self:
        """Connect a result of one node to an input of another."""
        self._netlist.feeds.append((Port(source, source_port), Port(target, target_port)))
        return self

    def input(self, name: str, node: str, port: int) -> Self:
        """Connect an input of the graph to a node. One input may feed many ports."""
        self._netlist.feeds.append((name, Port(node, port)))
        return self

    def output(self, name: str, node: str, port: int) -> Self:
        """Make a node's result an output of the graph."""
        self._netlist.outputs.append((name, Port(node, port)))
        return self

    def bind(self, name: str, array: Array) -> Self:
        """Have every run read an input from this array, or write an output into it."""
        if not hasattr(array, "__array__"):
            kind = type(array).__name__
            raise GraphError(f"{name!r} must be bound to an array, not to a {kind}")
        require_unmasked(array)
        try:
            self._netlist.arrays[name] = array = np.asarray(array, copy=False)
        except ValueError:
            kind = type(array).__name__
            raise GraphError(f"{name!r} cannot use the memory of this {kind} in place") from None
        self._netlist.types[name] = TensorType.of(array)
        return self

    def declare(self, name: str, dtype: DTypeLike, shape: Iterable[int | str | None]) -> Self:
        """In place of `bind`: an input that each run is given, or an output that it returns.

        A size that is a name, or None, is free.
        """
        try:
            self._netlist.types[name] = TensorType(DType.of(dtype), tuple(map(parse_size, shape)))
        except (TypeError, AttributeError):
            given = f"{dtype!r} and {shape!r}"
            raise GraphError(f"{name!r} needs an element type and a shape, not {given}") from None
        self._netlist.arrays.pop(name, None)
        return self

    def build(self) -> Graph:
        """The graph, with all its nodes. Those that reach no output are dropped by `compile`."""
        return self._netlist.graph()


class Port(NamedTuple):
    node: str
    number: int

    def __str__(self) -> str:
        return f"port {self.number!r} of node {self.node!r}"


@dataclass
class _Netlist:
    """A builder's netlist. Each feed is (an output port or a graph input's name, an input port)."""

    nodes: dict[str, Op] = field(default_factory=dict)
    feeds: list[tuple[Port | str, Port]] = field(default_factory=list)
    outputs: list[tuple[str, Port]] = field(default_factory=list)
    types: dict[str, TensorType] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)

    @property
    def inputs(self) -> dict[str, Port]:
        """The graph's inputs, each with one port that reads it."""
        return {source: port for source, port in self.feeds if isinstance(source, str)}

    def graph(self) -> Graph:
        self._check_ports()
        order = self._topological_order()
        self._check_names()
        self._check_bound_outputs()
        sources, graph = self._sources(), Graph()
        values = {name: graph.add_input(name, self.types[name]) for name in self.inputs}
        results: dict[str, list[Term]] = {}
        for name in order:
            writer = Writer(graph, origin=Origin(self.nodes[name].name, name))
            given = [
                writer.term(values[it]) if isinstance(it, str) else _result(results, it)
                for it in sources[name]
            ]
            results[name] = writer.apply(self.nodes[name], *given)
        for name, port in self.outputs:
            graph.add_output(name, self._as_declared(name, port, _result(results, port)).value)
        if self.arrays:
            read = {name: array for name, array in self.arrays.items() if name in values}
            graph.meta.set(Bindings(read, self._bound_outputs()))
        return graph

    def _check_ports(self) -> None:
        ends = [end for feed in self.feeds for end in feed if isinstance(end, Port)]
        for port in ends + [port for _, port in self.outputs]:
            if port.node not in self.nodes:
                raise GraphError(f"{port} is used, but there is no node of that name")
            if not isinstance(port.number, Integral) or port.number < 0:
                raise GraphError(f"{port} is out of range: ports are numbered from 0")
        for _, port in self.feeds:
            op = self.nodes[port.node]
            if port.number >= op.arity[1]:
                raise GraphError(f"input {port} is out of range: {op.name} has {op.arity[1]}")

    def _topological_order(self) -> list[str]:
        links = [(source, port) for source, port in self.feeds if isinstance(source, Port)]
        sorter = graphlib.TopologicalSorter[str](dict.fromkeys(self.nodes, ()))
        for source, port in links:
            sorter.add(port.node, source.node)
        try:
            return list(sorter.static_order())
        except graphlib.CycleError as error:
            names: list[str] = error.args[1]
        between = {(a.node, b.node): f"{a} feeds {b}" for a, b in links}
        steps = "; ".join(between[pair] for pair in pairwise(names))
        raise GraphError(f"there is a cycle, {' -> '.join(names)}: {steps}")

    def _check_names(self) -> None:
        inputs, writers = self.inputs, dict[str, Port]()
        for name, port in self.outputs:
            if name in writers:
                raise GraphError(f"output {name!r} has two writers: {writers[name]} and {port}")
            if name in inputs:
                raise GraphError(
                    f"{name!r} is both written, by {port}, and read, by {inputs[name]}"
                )
            writers[name] = port
        for role, ports in ("input", inputs), ("output", writers):
            if not ports:
                raise GraphError(f"the graph has no {role}; give it one with {role}()")
        for role, ports in ("input", inputs), ("output", writers):
            for name in [name for name in ports if name not in self.types]:
                raise GraphError(
                    f"{role} {name!r}, at {ports[name]}, has no shape or storage; "
                    "bind it to an array, or declare it"
                )
        for name in self.types.keys() - inputs.keys() - writers.keys():
            raise GraphError(
                f"{name!r} is bound or declared, but is neither an input nor an output"
            )

    def _bound_outputs(self) -> dict[str, Array]:
        return {name: self.arrays[name] for name, _ in self.outputs if name in self.arrays}

    def _check_bound_outputs(self) -> None:
        bound, ports = self._bound_outputs(), dict(self.outputs)
        for name, array in bound.items():
            if not array.flags.writeable:
                raise GraphError(
                    f"output {name!r}, at {ports[name]}, is bound to a read-only array"
                )
        for first, second in combinations(bound, 2):
            if np.shares_memory(bound[first], bound[second]):
                raise GraphError(f"outputs {first!r} and {second!r} are bound to the same memory")

    def _sources(self) -> dict[str, list[Port | str]]:
        """What each node reads, port by port."""
        fed: dict[str, dict[int, Port | str]] = {name: {} for name in self.nodes}
        for source, port in self.feeds:
            if port.number in fed[port.node]:
                both = (fed[port.node][port.number], source)
                first, second = (f"input {it!r}" if isinstance(it, str) else it for it in both)
                raise GraphError(f"input {port} is fed twice: by {first} and by {second}")
            fed[port.node][port.number] = source
        for name, op in self.nodes.items():
            for number in range(max(op.arity[0], len(fed[name]))):
                if number not in fed[name]:
                    raise GraphError(f"input {Port(name, number)} ({op.name}) is not connected")
        return {name: [ports[n] for n in range(len(ports))] for name, ports in fed.items()}

    def _as_declared(self, name: str, port: Port, result: Term) -> Term:
        """Check an output against its declaration. A free size that no input has matches any."""
        wanted = self.types[name]
        message = f"output {name!r} is to be {wanted}, but {port} gives {result.type}"
        if wanted.dtype is not result.dtype:
            raise DTypeError(message)
        if wanted.rank != result.rank:
            raise ShapeError(message)
        known = sizes.symbols_in(size for it in self.inputs for size in self.types[it].shape)
        pairs = zip(wanted.shape, result.shape, strict=True)
        shape = [own if isinstance(n, Symbol) and n not in known else n for n, own in pairs]
        try:
            return result.ensure_shape(tuple(shape))
        except ShapeError:
            raise ShapeError(message) from None


def _result(results: dict[str, list[Term]], port: Port) -> Term:
    made = results[port.node]
    if port.number >= len(made):
        raise GraphError(f"output {port} is out of range: the node has {len(made)}")
    return made[port.number]

"""Making a graph port by port."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.errors import GraphError
from tensorkiln.frontend.netlist import Port, Wiring
from tensorkiln.graph import Graph, TensorType
from tensorkiln.graph.sizes import size_named
from tensorkiln.operators import Op
from tensorkiln.operators.catalogue import operator_named
from tensorkiln.tensor.dtypes import Array, DType, require_unmasked


class Builder:
    """Calls chain, and may come in any order. `build` checks the whole."""

    def __init__(self) -> None:
        self._wiring = Wiring()

    def node(self, name: str, op: Op | type[Op] | str, **attributes: Any) -> Self:
        """Add a node. `op` is an operator or its name."""
        if name in self._wiring.nodes:
            raise GraphError(f"there is already a node named {name!r}")
        try:
            self._wiring.nodes[name] = operator_named(op, attributes)
        except GraphError as error:
            raise error.at(f"node {name!r}") from None
        return self

    def link(self, source: str, source_port: int, target: str, target_port: int) -> Self:
        """Give a result of one node to an input of another."""
        self._wiring.feeds.append((Port(source, source_port), Port(target, target_port)))
        return self

    def input(self, name: str, node: str, port: int) -> Self:
        """Give an input of the graph to a node. One name may feed many ports."""
        self._wiring.feeds.append((name, Port(node, port)))
        return self

    def output(self, name: str, node: str, port: int) -> Self:
        """Make a node's result an output of the graph."""
        self._wiring.outputs.append((name, Port(node, port)))
        return self

    def bind(self, name: str, array: Array) -> Self:
        """Have every run read an input from this array, or write an output into it."""
        if not hasattr(array, "__array__"):
            kind = type(array).__name__
            raise GraphError(f"{name!r} must be bound to an array, not to a {kind}")
        require_unmasked(array)
        try:
            self._wiring.arrays[name] = array = np.asarray(array, copy=False)
        except ValueError:
            kind = type(array).__name__
            raise GraphError(f"{name!r} cannot use the memory of this {kind} in place") from None
        self._wiring.types[name] = TensorType.of(array)
        return self

    def declare(self, name: str, dtype: DTypeLike, shape: Iterable[int | str | None]) -> Self:
        """In place of `bind`: an input that each run is given, or an output that it returns.

        A size that is a name, or None, is free.
        """
        try:
            self._wiring.types[name] = TensorType(DType.of(dtype), tuple(map(size_named, shape)))
        except (TypeError, AttributeError):
            given = f"{dtype!r} and {shape!r}"
            raise GraphError(f"{name!r} needs an element type and a shape, not {given}") from None
        self._wiring.arrays.pop(name, None)
        return self

    def build(self) -> Graph:
        """The graph, with all its nodes: those that reach no output go when it is compiled."""
        return self._wiring.graph()

"""Changing a loop's state where it lies, so that `x.at[i].set(y)` costs what `y` costs.

An output's lineage leads back to an input through scatters, reshapes, loops and branches. If the
output is to end up in that input's memory, each node on the way can write there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from tensorkiln.graph import Graph, Node, Value, sizes
from tensorkiln.operators.control import Loop, Switch
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.movement import Reshape
from tensorkiln.schedule.primitives import copy_before

Homes: TypeAlias = Mapping[int, int]  # for an output, the input whose memory it must end up in


class _Link(NamedTuple):
    """A node makes `result` out of the input at `port`."""

    node: Node
    port: int
    result: Value


class Overwriting:
    """Moves nodes, and adds Copy nodes, so that nothing is read after it is overwritten.

    `hosts` has each result that is written into the memory of an input, with that input.
    """

    def __init__(self, graph: Graph, homes: Homes, may_fuse: Callable[[Node], bool]) -> None:
        self._graph, self._may_fuse = graph, may_fuse
        self.hosts: dict[Value, Value] = {}
        self.overwritten: set[Value] = set()
        traced = {port: _lineage(graph.outputs[port]) for port in homes}
        self.settled = {port for port in homes if traced[port][0] is graph.inputs[homes[port]]}
        for port in sorted(self.settled):
            self._delay(traced[port][1])
        self._positions = {node: number for number, node in enumerate([*graph, graph.end])}
        for port in sorted(self.settled):
            self._protect(*traced[port])

    def _delay(self, links: list[_Link]) -> None:
        """The later a scatter runs, the fewer of the old state's readers need a copy."""
        for node in (link.node for link in reversed(links)):
            if isinstance(node.op, Put | Reshape):
                readers = set(node.output.readers)
                first = next((it for it in self._graph if it in readers), self._graph.end)
                self._graph.move(node, first)

    def _protect(self, host: Value, links: list[_Link]) -> None:
        old = host
        for link in links:
            if not isinstance(link.node.op, Reshape):
                self._finish_reading(old, link)
                self.overwritten.add(old)
                self.hosts[link.result], old = host, link.result

    def _finish_reading(self, old: Value, link: _Link) -> None:
        """Fusion would compute a value where it is read, which may be too late."""
        deadline = self._positions[link.node]
        waiting, seen = [old], {old}
        for value in waiting:
            late = [use for use in value.uses if self._positions[use[0]] >= deadline]
            self._copy_for([use for use in late if use != (link.node, link.port)], value, link.node)
            for reader in value.readers:
                is_early = self._positions[reader] < deadline and self._may_fuse(reader)
                if is_early and reader.output not in seen:
                    seen.add(reader.output)
                    waiting.append(reader.output)

    def _copy_for(self, uses: list[tuple[Node, int]], value: Value, before: Node) -> None:
        if not uses:
            return
        copy = copy_before(before, value)
        self._positions[copy] = self._positions[before] - 1
        for reader, port in uses:
            self._graph.relink(reader, port, copy.output)


def _lineage(value: Value) -> tuple[Value, list[_Link]]:
    """The value that it starts from, and the links from there on."""
    links = []
    while (node := value.producer) and (port := _port_continued(node, value)) is not None:
        links.append(_Link(node, port, value))
        value = node.inputs[port]
    return value, links[::-1]


def _port_continued(node: Node, result: Value) -> int | None:
    op, number = node.op, node.outputs.index(result)
    if isinstance(op, Put | Reshape):
        return 0
    if not sizes.symbols_in(result.shape).isdisjoint(op.defines):
        return None
    if isinstance(op, Loop):
        return 1 + number if number < op.carried else None
    if not isinstance(op, Switch):
        return None
    ports = {_input_number(it, _lineage(it.outputs[number])[0]) for it in op.branches}
    port = ports.pop()
    return None if ports or port is None else 1 + port


def _input_number(graph: Graph, value: Value) -> int | None:
    return graph.inputs.index(value) if value in graph.inputs else None

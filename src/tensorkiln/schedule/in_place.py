"""In-place updates of a loop's state or a donated input: `x.at[i].set(y)` costs what `y` does.

An output's *update chain* leads back to an input through scatters, reshapes, loops and branches.
If the output is aliased to that input, each node of the chain can write into the input's buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from tensorkiln.graph import Graph, Node, Value, sizes
from tensorkiln.operators import Writer
from tensorkiln.operators.control import Loop, Switch
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.movement import Concat, Reshape, View, appended_pieces
from tensorkiln.passes.redundancy import remove_dead_code
from tensorkiln.schedule.primitives import copy_before
from tensorkiln.schedule.reordering import hoist, sink

Aliases: TypeAlias = Mapping[int, int]  # from an output's number to the input that it overwrites


class _Update(NamedTuple):
    """`result` is an updated version of the node's input at `port`."""

    node: Node
    port: int
    result: Value


class InPlaceUpdates:
    """Moves nodes and inserts copies, so that no value is read after it is overwritten.

    `destinations` maps each result that is written in place to the graph input whose buffer it
    uses. `aliased_outputs` are the numbers of the outputs that thereby end up in the right buffer.
    """

    def __init__(self, graph: Graph, aliases: Aliases, may_fuse: Callable[[Node], bool]) -> None:
        self._graph, self._may_fuse = graph, may_fuse
        self.destinations: dict[Value, Value] = {}
        self.overwritten: set[Value] = set()
        chains = update_chains(graph, aliases)
        self.aliased_outputs = set(chains)
        sink_updates(graph, chains.values())
        self._positions = {node: number for number, node in enumerate([*graph, graph.end])}
        for port, updates in chains.items():
            self._protect(graph.inputs[aliases[port]], updates)

    def _protect(self, destination: Value, updates: list[_Update]) -> None:
        old = destination
        for update in updates:
            if not isinstance(update.node.op, Reshape):
                self._copy_for_late_readers(old, update)
                self.overwritten.add(old)
                self.destinations[update.result], old = destination, update.result

    def _copy_for_late_readers(self, old: Value, update: _Update) -> None:
        """Earlier readers count too if they may be fused into a kernel that runs too late."""
        deadline = self._positions[update.node]
        worklist, seen, views = [old], {old}, {old}
        for value in worklist:
            if value in views:
                self._hoist_readers(value, update.node)
            late = [use for use in value.uses if self._positions[use[0]] >= deadline]
            self._insert_copy(
                [use for use in late if use != (update.node, update.port)], value, update.node
            )
            for reader in value.readers:
                is_early = self._positions[reader] < deadline and self._may_fuse(reader)
                if is_early and reader.output not in seen:
                    seen.add(reader.output)
                    worklist.append(reader.output)
                    if value in views and isinstance(reader.op, View):
                        views.add(reader.output)

    def _hoist_readers(self, value: Value, update: Node) -> None:
        """Then only what they take from the old state is copied, and not all of it."""
        deadline = self._positions[update]
        for reader in value.readers:
            if self._positions[reader] >= deadline and self._may_fuse(reader):
                moved = hoist(reader, update, self._may_fuse)
                self._positions |= dict.fromkeys(moved, deadline - 1)

    def _insert_copy(self, uses: list[tuple[Node, int]], value: Value, before: Node) -> None:
        if not uses:
            return
        copy = copy_before(before, value)
        self._positions[copy] = self._positions[before] - 1
        for reader, port in uses:
            self._graph.relink(reader, port, copy.output)


def update_chains(graph: Graph, aliases: Aliases) -> dict[int, list[_Update]]:
    """By output, the updates of each chain that starts from the input that it is aliased to."""
    chains = {port: update_chain(graph.outputs[port]) for port in sorted(aliases)}
    return {
        port: it for port, (start, it) in chains.items() if start is graph.inputs[aliases[port]]
    }


def sink_updates(graph: Graph, chains: Iterable[list[_Update]]) -> None:
    """The later a scatter runs, the fewer readers of the old state need a copy."""
    if nodes := {it.node for chain in chains for it in chain}:
        sink(graph, {node for node in nodes if isinstance(node.op, Put | Reshape)})


def give_only_appended(loop: Loop) -> list[int]:
    """Where a body only appends to a state, make it give just the new rows. Lists those states."""
    body, appended = loop.body, []
    for port, old in enumerate(body.inputs[: loop.carried]):
        new = body.outputs[1 + port]
        start, *added = appended_pieces(new)
        if start is old and added and old.shape[1:] == new.shape[1:] and new.producer:
            writer = Writer(body, origin=new.producer.origin)
            rows = Concat(0)(*map(writer.term, added)).value if len(added) > 1 else added[0]
            body.relink(body.end, 1 + port, rows)
            appended.append(port)
    if appended:
        remove_dead_code(body)
    return appended


def update_chain(value: Value) -> tuple[Value, list[_Update]]:
    """The value that the chain starts from, and its updates in order."""
    updates = []
    while (node := value.producer) and (port := _updated_port(node, value)) is not None:
        updates.append(_Update(node, port, value))
        value = node.inputs[port]
    return value, updates[::-1]


def _updated_port(node: Node, result: Value) -> int | None:
    op, number = node.op, node.outputs.index(result)
    if isinstance(op, Put | Reshape):
        return 0
    if not sizes.symbols_in(result.shape).isdisjoint(op.defines):
        return None
    if isinstance(op, Loop):
        return 1 + number if number < op.carried else None
    if not isinstance(op, Switch):
        return None
    ports = {_input_number(it, update_chain(it.outputs[number])[0]) for it in op.branches}
    port = ports.pop()
    return None if ports or port is None else 1 + port


def _input_number(graph: Graph, value: Value) -> int | None:
    return graph.inputs.index(value) if value in graph.inputs else None

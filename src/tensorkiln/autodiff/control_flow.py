"""Gradients of branches and loops. The way back runs each branch or round again."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import TYPE_CHECKING

from tensorkiln.autodiff import reverse_mode
from tensorkiln.autodiff.cotangents import added
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Graph, Node, Value, sizes
from tensorkiln.operators import Op, Term, Writer, op_of
from tensorkiln.operators.control import ControlFlow, Fail, Loop, StopGradient, Switch
from tensorkiln.operators.indexing import Gather, Put, Take
from tensorkiln.operators.movement import Reshape, Slice

if TYPE_CHECKING:
    from tensorkiln.autodiff.reverse_mode import Flows, PullBack


def record_switch(
    writer: Writer, op: Switch, operands: list[Term], varied: list[bool]
) -> tuple[list[Term], PullBack]:
    results = writer.apply(op, *operands)
    (index, *arguments), varied = operands, varied[1:]

    def pull_back(writer: Writer, upstreams: Flows) -> Flows:
        _require_repeatable(writer, op)
        arrived = [flow for flow in upstreams if flow]

        def backwards(branch: Graph) -> Graph:
            inner = Writer(Graph(branch.name), origin=writer.origin)
            again = reverse_mode.Recording(branch, inner, _inputs_like(inner, arguments), varied)
            flows = _spread(_inputs_like(inner, arrived), [it is not None for it in upstreams])
            return _giving(inner, again.pull_back(flows))

        types = tuple(x.type for x in compress(arguments, varied))
        switch = Switch(tuple(map(backwards, op.branches)), types)
        return [None, *_spread(writer.apply(switch, index, *arguments, *arrived), varied)]

    return results, pull_back


def record_loop(
    writer: Writer, op: Loop, operands: list[Term], varied: list[bool]
) -> tuple[list[Term], PullBack]:
    state = op.body.inputs[: op.carried]
    if not sizes.symbols_in(size for x in state for size in x.shape).isdisjoint(op.varying):
        return writer.apply(op, *operands), _refuse_changing_sizes
    taping = op.body.copy()
    taped = taped_values(op, taping)
    for value in taped:
        taping.add_output("", value)
    items = op.items + tuple(value.type for value in taped)
    made = writer.apply(dataclasses.replace(op, body=taping, items=items), *operands)
    count = op.carried + len(op.items)

    def pull_back(writer: Writer, upstreams: Flows) -> Flows:
        _require_repeatable(writer, op)
        live = live_inputs(op, varied[1:], [flow is not None for flow in upstreams])
        tapes, others = made[count:], operands[1 + op.carried :]
        way_back = _WayBack(op, tapes, others, live[: op.carried], live[op.carried :])
        return [None, *_spread(way_back.write(writer, upstreams), live)]

    return made[:count], pull_back


def _refuse_changing_sizes(writer: Writer, upstreams: Flows) -> Flows:
    raise UnsupportedError(f"{writer.origin}: the sizes of the loop's state must stay the same")


@dataclasses.dataclass
class _WayBack:
    """A loop from the last round to the first.

    It carries the round's number, the gradients of the state, and the sums of the others'.
    """

    forwards: Loop
    tapes: list[Term]
    others: list[Term]
    live_state: list[bool]
    live_others: list[bool]

    def write(self, writer: Writer, upstreams: Flows) -> list[Term]:
        """The gradients of the inputs that are live."""
        op = self.forwards
        ends = compress(zip(upstreams, op.body.inputs, strict=False), self.live_state)
        of_state = [flow or writer.constant(0, x.dtype).expand(x.shape) for flow, x in ends]
        sums = [writer.term(x.value).zeros() for x in compress(self.others, self.live_others)]
        of_stacks = upstreams[op.carried :]
        rounds = writer.sizes([op.rounds], ())
        carried = [rounds - 1, *of_state, *sums]
        loop = Loop(self._round(writer, carried, of_stacks), (), sizes.fresh_symbol("rounds"))
        read = [*self.tapes, *self.others, *filter(None, of_stacks)]
        return writer.apply(loop, rounds > 0, *carried, *read)[1:]

    def _round(self, writer: Writer, carried: list[Term], of_stacks: Flows) -> Graph:
        body, count = replayed(self.forwards), sum(self.live_state)
        inner = Writer(Graph(body.name), origin=writer.origin)
        number, *flows = _inputs_like(inner, carried)
        taped = [tape.gather(number) for tape in _inputs_like(inner, self.tapes)]
        state, reads = taped[: self.forwards.carried], taped[self.forwards.carried :]
        arguments = state + _inputs_like(inner, self.others) + reads
        varied = self.live_state + self.live_others + [False] * len(reads)
        of_items = [it and inner.input("", it.dtype, it.shape).gather(number) for it in of_stacks]
        again = reverse_mode.Recording(body, inner, arguments, varied)
        back = again.pull_back([None, *_spread(flows, self.live_state), *of_items])
        sums = list(map(added, flows[count:], back[count:]))
        return _giving(inner, [number > 0, number - 1, *back[:count], *sums])


def _require_repeatable(writer: Writer, op: ControlFlow) -> None:
    for node in (node for nested in op.graphs for graph in nested.walk() for node in graph):
        if not op_of(node).pure and not isinstance(node.op, Fail):
            raise UnsupportedError(
                f"{writer.origin}: {node.origin} would give other results when run again; "
                "move it out of the loop or branch"
            )


def _inputs_like(writer: Writer, terms: Iterable[Term]) -> list[Term]:
    return [writer.input("", term.dtype, term.shape) for term in terms]


def _giving(writer: Writer, results: Iterable[Term]) -> Graph:
    for result in results:
        writer.graph.add_output("", result.value)
    return writer.graph


def _spread(terms: Iterable[Term], places: Sequence[bool]) -> list[Term | None]:
    remaining = iter(terms)
    return [next(remaining) if is_taken else None for is_taken in places]


def live_inputs(loop: Loop, varied: Sequence[bool], wanted: Sequence[bool]) -> list[bool]:
    """For each input of the body, given the inputs that are varied and the results wanted."""
    sources = _sources(loop.body)[1:]
    feeds = [(source, port) for port in range(loop.carried) for source in sources[port]]
    forwards = _reached(set(compress(range(len(varied)), varied)), feeds)
    ends = set(compress(range(loop.carried), wanted))
    ends.update(*compress(sources[loop.carried :], wanted[loop.carried :]))
    backwards = _reached(ends, [(port, source) for source, port in feeds])
    return [port in forwards and port in backwards for port in range(len(varied))]


def _sources(graph: Graph) -> list[frozenset[int]]:
    """For each output, the inputs that it depends on by way of floats alone."""
    sources: dict[Value, frozenset[int]] = {
        value: frozenset([port]) for port, value in enumerate(graph.inputs) if value.dtype.is_float
    }
    for node in graph:
        if not isinstance(node.op, StopGradient):
            joined = frozenset[int]().union(*(sources.get(value, ()) for value in node.inputs))
            sources.update((value, joined) for value in node.outputs if value.dtype.is_float)
    return [sources.get(value, frozenset()) for value in graph.outputs]


def _reached(start: set[int], edges: Sequence[tuple[int, int]]) -> set[int]:
    while more := {target for source, target in edges if source in start} - start:
        start |= more
    return start


class Recall(Op):
    """Has the elements of its second input, and hands its gradient to the first."""

    computes = False


def taped_values(loop: Loop, body: Graph) -> list[Value]:
    """`body` is a copy of the loop's."""
    return [*body.inputs[: loop.carried], *_reads_of_tables(loop, body)]


def replayed(loop: Loop) -> Graph:
    """The body, with the elements that it reads from tables as its last inputs."""
    body = loop.body.copy()
    for read in _reads_of_tables(loop, body):
        assert read.producer is not None
        uses, recalled = list(read.uses), Value(read.type)
        node = Node(Recall(), [read, body.add_input("", read.type)], [recalled])
        body.insert(node, read.producer).meta.update(read.producer.meta)
        body.move(read.producer, node)
        for reader, port in uses:
            body.relink(reader, port, recalled)
    return body


def _reads_of_tables(loop: Loop, body: Graph) -> list[Value]:
    """A table is a part of the state that is scattered into."""
    found = {symbol for node in body for symbol in node.op.defines}
    versions: dict[Value, Value] = {it: it for it in body.inputs[: loop.carried]}
    tables, reads = set[Value](), list[tuple[Value, Value]]()
    for node in body:
        state = versions.get(node.inputs[0]) if node.inputs else None
        if state is not None and isinstance(node.op, Put | Reshape):
            versions[node.output] = state
            tables.update([state] if isinstance(node.op, Put) else [])
        elif state is not None and isinstance(node.op, Gather | Take | Slice):
            reads.append((state, node.output))
    of_tables = (read for state, read in reads if state in tables)
    return [read for read in of_tables if sizes.symbols_in(read.shape).isdisjoint(found)]

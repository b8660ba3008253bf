"""The VJPs of branches and loops. The backward pass recomputes each branch or iteration.

A loop tapes the state that each iteration starts with. For a table that the loop scatters into, it
also tapes the few elements that the iteration reads, which are often all that is needed. The
optimiser then drops whichever tape goes unused.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import TypeAlias

from tensorkiln.autodiff.cotangents import Cotangents, Pullback, accumulate
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Graph, Node, Value, sizes
from tensorkiln.operators import Op, Term, Writer, op_of
from tensorkiln.operators.control import ControlFlow, Fail, Loop, StopGradient, Switch
from tensorkiln.operators.indexing import Gather, Put, Take
from tensorkiln.operators.movement import Reshape, Slice

# Writes a nested graph's forward and backward passes, and returns the varied arguments' cotangents.
NestedVjp: TypeAlias = Callable[[Graph, Writer, list[Term], list[bool], Cotangents], list[Term]]


def switch_vjp(
    writer: Writer, op: Switch, operands: list[Term], varied: list[bool], vjp: NestedVjp
) -> tuple[list[Term], Pullback]:
    results = writer.apply(op, *operands)
    (index, *arguments), varied = operands, varied[1:]

    def pullback(writer: Writer, cotangents: Cotangents) -> Cotangents:
        _require_repeatable(writer, op)
        nonzero = [it for it in cotangents if it]

        def backwards(branch: Graph) -> Graph:
            inner = Writer(Graph(branch.name), origin=writer.origin)
            primals = _inputs_like(inner, arguments)
            seeds = _spread(_inputs_like(inner, nonzero), [it is not None for it in cotangents])
            return inner.finish(vjp(branch, inner, primals, varied, seeds))

        types = tuple(x.type for x in compress(arguments, varied))
        switch = Switch(tuple(map(backwards, op.branches)), types)
        return [None, *_spread(writer.apply(switch, index, *arguments, *nonzero), varied)]

    return results, pullback


def loop_vjp(
    writer: Writer, op: Loop, operands: list[Term], varied: list[bool], vjp: NestedVjp
) -> tuple[list[Term], Pullback]:
    carried = op.carried
    state_sizes = (size for x in op.body.inputs[:carried] for size in x.shape)
    if not sizes.symbols_in(state_sizes).isdisjoint(op.varying):
        return writer.apply(op, *operands), _refuse_changing_sizes
    taping = op.body.copy()
    taped = [*taping.inputs[:carried], *_reads_of_tables(op, taping)]
    for value in taped:
        taping.add_output("", value)
    items = op.items + tuple(value.type for value in taped)
    outputs = writer.apply(dataclasses.replace(op, body=taping, items=items), *operands)
    count = carried + len(op.items)

    def pullback(writer: Writer, cotangents: Cotangents) -> Cotangents:
        _require_repeatable(writer, op)
        active = _active_inputs(op, varied[1:], [it is not None for it in cotangents])
        tapes, invariants = outputs[count:], operands[1 + carried :]
        backward = _BackwardLoop(vjp, op, tapes, invariants, active[:carried], active[carried:])
        return [None, *_spread(backward.write(writer, cotangents), active)]

    return outputs[:count], pullback


def _refuse_changing_sizes(writer: Writer, cotangents: Cotangents) -> Cotangents:
    raise UnsupportedError(f"{writer.origin}: the sizes of the loop's state must stay the same")


@dataclasses.dataclass
class _BackwardLoop:
    """The backward pass of a loop: another loop, from the last iteration to the first.

    It carries the iteration's number, the state's cotangents, and the sums of the invariants'.
    """

    vjp: NestedVjp
    forwards: Loop
    tapes: list[Term]
    invariants: list[Term]
    active_state: list[bool]
    active_invariants: list[bool]

    def write(self, writer: Writer, cotangents: Cotangents) -> list[Term]:
        """The cotangents of the active inputs."""
        op = self.forwards
        ends = compress(zip(cotangents, op.body.inputs, strict=False), self.active_state)
        d_state = [it or writer.constant(0, x.dtype).expand(x.shape) for it, x in ends]
        invariants = compress(self.invariants, self.active_invariants)
        sums = [writer.term(x.value).zeros() for x in invariants]
        d_stacks = cotangents[op.carried :]
        rounds = writer.sizes([op.rounds], ())
        carried = [rounds - 1, *d_state, *sums]
        loop = Loop(self._body(writer, carried, d_stacks), (), sizes.fresh_symbol("rounds"))
        read = [*self.tapes, *self.invariants, *filter(None, d_stacks)]
        return writer.apply(loop, rounds > 0, *carried, *read)[1:]

    def _body(self, writer: Writer, carried: list[Term], d_stacks: Cotangents) -> Graph:
        body, count = _replay_body(self.forwards), sum(self.active_state)
        inner = Writer(Graph(body.name), origin=writer.origin)
        number, *seeds = _inputs_like(inner, carried)
        taped = [tape.gather(number) for tape in _inputs_like(inner, self.tapes)]
        state, reads = taped[: self.forwards.carried], taped[self.forwards.carried :]
        arguments = state + _inputs_like(inner, self.invariants) + reads
        varied = self.active_state + self.active_invariants + [False] * len(reads)
        d_items = [it and inner.input("", it.dtype, it.shape).gather(number) for it in d_stacks]
        d_results = [None, *_spread(seeds, self.active_state), *d_items]
        d_inputs = self.vjp(body, inner, arguments, varied, d_results)
        sums = list(map(accumulate, seeds[count:], d_inputs[count:]))
        return inner.finish([number > 0, number - 1, *d_inputs[:count], *sums])


def _require_repeatable(writer: Writer, op: ControlFlow) -> None:
    for node in (node for nested in op.graphs for graph in nested.walk() for node in graph):
        if not op_of(node).pure and not isinstance(node.op, Fail):
            raise UnsupportedError(
                f"{writer.origin}: {node.origin} would give other results when run again; "
                "move it out of the loop or branch"
            )


def _inputs_like(writer: Writer, terms: Iterable[Term]) -> list[Term]:
    return [writer.input("", term.dtype, term.shape) for term in terms]


def _spread(terms: Iterable[Term], mask: Sequence[bool]) -> list[Term | None]:
    remaining = iter(terms)
    return [next(remaining) if is_present else None for is_present in mask]


def _active_inputs(loop: Loop, varied: Sequence[bool], wanted: Sequence[bool]) -> list[bool]:
    """Activity analysis: which inputs of the body are varied, and also reach a wanted result.

    The others, such as a stopping test, have no cotangent, and are neither taped nor recomputed.
    """
    sources = _sources(loop.body)[1:]
    feeds = [(source, port) for port in range(loop.carried) for source in sources[port]]
    forwards = _reachable(set(compress(range(len(varied)), varied)), feeds)
    ends = set(compress(range(loop.carried), wanted))
    ends.update(*compress(sources[loop.carried :], wanted[loop.carried :]))
    backwards = _reachable(ends, [(port, source) for source, port in feeds])
    return [port in forwards and port in backwards for port in range(len(varied))]


def _sources(graph: Graph) -> list[frozenset[int]]:
    """For each output, the inputs on which it depends differentiably."""
    sources: dict[Value, frozenset[int]] = {
        value: frozenset([port]) for port, value in enumerate(graph.inputs) if value.dtype.is_float
    }
    for node in graph:
        if not isinstance(node.op, StopGradient):
            joined = frozenset[int]().union(*(sources.get(value, ()) for value in node.inputs))
            sources.update((value, joined) for value in node.outputs if value.dtype.is_float)
    return [sources.get(value, frozenset()) for value in graph.outputs]


def _reachable(start: set[int], edges: Sequence[tuple[int, int]]) -> set[int]:
    targets = defaultdict(list)
    for source, target in edges:
        targets[source].append(target)
    pending = list(start)
    for port in pending:
        pending += targets.pop(port, [])
    return set(pending)


class StraightThrough(Op):
    """Has the value of its second input, and passes its cotangent to the first."""

    computes = False


def _replay_body(loop: Loop) -> Graph:
    """The body, taking the taped reads of tables as extra inputs in place of the reads."""
    body = loop.body.copy()
    for read in _reads_of_tables(loop, body):
        assert read.producer is not None
        uses, replaced = list(read.uses), Value(read.type)
        node = Node(StraightThrough(), [read, body.add_input("", read.type)], [replaced])
        body.insert(node, read.producer).meta.update(read.producer.meta)
        body.move(read.producer, node)
        for reader, port in uses:
            body.relink(reader, port, replaced)
    return body


def _reads_of_tables(loop: Loop, body: Graph) -> list[Value]:
    """The gathers and slices of the parts of the state that are scattered into."""
    local_symbols = {symbol for node in body for symbol in node.op.defines}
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
    return [read for read in of_tables if sizes.symbols_in(read.shape).isdisjoint(local_symbols)]

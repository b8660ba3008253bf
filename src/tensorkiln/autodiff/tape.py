"""What the way back through a loop needs from each round.

That is the state that the round began with. But of a table that the loop fills, it is often only
the few elements that the round read. Both are taped, and the optimiser drops what goes unused.
"""

from __future__ import annotations

from tensorkiln.graph import Graph, Node, Value, sizes
from tensorkiln.operators import Op
from tensorkiln.operators.control import Loop
from tensorkiln.operators.indexing import Gather, Put, Take
from tensorkiln.operators.movement import Reshape, Slice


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

"""Moving work out of a loop: invariant code, and products that do not depend on the state.

The loop is strip-mined. An outer loop does that work for a block of rounds, and the old loop then
runs those rounds. So nothing is computed, and nothing can fail, unless the loop runs. A block's
memory is bounded. Blocks start small and grow, so a loop that ends early has wasted little.
"""

from __future__ import annotations

import dataclasses

from tensorkiln.graph import Graph, Node, Size, Value, sizes
from tensorkiln.operators import Term, Writer, op_of
from tensorkiln.operators.control import Loop
from tensorkiln.operators.elementwise import Cast, Elementwise
from tensorkiln.operators.inference import is_small
from tensorkiln.operators.movement import Expand, Movement, View
from tensorkiln.operators.quantization import Affine
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.operators.terms import concatenate
from tensorkiln.passes.loops.batching import Streams, batched
from tensorkiln.passes.loops.panels import multiply_by_panels
from tensorkiln.passes.loops.variance import Variance
from tensorkiln.passes.redundancy import remove_dead_code
from tensorkiln.passes.validation import pin_sizes
from tensorkiln.tensor.dtypes import DType

_FIRST_ROWS, _GROWTH, _MAX_ROWS = 16, 8, 512  # of a block's products
_MAX_BLOCK = 2**19  # elements of one tensor


def hoist_from_loops(graph: Graph) -> None:
    for node in graph:
        if isinstance(loop := node.op, Loop) and _can_append_items(loop):
            remove_dead_code(loop.body)
            variance = Variance(loop)
            if (streams := Streams(loop.body, variance)).split_products():
                variance = Variance(loop)
                streams = Streams(loop.body, variance)
            invariants = _costly_invariants(loop, variance)
            invariants += multiply_by_panels(loop.body, variance, streams)
            if invariants or streams.products():
                _Nest(node, loop, variance).write(invariants, streams)


def _can_append_items(loop: Loop) -> bool:
    shapes = sizes.symbols_in(size for item in loop.items for size in item.shape)
    has_strings = any(it.dtype is DType.string for it in loop.items)
    return shapes.isdisjoint(loop.varying) and not has_strings


def _costly_invariants(loop: Loop, variance: Variance) -> list[Value]:
    """Those that are cheaper to load than to compute. What to make of constants is up to folding.

    A view or a broadcast is free where it is fused, so it stays unless a costly node reads it.
    """
    in_memory, found = set(loop.body.inputs[loop.carried :]), list[Value]()
    for node in loop.body:
        if variance.from_arguments.isdisjoint(node.outputs):
            continue
        result = node.outputs[0]
        loaded = [it for it in node.inputs if it in in_memory]
        if isinstance(node.op, Elementwise):
            loaded = [it for it in loaded if it.type.size == result.type.size]
        is_fused = isinstance(node.op, Elementwise | Movement) and not loaded
        if is_fused or isinstance(node.op, Expand):
            continue
        in_memory.update(node.outputs)
        is_tiny = all(is_small(it.type) for it in (*node.inputs, result))
        if not is_tiny and not isinstance(node.op, View | Cast | Affine):
            found += node.outputs
    return found


class _Nest:
    """Writes the outer loop. Its state is the old one, the stacks so far, and a block's rows."""

    def __init__(self, node: Node, loop: Loop, variance: Variance) -> None:
        self._node, self._loop, self._body, self._carried = node, loop, loop.body, loop.carried
        self._outer = outer = Writer(Graph("blocks"), origin=node.origin)
        self._state = [outer.input("", it.dtype, it.shape) for it in node.outputs]
        self._rows = outer.input("", DType.int64, ())
        self._arguments = self._state[: loop.carried] + [
            outer.input("", it.dtype, it.shape) for it in loop.body.inputs[loop.carried :]
        ]
        self._copies = dict(zip(loop.body.inputs, self._arguments, strict=True))
        for guard in [it for it in loop.body.guards if variance.symbols.isdisjoint(it.symbols)]:
            outer.graph.guards[guard] = loop.body.guards.pop(guard)

    def write(self, invariants: list[Value], streams: Streams) -> None:
        products = streams.products()
        count, blocks = self._blocks(streams, products) if products else (None, {})
        hoisted = {it: self._in_first_round(it) for it in invariants}
        for value, term in hoisted.items():
            self._redirect(value, self._passed_in(term))
        if count is not None:
            self._count_rounds(count, blocks)
        self._write_loops(count is not None)

    # Before the inner loop

    def _in_first_round(self, value: Value) -> Term:
        """A copy of the nodes that compute it, in the outer body."""
        pending = [value]
        while pending:
            if (last := pending.pop()) in self._copies:
                continue
            if (node := last.producer) is None:
                self._copies[last] = self._outer.term(Value(last.type, last.name, last.known))
                self._copies[last].value.meta.update(last.meta)
            elif missing := [it for it in node.inputs if it not in self._copies]:
                pending += [last, *missing]
            else:
                made = self._writer(node).apply(
                    op_of(node), *map(self._copies.__getitem__, node.inputs)
                )
                for old, new in zip(node.outputs, made, strict=True):
                    self._copies[old] = new.reshape(old.shape)
        return self._copies[value]

    def _blocks(self, streams: Streams, products: list[Node]) -> tuple[Size, dict[Value, Term]]:
        """The rounds of this block, and each product for all of them."""
        nodes = streams.behind(products)
        rows = sizes.maximum(1, *map(streams.rows, products))
        largest = sizes.maximum(1, *(it.output.type.size for it in nodes))
        fitting = sizes.minimum(self._as_size(self._rows, "rows") // rows, _MAX_BLOCK // largest)
        limits, starts = [sizes.maximum(fitting, 1)], {}
        for node in nodes:
            if source := streams.sources.get(node):
                index = self._in_first_round(node.inputs[source.index_port]).value
                # By a gather, so that a bad index fails as it would have in the loop.
                positions = self._writer(node).iota(source.size)
                start = positions.gather(positions.writer.term(index).reshape(()))
                starts[node] = self._as_size(start, "start")
                limits.append(source.rounds_from(starts[node]))
        count = self._as_size(self._outer.sizes([sizes.minimum(*limits)], ()), "block")
        blocks: dict[Value, Term] = {}
        for node in nodes:
            terms = (blocks.get(it) or self._in_first_round(it) for it in node.inputs)
            operands = [self._writer(node).term(it.value) for it in terms]
            if source := streams.sources.get(node):
                block = source.block(operands, starts[node], count)
            else:
                block = batched(node, operands, [it in blocks for it in node.inputs], count)
            blocks[node.output] = block.reshape((count, *node.output.shape))
        return count, {it.output: blocks[it.output] for it in products}

    def _as_size(self, scalar: Term, hint: str) -> Size:
        symbol = sizes.fresh_symbol(hint)
        ReadSizes((symbol,)).results(scalar)
        return symbol

    def _writer(self, node: Node) -> Writer:
        return Writer(self._outer.graph, origin=node.origin)

    # The inner loop

    def _passed_in(self, term: Term) -> Value:
        self._arguments.append(term)
        return self._body.add_input("", term.type)

    def _redirect(self, old: Value, new: Value) -> None:
        for reader, port in list(old.uses):
            self._body.relink(reader, port, new)

    def _count_rounds(self, count: Size, blocks: dict[Value, Term]) -> None:
        """Make the inner loop end with the block.

        Its state gains two values: the old condition, and the round's place in the block.
        """
        body, carried = self._body, self._carried
        initial = [self._outer.constant(True), self._outer.constant(0, DType.int64)]
        self._arguments[carried:carried] = initial
        _, place = body.inputs[carried:carried] = [Value(it.type) for it in initial]
        for value, block in blocks.items():
            assert value.producer is not None
            rounds = Writer.replacing(value.producer).term(self._passed_in(block))
            self._redirect(value, rounds.gather(rounds.writer.term(place)).value)
        (going, *made), writer = body.outputs, Writer(body, origin=self._node.origin)
        following = writer.term(place) + 1
        in_block = writer.term(going) & (following < count)
        body.set_outputs([in_block.value, *made[:carried], going, following.value, *made[carried:]])

    def _write_loops(self, has_blocks: bool) -> None:
        node, old, outer, carried = self._node, self._loop, self._outer, self._carried
        renamed = {symbol: sizes.fresh_symbol() for symbol in old.varying}
        remove_dead_code(self._body)
        if renamed:
            pin_sizes(self._body, renamed)
        inner = dataclasses.replace(old.substitute(renamed), rounds=sizes.fresh_symbol("rounds"))
        made = outer.apply(inner, outer.constant(True), *self._arguments)
        pairs = zip(self._state[carried:], made[inner.carried :], strict=True)
        stacks = [concatenate(pair, 0) for pair in pairs]
        going = made[carried] if has_blocks else outer.constant(False)
        rows = (self._rows * _GROWTH).clip(0, _MAX_ROWS)
        body = outer.finish([going, *made[:carried], *stacks, rows])

        writer = Writer.replacing(node)
        first, *arguments = map(writer.term, node.inputs)
        empty = [writer.constant(0, it.dtype).expand((0, *it.shape)) for it in old.items]
        arguments[carried:carried] = [*empty, writer.constant(_FIRST_ROWS, DType.int64)]
        results = writer.apply(
            Loop(body, (), sizes.fresh_symbol("rounds"), old.defines), first, *arguments
        )
        writer.graph.replace(node, [it.value for it in results[:-1]])

"""The interpreter that runs graphs by their operators' NumPy references."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tensorkiln.errors import LimitError, RunError
from tensorkiln.graph import Graph, Node, Origin, Symbol, Value, sizes
from tensorkiln.graph.draws import Streams
from tensorkiln.graph.guards import Guard, error_for
from tensorkiln.graph.types import check_limits
from tensorkiln.operators.base import Op, op_of
from tensorkiln.operators.control import ControlFlow
from tensorkiln.operators.inference import compute
from tensorkiln.operators.random_numbers import NextKey, Random
from tensorkiln.tensor.dtypes import Array, DType


class Evaluator:
    """Runs graphs node by node. Its only state is the stream of each random operator."""

    def __init__(self, seed: int | None = None) -> None:
        self._streams = Streams(seed)

    def run(
        self,
        graph: Graph,
        inputs: Sequence[Array],
        outer: Mapping[Symbol, int],
        poll: Callable[[], None] = lambda: None,
    ) -> list[Array]:
        """The graph's outputs. Symbols not in `outer` are read from the inputs' shapes.

        `poll` is called before each graph and after each node, and may raise to end the run.
        """
        poll()
        symbols = dict(outer)
        arrays = dict(zip(graph.inputs, inputs, strict=True))
        for value, array in arrays.items():
            for size, actual in zip(value.shape, array.shape, strict=True):
                if isinstance(size, Symbol):
                    symbols.setdefault(size, actual)

        def read(value: Value) -> Array:
            return value.known if value.is_constant and value.known is not None else arrays[value]

        pending = _check_guards(graph.guards, symbols)
        last_reader = {value: node for node in [*graph, graph.end] for value in node.inputs}
        for node in graph:
            _check_sizes(node, symbols)
            results = self.run_node(node, list(map(read, node.inputs)), symbols, poll)
            poll()
            arrays.update(zip(node.outputs, results, strict=True))
            if node.op.defines:
                pending = _check_guards(pending, symbols)
            for value in node.inputs:
                if last_reader[value] is node:
                    arrays.pop(value, None)
        return list(map(read, graph.outputs))

    def run_node(
        self,
        node: Node,
        inputs: Sequence[Array],
        symbols: dict[Symbol, int],
        poll: Callable[[], None],
    ) -> list[Array]:
        dtypes = [value.dtype for value in node.outputs]
        return self.run_op(op_of(node), node.origin, inputs, dtypes, symbols, poll)

    def run_op(
        self,
        op: Op,
        origin: Origin,
        inputs: Sequence[Array],
        dtypes: Sequence[DType],
        symbols: dict[Symbol, int],
        poll: Callable[[], None] = lambda: None,
    ) -> list[Array]:
        """One operator's results. The symbols that it defines are added to `symbols`."""
        if isinstance(op, ControlFlow):
            outer = {name: size for name, size in symbols.items() if name not in op.defines}
            results = op.run(partial(self.run, outer=outer, poll=poll), outer, *inputs)
        elif isinstance(op, Random):
            results = [op.substitute(symbols).draw(self._streams.next_key(op.stream, op.seed))]
        elif isinstance(op, NextKey):
            symbols[op.key] = self._streams.next_key(op.stream, op.seed)
            return []
        else:
            try:
                results = compute(op.substitute(symbols) if symbols else op, inputs, dtypes)
            except RunError as error:
                raise error.at(str(origin)) from None
        symbols.update(zip(op.defines, op.measure(inputs, results), strict=True))
        if any(symbols[name] > name.high for name in op.defines):
            raise LimitError(f"{origin}: a size is beyond {sizes.MAX_FREE_SIZE}")
        return results


def _check_sizes(node: Node, symbols: Mapping[Symbol, int]) -> None:
    try:
        for value in node.outputs:
            check_limits(value.type.substitute(symbols))
    except LimitError as error:
        raise error.at(str(node.origin)) from None


def _check_guards(
    guards: Mapping[Guard, Origin], symbols: Mapping[Symbol, int]
) -> dict[Guard, Origin]:
    """Check the guards whose symbols have values, and return the others."""
    pending = {}
    for guard, origin in guards.items():
        if not guard.symbols <= symbols.keys():
            pending[guard] = origin
        elif sizes.evaluate(guard.margin, symbols) < 0:
            raise error_for(guard.substitute(symbols).describe()).at(str(origin))
    return pending

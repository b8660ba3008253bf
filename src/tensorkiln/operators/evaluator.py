"""Running operators and whole graphs by their NumPy references."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorkiln.errors import LimitError, RunError
from tensorkiln.graph import Graph, Node, Origin, Symbol, Value, sizes
from tensorkiln.graph.guards import Guard, error_for
from tensorkiln.graph.types import check_limits, format_shape
from tensorkiln.operators.base import Op, op_of
from tensorkiln.operators.control import ControlFlow
from tensorkiln.operators.random_numbers import Random
from tensorkiln.tensor.dtypes import Array, DType

_LONGEST_SINGLE_SUM = 4096  # terms; NumPy's longer float32 sums can drift, so those get float64


def compute(op: Op, inputs: Sequence[Array], dtypes: Sequence[DType]) -> list[Array]:
    """The results of an operator whose attributes hold no unknown symbol."""
    if op.computes:
        inputs = [x.astype(DType.of(x.dtype).widened.numpy, copy=False) for x in inputs]
    if op.longest_sum(*inputs) > _LONGEST_SINGLE_SUM:
        inputs = [x.astype(np.float64) if x.dtype == np.float32 else x for x in inputs]
    with np.errstate(all="ignore"):
        listed = _listed(op.reference(*inputs)) if op.is_trusted else _checked_results(op, inputs)
        return [np.asarray(x, dtype.numpy) for x, dtype in zip(listed, dtypes, strict=True)]


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, list | tuple) else [results]


def _checked_results(op: Op, inputs: Sequence[Array]) -> Sequence[Array]:
    """Native code relies on the results' shapes, and on the inputs staying as they are."""
    frozen = [Value.constant(np.asarray(array)) for array in inputs]
    types = _listed(op.infer(*(value.type for value in frozen)))
    results = list(map(np.asarray, _listed(op.reference(*(value.known for value in frozen)))))
    found = dict(zip(op.defines, op.measure(inputs, results), strict=True))
    wanted, shapes = [it.substitute(found).shape for it in types], [x.shape for x in results]
    if shapes != wanted or any(x.dtype == object for x in results):
        made = ", ".join(f"{x.dtype}{format_shape(x.shape)}" for x in results)
        raise RunError(f"{op.name} gave {made} in place of {', '.join(map(str, types))}")
    return results


def _go_on() -> None:
    """For a run that nothing interrupts."""


class Evaluator:
    """Runs graphs node by node. Its only state is the stream of each random operator."""

    def __init__(self, seed: int | None = None) -> None:
        self._seeds = np.random.SeedSequence(seed)
        self._streams: dict[str, np.random.Generator] = {}

    def run(
        self,
        graph: Graph,
        inputs: Sequence[Array],
        outer: Mapping[Symbol, int],
        poll: Callable[[], None] = _go_on,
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

        waiting = _check_guards(graph.guards, symbols)
        last_reader = {value: node for node in [*graph, graph.end] for value in node.inputs}
        for node in graph:
            _check_sizes(node, symbols)
            results = self.run_node(node, list(map(read, node.inputs)), symbols, poll)
            poll()
            arrays.update(zip(node.outputs, results, strict=True))
            if node.op.defines:
                waiting = _check_guards(waiting, symbols)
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
        poll: Callable[[], None] = _go_on,
    ) -> list[Array]:
        """One operator's results. The symbols that it defines are added to `symbols`."""
        if isinstance(op, ControlFlow):
            outer = {name: size for name, size in symbols.items() if name not in op.defines}
            results = op.run(partial(self.run, outer=outer, poll=poll), outer, *inputs)
        elif isinstance(op, Random):
            results = [op.substitute(symbols).draw(self._stream(op))]
        else:
            try:
                results = compute(op.substitute(symbols), inputs, dtypes)
            except RunError as error:
                raise error.at(str(origin)) from None
        symbols.update(zip(op.defines, op.measure(inputs, results), strict=True))
        if any(symbols[name] > name.high for name in op.defines):
            raise LimitError(f"{origin}: a size is beyond {sizes.MAX_FREE_SIZE}")
        return results

    def _stream(self, op: Random) -> np.random.Generator:
        if op.stream not in self._streams:
            seed = self._seeds.spawn(1)[0] if op.seed is None else op.seed
            self._streams[op.stream] = np.random.default_rng(seed)
        return self._streams[op.stream]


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
    waiting = {}
    for guard, origin in guards.items():
        if not guard.symbols <= symbols.keys():
            waiting[guard] = origin
        elif sizes.evaluate(guard.margin, symbols) < 0:
            raise error_for(guard.substitute(symbols).complaint()).at(str(origin))
    return waiting

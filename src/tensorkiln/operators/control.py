"""Branches and loops. Their graphs are closed: all that they read is an input of the node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tensorkiln.errors import GraphError, RunError, ShapeError
from tensorkiln.graph import Graph, Symbol, TensorType, sizes
from tensorkiln.operators.base import Op, Sample, operator
from tensorkiln.operators.terms import Term
from tensorkiln.tensor.dtypes import BOOL, Array, DType

RunGraph: TypeAlias = Callable[[Graph, Sequence[Array]], list[Array]]
UNEVEN_ITEMS = "a loop's rounds give items of different sizes, {} and {}"


class ControlFlow(Op):
    computes = False
    takes_strings = True

    def run(self, call: RunGraph, symbols: Mapping[Symbol, int], *inputs: Array) -> list[Array]:
        """The reference, given a way to run the nested graphs."""
        raise NotImplementedError

    def result_types(self) -> list[TensorType]:
        raise NotImplementedError

    def measure(self, inputs: Sequence[Array], results: Sequence[Array]) -> Sequence[int]:
        found = {
            size: actual
            for type, result in zip(self.result_types(), results, strict=True)
            for size, actual in zip(type.shape, result.shape, strict=True)
        }
        return [found[symbol] for symbol in self.defines]

    def require_matching(self, given: Sequence[TensorType], wanted: Sequence[TensorType]) -> None:
        """Types must match, except in the sizes that this operator's own symbols stand for."""
        if len(given) != len(wanted):
            raise GraphError(f"expected {len(wanted)} values, not {len(given)}")
        own = set(self.defines)
        for have, want in zip(given, wanted, strict=True):
            pairs = zip(have.shape, want.shape, strict=False)
            same = all(a == b or b in own or sizes.ungrouped(a - b) == 0 for a, b in pairs)
            if not same or (have.dtype, have.rank) != (want.dtype, want.rank):
                raise ShapeError(f"expected {want}, not {have}")


@operator
class Switch(ControlFlow):
    """Runs branch number `index`, clamped to the valid range, on the other inputs.

    A size that differs between the branches is one of the `varying` symbols in `types`.
    """

    branches: tuple[Graph, ...]
    types: tuple[TensorType, ...]
    varying: tuple[Symbol, ...] = ()
    accepts = frozenset({DType.bool, DType.int64})

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.branches

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.varying

    def result_types(self) -> list[TensorType]:
        return list(self.types)

    def infer(self, index: TensorType, *arguments: TensorType) -> Sequence[TensorType]:
        index.require_rank(0, "the index")
        if not self.branches:
            raise GraphError("there must be a branch")
        for branch in self.branches:
            self.require_matching(arguments, [value.type for value in branch.inputs])
            self.require_matching([value.type for value in branch.outputs], self.types)
        return self.types

    def run(self, call: RunGraph, symbols: Mapping[Symbol, int], *inputs: Array) -> list[Array]:
        chosen = min(max(int(inputs[0]), 0), len(self.branches) - 1)
        return call(self.branches[chosen], inputs[1:])


@operator
class Loop(ControlFlow):
    """Runs `body` while a condition holds.

    The node maps `(condition, *state, *invariants)` to `(*state, *stacks)`. The body maps `(*state,
    *invariants)` to `(condition, *state, *items)`. Each stack holds one item for each iteration,
    and the symbol `rounds` counts those. A size of the state that changes is one of the `varying`
    symbols. So is a size of an item that the body computes: it must be the same in every iteration,
    and is 0 if there is none.
    """

    body: Graph
    items: tuple[TensorType, ...]
    rounds: Symbol
    varying: tuple[Symbol, ...] = ()
    accepts = BOOL

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    @property
    def carried(self) -> int:
        """The number of loop-carried values, which make up the state."""
        return len(self.body.outputs) - len(self.items) - 1

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (*self.varying, self.rounds) if self.items else self.varying

    def result_types(self) -> list[TensorType]:
        stacks = [item.with_shape((self.rounds, *item.shape)) for item in self.items]
        return [value.type for value in self.body.inputs[: self.carried]] + stacks

    def infer(self, condition: TensorType, *arguments: TensorType) -> Sequence[TensorType]:
        condition.require_rank(0, "the condition")
        parameters = [value.type for value in self.body.inputs]
        self.require_matching(arguments, parameters)
        made = [value.type for value in self.body.outputs]
        self.require_matching(made, [condition, *parameters[: self.carried], *self.items])
        return self.result_types()

    def run(self, call: RunGraph, symbols: Mapping[Symbol, int], *inputs: Array) -> list[Array]:
        condition, *state = inputs[: self.carried + 1]
        rounds = []
        while condition:
            condition, *made = call(self.body, [*state, *inputs[self.carried + 1 :]])
            state = made[: self.carried]
            rounds.append(made[self.carried :])
        if rounds:
            return state + [_stacked(items) for items in zip(*rounds, strict=True)]
        empty = {**symbols, **dict.fromkeys(self.defines, 0)}
        stacks = [type.substitute(empty) for type in self.result_types()[self.carried :]]
        return state + [np.empty(sizes.fixed(type.shape), type.dtype.numpy) for type in stacks]


def _stacked(items: Sequence[Array]) -> Array:
    for item in items:
        for first, size in zip(items[0].shape, item.shape, strict=True):
            if size != first:
                raise ShapeError(UNEVEN_ITEMS.format(first, size))
    return np.stack(items)


@operator
class StopGradient(Op):
    """The identity, with a gradient of zero."""

    computes = False
    samples = (Sample((3, 5)),)

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Array:
        return x

    def decompose(self, x: Term) -> Term:
        return x


@operator
class Fail(Op):
    """Ends the run with an error. It stands in for a branch that is invalid for every input."""

    message: str
    types: tuple[TensorType, ...]
    pure = False

    def infer(self) -> Sequence[TensorType]:
        return self.types

    def reference(self) -> Sequence[Array]:
        raise RunError(self.message)

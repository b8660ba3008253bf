"""How the values of a loop's body depend on the round."""

from __future__ import annotations

from tensorkiln.graph import Node, Value, sizes
from tensorkiln.operators import op_of
from tensorkiln.operators.control import Loop
from tensorkiln.operators.elementwise import Add, Cast, Mul, Neg, Sub
from tensorkiln.operators.movement import Reshape
from tensorkiln.passes.analysis import defined_symbols, symbols_of


class Variance:
    """Finds the invariants, and the induction variables: integers that change by a fixed step.

    `symbols` are the sizes that may change from round to round. `from_arguments` are the invariants
    that do not follow from constants alone.
    """

    def __init__(self, loop: Loop) -> None:
        body = loop.body
        self.symbols = defined_symbols(body).union(loop.defines)
        self._invariants = set(body.inputs[loop.carried :])
        self.from_arguments = set(self._invariants)
        pairs = zip(body.inputs[: loop.carried], body.outputs[1:], strict=False)
        self._steps = {old: step for old, new in pairs if (step := _increment(old, new))}
        for node in filter(self.is_uniform, body):
            if all(map(self.is_invariant, node.inputs)):
                self._invariants.update(node.outputs)
                if not self.from_arguments.isdisjoint(node.inputs):
                    self.from_arguments.update(node.outputs)
            elif _is_one_integer(node.outputs[0]) and (step := self._derived_step(node)):
                self._steps[node.output] = step

    def is_uniform(self, node: Node) -> bool:
        """Whether the node applies the same function in every round."""
        is_function = op_of(node).is_foldable and bool(node.outputs)
        return is_function and self.symbols.isdisjoint(symbols_of(node))

    def is_invariant(self, value: Value) -> bool:
        return value.is_constant or value in self._invariants

    def index_step(self, index: Value, size: sizes.Size) -> int | None:
        """By how much an index into an axis of this size moves, for as long as it is in range."""
        while index not in self._steps and (node := index.producer):
            if not _keeps_integer(node):
                return None
            index = node.inputs[0]
        step = self._steps.get(index, 0)
        is_usable = 0 < abs(step) <= sizes.MAX_FREE_SIZE
        return step if is_usable and sizes.at_most(size, int(index.dtype.highest)) else None

    def _derived_step(self, node: Node) -> int:
        """0 if it has none. Steps hold modulo the range of the type, so a wider type loses them."""
        if not all(it in self._steps or self.is_invariant(it) for it in node.inputs):
            return 0
        steps = [self._steps.get(it, 0) for it in node.inputs]
        match node.op:
            case Add() | Reshape():
                return sum(steps)
            case Sub():
                return steps[0] - steps[1]
            case Neg():
                return -steps[0]
            case Mul():
                return sum(steps) * sum(map(_constant, node.inputs))
            case Cast(to=to) if to.bits <= node.inputs[0].dtype.bits:
                return steps[0]
        return 0


def _increment(old: Value, new: Value) -> int:
    """0 unless the new value is the old one plus or minus a constant."""
    node = new.producer
    if node is None or not _is_one_integer(old) or old not in node.inputs:
        return 0
    if isinstance(node.op, Sub):
        return -_constant(node.inputs[1])
    return sum(map(_constant, node.inputs)) if isinstance(node.op, Add) else 0


def _keeps_integer(node: Node) -> bool:
    """Whether it only reshapes or widens one. A detour through floats or bools would round it."""
    if not isinstance(node.op, Cast | Reshape):
        return False
    source = node.inputs[0].dtype
    return source.is_integer and source.bits <= node.output.dtype.bits


def _constant(value: Value) -> int:
    """0 unless it is known."""
    return 0 if value.array is None else int(value.array.item())


def _is_one_integer(value: Value) -> bool:
    return value.dtype.is_integer and value.type.size == 1

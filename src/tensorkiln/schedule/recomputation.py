"""Values that are better computed again than stored: cheap ones, far larger than their sources.

Pairwise differences are typical. Computing `x[None] - x[:, None]` takes a subtraction for each
element. Storing it takes a trip to memory, and space that grows with the square of the input.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.graph import Node, Value
from tensorkiln.graph.estimates import estimate
from tensorkiln.operators.elementwise import Div, Elementwise, Pow, Rem
from tensorkiln.operators.movement import View
from tensorkiln.operators.reductions import Reduction
from tensorkiln.schedule.lowering import UseSite
from tensorkiln.tensor.dtypes import FLOATS

_TYPICAL_SIZE = 2048
_GROWTH = 16  # how many times larger than its sources such a value is
_MAX_EVALUATIONS = 8  # of an element
_BYTES_A_CYCLE = 2**17  # the larger a value, the more repeated work it is worth to avoid it
_MAX_CYCLES = 1024
_MAX_NODES = 64
_SLOW = 10  # cycles


class Recomputation:
    """Decides for nodes as fusion meets them, from the outputs backwards."""

    def __init__(self) -> None:
        self._promised: set[Value] = set()  # to store one of these would undo an earlier choice

    def pays(
        self, node: Node, sites: Sequence[UseSite], is_stored: Callable[[Value], bool]
    ) -> bool:
        if any(site.overlaps for site in sites):
            return False
        evaluations = sum(estimate(site.evaluations, _TYPICAL_SIZE) for site in sites)
        if node.output in self._promised:
            return evaluations <= _MAX_EVALUATIONS**2
        if evaluations > _MAX_EVALUATIONS:
            return False
        large = self._large_values(node.output, max(evaluations - 1, 1), is_stored)
        self._promised.update(large)
        return bool(large)

    def _large_values(
        self, result: Value, repeats: int, is_stored: Callable[[Value], bool]
    ) -> list[Value]:
        """Those between the small sources and the result, or none if they cost too much."""
        elements = _elements(result)
        cycles = min(elements * result.dtype.itemsize // _BYTES_A_CYCLE, _MAX_CYCLES)
        budget, large = cycles * elements // repeats, [result]
        for value in large:
            producer = value.producer
            if producer is None or is_stored(value) or len(large) > _MAX_NODES:
                return []
            if (cost := _cycles(producer)) is None or (budget := budget - cost) < 0:
                return []
            inputs = (it for it in dict.fromkeys(producer.inputs) if it not in large)
            large += [it for it in inputs if _elements(it) * _GROWTH > elements]
        return large


def _elements(value: Value) -> int:
    return estimate(value.type.size, _TYPICAL_SIZE)


def _cycles(node: Node) -> int | None:
    """For all of its result, or None if it is not a node to repeat."""
    op = node.op
    if isinstance(op, Reduction):
        return _elements(node.inputs[0])
    if isinstance(op, Elementwise):
        is_slow = op.accepts == FLOATS or isinstance(op, Div | Pow | Rem)
        return _elements(node.output) * (_SLOW if is_slow else 1)
    return 0 if isinstance(op, View) else None

"""Values that are better computed again than stored: cheap ones, far larger than their sources.

Pairwise differences are the type. `x[None] - x[:, None]` costs a subtraction for each element,
and to store it costs a trip to memory, and memory that grows with the square of the input.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.graph import Node, Value
from tensorkiln.graph.estimates import estimate
from tensorkiln.operators.elementwise import Div, Elementwise, Pow, Rem
from tensorkiln.operators.indexing import Gather
from tensorkiln.operators.movement import Concat, View
from tensorkiln.operators.reductions import Reduction
from tensorkiln.schedule.lowering import UseSite
from tensorkiln.tensor.dtypes import FLOATS

_TYPICAL_SIZE = 2048
_GROWTH = 16  # how many times larger than its sources such a value is
_MAX_EVALUATIONS = 8  # of an element
_BYTES_A_CYCLE = 2**17  # the larger a value, the more repeated work it is worth to avoid it
_MAX_CYCLES = 256
_SLOW = 10  # cycles


def is_worth_recomputing(
    node: Node, sites: Sequence[UseSite], is_stored: Callable[[Value], bool]
) -> bool:
    if any(site.overlaps for site in sites):
        return False
    evaluations = sum(estimate(site.evaluations, _TYPICAL_SIZE) for site in sites)
    if evaluations > _MAX_EVALUATIONS:
        return False
    elements = _elements(node.output)
    cycles = min(elements * node.output.dtype.itemsize // _BYTES_A_CYCLE, _MAX_CYCLES)
    budget = cycles * elements // max(evaluations - 1, 1)
    large = [node.output]
    for value in large:
        producer = value.producer
        if producer is None or is_stored(value) or len(large) > _MAX_CYCLES:
            return False
        if (cost := _cycles(producer)) is None or (budget := budget - cost) < 0:
            return False
        inputs = dict.fromkeys(producer.inputs)
        large += [it for it in inputs if it not in large and _elements(it) * _GROWTH > elements]
    return True


def is_moved_on(node: Node, sites: Sequence[UseSite]) -> bool:
    """Whether it only moves elements that its readers move again, so that one move can do."""
    readers = node.output.readers
    if any(site.group.is_serial for site in sites):
        return False
    if isinstance(node.op, Gather):  # as when an image is shrunk, one axis after the other
        return len(sites) == 1 and all(
            isinstance(it.op, Gather) and _elements(it.output) <= _elements(node.output)
            for it in readers
        )
    # Padding with copies is a Concat for each axis, which reads the one before it three times.
    is_padding = isinstance(node.op, Concat) and max(len(node.inputs), len(sites)) <= 3
    return is_padding and {type(it.op) for it in readers} == {Concat, Gather}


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

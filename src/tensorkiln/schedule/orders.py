"""The order of a result's axes in memory follows that of its inputs, so that no kernel transposes.

Contractions write their columns innermost. That is how a convolutional network comes to keep
its channels last throughout.
"""

from __future__ import annotations

from collections.abc import Mapping

from tensorkiln.graph import Node, Shape, Value
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.indexing import Gather
from tensorkiln.operators.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from tensorkiln.operators.reductions import Reduction, Running
from tensorkiln.operators.windows import Fold, Unfold
from tensorkiln.schedule.buffers import Order, natural_order
from tensorkiln.schedule.primitives import Contract
from tensorkiln.schedule.views import matching_axes


def result_order(node: Node, orders: Mapping[Value, Order]) -> Order:
    op, result = node.op, node.output
    rank = result.type.rank
    if not node.inputs:
        return natural_order(rank)
    source, order = node.inputs[0], orders[node.inputs[0]]
    match op:
        case Elementwise() | Concat():
            return _shared_order(node, orders)
        case Slice() | Pad() | Running():
            return order
        case Transpose():
            return tuple(map(op.perm.index, order))
        case Reshape():
            return _reshaped_order(order, source.shape, result.shape)
        case Expand():
            return _widened(order, rank)
        case Reduction():
            gone = () if op.keepdims else source.type.axes(op.axes)
            kept = [axis for axis in range(source.type.rank) if axis not in gone]
            return tuple(kept.index(axis) for axis in order if axis not in gone)
        case Unfold():
            return (*range(source.type.rank, rank), *order)
        case Fold():
            return tuple(axis for axis in order if axis < rank)
        case Gather() if node.inputs[1].type.rank == 1:
            return order
        case Contract() if op.windows:
            groups = node.inputs[1].type.rank - 3
            return (*range(groups, rank - 1), *range(groups), rank - 1)
    return natural_order(rank)


def _shared_order(node: Node, orders: Mapping[Value, Order]) -> Order:
    """That of an input with as many long axes as the result; the natural one is the last pick."""
    rank, long_axes = node.output.type.rank, _long_axes(node.output.shape)
    for value in node.inputs:
        long = [axis for axis in orders[value] if value.shape[axis] != 1]
        if len(long) >= long_axes and long != sorted(long):
            return _widened(orders[value], rank)
    return natural_order(rank)


def _long_axes(shape: Shape) -> int:
    return sum(size != 1 for size in shape)


def _widened(order: Order, rank: int) -> Order:
    added = rank - len(order)
    return (*range(added), *(axis + added for axis in order))


def _reshaped_order(order: Order, old: Shape, new: Shape) -> Order:
    """A run of axes goes where the innermost of its old ones was. New ones follow their left."""
    places: dict[int, int] = {}
    for old_axes, new_axes in matching_axes(old, new):
        places.update(dict.fromkeys(new_axes, max(map(order.index, old_axes), default=-1)))
    for axis in range(len(new)):
        places.setdefault(axis, places.get(axis - 1, -1))
    return tuple(sorted(range(len(new)), key=places.__getitem__))

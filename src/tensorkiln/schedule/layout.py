"""Layout assignment: the order of each value's axes in memory, and which values are stored.

A result's order follows its inputs', so that no kernel has to transpose. Contractions write their
columns innermost, which is how a convolutional network comes to be channels-last throughout.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tensorkiln.graph import Graph, Node, Shape, Size, Symbol, Value, sizes
from tensorkiln.graph.estimates import estimate
from tensorkiln.operators import Op
from tensorkiln.operators.control import ControlFlow, Fail
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.indexing import Gather, Put, Take
from tensorkiln.operators.movement import (
    Concat,
    Expand,
    Movement,
    Pad,
    Reshape,
    Slice,
    Transpose,
    View,
)
from tensorkiln.operators.random_numbers import NextKey
from tensorkiln.operators.reductions import Cumulative, Reduction
from tensorkiln.operators.size_ops import Iota, ReadSizes, Sizes
from tensorkiln.operators.windows import Fold, Unfold
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Index, Order, natural_order, offset_in, ravel_index
from tensorkiln.schedule.in_place import Aliases, InPlaceUpdates
from tensorkiln.schedule.indexing import matching_axes
from tensorkiln.schedule.primitives import (
    ConstantTrees,
    Contract,
    Copy,
    Depthwise,
    FusedAttention,
    PlanarConv,
    Standalone,
    SumOfProducts,
    copy_before,
)

KERNEL_OPERATORS: tuple[type[Op], ...] = (
    *(Elementwise, Movement, Iota, Sizes, Gather, Take, Put),
    *(Reduction, Cumulative, Fold, Copy, SumOfProducts, Standalone),
)
CONTROL_OPERATORS: tuple[type[Op], ...] = (ControlFlow, ReadSizes, NextKey, Fail)
_FEW_TARGETS = 16
_LONG_ROW, _TYPICAL_SIZE = 8, 64


class Location(NamedTuple):
    """An element of a value that is not a view."""

    base: Value
    offset: Size


class Orders(dict[Value, Order]):
    def __missing__(self, value: Value) -> Order:
        return natural_order(value.type.rank)


class Layout:
    """Inserts a Copy where a reader cannot use its input's strides.

    `stored` maps each value that must be in memory to the node that needs it.
    """

    def __init__(self, graph: Graph, aliases: Aliases) -> None:
        self._graph = graph
        self.in_place = InPlaceUpdates(graph, aliases, _may_fuse)
        self.orders = Orders()
        self.stored = dict.fromkeys(self.in_place.destinations, graph.end)
        self._copies: dict[Value, Value] = {}
        for node in graph:
            self._lay_out(node)
        self._lay_out_outputs()

    def locate(self, value: Value, index: Index) -> Location:
        """Looks through views, unless that would make the index map too long."""
        weight = 0
        while (view := value.producer) is not None and isinstance(view.op, View):
            weight += indexing.view_weight(view.op)
            if weight > indexing.MAX_VIEW_WEIGHT:
                break
            value, index = view.inputs[0], indexing.source_index(view, index)
        return Location(value, offset_in(value.shape, self.orders[value], index))

    def base(self, value: Value) -> Value:
        return self.locate(value, indexing.loops_over(value.shape)).base

    def strides(self, value: Value) -> Index | None:
        """In its base. None if the offset is not affine in the index."""
        index = indexing.loops_over(value.shape)
        offset, loops = self.locate(value, index).offset, indexing.only_loops(index)
        found = {it: indexing.stride_along(offset, it) for it in loops}
        strides = {loop: stride for loop, stride in found.items() if stride is not None}
        if len(strides) < len(loops) or not sizes.symbols_in(strides.values()).isdisjoint(loops):
            return None
        return tuple(strides[it] if isinstance(it, Symbol) else 0 for it in index)

    def why_stored(self, value: Value) -> str:
        reader = self.stored[value]
        if value in self.in_place.destinations:
            return "it updates a loop's state or a donated input in place"
        if reader is self._graph.end:
            return "it is an output, of the model or of a loop or branch"
        match reader.op:
            case Copy():
                return f"{reader.origin} needs it laid out in memory"
            case SumOfProducts():
                return f"{reader.origin} multiplies each element many times, and so reads memory"
            case Standalone():
                return f"{reader.origin} has a kernel of its own, which reads and writes memory"
            case ControlFlow() | ReadSizes():
                return f"{reader.origin} needs it as a size, a condition or an argument"
        return f"{reader.origin} runs outside the kernels, and so reads memory"

    def _lay_out(self, node: Node) -> None:
        if isinstance(node.op, Copy) and self._needs_no_copy(node.inputs[0]):
            self.stored.setdefault(self.base(node.inputs[0]), node)
            self._graph.replace(node, node.inputs)
        elif isinstance(node.op, KERNEL_OPERATORS):
            if isinstance(node.op, Depthwise | PlanarConv):
                x, w = node.inputs[:2]
                self._store_input(node, 0, self.strides(x) is not None and self._has_dense_rows(x))
                self._store_input(node, 1, self._is_dense(w))
            elif isinstance(node.op, SumOfProducts):
                self._store_input(node, 0, self._has_dense_rows(node.inputs[0]))
            if isinstance(node.op, FusedAttention):
                for port, value in enumerate(node.inputs):
                    self._store_input(node, port, self._suits_attention(node.op, port, value))
            elif isinstance(node.op, Standalone):
                for port, value in enumerate(node.inputs):
                    self._store_input(node, port, self._is_dense(value))
            if _takes_most_rows(node) and not self._has_dense_rows(node.inputs[0]):
                self._store_input(node, 0, is_usable=False)
            if isinstance(node.op, Copy | Standalone):
                self.stored.setdefault(node.output, node)
            if not self._extends_input(node):
                self.orders[node.output] = result_order(node, self.orders)
            if isinstance(node.op, Reshape) and not self._is_row_major(node.inputs[0]):
                self._keep_dense_axis_innermost(node.output)
        else:
            for port, value in enumerate(node.inputs):
                self._store_input(node, port, self._is_dense(value))

    def _is_row_major(self, value: Value) -> bool:
        return self.orders[value] == natural_order(value.type.rank)

    def _keep_dense_axis_innermost(self, view: Value) -> None:
        """An order loses it if one reshape merges it with outer axes, and another splits it off.

        That happens to the channels of an image that is cut into patches.
        """
        origin, order = (0,) * view.type.rank, self.orders[view]
        base, start = self.locate(view, origin)
        dense = [base.shape[axis] for axis in self.orders[base][-1:]]
        for axis in [it for it in order if view.shape[it] != 1][:-1]:
            step = indexing.with_coord(origin, axis, 1)
            if view.shape[axis] in dense and self.locate(view, step).offset == start + 1:
                self.orders[view] = (*(it for it in order if it != axis), axis)

    def _suits_attention(self, op: FusedAttention, port: int, value: Value) -> bool:
        if port < 3:
            return self.strides(value) is not None and self._has_dense_rows(value)
        index = indexing.loops_over(value.shape)
        if not op.broadcasts_to_scores(port) or not index or not isinstance(index[-1], Symbol):
            return True
        stride = indexing.stride_along(self.locate(value, index).offset, index[-1])
        return stride is not None and set(sizes.bounds(stride)) <= {0, 1}

    def _extends_input(self, node: Node) -> bool:
        """A KV cache that grows comes and goes row-major, whatever the order of its new rows."""
        if not isinstance(node.op, Concat) or self._graph.end not in node.output.readers:
            return False
        return any(self.base(piece).producer is None for piece in node.inputs)

    def _lay_out_outputs(self) -> None:
        """Each output needs a dense buffer of its own that this graph writes, or its alias."""
        aliased = self.in_place.aliased_outputs
        taken = {self.base(self._graph.outputs[port]) for port in aliased}
        for port, value in enumerate(self._graph.outputs):
            if port in aliased:
                continue
            base = self.base(value)
            op = base.producer.op if base.producer else None
            is_written = isinstance(op, (*KERNEL_OPERATORS, ControlFlow))
            if not is_written or base in taken or not self._is_dense(value):
                base = copy_before(self._graph.end, value).output
                self._graph.relink(self._graph.end, port, base)
            taken.add(base)
        self.stored |= dict.fromkeys(taken, self._graph.end)

    def _store_input(self, node: Node, port: int, is_usable: bool) -> None:
        value = node.inputs[port]
        if not is_usable:
            if value not in self._copies:
                self._copies[value] = copy_before(node, value).output
            self._graph.relink(node, port, self._copies[value])
        self.stored[self.base(node.inputs[port])] = node

    def _needs_no_copy(self, value: Value) -> bool:
        return self._is_dense(value) and self.base(value) not in self.in_place.overwritten

    def _is_dense(self, value: Value) -> bool:
        index = indexing.loops_over(value.shape)
        base, offset = self.locate(value, index)
        return base.type.size == value.type.size and offset == ravel_index(index, value.shape)

    def _has_dense_rows(self, value: Value) -> bool:
        *outer, last = indexing.loops_over(value.shape)
        start = self.locate(value, (*outer, 0)).offset
        return self.locate(value, (*outer, last)).offset == start + last


def _takes_most_rows(node: Node) -> bool:
    """Then it costs less to make the rows contiguous first, as when an image is sampled."""
    if not isinstance(node.op, Take) or len(node.inputs) > node.inputs[0].type.rank:
        return False
    source, taken = (estimate(it.type.size, _TYPICAL_SIZE) for it in (node.inputs[0], node.output))
    return 4 * taken >= source and estimate(node.output.shape[-1], _TYPICAL_SIZE) >= _LONG_ROW


def _may_fuse(node: Node) -> bool:
    is_alone = isinstance(node.op, Copy | Put | Standalone)
    return isinstance(node.op, KERNEL_OPERATORS) and not is_alone


def result_order(node: Node, orders: Mapping[Value, Order]) -> Order:
    op, result = node.op, node.output
    rank = result.type.rank
    if not node.inputs:
        return natural_order(rank)
    source, order = node.inputs[0], orders[node.inputs[0]]
    match op:
        case Concat() if source.shape[op.axis] == 1 and (
            stacked := _stacked_order(node, op, order)
        ):
            return stacked
        case Elementwise() | Concat():
            return _elementwise_order(node, orders)
        case Slice() | Pad() | Cumulative():
            return order
        case Transpose():
            return tuple(map(op.perm.index, order))
        case Reshape():
            return _reshaped_order(order, source.shape, result.shape)
        case Expand():
            return _with_leading_axes(order, rank)
        case Reduction():
            reduced = () if op.keepdims else source.type.axes(op.axes)
            kept = [axis for axis in range(source.type.rank) if axis not in reduced]
            return tuple(kept.index(axis) for axis in order if axis not in reduced)
        case Unfold():
            return (*range(source.type.rank, rank), *order)
        case Fold():
            return tuple(axis for axis in order if axis < rank)
        case Gather() if node.inputs[1].type.rank == 1:
            return order
        case ConstantTrees() if op.targets < _FEW_TARGETS:  # so that readers vectorise over rows
            return 1, 0
        case FusedAttention():  # so that joining the heads moves nothing
            return 0, 2, 1, 3
        case Contract() if op.windows:
            groups = node.inputs[1].type.rank - 3
            return (*range(groups, rank - 1), *range(groups), rank - 1)
    return natural_order(rank)


def _elementwise_order(node: Node, orders: Mapping[Value, Order]) -> Order:
    """That of the first input that is neither broadcast nor row-major; else row-major."""
    rank, long_axes = node.output.type.rank, sum(size != 1 for size in node.output.shape)
    for value in node.inputs:
        long = [axis for axis in orders[value] if value.shape[axis] != 1]
        if len(long) >= long_axes and long != sorted(long):
            return _with_leading_axes(orders[value], rank)
    return natural_order(rank)


def _stacked_order(node: Node, op: Concat, order: Order) -> Order | None:
    """That of the first piece, unless it is row-major. The new axis follows the one before it."""
    axis, shape = node.output.type.axis(op.axis), node.inputs[0].shape
    long = [it for it in order if shape[it] != 1]
    if long == sorted(long):
        return None
    others = [it for it in order if it != axis]
    place = others.index(axis - 1) + 1 if axis else 0
    return (*others[:place], axis, *others[place:])


def _with_leading_axes(order: Order, rank: int) -> Order:
    added = rank - len(order)
    return (*range(added), *(axis + added for axis in order))


def _reshaped_order(order: Order, old: Shape, new: Shape) -> Order:
    """A group of new axes goes where its innermost old axis was. Unit axes stay adjacent."""
    positions: dict[int, int] = {}
    for old_axes, new_axes in matching_axes(old, new):
        positions.update(dict.fromkeys(new_axes, max(map(order.index, old_axes), default=-1)))
    for axis in range(len(new)):
        positions.setdefault(axis, positions.get(axis - 1, -1))
    return tuple(sorted(range(len(new)), key=positions.__getitem__))

"""Fusion: which nodes share a kernel.

Elementwise nodes after a contraction become its *epilogue*. The others are visited from the outputs
backwards, and each is inlined into its readers if that repeats no work, or else stored. Softmax and
the norms become one kernel each by this rule alone, as a row needs its reduction only once.
Only for a value that is far larger than its sources is a little work repeated.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.graph import Graph, Node, Symbol, Value, sizes
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.indexing import Gather, Put, Take
from tensorkiln.operators.movement import Concat, Pad, Reshape, Transpose, View
from tensorkiln.operators.quantization import CODES, Dequantize
from tensorkiln.operators.reductions import Cumulative, Reduction
from tensorkiln.operators.size_ops import Iota, Sizes
from tensorkiln.operators.windows import Fold
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer, Index, Order, offset_in
from tensorkiln.schedule.formulas import Constant, Formula, Load, Store, postorder
from tensorkiln.schedule.layout import KERNEL_OPERATORS, Layout
from tensorkiln.schedule.lowering import ElementRef, FusionGroup, UseSite, lower_element, zero
from tensorkiln.schedule.primitives import Copy, SumOfProducts
from tensorkiln.schedule.recomputation import Recomputation
from tensorkiln.schedule.steps import Tensor
from tensorkiln.tensor.dtypes import Array

_MAX_FORMULAS = 96  # in one kernel
_MAX_CONCAT_PIECES = 4
_MAX_REORDERED_BYTES = 2**24
_MAX_EPILOGUE = 48  # nodes


class _PendingUse(NamedTuple):
    """The operand slots that wait for the formula of one element."""

    site: UseSite
    slots: list[tuple[Formula, int]]


class Fusion:
    """The state of the walk: the elements that the kernels started so far still need."""

    def __init__(self, graph: Graph, layout: Layout, inputs: list[Buffer]) -> None:
        self.layout = layout
        self.epilogues: dict[Node, Epilogue] = find_epilogues(graph, layout)
        self.declined: dict[Node, str] = {}  # why each of these nodes was not inlined
        self.accumulators: dict[Node, Formula] = {}  # each contraction's input to its epilogue
        self._recomputation = Recomputation()
        self._buffers = dict(zip(graph.inputs, inputs, strict=True))
        self._constants: dict[tuple[Value, Order], Buffer] = {}
        self._pending: dict[Value, dict[tuple[FusionGroup, Index], _PendingUse]] = defaultdict(dict)

    def buffer(self, value: Value) -> Buffer:
        if value.is_constant:
            return self._constant(value, self.layout.orders[value])
        value = self.layout.in_place.destinations.get(value, value)
        if value not in self._buffers:
            self._buffers[value] = Buffer(value.type)
        return self._buffers[value]

    def tensor(self, value: Value) -> Tensor:
        """For a value that is stored densely, though perhaps under a view."""
        return Tensor(self.buffer(self.layout.base(value)), value.type)

    def load(self, value: Value, index: Index) -> Load:
        """For a value that is stored, though perhaps under a view."""
        base, offset = self.layout.locate(value, index)
        return Load(value.dtype, self.buffer(base), indices=(offset,))

    def store(self, value: Value, index: Index, element: Formula) -> Store:
        offset = offset_in(value.shape, self.layout.orders[value], index)
        return Store(value.dtype, self.buffer(value), operands=[element], indices=(offset,))

    def track(self, root: Formula) -> Formula:
        """Have the placeholders under a new formula replaced, now or as the walk reaches them."""
        for parent in postorder([root]):
            for port, operand in enumerate(parent.operands):
                if isinstance(operand, ElementRef):
                    self._supply(operand, [(parent, port)])
        return root

    def visit(self, node: Node) -> bool:
        """Resolve the uses of a node's result. Returns whether it needs a kernel of its own."""
        uses = list(self._pending.pop(node.output, {}).values())
        obstacle = self._obstacle(node, [use.site for use in uses])
        if obstacle is None:
            for use in uses:
                self._inline(node, use)
            return False
        self.declined[node] = obstacle
        for use in uses:
            self._supply(self._leaf(node.output, use.site), use.slots)
        return True

    def lower(self, node: Node, site: UseSite) -> Formula:
        return self.accumulators.get(node) or lower_element(node, site, self.layout.orders)

    def _obstacle(self, node: Node, sites: list[UseSite]) -> str | None:
        """Why the node cannot be inlined at these sites, if it cannot."""
        op = node.op
        if epilogue := self.epilogues.get(node):
            return epilogue.obstacle if node is epilogue.nodes[-1] else None
        if node.output in self.layout.stored:
            return self.layout.why_stored(node.output)
        if weight := indexing.view_weight(op):
            is_short = all(site.views + weight <= indexing.MAX_VIEW_WEIGHT for site in sites)
            return None if is_short else "one more view would make an index map too long"
        if not sites or isinstance(op, View | Iota | Sizes):
            return None
        if isinstance(op, Put | Cumulative):
            return "its elements must be written in order"
        if isinstance(op, Concat) and self._joins_sums_in_place(node, op):
            return "its pieces are written into it, and it is a piece of another"
        if any(site.group.formulas > _MAX_FORMULAS for site in sites):
            return f"the kernel that reads it has over {_MAX_FORMULAS} operations already"
        if isinstance(op, Pad) or _widens_codes(node) or _is_padded_again(node, sites):
            return None
        repetition = _repetition(sites)
        if repetition and not self._recomputation.pays(node, sites, self._is_stored):
            return repetition
        return next(filter(None, (_obstacle_at(node, site) for site in sites)), None)

    def _is_stored(self, value: Value) -> bool:
        return value in self.layout.stored or value.producer in self.epilogues

    def _joins_sums_in_place(self, node: Node, op: Concat) -> bool:
        result, layout = node.output, self.layout
        return (
            all(isinstance(reader.op, Concat) for reader in result.readers)
            and layout.orders[result][-1] != result.type.axis(op.axis)
            and all(layout.base(piece).producer in self.epilogues for piece in node.inputs)
        )

    def _inline(self, node: Node, use: _PendingUse) -> None:
        group = use.site.group
        group.origins.append(node.origin)
        group.formulas += not isinstance(node.op, View)
        self._supply(self.track(self.lower(node, use.site)), use.slots)

    def _supply(self, operand: Formula, slots: list[tuple[Formula, int]]) -> None:
        if isinstance(operand, ElementRef) and not self._is_pending(operand.value):
            operand = self._leaf(operand.value, operand.site)
        if not isinstance(operand, ElementRef):
            for parent, port in slots:
                parent.operands[port] = operand
            return
        site, uses = operand.site, self._pending[operand.value]
        if earlier := uses.get((site.group, site.index)):
            site, slots = earlier.site.merged(site), earlier.slots + slots
        uses[site.group, site.index] = _PendingUse(site, slots)

    def _is_pending(self, value: Value) -> bool:
        """Whether its producer is yet to be visited, and so may still be inlined."""
        op = value.producer.op if value.producer else None
        return value.type.size != 0 and isinstance(op, KERNEL_OPERATORS)

    def _leaf(self, value: Value, site: UseSite) -> Formula:
        if value.type.size == 0:
            return zero(value.dtype)
        if not value.is_constant:
            buffer, order = self.buffer(value), self.layout.orders[value]
        elif value.type.size == 1:
            return Constant(value.dtype, np.reshape(_array(value), ()))
        else:
            order = self._reading_order(value, site)
            buffer = self._constant(value, order)
        return Load(value.dtype, buffer, indices=(offset_in(value.shape, order, site.index),))

    def _reading_order(self, constant: Value, site: UseSite) -> Order:
        """Lay a constant out so that the kernel's innermost loop reads it contiguously."""
        order = self.layout.orders[constant]
        if not site.loops or _array(constant).nbytes > _MAX_REORDERED_BYTES:
            return order
        varies = [site.loops[-1] in sizes.symbols_in([coord]) for coord in site.index]
        return tuple(sorted(order, key=varies.__getitem__))

    def _constant(self, value: Value, order: Order) -> Buffer:
        if (value, order) not in self._constants:
            self._constants[value, order] = Buffer(value.type, _array(value).transpose(order))
        return self._constants[value, order]


def _repetition(sites: list[UseSite]) -> str | None:
    """How a node's arithmetic would be repeated if it were inlined at these sites."""
    site, *others = sites
    if others:
        kernels = len({it.group for it in sites})
        places = f"by {kernels} kernels" if kernels > 1 else f"at {len(sites)} different indices"
        return f"it is read {places}, and would be computed for each"
    return "its reader would compute each element several times" if site.repeats else None


def _obstacle_at(node: Node, site: UseSite) -> str | None:
    if isinstance(node.op, Concat) and len(node.inputs) > _MAX_CONCAT_PIECES:
        return f"it concatenates more than {_MAX_CONCAT_PIECES} pieces"
    if site.group.is_serial and isinstance(node.op, Concat | Gather | Take):
        return "the scatter that reads it takes one element at a time, and it needs vectors"
    if not isinstance(node.op, Reduction | Fold):
        return None
    if not site.group.may_reduce:
        return "the kernel that reads it cannot hold a reduction"
    if site.conditional:
        return "it is a reduction, of which the reader skips some elements"
    is_invariant = bool(site.loops) and not site.needed_loops
    return "every thread of its reader would repeat the reduction" if is_invariant else None


def _is_padded_again(node: Node, sites: list[UseSite]) -> bool:
    """Padding with copies is a Concat for each axis, which reads the one before it three times."""
    if not isinstance(node.op, Concat) or max(len(node.inputs), len(sites)) > 3:
        return False
    readers = {type(reader.op) for reader in node.output.readers}
    return readers == {Concat, Gather} and not any(site.group.is_serial for site in sites)


def _widens_codes(node: Node) -> bool:
    """Then each reader had better load the narrow codes, and repeat the little work."""
    return isinstance(node.op, Dequantize) and node.inputs[0].dtype in CODES


def _array(constant: Value) -> Array:
    assert constant.known is not None
    return constant.known


# Epilogues


@dataclass(frozen=True)
class Epilogue:
    """A contraction and the nodes fused after it. Only the last one's result is read elsewhere."""

    nodes: tuple[Node, ...]
    obstacle: str  # why no more nodes were fused

    def last_index(self, index: Index) -> Index:
        """Maps an index of the contraction's result to one of the last node's result."""
        indices = {self.nodes[0].output: index}
        for node in self.nodes[1:]:
            indices[node.output] = _result_index(node, indices)
        return indices[self.nodes[-1].output]


def find_epilogues(graph: Graph, layout: Layout) -> dict[Node, Epilogue]:
    """The epilogue of every node that is in one."""
    positions = {node: number for number, node in enumerate([*graph, graph.end])}
    claimed: dict[Node, Epilogue] = {}
    for node in graph:
        if isinstance(node.op, SumOfProducts):
            longest = _longest_epilogue(node, layout, positions, claimed)
            claimed.update(dict.fromkeys(longest.nodes, longest))
    return claimed


def _longest_epilogue(
    first: Node, layout: Layout, positions: dict[Node, int], claimed: dict[Node, Epilogue]
) -> Epilogue:
    """Adds readers in running order until one cannot be fused, and keeps the best prefix."""
    column = indexing.loop("column", first.output.shape[-1])
    indices = {first.output: (*indexing.loops_over(first.output.shape[:-1]), column)}
    nodes, longest = [first], [first]
    queue: list[tuple[int, Node]] = []
    while True:
        value = nodes[-1].output
        offset = offset_in(value.shape, layout.orders[value], indices[value])
        is_dense = column.limit == 1 or indexing.stride_along(offset, column) == 1
        is_needless = _widens_codes(nodes[-1]) and value not in layout.stored
        if not queue and is_dense and not isinstance(nodes[-1].op, View) and not is_needless:
            longest = list(nodes)
        if value in layout.stored:
            return Epilogue(tuple(longest), layout.why_stored(value))
        if len(nodes) > _MAX_EPILOGUE:
            return Epilogue(tuple(longest), f"an epilogue holds at most {_MAX_EPILOGUE} nodes")
        for reader in value.readers:
            if (positions[reader], reader) not in queue:
                heapq.heappush(queue, (positions[reader], reader))
        if not queue:
            return Epilogue(tuple(longest), "nothing reads it")
        _, node = heapq.heappop(queue)
        is_taken = node in claimed
        obstacle = (
            "is in another epilogue" if is_taken else _epilogue_obstacle(node, indices, column)
        )
        if obstacle:
            return Epilogue(tuple(longest), f"{node.origin} {obstacle}")
        indices[node.output] = _result_index(node, indices)
        nodes.append(node)


def _epilogue_obstacle(node: Node, indices: dict[Value, Index], column: Symbol) -> str | None:
    """Why the node cannot be part of the epilogue, if it cannot."""
    if isinstance(node.op, Reshape | Transpose | Copy):
        return None
    if not isinstance(node.op, Elementwise):
        return "is not elementwise, so it cannot be in the epilogue of a product"
    fused = [value for value in node.inputs if value in indices]
    index = indices[fused[0]]
    if any((value.shape, indices[value]) != (node.output.shape, index) for value in fused):
        return "broadcasts the sums, or pairs different ones"
    others = [value for value in node.inputs if value not in indices]
    coords = [indexing.broadcast_index(index, node.output.shape, value.shape) for value in others]
    is_cheap = all(_is_cheap_to_read(coord, column) for coord in coords)
    return None if is_cheap else "would read its other input at uneven strides"


def _is_cheap_to_read(index: Index, column: Symbol) -> bool:
    varying = [coord for coord in index if column in sizes.symbols_in([coord])]
    return all(indexing.stride_along(coord, column) is not None for coord in varying)


def _result_index(node: Node, indices: dict[Value, Index]) -> Index:
    source = next(value for value in node.inputs if value in indices)
    if isinstance(node.op, Transpose):
        return tuple(indices[source][axis] for axis in node.op.perm)
    if isinstance(node.op, Reshape):
        return indexing.reshaped(indices[source], source.shape, node.op.shape)
    return indices[source]

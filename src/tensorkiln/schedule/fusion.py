"""Producer fusion, from the outputs backwards: a node is inlined into its readers, or is stored.

It is inlined if that repeats no work. Softmax and the norms become one kernel each by this rule
alone, because a row's reduction is needed only once for the whole row.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tensorkiln.graph import Graph, Node, Value, sizes
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.movement import Concat, Pad, Reshape, View
from tensorkiln.operators.reductions import Cumulative, Reduction
from tensorkiln.operators.size_ops import Iota, Sizes
from tensorkiln.operators.windows import Fold
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer, Index, Order, offset_in
from tensorkiln.schedule.epilogues import Epilogue, find_epilogues
from tensorkiln.schedule.formulas import Constant, Formula, Load
from tensorkiln.schedule.layout import Layout
from tensorkiln.schedule.lowering import (
    ElementLowering,
    ElementRef,
    FusionGroup,
    Operand,
    UseSite,
    zero,
)
from tensorkiln.schedule.primitives import Copy, SumOfProducts
from tensorkiln.tensor.dtypes import Array

_MAX_FORMULAS = 96  # in one kernel
_MAX_CONCAT_PIECES = 4
_MAX_REORDERED_BYTES = 2**24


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
        self._buffers = dict(zip(graph.inputs, inputs, strict=True))
        self._constants: dict[tuple[Value, Order], Buffer] = {}
        self._pending: dict[Value, dict[tuple[FusionGroup, Index], _PendingUse]] = defaultdict(dict)

    @property
    def lowering(self) -> ElementLowering:
        """Not kept: a reference cycle would hold the weights until a garbage collection."""
        return ElementLowering(self.layout.orders, self.set_operands)

    def buffer(self, value: Value) -> Buffer:
        if value.is_constant:
            return self._constant(value, self.layout.orders[value])
        value = self.layout.in_place.destinations.get(value, value)
        if value not in self._buffers:
            self._buffers[value] = Buffer(value.type)
        return self._buffers[value]

    def set_operands(self, parent: Formula, *operands: Operand) -> Formula:
        parent.operands = [parent] * len(operands)  # placeholders, until `_supply` has each one
        for port, operand in enumerate(operands):
            self._supply(operand, [(parent, port)])
        return parent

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
            self._supply(self._load(node.output, use.site), use.slots)
        return True

    def lower(self, node: Node, site: UseSite) -> Operand:
        if isinstance(node.op, SumOfProducts):
            return self.accumulators[node]
        if isinstance(node.op, Copy):
            return ElementRef(node.inputs[0], site)
        return self.lowering.lower(node, site)

    def _obstacle(self, node: Node, sites: list[UseSite]) -> str | None:
        """Why the node cannot be inlined at these sites, if it cannot."""
        op = node.op
        if epilogue := self.epilogues.get(node):
            return epilogue.obstacle if node is epilogue.nodes[-1] else None
        if node.output in self.layout.stored:
            return self.layout.why_stored(node.output)
        if isinstance(op, Reshape):
            is_short = all(site.reshapes < indexing.MAX_RESHAPES for site in sites)
            return None if is_short else "one more reshape would make an index map too long"
        if not sites or isinstance(op, View | Iota | Sizes):
            return None
        if isinstance(op, Put | Cumulative):
            return "its elements must be written in order"
        if any(site.group.formulas > _MAX_FORMULAS for site in sites):
            return f"the kernel that reads it has over {_MAX_FORMULAS} operations already"
        return None if isinstance(op, Pad) else _obstacle_to_computing(node, sites)

    def _inline(self, node: Node, use: _PendingUse) -> None:
        group = use.site.group
        group.origins.append(node.origin)
        group.formulas += not isinstance(node.op, View)
        self._supply(self.lower(node, use.site), use.slots)

    def _supply(self, operand: Operand, slots: list[tuple[Formula, int]]) -> None:
        if isinstance(operand, ElementRef) and not self._is_pending(operand.value):
            operand = self._load(operand.value, operand.site)
        if isinstance(operand, Formula):
            for parent, port in slots:
                parent.operands[port] = operand
            return
        site, uses = operand.site, self._pending[operand.value]
        if earlier := uses.get((site.group, site.index)):
            site, slots = earlier.site.merged(site), earlier.slots + slots
        uses[site.group, site.index] = _PendingUse(site, slots)

    def _is_pending(self, value: Value) -> bool:
        """Whether its producer is yet to be visited, and so may still be inlined."""
        return value.type.size != 0 and self.layout.is_computed(value)

    def _load(self, value: Value, site: UseSite) -> Formula:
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


def _obstacle_to_computing(node: Node, sites: list[UseSite]) -> str | None:
    """For a node that does arithmetic, which must not be repeated."""
    site, *others = sites
    if others:
        kernels = len({it.group for it in sites})
        places = f"by {kernels} kernels" if kernels > 1 else f"at {len(sites)} different indices"
        return f"it is read {places}, and would be computed for each"
    if site.repeats:
        return "its reader would compute each element several times"
    if isinstance(node.op, Concat) and len(node.inputs) > _MAX_CONCAT_PIECES:
        return f"it concatenates more than {_MAX_CONCAT_PIECES} pieces"
    if not isinstance(node.op, Reduction | Fold):
        return None
    if not site.group.may_reduce:
        return "the kernel that reads it cannot hold a reduction"
    if site.conditional:
        return "it is a reduction, of which the reader skips some elements"
    is_invariant = bool(site.loops) and not site.needed_loops
    return "every thread of its reader would repeat the reduction" if is_invariant else None


def _array(constant: Value) -> Array:
    assert constant.known is not None
    return constant.known

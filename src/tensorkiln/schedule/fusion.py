"""Fusion, from the outputs back: a node joins the kernels that read it, or starts its own.

It joins when that repeats no work. Softmax and the norms become one kernel each by this rule
alone, because a row's reduction is needed only once for the whole row.
"""

from __future__ import annotations

from collections import defaultdict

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
from tensorkiln.schedule.lowering import Demand, Draft, Element, Elements, Part, Site, zero
from tensorkiln.schedule.primitives import Copy, SumOfProducts
from tensorkiln.tensor.dtypes import Array

_MAX_FORMULAS = 96  # in one kernel
_MAX_JOINED_PIECES = 4
_LARGEST_REORDERED_CONSTANT = 2**24  # bytes


class Fusion:
    """The state of the walk: what the kernels begun so far still need."""

    def __init__(self, graph: Graph, layout: Layout, inputs: list[Buffer]) -> None:
        self.layout = layout
        self.epilogues: dict[Node, Epilogue] = find_epilogues(graph, layout)
        self.declined: dict[Node, str] = {}  # why these nodes have kernels of their own
        self.totals: dict[Node, Formula] = {}  # what each contraction hands to its epilogue
        self._buffers = dict(zip(graph.inputs, inputs, strict=True))
        self._constants: dict[tuple[Value, Order], Buffer] = {}
        self._demands: dict[Value, dict[tuple[Draft, Index], Demand]] = defaultdict(dict)

    @property
    def elements(self) -> Elements:
        """Made on demand: a cycle of references would keep the weights until a collection."""
        return Elements(self.layout.orders, self.attach)

    def buffer(self, value: Value) -> Buffer:
        if value.is_constant:
            return self._constant(value, self.layout.orders[value])
        value = self.layout.overwriting.hosts.get(value, value)
        if value not in self._buffers:
            self._buffers[value] = Buffer(value.type)
        return self._buffers[value]

    def attach(self, holder: Formula, *parts: Part) -> Formula:
        holder.operands = [holder] * len(parts)  # each is replaced below, or when it is known
        for port, part in enumerate(parts):
            self._supply(part, [(holder, port)])
        return holder

    def visit(self, node: Node) -> bool:
        """Meet the demands for a node's result, and tell whether it needs a kernel of its own."""
        demands = list(self._demands.pop(node.output, {}).values())
        obstacle = self._obstacle(node, [demand.site for demand in demands])
        if obstacle is None:
            for demand in demands:
                self._inline(node, demand)
            return False
        self.declined[node] = obstacle
        for demand in demands:
            demand.fill(self._load(node.output, demand.site))
        return True

    def part_of(self, node: Node, site: Site) -> Part:
        if isinstance(node.op, SumOfProducts):
            return self.totals[node]
        if isinstance(node.op, Copy):
            return Element(node.inputs[0], site)
        return self.elements.of(node, site)

    def _obstacle(self, node: Node, sites: list[Site]) -> str | None:
        """Why a node cannot join the kernels that read it."""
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
        if any(site.draft.formulas > _MAX_FORMULAS for site in sites):
            return f"the kernel that reads it has over {_MAX_FORMULAS} operations already"
        return None if isinstance(op, Pad) else _obstacle_to_computing(node, sites)

    def _inline(self, node: Node, demand: Demand) -> None:
        draft = demand.site.draft
        draft.origins.append(node.origin)
        draft.formulas += not isinstance(node.op, View)
        self._supply(self.part_of(node, demand.site), demand.holes)

    def _supply(self, part: Part, holes: list[tuple[Formula, int]]) -> None:
        if isinstance(part, Element) and not self._is_pending(part.value):
            part = self._load(part.value, part.site)
        if isinstance(part, Formula):
            for holder, port in holes:
                holder.operands[port] = part
            return
        site, demands = part.site, self._demands[part.value]
        if earlier := demands.get((site.draft, site.index)):
            site, holes = earlier.site.joined(site), earlier.holes + holes
        demands[site.draft, site.index] = Demand(site, holes)

    def _is_pending(self, value: Value) -> bool:
        """Whether the value is yet to be visited, and may turn out not to be stored."""
        return value.type.size != 0 and self.layout.is_computed(value)

    def _load(self, value: Value, site: Site) -> Formula:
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

    def _reading_order(self, constant: Value, site: Site) -> Order:
        """A constant can be laid out as the kernel's innermost loop runs through it."""
        order = self.layout.orders[constant]
        if not site.loops or _array(constant).nbytes > _LARGEST_REORDERED_CONSTANT:
            return order
        moving = [site.loops[-1] in sizes.symbols_in([place]) for place in site.index]
        return tuple(sorted(order, key=moving.__getitem__))

    def _constant(self, value: Value, order: Order) -> Buffer:
        if (value, order) not in self._constants:
            self._constants[value, order] = Buffer(value.type, _array(value).transpose(order))
        return self._constants[value, order]


def _obstacle_to_computing(node: Node, sites: list[Site]) -> str | None:
    """Of a node that does work for each element, which must not be done twice."""
    site, *others = sites
    if others:
        kernels = len({it.draft for it in sites})
        places = f"by {kernels} kernels" if kernels > 1 else f"at {len(sites)} different indices"
        return f"it is read {places}, and would be computed for each"
    if site.repeats:
        return "its reader would compute each element several times"
    if isinstance(node.op, Concat) and len(node.inputs) > _MAX_JOINED_PIECES:
        return f"it joins more than {_MAX_JOINED_PIECES} pieces"
    if not isinstance(node.op, Reduction | Fold):
        return None
    if not site.draft.may_reduce:
        return "the kernel that reads it cannot hold a reduction"
    if site.conditional:
        return "it is a reduction, of which the reader skips some elements"
    is_shared = bool(site.loops) and not site.needed_loops
    return "every thread of its reader would repeat the reduction" if is_shared else None


def _array(constant: Value) -> Array:
    assert constant.known is not None
    return constant.known

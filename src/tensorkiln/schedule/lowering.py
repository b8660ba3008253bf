"""The formula for one element of each primitive's result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorkiln.graph import Node, Origin, Shape, Size, Symbol, Value, sizes
from tensorkiln.graph.types import broadcast_shapes
from tensorkiln.operators.elementwise import Add, Elementwise
from tensorkiln.operators.indexing import Gather, Take
from tensorkiln.operators.movement import Concat, Expand, Pad, Reshape
from tensorkiln.operators.reductions import Reduction
from tensorkiln.operators.size_ops import Iota, Sizes
from tensorkiln.operators.windows import Fold, Unfold, Window
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Index, ravel_index
from tensorkiln.schedule.formulas import (
    Apply,
    Constant,
    Formula,
    IndexValue,
    Lookup,
    Reduce,
    Select,
)
from tensorkiln.schedule.layout import Orders
from tensorkiln.tensor.dtypes import DType


@dataclass(eq=False)
class Draft:
    """What fusion keeps track of for one kernel."""

    may_reduce: bool
    origins: list[Origin] = field(default_factory=list)
    formulas: int = 0
    symbols: int = 0

    def symbol(self, limit: Size) -> Symbol:
        self.symbols += 1
        return indexing.loop(f"r{self.symbols}", limit)


@dataclass(frozen=True)
class Site:
    """An index, and the loops around the place where the element is needed."""

    draft: Draft
    index: Index
    loops: tuple[Symbol, ...]
    overlaps: bool = False  # different rounds of the loops may want the same element
    conditional: bool = False  # the index may be out of range, and the element then unused
    reshapes: int = 0

    @property
    def needed_loops(self) -> tuple[Symbol, ...]:
        """The element stays the same in all the loops inside these."""
        used, loops = sizes.symbols_in(self.index), list(self.loops)
        while loops and loops[-1] not in used:
            loops.pop()
        return tuple(loops)

    @property
    def repeats(self) -> bool:
        """Whether computing the element here would do the same work more than once."""
        used = sizes.symbols_in(self.index)
        return self.overlaps or any(it not in used and it.limit != 1 for it in self.needed_loops)

    def at(self, index: Index) -> Site:
        return dataclasses.replace(self, index=index)

    def guarded(self, index: Index, overlaps: bool = False) -> Site:
        overlaps |= self.overlaps
        return dataclasses.replace(self, index=index, conditional=True, overlaps=overlaps)

    def broadcast(self, shape: Shape, source: Shape) -> Site:
        """The site in an operand of shape `source`, given this one in a result of `shape`."""
        index = indexing.broadcast_index(self.index, shape, source)
        kept = (0,) * (len(shape) - len(source)) + index
        dropped = [old for old, new in zip(self.index, kept, strict=True) if old != new]
        overlaps = not sizes.symbols_in(dropped).isdisjoint(sizes.symbols_in(index))
        return dataclasses.replace(self, index=index, overlaps=self.overlaps or overlaps)

    def joined(self, other: Site) -> Site:
        return dataclasses.replace(
            self,
            overlaps=self.overlaps or other.repeats,
            conditional=self.conditional or other.conditional,
            reshapes=max(self.reshapes, other.reshapes),
        )


@dataclass(frozen=True)
class Demand:
    """The operands that one formula will fill, once it is known."""

    site: Site
    holes: list[tuple[Formula, int]]

    def fill(self, formula: Formula) -> None:
        for holder, port in self.holes:
            holder.operands[port] = formula


class Element(NamedTuple):
    """A value's element, whose formula is found later."""

    value: Value
    site: Site


Part: TypeAlias = Formula | Element
Attach: TypeAlias = Callable[..., Formula]  # gives a formula these parts as its operands


def zero(dtype: DType) -> Constant:
    return Constant(dtype, np.zeros((), dtype.numpy))


class Elements:
    def __init__(self, orders: Orders, attach: Attach) -> None:
        self._orders = orders
        self._attach = attach

    def of(self, node: Node, site: Site) -> Part:
        op, dtype = node.op, node.output.dtype
        match op:
            case Elementwise():
                sites = [site.broadcast(node.output.shape, x.shape) for x in node.inputs]
                return self._attach(Apply(dtype, op), *map(Element, node.inputs, sites))
            case Iota():
                return IndexValue(dtype, indices=site.index)
            case Sizes():
                options = [IndexValue(dtype, indices=(size,)) for size in op.values]
                place = ravel_index(site.index, op.shape)
                return self._one_of(dtype, options, range(len(options)), place)
            case Pad():
                return self._padded(node, op, site)
            case Concat():
                return self._concatenated(node, op, site)
            case Gather():
                return self._gathered(node, op, site)
            case Take():
                return self._taken(node, site)
            case Reduction():
                return self._reduced(node, op, site)
            case Fold():
                return self._folded(node, op, site)
        return Element(node.inputs[0], _through_view(node, site))

    def looked_up(
        self, origin: Origin, positions: Sequence[Element], symbols: Sequence[Symbol], body: Part
    ) -> Part:
        dtype = body.dtype if isinstance(body, Formula) else body.value.dtype
        for position, symbol in reversed(list(zip(positions, symbols, strict=True))):
            body = self._attach(Lookup(dtype, symbol, origin), position, body)
        return body

    def _one_of(
        self, dtype: DType, options: Sequence[Part], starts: Sequence[Size], place: Size
    ) -> Part:
        """The last option that starts at or before `place`."""
        if len(options) == 1:
            return options[0]
        half = len(options) // 2
        margin = place - starts[half]
        if sizes.at_most(0, margin):
            return self._one_of(dtype, options[half:], starts[half:], place)
        earlier = self._one_of(dtype, options[:half], starts[:half], place)
        if sizes.at_most(margin, -1):
            return earlier
        later = self._one_of(dtype, options[half:], starts[half:], place)
        return self._attach(Select(dtype, indices=(margin,)), later, earlier)

    def _inside(self, value: Value, site: Site, margins: Sequence[Size], fill: Part) -> Part:
        open_margins = tuple(margin for margin in margins if not sizes.at_most(0, margin))
        if not open_margins:
            return Element(value, site)
        choice = Select(value.dtype, indices=open_margins)
        return self._attach(choice, Element(value, site.guarded(site.index)), fill)

    def _padded(self, node: Node, op: Pad, site: Site) -> Part:
        x, fill = node.inputs
        index = tuple(place - before for place, before in zip(site.index, op.before, strict=True))
        margins = [place for place, before in zip(index, op.before, strict=True) if before != 0]
        ends = zip(index, x.shape, op.after, strict=True)
        margins += [size - 1 - place for place, size, after in ends if after != 0]
        return self._inside(x, site.at(index), margins, Element(fill, site.at(())))

    def _concatenated(self, node: Node, op: Concat, site: Site) -> Part:
        axis = node.output.type.axis(op.axis)
        starts, place = piece_starts(node, axis), site.index[axis]
        sites = [site.guarded(indexing.replaced(site.index, axis, place - at)) for at in starts]
        options = list(map(Element, node.inputs, sites))
        return self._one_of(node.output.dtype, options, starts, place)

    def _gathered(self, node: Node, op: Gather, site: Site) -> Part:
        x, indices = node.inputs
        first = x.type.axis(op.axis)
        last = first + indices.type.rank
        symbol = site.draft.symbol(x.shape[first])
        index = (*site.index[:first], symbol, *site.index[last:])
        position = Element(indices, site.at(site.index[first:last]))
        element = Element(x, site.guarded(index, overlaps=True))
        return self.looked_up(node.origin, [position], [symbol], element)

    def _taken(self, node: Node, site: Site) -> Part:
        x, *indices = node.inputs
        positions, symbols, index = selection(x, indices, site)
        element = Element(x, site.guarded(index, overlaps=True))
        return self.looked_up(node.origin, positions, symbols, element)

    def _reduced(self, node: Node, op: Reduction, site: Site) -> Part:
        """Where the kernel has loops of the right lengths, using them lets rows share work."""
        x = node.inputs[0]
        axes = x.type.axes(op.axes)
        long = [axis for axis in self._orders[x] if axis in axes and x.shape[axis] != 1]
        outer = site.needed_loops
        loops = site.loops[len(outer) :]
        if [it.limit for it in loops] != [x.shape[axis] for axis in long]:
            loops = tuple(site.draft.symbol(x.shape[axis]) for axis in long)
        kept = (at for axis, at in enumerate(site.index) if not op.keepdims or axis not in axes)
        places = dict.fromkeys(axes, 0) | dict(zip(long, loops, strict=True))
        index = tuple(places[n] if n in places else next(kept) for n in range(x.type.rank))
        element = Element(x, dataclasses.replace(site, index=index, loops=outer + loops))
        return self._attach(Reduce(x.dtype, op.combine, loops), element) if loops else element

    def _folded(self, node: Node, op: Fold, site: Site) -> Part:
        x = node.inputs[0]
        stamps = [
            _stamps_over(window, place, count, site)
            for window, place, count in zip(op.windows, site.index[2:], x.shape[2:], strict=False)
        ]
        loops = tuple(it.loop for it in stamps)
        index = (*site.index[:2], *(it.position for it in stamps), *(it.tap for it in stamps))
        inner = dataclasses.replace(site, index=index, loops=site.loops + loops)
        margins = [margin for it in stamps for margin in it.margins]
        term = self._inside(x, inner, margins, zero(x.dtype))
        return self._attach(Reduce(x.dtype, Add(), loops), term)


class _Stamps(NamedTuple):
    """A loop over the windows that may cover one place. One does where no margin is negative."""

    loop: Symbol
    position: Size
    tap: Size
    margins: Sequence[Size]


def _stamps_over(window: Window, place: Size, count: Size, site: Site) -> _Stamps:
    place = place + window.before
    if window.dilation == 1:
        loop = site.draft.symbol(sizes.ceildiv(window.taps, window.stride))
        position = place // window.stride - loop
        tap = place % window.stride + loop * window.stride
        exact = 0 if window.taps % window.stride == 0 else window.taps - 1 - tap
    else:
        tap = loop = site.draft.symbol(window.taps)
        start = place - tap * window.dilation
        position, exact = start // window.stride, -(start % window.stride)
    return _Stamps(loop, position, tap, (position, count - 1 - position, exact))


def _through_view(node: Node, site: Site) -> Site:
    op = node.op
    if isinstance(op, Expand):
        return site.broadcast(op.shape, node.inputs[0].shape)
    return dataclasses.replace(
        site,
        index=indexing.source_index(node, site.index),
        overlaps=site.overlaps or (isinstance(op, Unfold) and _windows_overlap(op)),
        reshapes=site.reshapes + isinstance(op, Reshape),
    )


def _windows_overlap(op: Unfold) -> bool:
    return any(window.span > window.stride for window in op.windows)


def piece_starts(concat: Node, axis: int) -> list[Size]:
    starts: list[Size] = [0]
    for piece in concat.inputs[:-1]:
        starts.append(starts[-1] + piece.shape[axis])
    return starts


def selection(
    x: Value, indices: Sequence[Value], site: Site
) -> tuple[list[Element], list[Symbol], Index]:
    """For `x[*indices]` at a site: the positions to read, their symbols, and the index in `x`."""
    shape: Shape = broadcast_shapes(*(it.shape for it in indices))
    leading = site.at(site.index[: len(shape)])
    positions = [Element(it, leading.broadcast(shape, it.shape)) for it in indices]
    symbols = [site.draft.symbol(size) for size in x.shape[: len(indices)]]
    return positions, symbols, (*symbols, *site.index[len(shape) :])


def zero_padded(element: Formula, margins: Sequence[Size]) -> Formula:
    """The element, or 0 where one of the margins is negative."""
    doubtful = tuple(margin for margin in margins if not sizes.at_most(0, margin))
    if not doubtful:
        return element
    return Select(element.dtype, operands=[element, zero(element.dtype)], indices=doubtful)

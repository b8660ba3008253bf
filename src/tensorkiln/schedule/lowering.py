"""Lowering a primitive to the formula for one element of its result, at a given index."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorkiln.graph import Node, Origin, Shape, Size, Symbol, Value, sizes
from tensorkiln.graph.types import broadcast_shapes
from tensorkiln.operators.elementwise import Add, Elementwise
from tensorkiln.operators.indexing import Gather, Take
from tensorkiln.operators.movement import Concat, Expand, Pad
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
from tensorkiln.schedule.primitives import Copy
from tensorkiln.tensor.dtypes import DType


@dataclass(eq=False)
class FusionGroup:
    """The nodes fused into one kernel so far."""

    may_reduce: bool
    origins: list[Origin] = field(default_factory=list)
    formulas: int = 0
    symbols: int = 0
    is_serial: bool = False  # a scatter of single elements, which cannot use vectors

    def symbol(self, limit: Size) -> Symbol:
        self.symbols += 1
        return indexing.loop(f"r{self.symbols}", limit)


@dataclass(frozen=True)
class UseSite:
    """Where a kernel needs an element: its index, and the loops around that use."""

    group: FusionGroup
    index: Index
    loops: tuple[Symbol, ...]
    overlaps: bool = False  # different iterations may need the same element
    conditional: bool = False  # the index may be out of range, and the element then unused
    views: int = 0  # the weight of those in the index map so far

    @property
    def needed_loops(self) -> tuple[Symbol, ...]:
        """The loops, less the innermost ones in which the element is invariant."""
        used, loops = sizes.symbols_in(self.index), list(self.loops)
        while loops and loops[-1] not in used:
            loops.pop()
        return tuple(loops)

    @property
    def evaluations(self) -> Size:
        """How often inlining here would compute each element, unless it `overlaps`."""
        used = sizes.symbols_in(self.index)
        return indexing.trip_count(it for it in self.needed_loops if it not in used)

    @property
    def repeats(self) -> bool:
        return self.overlaps or self.evaluations != 1

    def at(self, index: Index) -> UseSite:
        return dataclasses.replace(self, index=index)

    def guarded(self, index: Index, overlaps: bool = False) -> UseSite:
        overlaps |= self.overlaps
        return dataclasses.replace(self, index=index, conditional=True, overlaps=overlaps)

    def broadcast(self, shape: Shape, source: Shape) -> UseSite:
        """The site in an operand of shape `source`, given this one in a result of `shape`."""
        if source == shape:
            return self
        index = indexing.broadcast_index(self.index, shape, source)
        kept = (0,) * (len(shape) - len(source)) + index
        dropped = [old for old, new in zip(self.index, kept, strict=True) if old != new]
        overlaps = not sizes.symbols_in(dropped).isdisjoint(sizes.symbols_in(index))
        return dataclasses.replace(self, index=index, overlaps=self.overlaps or overlaps)

    def merged(self, other: UseSite) -> UseSite:
        repeats_more = other.repeats and other.evaluations != self.evaluations
        return dataclasses.replace(
            self,
            overlaps=self.overlaps or other.overlaps or repeats_more,
            conditional=self.conditional or other.conditional,
            views=max(self.views, other.views),
        )


class ElementRef(Formula):
    """A placeholder for an element of a value. Fusion replaces it by inlining or by a load."""

    def __init__(self, value: Value, site: UseSite) -> None:
        super().__init__(value.dtype)
        self.value, self.site = value, site


def zero(dtype: DType) -> Constant:
    return Constant(dtype, np.zeros((), dtype.numpy))


def lower_element(node: Node, site: UseSite, orders: Orders) -> Formula:
    op, dtype = node.op, node.output.dtype
    match op:
        case Elementwise():
            sites = [site.broadcast(node.output.shape, x.shape) for x in node.inputs]
            return Apply(dtype, op, operands=list(map(ElementRef, node.inputs, sites)))
        case Iota():
            return IndexValue(dtype, indices=site.index)
        case Sizes():
            options = [IndexValue(dtype, indices=(size,)) for size in op.values]
            return _select_piece(options, range(len(options)), ravel_index(site.index, op.shape))
        case Pad():
            return _pad(node, op, site)
        case Concat():
            return _concat(node, op, site)
        case Gather():
            return _gather(node, op, site)
        case Take():
            return _take(node, site)
        case Reduction():
            return _reduce(node, op, site, orders)
        case Fold():
            return _fold(node, op, site)
        case Copy():
            return ElementRef(node.inputs[0], site)
    return ElementRef(node.inputs[0], _through_view(node, site))


def with_lookups(
    origin: Origin, positions: Sequence[Formula], symbols: Sequence[Symbol], body: Formula
) -> Formula:
    for position, symbol in reversed(list(zip(positions, symbols, strict=True))):
        body = Lookup(body.dtype, symbol, origin, operands=[position, body])
    return body


def _select_piece(options: Sequence[Formula], starts: Sequence[Size], coord: Size) -> Formula:
    """A binary search for the last option that starts at or before `coord`."""
    if len(options) == 1:
        return options[0]
    half = len(options) // 2
    margin = coord - starts[half]
    if sizes.at_most(0, margin):
        return _select_piece(options[half:], starts[half:], coord)
    earlier = _select_piece(options[:half], starts[:half], coord)
    if sizes.at_most(margin, -1):
        return earlier
    later = _select_piece(options[half:], starts[half:], coord)
    return Select(later.dtype, operands=[later, earlier], indices=(margin,))


def padded(element: Formula, margins: Sequence[Size], fill: Formula) -> Formula:
    """The element, or `fill` where one of the margins is negative."""
    unproved = tuple(margin for margin in margins if not sizes.at_most(0, margin))
    if not unproved:
        return element
    if isinstance(element, ElementRef):
        element = ElementRef(element.value, element.site.guarded(element.site.index))
    return Select(element.dtype, operands=[element, fill], indices=unproved)


def zero_padded(element: Formula, margins: Sequence[Size]) -> Formula:
    return padded(element, margins, zero(element.dtype))


def _pad(node: Node, op: Pad, site: UseSite) -> Formula:
    x, fill = node.inputs
    index = tuple(coord - before for coord, before in zip(site.index, op.before, strict=True))
    margins = [coord for coord, before in zip(index, op.before, strict=True) if before != 0]
    ends = zip(index, x.shape, op.after, strict=True)
    margins += [size - 1 - coord for coord, size, after in ends if after != 0]
    return padded(ElementRef(x, site.at(index)), margins, ElementRef(fill, site.at(())))


def _concat(node: Node, op: Concat, site: UseSite) -> Formula:
    axis = node.output.type.axis(op.axis)
    starts, coord = concat_offsets(node, axis), site.index[axis]
    sites = [site.guarded(indexing.with_coord(site.index, axis, coord - at)) for at in starts]
    return _select_piece(list(map(ElementRef, node.inputs, sites)), starts, coord)


def _gather(node: Node, op: Gather, site: UseSite) -> Formula:
    x, indices = node.inputs
    first = x.type.axis(op.axis)
    last = first + indices.type.rank
    symbol = site.group.symbol(x.shape[first])
    index = (*site.index[:first], symbol, *site.index[last:])
    position = ElementRef(indices, site.at(site.index[first:last]))
    element = ElementRef(x, site.guarded(index, overlaps=True))
    return with_lookups(node.origin, [position], [symbol], element)


def _take(node: Node, site: UseSite) -> Formula:
    x, *indices = node.inputs
    positions, symbols, index = advanced_index(x, indices, site)
    element = ElementRef(x, site.guarded(index, overlaps=True))
    return with_lookups(node.origin, positions, symbols, element)


def _reduce(node: Node, op: Reduction, site: UseSite, orders: Orders) -> Formula:
    """Reuses the kernel's inner loops if their extents match, so that passes can share work."""
    x = node.inputs[0]
    axes = x.type.axes(op.axes)
    long = [axis for axis in orders[x] if axis in axes and x.shape[axis] != 1]
    outer = site.needed_loops
    loops = site.loops[len(outer) :]
    if [it.limit for it in loops] != [x.shape[axis] for axis in long]:
        loops = tuple(site.group.symbol(x.shape[axis]) for axis in long)
    kept = (at for axis, at in enumerate(site.index) if not op.keepdims or axis not in axes)
    coords = dict.fromkeys(axes, 0) | dict(zip(long, loops, strict=True))
    index = tuple(coords[n] if n in coords else next(kept) for n in range(x.type.rank))
    element = ElementRef(x, dataclasses.replace(site, index=index, loops=outer + loops))
    return Reduce(x.dtype, op.combine, loops, operands=[element]) if loops else element


def _fold(node: Node, op: Fold, site: UseSite) -> Formula:
    x = node.inputs[0]
    axes = zip(op.windows, site.index[2:], x.shape[2:], strict=False)
    covering = [_covering_windows(*axis, site) for axis in axes]
    loops = tuple(it.loop for it in covering)
    index = (*site.index[:2], *(it.position for it in covering), *(it.tap for it in covering))
    element = ElementRef(x, dataclasses.replace(site, index=index, loops=site.loops + loops))
    margins = [margin for it in covering for margin in it.margins]
    return Reduce(x.dtype, Add(), loops, operands=[zero_padded(element, margins)])


class _CoveringWindows(NamedTuple):
    """A loop over the windows that may cover a coordinate. One does if no margin is negative."""

    loop: Symbol
    position: Size
    tap: Size
    margins: Sequence[Size]


def _covering_windows(window: Window, coord: Size, count: Size, site: UseSite) -> _CoveringWindows:
    coord = coord + window.before
    if window.dilation == 1:
        loop = site.group.symbol(sizes.ceildiv(window.taps, window.stride))
        position = coord // window.stride - loop
        tap = coord % window.stride + loop * window.stride
        exact = 0 if window.taps % window.stride == 0 else window.taps - 1 - tap
    else:
        tap = loop = site.group.symbol(window.taps)
        start = coord - tap * window.dilation
        position, exact = start // window.stride, -(start % window.stride)
    return _CoveringWindows(loop, position, tap, (position, count - 1 - position, exact))


def _through_view(node: Node, site: UseSite) -> UseSite:
    op = node.op
    if isinstance(op, Expand):
        return site.broadcast(op.shape, node.inputs[0].shape)
    overlaps = isinstance(op, Unfold) and any(it.span > it.stride for it in op.windows)
    return dataclasses.replace(
        site,
        index=indexing.source_index(node, site.index),
        overlaps=site.overlaps or overlaps,
        views=site.views + indexing.view_weight(op),
    )


def concat_offsets(concat: Node, axis: int) -> list[Size]:
    return sizes.running_totals(piece.shape[axis] for piece in concat.inputs[:-1])


def advanced_index(
    x: Value, indices: Sequence[Value], site: UseSite
) -> tuple[list[ElementRef], list[Symbol], Index]:
    """For `x[*indices]` at a site: the index elements, their symbols, and the index into `x`."""
    shape = broadcast_shapes(*(it.shape for it in indices))
    leading = site.at(site.index[: len(shape)])
    positions = [ElementRef(it, leading.broadcast(shape, it.shape)) for it in indices]
    symbols = [site.group.symbol(size) for size in x.shape[: len(indices)]]
    return positions, symbols, (*symbols, *site.index[len(shape) :])

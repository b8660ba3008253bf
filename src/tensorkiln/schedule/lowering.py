"""Lowering a primitive to the formula for one element of its result, at a given index."""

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
class FusionGroup:
    """The nodes fused into one kernel so far."""

    may_reduce: bool
    origins: list[Origin] = field(default_factory=list)
    formulas: int = 0
    symbols: int = 0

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
    reshapes: int = 0  # in the index map so far

    @property
    def needed_loops(self) -> tuple[Symbol, ...]:
        """The loops, less the innermost ones in which the element is invariant."""
        used, loops = sizes.symbols_in(self.index), list(self.loops)
        while loops and loops[-1] not in used:
            loops.pop()
        return tuple(loops)

    @property
    def repeats(self) -> bool:
        """Whether inlining here would compute some element more than once."""
        used = sizes.symbols_in(self.index)
        return self.overlaps or any(it not in used and it.limit != 1 for it in self.needed_loops)

    def at(self, index: Index) -> UseSite:
        return dataclasses.replace(self, index=index)

    def guarded(self, index: Index, overlaps: bool = False) -> UseSite:
        overlaps |= self.overlaps
        return dataclasses.replace(self, index=index, conditional=True, overlaps=overlaps)

    def broadcast(self, shape: Shape, source: Shape) -> UseSite:
        """The site in an operand of shape `source`, given this one in a result of `shape`."""
        index = indexing.broadcast_index(self.index, shape, source)
        kept = (0,) * (len(shape) - len(source)) + index
        dropped = [old for old, new in zip(self.index, kept, strict=True) if old != new]
        overlaps = not sizes.symbols_in(dropped).isdisjoint(sizes.symbols_in(index))
        return dataclasses.replace(self, index=index, overlaps=self.overlaps or overlaps)

    def merged(self, other: UseSite) -> UseSite:
        return dataclasses.replace(
            self,
            overlaps=self.overlaps or other.repeats,
            conditional=self.conditional or other.conditional,
            reshapes=max(self.reshapes, other.reshapes),
        )


class ElementRef(NamedTuple):
    """An operand that is not lowered yet. Fusion will inline it or load it."""

    value: Value
    site: UseSite


Operand: TypeAlias = Formula | ElementRef
SetOperands: TypeAlias = Callable[..., Formula]  # takes a formula and its operands, and returns it


def zero(dtype: DType) -> Constant:
    return Constant(dtype, np.zeros((), dtype.numpy))


class ElementLowering:
    def __init__(self, orders: Orders, set_operands: SetOperands) -> None:
        self._orders = orders
        self._set_operands = set_operands

    def lower(self, node: Node, site: UseSite) -> Operand:
        op, dtype = node.op, node.output.dtype
        match op:
            case Elementwise():
                sites = [site.broadcast(node.output.shape, x.shape) for x in node.inputs]
                return self._set_operands(Apply(dtype, op), *map(ElementRef, node.inputs, sites))
            case Iota():
                return IndexValue(dtype, indices=site.index)
            case Sizes():
                options = [IndexValue(dtype, indices=(size,)) for size in op.values]
                coord = ravel_index(site.index, op.shape)
                return self._select_piece(dtype, options, range(len(options)), coord)
            case Pad():
                return self._pad(node, op, site)
            case Concat():
                return self._concat(node, op, site)
            case Gather():
                return self._gather(node, op, site)
            case Take():
                return self._take(node, site)
            case Reduction():
                return self._reduce(node, op, site)
            case Fold():
                return self._fold(node, op, site)
        return ElementRef(node.inputs[0], _through_view(node, site))

    def with_lookups(
        self,
        origin: Origin,
        positions: Sequence[ElementRef],
        symbols: Sequence[Symbol],
        body: Operand,
    ) -> Operand:
        dtype = body.dtype if isinstance(body, Formula) else body.value.dtype
        for position, symbol in reversed(list(zip(positions, symbols, strict=True))):
            body = self._set_operands(Lookup(dtype, symbol, origin), position, body)
        return body

    def _select_piece(
        self, dtype: DType, options: Sequence[Operand], starts: Sequence[Size], coord: Size
    ) -> Operand:
        """A binary search for the last option that starts at or before `coord`."""
        if len(options) == 1:
            return options[0]
        half = len(options) // 2
        margin = coord - starts[half]
        if sizes.at_most(0, margin):
            return self._select_piece(dtype, options[half:], starts[half:], coord)
        earlier = self._select_piece(dtype, options[:half], starts[:half], coord)
        if sizes.at_most(margin, -1):
            return earlier
        later = self._select_piece(dtype, options[half:], starts[half:], coord)
        return self._set_operands(Select(dtype, indices=(margin,)), later, earlier)

    def _if_in_bounds(
        self, value: Value, site: UseSite, margins: Sequence[Size], fill: Operand
    ) -> Operand:
        unproved = tuple(margin for margin in margins if not sizes.at_most(0, margin))
        if not unproved:
            return ElementRef(value, site)
        choice = Select(value.dtype, indices=unproved)
        return self._set_operands(choice, ElementRef(value, site.guarded(site.index)), fill)

    def _pad(self, node: Node, op: Pad, site: UseSite) -> Operand:
        x, fill = node.inputs
        index = tuple(coord - before for coord, before in zip(site.index, op.before, strict=True))
        margins = [coord for coord, before in zip(index, op.before, strict=True) if before != 0]
        ends = zip(index, x.shape, op.after, strict=True)
        margins += [size - 1 - coord for coord, size, after in ends if after != 0]
        return self._if_in_bounds(x, site.at(index), margins, ElementRef(fill, site.at(())))

    def _concat(self, node: Node, op: Concat, site: UseSite) -> Operand:
        axis = node.output.type.axis(op.axis)
        starts, coord = concat_offsets(node, axis), site.index[axis]
        sites = [site.guarded(indexing.with_coord(site.index, axis, coord - at)) for at in starts]
        options = list(map(ElementRef, node.inputs, sites))
        return self._select_piece(node.output.dtype, options, starts, coord)

    def _gather(self, node: Node, op: Gather, site: UseSite) -> Operand:
        x, indices = node.inputs
        first = x.type.axis(op.axis)
        last = first + indices.type.rank
        symbol = site.group.symbol(x.shape[first])
        index = (*site.index[:first], symbol, *site.index[last:])
        position = ElementRef(indices, site.at(site.index[first:last]))
        element = ElementRef(x, site.guarded(index, overlaps=True))
        return self.with_lookups(node.origin, [position], [symbol], element)

    def _take(self, node: Node, site: UseSite) -> Operand:
        x, *indices = node.inputs
        positions, symbols, index = advanced_index(x, indices, site)
        element = ElementRef(x, site.guarded(index, overlaps=True))
        return self.with_lookups(node.origin, positions, symbols, element)

    def _reduce(self, node: Node, op: Reduction, site: UseSite) -> Operand:
        """Reuses the kernel's inner loops if their extents match, so passes can share work."""
        x = node.inputs[0]
        axes = x.type.axes(op.axes)
        long = [axis for axis in self._orders[x] if axis in axes and x.shape[axis] != 1]
        outer = site.needed_loops
        loops = site.loops[len(outer) :]
        if [it.limit for it in loops] != [x.shape[axis] for axis in long]:
            loops = tuple(site.group.symbol(x.shape[axis]) for axis in long)
        kept = (at for axis, at in enumerate(site.index) if not op.keepdims or axis not in axes)
        coords = dict.fromkeys(axes, 0) | dict(zip(long, loops, strict=True))
        index = tuple(coords[n] if n in coords else next(kept) for n in range(x.type.rank))
        element = ElementRef(x, dataclasses.replace(site, index=index, loops=outer + loops))
        return self._set_operands(Reduce(x.dtype, op.combine, loops), element) if loops else element

    def _fold(self, node: Node, op: Fold, site: UseSite) -> Operand:
        x = node.inputs[0]
        covering = [
            _covering_windows(window, coord, count, site)
            for window, coord, count in zip(op.windows, site.index[2:], x.shape[2:], strict=False)
        ]
        loops = tuple(it.loop for it in covering)
        index = (*site.index[:2], *(it.position for it in covering), *(it.tap for it in covering))
        inner = dataclasses.replace(site, index=index, loops=site.loops + loops)
        margins = [margin for it in covering for margin in it.margins]
        term = self._if_in_bounds(x, inner, margins, zero(x.dtype))
        return self._set_operands(Reduce(x.dtype, Add(), loops), term)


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
    return dataclasses.replace(
        site,
        index=indexing.source_index(node, site.index),
        overlaps=site.overlaps or (isinstance(op, Unfold) and _windows_overlap(op)),
        reshapes=site.reshapes + isinstance(op, Reshape),
    )


def _windows_overlap(op: Unfold) -> bool:
    return any(window.span > window.stride for window in op.windows)


def concat_offsets(concat: Node, axis: int) -> list[Size]:
    starts: list[Size] = [0]
    for piece in concat.inputs[:-1]:
        starts.append(starts[-1] + piece.shape[axis])
    return starts


def advanced_index(
    x: Value, indices: Sequence[Value], site: UseSite
) -> tuple[list[ElementRef], list[Symbol], Index]:
    """For `x[*indices]` at a site: the index elements, their symbols, and the index into `x`."""
    shape: Shape = broadcast_shapes(*(it.shape for it in indices))
    leading = site.at(site.index[: len(shape)])
    positions = [ElementRef(it, leading.broadcast(shape, it.shape)) for it in indices]
    symbols = [site.group.symbol(size) for size in x.shape[: len(indices)]]
    return positions, symbols, (*symbols, *site.index[len(shape) :])


def zero_padded(element: Formula, margins: Sequence[Size]) -> Formula:
    """The element, or 0 where one of the margins is negative."""
    unproved = tuple(margin for margin in margins if not sizes.at_most(0, margin))
    if not unproved:
        return element
    return Select(element.dtype, operands=[element, zero(element.dtype)], indices=unproved)

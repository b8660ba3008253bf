"""Sequences whose length only the run knows, as native operations on `Ragged`'s two tensors."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.values import ItemType, Ragged
from tensorkiln.graph import Size, Symbol, guards, sizes
from tensorkiln.graph.types import normalise_axis
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.reductions import ArgExtreme, CumSum
from tensorkiln.operators.terms import concatenate, stack

TermSequence: TypeAlias = list[Term] | Ragged[Term]


class MixedItems(UnsupportedError):
    """The items of a sequence differ in rank, so it cannot be ragged."""


def item_type(*sequences: TermSequence, hidden: Set[Symbol] = frozenset()) -> ItemType:
    """What holds for the items of all these, and does not mention the `hidden` symbols."""
    types = [ItemType(x.dtype, x.shape) for it in sequences if isinstance(it, list) for x in it]
    ragged = (it for it in sequences if isinstance(it, Ragged))
    types += [ItemType(it.elements.dtype, it.shape, it.is_dense) for it in ragged]
    if len({(it.dtype, len(it.shape)) for it in types}) != 1:
        raise MixedItems(
            "where only the run knows a sequence's length or a position in it, "
            "its items must have one rank and element type"
        )

    def common(first: Size | None, *others: Size | None) -> Size | None:
        if first is None or any(size != first for size in others):
            return None
        return first if hidden.isdisjoint(sizes.symbols_in([first])) else None

    shape = tuple(common(*column) for column in zip(*(it.shape for it in types), strict=True))
    return ItemType(types[0].dtype, shape, all(it.is_dense for it in types))


def as_ragged(writer: Writer, items: TermSequence, type: ItemType | None = None) -> Ragged[Term]:
    dtype, shape, is_dense = type or item_type(items)
    if isinstance(items, Ragged):
        return Ragged(items.elements, items.layout, shape, is_dense)
    flat = list(map(_flat, items)) or [writer.constant(np.empty(0), dtype)]
    return Ragged(concatenate(flat, 0), _rows(writer, items, 0, len(shape)), shape, is_dense)


def unstacked(x: Term) -> Ragged[Term]:
    """The slices along the first axis."""
    count, shape = x.shape[0], x.shape[1:]
    starts = x.writer.iota(count) * sizes.product(shape)
    return Ragged(_flat(x), _layout(starts, list(map(starts.coerce, shape))), shape, True)


def item_at(ctx: NodeContext, items: Ragged[Term], index: Size) -> Term:
    if items.is_dense and None not in items.shape:
        return _stacked(items, _sizes_of(ctx, items)).at(0, index)
    row = items.layout.at(0, index)
    start, shape = ctx.dimension(ctx.size(row.at(0, 0))), _sizes_of(ctx, items, row)
    return items.elements.slice(0, start, sizes.product(shape)).reshape(shape)


def inserted(ctx: NodeContext, items: Ragged[Term], item: Term, index: Size) -> Ragged[Term]:
    """The elements always go last, so that a loop can append them in place."""
    _, shape, is_dense = item_type(items, [item])
    row = _rows(ctx.writer, [item], items.elements.shape[0], item.rank)
    elements = concatenate([items.elements, _flat(item)], 0)
    if index == items.length:
        return Ragged(elements, concatenate([items.layout, row], 0), shape, is_dense)
    rows = [items.layout.slice(0, 0, index), row, _rows_from(items, index)]
    return Ragged(elements, concatenate(rows, 0), shape, False)


def erased(items: Ragged[Term], index: Size) -> Ragged[Term]:
    rows = [items.layout.slice(0, 0, index), _rows_from(items, index + 1)]
    return Ragged(items.elements, concatenate(rows, 0), items.shape, False)


def joined(ctx: NodeContext, items: Ragged[Term], axis: int, new_axis: bool) -> Term:
    """The items concatenated along an axis, or stacked along a new one."""
    ctx.writer.require(guards.at_most(1, items.length, "there is nothing to concatenate"))
    axis = normalise_axis(axis, len(items.shape) + new_axis)
    if new_axis or items.shape[axis] is not None:
        result = _stacked(items, _shared_sizes(ctx, items)).moveaxis(0, axis)
        return result if new_axis else result.merge_axes(axis, axis + 2)
    starts, lengths = items.layout.at(1, 0), items.layout.at(1, 1 + axis)
    total, longest = ctx.dimension(ctx.size(lengths.sum([0]))), ArgExtreme(0)(lengths)
    # As in a Concat, an item that adds nothing need not have the others' sizes.
    rows = (lengths > 0).unsqueeze(1).where(items.layout, items.layout.gather(longest))
    known = (*items.shape[:axis], total, *items.shape[axis + 1 :])
    shape = _shared_sizes(ctx, replace(items, layout=rows, shape=known))
    if items.is_dense and axis == 0:
        return items.elements.reshape(shape)
    return items.elements.gather(_places(starts, lengths, shape, axis)).reshape(shape)


def split(x: Term, lengths: Term, axis: int) -> Ragged[Term]:
    """Into pieces of these lengths along an axis. They must add up to its size."""
    others = sizes.product(size for number, size in enumerate(x.shape) if number != axis)
    starts, elements = (CumSum(0)(lengths) - lengths) * others, _flat(x)
    if axis:
        places = _flat(_places(starts, lengths, x.shape, axis))
        elements = Put(distinct=True)(elements, elements, places)
    shape = tuple(None if number == axis else size for number, size in enumerate(x.shape))
    columns = [lengths if size is None else lengths.coerce(size) for size in shape]
    return Ragged(elements, _layout(starts, columns), shape, True)


def _flat(x: Term) -> Term:
    return x.reshape([x.type.size])


def _rows(writer: Writer, items: Sequence[Term], start: Size, rank: int) -> Term:
    """The layout of items whose elements follow each other from `start` on."""
    starts = sizes.running_totals([start, *(item.type.size for item in items)])[1:]
    entries = [size for at, item in zip(starts, items, strict=False) for size in (at, *item.shape)]
    return writer.sizes(entries, (len(items), 1 + rank))


def _rows_from(items: Ragged[Term], index: Size) -> Term:
    return items.layout.slice(0, index, items.length - index)


def _layout(starts: Term, shape: Sequence[Term]) -> Term:
    return stack([starts, *(size.expand(starts.shape) for size in shape)], 1)


def _sizes_of(ctx: NodeContext, items: Ragged[Term], row: Term | None = None) -> list[Size]:
    """The shape of the item with this row of the layout; by default, of the first."""

    def read(axis: int) -> Size:
        return ctx.dimension(ctx.size((row or items.layout.at(0, 0)).at(0, 1 + axis)))

    return [read(axis) if size is None else size for axis, size in enumerate(items.shape)]


def _shared_sizes(ctx: NodeContext, items: Ragged[Term]) -> list[Size]:
    """The shape that all items must have."""
    shape = _sizes_of(ctx, items)
    for axis in (axis for axis, size in enumerate(items.shape) if size is None):
        column, message = items.layout.at(1, 1 + axis), "sizes differ: {} and {}"
        for extreme in column.min([0]), column.max([0]):
            ctx.writer.require(guards.equal(shape[axis], ctx.size(extreme), message))
    return shape


def _stacked(items: Ragged[Term], shape: Sequence[Size]) -> Term:
    elements = items.elements
    if not items.is_dense:
        within = elements.writer.iota(sizes.product(shape))
        elements = elements.gather(items.layout.slice(1, 0, 1) + within)
    return elements.reshape((items.length, *shape))


def _places(starts: Term, lengths: Term, shape: Sequence[Size], axis: int) -> Term:
    """Where each element of the items' concatenation, which has this shape, is among theirs."""
    writer, total = starts.writer, shape[axis]
    ends = CumSum(0)(lengths)
    boundaries = Put("add")(ends.coerce(0).expand([total + 1]), ends.coerce(1), ends)
    owners = CumSum(0)(boundaries).slice(0, 0, total)
    start, length, end = (it.gather(owners).along(1, 3) for it in (starts, lengths, ends))
    outer, inner = sizes.product(shape[:axis]), sizes.product(shape[axis + 1 :])
    within = writer.iota(total).along(1, 3) - (end - length)
    return start + (writer.iota(outer).along(0, 3) * length + within) * inner + writer.iota(inner)

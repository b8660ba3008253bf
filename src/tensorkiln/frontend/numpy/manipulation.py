"""Rearranging, joining and splitting, with NumPy's arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tensorkiln.errors import OptionError, ShapeError
from tensorkiln.frontend.numpy.indexing import index
from tensorkiln.frontend.operands import (
    Axes,
    Operand,
    axes_of,
    integer,
    is_several,
    listed,
    promoted,
    shape_of,
    size_of,
    term_of,
)
from tensorkiln.frontend.tracer import operation
from tensorkiln.graph import Size, guards, sizes
from tensorkiln.graph.types import format_shape
from tensorkiln.operators import Term, terms
from tensorkiln.operators.composites import pad_with_copies
from tensorkiln.operators.elementwise import Sub, Xor
from tensorkiln.tensor.dtypes import DType


@operation
def reshape(x: Operand, shape: Operand, order: str = "C") -> Term:
    term, wanted = term_of(x), shape_of(shape)
    others = [size for size in wanted if size != -1]
    if len(wanted) > len(others) + 1:
        raise ShapeError(f"only one size of {format_shape(wanted)} may be -1")
    rest = sizes.floordiv(term.type.size, sizes.product(others))
    if len(others) < len(wanted) and sizes.product(others) == 0:
        raise ShapeError(f"the -1 of {format_shape(wanted)} could be any size")
    return _reshaped(term, [rest if size == -1 else size for size in wanted], order)


@operation
def ravel(x: Operand, order: str = "C") -> Term:
    term = term_of(x)
    return _reshaped(term, [term.type.size], order)


def _reshaped(term: Term, shape: Sequence[Size], order: str) -> Term:
    if order == "C":
        return term.reshape(shape)
    if order != "F":
        raise OptionError(f"order is 'C' or 'F', not {order!r}: a traced value has no strides")
    reversed_axes = term_of(transpose(term)).reshape(shape[::-1])
    return term_of(transpose(reversed_axes))


@operation
def transpose(x: Operand, axes: Iterable[int] | None = None) -> Term:
    term = term_of(x)
    return term.transpose(*(range(term.rank)[::-1] if axes is None else axes_of(term, axes)))


@operation
def swapaxes(x: Operand, axis1: int, axis2: int) -> Term:
    term = term_of(x)
    first, second = term.type.axis(axis1), term.type.axis(axis2)
    swapped = {first: second, second: first}
    return term.transpose(*(swapped.get(axis, axis) for axis in range(term.rank)))


@operation
def moveaxis(x: Operand, source: int | Iterable[int], destination: int | Iterable[int]) -> Term:
    term = term_of(x)
    moved, places = axes_of(term, source), axes_of(term, destination)
    if len(moved) != len(places):
        raise ShapeError(f"{len(moved)} axes cannot move to {len(places)} places")
    perm = [axis for axis in range(term.rank) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        perm.insert(place, axis)
    return term.transpose(*perm)


@operation
def expand_dims(x: Operand, axis: int | Iterable[int]) -> Term:
    return term_of(x).unsqueeze(*listed(axis))


@operation
def squeeze(x: Operand, axis: Axes = None) -> Term:
    term = term_of(x)
    if axis is None:
        if sizes.symbols_in(term.shape):
            raise ShapeError(f"say which axes to drop, as a free size of {term.type} may be 1")
        axis = [it for it, size in enumerate(term.shape) if size == 1]
    for it in axes_of(term, axis):
        term.writer.require(guards.equal(term.shape[it], 1, "an axis of size {} cannot be dropped"))
    return term.squeeze(*axes_of(term, axis))


@operation
def broadcast_to(x: Operand, shape: Operand) -> Term:
    return term_of(x).expand(shape_of(shape))


@operation
def flip(x: Operand, axis: Axes = None) -> Term:
    term = term_of(x)
    for it in axes_of(term, axis):
        term = term.flip(it)
    return term


@operation
def roll(x: Operand, shift: Operand, axis: Axes = None) -> Term:
    term = term_of(x)
    if axis is None:
        return term_of(roll(ravel(term), shift, 0)).reshape(term.shape)
    axes, shifts = listed(axis), shape_of(shift)
    if len(shifts) not in (1, len(axes)):
        raise ShapeError(f"{len(shifts)} shifts do not go with {len(axes)} axes")
    for it, distance in zip(map(term.type.axis, axes), shifts * len(axes), strict=False):
        size = term.shape[it]
        cut = -distance % sizes.maximum(size, 1)
        rolled = terms.concatenate([term.slice(it, cut, size - cut), term.slice(it, 0, cut)], it)
        term = rolled.reshape(term.shape)
    return term


def _pieces(arrays: Iterable[Operand]) -> list[Term]:
    pieces = list(arrays)
    if not pieces:
        raise ShapeError("there is nothing to join")
    return promoted(*pieces)


@operation
def concatenate(arrays: Iterable[Operand], axis: int | None = 0) -> Term:
    pieces = _pieces(arrays if axis is not None else map(ravel, arrays))
    return terms.concatenate(pieces, axis or 0)


@operation
def stack(arrays: Iterable[Operand], axis: int = 0) -> Term:
    return terms.stack(_pieces(arrays), axis)


def _with_rank(x: Operand, rank: int) -> Term:
    term = term_of(x)
    return term.unsqueeze(*range(rank - term.rank))


@operation
def hstack(arrays: Iterable[Operand]) -> Term:
    pieces = _pieces(_with_rank(x, 1) for x in arrays)
    return terms.concatenate(pieces, min(pieces[0].rank - 1, 1))


@operation
def vstack(arrays: Iterable[Operand]) -> Term:
    return terms.concatenate(_pieces(_with_rank(x, 2) for x in arrays), 0)


@operation
def column_stack(arrays: Iterable[Operand]) -> Term:
    columns = (x if x.rank > 1 else x.reshape([x.type.size, 1]) for x in map(term_of, arrays))
    return terms.concatenate(_pieces(columns), 1)


@operation
def split(x: Operand, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Any]:
    term = term_of(x)
    axis = term.type.axis(axis)
    if is_several(indices_or_sections):
        spans = pairwise([0, *indices_or_sections, None])
        return [index(term, (*[slice(None)] * axis, slice(*span))) for span in spans]
    count, size = integer(indices_or_sections), term.shape[axis]
    if count < 1:
        raise ShapeError(f"there cannot be {count} parts")
    message = f"a size of {{}} does not split into {count} equal parts"
    term.writer.require(guards.equal(size, size // count * count, message))
    return [term.slice(axis, part * (size // count), size // count) for part in range(count)]


@operation
def repeat(x: Operand, repeats: Operand, axis: int | None = None) -> Term:
    """Repeat each element. `repeats` must be a single number."""
    term = term_of(ravel(x) if axis is None else x)
    return term.repeated(term.type.axis(axis or 0), size_of(repeats), whole=False)


@operation
def tile(x: Operand, reps: Operand) -> Term:
    counts = shape_of(reps)
    term = _with_rank(x, len(counts))
    for axis, count in enumerate(counts, term.rank - len(counts)):
        term = term.repeated(axis, count, whole=True)
    return term


@operation
def pad(x: Operand, pad_width: Any, mode: str = "constant", constant_values: Operand = 0) -> Term:
    """The modes are "constant", "edge", "reflect", "symmetric" and "wrap"."""
    term = term_of(x)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise OptionError(f"{mode!r} is not a mode of padding")
    widths = np.array(_nested_sizes(pad_width), object)
    if widths.shape not in [(), (1,), (2,), (1, 1), (1, 2), (term.rank, 1), (term.rank, 2)]:
        raise ShapeError(f"the widths {widths.tolist()} do not suit a rank of {term.rank}")
    widths = np.broadcast_to(widths, (term.rank, 2))
    if mode == "constant":
        return term.pad(
            list(widths[:, 0]), list(widths[:, 1]), term_of(constant_values, term.dtype)
        )
    for axis, (before, after) in enumerate(widths):
        for width in before, after:
            term.writer.require(guards.at_most(0, width, "the width {1} is negative"))
        term = pad_with_copies(term, axis, before, after, mode)
    return term


def _nested_sizes(widths: Any) -> Any:
    if is_several(widths) and not isinstance(widths, str | dict):
        return [_nested_sizes(part) for part in widths]
    return size_of(widths)


@operation
def diff(x: Operand, n: int = 1, axis: int = -1) -> Term:
    term = term_of(x)
    if integer(n) < 0:
        raise OptionError(f"there are no differences of order {n}")
    difference = Xor() if term.dtype is DType.bool else Sub()
    for _ in range(n):
        count = sizes.maximum(term.shape[term.type.axis(axis)] - 1, 0)
        term = difference(term.slice(axis, 1, count), term.slice(axis, 0, count))
    return term

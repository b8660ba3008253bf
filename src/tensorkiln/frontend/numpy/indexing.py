"""NumPy's indexing: `x[key]`, and `x.at[key]` for a copy with those elements changed."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tensorkiln.errors import DTypeError, ShapeError
from tensorkiln.frontend.operands import Operand, common_dtype, dtype_of, integer, size_of, term_of
from tensorkiln.frontend.tracer import operation
from tensorkiln.graph import Size, guards, sizes
from tensorkiln.graph.slices import slice_range
from tensorkiln.operators import Term
from tensorkiln.operators.indexing import Put, Take
from tensorkiln.operators.size_ops import NonZero
from tensorkiln.tensor.dtypes import DType


class _AdvancedIndex(NamedTuple):
    """An index array for one axis of what basic indexing leaves."""

    axis: int
    positions: Term
    slot: int  # its position in the key


@operation
def index(x: Operand, key: Any) -> Term:
    return _advanced_index(*_basic_index(term_of(x), key))


def _basic_index(x: Term, key: Any) -> tuple[Term, list[_AdvancedIndex]]:
    parts = [_part(it) for it in (key if isinstance(key, tuple) else [key])]
    used = sum(map(_axes_used, parts))
    if used > x.rank:
        raise ShapeError(f"{x.type} has too few axes for {used} indices")
    if sum(part is Ellipsis for part in parts) > 1:
        raise ShapeError("an index may have only one ellipsis")
    ellipsis_rank, axis, advanced = x.rank - used, 0, []
    has_arrays = any(isinstance(part, Term) for part in parts)
    for slot, part in enumerate(parts):
        if isinstance(part, int) and not has_arrays:
            x = x.at(axis, _position(x, axis, part))
        elif isinstance(part, int | Term):
            x, found = _positions(x, axis, part)
            advanced += [_AdvancedIndex(along, it, slot) for along, it in enumerate(found, axis)]
            axis += len(found)
        elif part is Ellipsis:
            axis += ellipsis_rank
        else:
            x, axis = x.unsqueeze(axis) if part is None else _slice(x, axis, part), axis + 1
    return x, advanced


def _part(given: Any) -> Any:
    if given is None or given is Ellipsis or isinstance(given, slice) or type(given) is int:
        return given
    if isinstance(given, np.integer):
        return int(given)
    term = term_of(given, DType.int64 if isinstance(given, list) and not given else None)
    if term.dtype.is_float:
        raise DTypeError(f"an index must be an integer or a bool, not {term.dtype}")
    return term


def _axes_used(part: Any) -> int:
    if isinstance(part, Term) and part.dtype is DType.bool:
        return part.rank
    return int(part is not None and part is not Ellipsis)


def _position(x: Term, axis: int, position: int) -> Size:
    size, message = x.shape[axis], f"index {position} is out of range for an axis of size {{1}}"
    x.writer.require(guards.at_most(max(position + 1, -position), size, message))
    return position if position >= 0 else size + position


def _positions(x: Term, axis: int, part: int | Term) -> tuple[Term, list[Term]]:
    if isinstance(part, int):
        return x, [x.writer.sizes([_position(x, axis, part)], ())]
    if part.dtype is not DType.bool:
        return x, [_signed(part)]
    if part.rank == 0:
        x, part = x.unsqueeze(axis), part.unsqueeze(0)
    _require_mask_shape(part, x, axis)
    return x, _rows_of_nonzero(part)


def _require_mask_shape(mask: Term, x: Term, axis: int) -> None:
    for size, wanted in zip(mask.shape, x.shape[axis:], strict=False):
        x.writer.require(guards.equal(size, wanted, "a mask of size {} does not fit an axis of {}"))


def _signed(positions: Term) -> Term:
    if positions.dtype is DType.uint64:  # its upper half must not count from the end
        positions = positions.clip(0, 2**63 - 1)
    return positions.astype(DType.int64) if positions.dtype.kind == "unsigned" else positions


def _rows_of_nonzero(x: Term) -> list[Term]:
    if x.value.is_constant and x.value.array is not None:
        return list(map(x.writer.constant, np.nonzero(x.value.array)))
    found = NonZero(sizes.fresh_symbol("found"))(x)
    return [found.at(0, axis) for axis in range(x.rank)]


def _slice(x: Term, axis: int, part: slice) -> Term:
    size, step = x.shape[axis], 1 if part.step is None else integer(part.step)
    if step == 0:
        raise ShapeError("a slice's step cannot be 0")
    if step == 1 and part.start is None and part.stop is None:
        return x
    start, stop = (None if it is None else size_of(it) for it in (part.start, part.stop))
    return x.slice(axis, *slice_range(size, start, stop, step), step)


def _advanced_index(x: Term, advanced: list[_AdvancedIndex]) -> Term:
    """NumPy's rule: the indices' axes stay in place if adjacent in the key, or else go first."""
    if not advanced:
        return x
    if len(advanced) == 1:
        return x.gather(advanced[0].positions, advanced[0].axis)
    axes, slots = [it.axis for it in advanced], {it.slot for it in advanced}
    rest = [axis for axis in range(x.rank) if axis not in axes]
    taken = Take()(x.transpose(*axes, *rest), *(it.positions for it in advanced))
    if max(slots) - min(slots) >= len(slots):
        return taken
    new, end = taken.rank - len(rest), taken.rank - len(rest) + axes[0]
    return taken.transpose(*range(new, end), *range(new), *range(end, taken.rank))


@operation
def update(x: Operand, key: Any, values: Operand, combine: Any) -> Term:
    term = term_of(x)
    if common_dtype(term, values).is_float and not term.dtype.is_float:
        raise DTypeError(f"{term.dtype} cannot take {dtype_of(values)} values; convert one of them")
    updates = term_of(values, term.dtype)
    while updates.shape[:1] == (1,):  # NumPy allows extra leading axes of size 1
        updates = updates.squeeze(0)
    parts = [_part(it) for it in (key if isinstance(key, tuple) else [key])]
    if combine == "replace" and updates.rank == 0 and _is_one_mask(parts, term):
        return _masked_fill(term, parts[0], updates)
    may_repeat = any(_is_positions(it) and isinstance(it, Term) and it.rank for it in parts)
    put = Put(combine, distinct=not may_repeat)
    if leading := _leading_parts(parts, term.rank):
        return put(term, updates, *_open_grid(term, leading))
    offsets = term.writer.iota(term.type.size).reshape(term.shape)
    flat_indices = _advanced_index(*_basic_index(offsets, key))
    return put(term.reshape([term.type.size]), updates, flat_indices).reshape(term.shape)


def _leading_parts(parts: list[Any], rank: int) -> list[Any]:
    """A part for each axis before those that are taken whole; none if the key has masks or None."""
    given = [part for part in parts if part is not Ellipsis]
    is_plain = all(isinstance(part, slice) or _is_positions(part) for part in given)
    if not is_plain or len(given) > rank or len(parts) > len(given) + 1:
        return []
    if len(given) < len(parts):
        slot = [part is Ellipsis for part in parts].index(True)
        if len(given) == rank and 0 < slot < rank:  # an empty ellipsis still separates indices
            return []
        given[slot:slot] = [slice(None)] * (rank - len(given))
    while given and _is_whole(given[-1]):
        given.pop()
    return given


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


def _open_grid(x: Term, parts: list[Any]) -> list[Term]:
    """Positions for each part, as `np.ix_` gives them, so that a scatter writes whole rows."""
    arrays = {
        axis: _positions(x, axis, part)[1][0]
        for axis, part in enumerate(parts)
        if not isinstance(part, slice)
    }
    slices = [axis for axis in range(len(parts)) if axis not in arrays]
    are_adjacent = bool(arrays) and max(arrays) - min(arrays) < len(arrays)
    before = min(arrays) if are_adjacent else 0  # the slices whose axes precede the arrays'
    width = max((it.rank for it in arrays.values()), default=0)
    after = (1,) * (len(slices) - before)
    grid = {axis: it.reshape(it.shape + after) if it.rank else it for axis, it in arrays.items()}
    for place, axis in enumerate(slices):
        positions = _slice(x.writer.iota(x.shape[axis]), 0, parts[axis])
        grid[axis] = positions.along(place + width * (place >= before), width + len(slices))
    return [grid[axis] for axis in range(len(parts))]


def _masked_fill(x: Term, mask: Term, number: Term) -> Term:
    """A select needs no list of positions, so it fuses."""
    _require_mask_shape(mask, x, 0)
    return mask.reshape((*x.shape[: mask.rank], *[1] * (x.rank - mask.rank))).where(number, x)


def _is_one_mask(parts: list[Any], x: Term) -> bool:
    is_mask = len(parts) == 1 and isinstance(parts[0], Term) and parts[0].dtype is DType.bool
    return is_mask and parts[0].rank <= x.rank


def _is_positions(part: Any) -> bool:
    return isinstance(part, int) or (isinstance(part, Term) and part.dtype.is_integer)


@operation
def take(x: Operand, indices: Operand, axis: int | None = None) -> Term:
    term = term_of(x)
    source = term.reshape([term.type.size]) if axis is None else term
    return source.gather(_signed(term_of(indices)), axis or 0)


@operation
def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Term:
    term, chosen = term_of(x), _signed(term_of(indices))
    chosen.type.require_rank(term.rank, "the indices")
    along = term.type.axis(axis)
    return Take()(term, *(chosen if it == along else term.positions(it) for it in range(term.rank)))


@operation
def nonzero(x: Operand) -> tuple[Term, ...]:
    term = term_of(x)
    term.type.require_rank(1, or_more=True)
    return tuple(_rows_of_nonzero(term))

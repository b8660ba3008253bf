"""Reading and writing through aliases, which are strided views of a tensor's elements.

Most are a box in some reshaping of the tensor, and become slices and concatenations. The others
are gathered and scattered.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.errors import FormatError
from tensorkiln.formats.nnc.codes import padded, shape_in
from tensorkiln.formats.nnc.rows import TensorRow
from tensorkiln.graph import Size, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.terms import concatenate
from tensorkiln.tensor.strided_views import span

_RECENT_WRITES = 16


class Box(NamedTuple):
    """A box in the tensor reshaped to `grid`. Its axes are the view's, permuted by `order`."""

    grid: tuple[int, ...]
    starts: tuple[int, ...]
    counts: tuple[int, ...]
    order: tuple[int, ...]

    def interval(self, axis: int) -> tuple[int, int]:
        return self.starts[axis], self.starts[axis] + self.counts[axis]

    def is_disjoint(self, other: Box) -> bool:
        """True only if the two certainly share no element."""
        pairs = ((self.interval(axis), other.interval(axis)) for axis in range(len(self.grid)))
        return self.grid == other.grid and any(a[1] <= b[0] or b[1] <= a[0] for a, b in pairs)


class View(NamedTuple):
    """An alias's strides and offset, in elements of the flattened base tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(alias: TensorRow, base: Term) -> View:
        shape, total = shape_in(alias.dim), _size(base)
        strides = padded(alias.stride)[: len(shape)]
        offset = sum(start * stride for start, stride in zip(alias.ofs, strides, strict=False))
        touched = span(shape, strides, offset)
        first, last = touched.start, touched.stop - 1
        if first < 0 or last >= total:
            raise FormatError(f"{alias}: it views elements {first} to {last} of only {total}")
        return View(shape, strides, offset)

    def box(self, total: int) -> Box | None:
        order = sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])
        long = [axis for axis in order if self.shape[axis] > 1]
        return self._box(total, order) or self._box(total, long)

    def _box(self, total: int, axes: list[int]) -> Box | None:
        strides = [*(self.strides[axis] for axis in axes), 1]
        levels = list(itertools.pairwise([total, *strides]))
        if any(inner <= 0 or outer % inner for outer, inner in levels):
            return None
        grid = tuple(outer // inner for outer, inner in levels)
        starts = tuple(self.offset % outer // inner for outer, inner in levels)
        counts = (*(self.shape[axis] for axis in axes), 1)
        others = [axis for axis in range(len(self.shape)) if axis not in axes]
        box = Box(grid, starts, counts, (*axes, *others))
        return box if all(box.interval(axis)[1] <= size for axis, size in enumerate(grid)) else None

    def positions(self, base: Term) -> Term:
        positions = base.writer.sizes([self.offset], ())
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            positions += base.writer.iota(size).along(axis, len(self.shape)) * stride
        return positions


class Contents:
    """A tensor's current value. Writes through its aliases are deferred, and applied together."""

    def __init__(self, whole: Term) -> None:
        self.whole = whole
        self.writes: list[tuple[View, Term]] = []

    def recently_written(self, view: View) -> Term | None:
        """Forward a deferred write to a read of the same view, which unrolled loops often do."""
        total = _size(self.whole)
        box = view.box(total)
        for other, term in reversed(self.writes[-_RECENT_WRITES:]):
            if box and other == view:
                return term
            if not (box and (later := other.box(total)) and box.is_disjoint(later)):
                break
        return None


def read_through(base: Term, view: View) -> Term:
    box = view.box(_size(base))
    if box is None:
        return base.reshape([_size(base)]).gather(view.positions(base))
    part = base if box.counts == box.grid else base.reshape(box.grid)
    for axis, size in enumerate(box.grid):
        if box.counts[axis] < size:
            part = _part(part, axis, *box.interval(axis))
    if _keeps_order(view, box):
        return part.reshape(view.shape)
    ordered = part.reshape(view.shape[axis] for axis in box.order)
    return ordered.transpose(*map(box.order.index, range(len(box.order))))


def write_through(base: Term, writes: Sequence[tuple[View, Term]]) -> Term:
    """The tensor after these writes, in order."""
    shape, total = base.shape, _size(base)
    tiles = [(box, _in_box(view, box, term)) for view, term in writes if (box := view.box(total))]
    grids = {box.grid for box, _ in tiles}
    share_a_grid = len(tiles) == len(writes) and len(grids) == 1
    if share_a_grid and (tiled := _tiled(base.reshape(grids.pop()), tiles)):
        return tiled.reshape(shape)
    for view, term in writes:
        if view.box(total):
            base = write_through(base, [(view, term)])
        else:
            base = Put()(base.reshape([total]), term, view.positions(base))
    return base.reshape(shape)


def _tiled(old: Term, tiles: Sequence[tuple[Box, Term]], axis: int = 0) -> Term | None:
    """Insert the tiles by concatenating along each axis. None if they do not line up in rows."""
    if axis == old.rank:
        return tiles[-1][1]
    rows = defaultdict(list)
    for box, term in tiles:
        rows[box.interval(axis)].append((box, term))
    pieces, reached = [], 0
    for (start, stop), row in sorted(rows.items()):
        new = _tiled(_part(old, axis, start, stop), row, axis + 1)
        if start < reached or new is None:
            return None
        if start > reached:
            pieces.append(_part(old, axis, reached, start))
        pieces.append(new)
        reached = stop
    if reached != old.shape[axis]:
        pieces.append(_part(old, axis, reached, old.shape[axis]))
    return concatenate(pieces, axis) if len(pieces) > 1 else pieces[0]


def _part(x: Term, axis: int, start: int, stop: Size) -> Term:
    return x if stop - start == x.shape[axis] else x.slice(axis, start, stop - start)


def _in_box(view: View, box: Box, term: Term) -> Term:
    return (term if _keeps_order(view, box) else term.transpose(*box.order)).reshape(box.counts)


def _keeps_order(view: View, box: Box) -> bool:
    long = [axis for axis in box.order if view.shape[axis] > 1]
    return long == sorted(long)


def _size(term: Term) -> int:
    return sizes.evaluate(term.type.size, {})

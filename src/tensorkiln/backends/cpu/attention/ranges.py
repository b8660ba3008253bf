"""The range of keys that each row of a tile needs.

The `Attention` operator gives it. Attention that is written out has a mask instead, which weighs
keys by 0 but does not remove them: a NaN or a huge number in a hidden key still shows. So the keys
at the ends of a row are skipped only once the operands are known to be *tame*: finite, and too
small for any product to outweigh the mask.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce

import numpy as np

from tensorkiln.backends.cpu.attention.operands import Row, Strip, column_tiles, splat
from tensorkiln.backends.cpu.llvm import I1, I32, I64, Function, Operand, Val, Variable, part_of
from tensorkiln.graph import sizes
from tensorkiln.schedule.kernels import loads_in
from tensorkiln.tensor.dtypes import DType

_MAX_PRODUCT = 2.0**27  # of tame operands
_HIDDEN, _LIVE = -(2.0**29), -(2.0**28)  # a score below the one weighs 0 beside one above the other
_UNROLLED_VECTORS = 8


class KeyRanges:
    """`start` and `stop` span the keys of all the rows, within this task's split.

    `end` is that of the last split.
    """

    def __init__(self, top: Strip, rows: Val, max_rows: int) -> None:
        """`top` is the tile's first strip."""
        self._top, self._rows = top, rows
        self._task = task = top.task
        self._f = f = task.f
        heads, length = task.heads, task.routine.size(task.heads.length)
        self._table = task.routine.scratch(max_rows * 2 * I64.nbytes)
        least, greatest = Variable(length), Variable(f.integer(0))
        with f.loop(0, rows) as number:
            first, end = top.row(number).seen_keys()
            first, end = (first < end).select(first, length), (first < end).select(end, 0)
            least.set(least.get().min(first))
            greatest.set(greatest.get().max(end))
            self._set(number, first, end)
        first, self.end = least.get(), greatest.get()
        start, stop = part_of(
            task.split, (self.end - first).max(0), task.routine.size(heads.splits)
        )
        self.start, self.stop = first + start, first + stop

    def _set(self, row: Val, first: Val, end: Val) -> None:
        self._f.store(first, self._table.offset(I64, row * 2))
        self._f.store(end, self._table.offset(I64, row * 2 + 1))

    def of_row(self, strip: Strip, row: Operand) -> tuple[Val, Val]:
        entry = self._table.offset(I64, (strip.number * strip.height + row) * 2)
        return self._f.load(I64, entry), self._f.load(I64, entry.offset(I64, 1))

    def shared(self, strip: Strip, start: Val, stop: Val) -> tuple[Val, Val]:
        """The part of a range that every row needs. It may end before it starts."""
        for row in range(strip.height):
            first, end = self.of_row(strip, row)
            start, stop = start.max(first), stop.min(end)
        return start, stop

    def runs(self, strip: Strip, start: Val, stop: Val) -> Iterator[tuple[Val, Val]]:
        """Loop over ranges in which some row needs each key. The others' values may be NaN."""
        f, done = self._f, Variable(start)
        with f.repeat() as leave_if:
            position, low = done.get(), stop
            leave_if(position >= stop)
            ranges = [self.of_row(strip, row) for row in range(strip.height)]
            for first, end in ranges:
                low = (end > position).select(low.min(first), low)
            high = low = low.max(position)
            leave_if(low >= stop)
            for first, end in ranges:
                high = (first <= high).select(high.max(end), high)
            done.set(high)
            yield low, high.min(stop)

    # Masks

    def skip_masked_keys(self) -> None:
        f, task, heads, top, rows = self._f, self._task, self._task.heads, self._top, self._rows
        _, by_head, by_query, by_key = heads.loops
        loads = loads_in(heads.score) if heads.score and not heads.seen else []
        if by_key not in (varying := sizes.symbols_in(it.offset for it in loads)):
            return
        is_common = by_query not in varying and (by_head not in varying or heads.group_size == 1)
        limit = math.sqrt(_MAX_PRODUCT / (heads.key_size * max(abs(heads.scale), 2**-32)))
        is_trimmed = Variable(f.constant(I1, 0))
        common = self._unmasked(top.row(0)) if is_common else None
        with f.loop(0, rows) as number:
            row = top.row(number)
            first, end = common or self._unmasked(row)
            with f.when(end - first < self.stop - self.start):
                query = _Magnitude(f)  # each row's own, since tiles depend on the threads
                query.add(row.address(heads.query), heads.key_size, DType.float32)
                with f.when(~query.reaches(limit)):
                    is_trimmed.set(f.constant(I1, 1))
                    self._set(number, first, end)
        with f.when(is_trimmed.get()):
            keys, values = _Magnitude(f), _Magnitude(f)
            with f.loop(self.start, self.stop) as key:
                keys.add(task.address(heads.keys, key), heads.key_size, heads.keys.dtype)
                values.add(task.address(heads.values, key), heads.value_size, heads.values.dtype)
            with f.when(keys.reaches(limit) | values.reaches(math.inf)), f.loop(0, rows) as it:
                self._set(it, self.start, self.stop)

    def _unmasked(self, row: Row) -> tuple[Val, Val]:
        """The range less the hidden vectors at its ends, if another key outweighs them."""
        f, lanes = self._f, self._f.target.lanes
        first, end = Variable(self.start), Variable(self.stop)
        has_live_key = Variable(f.constant(I1, 0))
        for edge, step in (end, -lanes), (first, lanes):
            with f.repeat() as leave_if:
                leave_if(end.get() - first.get() < lanes)
                key = edge.get() + min(step, 0)
                # The formula is monotonic, so these two enclose every score.
                a, b = (row.score(splat(f, it), key) for it in (-_MAX_PRODUCT, _MAX_PRODUCT))
                has_live_key.set(has_live_key.get() | ((a > _LIVE) & (b > _LIVE)).any())
                leave_if((~((a < _HIDDEN) & (b < _HIDDEN))).any())
                edge.set(edge.get() + step)
        is_safe = has_live_key.get()
        return is_safe.select(first.get(), self.start), is_safe.select(end.get(), self.stop)


class _Magnitude:
    """The greatest magnitude in some rows. Bits are compared, so NaN is above infinity."""

    def __init__(self, f: Function) -> None:
        self._f, self._bits = f, Variable(f.constant(I32.times(f.target.lanes), 0))

    def add(self, row: Val, size: int, dtype: DType) -> None:
        for tile in column_tiles(self._f, size, _UNROLLED_VECTORS):
            magnitudes = [columns.load(row, dtype).viewed(I32) & 0x7FFFFFFF for columns in tile]
            self._bits.set(self._bits.get().max(reduce(Val.max, magnitudes)))

    def reaches(self, limit: float) -> Val:
        return (self._bits.get() >= int(np.float32(limit).view(np.int32))).any()

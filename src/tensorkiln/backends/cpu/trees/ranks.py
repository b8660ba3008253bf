"""Ranks: features as bytes, on which the trees' tests give the same answers.

A *column* stands for one feature, negated or not, and at most 255 of its thresholds. A row's rank
in it is the number of those that the row passes, so it passes the i-th if its rank exceeds i.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from tensorkiln.backends.cpu.llvm import I8, I64, Val, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.trees.keys import input_keys, key_type, threshold_keys
from tensorkiln.backends.cpu.trees.lookup import lookup, lookup_cycles, padded
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.kernels import Ensemble
from tensorkiln.tensor.dtypes import Array

ROWS = 64  # in a block, whose ranks in one column fill a cache line
_MAX_LEVELS = 8
_CAPACITY = 2**_MAX_LEVELS - 1
_BIAS = -128  # x86 compares only signed bytes
_SEARCHES = 4  # vectors in flight


def numbered_within(runs: Array) -> Array:
    """0, 1, 2, ... within each run of equal numbers, which are sorted."""
    return np.arange(len(runs)) - np.searchsorted(runs, runs)


class Ranks:
    """Branch `b` passes if the byte of column `columns[b]` exceeds `limits[b]`."""

    def __init__(self, kernel: Ensemble) -> None:
        self._kernel, self._key, trees = kernel, key_type(kernel.dtype), kernel.trees
        keys, key_numbers = np.unique(threshold_keys(trees.thresholds), return_inverse=True)
        inputs = 2 * trees.features.astype(np.int64) + trees.negated
        tests, test_numbers = np.unique(inputs * len(keys) + key_numbers, return_inverse=True)
        inputs, self._thresholds = tests // len(keys), keys[tests % len(keys)]
        self._places = numbered_within(inputs) % _CAPACITY
        self._test_columns = np.cumsum(self._places == 0) - 1
        self._inputs = inputs[self._places == 0]
        self._levels = np.frexp(np.bincount(self._test_columns))[1]
        self.columns = self._test_columns[test_numbers]
        self.limits = (self._places[test_numbers] + _BIAS).astype(np.int8)

    def __len__(self) -> int:
        return len(self._inputs)

    def cycles_per_row(self, target: Target) -> float:
        compare = 1.5 * self._key.nbytes / target.vector_bytes
        levels = [lookup_cycles(target, self._key, 2**it) + compare for it in range(_MAX_LEVELS)]
        return float(np.cumsum(levels)[self._levels - 1].sum() + 1.5 * len(self))

    def write(self, routine: Routine, first: Val, count: Val, ranks: Val) -> None:
        """Those of `count` rows. The rest of the block gets arbitrary ranks, which do no harm."""
        f, key, lanes = routine.f, self._key, routine.target.vector_bytes // self._key.nbytes
        heaps, starts = self._heaps()
        records = np.stack([*np.divmod(self._inputs, 2), self._levels, starts], 1)
        table, staged = routine.table(records), routine.scratch(ROWS * key.nbytes)
        source, stride = self._row_address(routine, first), routine.size(self._kernel.columns)
        staged_feature = Variable(f.integer(-1))
        with f.loop(0, len(self)) as column:
            record = f.load(I64.times(4), table.offset(I64, 4 * column))
            feature, negated, levels, start = map(record.lane, range(4))
            with f.when(~feature.equals(staged_feature.get())), f.loop(0, count) as row:
                bits = f.load(key, source.offset(key, row * stride + feature))
                f.store(bits, staged.offset(key, row))
            staged_feature.set(feature)
            heap = routine.table(heaps).offset(key, start)
            with f.loop(0, count, _SEARCHES * lanes) as row:
                keys = input_keys(f.load(key.times(_SEARCHES * lanes), staged.offset(key, row)))
                found = self._search(heap, levels, negated.equals(1).select(-keys, keys))
                f.store(found.resized(I8) + _BIAS, ranks + column * ROWS + row)

    def write_row(self, routine: Routine, row: Val, ranks: Val) -> None:
        """Those of one row, a byte for each column. Its searches overlap, having no branches."""
        f, key, levels = routine.f, self._key, int(self._levels.max())
        ordered = self._unreachable(len(self), 2**levels)
        ordered[self._test_columns, self._places] = self._thresholds
        inputs, source = routine.table(self._inputs), self._row_address(routine, row)
        with f.loop(0, len(self)) as column:
            code = f.load(I64, inputs.offset(I64, column))
            found = input_keys(f.load(key, source.offset(key, code >> 1)))
            found *= (1 - 2 * (code & 1)).resized(key)
            thresholds, rank = routine.table(ordered).offset(key, column << levels), f.integer(0)
            for level in reversed(range(levels)):
                passes = found >= f.load(key, thresholds.offset(key, rank + (2**level - 1)))
                rank += passes.resized(I64, signed=False) << level
            f.store(rank.resized(I8) + _BIAS, ranks + column)

    def _row_address(self, routine: Routine, row: Val) -> Val:
        start = routine.address(self._kernel.source)
        return start.offset(self._key, row * routine.size(self._kernel.columns))

    def _unreachable(self, *shape: int) -> Array:
        """Thresholds that no key passes, to pad a search's table."""
        return np.full(shape, np.iinfo(self._thresholds.dtype).max, self._thresholds.dtype)

    def _heaps(self) -> tuple[Array, Array]:
        """Each column's thresholds as a binary search tree, with level `k` from entry `2**k` on."""
        ends = np.cumsum(1 << self._levels.astype(np.int64))
        starts = np.append(0, ends[:-1])
        heaps = self._unreachable(ends[-1])
        in_order = self._places + 1 + (1 << self._levels[self._test_columns])
        entries = in_order // (2 * (in_order & -in_order))
        heaps[starts[self._test_columns] + entries] = self._thresholds
        return padded(heaps), starts

    def _search(self, heap: Val, levels: Val, keys: Val) -> Val:
        """Each level gives one bit of the rank."""
        f, pieces = heap.function, keys.pieces(keys.lanes // _SEARCHES)
        ranks = [Variable(f.constant(it.type, 0)) for it in pieces]
        for level in range(self._levels.max()):
            with f.when(levels > level):
                for piece, rank in zip(pieces, ranks, strict=True):
                    table, so_far = heap.offset(self._key, 2**level), rank.get()
                    passes = piece >= lookup(table, 2**level, so_far)
                    rank.set(so_far + so_far + passes.resized(self._key, signed=False))
        return reduce(Val.followed_by, (rank.get() for rank in ranks))

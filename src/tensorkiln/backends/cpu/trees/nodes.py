"""The nodes of trees, as a walk reads them: all the branches, and then all the leaves.

A *cursor* is a node's byte offset, biased so that its top bit marks a leaf. A leaf is laid out as a
branch that leads to itself, with its first target for a threshold, and then has its values.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cpu.llvm import I32, I64, Val
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.backends.cpu.trees.keys import threshold_keys
from tensorkiln.errors import LimitError
from tensorkiln.schedule.kernels import Ensemble
from tensorkiln.tensor.dtypes import Array

CHILDREN, COLUMN, THRESHOLD = 0, 8, 12  # a node's fields, as byte offsets
_FIRST_LEAF = 2**31
_PREFETCHED_PER_ROW = 640  # bytes; streaming more would take longer than the row's misses


class Nodes:
    """`columns` are the byte offsets of the branches' keys. A leaf has `width` values.

    The roots are followed by `spare` ones, which are leaves with neutral values.
    """

    def __init__(
        self, routine: Routine, kernel: Ensemble, columns: Array, width: int, spare: int
    ) -> None:
        self._routine, self._f, self._trees = routine, routine.f, kernel.trees
        trees, size = kernel.trees, kernel.dtype.itemsize
        fields = [("children", "u4", 2), ("column", "u4"), ("threshold", f"i{size}")]
        self._branches = branches = np.zeros(len(trees.children), fields)
        self._leaves = leaves = np.zeros(
            len(trees.values) + 1, [*fields, ("values", f"f{size}", (width,))]
        )
        if max(branches.nbytes, leaves.nbytes) >= _FIRST_LEAF:
            raise LimitError("the trees' branches, or their leaves, take 2 GiB or more")
        branches["children"], branches["column"] = self._cursors(trees.children), columns
        branches["threshold"] = threshold_keys(trees.thresholds)
        leaves["children"] = self._cursors(~np.arange(len(leaves)))[:, None]
        leaves["threshold"][:-1] = trees.first_targets
        leaves["values"] = kernel.op.neutral
        leaves["values"][:-1, : trees.width] = trees.values
        table = np.concatenate([branches.view(np.uint8), leaves.view(np.uint8)])
        with self._f.at_entry():
            self._origin = routine.table(table) + (branches.nbytes - _FIRST_LEAF)
        roots = np.append(trees.roots, [~len(trees.values)] * spare)
        self._roots = self.cursor_table(roots)

    def _cursors(self, nodes: Array) -> Array:
        wide, branches = nodes.astype(np.int64), self._branches
        offsets = wide * branches.itemsize - branches.nbytes, ~wide * self._leaves.itemsize
        return (_FIRST_LEAF + np.where(wide >= 0, *offsets)).astype(np.uint32)

    def cursor_table(self, nodes: Array) -> Val:
        return self._routine.table(self._cursors(nodes))

    def root(self, tree: Val) -> Val:
        return self._f.load(I32, self._roots.offset(I32, tree), fixed=True)

    def address(self, cursor: Val) -> Val:
        return self._origin + cursor.resized(I64, signed=False)

    def prefetch_after(self, tree: Val, row: Val, count: int, rows: Val) -> None:
        """While `rows` walk a tree, `count` at a time, each group fetches its part of the next."""
        f = self._f
        if self._branches.nbytes + self._leaves.nbytes <= f.target.cache_bytes:
            return
        for ends in map(self._routine.table, self._ends()):
            cursors = (f.load(I32, ends.offset(I32, tree + it), fixed=True) for it in (0, 1))
            start, stop = (it.resized(I64, signed=False) for it in cursors)
            per_row = (stop - start) // rows + 1
            nbytes = (per_row <= _PREFETCHED_PER_ROW).select(per_row * count, 0)
            with f.loop(0, nbytes, CACHE_LINE) as offset:
                f.prefetch(self._origin + (start + row * per_row) + offset, level=2)

    def _ends(self) -> list[Array]:
        """The last branch, and the last leaf, of all the trees up to each; and once more."""
        trees, owners = self._trees, self._trees.places.trees
        last = np.zeros((2, len(trees.roots) + 1), np.int64)
        np.maximum.at(last[0], owners, np.arange(len(owners)))
        np.maximum.at(last[1], owners, ~trees.children.min(1))
        branches, leaves = np.maximum.accumulate(last, 1)
        return [self._cursors(branches), self._cursors(~leaves)]

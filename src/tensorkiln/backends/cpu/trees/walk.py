"""Walking trees from the root to a leaf.

A step is a few loads and a conditional move, so nothing is mispredicted, and several walks are in
flight to hide the loads' latency: rows in one tree, or else trees for one row. A leaf leads to
itself, so a walk that has ended idles until the others have.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tensorkiln.backends.cpu.llvm import I8, I32, I64, Operand, Val, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.trees.keys import input_keys, key_type
from tensorkiln.backends.cpu.trees.nodes import CHILDREN, COLUMN, THRESHOLD, Nodes
from tensorkiln.backends.cpu.trees.sweep import Sweep
from tensorkiln.backends.cpu.trees.totals import Totals
from tensorkiln.schedule.kernels import Ensemble

WALKS = 10  # in flight; x86-64 has no registers for more
_STEPS = 2  # between two checks for the end
_MAX_ROWS = 500  # in a block, which walks one tree after another


def cycles_per_row(kernel: Ensemble) -> int:
    trees = kernel.trees
    steps = trees.tests_per_row + len(trees.roots) * (5 + trees.width // 8)
    return 3 * steps // 2 + len(np.unique(trees.features)) + 2 * kernel.op.targets


class Walk:
    """Each row's keys lie together: those of its features, and then their negations."""

    def __init__(self, routine: Routine, kernel: Ensemble) -> None:
        self._routine, self._kernel, self._f = routine, kernel, routine.f
        trees, self._key = kernel.trees, key_type(kernel.dtype)
        self._lanes = lanes = routine.target.vector_bytes // self._key.nbytes
        self._features = np.unique(trees.features)
        if 2 * len(self._features) >= kernel.op.features:  # whole vectors beat picking them out
            self._features = np.arange(kernel.op.features, dtype=np.int32)
        self._signs = np.unique(trees.negated)
        self._padded = _round_up(len(self._features) or 1, lanes)
        self._row_bytes = self._padded * (len(self._signs) or 1) * self._key.nbytes
        self._width = _round_up(trees.width, min(lanes, 1 << (trees.width - 1).bit_length()))
        self._stride = kernel.op.targets - trees.width + self._width

        row_bytes = self._row_bytes + self._stride * self._key.nbytes
        fitting = routine.target.cache_bytes // 4 // row_bytes // WALKS * WALKS
        self._rows = min(max(fitting, WALKS), _MAX_ROWS)
        self._keys = routine.scratch(self._rows * self._row_bytes)
        self._totals = Totals(routine, kernel, self._rows * self._stride, (self._stride, 1))
        columns = np.searchsorted(self._features, trees.features)
        columns += np.searchsorted(self._signs, trees.negated) * self._padded
        self._nodes = Nodes(routine, kernel, columns * self._key.nbytes, self._width, WALKS)

    def write(self, start: Val, stop: Val) -> None:
        """The result's rows in this range."""
        f, trees = self._f, len(self._kernel.trees.roots)
        with f.loop(start, stop, self._rows) as first:
            count = (stop - first).min(self._rows)
            with f.loop(0, count) as row:
                self._write_keys(first + row, self._keys + row * self._row_bytes)
            self._totals.reset(count * self._stride)
            grouped = count // WALKS * WALKS
            # The test keeps a division by `grouped` from being hoisted above it.
            with f.when(grouped > 0), f.loop(0, trees) as tree, f.loop(0, grouped, WALKS) as row:
                self._nodes.prefetch_after(tree, row, WALKS, grouped)
                leaves = self._descend([self._nodes.root(tree)] * WALKS, row, self._row_bytes)
                for number, leaf in enumerate(leaves):
                    self._combine(row + number, [leaf])
            with f.loop(0, trees, WALKS) as tree, f.loop(grouped, count) as row:
                roots = [self._nodes.root(tree + number) for number in range(WALKS)]
                self._combine(row, self._descend(roots, row, 0))
            self._totals.write_result(first, count)

    def write_swept(self, sweep: Sweep, start: Val, stop: Val) -> None:
        """As `write`, with the leaves found by a sweep of each row."""
        f, nodes = self._f, sweep.leaf_nodes(spare=WALKS)
        cursors, per_tree = self._nodes.cursor_table(nodes), nodes.shape[1]
        with f.loop(start, stop) as row:
            positions = sweep.write(self._routine, row, spare=WALKS)
            self._totals.reset(self._stride)
            with f.loop(0, len(self._kernel.trees.roots), WALKS) as tree:
                leaves, own = [], cursors.offset(I32, tree * per_tree)
                for number in range(WALKS):
                    position = f.load(I8, positions + tree + number).resized(I64, signed=False)
                    cursor = f.load(I32, own.offset(I32, position + number * per_tree))
                    leaves.append(self._nodes.address(cursor))
                self._combine(f.integer(0), leaves)
            self._totals.write_result(row, f.integer(1))

    def _write_keys(self, row: Val, keys: Val) -> None:
        f, key, lanes, count = self._f, self._key, self._lanes, len(self._features)
        source = self._routine.address(self._kernel.source)
        source = source.offset(key, row * self._routine.size(self._kernel.columns))
        if count < self._kernel.op.features:
            features = self._routine.table(self._features)
            with f.loop(0, count) as column:
                feature = f.load(I32, features.offset(I32, column)).resized(I64)
                f.store(f.load(key, source.offset(key, feature)), keys.offset(key, column))
            source = keys

        def convert(column: Operand, mask: Val | None) -> None:
            found = input_keys(f.load(key.times(lanes), source.offset(key, column), mask))
            for number, negated in enumerate(self._signs):
                address = keys.offset(key, column + number * self._padded)
                f.store(-found if negated else found, address)

        with f.loop(0, count - count % lanes, lanes) as column:
            convert(column, None)
        if count % lanes:
            convert(count - count % lanes, f.numbers(I32, range(lanes)) < count % lanes)

    def _descend(self, roots: Sequence[Val], row: Val, apart: int) -> list[Val]:
        """The leaves' addresses. Each walk's keys are `apart` bytes after those of the last."""
        f, cursors = self._f, list(map(Variable, roots))
        keys = self._keys + row * self._row_bytes
        with f.repeat() as leave_if:
            for _ in range(_STEPS):
                for number, cursor in enumerate(cursors):
                    cursor.set(self._step(cursor.get(), keys, number * apart))
            leave_if(reduce(Val.__and__, (cursor.get() for cursor in cursors)) < 0)
        return [self._nodes.address(cursor.get()) for cursor in cursors]

    def _step(self, cursor: Val, keys: Val, offset: int) -> Val:
        f, node = self._f, self._nodes.address(cursor)
        column = f.load(I32, node + COLUMN).resized(I64, signed=False)
        passes = f.load(self._key, keys + column + offset) >= f.load(self._key, node + THRESHOLD)
        # Left to itself, LLVM would branch, or select an address and only then load a child.
        children = (f.load(I32, (node + CHILDREN).offset(I32, number)) for number in (0, 1))
        first, second = (f.effect(I32, f"freeze {child}") for child in children)
        return f.effect(I32, f"select {passes}, {second}, {first}, !unpredictable !{{}}")

    def _combine(self, row: Val, leaves: Sequence[Val]) -> None:
        """If all leaves have the same targets, a total stays in a register from one to the next."""
        f, totals = self._f, self._totals
        vector = totals.element.times(min(self._width, self._lanes))
        is_aligned = not self._kernel.trees.first_targets.any()
        for run in [leaves] if is_aligned else [[leaf] for leaf in leaves]:
            target = 0 if is_aligned else f.load(self._key, run[0] + THRESHOLD).resized(I64)
            for column in f.unrolled(self._width, vector.lanes):
                offset = column * self._key.nbytes + (THRESHOLD + self._key.nbytes)
                values = [f.load(vector, leaf + offset) for leaf in run]
                totals.combine(totals.address(row, column + target), values)


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple

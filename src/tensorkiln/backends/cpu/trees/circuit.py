"""Trees as circuits of multiplexers, evaluated for a block of rows at once.

A *wire* has a byte for each row: the number of the leaf that the row would reach from one node. A
leaf's wire is constant. A branch is a *gate*, which compares a column of ranks and selects between
its children's wires. So the root's wire has each row's leaf, whose values are then looked up.

This does every test for every row, but a gate takes 64 rows in the time of two steps of a walk.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from tensorkiln.backends.cpu.llvm import I8, I32, I64, Val
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.trees.keys import key_type
from tensorkiln.backends.cpu.trees.lookup import lookup, lookup_cycles, padded
from tensorkiln.backends.cpu.trees.ranks import ROWS, Ranks, numbered_within
from tensorkiln.backends.cpu.trees.totals import Totals
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.kernels import Ensemble
from tensorkiln.tensor.dtypes import Array

_MAX_LEAVES = 256  # in one tree
_GROUP = 192  # gates; enough to hide their latency, and few enough that their wires stay in L1


class Circuit:
    """Consecutive trees form a *group*, whose gates run from the deepest up and reuse the wires.

    An *outlet* is a tree together with a target that it has values for.
    """

    def __init__(self, kernel: Ensemble) -> None:
        self._kernel, trees = kernel, kernel.trees
        self._owners, self._depths = trees.places
        # The edges into nodes: two for each branch, and then one for each root.
        self._heads = np.append(trees.children, trees.roots).astype(np.int64)
        self._edge_trees = np.append(self._owners.repeat(2), np.arange(len(trees.roots)))
        pairs = (self._edge_trees * len(trees.values) + ~self._heads)[self._heads < 0]
        pairs, self._edge_leaves = np.unique(pairs, return_inverse=True)
        self._leaf_trees, self._leaves = np.divmod(pairs, len(trees.values))
        self._numbers = numbered_within(self._leaf_trees)
        self._entries = 1 << int(self._numbers.max(initial=0)).bit_length()

    @property
    def is_possible(self) -> bool:
        """Whether there are branches, each in exactly one tree, and leaves fit in a byte."""
        inner = self._heads >= 0
        is_disjoint = (self._owners[self._heads[inner]] == self._edge_trees[inner]).all()
        is_small = self._entries <= _MAX_LEAVES
        return bool(inner.any() and self._owners.min() >= 0 and is_disjoint and is_small)

    def cycles_per_row(self, target: Target) -> float:
        key, outlets = key_type(self._kernel.dtype), len(np.unique(self._values[0]))
        gate = 2 + ROWS / target.vector_bytes
        outlet = lookup_cycles(target, key, self._entries) + key.nbytes / target.vector_bytes
        others = self._ranks.cycles_per_row(target) + 2 * self._kernel.op.targets
        return len(self._owners) * gate / ROWS + outlets * outlet + others

    @cached_property
    def _ranks(self) -> Ranks:
        return Ranks(self._kernel)

    @cached_property
    def _values(self) -> tuple[Array, Array, Array]:
        """Of each value that is not neutral: a code for its outlet, its leaf's number, and it."""
        trees, op = self._kernel.trees, self._kernel.op
        pairs, columns = np.nonzero((trees.values != op.neutral)[self._leaves])
        leaves = self._leaves[pairs]
        codes = self._leaf_trees[pairs] * op.targets + trees.first_targets[leaves] + columns
        return codes, self._numbers[pairs], trees.values[leaves, columns]

    def _packed(self) -> tuple[list[Array], int]:
        """Four tables, and the number of wires. Columns and wires are given by byte offsets.

        groups    The first gate and the first outlet of each, and then their ends
        gates     The column, the limit, and the wires for failing and for passing
        outlets   The root's wire, and the target
        values    For each outlet, those of its leaves
        """
        op, count = self._kernel.op, len(self._owners)
        sizes = np.bincount(self._owners, minlength=len(self._kernel.trees.roots))
        groups = np.unique((np.cumsum(sizes) - sizes) // _GROUP, return_inverse=True)[1]
        order = np.lexsort((-self._depths, groups[self._owners]))
        gate_groups, wires = groups[self._owners[order]], np.empty(count, np.int64)
        wires[order] = self._entries + numbered_within(gate_groups)
        edges = wires[self._heads.clip(0)] * ROWS
        edges[self._heads < 0] = self._numbers[self._edge_leaves] * ROWS
        limits = self._ranks.limits.repeat(4).view(np.int32)  # to be broadcast as a word
        inputs, roots = edges[: 2 * count].reshape(-1, 2), edges[2 * count :]
        gates = np.column_stack([self._ranks.columns * ROWS, limits, inputs])

        codes, numbers, given = self._values
        codes, rows = np.unique(codes, return_inverse=True)
        trees, targets = np.divmod(codes, op.targets)
        outlets = np.column_stack([roots[trees], targets])
        values = np.full((len(codes), self._entries), op.neutral, given.dtype)
        values[rows, numbers] = given

        bounds = np.arange(groups[-1] + 2)
        starts = np.column_stack([it.searchsorted(bounds) for it in (gate_groups, groups[trees])])
        tables = (it.astype(np.int32, order="C") for it in (starts, gates[order], outlets))
        return [*tables, padded(values)], int(wires.max()) + 1

    def write(self, routine: Routine, first: Val, count: Val) -> None:
        """`count` rows of the result, which are at most a block."""
        f, kernel, wire = routine.f, self._kernel, I8.times(ROWS)
        tables, wire_count = self._packed()
        groups, gates, outlets, values = map(routine.table, tables)
        ranks, wires = (routine.scratch(it * ROWS) for it in (len(self._ranks), wire_count))
        totals = Totals(routine, kernel, kernel.op.targets * ROWS, (1, ROWS))
        self._ranks.write(routine, first, count, ranks)
        totals.reset(kernel.op.targets * ROWS)
        with f.loop(0, self._entries) as leaf:
            f.store(leaf.resized(I8).splat(ROWS), wires.offset(wire, leaf))
        with f.loop(0, len(tables[0]) - 1) as group:
            first_gate, first_outlet, last_gate, last_outlet = _record(groups, 2 * group, 4)
            with f.loop(0, last_gate - first_gate) as number:
                gate = gates.offset(I32, 4 * first_gate).offset(I32, 4 * number)
                column, _, if_fails, if_passes = _record(gate, 0, 4)
                limit = f.load(I32, gate.offset(I32, 1)).splat(ROWS // 4).viewed(I8)
                choices = (f.load(wire, wires + it) for it in (if_passes, if_fails))
                chosen = (f.load(wire, ranks + column) > limit).select(*choices)
                f.store(chosen, wires.offset(wire, self._entries).offset(wire, number))
            with f.loop(first_outlet, last_outlet) as outlet:
                root, target = _record(outlets, 2 * outlet, 2)
                table = values.offset(totals.element, outlet * self._entries)
                self._combine(wires + root, table, totals, target)
        totals.write_result(first, count)

    def _combine(self, leaves: Val, table: Val, totals: Totals, target: Val) -> None:
        f, key = leaves.function, key_type(self._kernel.dtype)
        lanes = f.target.vector_bytes // key.nbytes
        cells = totals.address(0, target)
        for row in f.unrolled(ROWS, lanes):
            indices = f.load(I8.times(lanes), leaves + row).resized(key, signed=False)
            found = lookup(table, self._entries, indices).viewed(totals.element)
            totals.combine(cells.offset(key, row), [found])


def _record(table: Val, start: Val | int, count: int) -> list[Val]:
    """Consecutive words of a table, as indices."""
    f, first = table.function, table.offset(I32, start)
    return [f.load(I32, first.offset(I32, it)).resized(I64, signed=False) for it in range(count)]

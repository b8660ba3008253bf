"""Finding one row's leaves in many small trees at once, with a byte of a vector for each tree.

A tree's leaves are numbered from the failing side to the passing one, so each node has a range of
them, and a *position* in the tree is the start of that range. The sweep visits all branches,
parents first. One whose range starts at the position is the walk's own, and if its test passes, the
position moves on to its second child's range.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from tensorkiln.backends.cpu.llvm import I8, I32, I64, Val, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.trees.lookup import byte_lanes, byte_lookup, byte_lookup_cycles
from tensorkiln.backends.cpu.trees.ranks import Ranks, numbered_within
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.kernels import Ensemble
from tensorkiln.tensor.dtypes import Array

_MAX_LEAVES = 256  # in one tree
_MAX_COLUMNS = 128
_VECTORS = 2  # in flight
_NEVER = 127  # a limit that no rank exceeds


class Sweep:
    """Trees form *blocks* that fill the vectors. A *slot* has a branch of each tree of one."""

    def __init__(self, kernel: Ensemble, target: Target) -> None:
        self._trees, self._target = kernel.trees, target
        self._owners, self._depths = kernel.trees.places
        self._kernel, self._lanes = kernel, byte_lanes(target) * _VECTORS

    @property
    def is_possible(self) -> bool:
        """Whether each branch has one parent, and positions and columns fit their bytes."""
        nodes = np.append(self._trees.children, self._trees.roots)
        parents = np.bincount(nodes[nodes >= 0], minlength=len(self._owners))
        if not (self._lanes and parents.size and (parents == 1).all() and self._owners.min() >= 0):
            return False
        return bool(self._sizes.max() < _MAX_LEAVES and len(self._ranks) <= _MAX_COLUMNS)

    @property
    def cycles_per_row(self) -> int:
        slot = _VECTORS * (4 + byte_lookup_cycles(self._target, len(self._ranks)))
        leaves = len(self._sizes) * (3 + self._trees.width // 8)
        return int(self._slots.sum() * slot + leaves + 12 * len(self._ranks))

    @cached_property
    def _ranks(self) -> Ranks:
        return Ranks(self._kernel)

    @cached_property
    def _sizes(self) -> Array:
        """Each tree's branches."""
        return np.bincount(self._owners, minlength=len(self._trees.roots))

    @cached_property
    def _slots(self) -> Array:
        """How many each block has."""
        return np.maximum.reduceat(self._sizes, np.arange(0, len(self._sizes), self._lanes))

    @cached_property
    def _positions(self) -> Array:
        """Of each branch's two children."""
        children = self._trees.children
        levels = [np.flatnonzero(self._depths == it) for it in range(self._depths.max() + 1)]
        counts, positions = np.ones_like(children), np.zeros_like(children)  # of leaves
        for level in reversed(levels):
            below = children[level]
            counts[level] = np.where(below >= 0, counts[below.clip(0)].sum(2), 1)
        for level in levels:
            positions[level, 1] = positions[level, 0] + counts[level, 0]
            below = children[level]
            positions[below[below >= 0], 0] = positions[level][below >= 0]
        return positions

    def leaf_nodes(self, spare: int) -> Array:
        """`[tree, position]`: the leaves there. The `spare` trees at the end have a neutral one."""
        trees, is_leaf = self._trees, self._trees.children < 0
        nodes = np.full((len(trees.roots) + spare, self._sizes.max() + 1), ~len(trees.values))
        nodes[: len(trees.roots), 0] = trees.roots  # for the trees that are only a leaf
        owners = self._owners[is_leaf.nonzero()[0]]
        nodes[owners, self._positions[is_leaf]] = trees.children[is_leaf]
        return nodes

    def _packed(self) -> Array:
        """`[slot, field, tree]`. The fields are the column, the limit, and the two positions."""
        order = np.lexsort((self._depths, self._owners))
        owners, starts = self._owners[order], np.cumsum(self._slots) - self._slots
        slots = starts[owners // self._lanes] + numbered_within(owners)
        table = np.zeros((self._slots.sum(), 4, self._lanes), np.uint8)
        table[:, 1] = _NEVER
        fields = np.column_stack([self._ranks.columns, self._ranks.limits, self._positions])
        table[slots, :, owners % self._lanes] = fields[order].astype(np.uint8)
        return table

    def write(self, routine: Routine, row: Val, spare: int) -> Val:
        """Gives the address of the row's final positions, a byte for each tree and `spare` one."""
        f, vector = routine.f, I8.times(self._lanes // _VECTORS)
        ranks, blocks = routine.scratch(_MAX_COLUMNS), len(self._slots)
        found = routine.scratch(blocks * self._lanes + spare)
        slots = routine.table(self._packed())
        bounds = routine.table(np.append(0, np.cumsum(self._slots)).astype(np.int32))
        self._ranks.write_row(routine, row, ranks)
        rank_of = byte_lookup(ranks, len(self._ranks))
        f.clear(found + blocks * self._lanes, f.integer(spare))
        with f.loop(0, blocks) as block:
            first, end = (f.load(I32, bounds.offset(I32, block + it)).resized(I64) for it in (0, 1))
            positions = [Variable(f.constant(vector, 0)) for _ in range(_VECTORS)]
            with f.loop(first, end) as slot:
                for number, position in enumerate(positions):
                    fields = (slots + slot * (4 * self._lanes)).offset(vector, number)
                    column, limit, start, second = (
                        f.load(vector, fields + it * self._lanes) for it in range(4)
                    )
                    moves = (rank_of(column) > limit) & position.get().equals(start)
                    position.set(moves.select(second, position.get()))
            for number, position in enumerate(positions):
                f.store(position.get(), (found + block * self._lanes).offset(vector, number))
        return found

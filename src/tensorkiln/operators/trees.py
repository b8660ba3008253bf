"""Ensembles of decision trees, with one kind of test."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import GraphError
from tensorkiln.graph import TensorType, guards
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, Sample, common_dtype, operator, require_dtype
from tensorkiln.tensor.dtypes import FLOATS, Array, DType

COMBINE: dict[str, tuple[np.ufunc, float]] = {
    "add": (np.add, 0),
    "min": (np.fmin, np.inf),
    "max": (np.fmax, -np.inf),
}
_VALUES_AT_ONCE = 2**20  # bounds the reference's memory


class Places(NamedTuple):
    """Each branch's tree, and its longest distance from the top.

    `trees` has -1 for a branch that no tree reaches, and the last tree for one that several share.
    """

    trees: Array
    depths: Array


def places_of(roots: Array, children: Array) -> Places:
    """Kahn's topological sort, a level at a time. Raises if the branches form a cycle."""
    trees, depths = np.full(len(children), -1), np.zeros(len(children), np.int64)
    trees[roots[roots >= 0]] = np.flatnonzero(roots >= 0)
    parents = np.bincount(children[children >= 0], minlength=len(children))
    level, depth = np.flatnonzero(parents == 0), 0
    while level.size:
        depths[level], depth = depth, depth + 1
        edges = children[level].ravel()
        below = edges[edges >= 0]
        np.maximum.at(trees, below, trees[level].repeat(2)[edges >= 0])
        np.subtract.at(parents, below, 1)
        level = np.unique(below[parents[below] == 0])
    if parents.any():
        raise GraphError("a tree has a cycle")
    return Places(trees, depths)


@dataclass(frozen=True, eq=False)
class Trees:
    """The tables of an ensemble. A node is the number of a branch, or `~number` for a leaf.

    A branch tests `x[feature] >= threshold`, with `-x` if it is `negated`, and leads to its second
    child if that holds. So NaN always takes the first. Nodes may be shared.

    A leaf has a row of `values`, for consecutive targets from its `first_targets` on.
    """

    roots: Array
    features: Array
    negated: Array
    thresholds: Array
    children: Array
    first_targets: Array
    values: Array

    @property
    def tables(self) -> tuple[Array, ...]:
        branches = self.features, self.negated, self.thresholds, self.children
        return self.roots, *branches, self.first_targets, self.values

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    @cached_property
    def places(self) -> Places:
        return places_of(self.roots, self.children)

    @cached_property
    def tests_per_row(self) -> int:
        """An estimate, which takes all of a tree's leaves to be equally likely."""
        ends = np.nonzero((self.children < 0) & (self.places.trees >= 0)[:, None])[0]
        trees, depths = self.places.trees[ends], self.places.depths[ends] + 1
        return int((depths / np.bincount(trees)[trees]).sum())

    def leaves_for(self, x: Array) -> Array:
        """The leaf that each row reaches in each tree."""
        nodes = np.tile(self.roots, len(x))
        walking = np.flatnonzero(nodes >= 0)
        while walking.size:
            at = nodes[walking]
            found = x[walking // len(self.roots), self.features[at]]
            passes = np.where(self.negated[at], -found, found) >= self.thresholds[at]
            nodes[walking] = self.children[at, passes.astype(np.intp)]
            walking = walking[nodes[walking] >= 0]
        return ~nodes.reshape(len(x), len(self.roots))


def _sample(combine: str) -> Sample:
    """Two trees that share a leaf, and a third that is only a leaf."""
    trees = Trees(
        roots=np.array([0, 2, ~3], np.int32),
        features=np.array([0, 2, 1], np.int32),
        negated=np.array([False, True, False]),
        thresholds=np.array([0, -1, 2], np.float32),
        children=np.array([[1, ~0], [~1, ~2], [~2, ~3]], np.int32),
        first_targets=np.array([0, 1, 0, 1], np.int32),
        values=np.arange(-3, 5, dtype=np.float32).reshape(4, 2),
    )
    x = np.array([[0, 2, 1], [-1, 1, 1], [-1, 3, 2], [np.nan] * 3], np.float32)
    return Sample(x, *trees.tables, features=3, targets=3, combine=combine)


@operator
class TreeEnsemble(Op):
    """`[rows, targets]`: the values of the leaves that a row reaches, combined in the trees' order.

    The inputs are `[rows, at least features]`, and the tables of `Trees`. "min" and "max" skip NaN.
    """

    features: int
    targets: int
    combine: str = "add"
    accepts = FLOATS
    samples = (_sample("add"), _sample("max"))

    @property
    def neutral(self) -> float:
        return COMBINE[self.combine][1]

    def infer(
        self,
        x: TensorType,
        roots: TensorType,
        features: TensorType,
        negated: TensorType,
        thresholds: TensorType,
        children: TensorType,
        first_targets: TensorType,
        values: TensorType,
    ) -> TensorType:
        if self.combine not in COMBINE:
            raise GraphError(f"combine cannot be {self.combine!r}; it may be {', '.join(COMBINE)}")
        x.require_rank(2)
        for table in (roots, features, negated, thresholds, first_targets):
            table.require_rank(1, "a table")
        for table in (children, values):
            table.require_rank(2, "a table of children or values")
        for table in (roots, features, children, first_targets):
            require_dtype(table, frozenset([DType.int32]), "a table of indices")
        require_dtype(negated, frozenset([DType.bool]), "the table of negations")
        return TensorType(common_dtype(x, thresholds, values), (x.shape[0], self.targets))

    def guards(self, x: TensorType, roots: TensorType, *tables: TensorType) -> Iterator[Guard]:
        *columns, children, first_targets, values = tables
        yield guards.at_most(self.features, x.shape[1], "the trees read {} features, but got {}")
        yield guards.equal(children.shape[1], 2, "a branch has {} children, not {}")
        for column in columns:
            yield guards.equal(column.size, children.shape[0], "{} entries are for {} branches")
        yield guards.equal(first_targets.size, values.shape[0], "{} targets are for {} leaves")
        yield guards.at_most(1, values.shape[1], "a leaf needs {} value, but has {}")

    def checked(self, *tables: Array) -> Trees:
        """The trees, if every walk through them ends and stays in bounds."""
        trees = Trees(*tables)
        nodes = np.concatenate([trees.roots, trees.children.ravel()])
        for role, numbers, start, stop in [
            ("node", nodes, -len(trees.values), len(trees.children)),
            ("feature", trees.features, 0, self.features),
            ("first target", trees.first_targets, 0, self.targets - trees.width + 1),
        ]:
            if (wrong := numbers[(numbers < start) | (numbers >= stop)]).size:
                raise GraphError(f"a tree's {role} {wrong[0]} is out of range")
        _ = trees.places
        return trees

    def reference(self, x: Array, *tables: Array) -> Array:
        trees, (combine, neutral) = self.checked(*tables), COMBINE[self.combine]
        totals = np.full((len(x), self.targets), neutral, x.dtype)
        step = _VALUES_AT_ONCE // (len(trees.roots) * trees.width + 1) + 1
        for start in range(0, len(x), step):
            leaves = trees.leaves_for(x[start : start + step])
            firsts = trees.first_targets[leaves] + np.arange(len(leaves))[:, None] * self.targets
            cells = firsts[..., None] + np.arange(trees.width)
            combine.at(totals[start:].ravel(), cells.ravel(), trees.values[leaves].ravel())
        return totals

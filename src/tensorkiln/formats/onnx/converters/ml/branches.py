"""From the seven kinds of test in ONNX's trees to the one of `TreeEnsemble`, with exact results."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import FormatError
from tensorkiln.operators.trees import places_of
from tensorkiln.tensor.dtypes import Array, DType

Mode = IntEnum("Mode", "LEQ LT GTE GT EQ NEQ MEMBER", start=0)


class Branches(NamedTuple):
    """As a file has them. A node is the number of a branch, or `~number` for a leaf.

    `children` are the false and the true one. Branch `owners[i]` has `members[i]` in its set.
    """

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    missing_is_true: Array
    children: Array
    owners: Array = np.zeros(0, np.int64)
    members: Array = np.zeros(0)


class Tests(NamedTuple):
    """The tables of `Trees` that describe its branches."""

    features: Array
    negated: Array
    thresholds: Array
    children: Array


def normalised(branches: Branches, dtype: DType) -> tuple[Array, Tests]:
    """The roots and the tests for inputs of this type, less the branches that nothing reaches."""
    is_reached = places_of(branches.roots, branches.children).trees >= 0
    features = branches.features[is_reached]
    if (wrong := features[(features < 0) | (features >= 2**31 - 1)]).size:
        raise FormatError(f"a tree reads the feature {wrong[0]}")
    is_set = branches.modes >= Mode.EQ
    with np.errstate(over="ignore", invalid="ignore"):
        comparisons = _comparisons(branches, dtype)
        searches, sources, entries = _searches(branches, is_reached & is_set, dtype)
    tests = Tests(*map(np.concatenate, zip(comparisons, searches, strict=True)))
    sources = np.append(np.arange(len(is_set)), sources)
    kept = np.flatnonzero(np.append(is_reached & ~is_set, np.ones(len(searches.features), bool)))
    kept = kept[np.argsort(sources[kept], kind="stable")]  # a tree's branches stay together
    numbers = np.zeros(len(sources), np.int64)
    numbers[kept] = np.arange(len(kept))
    numbers[: len(entries)] = numbers[entries]
    features, negated, thresholds, children = (table[kept] for table in tests)
    roots, children = (renumbered(it, numbers) for it in (branches.roots, children))
    return roots, Tests(features.astype(np.int32), negated, thresholds, children)


def renumbered(nodes: Array, numbers: Array) -> Array:
    renumbered = nodes.astype(np.int32)
    renumbered[nodes >= 0] = numbers[nodes[nodes >= 0]]
    return renumbered


def _least(bounds: Array, is_strict: Array | bool, dtype: DType) -> Array:
    """The least number of the type that is at least the bound, or above it; NaN if none is."""
    nearest = bounds.astype(dtype.numpy)
    is_short = (nearest < bounds) | (is_strict & (nearest == bounds))
    following = np.where(nearest == np.inf, np.nan, np.nextafter(nearest, np.inf))
    return np.where(is_short, following, nearest)


def _comparisons(branches: Branches, dtype: DType) -> Tests:
    """NaN must fail a test. So where the file has it pass, the opposite is tested."""
    modes, bounds, is_opposite = branches.modes, branches.thresholds, branches.missing_is_true
    negated = np.isin(modes, [Mode.LEQ, Mode.LT]) ^ is_opposite
    is_strict = np.isin(modes, [Mode.LT, Mode.GT]) ^ is_opposite
    thresholds = _least(np.where(negated, -bounds, bounds), is_strict, dtype)
    thresholds[is_opposite & np.isnan(bounds)] = -np.inf
    children = np.where(is_opposite[:, None], branches.children[:, ::-1], branches.children)
    return Tests(branches.features, negated, thresholds, children)


class _Sets(NamedTuple):
    """For each branch: where to go from outside and from inside its set, and whether NaN is in."""

    outcomes: Array
    has_nan: Array
    owners: Array
    members: Array
    heads: Array  # the branches that still have a set


def _sets(branches: Branches, is_set: Array) -> _Sets:
    """A chain of EQ that leads to one child, as LightGBM's categories become, is a single set."""
    is_unequal, numbers = branches.modes == Mode.NEQ, np.arange(len(is_set))
    outcomes = np.where(is_unequal[:, None], branches.children[:, ::-1], branches.children)
    has_nan = branches.missing_is_true & ~is_unequal
    edges = np.append(branches.children, branches.roots)
    is_private = np.bincount(edges[edges >= 0], minlength=len(numbers)) == 1

    links = np.flatnonzero(is_set & (outcomes[:, 0] >= 0))
    following = outcomes[links, 0]
    is_alike = branches.features[links] == branches.features[following]
    continues = (is_set & is_private)[following] & (outcomes[links, 1] == outcomes[following, 1])
    links, heads = links[is_alike & continues], numbers.copy()
    heads[outcomes[links, 0]] = links
    while (heads != heads[heads]).any():
        heads = heads[heads]
    tails = np.setdiff1d(numbers[is_set], links)
    outcomes[heads[tails], 0] = outcomes[tails, 0]
    has_nan[heads[has_nan]] = True

    singles = np.flatnonzero(is_set & (branches.modes != Mode.MEMBER))
    owners = np.append(branches.owners, singles)
    members = np.append(branches.members, branches.thresholds[singles])[is_set[owners]]
    return _Sets(outcomes, has_nan, heads[owners[is_set[owners]]], members, heads[tails])


def _cuts(sets: _Sets, dtype: DType) -> tuple[Array, Array]:
    """The numbers at which one enters or leaves each set, in order, and the branch of each.

    NaN fails every test, and so counts as below minus infinity. An empty set gets one cut at NaN,
    which nothing passes.
    """
    is_exact = sets.members.astype(dtype.numpy) == sets.members
    pairs = np.unique(np.column_stack([sets.owners, sets.members + 0.0])[is_exact], axis=0)
    owners, members = pairs[:, 0].astype(np.int64), pairs[:, 1]
    with_nan = sets.heads[sets.has_nan[sets.heads]]
    empty = np.setdiff1d(sets.heads, np.append(owners, with_nan))
    ends = np.column_stack([members, _least(members, True, dtype)]).ravel()
    cuts = np.concatenate([np.full(len(with_nan), -np.inf), ends, np.full(len(empty), np.nan)])
    owners = np.concatenate([with_nan, owners.repeat(2), empty])
    order = np.argsort(owners, kind="stable")
    return cuts[order].astype(dtype.numpy), owners[order]


def _searches(branches: Branches, is_set: Array, dtype: DType) -> tuple[Tests, Array, Array]:
    """Each set becomes a binary search of its cuts, in new branches that follow the file's.

    Returns them, the branch that each comes from, and the one that stands for each of the file's.
    """
    sets, count = _sets(branches, is_set), len(is_set)
    cuts, owners = _cuts(sets, dtype)
    passed = np.arange(len(cuts)) - np.searchsorted(owners, owners) + sets.has_nan[owners]
    sides = (passed[:, None] + [0, 1]) % 2
    children = sets.outcomes[owners[:, None], sides]  # for now, as if each cut ended a search
    low, high = (np.searchsorted(owners, sets.heads, side) for side in ("left", "right"))
    entries = np.arange(count)
    entries[sets.heads] = count + (low + high) // 2
    while low.size:
        middle = (low + high) // 2
        lows, highs = np.stack([low, middle + 1]), np.stack([middle, high])
        side, search = np.nonzero(lows < highs)
        low, high = lows[side, search], highs[side, search]
        children[middle[search], side] = count + (low + high) // 2
    negated = np.zeros(len(cuts), bool)
    return Tests(branches.features[owners], negated, cuts, children), owners, entries

"""Reading an ensemble from either of ONNX's two encodings, and checking it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln.errors import FormatError, LimitError, UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.ml.branches import Branches, Mode
from tensorkiln.formats.onnx.source import as_text
from tensorkiln.tensor.dtypes import Array

_LEAF = -1
_MODES = {f"BRANCH_{it.name}".encode(): it.value for it in Mode if it is not Mode.MEMBER}
_MODES[b"LEAF"] = _LEAF
_MAX_TARGETS = 2**24


class Votes(NamedTuple):
    """Each gives a weight from a leaf to a target."""

    leaves: Array
    targets: Array
    weights: Array


class Ensemble(NamedTuple):
    """Leaves with the same number in `groups` include all those of at least one tree."""

    branches: Branches
    votes: Votes
    groups: Array
    targets: int


def _integers(ctx: NodeContext, name: str, count: int | None = None) -> Array:
    listed = ctx.attributes[name].ints if name in ctx.attributes else ()
    return _counted(np.fromiter(listed, np.int64, len(listed)), name, count)


def numbers(ctx: NodeContext, name: str, count: int | None = None) -> Array:
    """As float64, from a list, a tensor, or the twin attribute that ends in `_as_tensor`."""
    found = []
    for attribute in filter(None, map(ctx.attributes.get, [name, f"{name}_as_tensor"])):
        array = np.ravel(ctx.decode(attribute))
        if array.dtype == object:
            raise FormatError(f"its attribute {attribute.name!r} must hold numbers")
        found += [array.astype(np.float64)] if array.size else []
    if len(found) > 1:
        raise FormatError(f"it has both {name!r} and '{name}_as_tensor'")
    return _counted(found[0] if found else np.zeros(0), name, count)


def _counted(array: Array, name: str, count: int | None) -> Array:
    if count is not None and len(array) != count:
        raise FormatError(f"its attribute {name!r} has {len(array)} entries, not {count}")
    return array


def _missing_is_true(ctx: NodeContext, count: int) -> Array:
    """As in ONNX Runtime, the list may be short."""
    given = _integers(ctx, "nodes_missing_value_tracks_true")[:count]
    return np.asarray(np.pad(given, (0, count - len(given))) == 1)


def _in_range(indices: Array, limits: Array | int, role: str) -> Array:
    if (wrong := indices[(indices < 0) | (indices >= limits)]).size:
        raise FormatError(f"there is no {role} {wrong[0]}")
    return indices


def _targets(ctx: NodeContext, name: str, targets: int, count: int | None = None) -> Array:
    if targets < 1:
        raise FormatError(f"it needs at least one target, not {targets}")
    if targets > _MAX_TARGETS:
        raise LimitError(f"{targets} targets are beyond the limit of {_MAX_TARGETS}")
    return _in_range(_integers(ctx, name, count), targets, "target or class")


def from_indices(ctx: NodeContext, targets: int) -> Ensemble:
    """TreeEnsemble's encoding: separate lists of branches and leaves, which refer to positions."""
    leaf_targets = _targets(ctx, "leaf_targetids", targets)
    features, leaves = _integers(ctx, "nodes_featureids"), len(leaf_targets)
    count, children = len(features), []
    for side in ("false", "true"):
        is_leaf = _integers(ctx, f"nodes_{side}leafs", count) != 0
        nodes = _integers(ctx, f"nodes_{side}nodeids", count)
        _in_range(nodes, np.where(is_leaf, leaves, count), "node")
        children.append(np.where(is_leaf, ~nodes, nodes))
    modes = _in_range(numbers(ctx, "nodes_modes", count).astype(np.int64), len(Mode), "mode")

    members, sets = numbers(ctx, "membership_values"), np.flatnonzero(modes == Mode.MEMBER)
    is_member = ~np.isnan(members)
    set_numbers = np.cumsum(~is_member)[is_member]
    listed = np.count_nonzero(~is_member) + np.count_nonzero(is_member[-1:])
    if listed < len(sets) or set_numbers.max(initial=-1) >= len(sets):
        raise FormatError(f"it has {listed} sets of members for {len(sets)} nodes that need one")
    branches = Branches(
        _in_range(_integers(ctx, "tree_roots"), count, "node"),
        *(modes, features, numbers(ctx, "nodes_splits", count), _missing_is_true(ctx, count)),
        *(np.column_stack(children), sets[set_numbers], members[is_member]),
    )
    votes = Votes(np.arange(leaves), leaf_targets, numbers(ctx, "leaf_weights", leaves))
    return Ensemble(branches, votes, np.zeros(leaves, np.int64), targets)


def from_ids(ctx: NodeContext, prefix: str, targets: int) -> Ensemble:
    """The older encoding: one list of nodes, which refer to each other by ids within a tree."""
    tree_ids = _integers(ctx, "nodes_treeids")
    count = len(tree_ids)
    directory = _Directory(tree_ids, _integers(ctx, "nodes_nodeids", count))
    modes = _counted(_named_modes(ctx), "nodes_modes", count)
    is_leaf = modes == _LEAF
    inner, nodes = ~is_leaf, np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
    children = np.column_stack(
        [
            directory.find(tree_ids[inner], _integers(ctx, f"nodes_{side}nodeids", count)[inner])
            for side in ("false", "true")
        ]
    )
    branches = Branches(
        nodes[directory.roots(children)],
        modes[inner],
        _integers(ctx, "nodes_featureids", count)[inner],
        numbers(ctx, "nodes_values", count)[inner],
        _missing_is_true(ctx, count)[inner],
        nodes[children],
    )
    voted = _targets(ctx, f"{prefix}_ids", targets)
    ids = (_integers(ctx, f"{prefix}_{kind}ids", len(voted)) for kind in ("tree", "node"))
    voters, weights = nodes[directory.find(*ids)], numbers(ctx, f"{prefix}_weights", len(voted))
    counted = np.flatnonzero(voters < 0)  # old converters also gave weights to branches
    if targets == 1:  # ONNX Runtime takes a leaf's first weight, and skl2onnx relies on that
        counted = counted[np.unique(voters[counted], return_index=True)[1]]
    votes = Votes(~voters[counted], voted[counted], weights[counted])
    return Ensemble(branches, votes, directory.trees[is_leaf], targets)


def _named_modes(ctx: NodeContext) -> Array:
    names = ctx.attributes["nodes_modes"].strings if "nodes_modes" in ctx.attributes else ()
    try:
        return np.fromiter(map(_MODES.__getitem__, names), np.int64, len(names))
    except KeyError as error:
        raise UnsupportedError(f"a node's mode cannot be {as_text(error.args[0])!r}") from None


class _Directory:
    """Finds nodes' positions in their list. `trees` numbers each node's tree, from 0 on."""

    def __init__(self, tree_ids: Array, node_ids: Array) -> None:
        if not len(tree_ids):
            raise FormatError("it has no trees")
        self._tree_ids, self._firsts, self.trees = np.unique(tree_ids, True, True)
        self._node_ids, self._ids = np.unique(node_ids), (tree_ids, node_ids)
        codes = self._encode(tree_ids, node_ids)
        self._order = np.argsort(codes, kind="stable")
        self._codes = codes[self._order]
        self._refuse(self._order[1:][np.diff(self._codes) == 0], *self._ids, "repeats the")

    def find(self, tree_ids: Array, node_ids: Array) -> Array:
        places = np.searchsorted(self._codes, self._encode(tree_ids, node_ids))
        found = self._order[places.clip(max=len(self._codes) - 1)]
        is_wrong = (self._ids[0][found] != tree_ids) | (self._ids[1][found] != node_ids)
        self._refuse(np.flatnonzero(is_wrong), tree_ids, node_ids, "has no")
        return np.asarray(found)

    def roots(self, children: Array) -> Array:
        """Each tree's first node that is no child, in the order in which the trees first appear."""
        orphans = np.flatnonzero(np.bincount(children.ravel(), minlength=len(self.trees)) == 0)
        rooted, firsts = np.unique(self.trees[orphans], return_index=True)
        if len(rooted) < len(self._tree_ids):
            raise FormatError(f"tree {np.delete(self._tree_ids, rooted)[0]} has a cycle")
        return orphans[firsts][np.argsort(self._firsts)]

    def _encode(self, tree_ids: Array, node_ids: Array) -> Array:
        trees = np.searchsorted(self._tree_ids, tree_ids)
        return trees * len(self._node_ids) + np.searchsorted(self._node_ids, node_ids)

    @staticmethod
    def _refuse(wrong: Array, tree_ids: Array, node_ids: Array, fault: str) -> None:
        if wrong.size:
            raise FormatError(f"tree {tree_ids[wrong[0]]} {fault} node {node_ids[wrong[0]]}")

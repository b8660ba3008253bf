"""Random ensembles in ONNX's encodings, with thresholds and inputs that often coincide."""

from collections import defaultdict

import numpy as np
from onnx import numpy_helper
from onnx_runtime import ML, node_model

MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"]
ORDERINGS = MODES[:4]


def edge_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1 + info.eps, 2, 3, info.max, np.inf]
    return np.array([*sizes, *(-it for it in sizes), np.nan], dtype)


class RandomTrees:
    """A tree is nested `(mode, feature, threshold, missing is true, true, false)`.

    A leaf is a dict of weights by target, which `leaf(rng, tree)` makes. MEMBER has an array for
    its threshold. `lean` is the chance that the newest leaf is split next, which deepens a tree.
    """

    def __init__(
        self, count, leaves, leaf=None, *, modes=ORDERINGS, features=5, values=None, lean=0, seed=0
    ):
        self.rng = np.random.default_rng(seed)
        self.values = edge_values(np.float32) if values is None else values
        self._modes, self._features, self._lean = modes, features, lean
        self._leaf = leaf or (lambda rng, tree: {0: rng.standard_normal()})
        self.trees = [
            self._tree(number, np.resize(leaves, count)[number]) for number in range(count)
        ]

    def _tree(self, number, leaves):
        rng, top = self.rng, [None]
        places = [(top, 0)]
        for _ in range(leaves - 1):
            parent, side = places.pop(
                -1 if rng.random() < self._lean else rng.integers(len(places))
            )
            mode = str(rng.choice(self._modes))
            threshold = rng.choice(self.values, rng.integers(1, 7) if mode == "MEMBER" else None)
            if mode == "MEMBER":
                threshold = np.nan_to_num(threshold, nan=1, posinf=np.inf, neginf=-np.inf)
            test = [mode, int(rng.integers(self._features)), threshold, int(rng.integers(2))]
            parent[side] = branch = [*test, None, None]
            places += [(branch, 4), (branch, 5)]
        for parent, side in places:
            parent[side] = self._leaf(rng, number)
        return top[0]

    def rows(self, count):
        special = edge_values(self.values.dtype)
        return self.rng.choice(np.append(self.values, special), (count, self._features))

    def by_ids(self, prefix):
        """The older encoding, with ids in no order. A set becomes a chain of EQ."""
        lists = defaultdict(list)
        for tree, root in zip(self.rng.permutation(len(self.trees)), self.trees, strict=True):
            nodes = _flattened(root, chained=True)
            ids = self.rng.permutation(len(nodes))
            for own, node in zip(ids, nodes, strict=True):
                is_leaf = isinstance(node, dict)
                mode, feature, threshold, missing, true, false = [0] * 6 if is_leaf else node
                entries = {
                    "nodes_treeids": tree,
                    "nodes_nodeids": own,
                    "nodes_modes": "LEAF" if is_leaf else f"BRANCH_{mode}",
                    "nodes_featureids": feature,
                    "nodes_values": float(threshold),
                    "nodes_missing_value_tracks_true": missing,
                    "nodes_truenodeids": ids[true],
                    "nodes_falsenodeids": ids[false],
                }
                for name, entry in entries.items():
                    lists[name].append(entry)
                for vote in node.items() if is_leaf else ():
                    names = ("treeids", "nodeids", "ids", "weights")
                    for name, entry in zip(
                        names, (tree, own, vote[0], float(vote[1])), strict=True
                    ):
                        lists[f"{prefix}_{name}"].append(entry)
        if self.values.dtype == np.float64:
            for name in "nodes_values", f"{prefix}_weights":
                lists[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(lists.pop(name)))
        return dict(lists)

    def by_indices(self):
        """TreeEnsemble's encoding, in which a tree needs a branch, and a leaf one vote."""
        lists = defaultdict(list)
        for root in self.trees:
            nodes = _flattened(root, chained=False)
            is_leaf = np.array([isinstance(node, dict) for node in nodes])
            places = np.where(
                is_leaf,
                len(lists["leaf_weights"]) + np.cumsum(is_leaf) - 1,
                len(lists["nodes_modes"]) + np.cumsum(~is_leaf) - 1,
            )
            lists["tree_roots"].append(places[0])
            for node in nodes:
                if isinstance(node, dict):
                    ((target, weight),) = node.items()
                    lists["leaf_targetids"].append(target)
                    lists["leaf_weights"].append(weight)
                    continue
                mode, feature, threshold, missing, *children = node
                lists["nodes_modes"].append(MODES.index(mode))
                lists["nodes_featureids"].append(feature)
                lists["nodes_splits"].append(0 if mode == "MEMBER" else threshold)
                lists["nodes_missing_value_tracks_true"].append(missing)
                if mode == "MEMBER":
                    lists["membership_values"] += [*threshold, np.nan]
                for side, child in zip(("true", "false"), children, strict=True):
                    lists[f"nodes_{side}leafs"].append(int(is_leaf[child]))
                    lists[f"nodes_{side}nodeids"].append(places[child])
        types = dict.fromkeys(
            ["nodes_splits", "leaf_weights", "membership_values"], self.values.dtype
        )
        for name, dtype in (types | {"nodes_modes": np.uint8}).items():
            if name in lists:
                lists[name] = numpy_helper.from_array(np.array(lists[name], dtype))
        return dict(lists)

    def regressor(self, x, targets=1, **attributes):
        attributes = self.by_ids("target") | {"n_targets": targets} | attributes
        return node_model("TreeEnsembleRegressor", {"x": x}, domain=ML, **attributes)

    def classifier(self, x, labels, **attributes):
        kind = "strings" if isinstance(labels[0], str) else "int64s"
        attributes = self.by_ids("class") | {f"classlabels_{kind}": labels} | attributes
        return node_model("TreeEnsembleClassifier", {"x": x}, 2, domain=ML, **attributes)

    def ensemble(self, x, targets=1, **attributes):
        attributes = self.by_indices() | {"n_targets": targets} | attributes
        return node_model("TreeEnsemble", {"x": x}, domain=ML, opset=5, **attributes)


def _flattened(root, chained):
    """The nodes from the root down, with positions for children."""
    nodes = [root]
    for place, node in enumerate(nodes):
        if isinstance(node, dict):
            continue
        mode, feature, threshold, missing, true, false = node
        if isinstance(true, int):
            position = true
        else:
            position = len(nodes)
            nodes.append(true)
        if chained and mode == "MEMBER":
            rest = [mode, feature, threshold[1:], missing, position, false]
            mode, threshold, false = "EQ", threshold[0], rest if len(threshold) > 1 else false
        nodes[place] = [mode, feature, threshold, missing, position, len(nodes)]
        nodes.append(false)
    return nodes


def boosted(targets):
    """Leaves with one weight, for a target that depends on the tree."""
    return lambda rng, tree: {tree % targets: rng.standard_normal()}


def dense(targets):
    return lambda rng, tree: dict(enumerate(rng.dirichlet(np.ones(targets))))


def scattered(targets):
    """Leaves with one weight, for any target."""
    return lambda rng, tree: {int(rng.integers(targets)): rng.standard_normal()}

"""The tree operators of ai.onnx.ml, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_runtime import ML, assert_agrees, assert_same, node_model, oracle
from random_trees import MODES, RandomTrees, boosted, dense, edge_values, scattered

import tensorkiln as tk

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 0.0],
    "n_targets": 1,
}
BITS = np.array([[0], [1]], np.float32)


def stump(x, backend="reference", **changes):
    """Gives 1 for the rows that take the true branch."""
    attributes = {name: it for name, it in (STUMP | changes).items() if it is not None}
    model, feeds = node_model("TreeEnsembleRegressor", {"x": x}, domain=ML, **attributes)
    return tk.compile(model, backend, cache=False).run(feeds)["out0"][:, 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("modes", [*([it] for it in MODES), MODES], ids="-".join)
def test_every_mode_on_edge_values(modes, dtype):
    """ONNX Runtime takes only whole numbers as members, so its sets are chains of EQ."""
    trees = RandomTrees(40, [2, 3, 9], modes=modes, values=edge_values(dtype))
    model, feeds = trees.regressor(trees.rows(300))
    expected = assert_agrees(model, feeds, "reference", tolerance=0).run(feeds)["out0"]
    got = tk.compile(trees.ensemble(feeds["x"])[0], "reference").run(feeds)["out0"]
    assert_same(got, expected.astype(dtype), 1e-7)


def test_sets_of_categories(backend):
    """Whole numbers only, since ONNX Runtime takes 1.5 for a member where 1 is."""
    trees = RandomTrees(40, 9, modes=["MEMBER", "LEQ"], values=np.arange(-3, 70, dtype=np.float32))
    assert_agrees(*trees.ensemble(trees.rows(300).round()), backend, tolerance=0)


@pytest.mark.parametrize("missing", [0, 1])
@pytest.mark.parametrize("mode", MODES[:6])
def test_double_thresholds_are_exact_for_floats(mode, missing):
    """ONNX Runtime refuses this mixture."""
    near = np.float32([0.1, 0.1, 0.1]) + np.spacing(np.float32(0.1)) * np.float32([-1, 0, 1])
    x = np.append(edge_values(np.float32), near)[:, None]
    names = ["less_equal", "less", "greater_equal", "greater", "equal", "not_equal"]
    for threshold in 0.1, float(near[1]), 1e300, -1e300, 1e-300, -1e-300:
        got = stump(
            x,
            nodes_modes=[f"BRANCH_{mode}", "LEAF", "LEAF"],
            nodes_values=None,
            nodes_values_as_tensor=numpy_helper.from_array(np.array([threshold, 0, 0])),
            nodes_missing_value_tracks_true=[missing, 0, 0],
        )
        wide = x[:, 0].astype(np.float64)
        holds = getattr(np, names[MODES.index(mode)])(wide, threshold)
        np.testing.assert_array_equal(got, holds | (np.isnan(wide) & bool(missing)))


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize("leaf", [boosted, dense, scattered])
@pytest.mark.parametrize("targets", [1, 5])
def test_aggregates(aggregate, leaf, targets):
    """ONNX Runtime drops the base value of a target that gets no vote, so it is added here."""
    trees, base = RandomTrees(4, [1, 6, 9], leaf(targets)), [0.25, -1.0, 3.0, 0.0, 2.0][:targets]
    model, feeds = trees.regressor(trees.rows(50), targets, aggregate_function=aggregate)
    expected = assert_agrees(model, feeds, "reference", tolerance=0).run(feeds)["out0"]
    model, _ = trees.regressor(feeds["x"], targets, aggregate_function=aggregate, base_values=base)
    assert_same(tk.compile(model, "reference").run(feeds)["out0"], expected + np.float32(base), 0)


@pytest.mark.parametrize("code", range(4))
def test_aggregates_by_code(code):
    trees = RandomTrees(4, 6, scattered(5))
    model = trees.ensemble(trees.rows(50), 5, aggregate_function=code)
    assert_agrees(*model, "reference", tolerance=0)


@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_post_transforms(transform, targets):
    trees = RandomTrees(3, 6, lambda rng, tree: {int(rng.integers(targets)): rng.random() / 4})
    model, feeds = trees.regressor(trees.rows(50), targets, post_transform=transform)
    expected = assert_agrees(model, feeds, "reference", 2e-4).run(feeds)["out0"]
    # These are the standard's codes. ONNX Runtime swaps those of SOFTMAX and LOGISTIC.
    model, _ = trees.ensemble(feeds["x"], targets, post_transform=TRANSFORMS.index(transform))
    assert_same(tk.compile(model, "reference").run(feeds)["out0"], expected, 0)


@pytest.mark.parametrize("labels", [[7, 3, 9, 1], ["a", "b", "c", "d"]], ids=["ints", "strings"])
@pytest.mark.parametrize("leaf", [boosted, dense, scattered])
@pytest.mark.parametrize("base", [{}, {"base_values": [0.5, 0.0, -0.25, 0.125]}])
def test_classes(labels, leaf, base):
    """With three trees, some classes get no vote, and then cannot win."""
    trees = RandomTrees(3, 8, leaf(4))
    model = trees.classifier(trees.rows(99), labels, post_transform="SOFTMAX", **base)
    assert_agrees(*model, "reference")


def test_ties_go_as_in_onnx_runtime(backend):
    trees = RandomTrees(12, 9, lambda rng, tree: dict(enumerate(rng.permutation([0, 0, 1 / 12]))))
    model, feeds = trees.classifier(trees.rows(200), [4, 5, 6])
    scores = np.sort(assert_agrees(model, feeds, backend, tolerance=0).run(feeds)["out1"])
    assert (scores[:, -1] == scores[:, -2]).sum() > 10


@pytest.mark.parametrize("classes", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("lowest", [0, -0.3], ids=["probabilities", "margins"])
def test_two_classes(classes, lowest):
    trees = RandomTrees(3, 5, lambda rng, tree: {it: rng.uniform(lowest, 0.3) for it in classes})
    bases = [{}, {"base_values": [0.05]}, {"base_values": [0.05, -0.11]}]
    for base, transform, labels in itertools.product(
        bases, TRANSFORMS[:4], [[5, 7], ["no", "yes"]]
    ):
        model = trees.classifier(trees.rows(40), labels, post_transform=transform, **base)
        assert_agrees(*model, "reference")


def test_two_classes_that_not_every_leaf_votes_for():
    trees = RandomTrees(2, 5, scattered(2))
    for base in {}, {"base_values": [0.05, -0.11]}:
        assert_agrees(*trees.classifier(trees.rows(99), [0, 1], **base), "reference")


def test_a_single_class_is_always_the_label():
    trees = RandomTrees(2, 5)
    model, feeds = trees.classifier(trees.rows(9), [5])
    labels, scores = tk.compile(model, "reference").run(feeds).values()
    assert labels.tolist() == [5] * 9
    assert_same(scores, oracle(model).run(None, feeds)[1])


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_input_types(dtype):
    values = np.float32([-3, -0.5, 0, 1, 2.5, 2**24, 2**24 + 2])
    trees = RandomTrees(9, 7, dense(3), modes=MODES, values=values)
    x = trees.rng.choice([-3, -1, 0, 1, 2, 3, 2**24, 2**24 + 1, 2**24 + 3], (99, 5)).astype(dtype)
    assert_agrees(*trees.classifier(x, [1, 2, 3]), "reference", tolerance=0)


def test_half_precision(backend):
    trees = RandomTrees(
        9,
        7,
        lambda rng, tree: {0: rng.integers(99) / 8},
        modes=MODES,
        values=edge_values(np.float16),
    )
    x = trees.rows(99)
    model, feeds = trees.ensemble(x)
    trees.values = trees.values.astype(np.float32)
    wide, wide_feeds = trees.regressor(x.astype(np.float32))
    (expected,) = oracle(wide).run(None, wide_feeds)
    assert_same(tk.compile(model, backend).run(feeds)["out0"], expected.astype(np.float16), 0)


def test_a_vector_is_one_row():
    assert stump(np.float32([9, 0]), nodes_featureids=[1, 0, 0]).tolist() == [1]


def test_the_root_need_not_come_first():
    lists = {name: it[::-1] for name, it in STUMP.items() if name.startswith("nodes")}
    assert stump(BITS, **lists).tolist() == [1, 0]


@pytest.mark.parametrize(("targets", "expected"), [(1, [2, 0]), (2, [3, 0])])
def test_a_leaf_may_have_no_weight_or_several(targets, expected):
    """For a forest's `decision_leaf`, skl2onnx repeats each leaf's weight for every class."""
    votes = {"target_nodeids": [1, 1], "target_weights": [2.0, 1.0], "n_targets": targets}
    model, feeds = node_model("TreeEnsembleRegressor", {"x": BITS}, domain=ML, **(STUMP | votes))
    assert assert_agrees(model, feeds, "reference").run(feeds)["out0"][:, 0].tolist() == expected


def test_weights_of_branches_are_ignored():
    assert stump(BITS, target_nodeids=[1, 0], target_weights=[1.0, 2.0]).tolist() == [1, 0]


def test_trees_may_share_branches(backend):
    trees = RandomTrees(2, 9)
    model = trees.ensemble(trees.rows(99), tree_roots=[0, 8, 1, 0, 9])
    assert_agrees(*model, backend, tolerance=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        (
            {"nodes_modes": ["BRANCH_EQ", "BRANCH_EQ", "LEAF"], "nodes_truenodeids": [1, 1, 0]},
            "cycle",
        ),
        ({"nodes_falsenodeids": [3, 0, 0]}, "tree 0 has no node 3"),
        ({"nodes_nodeids": [0, 1, 1]}, "tree 0 repeats the node 1"),
        ({"nodes_featureids": [1, 0, 0]}, "the trees read 2 features, but got 1"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature -1"),
        ({"nodes_featureids": [2**32, 0, 0]}, "feature 4294967296"),
        ({"nodes_featureids": [0, 0]}, "'nodes_featureids' has 2 entries, not 3"),
        ({"nodes_modes": ["BRANCH_IN", "LEAF", "LEAF"]}, "mode cannot be 'BRANCH_IN'"),
        ({"nodes_values_as_tensor": numpy_helper.from_array(np.zeros(3))}, "both"),
        ({"nodes_treeids": None, "nodes_nodeids": None}, "no trees"),
        ({"target_treeids": [0, 4]}, "tree 4 has no node 2"),
        ({"target_ids": [0, 1]}, "no target or class 1"),
        ({"target_weights": [1.0]}, "'target_weights' has 1 entries, not 2"),
        ({"n_targets": None}, "at least one target"),
        ({"n_targets": 2**40}, "beyond the limit"),
        ({"base_values": [1.0, 2.0]}, "2 base values for 1"),
        ({"aggregate_function": "MEDIAN"}, "aggregate_function cannot be 'MEDIAN'"),
        ({"post_transform": "TANH"}, "post_transform cannot be 'TANH'"),
    ],
)
def test_malformed_trees(changes, message):
    with pytest.raises(tk.Error, match=message):
        stump(BITS, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tree_roots": [2]}, "no node 2"),
        ({"nodes_truenodeids": [9, 0]}, "no node 9"),
        ({"nodes_trueleafs": [0, 0], "nodes_truenodeids": [1, 0]}, "cycle"),
        ({"nodes_modes": numpy_helper.from_array(np.uint8([0, 7]))}, "no mode 7"),
        ({"nodes_modes": numpy_helper.from_array(np.uint8([0, 6]))}, "0 sets of members for 1"),
        ({"aggregate_function": 4}, "aggregate_function cannot be 4"),
    ],
)
def test_malformed_indices(changes, message):
    trees = RandomTrees(1, 3)
    with pytest.raises(tk.Error, match=message):
        tk.compile(trees.ensemble(trees.rows(2), **changes)[0], "reference")


@pytest.mark.parametrize("x", [BITS[None], BITS.astype(bool)], ids=["rank", "type"])
def test_unsuitable_inputs(x):
    with pytest.raises(tk.GraphError, match=r"the input (must have rank|cannot be bool)"):
        stump(x)

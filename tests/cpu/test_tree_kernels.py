"""The kernels of tree ensembles give the reference's bits, by each strategy."""

import re

import numpy as np
import pytest
from native import graph_of, run
from random_trees import MODES, RandomTrees, boosted, dense, edge_values, scattered

import tensorkiln as tk
from tensorkiln.backends.cpu.trees.circuit import Circuit
from tensorkiln.backends.cpu.trees.sweep import Sweep
from tensorkiln.operators.trees import TreeEnsemble
from tensorkiln.runtime.target import Target

MANY = np.random.default_rng(0).standard_normal(900)
ENSEMBLES = {  # the trees, and the attributes
    "boosted": lambda: (RandomTrees(43, [1, 2, 9, 20], boosted(3), modes=MODES), {"targets": 3}),
    "forest": lambda: (RandomTrees(9, 50, dense(19), features=37), {"targets": 19}),
    "thresholds": lambda: (RandomTrees(9, 256, features=1, values=MANY.astype(np.float32)), {}),
    "doubles": lambda: (
        RandomTrees(11, 70, scattered(3), features=2, values=np.append(MANY, edge_values(float))),
        {"targets": 3, "aggregate_function": "MIN"},
    ),
    "few_of_many_features": lambda: (
        RandomTrees(5, 4, dense(2), features=300),
        {"targets": 2, "aggregate_function": "MAX"},
    ),
}


def kinds(program):
    return [step.kind for step in program.explain().steps if step.kind.startswith("tree")]


def assert_exact(model, x, counts=(1, 9, 10, 64, 67, 300), **options):
    program = tk.compile(model, cache=False, **options)
    (expected,) = tk.compile(model, "reference").run({"x": x}).values()
    for count in (0, *counts):
        np.testing.assert_array_equal(program.run({"x": x[:count]})["out0"], expected[:count])
    return program


@pytest.mark.parametrize("name", ENSEMBLES)
@pytest.mark.parametrize(("kind", "cycles"), [("tree walk", 1e9), ("tree circuit", 1)])
def test_strategies(name, kind, cycles, cpu, monkeypatch):
    monkeypatch.setattr(Circuit, "cycles_per_row", lambda self, target: cycles)
    monkeypatch.setattr(Sweep, "cycles_per_row", 10**9)
    trees, attributes = ENSEMBLES[name]()
    model, feeds = trees.regressor(trees.rows(300), **attributes)
    assert set(kinds(assert_exact(model, feeds["x"]))) == {kind}


SWEPT = {
    **{
        name: ENSEMBLES[name]
        for name in ("forest", "thresholds", "doubles", "few_of_many_features")
    },
    "boosted": lambda: (RandomTrees(131, [1, 2, 9, 20], boosted(3), features=60), {"targets": 3}),
}


@pytest.mark.parametrize("name", SWEPT)
def test_the_sweep(name, cpu, monkeypatch):
    monkeypatch.setattr(Circuit, "cycles_per_row", lambda self, target: 1e9)
    monkeypatch.setattr(Sweep, "cycles_per_row", 1)
    trees, attributes = SWEPT[name]()
    model, feeds = trees.regressor(trees.rows(300), **attributes)
    expected = "tree sweep" if "avx2" in cpu.features else "tree walk"
    assert set(kinds(assert_exact(model, feeds["x"]))) == {expected}


@pytest.mark.parametrize("threads", [1, 3])
def test_small_trees_get_a_circuit_and_another_way_for_the_last_rows(threads):
    trees = RandomTrees(100, 16)
    model, feeds = trees.regressor(trees.rows(1025))
    assert kinds(assert_exact(model, feeds["x"], [1, 1025], threads=threads)) == ["tree circuit"]


@pytest.mark.parametrize("leaves", [1, 257, 3000])
def test_trees_of_one_leaf_and_deep_ones_are_walked(leaves):
    trees = RandomTrees(2, leaves, lean=0.99, modes=["NEQ"] if leaves < 999 else ["LT"])
    model, feeds = trees.regressor(trees.rows(300))
    assert kinds(assert_exact(model, feeds["x"])) == ["tree walk"]


def test_large_ensembles_are_prefetched(monkeypatch):
    monkeypatch.setattr(Target, "cache_bytes", 2**12)
    trees = RandomTrees(5, [300, 1, 40])
    model, feeds = trees.regressor(trees.rows(300))
    assert re.search("prefetch|prfm", assert_exact(model, feeds["x"]).explain().assembly(0))


def test_aarch64_code_is_generated(monkeypatch):
    monkeypatch.setattr(Circuit, "cycles_per_row", lambda self, target: 1)
    trees, attributes = ENSEMBLES["boosted"]()
    program = tk.compile(trees.regressor(trees.rows(1), **attributes)[0], cpu="aarch64")
    assembly = program.explain().assembly(0)
    assert "csel" in assembly
    assert "cmgt" in assembly


def with_constant_tables(x, tables, change=lambda x: x):
    op = TreeEnsemble(features=3, targets=3)
    return graph_of(lambda x: op(change(x), *map(x.writer.constant, tables)) + 1, x)


def test_the_input_may_be_a_view_or_computed():
    x, *tables = TreeEnsemble.samples[0].inputs
    for given, change in (x.T, lambda x: x.transposed()), (x, lambda x: -x):
        graph = with_constant_tables(given, tables, change)
        program = tk.compile(graph)
        assert kinds(program)
        expected = run(tk.compile(graph, "reference"), given)
        np.testing.assert_array_equal(run(program, given), expected)


@pytest.mark.parametrize(
    ("table", "entry", "message"),
    [
        (0, 3, "node 3"),
        (1, 3, "feature 3"),
        (4, -5, "node -5"),
        (4, 0, "cycle"),
        (5, 2, "target 2"),
    ],
)
def test_tables_are_checked_before_a_kernel_reads_them(table, entry, message):
    x, *tables = map(np.copy, TreeEnsemble.samples[0].inputs)
    tables[table].flat[0] = entry
    with pytest.raises(tk.GraphError, match=message):
        tk.compile(with_constant_tables(x, tables))


def test_files_and_the_profile(tmp_path):
    trees = RandomTrees(20, 16, dense(3), modes=MODES)
    model, feeds = trees.classifier(trees.rows(99), [1, 2, 3])
    program = tk.compile(model)
    program.save(tmp_path / "trees.kiln")
    tk.save(tk.load(model), tmp_path / "trees.sqlite3")
    others = [tk.compile(it) for it in (model, tmp_path / "trees.sqlite3")]
    for other in *others, tk.load_program(tmp_path / "trees.kiln"):
        np.testing.assert_equal(dict(other.run(feeds)), dict(program.run(feeds)))
    assert not program.explain().fallbacks
    assert kinds(program)[0] in str(program.profile(feeds))

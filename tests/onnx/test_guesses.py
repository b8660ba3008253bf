"""Ranks, axes and branches that only a run knows. The import guesses them, under a guard."""

import numpy as np
import pytest
from onnx_models import floats, model, result
from onnx_runtime import assert_same, oracle

import tensorkiln as tk


def variants_needed(source, backend, *feeds):
    program, session = tk.compile(source, backend), oracle(source)
    for feed in feeds * 2:
        assert_same(list(program.run(feed).values()), session.run(None, feed))
    return len(program._compiled.specialised) + bool(program._compiled.default)


def test_squeezing_a_size_that_depends_on_data(backend):
    text = "(float[N] x) => (y) { n = NonZero(x) i = Squeeze(n) y = Gather(x, i) }"
    rows = [5, 0, 7], [0, 3, 0], [0, 0, 0], [1, 2, 3, 4], [9]
    assert variants_needed(model(text), backend, *({"x": np.float32(it)} for it in rows)) == 2


def test_squeezing_free_sizes_compiles_once_for_each_rank(backend):
    source = model("(float[a, b] x) => (y) { n = Squeeze(x) m = Squeeze(x) y = Add(n, m) }")
    shapes = (1, 2), (1, 3), (1, 9), (4, 5), (2, 2), (0, 7)
    assert variants_needed(source, backend, *({"x": floats(*it)} for it in shapes)) == 2


def test_a_branch_of_another_rank_that_data_chooses(backend):
    text = """(float[n] x) => (y) {
        total = ReduceSum <keepdims = 0> (x) is_low = Less(total, zero)
        y = If(is_low) <then_branch = a () => (u) { u = Neg(total) },
                        else_branch = b () => (v) { v = Neg(x) }>
    }"""
    feeds = ({"x": np.float32(it)} for it in ([1, 2], [-3, 1], [4], [-1] * 9))
    assert variants_needed(model(text, zero=np.float32(0)), backend, *feeds) == 2


def test_an_axis_that_data_chooses(backend):
    text = "(float[3] x) => (y) { k = ArgMax(x) m = Expand(x, cube) y = ReduceSum(m, k) }"
    feeds = ({"x": np.float32(it)} for it in ([0, 0, 1], [1, 0, 0], [0, 0, 2], [0, 5, 0]))
    assert variants_needed(model(text, cube=[2, 4, 3]), backend, *feeds) == 3


def test_a_function_guesses_anew_for_each_call(backend):
    text = """(float[n] a, float[m] b) => (y, z) { y = local.found(a) z = local.found(b) }
    <domain: "local", opset_import: ["" : 18]> found (x) => (r) { n = NonZero(x) r = Squeeze(n) }"""
    one, two = np.float32([0, 1]), np.float32([1, 1])
    feeds = {"a": one, "b": two}, {"a": two, "b": one}, {"a": one, "b": one}
    assert variants_needed(model(text), backend, *feeds) <= 4


def test_a_rank_that_changes_between_iterations_is_refused(backend):
    text = """(float[2, 2] x) => (y) {
        y = Scan <num_scan_inputs = 1, body = b (row) => (rank) {
            n = NonZero(row) s = Squeeze(n) shape = Shape(s) rank = Size(shape)
        }> (x)
    }"""
    program = tk.compile(model(text), backend)
    assert result(program, x=[[0, 1], [1, 0]]).tolist() == [0, 0]
    with pytest.raises(tk.UnsupportedError, match="changes as the run goes on"):
        result(program, x=[[0, 1], [1, 1]])


def test_an_empty_piece_need_not_fit(backend):
    source = model("(float[a, b] e, float[c, d] x) => (y) { y = Concat <axis = 0> (e, x) }")
    shapes = [(0, 0), (2, 3)], [(0, 9), (4, 1)], [(1, 3), (2, 3)], [(0, 3), (2, 3)]
    feeds = ({"e": floats(*e), "x": floats(*x)} for e, x in shapes)
    assert variants_needed(source, backend, *feeds) == 2
    with pytest.raises(tk.ShapeError, match="sizes on axis 1 differ"):
        result(tk.compile(source, backend), e=floats(2, 0), x=floats(2, 3))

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


def test_a_branch_is_not_checked_unless_data_chooses_it(backend):
    text = """(float[n] x) => (y) {
        is_high = Greater(x, zero) high = Compress(x, is_high)
        total = ReduceSum <keepdims = 0> (x) is_low = Less(total, zero)
        y = If(is_low) <then_branch = a () => (u) { u = Neg(high) },
                        else_branch = b () => (v) { v = Reshape(high, pairs) }>
    }"""
    source = model(text, zero=np.float32(0), pairs=[-1, 2])
    feeds = ({"x": np.float32(it)} for it in ([1, -5], [1, 2], [1, 2, 3, -9]))
    assert variants_needed(source, backend, *feeds) == 2


def scanning(body, **stored):
    text = f"y = Scan <num_scan_inputs = 1, body = b (row) => (r) {{ {body} }}> (x)"
    return model(f"(float[n, 3] x) => (y) {{ {text} }}", **stored)


@pytest.mark.parametrize(
    "body",
    [
        "n = NonZero(row) s = Squeeze(n) shape = Shape(s) r = Size(shape)",
        "k = ArgMax(row) m = Expand(row, cube) s = ReduceSum(m, k) r = Shape(s)",
        """total = ReduceSum <keepdims = 0> (row) is_one = Equal(total, one)
        s = If(is_one) <then_branch = a () => (u) { u = Neg(total) },
                        else_branch = b () => (v) { v = Abs(row) }>
        sum = ReduceSum <keepdims = 0> (s) r = Reshape(sum, single)""",
    ],
)
def test_a_guess_may_vary_between_iterations(backend, body):
    source = scanning(body, cube=[2, 4, 3], single=[1], one=np.float32(1))
    x = np.float32([[0, 1, 0], [1, 1, 0], [0, 0, 1], [0, 0, 0], [1, 0, 0]])
    program = tk.compile(source, backend)
    for rows in x, x[:2], x[::-1], x[1:2]:
        assert_same([result(program, x=rows)], oracle(source).run(None, {"x": rows}))
    assert program.check({"x": x})


def test_the_ranks_that_a_body_gives_may_not_vary(backend):
    program = tk.compile(scanning("n = NonZero(row) r = Squeeze(n)"), backend)
    assert result(program, x=[[0, 1, 0], [1, 0, 0]]).tolist() == [1, 0]
    with pytest.raises(tk.UnsupportedError, match="changes as the run goes on"):
        result(program, x=[[0, 1, 0], [1, 1, 0]])


def test_an_empty_piece_need_not_fit(backend):
    source = model("(float[a, b] e, float[c, d] x) => (y) { y = Concat <axis = 0> (e, x) }")
    shapes = [(0, 0), (2, 3)], [(0, 9), (4, 1)], [(1, 3), (2, 3)], [(0, 3), (2, 3)]
    feeds = ({"e": floats(*e), "x": floats(*x)} for e, x in shapes)
    assert variants_needed(source, backend, *feeds) == 2
    with pytest.raises(tk.ShapeError, match="sizes on axis 1 differ"):
        result(tk.compile(source, backend), e=floats(2, 0), x=floats(2, 3))


def test_a_rank_that_depends_on_random_numbers_is_not_skewed():
    """Drawing anew after a wrong guess would favour the guess."""
    text = """(float[2] p) => (y) {
        r = RandomUniformLike(p) hits = Less(r, p) found = NonZero(hits) y = Squeeze(found)
    }"""
    program, p = tk.compile(model(text), "reference", seed=0), np.float32([0.5, 0.5])
    counts = np.bincount([result(program, p=p).size for _ in range(600)])
    np.testing.assert_allclose(counts / 600, [0.25, 0.5, 0.25], atol=0.07)

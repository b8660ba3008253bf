"""What is moved out of loops, and that they still give the same results and errors."""

import numpy as np
import pytest
from native import assert_close, random
from onnx_models import model

import tensorkiln as tk

U, W = random((24, 24)) / 8, random((16, 24)) / 4


def unoptimised(source):
    return tk.compile(source, "reference", engine=tk.Engine())


def product_depths(program):
    steps = program.explain().steps
    return [it.depth for it in steps if it.kind in ("product", "pipeline")]


def exported_cell(products, step=1):
    """As tf2onnx writes one: the weights are state, and the condition compares floats."""
    text = f"""(float[T, B, 16] x, float[B, 24] h0, int32 start, int32 count, float enough)
        => (float[] y, float[] last) {{
        go = Less(zero, count)
        a, b, last, c, d, y = Loop("", go, start, zero, h0, u0, w0) <body = cell (int64 n, bool on,
            int32 t, int32 k, float[B, 24] h, float[24, 24] u, float[16, 24] w)
            => (bool again, int32 t2, int32 k2, float[] h2, float[] u2, float[] w2, float[] item) {{
            row = Gather(x, t)
            {products}
            h2 = Tanh(total)
            t2 = Add(t, step)
            k2 = Add(k, one)
            done = Cast<to = 1>(k2)
            all = Cast<to = 1>(count)
            more = Less(done, all)
            peak = ReduceMax<keepdims = 0>(h2)
            calm = Less(peak, enough)
            again = And(more, calm)
            u2 = Identity(u)
            w2 = Identity(w)
            item = Identity(h2) }}> }}"""
    numbers = {"zero": np.int32(0), "one": np.int32(1), "step": np.int32(step)}
    return model(text, u0=U, w0=W, **numbers)


def feeds(length, batch, start, count, enough=2):
    arrays = {"x": random((length, batch, 16)), "h0": random((batch, 24))}
    return arrays | {
        "start": np.int32(start),
        "count": np.int32(count),
        "enough": np.float32(enough),
    }


APART = "p = MatMul(row, w) q = MatMul(h, u) total = Add(p, q)"
JOINED = "rows = Concat<axis = 1>(row, h) both = Concat<axis = 0>(w, u) total = MatMul(rows, both)"


@pytest.mark.parametrize(("products", "step"), [(APART, 1), (JOINED, -1), (APART, 3)])
def test_the_inputs_product_is_batched(products, step):
    source = exported_cell(products, step)
    program, oracle = tk.compile(source), unoptimised(source)
    assert product_depths(program) == [1, 2]
    start = 0 if step > 0 else -1
    for given in [
        feeds(700, 1, start, 700 // abs(step)),
        feeds(90, 5, start, 20),
        feeds(9, 600, start, 3),
        feeds(30, 2, -7 * step, 9),  # through the end, and on from the other
        feeds(40, 1, start, 1000, enough=0.99),  # it stops before it would leave the input
        feeds(0, 3, 99, 0),
        feeds(4, 0, start, 1),
    ]:
        assert_close(program.run(given).values(), oracle.run(given).values())
    for given in feeds(20, 1, start, 50), feeds(0, 1, 0, 1):
        with pytest.raises(tk.RunError) as expected:
            oracle.run(given)
        with pytest.raises(tk.RunError) as raised:
            program.run(given)
        assert str(raised.value).splitlines()[0] == str(expected.value).splitlines()[0]


def test_a_long_input_takes_no_more_memory():
    def last_state(x):
        def step(state):
            return state[0] + 1, tk.ops.tanh(state[1] + x[state[0]] @ random((2, 256)))

        return tk.while_loop(lambda s: s[0] < x.shape[0], step, (0, np.zeros(256, "f4")))[1]

    x = random((20_000, 2))
    program = tk.jit(last_state, threads=1).program(x)
    program.run({"x": x})
    assert product_depths(program) == [1]
    assert program.explain().arena_bytes < 2**20


@pytest.mark.parametrize(
    "term",
    [
        lambda x, i, w: w.T @ x[:, i, 0],
        lambda x, i, w: x[:, 39 - 2 * i].T[1] @ w,
        lambda x, i, w: ((x[:, i] - x[:, i].max(1, keepdims=True)).T * x[:, 0, 0] @ w).sum(0),
        lambda x, i, w: np.concatenate([x[:8, i, 0], x[8:, 39 - i, 1]]) @ w @ U,
        lambda x, i, w: np.broadcast_to(x[0, i, 2:], (16,)) @ w,
    ],
    ids=["from the left", "strided", "normalised", "two streams", "broadcast"],
)
def test_streams_of_a_traced_loop(term):
    def total(x, w):
        def step(state):
            return state[0] + 1, state[1] / 2 + term(x, state[0], w)

        return tk.while_loop(lambda s: s[0] < 20, step, (0, np.zeros(24, "f4")))[1]

    x = random((16, 40, 3))
    compiled, expected = tk.jit(total), sum(term(x, i, W) / 2 ** (19 - i) for i in range(20))
    assert_close([compiled(x, W)], [expected])
    assert set(product_depths(compiled.program(x, W))) == {1}


def test_invariants_are_computed_once_and_only_if_the_loop_runs():
    text = """(float[N, 16] table, int64[K] picks, int64 count) => (float[] grown, float[] items) {
        first = MatMul(table, w)
        grown, items = Loop(count, "", first) <body = b (int64 n, bool on, float[M, 24] old)
            => (bool again, float[] new, float[] item) {
            again = Identity(on)
            picked = Gather(table, picks)
            rows = MatMul(picked, w)
            item = ReduceMax<keepdims = 0>(old)
            scaled = Mul(rows, item)
            new = Concat<axis = 0>(old, scaled) }> }"""
    source = model(text, w=W)
    program, oracle = tk.compile(source), unoptimised(source)
    assert product_depths(program) == [0, 1]
    assert max(it.depth for it in program.explain().steps) == 2
    for picks, count in ([2, 0], 4), ([99], 0):
        given = {"table": random((3, 16)), "picks": np.array(picks), "count": np.array(count)}
        assert_close(program.run(given).values(), oracle.run(given).values())
    with pytest.raises(tk.RunError, match="index 99"):
        program.run(given | {"count": np.array(1)})


def test_an_index_that_wraps_is_left_alone():
    def total(x):
        def step(state):
            count, place, sums = state
            return count + 1, place + 1, sums + x[place.astype(np.int64)] @ W

        return tk.while_loop(lambda s: s[0] < 9, step, (0, np.int8(125), np.zeros(24, "f4")))[2]

    x = random((300, 16))
    assert_close([tk.jit(total)(x)], [(x[np.arange(125, 134).astype(np.int8)] @ W).sum(0)])


def test_state_that_nothing_needs_is_not_computed():
    def count(x):
        return tk.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] @ U), (0, x))[0]

    x = random((5, 24))
    assert tk.jit(count)(x) == 3
    assert product_depths(tk.jit(count).program(x)) == []


def test_weights_that_are_arguments_are_laid_out_once():
    def iterated(h, u):
        return tk.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1] @ u), (0, h))[1]

    compiled, h, u = tk.jit(iterated), random((150,)), random((150, 150)) / 12
    assert_close([compiled(h, u)], [h @ u @ u @ u @ u])
    steps = compiled.program(h, u).explain().steps
    assert [it.depth for it in steps if it.results == "float32[3, 150, 64]"] == [1]


@pytest.mark.parametrize(
    ("start", "row"),
    [
        (np.int16(2044), lambda x, i: x[i.astype(np.float16).astype(np.int64)]),
        (np.int8(0), lambda x, i: x[i.astype(bool).astype(np.int64)]),
        (np.int64(0), lambda x, i: x[i * 2**62 * 4]),
        (np.int64(0), lambda x, i: (x[i].reshape((1,) * 30 + (2, 8)) * x[0, :8]).reshape(16)),
    ],
    ids=["through floats", "through bools", "a step that wraps to 0", "the greatest rank"],
)
def test_what_only_looks_like_a_stream(start, row):
    def total(x):
        def step(state):
            return state[0] + 1, state[1] + row(x, state[0]) @ W

        return tk.while_loop(lambda s: s[0] < start + 9, step, (start, np.zeros(24, "f4")))[1]

    x = random((2100, 16))
    assert_close([tk.jit(total)(x)], [tk.jit(total, backend="reference")(x)])

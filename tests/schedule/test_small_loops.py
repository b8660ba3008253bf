"""A loop that does little in each round is one kernel."""

import numpy as np
import pytest
from native import assert_close, kinds, random
from onnx_models import model

import tensorkiln as tk


def collatz(count, x):
    def step(state):
        done, number, peak = state
        branches = [lambda n: n // 2, lambda n: 3 * n + 1, lambda n: n + 26]
        following = tk.switch(np.where(number == 1, 2, number % 2), branches, number)
        return done + 1, following, np.maximum(peak, number)

    return tk.while_loop(lambda s: s[0] < count, step, (0, 27, 0))


def filtered(count, x):
    def step(state):
        at, level, levels = state
        return at + 1, level / 2 + x[at], levels.at[at].set(level)

    return tk.while_loop(lambda s: s[0] < count, step, (0, np.float32(0), x))


def swapped(count, x):
    def step(state):
        done, few, more, others = state
        return done + 1, few[::-1] - few.mean(), others + few[0], more / (1 + abs(more).sum())

    return tk.while_loop(lambda s: s[0] < count, step, (0, x[:3], x[:19], x[19:38]))


@pytest.mark.parametrize("function", [collatz, filtered, swapped])
def test_it_gives_the_references_results(function):
    x, compiled, oracle = random((600,)), tk.jit(function), tk.jit(function, backend="reference")
    for count in map(np.int64, (0, 1, 255, 256, 257, 600)):
        assert_close(compiled(count, x), oracle(count, x))
    steps = compiled.program(count, x).explain().steps
    assert [it.kind for it in steps if it.depth] == ["loop"]


def test_a_bad_index_is_reported():
    with pytest.raises(tk.RunError, match="index 300 is out of range for an axis of size 300"):
        tk.jit(filtered)(np.int64(10**12), random((300,)))


def test_items_are_stacked_across_calls():
    text = """(float[N, 5] x, float[5] start) => (float[5] last, float[N, 5] sums, bool[N] flags) {
        last, sums, flags = Scan(start, x) <num_scan_inputs = 1, body = b (old, row)
            => (float[5] new, float[5] item, bool flag) {
            new = Add(old, row)
            item = Identity(new)
            peak = ReduceMax<keepdims = 0>(row)
            flag = Greater(peak, one) }> }"""
    program, start = tk.compile(model(text, one=np.float32(1))), np.zeros(5, np.float32)
    assert "loop" in kinds(program)
    for length in 0, 3, 256, 1000:
        x = random((length, 5))
        _, sums, flags = program.run({"x": x, "start": start}).values()
        np.testing.assert_array_equal(sums, x.cumsum(0))
        np.testing.assert_array_equal(flags, x.max(1) > 1)


def test_large_rounds_keep_their_kernels_and_threads():
    def doubled(x):
        return tk.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * 2), (0, x))[1]

    assert "loop" not in kinds(tk.jit(doubled).program(random((10**5,))))
    assert "loop" not in kinds(tk.jit(doubled, free={"x": 0}).program(random((5,))))


def test_a_size_that_is_small_only_by_proof_stays_off_the_stack():
    def mixed(x):
        few = x[: x.shape[0] % 4]
        return tk.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + s[1][::-1]), (0, few))

    _, found = tk.jit(mixed, free={"x": 0})(np.arange(7))
    np.testing.assert_array_equal(found, [4, 4, 4])

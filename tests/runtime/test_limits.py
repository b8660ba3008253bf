"""Sizes that only a run knows are held to the limits. Each case would take hours otherwise."""

import numpy as np
import pytest
from onnx_models import model, result

import tensorkiln as tk

FREE = 2**31 - 1
HUGE = [2**30, 2**30, 16]  # its elements are 0 in 64 bits
ONE = np.float32([1])


@pytest.fixture(params=["reference", "cpu", "gpu"])
def anywhere(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else request.param


def test_a_tensor_that_is_never_stored(anywhere):
    text = "(float[1] x, int64[3] s) => (y) { a = Expand(x, s) y = ReduceSum<keepdims = 0>(a) }"
    program = tk.compile(model(text), anywhere)
    for shape in [2**19, 2**19 + 1, 1], HUGE, [FREE] * 3, [0, FREE, FREE]:
        with pytest.raises(tk.LimitError, match=r"Expand 'a': float32\[.*\] is beyond the limit"):
            result(program, x=ONE, s=shape)
    for size in FREE + 1, 2**62:
        with pytest.raises(tk.LimitError, match=f"the size {size} is beyond {FREE}"):
            result(program, x=ONE, s=[size, 1, 1])
    assert result(program, x=ONE, s=[2, 3, 4]) == 24


def test_a_tensor_of_the_largest_size_is_allowed():
    text = "(float[1] x, int64[2] s) => (y) { a = Expand(x, s) y = GatherND(a, last) }"
    program = tk.compile(model(text, last=[2**19 - 1] * 2))
    assert result(program, x=ONE, s=[2**19, 2**19]) == 1


def test_sizes_whose_terms_would_cancel_as_they_overflow():
    text = """(float[1] x, bool[a, 0] p, bool[b, 0] q, bool[c, 0] r) => (y) {
        i = Shape<end = 1>(p) j = Shape<end = 1>(q) k = Shape<end = 1>(r)
        all = Concat<axis = 0>(i, j, k) s = Sub(all, one) e = Expand(x, s) y = ReduceSum(e) }"""
    empty = np.zeros((FREE, 0), bool)
    with pytest.raises(tk.LimitError):
        result(tk.compile(model(text, one=1)), x=ONE, p=empty, q=empty, r=empty)


@pytest.mark.parametrize(
    "control",
    [
        """c = Cast<to = 9>(n) y = If(c) <else_branch = e () => (p) { p = Identity(x) },
            then_branch = t () => (o) { a = Expand(x, s) o = ReduceSum<keepdims = 0>(a, two) }>""",
        """y = Loop(n, "", x) <body = b (int64 i, bool c, float[1] v) => (bool d, w) {
            d = Identity(c) a = Expand(v, s) o = ReduceSum<keepdims = 0>(a) w = Add(v, o) }>""",
    ],
)
def test_only_what_runs_is_refused(control, anywhere):
    text = f"(int64 n, float[1] x, int64[3] s) => (y) {{ {control} }}"
    program = tk.compile(model(text, two=[0, 1]), anywhere)
    with pytest.raises(tk.LimitError):
        result(program, n=1, x=ONE, s=HUGE)
    assert result(program, n=0, x=ONE, s=HUGE).tolist() == [1]


def test_a_size_that_doubles_in_a_loop(anywhere):
    text = """(int64 n, float[k, 0] x) => (y) { y = Loop(n, "", x)
        <body = b (int64 i, bool c, v) => (bool d, w) {
            d = Identity(c) w = Concat<axis = 0>(v, v) }> }"""
    program, x = tk.compile(model(text), anywhere), np.ones((1, 0), np.float32)
    assert result(program, n=30, x=x).shape == (2**30, 0)
    with pytest.raises(tk.LimitError):
        result(program, n=31, x=x)


def test_traced_code(anywhere):
    outer = tk.jit(lambda x: (x[:, None] * x).sum(), free={"x": 0}, backend=anywhere)
    assert outer(np.ones(3)) == 9
    with pytest.raises(tk.LimitError, match="multiply at test_limits"):
        outer(np.ones(2**20))


@pytest.mark.parametrize("shape", [(1, FREE + 1), (2**21, 2**20)])
def test_an_input_is_refused_before_it_is_copied(shape):
    program = tk.compile(model("(bool[n, k] x) => (y) { y = Not(x) }"))
    inputs = {"x": np.broadcast_to(True, shape)}
    for run in program.run, lambda it: program.run_async(it).wait():
        with pytest.raises(tk.LimitError, match="input 'x' is beyond the limits"):
            run(inputs)

"""Each rewrite, and the near misses that must be left alone."""

import numpy as np
import pytest
from onnx_models import compile_on, model, result

import tensorkiln as tk
from tensorkiln.graph import Graph, Symbol
from tensorkiln.operators import Writer
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.elementwise import Cast, Erf, Pow
from tensorkiln.operators.evaluator import Evaluator
from tensorkiln.operators.movement import Expand, Reshape
from tensorkiln.operators.terms import concatenate
from tensorkiln.passes import standard_engine
from tensorkiln.passes.rewriter import refusals
from tensorkiln.tensor.dtypes import DType

N = Symbol("n")
AWKWARD = np.array([[-0.7, 0.4, 1.5], [-0.0, np.nan, np.inf], [300, -1e30, 1 + 2**-20]], np.float32)
F16, F64, I8, I16, I32 = DType.float16, DType.float64, DType.int8, DType.int16, DType.int32


def constant(x, data, dtype=DType.float32):
    return x.writer.constant(data, dtype)


def cast(x, *dtypes):
    for dtype in dtypes:
        x = x.astype(dtype)
    return x


# A function of a float32[n, 3], and the operators that must remain after simplification.
CASES = {
    "reshape to the same shape": (lambda x: Reshape((N, 3))(x), ""),
    "reshape to another shape": (lambda x: x.reshape((3, N)), "Reshape"),
    "two reshapes": (lambda x: x.reshape((3 * N,)).reshape((3, N)), "Reshape"),
    "expand to the same shape": (lambda x: Expand((N, 3))(x), ""),
    "expand by a leading 1": (lambda x: x.expand((1, N, 3)), "Expand"),
    "transpose in place": (lambda x: x.transpose(0, 1), ""),
    "transposes that cancel": (lambda x: x.transpose(1, 0).transpose(1, 0), ""),
    "transposes that do not cancel": (
        lambda x: x.unsqueeze(0).transpose(1, 2, 0).transpose(0, 2, 1),
        "Reshape Transpose",
    ),
    "whole slice": (lambda x: x.slice(0, 0, N), ""),
    "whole slice backwards": (lambda x: x.flip(0), "Slice"),
    "nearly whole slice": (lambda x: x.slice(1, 0, 2), "Slice"),
    "no padding": (lambda x: x.pad((0, 0), (0, 0)), ""),
    "padding on one side": (lambda x: x.pad((0, 0), (0, 1)), "Pad"),
    "empty piece": (lambda x: concatenate([x.slice(1, 0, 0), x], 1), ""),
    "piece that may be empty": (lambda x: concatenate([x, x], 0), "Concat"),
    "one index": (lambda x: x.gather(constant(x, [-1], I32), 1), "Slice"),
    "one index into a free size": (lambda x: x.gather(constant(x, [2], I32), 0), "Gather"),
    "two indices": (lambda x: x.gather(constant(x, [0, 1], I32), 1), "Gather"),
    "cast to the same type": (lambda x: Cast(DType.float32)(x), ""),
    "cast through a wider type": (lambda x: cast(x, F64, DType.float32), ""),
    "cast through a narrower type": (lambda x: cast(x, F16, DType.float32), "Cast Cast"),
    "cast through an integer": (lambda x: cast(x, I32, DType.bool), "Cast Cast"),
    "integer through a float": (lambda x: cast(x, I16, F64, I8), "Cast Cast Cast"),
    "times one": (lambda x: constant(x, 1) * x / 1, ""),
    "times a one that adds an axis": (lambda x: x * constant(x, [[[1]]]), "Mul"),
    "times zero": (lambda x: x * 0, "Mul"),
    "one over": (lambda x: 1 / x, "Div"),
    "minus zero": (lambda x: x - 0, ""),
    "plus zero loses the sign of zero": (lambda x: x + 0, "Add"),
    "zero minus": (lambda x: 0 - x, "Sub"),
    "integer plus zero": (lambda x: x.astype(I32) + 0, "Cast"),
    "and true, or false": (lambda x: ((x < 1) & True) | False, "Less"),
    "and false": (lambda x: (x < 1) & False, "Less And"),
    "bitwise and one": (lambda x: x.astype(I32) & 1, "Cast And"),
    "square": (lambda x: Pow()(x, 2), "Mul"),
    "square root": (lambda x: Pow()(x, 0.5), "Equal Sqrt Abs Where"),
    "fourth root": (lambda x: Pow()(x, 0.25), "Pow"),
    "cube in half precision": (lambda x: Pow()(x.astype(F16), 3), "Cast Pow"),
    "divide by a power of two": (lambda x: x / -8, "Mul"),
    "divide by three": (lambda x: x / 3, "Div"),
    "divide by a subnormal": (lambda x: x / 2**-140, "Div"),
    "divide an integer": (lambda x: x.astype(I32) / 2, "Cast Div"),
    "erf of a quotient": (lambda x: Erf()(x / 3), "Mul Erf"),
    "erf of a reciprocal": (lambda x: Erf()(3 / x), "Div Erf"),
    "scaled scores": (lambda x: Softmax()(x @ x / 3 + x), "MatMul Mul Add Softmax"),
    "scaled inputs": (lambda x: Softmax()(x / 3), "Div Softmax"),
    "scores by a tensor": (lambda x: Softmax()(x @ x / x), "MatMul Div Softmax"),
    "settled choice": (lambda x: constant(x, [1, 1, 1], DType.bool).where(x, -x), ""),
    "settled choice of a scalar": (lambda x: constant(x, 0, DType.bool).where(x, 5), "Expand"),
    "mixed choice": (lambda x: constant(x, [1, 0, 1], DType.bool).where(x, 5), "Where"),
    "common subexpression": (lambda x: x * 3 + x * 3, "Mul Add"),
    "zeros of both signs": (lambda x: x * 0.0 + x * -0.0, "Mul Mul Add"),
    "swapped operands": (lambda x: (x - 3) * (3 - x), "Sub Sub Mul"),
    "constant arithmetic": (lambda x: x * (constant(x, 2) + 1), "Mul"),
}


def graph_of(write):
    graph = Graph()
    graph.add_output("y", write(Writer(graph).input("x", DType.float32, (N, 3))).value)
    return graph


@pytest.mark.parametrize(("write", "left"), CASES.values(), ids=CASES)
def test_rewrite(write, left):
    graph = graph_of(write)
    (expected,) = Evaluator().run(graph, [AWKWARD], {})
    standard_engine().run(graph)
    (got,) = Evaluator().run(graph, [AWKWARD], {})
    assert [node.op.name for node in graph] == left.split()
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(got, expected, rtol=2**-23)
    zeros = expected == 0
    assert np.array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros]))


def test_a_rewrite_that_declines_says_why():
    graph = graph_of(lambda x: x / 3)
    standard_engine().run(graph)
    assert [it.reason for it in refusals(graph)] == ["1 / 3.0 is not exact"]


@pytest.mark.parametrize("backend", ["lowered", "cpu"])
def test_a_transpose_that_moves_nothing_does_not_transpose_a_product(backend):
    text = """(float[2, 2] x) => (y) {
        t = Transpose <perm = [0, 1]> (x)
        p = MatMul (t, w)
        y = Add (p, b)
    }"""
    source = model(text, w=np.float32([[1, 0], [0, 2]]), b=np.float32([10, 20]))
    assert result(compile_on(source, backend), x=[[1, 2], [3, 4]]).tolist() == [[11, 24], [13, 28]]


@pytest.mark.parametrize("backend", ["lowered", "cpu"])
def test_a_cast_through_an_integer_truncates(backend):
    source = model("(float[3] x) => (y) { i = Cast <to = 6> (x) y = Cast <to = 9> (i) }")
    assert result(compile_on(source, backend), x=[-0.7, 0.4, 1.5]).tolist() == [False, False, True]


def test_two_random_draws_are_not_merged():
    text = (
        "(float[99] x) => (y) { a = RandomNormalLike (x) b = RandomNormalLike (x) y = Sub (a, b) }"
    )
    assert result(compile_on(model(text), "lowered", seed=0), x=[0] * 99).std() > 1


def test_folding_does_not_make_a_small_model_huge():
    column = np.ones((1000, 1), np.float32)
    graph = tk.load(model("() => (y) { y = Add (a, b) }", a=column, b=column.T))
    standard_engine().run(graph)
    assert sum(array.nbytes for array in graph.constants()) == 8000


def test_folding_leaves_an_error_to_the_branch_that_has_it(backend):
    text = """(bool wrong) => (y) {
        y = If (wrong) <
            then_branch = a () => (far) { far = Gather (table, nine) },
            else_branch = b () => (near) { near = ReduceSum <keepdims = 0> (table) }
        >
    }"""
    program = tk.compile(model(text, table=[1, 2], nine=9), backend)
    assert result(program, wrong=False) == 3
    with pytest.raises(tk.RunError, match="index 9 is out of range"):
        result(program, wrong=True)


@pytest.mark.parametrize(
    ("start", "end", "axis", "is_skipped"),
    [(0, 2, 0, True), (0, 3, 0, False), (1, 3, 0, False), (0, 2, 1, False)],
)
def test_only_a_slice_of_just_the_first_piece_skips_a_concat(start, end, axis, is_skipped):
    text = "(float[2, 3] x) => (y) { n = Neg(x) c = Concat<axis = 0>(n, x) y = Slice(c, s, e, a) }"
    graph = tk.load(model(text, s=[start], e=[end], a=[axis]))
    tk.Engine().run(graph)
    assert ("Concat" not in [node.op.name for node in graph]) == is_skipped

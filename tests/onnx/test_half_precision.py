"""A model's half-precision intermediates stay in float32. Each square here overflows float16."""

import numpy as np
import pytest
from onnx_models import model, result

import tensorkiln as tk
from tensorkiln.tensor.dtypes import DType

X = np.float16([-300, 300, -300, 300])
SIGNATURE = "(float16[4] x) => (y)"


@pytest.mark.parametrize(
    "middle",
    [
        "b = Identity(a)",
        "b = Transpose(a)",
        "c = Concat<axis = 0>(x, a) d, b = Split<num_outputs = 2>(c)",
        "c = Less(x, a) b = Where(c, a, x)",
        "c = ReduceMean(a) b = Max(c, x)",
        "b = Elu(a)",
        "c = SequenceConstruct(a) b = ConcatFromSequence<axis = 0>(c)",
        "b = local.same(a)",
        """t = ReduceMax(x) c = Cast<to = 9>(t) b = If(c) <
            then_branch = g () => (o) {o = Identity(a)}, else_branch = g () => (o) {o = Neg(x)}>""",
        "b = Loop(three, yes, x) <body = g (i, c, s) => (c, o) {o = Max(s, a)}>",
        "s = Loop(three, yes) <body = g (i, c) => (c, o) {o = Mul(x, x)}> b = Gather(s, one)",
        "b = Scan(a) <num_scan_inputs = 1, body = g (s) => (o) {o = Relu(s)}>",
    ],
)
def test_intermediates_do_not_overflow(middle, backend):
    text = f"""{SIGNATURE} {{a = Mul(x, x) {middle} r = Sqrt(b) y = Div(x, r)}}
        <domain: "local", opset_import: ["" : 18]> same (p) => (q) {{q = Abs(p)}}"""
    y = result(tk.compile(model(text, three=3, one=1, yes=True), backend), x=X)
    np.testing.assert_array_equal(y, np.float16([-1, 1, -1, 1]), strict=True)


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16])
def test_only_the_output_is_rounded(dtype, backend):
    text = f"({dtype}[N] x) => (y) {{a = Add(x, big) b = Exp(x) c = Mul(a, b) y = Sub(c, big)}}"
    x, big = np.linspace(-0.01, 0.01, 9).astype(dtype.numpy), np.array(1024, dtype.numpy)
    y = result(tk.compile(model(text, big=big), backend), x=x)
    exact = (x.astype(float) + 1024) * np.exp(x.astype(float)) - 1024
    assert y.dtype == dtype.numpy
    np.testing.assert_allclose(y.astype(float), exact, rtol=2.0**-dtype.precision, atol=1e-4)


@pytest.mark.parametrize(
    ("casts", "expected"),
    [
        ("y = Cast<to = 1>(a)", 90_000),
        ("y = Cast<to = 7>(a)", 90_000),
        ("b = Cast<to = 10>(a) y = Sqrt(b)", np.inf),
        ("b = Cast<to = 1>(a) c = CastLike(b, x) y = Sqrt(c)", np.inf),
        ("b = Cast<to = 16>(a) y = Cast<to = 1>(b)", 90_112),
        ("y = BitCast<to = 4>(a)", 0x7C00),
    ],
)
def test_a_cast_rounds_to_its_own_type(casts, expected, backend):
    program = tk.compile(model(f"{SIGNATURE} {{a = Mul(x, x) {casts}}}", opset=26), backend)
    np.testing.assert_array_equal(result(program, x=X), [expected] * 4)


def test_an_output_is_rounded_but_not_for_its_other_readers(backend):
    made = model("(float16[4] x) => (a, y) {a = Mul(x, x) y = Sqrt(a)}")
    outputs = tk.compile(made, backend).run({"x": X})
    np.testing.assert_equal(outputs, {"a": np.float16([np.inf] * 4), "y": abs(X)})


def test_a_loop_adds_up_past_what_float16_can_count(backend):
    text = (
        f"{SIGNATURE} {{y = Loop(n, yes, x) <body = g (i, c, s) => (c, o) {{o = Add(s, step)}}>}}"
    )
    made = model(text, n=100, yes=True, step=np.float16(0.0625))
    np.testing.assert_array_equal(result(tk.compile(made, backend), x=X), X + np.float16(6.25))


def test_tables_and_caches_stay_narrow():
    text = """(int64[1] i, float16[N, 4] past) => (present, y) {
        row = Gather(table, i) new = Exp(row) present = Concat<axis = 0>(past, new)
        y = ReduceSum(present)}"""
    graph = tk.load(model(text, table=np.zeros((9, 4), np.float16)))
    types = {node.op.name: node.output.dtype for node in graph}
    assert (types["Gather"], types["Concat"]) == (DType.float16, DType.float16)
    assert (types["Exp"], types["ReduceSum"]) == (DType.float32, DType.float32)


def test_weights_keep_their_type_and_have_gradients():
    text = "(float16[4] x) => (y) {a = Mul(x, w) b = Mul(a, a) c = ReduceMean(b) y = Sqrt(c)}"
    graph = tk.load(model(text, w=np.ones(4, np.float16)))
    slope = tk.jit(tk.grad(lambda weights, x: graph(x, **weights)["y"].sum()))(graph.weights(), X)
    np.testing.assert_array_equal(slope["w"], np.float16([75] * 4), strict=True)


def test_traced_code_rounds_as_numpy_does(backend):
    y = tk.jit(lambda x: np.sqrt(x * x), backend=backend)(X)
    np.testing.assert_array_equal(y, np.float16([np.inf] * 4), strict=True)


def test_constants_that_decide_a_shape_or_a_branch_are_not_rounded_either(backend):
    text = f"""{SIGNATURE} {{
        product = Mul(a, b) length = Cast<to = 7>(product) square = Mul(b, b) c = Less(square, inf)
        y = If(c) <then_branch = g () => (o) {{o = Expand(a, length)}},
            else_branch = g () => (o) {{o = Neg(x)}}>}}"""
    source = model(text, a=np.float16([3]), b=np.float16([1001]), inf=np.float16(np.inf))
    assert result(tk.compile(source, backend), x=X).tolist() == [3] * 3003

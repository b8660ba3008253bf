"""Values that the documentation promises, and the errors that operators give."""

import numpy as np
import pytest
from onnx_models import model, result

import tensorkiln as tk
from tensorkiln.graph import Graph, Symbol
from tensorkiln.operators import Writer
from tensorkiln.tensor.dtypes import NUMERIC, DType, holds_every_value

LOWEST = -(2**31)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("Div", [-3, LOWEST, -3]),
        ("Mod <fmod = 1>", [-1, 0, 1]),
        ("Mod", [1, 0, -1]),
    ],
)
def test_integer_division_rounds_by_its_rule_and_does_not_trap(backend, node, expected):
    program = tk.compile(model(f"(int32[3] a, int32[3] b) => (y) {{ y = {node} (a, b) }}"), backend)
    assert result(program, a=[-7, LOWEST, 7], b=[2, -1, -2]).tolist() == expected


def test_floats_saturate_as_integers(backend):
    program = tk.compile(model("(float[5] x) => (y) { y = Cast <to = 3> (x) }"), backend)
    assert result(program, x=[-1.9, 300, -np.inf, np.nan, 127.5]).tolist() == [
        -1,
        127,
        -128,
        0,
        127,
    ]


def test_log_softmax_keeps_a_tiny_log_probability(backend):
    program = tk.compile(model("(float[2, 2] x) => (y) { y = LogSoftmax (x) }"), backend)
    expected = [[-np.exp(-30), -30], [-np.log(2), -np.log(2)]]
    np.testing.assert_allclose(result(program, x=[[0, -30], [4, 4]]), expected, rtol=1e-5)


def test_an_index_out_of_range_names_its_node(backend):
    source = model("(float[3] x, int64[1] i) => (y) { [lookup] y = Gather (x, i) }")
    with pytest.raises(tk.RunError, match="Gather 'lookup': index 1000000000 is out of range"):
        result(tk.compile(source, backend), x=[1, 2, 3], i=[10**9])


def test_a_shape_error_shows_each_input_and_its_source():
    writer = Writer(Graph())
    x = writer.input("x", DType.float32, (Symbol("batch"), 768))
    with pytest.raises(tk.ShapeError) as caught:
        abs(x) @ writer.input("w", DType.float32, (10, 768))
    assert str(caught.value).splitlines() == [
        "MatMul: inner sizes differ: 768 and 10",
        "  input 0  float32[batch, 768]  from Abs",
        "  input 1  float32[10, 768]  input 'w'",
    ]


def test_element_types_are_never_mixed_silently():
    writer = Writer(Graph())
    with pytest.raises(tk.DTypeError, match="float32 and int64"):
        writer.input("x", DType.float32, ()) + writer.input("n", DType.int64, ())


@pytest.mark.parametrize("narrow", [dtype for dtype in DType if dtype.bits <= 16])
@pytest.mark.parametrize("wide", NUMERIC)
def test_lossless_casts_are_exactly_those_that_lose_nothing(narrow, wide):
    patterns = np.arange(2 if narrow is DType.bool else 2**narrow.bits)
    values = patterns.astype(f"u{narrow.itemsize}").view(narrow.numpy)
    with np.errstate(all="ignore"):
        before = values.astype(np.float64)
        after = before.astype(wide.numpy).astype(np.float64)
    assert holds_every_value(wide, narrow) == np.array_equal(before, after, equal_nan=True)

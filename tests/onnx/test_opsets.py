"""Old forms of operators, and cases that ONNX's own tests leave out."""

import numpy as np
import pytest
from onnx_models import model, result

import tensorkiln as tk

X = np.float32([[1, 2, 3], [4, 5, 6]])
STORED = {
    "wider": np.float32([1, 2]),
    "nothing": np.float32([]),
    "four": [4],
    "hot": [-1, 1],
    "image": [1, 1, 2, 3],
    "off_on": np.float32([0, 1]),
}


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (7, "y = Clip <min = 2.0, max = 5.0> (x)", [[2, 2, 3], [4, 5, 5]]),
        (7, "y = Slice <starts = [1], ends = [99], axes = [1]> (x)", [[2, 3], [5, 6]]),
        (7, "y = Pad <pads = [0, 1, -1, 0], value = 9.0> (x)", [[9, 1, 2, 3]]),
        (7, "y = Upsample <scales = [2.0, 1.0]> (x)", X.repeat(2, 0)),
        (9, "y = Upsample (x, wider)", X.repeat(2, 1)),
        (9, "y, i = TopK <k = 1> (x)", [[3], [6]]),
        (9, "y = OneHot (hot, four, off_on)", [[0, 0, 0, 0], [0, 1, 0, 0]]),
        (11, "y = OneHot (hot, four, off_on)", [[0, 0, 0, 1], [0, 1, 0, 0]]),
        (
            10,
            'y = Resize <mode = "linear"> (x, wider)',
            np.c_[X[:, :1] + np.arange(5) / 2, X[:, 2]],
        ),
        (
            11,
            'y = Resize <mode = "linear"> (x, nothing, wider)',
            X[:, :1] + [0, 0.25, 0.75, 1.25, 1.75, 2],
        ),
        (11, "a, y = Split <axis = 1, split = [1, 2]> (x)", [[2, 3], [5, 6]]),
        (11, "y = ReduceSum <axes = [0], keepdims = 0> (x)", [5, 7, 9]),
        (11, "a = Unsqueeze <axes = [0, -1]> (x) y = Squeeze <axes = [0]> (a)", X[..., None]),
        (11, "y = Hardmax <axis = 0> (x)", [[0, 0, 0], [0, 0, 1]]),
        (13, "y = Hardmax <axis = 0> (x)", [[0, 0, 0], [1, 1, 1]]),
        (
            19,
            """a = Reshape (x, image)
            y = AveragePool <
                kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1
            > (a)""",
            [[[[3, 4.5]]]],  # as in PyTorch, what hangs over the padding is not counted
        ),
    ],
)
def test_an_operator_has_the_meaning_of_its_opset(backend, opset, body, expected):
    source = model(f"(float[a, b] x) => (y) {{ {body} }}", opset, **STORED)
    assert result(tk.compile(source, backend), x=X).tolist() == np.asarray(expected).tolist()


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (13, 1 / 3)])
def test_softmax_spans_all_later_axes_before_opset_13(backend, opset, share):
    source = model("(float[2, 3, 4] x) => (y) { y = Softmax <axis = 1> (x) }", opset)
    y = result(tk.compile(source, backend), x=np.zeros((2, 3, 4), np.float32))
    np.testing.assert_allclose(y, np.full((2, 3, 4), share), rtol=1e-6)


@pytest.mark.parametrize("left", ["uint8", "int8"])
@pytest.mark.parametrize("right", ["uint8", "int8"])
def test_integer_products_are_exact_for_every_mix_of_signs(backend, left, right):
    a, b = (np.arange(35) * 73).astype(left).reshape(5, 7), (np.arange(21) * 41).astype(right)
    b, a_zero, b_zero = b.reshape(7, 3), a[1, 1], b[3:6]
    text = f"({left}[n, 7] a) => (y) {{ y = MatMulInteger (a, b, a_zero, b_zero) }}"
    program = tk.compile(model(text, b=b, a_zero=a_zero, b_zero=b_zero), backend)
    assert np.array_equal(result(program, a=a), (a.astype(int) - a_zero) @ (b.astype(int) - b_zero))


def test_an_integer_mean_rounds_down_and_does_not_overflow(backend):
    text = """(int64[2] x, int64[3] updates) => (y) {
        y = ScatterElements <reduction = "mean"> (x, places, updates)
    }"""
    program = tk.compile(model(text, 29, places=[0, 1, 1]), backend)
    y = result(program, x=[-4, 2**62], updates=[1, 2**62 + 1, 2**62 + 3])
    assert y.tolist() == [-2, 2**62 + 1]

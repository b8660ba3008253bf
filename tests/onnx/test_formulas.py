"""Operators against plain formulas, where the standard's body or its reference is no guide."""

import numpy as np
import pytest
from onnx_models import floats, model, result

import tensorkiln as tk

X = np.array([-700, -2.9, -1e-9, 0, 0.1, 2.5, 800])
STORED = {"odd": np.int64(2**24 + 1), "none": np.int64([]), "seven": np.int32(7)}
TURN = np.arange(7) * 2 * np.pi / 7


def run(backend, body, opset=23, **inputs):
    """With every size free. The inputs' ranks and types are declared."""
    names = {"float32": "float", "float64": "double"}
    declared = [
        f"{names.get(x.dtype.name, x.dtype.name)}{f'[{axes}]' if axes else ''} {name}"
        for name, x in inputs.items()
        for axes in [", ".join("?" * x.ndim)]
    ]
    source = model(f"({', '.join(declared)}) => (y) {{ {body} }}", opset, **STORED)
    return result(tk.compile(source, backend), **inputs)


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("Celu (x)", np.float32(1), np.float32(1)),
        ("Celu <alpha = -2.0> (x)", X[1:], np.where(X < 0, -2 * np.expm1(X / -2), X)[1:]),
        ("Selu <alpha = 2.0, gamma = 3.0> (x)", X, 3 * X.clip(0) + 6 * np.expm1(X.clip(None, 0))),
        ("HardSwish (x)", X, X * np.clip(X / 6 + 0.5, 0, 1)),
        ("ThresholdedRelu <alpha = 0.9999> (x)", np.float16([1]), np.float16([1])),
        ("Shrink <lambd = 1.5, bias = 1.0> (x)", np.uint8([1, 2, 255]), np.uint8([0, 1, 254])),
        ("Shrink <bias = 1.0> (x)", np.int64([-(2**62) - 3]), np.int64([-(2**62) - 2])),
        ("Pow (x, odd)", np.float32([-1]), np.float32([-1])),
        ("Gemm <alpha = 0.25> (x, x)", np.int32([[2**16]]), np.int32([[2**30]])),
        ("Gemm <alpha = -1.0, beta = 5.0> (x, x, x)", np.uint32([[3]]), np.uint32([[6]])),
        ("Squeeze (x, none)", np.int8([[1]]), np.int8([[1]])),
        ("Hardmax (x)", floats(2, 0), floats(2, 0)),
        ("LRN <size = 3> (x)", floats(1, 0, 2, 2), floats(1, 0, 2, 2)),
        ("HannWindow <output_datatype = 11> (seven)", X, 0.5 - 0.5 * np.cos(TURN)),
        ("HammingWindow <output_datatype = 11> (seven)", X, (25 - 21 * np.cos(TURN)) / 46),
    ],
)
def test_one_input(backend, body, x, expected):
    y = run(backend, f"y = {body}", x=np.asarray(x))
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
    if y.dtype == np.float64:
        np.testing.assert_allclose(y, expected, rtol=1e-13, atol=1e-15)
    else:
        assert y.tolist() == expected.tolist()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(2, 3, 5), (0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_attention_in_float64_with_values_of_another_type(backend, batch, queries, keys):
    q, k = floats(batch, queries, 14).astype(float), floats(batch, keys, 7).astype(float)
    v = floats(batch, keys, 2)
    y = run(backend, "y = Attention <q_num_heads = 2, kv_num_heads = 1> (q, k, v)", q=q, k=k, v=v)
    weights = [np.exp(head @ k.transpose(0, 2, 1) / 7**0.5) for head in np.split(q, 2, 2)]
    expected = np.concatenate([it / it.sum(2, keepdims=True) @ v for it in weights], 2)
    np.testing.assert_allclose(y, expected, rtol=1e-12, strict=True)


@pytest.mark.parametrize("length", [0, 4])
def test_a_causal_convolution_of_free_sizes(backend, length):
    x, w = floats(2, 3, length), floats(3, 1, 2)
    delayed = np.pad(x, [(0, 0), (0, 0), (1, 0)])[..., :-1]
    y = run(backend, "y, state = CausalConvWithState (x, w)", 27, x=x, w=w)
    np.testing.assert_allclose(y, delayed * w[..., 0] + x * w[..., 1], atol=1e-6, strict=True)


def test_an_affine_grid_for_one_image_of_one_row(backend):
    theta, size = np.float32([[[2, 0, 1], [0, 1, 5]]]), np.int64([1, 1, 1, 3])
    y = run(backend, "y = AffineGrid <align_corners = 1> (theta, size)", theta=theta, size=size)
    assert y.tolist() == [[[[-1, 4], [1, 4], [3, 4]]]]


def test_the_loss_of_an_empty_batch(backend):
    body = 'y = SoftmaxCrossEntropyLoss <reduction = "sum"> (scores, labels)'
    assert run(backend, body, scores=floats(0, 5, 2), labels=np.zeros((0, 2), np.int32)) == 0


def test_resampling_keeps_the_digits_of_large_integers(backend):
    x, grid = np.int32([[[[2**30 + 1, 2**30 + 5]]]]), np.float32([[[[0.5, 0]]]])
    assert run(backend, 'y = GridSample <mode = "nearest"> (x, g)', x=x, g=grid).item() == 2**30 + 5
    body = 'y = Resize <mode = "linear"> (x, , , sizes)'
    y = run(backend, body, x=x, sizes=np.int64([1, 1, 1, 4]))
    assert (y.ravel() - 2**30).tolist() == [1, 2, 4, 5]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("y = QuantizeLinear <axis = 0> (x, three)", "sizes 3 and 1 do not broadcast"),
        ("y = ReverseSequence (x, lengths)", "expected a size of 3, not 1"),
    ],
)
def test_a_parameter_of_the_wrong_length_is_refused(backend, body, complaint):
    with pytest.raises(tk.ShapeError, match=complaint):
        run(backend, body, x=floats(1, 3), three=floats(3), lengths=np.int64([1]))

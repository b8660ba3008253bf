"""8-bit floats inside a model: stored weights, and casts or quantisation there and back."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_models import floats, model, result
from onnx_runtime import assert_agrees

import tensorkiln as tk

TYPES = ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"]


def numpy_type(name):
    return helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(name))


def round_trip(name, saturate):
    cast = f"Cast <to = {TensorProto.DataType.Value(name)}, saturate = {saturate}>"
    return model(f"(float[n] x) => (y) {{ a = {cast} (x) y = Cast <to = 1> (a) }}", 21)


def ties_and_their_neighbours():
    """Every float16 is tried, which includes each tie of each type, and the floats beside them."""
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        x = halves.astype(np.float32)
        return np.r_[x, np.nextafter(x, np.float32(np.inf)), np.nextafter(x, np.float32(0))]


@pytest.mark.parametrize("saturate", [1, 0])
@pytest.mark.parametrize("name", TYPES)
def test_a_cast_rounds_as_the_standard_says(backend, name, saturate):
    x, dtype = ties_and_their_neighbours(), numpy_type(name)
    with np.errstate(invalid="ignore"):
        numbers = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
        limit = numbers[np.isfinite(numbers)].max() if saturate else np.inf
        expected = x.clip(-limit, limit).astype(dtype).astype(np.float32)
    y = result(tk.compile(round_trip(name, saturate), backend), x=x)
    np.testing.assert_array_equal(y, expected)
    assert np.array_equal(np.signbit(y[y == 0]), np.signbit(expected[y == 0]))


@pytest.mark.parametrize("name", TYPES)
def test_a_quantised_layer_agrees_with_onnx_runtime(name):
    text = """(float[n, 40] x) => (y) {
        q = QuantizeLinear (x, step, zero) a = DequantizeLinear (q, step, zero)
        t = Transpose (w) b = DequantizeLinear (t, scales) y = MatMul (a, b)
    }"""
    dtype = numpy_type(name)
    stored = {"w": (floats(50, 40) * 30).astype(dtype), "zero": np.zeros((), dtype)}
    source = model(text, 21, step=np.float32(0.004), scales=abs(floats(50)), **stored)
    assert_agrees(source, {"x": floats(3, 40)}, "cpu" if name == TYPES[0] else "reference")


@pytest.mark.parametrize("body", ["y = Identity (a)", "b = Add (a, a) y = Cast <to = 1> (b)"])
def test_any_other_use_is_refused(body):
    with pytest.raises(tk.UnsupportedError, match="element type float8e5m2 is not supported"):
        tk.load(model(f"(float[n] x) => (y) {{ a = Cast <to = 19> (x) {body} }}", 21))

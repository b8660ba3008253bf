"""The kernel of TopK."""

import numpy as np
import pytest
from native import kinds
from onnx_runtime import assert_agrees, node_model
from operator_samples import edge_values

import tensorkiln as tk
from tensorkiln.tensor.dtypes import DType


def top_k(x, k, **attributes):
    return node_model("TopK", {"x": x, "k": [k]}, 2, **attributes)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint32", "uint64"])
@pytest.mark.parametrize("largest", [0, 1])
def test_any_count_with_ties_and_extremes(dtype, largest):
    x = np.random.default_rng(0).choice(edge_values(DType[dtype]), (3, 101))
    x[1], x[2] = np.sort(x[1]), np.sort(x[2])[::-1]
    source, _ = top_k(x, 1, largest=largest)
    source.graph.input[1].type.tensor_type.shape.dim[0].dim_value = 1
    native, reference = (tk.compile(source, it, cache=False) for it in ("cpu", "reference"))
    for *shape, k in (3, 101, 1), (3, 101, 6), (3, 101, 101), (1, 2, 0), (0, 4, 2), (2, 0, 0):
        feeds = {"x": x[: shape[0], : shape[1]], "k": np.array([k])}
        got, expected = native.run(feeds), reference.run(feeds)
        for name in expected:
            np.testing.assert_array_equal(got[name], expected[name], strict=True)
    assert "selection" in kinds(native)


def test_an_inner_axis_and_a_count_that_is_too_large():
    x = np.random.default_rng(0).integers(-20, 20, (40, 300, 3)).astype(np.float32)
    program = assert_agrees(*top_k(x, 9, axis=1, stored=["k"]))
    with pytest.raises(tk.ShapeError, match="top 9 of 8"):
        program.run({"x": x[:, :8]})

import numpy as np
import onnx
import pytest
from onnx_models import model

import tensorkiln as tk
from tensorkiln.compat import onnx_backend

SUBTRACT = model("(float[2] a, float[2] b) => (y) { y = Sub (a, b) }")
A, B = np.float32([5, 7]), np.float32([1, 2])


def test_inputs_and_outputs_go_by_position_or_by_name(backend):
    prepared = onnx_backend.prepare(SUBTRACT, "CPU", backend=backend, rtol=1e-3)
    assert prepared.run([A, B])[0].tolist() == [4, 5]
    assert prepared.run({"b": A, "a": B})["y"].tolist() == [-4, -5]
    with pytest.raises(tk.InputError, match=r"expected 2 inputs \(a, b\), not 1"):
        prepared.run(A)


def test_a_node_runs_at_the_opset_given(backend):
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"], axis=1), np.zeros((2, 3, 4), "f")
    for opset, share in (11, 1 / 12), (13, 1 / 3), (None, 1 / 3):
        (y,) = onnx_backend.run_node(node, [x], opset_version=opset, backend=backend)
        np.testing.assert_allclose(y, x + share, rtol=1e-6)


def test_only_the_cpu_is_supported():
    assert [onnx_backend.supports_device(it) for it in ("CPU", "CUDA:0")] == [True, False]
    with pytest.raises(tk.OptionError, match="device cannot be 'CUDA'"):
        onnx_backend.run_model(SUBTRACT, [A, B], "CUDA")

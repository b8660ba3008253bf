"""What must work for any model goes on working for one with narrow weights."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_models import floats, model, result

import tensorkiln as tk

CODES = np.random.default_rng(0).integers(0, 256, (48, 2, 16)).astype(np.uint8)
SCALES = abs(floats(48, 2)) / 8
WEIGHTS = (np.stack([CODES & 15, CODES >> 4], -1).reshape(48, 2, 32) - 8.0) * SCALES[..., None]
WEIGHTS = WEIGHTS.reshape(48, 64).T.astype(np.float32)
BYTES, X = (WEIGHTS * 30).astype(np.int8), floats(5, 64)
BLOCKS = (
    "com.microsoft.MatMulNBits <K = 64, N = 48, bits = 4, block_size = 32, accuracy_level = {}>"
)

# The nodes, the weights that they stand for, and the bytes that a kernel reads of them.
LAYERS = {
    "blocks": (f"y = {BLOCKS.format(0)} (x, codes, scales)", WEIGHTS, 1920),
    "rounded": (f"y = {BLOCKS.format(4)} (x, codes, scales)", WEIGHTS, 1920),
    "halves": ("w = Cast <to = 1> (halves) y = MatMul (x, w)", WEIGHTS.astype(np.float16), 6144),
    "qdq": (
        """q = QuantizeLinear (x, step, middle) d = DequantizeLinear (q, step, middle)
        w = DequantizeLinear (bytes, step) y = MatMul (d, w)""",
        BYTES * np.float32(0.03),
        3264,
    ),
}


def layer(name):
    stored = {
        "codes": CODES,
        "scales": SCALES,
        "halves": WEIGHTS.astype(np.float16),
        "bytes": BYTES,
    }
    stored |= {"step": np.float32(0.03), "middle": np.uint8(128)}
    source = model(f"(float[n, 64] x) => (y) {{ {LAYERS[name][0]} }}", **stored)
    source.opset_import.add(domain="com.microsoft", version=1)
    return source


def assert_is_layer(name, program):
    expected = X @ LAYERS[name][1]
    np.testing.assert_allclose(result(program, x=X), expected, atol=0.02 * abs(expected).max())


@pytest.mark.parametrize("name", LAYERS)
def test_every_back_end_runs_them_and_passes_its_check(name, backend):
    program = tk.compile(layer(name), backend)
    assert_is_layer(name, program)
    assert program.check({"x": X})


@pytest.mark.parametrize("name", LAYERS)
def test_the_store_keeps_them_narrow(name, tmp_path):
    tk.save(tk.load(layer(name)), tmp_path / "graph.sqlite3")
    assert sum(it.nbytes for it in tk.load(tmp_path / "graph.sqlite3").constants()) < 6200
    assert_is_layer(name, tk.compile(tmp_path / "graph.sqlite3"))


@pytest.mark.parametrize("name", ["blocks", "rounded", "halves"])
def test_gradients_by_the_input(name):
    graph = tk.load(layer(name))
    gradient = tk.grad(lambda x: graph(x)["y"].sum())(X)
    np.testing.assert_allclose(gradient, [LAYERS[name][1].sum(1, np.float32)] * 5, atol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_the_profile_counts_narrow_weights(name):
    *_, product = tk.compile(layer(name)).profile({"x": X}, seconds=0.01).kernels
    data_bytes = X.size * (1 if name == "qdq" else 4) + 5 * 48 * 4
    assert (product.step.kind, product.nbytes) == ("product", data_bytes + LAYERS[name][2])


@pytest.mark.parametrize("name", LAYERS)
def test_a_branch_keeps_the_weights_that_it_captures_narrow(name):
    source, other = layer(name), model("() => (y) { y = Neg (x) }").graph
    branch = helper.make_graph(source.graph.node, "layer", [], source.graph.output)
    del source.graph.node[:]
    source.graph.node.append(
        helper.make_node("If", ["go"], ["z"], then_branch=branch, else_branch=other)
    )
    source.graph.input.append(helper.make_tensor_value_info("go", TensorProto.BOOL, []))
    source.graph.output[0].name = "z"
    program, inputs = tk.compile(source), {"x": X, "go": True}
    np.testing.assert_array_equal(result(program, **inputs), result(tk.compile(layer(name)), x=X))
    (product,) = (
        it for it in program.profile(inputs, seconds=0.01).kernels if it.step.kind == "product"
    )
    assert product.nbytes <= X.nbytes + 5 * 48 * 4 + LAYERS[name][2]

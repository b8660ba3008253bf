"""ONNX models inside traced functions, and gradients by their weights."""

import numpy as np
import onnx.parser
import pytest
from traced import assert_gradients_right, assert_same, normal

import tensorkiln as tk

HEADER = '<ir_version: 10, opset_import: ["": 21]>'
DENSE = """
dense (double[n, 2] x) => (double[n, 2] y, double loss)
<double[2, 2] w = {1, -2, 0.5, 3}> {
    b = Constant <value = double[2] {0.1, 0.2}> ()
    z = Gemm(x, w, b)
    y = Tanh(z)
    loss = ReduceSumSquare <keepdims = 0> (y)
}"""
LOOPED = """
looped (double[n, 2] x) => (double loss)
<double[2] w = {0.5, -1.5}, double[2] b = {0.25, 1}> {
    doubled = Add(w, w)
    last, items = Scan <num_scan_inputs = 1, body = step (double[2] s, double[2] row)
                                                  => (double[2] t, double[2] item) {
        scaled = Mul(s, doubled)
        mixed = Sum(scaled, row, w)
        t = Sin(mixed)
        item = Mul(t, t)
    }> (b, x)
    loss = ReduceSum <keepdims = 0> (items)
}"""


def graph_of(text):
    return tk.load(onnx.parser.parse_model(HEADER + text))


def test_a_model_compiles_together_with_the_code_around_it(backend):
    model = graph_of(DENSE)

    @tk.jit(backend=backend, free={"x": 0})
    def twice(x):
        y = model(x=model(x[1:])["y"])["y"] + model({"x": x[:1]})["y"]
        return y / tk.ops.norm(y, axis=1, keepdims=True)

    def dense(x):
        return np.tanh(x @ model.weights()["w"] + model.weights()["b"])

    for rows in 2, 6:
        y = dense(dense(normal(rows, 2)[1:])) + dense(normal(rows, 2)[:1])
        assert_same(twice(normal(rows, 2)), y / np.linalg.norm(y, axis=1, keepdims=True))


@pytest.mark.parametrize("text", [DENSE, LOOPED], ids=["dense", "looped"])
def test_gradients_by_named_weights(text, backend):
    model, x = graph_of(text), normal(3, 2)
    w, b = model.weights()["w"], model.weights()["b"]

    def loss(x, w, b):
        return model(x, w=w, b=b)["loss"]

    assert_gradients_right(loss, x, w, b, backend=backend, free={"x": 0})
    value, gradients = tk.value_and_grad(loss, (1, 0, 2))(x, w, b)
    graph = tk.value_and_grad(model, ["w", "x", "b"], output="loss")
    outputs = tk.compile(graph, backend).run({"x": x})
    assert list(outputs) == ["loss", "d_w", "d_x", "d_b"]
    for got, wanted in zip(outputs.values(), [value, *gradients], strict=True):
        assert_same(got, wanted)


def test_a_model_whose_ranks_follow_from_shapes():
    model = graph_of("flat (double[n, m] x) => (double[] y) { y = Squeeze(x) }")
    assert tk.jit(lambda x: model(x)["y"])(normal(1, 3)).shape == (3,)


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (lambda model, x: model(x[:, :1]), "axis 1 of input 'x' must have size 2, not 1"),
        (lambda model, x: model(x.astype("f")), r"'x' must be float64\[n, 2\], not float32"),
        (lambda model, x: model(w=x), "input 'x' is missing"),
        (lambda model, x: model(x, x), "too many"),
        (lambda model, x: model(x, ww=x), "no input or float weight named 'ww'; is it 'w'"),
        (lambda model, x: model(normal(2, 2)), "called on traced values"),
        (lambda model, x: tk.grad(model, "w"), "output= must name the loss, one of 'y', 'loss'"),
        (lambda model, x: tk.grad(model, "w", output="y"), "must be one number"),
    ],
)
def test_misuse(use, complaint):
    model = graph_of(DENSE)
    with pytest.raises(tk.Error, match=complaint):
        tk.jit(lambda x: use(model, x))(normal(3, 2))


def test_scalars_are_weights_only_on_request():
    model = graph_of("""power (double x) => (double y) <double[1] w = {3}, double two = {2}> {
        scaled = Mul(x, w)
        squared = Pow(scaled, two)
        y = ReduceSum <keepdims = 0> (squared)
    }""")
    assert (list(model.weights()), list(model.weights(scalars=True))) == (["w"], ["w", "two"])
    slope = tk.compile(tk.grad(model, "two")).run({"x": 1.0})["d_two"]
    assert slope == pytest.approx(9 * np.log(3))

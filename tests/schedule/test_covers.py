"""Which nodes of the model each kernel is said to compute."""

import numpy as np
import pytest
from onnx_models import floats, model

import tensorkiln as tk

CONSTANTS = {
    "one": np.float32(1),
    "three": np.float32(3),
    "flat": np.array([64]),
    "square": np.array([8, 8]),
    "w": floats(8, 8),
}


def covers(nodes):
    source = model(f"(float[8, 8] x) => (y) {{ {nodes} }}", **CONSTANTS)
    compiled, cached = (tk.compile(source).explain().steps for _ in range(2))
    assert compiled == cached
    return [" ".join(origin.name for origin in step.covers) for step in compiled]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("a = Mul (x, one) y = Exp (a)", ["a y"]),
        ("a = Exp (x) y = Mul (a, one)", ["a y"]),
        ("a = Exp (x) b = Sin (x) c = Exp (x) y = Sum (a, b, c)", ["a b c y"]),
        ("a = Transpose (x) b = Exp (x) c = Transpose (a) y = Add (b, c)", ["a b c y"]),
        ("a = Exp (x) y = Reshape (a, flat)", ["a y"]),
        ("a = Reshape (x, flat) b = Reshape (a, square) y = MatMul (b, w)", ["a b y"]),
        ("p = MatMul (x, w) q = Div (p, three) m = Add (q, x) y = Softmax (m)", ["p q m y", "y"]),
        ("dead = Exp (x) folded = Sqrt (three) y = Add (x, folded)", ["y"]),
    ],
)
def test_every_node_that_runs_is_named_in_the_models_order(nodes, expected):
    assert covers(nodes) == expected


def test_a_long_chain_of_merges_is_named_once():
    chain = " ".join(f"v{n + 1} = Mul (v{n}, one)" for n in range(2000))
    (names,) = covers(f"v0 = Exp (x) {chain} y = Sin (v2000)")
    assert names.split() == [*(f"v{n}" for n in range(2001)), "y"]

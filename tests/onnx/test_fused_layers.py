"""The operators that ONNX Runtime's optimisers write, other than attention."""

import numpy as np
import pytest
from onnx_models import floats
from onnx_runtime import MICROSOFT, assert_agrees, node_model

import tensorkiln as tk

X, SKIP = floats(2, 5, 19), floats(2, 5, 19, seed=1)
GAMMA, BETA, BIAS = (floats(19, seed=seed) for seed in range(3))


def microsoft(op_type, inputs, outputs=1, **options):
    return node_model(op_type, inputs, outputs, domain=MICROSOFT, **options)


def run(source, feeds, backend="reference"):
    return list(tk.compile(source, backend, cache=False).run(feeds).values())


@pytest.mark.parametrize("skip", [SKIP, SKIP[:1], SKIP[0]], ids=["whole", "one", "matrix"])
@pytest.mark.parametrize("bias", [None, BIAS], ids=["plain", "biased"])
@pytest.mark.parametrize(
    ("op_type", "shift"),
    [
        ("SkipLayerNormalization", {"beta": BETA}),
        ("SkipLayerNormalization", {"beta": None}),
        ("SkipSimplifiedLayerNormalization", {}),
    ],
)
def test_skip_norms(op_type, shift, bias, skip):
    inputs = {"x": X, "skip": skip, "gamma": GAMMA, **shift, "bias": bias}
    assert_agrees(*microsoft(op_type, inputs, 4, epsilon=0.01), "reference")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 2e-3)])
def test_a_skip_norm_compiles_without_its_statistics(dtype, tolerance):
    inputs = {"x": X * 300, "skip": SKIP, "gamma": GAMMA, "beta": BETA, "bias": BIAS}
    inputs = {name: x.astype(dtype) for name, x in inputs.items()}
    source = microsoft("SkipLayerNormalization", inputs, ["y", "", "", "sum"], stored=["gamma"])
    assert_agrees(*source, tolerance=tolerance)


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_layer_norms_that_the_standard_lacks(dtype, axis):
    inputs = {"x": X.astype(dtype), "scale": GAMMA.astype(dtype)}
    source = node_model("SimplifiedLayerNormalization", inputs, 2, axis=axis)
    assert_agrees(*source, "reference")
    inputs["bias"] = BETA.astype(dtype)
    assert_agrees(*node_model("LayerNormalization", inputs, 3, opset=11, axis=axis), "reference")


def test_a_layer_norm_gives_the_type_of_its_scale():
    source = node_model("SimplifiedLayerNormalization", {"x": X, "scale": np.float16(GAMMA)})
    assert_agrees(*source, "reference", tolerance=2e-3)


@pytest.mark.parametrize(
    ("op_type", "bias", "attributes"),
    [
        ("Gelu", {}, {}),
        ("BiasGelu", {"bias": BIAS}, {}),
        ("FastGelu", {}, {}),
        ("FastGelu", {"bias": BIAS}, {}),
        ("QuickGelu", {}, {}),
        ("QuickGelu", {}, {"alpha": 1.0}),
    ],
)
def test_gelus(op_type, bias, attributes):
    assert_agrees(*microsoft(op_type, {"x": X * 3, **bias}, **attributes), "reference")


@pytest.mark.parametrize(
    ("a", "b", "flags"),
    [
        ((2, 4, 3), (3, 5), ""),
        ((2, 3, 4), (1, 5, 3), "transA transB"),
        ((3,), (3, 5), "transA"),
        ((4, 3), (3,), "transB"),
        ((4, 2, 6, 3), (2, 6, 3, 5), "transBatchA"),
        ((3, 2, 6, 4), (5, 2, 1, 3), "transBatchA transA transBatchB transB"),
    ],
)
def test_fused_matmul(a, b, flags):
    attributes = dict.fromkeys(flags.split(), 1) | {"alpha": 0.3}
    for op_type in ["FusedMatMul"] + ["TransposeMatMul"] * ("Batch" not in flags):
        source = microsoft(op_type, {"a": floats(*a), "b": floats(*b)}, **attributes)
        assert_agrees(*source, "reference")


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("BiasGelu", [X, BIAS[:1]], {}, "the bias must have shape"),
        ("SkipLayerNormalization", [X[:1], SKIP, GAMMA], {}, "do not broadcast"),
        ("SkipLayerNormalization", [X, SKIP, GAMMA[None]], {}, "gamma and beta must have shape"),
        ("Gelu", [np.int32(X)], {}, "must be float"),
        ("FusedMatMul", [X, X[0]], {"transBatchA": 1}, "equal ranks of 3 or more, not 3 and 2"),
    ],
)
def test_what_does_not_fit_is_refused(op_type, inputs, attributes, message):
    named = {f"in{port}": x for port, x in enumerate(inputs)}
    with pytest.raises(tk.Error, match=message):
        run(*microsoft(op_type, named, **attributes))

"""The operators that ONNX Runtime's optimisers write, other than attention."""

import numpy as np
import pytest
from onnx_models import floats, model
from onnx_runtime import MICROSOFT, assert_agrees, assert_same, node_model, oracle

import tensorkiln as tk

X, SKIP = floats(2, 5, 19), floats(2, 5, 19, seed=1)
GAMMA, BETA, BIAS = (floats(19, seed=seed) for seed in range(3))
IMAGE, FILTERS = floats(2, 4, 7, 6), floats(6, 2, 3, 2)
WINDOWS = {"group": 2, "strides": [2, 2], "pads": [1, 0, 1, 0]}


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
    ("activation", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign")),
        *((name, {"alpha": 0.3}) for name in ("Elu", "Celu", "LeakyRelu", "ThresholdedRelu")),
        ("Selu", {"alpha": 0.3, "gamma": 2.0}),
        *(
            (name, {"alpha": 0.3, "beta": 0.6, "gamma": 2.0})  # more than any of them has
            for name in ("Elu", "Selu", "HardSigmoid")
        ),
        *(
            (name, {"alpha": 0.3, "beta": 0.6})
            for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")
        ),
    ],
)
def test_fused_gemm(activation, parameters):
    attributes = {f"activation_{name}": number for name, number in parameters.items()}
    attributes |= {"activation": activation, "alpha": 0.5, "beta": 2.0, "transB": 1}
    inputs = {"a": floats(5, 7), "b": floats(19, 7), "c": BIAS}
    assert_agrees(*microsoft("FusedGemm", inputs, **attributes), "reference")


@pytest.mark.parametrize("residual", [None, floats(2, 6, 4, 3)], ids=["alone", "residual"])
@pytest.mark.parametrize(
    "activation",
    [
        {},
        *({"activation": name} for name in ("Relu", "Sigmoid", "Tanh", "HardSwish")),
        {"activation": "LeakyRelu", "activation_params": [0.3]},
        {"activation": "Clip", "activation_params": [-1.0, 2.0]},
        {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]},
        {"activation": "HardSwish", "activation_params": [0.1, 0.4]},
    ],
    ids=lambda it: it.get("activation"),
)
def test_fused_conv(activation, residual):
    inputs = {"x": IMAGE, "w": FILTERS, "b": floats(6), "z": residual}
    assert_agrees(*microsoft("FusedConv", inputs, **WINDOWS, **activation), "reference")


# ONNX Runtime has no CPU kernel for the next ones, so it is given the graphs that they stand for.


def assert_stands_for(text, source, feeds, backend="reference"):
    inputs = ", ".join(f"float[{','.join('?' * x.ndim)}] {name}" for name, x in feeds.items())
    outputs = ", ".join(info.name for info in source.graph.output)
    unfused = model(f"({inputs}) => ({outputs}) {{ {text} }}", opset=21)
    assert_same(run(source, feeds, backend), oracle(unfused).run(None, feeds))


def test_fusions_of_diffusion_models():
    source = microsoft("BiasAdd", {"x": X, "bias": BIAS, "skip": SKIP})
    assert_stands_for("out0 = Sum (x, bias, skip)", *source)
    assert_stands_for(
        """s = Add (x, bias) a, b = Split <axis = -1, num_outputs = 2> (s)
        g = Gelu (b) out0 = Mul (a, g)""",
        *microsoft("BiasSplitGelu", {"x": X[..., :18], "bias": BIAS[:18]}),
    )
    assert_stands_for(
        'p = MatMul (x, w) s = Add (p, bias) out0 = Gelu <approximate = "tanh"> (s)',
        *microsoft("GemmFastGelu", {"x": X, "w": floats(19, 19), "bias": BIAS}),
    )


def test_convolutions_with_channels_last():
    inputs = {"x": IMAGE, "w": FILTERS, "b": floats(6)}
    last = {name: np.moveaxis(x, min(x.ndim - 1, 1), -1) for name, x in inputs.items()}
    (plain,) = oracle(node_model("Conv", inputs, **WINDOWS)[0]).run(None, inputs)
    expected, residual = np.moveaxis(plain, 1, -1), floats(2, 4, 3, 6)
    assert_same(run(*microsoft("NhwcConv", last, **WINDOWS)), [expected])
    inputs = last | {"w": FILTERS, "z": residual}
    source = microsoft("NhwcFusedConv", inputs, activation="Relu", **WINDOWS)
    assert_same(run(*source), [np.maximum(expected + residual, 0)])


def test_group_norm(backend):
    inputs = {"x": IMAGE, "gamma": GAMMA[:4], "beta": BETA[:4]}
    source = microsoft("GroupNorm", inputs, groups=2, activation=0, channels_last=0)
    text = "out0 = GroupNormalization <num_groups = 2> (x, gamma, beta)"
    assert_stands_for(text, *source, backend)


@pytest.mark.parametrize("shape", [(2, 4, 7, 6), (2, 1, 1, 6), (2, 6)])
def test_skip_group_norm(shape):
    inputs = {"x": IMAGE, "gamma": GAMMA[:6], "beta": BETA[:6], "skip": floats(*shape, seed=1)}
    source = microsoft("SkipGroupNorm", inputs | {"bias": BIAS[:6]}, 2, groups=3, activation=1)
    spread = "Identity (skip)" if len(shape) == 4 else "Unsqueeze (skip, axes)"
    text = f"""axes = Constant <value_ints = [1, 2]> () spread = {spread}
        out1 = Sum (x, spread, bias) first = Transpose <perm = [0, 3, 1, 2]> (out1)
        n = GroupNormalization <num_groups = 3> (first, gamma, beta) s = Sigmoid (n) y = Mul (n, s)
        out0 = Transpose <perm = [0, 2, 3, 1]> (y)"""
    assert_stands_for(text, *source)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("BiasGelu", [X, BIAS[:1]], {}, "the bias must have shape"),
        ("SkipLayerNormalization", [X[:1], SKIP, GAMMA], {}, "do not broadcast"),
        ("SkipLayerNormalization", [X, SKIP, GAMMA[None]], {}, "gamma and beta must have shape"),
        ("FusedConv", [IMAGE, FILTERS], {"group": 2, "activation": "Cube"}, "cannot be 'cube'"),
        (
            "FusedConv",
            [IMAGE, FILTERS],
            {"group": 2, "activation": "Clip", "activation_params": [1.0]},
            "takes 2 parameters, not 1",
        ),
        ("FusedConv", [IMAGE, FILTERS, BIAS[:6], IMAGE], WINDOWS, "the residual must have shape"),
        ("GroupNorm", [X, GAMMA, BETA], {"groups": 0, "activation": 0}, "cannot be 0 groups"),
        ("GroupNorm", [X, GAMMA, BETA], {"groups": 2, "activation": 0}, "elements"),
        ("GroupNorm", [X, GAMMA, BETA], {"groups": 1, "activation": 2}, "must be 0 or 1"),
        ("BiasSplitGelu", [X, BIAS], {}, "elements"),
        ("Gelu", [np.int32(X)], {}, "must be float"),
        ("FusedMatMul", [X, X[0]], {"transBatchA": 1}, "equal ranks of 3 or more, not 3 and 2"),
    ],
)
def test_what_does_not_fit_is_refused(op_type, inputs, attributes, message):
    named = {f"in{port}": x for port, x in enumerate(inputs)}
    with pytest.raises(tk.Error, match=message):
        run(*microsoft(op_type, named, **attributes))

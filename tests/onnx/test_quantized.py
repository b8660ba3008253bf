"""Quantised operators: their results, the one form that they are imported to, and damaged data."""

import re
from dataclasses import replace

import numpy as np
import pytest
from onnx_models import floats, model, result
from quantized_cases import MICROSOFT, Case, Data, cases_by_operator, n_bit_product

import tensorkiln as tk
from tensorkiln.formats.onnx.converters import all_converters

CASES = cases_by_operator()
MOST_COMPILED = 8  # cases of one operator, on a back end that generates code


def refused(message=""):
    return pytest.raises(tk.Error, match=f"^\\w+ 'layer': .*{message}")


def changed(case, **changes):
    """With other inputs or attributes."""
    inputs = {name: changes.pop(name, x) for name, x in case.inputs.items()}
    return replace(case, inputs=inputs, attributes=case.attributes | changes)


def test_every_contributed_operator_has_cases():
    names = {name for domain, name in all_converters() if domain == MICROSOFT}
    names -= {"QAttention", "QEmbedLayerNormalization", "QMoE"}  # tested elsewhere
    assert {name for name in names if re.match("Q[A-Z]|.*Quantize", name)} <= CASES.keys()


@pytest.mark.parametrize("op_type", CASES)
def test_results(backend, op_type):
    cases = CASES[op_type]
    order = np.random.default_rng(0).permutation(len(cases))
    for number in order if backend == "reference" else order[:MOST_COMPILED]:
        case = cases[number]
        case.check(result(tk.compile(case.model(), backend), **case.feeds))


@pytest.mark.parametrize("op_type", CASES)
def test_free_sizes_and_weights_that_are_inputs(op_type):
    case = CASES[op_type][1 % len(CASES[op_type])]
    source = case.model()
    feeds = case.feeds | {it.name: case.inputs[it.name] for it in source.graph.initializer}
    for name in feeds.keys() - case.feeds.keys():
        source.graph.input.append(replace(case, fed=name).model().graph.input[0])
    source.graph.ClearField("initializer")
    for info in source.graph.input:
        for size in info.type.tensor_type.shape.dim:
            size.Clear()
    case.check(result(tk.compile(source, "reference"), **feeds))


def test_int32_codes_do_not_wrap_at_their_zero_point(backend):
    text = "(int32[2] x) => (y) { y = DequantizeLinear (x, scale, zero) }"
    program = tk.compile(model(text, scale=np.float32(0.5), zero=np.int32(2**30)), backend)
    assert result(program, x=[-(2**31), 2**30 + 1]).tolist() == [-3 * 2**29, 0.5]


@pytest.mark.parametrize(
    ("attributes", "scale"), [("", np.int32(2**24)), ("<precision = 11>", np.float32(2**24))]
)
def test_a_division_that_float32_would_round(backend, attributes, scale):
    text = f"(int32[3] x) => (y) {{ y = QuantizeLinear {attributes} (x, scale) }}"
    program = tk.compile(model(text, 23, scale=scale), backend)
    assert result(program, x=[5 * 2**23, 5 * 2**23 + 1, -(2**31)]).tolist() == [2, 3, 0]


def test_a_bias_is_added_before_the_sum_is_rounded(backend):
    one, zero, depth = np.float32(1), np.uint8(0), 301
    x = np.full((1, depth), 255, np.uint8)
    bias = np.array([1 - depth * 255**2], np.int32)
    inputs = {"x": x, "s": one, "z": zero, "w": x.T, "t": one, "u": zero, "bias": bias}
    assert result(tk.compile(Case("QGemm", inputs, None).model(), backend), x=x).tolist() == [[1]]


def test_a_vector_may_be_either_operand(backend):
    case = CASES["QLinearMatMul"][1]
    x, scale = case.inputs["x"], case.inputs["w_scale"]
    row = changed(case, x=x[0, 0], w=case.inputs["w"][None], w_scale=scale[None, None])
    row = replace(row, expected=case.expected[:1, 0])
    column = changed(
        case, **{name: case.inputs[name][..., 0] for name in ("w", "w_scale", "w_zero")}
    )
    for it in row, replace(column, expected=case.expected[..., 0]):
        it.check(result(tk.compile(it.model(), backend), **it.feeds))


def test_a_gather_out_of_range_gives_zeros(backend):
    case = changed(CASES["GatherBlockQuantized"][0], x=np.array([5, 4, -6, 2**40]))
    y = result(tk.compile(case.model(), backend), **case.feeds)
    assert y.any(1).tolist() == [False, True, False, False]


# The one form


def form(case):
    """The tree of operators behind the output, without reshapes and constant subtrees of them."""

    def tree(value):
        if (node := value.producer) is None:
            return ""
        operands = ", ".join(filter(None, map(tree, node.inputs)))
        if node.op.name == "Reshape":
            return operands
        return f"{node.op.name}({operands})" if operands else node.op.name

    return tree(tk.load(case.model()).outputs[0])


def test_integer_operators_work_on_dequantised_operands():
    assert form(CASES["MatMulInteger"][0]) == "MatMul(Dequantize, Dequantize)"
    assert form(CASES["QLinearAdd"][0]) == "Quantize(Add(Dequantize, Dequantize))"
    convolution = "Quantize(Dequantize(Conv(Dequantize, Dequantize), Mul, Neg))"
    assert form(CASES["QLinearConv"][0]) == convolution


def test_block_weights_are_unpacked_and_dequantised():
    data, weights = Data(), "Transpose(Dequantize(Unpack, RepeatBlocks))"
    assert form(n_bit_product(data, 8, 64, 32)) == f"MatMul({weights})"
    assert form(n_bit_product(data, 4, 64, 32, level=4)) == f"MatMul(RoundToBytes, {weights})"
    groups = np.arange(64, dtype=np.int32) % 2
    assert form(n_bit_product(data, 4, 64, 32, groups=groups)) == f"MatMul(Gather, {weights})"


def test_a_bias_with_a_zero_point_of_zero_is_dequantised():
    inputs = {"x": np.arange(200, dtype=np.int32), "s": floats(200), "z": np.zeros(200, np.int32)}
    assert form(Case("DequantizeLinear", inputs, None, {"axis": 0}, "")) == "Dequantize"


# Damage


@pytest.mark.parametrize("op_type", CASES)
def test_parameters_of_the_wrong_shape_or_type_are_refused(op_type):
    for case in CASES[op_type][::3]:
        for name, x in case.inputs.items():
            is_parameter = name.endswith(("_scale", "_zero")) or name in ("bias", "g_idx")
            if x is None or not is_parameter or not case.inputs.get("w", x).size:
                continue
            longer, deeper = np.resize(x, x.size + 10), np.resize(x, (2, 2, 2, 2, 2, *x.shape))
            for damaged in longer, deeper, np.resize(x, 0), x.astype(np.int64):
                with refused():
                    tk.load(changed(case, **{name: damaged}).model())


@pytest.mark.parametrize("op_type", sorted(CASES.keys() - {"QuantizeLinear"}))
def test_a_zero_point_of_the_wrong_sign_is_refused(op_type):
    for case in CASES[op_type][:2]:
        for name in sorted({"x_zero", "w_zero"} & case.inputs.keys()):
            if (zero := case.inputs[name]) is not None:
                other = zero.astype(np.int8 if zero.dtype == np.uint8 else np.uint8)
                with refused():
                    tk.load(changed(case, **{name: other}).model())


BLOCKED = next(it for it in CASES["DequantizeLinear"] if "block_size" in it.attributes)
N_BITS, BNB, GATHER = (CASES[it][0] for it in ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"))
GROUPS = np.arange(96, dtype=np.int32) % 3
DAMAGE = [
    (BLOCKED, {"block_size": -8}, "the block size cannot be -8"),
    (BLOCKED, {"block_size": 4}, "blocks of 4 need 6 scales or zero points, not 3"),
    (BLOCKED, {"block_size": 2**62}, "need 1 scales"),
    (BLOCKED, {"block_size": 0}, "the scale must have rank 1, not 3"),
    (BLOCKED, {"axis": 3}, "axis 3 is out of range"),
    (BLOCKED, {"output_dtype": 6}, "the output cannot be int32"),
    (CASES["QuantizeLinear"][0], {"output_dtype": 22}, "zero point of int4 codes cannot be uint8"),
    (CASES["MatMulInteger"][0], {"w_zero": np.zeros((33, 19), np.uint8)}, r"shape \[1, 19\]"),
    (CASES["MatMulInteger"][0], {"x": floats(7, 33), "x_zero": None}, "cannot be float32"),
    (CASES["QGemm"][1], {"y_zero": None}, "both a scale and a zero point, or neither"),
    (CASES["QLinearConcat"][0], {"w_zero": None}, "needs a scale and a zero point"),
    (CASES["DynamicQuantizeLSTM"][0], {"direction": "bidirectional"}, "the weights must have"),
    (CASES["DynamicQuantizeLSTM"][0], {"r": np.zeros((1, 6, 28), np.uint8)}, "recurrence must"),
    *((it, {"block_size": n}, "a power of 2") for it in (N_BITS, BNB, GATHER) for n in (0, 8, 48)),
    *((it, {"bits": n}, f"cannot have {n} bits") for it in (N_BITS, GATHER) for n in (0, 3, 16)),
    *((it, {"N": n}, "the weights") for it in (N_BITS, BNB) for n in (-9, 8, 10, 2**62)),
    *((it, {"K": n}, "the weights") for it in (N_BITS, BNB) for n in (0, 95, 2**62)),
    (N_BITS, {"block_size": 2**62}, "the weights must have shape"),
    (N_BITS, {"bits": 4}, r"the weights must have shape \[9, 3, 16\], not \[9, 3, 8\]"),
    (N_BITS, {"w": np.zeros((0, 4, 8), np.uint8)}, "the weights must have shape"),
    (N_BITS, {"w_scale": floats(3, 9)}, r"the scales must have shape \[9, 3\], not \[3, 9\]"),
    (N_BITS, {"g_idx": GROUPS + 1}, "g_idx names group 3, but there are 3"),
    (N_BITS, {"g_idx": GROUPS - 1}, "g_idx names group -1"),
    (N_BITS, {"weight_prepacked": 1}, "prepacked"),
    (BNB, {"quant_type": 2}, "quant_type cannot be 2"),
    (GATHER, {"block_size": 32}, "blocks of 32 need 2 scales or zero points, not 3"),
    (GATHER, {"quantize_axis": 0}, "along its last axis"),
    (GATHER, {"w": np.zeros((5, 10), np.int8)}, "cannot be stored as int8"),
    (CASES["GatherBlockQuantized"][-1], {"bits": 8}, "codes of 8 bits cannot be stored as int4"),
]


@pytest.mark.parametrize(("case", "changes", "message"), DAMAGE)
def test_damage_is_named(case, changes, message):
    with refused(message):
        tk.load(changed(case, **changes).model())

"""Products and convolutions of bytes: exact sums on every target, and bytes between the layers."""

import numpy as np
import pytest
from native import check, graph_of, kinds, random, run, scheduled

import tensorkiln as tk
from tensorkiln.backends.cpu.gemm.transforms import INTEGER_TRANSFORMS
from tensorkiln.graph import Symbol
from tensorkiln.operators.activations import Relu, Sigmoid
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.quantization import Dequantize, Quantize, centred
from tensorkiln.operators.terms import concatenate
from tensorkiln.operators.windows import MaxPool, Window
from tensorkiln.passes.pipeline import add_lowering
from tensorkiln.schedule.kernels import Contraction, Pipeline, Stencil, compute_steps
from tensorkiln.tensor.dtypes import DType

U8, S8 = DType.uint8, DType.int8
B, H, W = map(Symbol, "bhw")


def same(taps, stride=1, dilation=1):
    return Window(taps, stride, dilation, taps // 2 * dilation, taps // 2 * dilation)


def codes(shape, dtype, seed=0):
    """Half of them are at an end of their range, where a narrow sum would saturate."""
    ends = np.where(random(shape, seed=seed + 1) > 0, dtype.highest, dtype.lowest)
    is_end = random(shape, seed=seed + 2) > 0
    return np.where(is_end, ends, random(shape, dtype, seed)).astype(dtype.numpy)


def weights_of(kind, shape):
    """The codes, and a zero point for each filter."""
    zeros = (shape[0], *[1] * (len(shape) - 1))
    return {
        "7 bits": (codes(shape, S8) // 2, np.int8(0)),
        "8 bits": (codes(shape, S8), np.int8(0)),
        "shifted": (codes(shape, U8) // 2, np.uint8(64)),
        "asymmetric": (codes(shape, U8), codes(zeros, U8)),
    }[kind]


def operand_types(graph):
    steps = compute_steps(scheduled(graph.copy()))
    kernels = [
        it for step in steps for it in (step.stages if isinstance(step, Pipeline) else [step])
    ]
    products = [it.left for it in kernels if isinstance(it, Contraction)]
    return [it.dtype for it in products + [it.source for it in kernels if isinstance(it, Stencil)]]


LAYERS = {
    "colours": (3, 20, 1, (same(7, 2), same(7, 2))),
    "ragged": (37, 21, 1, (same(3, 2), Window(3, 1, 2, 0, 3))),
    "pointwise": (40, 70, 1, (Window(1, 2), Window(1, 2))),
    "grouped": (24, 36, 3, (same(3), same(3))),
    "depthwise": (96, 96, 96, (same(3), same(5, 2))),
    "multiplier": (19, 38, 19, (same(3), same(3))),
    "1-D": (20, 33, 1, (same(5, 1, 2),)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_convolutions_are_exact(layer, byte_cpu):
    channels, filters, groups, windows = LAYERS[layer]
    shape = (filters, channels // groups, *(window.taps for window in windows))
    unsigned, signed = (codes((2, channels, 9, 21)[: 2 + len(windows)], it) for it in (U8, S8))

    def layers(unsigned, signed, zero):
        constant, conv = zero.writer.constant, Conv(windows, groups)
        inputs = [centred(unsigned, zero), centred(signed, constant(np.int8(-7)))] * 2
        kinds = ["7 bits", "8 bits", "shifted", "asymmetric"]
        filters = [centred(*map(constant, weights_of(kind, shape))) for kind in kinds]
        return list(map(conv, inputs, filters))

    arrays = unsigned, signed, np.array(201, np.uint8)
    check(layers, *arrays)
    assert {it.bits for it in operand_types(graph_of(layers, *arrays))} <= {8, 16}


@pytest.mark.parametrize("depth", [3, 64, 2501])
def test_products_are_exact(depth, byte_cpu):
    x, other, zeros = codes((15, depth), S8), codes((depth, 19), U8), codes((15, 1), S8)

    def products(x, other, zeros):
        stored = [weights_of(kind, (70, depth)) for kind in ("7 bits", "8 bits", "asymmetric")]
        rights = [centred(*map(x.writer.constant, it)).transposed() for it in stored]
        return [centred(x, zeros) @ it for it in (*rights, centred(other, other.coerce(3)))]

    check(products, x, other, zeros)


@pytest.mark.parametrize("transform", INTEGER_TRANSFORMS, ids=["2x2", "4x4"])
@pytest.mark.parametrize("kind", ["7 bits", "asymmetric"])
def test_winograd_is_exact(transform, kind, cpu, monkeypatch):
    monkeypatch.setattr("tensorkiln.backends.cpu.gemm.winograd.INTEGER_TRANSFORMS", [transform])
    monkeypatch.setattr("tensorkiln.backends.cpu.gemm.winograd._DIRECT_BYTES_DISCOUNT", 99)
    x, (weights, zeros) = codes((2, 100, 13, 18), U8), weights_of(kind, (70, 100, 3, 3))
    weights[0], weights[1], x[0, :, :6, :6] = weights.max(), weights.min(), 255
    signs = np.outer([1, 0, -1, 0, 1, 0], [1, 0, -1, 0, 1, 0])  # the input transform's worst case
    x[1, :, 3:9, 2:8] = np.where(signs > 0, 255, 0)

    def layer(x):
        conv, constant = Conv((same(3), Window(3, 1, 1, 2, 0))), x.writer.constant
        return conv(centred(x, x.coerce(9)), centred(constant(weights), constant(zeros)))

    assert "winograd" in kinds(check(layer, x, shapes=[(B, 100, H, W)])) or not cpu.is_x86


def test_winograd_is_not_used_where_its_sums_would_lose_their_top_bits(monkeypatch):
    transforms = "tensorkiln.backends.cpu.gemm.winograd.INTEGER_TRANSFORMS"
    monkeypatch.setattr(transforms, INTEGER_TRANSFORMS[1:])
    x, weights = np.full((1, 128, 32, 32), 255, np.uint8), np.full((64, 128, 3, 3), 127, np.int8)
    conv = Conv((same(3), same(3)))
    program = check(lambda x: conv(centred(x), centred(x.writer.constant(weights))), x)
    assert "winograd" not in kinds(program)


def test_a_float_sum_that_may_overflow_int32_stays_in_float():
    x, weights = np.full((2, 70000), 255, np.uint8), np.full((70000, 3), -128, np.int8)

    def layer(x):
        one, w = x.writer.constant(np.float32(1)), x.writer.constant(weights)
        return Dequantize()(x, one, x.coerce(0)) @ Dequantize()(w, one, w.coerce(0))

    assert run(check(layer, x), x)[0].max() < -(2**31)


@pytest.mark.parametrize("scales", [(1e30, 1e30), (0.1, np.inf)])
def test_scales_whose_product_is_not_finite_are_not_merged(scales):
    x, weights = np.uint8([[0, 0, 0], [1, 2, 3]]), np.int8([[1, 2], [0, 2], [1, 2]])

    def layer(x):
        left, right = (x.writer.constant(np.float32(it)) for it in scales)
        w = x.writer.constant(weights)
        return Dequantize()(x, left, x.coerce(0)) @ Dequantize()(w, right, w.coerce(0))

    check(layer, x)


def network(dtype, scale):
    """A QDQ graph with the usual joints. With a power of two as `scale`, all of it is exact."""

    def layers(x):
        constant = x.writer.constant

        def requantized(x, steps=1, zero=100):
            parameters = np.float32(scale * steps), np.array(zero + dtype.lowest, dtype.numpy)
            return Dequantize()(
                Quantize()(x, *map(constant, parameters)), *map(constant, parameters)
            )

        def conv(x, filters, taps, groups=1):
            w = constant(random((filters, x.shape[1] // groups, taps, taps), S8) // 16)
            scales = constant(
                np.exp2(-5 - np.arange(filters) % 2, dtype=np.float32).reshape(-1, 1, 1, 1)
            )
            bias = constant(random((filters,), S8).astype(np.float32) / 128)
            return Conv((same(taps),) * 2, groups)(x, Dequantize()(w, scales, w.coerce(0)), bias)

        x = requantized(Relu()(conv(requantized(x), 32, 3)), zero=0)
        x = requantized(MaxPool((same(3, 2),) * 2)(x), zero=0)
        left, right = (requantized(conv(x, 32, *it), 2) for it in [(1,), (3, 32)])
        x = requantized(requantized(left + right, 2) + x, 4)
        padded = requantized(x.pad((0, 0, 1, 0), (0, 0, 0, 1)), 4)
        joined = requantized(concatenate([requantized(conv(padded, 16, 3), 2), padded], 1), 4)
        return conv(joined, 24, 1).moveaxis(1, -1)

    return layers


@pytest.mark.parametrize("dtype", [U8, S8])
def test_activations_stay_in_bytes(dtype, byte_cpu):
    x = random((2, 3, 20, 19))
    graph = graph_of(network(dtype, 1 / 32), x, shapes=[(B, 3, H, W)])
    (got,), (expected,) = (run(tk.compile(graph, it), x) for it in ("cpu", "reference"))
    np.testing.assert_array_equal(got, expected)
    assert len(np.unique(expected)) > 500
    *hidden, _ = compute_steps(scheduled(graph.copy()))
    widths = {buffer.type.dtype.bits for step in hidden for buffer in step.writes}
    if byte_cpu.cpu == "x86-64":  # SSE2 multiplies only words
        assert widths == {8, 16}
    else:
        assert (widths, len(hidden)) == ({8}, 8)


def test_merged_scales_move_a_result_by_one_code_at_most(cpu):
    x, w = codes((64, 90), U8), random((90, 50), S8)

    def layer(x):
        def constant(*values):
            return [x.writer.constant(it) for it in values]

        def requantized(y, scale):
            parameters = constant(np.float32(scale), np.uint8(117))
            return Dequantize()(Quantize()(y, *parameters), *parameters)

        weights = Dequantize()(*constant(w, abs(random((50,))) / 999, np.int8(0)))
        y = Dequantize()(x, *constant(np.float32(0.013), np.uint8(131))) @ weights + 0.3
        gated = requantized(y, 0.04) * requantized(Sigmoid()(requantized(y, 0.04)), 0.007)
        return Quantize()(Relu()(gated), *constant(np.float32(0.05), np.int8(-3)))

    graph = graph_of(layer, x)
    (got,), (expected,) = (run(tk.compile(graph, it), x) for it in ("cpu", "reference"))
    errors = abs(got.astype(int) - expected)
    assert errors.max() <= 1
    assert errors.mean() < 0.002


def test_a_division_that_cannot_be_merged_does_not_keep_the_passes_running():
    def layer(x, y):
        return Quantize()(
            Dequantize()(x, y.coerce(0.3), x.coerce(1)) + y, y.coerce(0.7), x.coerce(2)
        )

    engine, passes = tk.Engine(), []
    add_lowering(engine, native=(Quantize, Dequantize))
    engine.add_callbacks(before=lambda stage, name, graph: passes.append(name))
    engine.run(graph_of(layer, codes((9,), U8), random((9,))))
    assert passes.count("requantize") == 1


@pytest.mark.parametrize("zero", [np.uint8(3), np.int8(-128), np.int16(-5), np.uint16(65535)])
def test_ties_and_numbers_out_of_range(zero, cpu):
    x = np.float32([*np.arange(-9, 9, 0.5), np.nan, np.inf, -np.inf, 3e38, -3e38, 2**23, -0.0])

    def codes_and_back(x):
        parameters = x.coerce(1), x.writer.constant(zero)
        return [Quantize(bits)(x, *parameters) for bits in (0, 4)] + [
            Dequantize()(Quantize()(x * 2, *parameters), *parameters)
        ]

    check(codes_and_back, x)


def test_arm_gets_its_dot_product_only_where_it_has_one():
    graph = graph_of(network(U8, 1 / 32), random((1, 3, 8, 8)))
    for cpu in "aarch64", "aarch64+dotprod":
        explanation = tk.compile(graph, cpu=cpu).explain()
        assembly = explanation.assembly(len(explanation.steps) - 1)
        assert ("sdot" in assembly) == cpu.endswith("dotprod")

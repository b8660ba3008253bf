"""Matrix products and convolutions, at sizes that cross every kind of block boundary."""

import numpy as np
import pytest
from native import assert_close, check, graph_of, kinds, random, run

import tensorkiln as tk
from tensorkiln.backends.cpu.gemm.transforms import FLOAT_TRANSFORMS
from tensorkiln.graph import Symbol
from tensorkiln.operators.activations import Relu, Softmax
from tensorkiln.operators.convolution import Conv, ConvTranspose
from tensorkiln.operators.linalg import ByteMatMul
from tensorkiln.operators.windows import Window
from tensorkiln.passes.rewriter import Rewrites
from tensorkiln.tensor.dtypes import DType

B, M, K, N = map(Symbol, "bmkn")


def assert_matches_reference(graph, *cases, **options):
    native, reference = tk.compile(graph, **options), tk.compile(graph, "reference")
    for arrays in cases:
        assert_close(run(native, *arrays), run(reference, *arrays))
    return native


@pytest.mark.parametrize(("depth", "columns"), [(5, 2), (33, 17), (64, 80), (4500, 130), (7, 700)])
def test_constant_weights(depth, columns, cpu):
    weights, bias = random((depth, columns)), random((columns,))
    cases = [[random((rows, depth))] for rows in (0, 1, 5, 6, 7, 13, 100, 401)]
    graph = graph_of(
        lambda x: Relu()(x @ x.writer.constant(weights) + x.writer.constant(bias)),
        *cases[0],
        shapes=[(M, depth)],
    )
    assert kinds(assert_matches_reference(graph, *cases)) == ["product"]


@pytest.mark.parametrize(("depth", "columns"), [(1, 2), (1, 50), (3, 3), (4, 2)])
def test_a_product_of_few_terms_is_a_map(depth, columns):
    weights = random((depth, columns))
    cases = [[random((rows, depth))] for rows in (0, 1, 37)]
    graph = graph_of(lambda x: x @ x.writer.constant(weights), *cases[0], shapes=[(M, depth)])
    assert kinds(assert_matches_reference(graph, *cases)) == ["map"]


def test_one_row_times_a_wide_input_keeps_its_epilogue(cpu):
    a, b = random((1, 37)), random((37, 300))
    b[5, 7] = np.inf
    assert kinds(check(lambda a, b: (a @ b) * 2 + 1, a, b)) == ["product"]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [DType.float32, DType.float64, DType.int32])
def test_all_sizes_free(transposed, dtype, cpu):
    sizes = [
        (2, 9, 35, 67),
        (1, 2, 0, 3),
        (3, 1, 1, 1),
        (0, 2, 2, 2),
        (1, 50, 4200, 19),
        (2, 3, 4, 0),
        (2, 1, 43, 4200),
        (1, 1, 0, 5),
        (1, 1, 8300, 3),
    ]
    cases = [
        (random((b, m, k), dtype), random((b, n, k) if transposed else (b, k, n), dtype, 1))
        for b, m, k, n in sizes
    ]
    graph = graph_of(
        lambda a, b: a @ (b.transpose(0, 2, 1) if transposed else b),
        *cases[0],
        shapes=[(B, M, K), (B, N, K) if transposed else (B, K, N)],
    )
    assert_matches_reference(graph, *cases)


def test_an_empty_product_is_zeros_in_a_used_arena():
    full, empty = (random((2, 5)), random((5, 3))), (random((2, 0)), random((0, 3)))
    program = check(lambda a, b: Softmax()(a @ b), *full, shapes=[(2, K), (K, 3)])
    assert_close(run(program, *empty), [np.full((2, 3), 1 / 3, np.float32)])


@pytest.mark.parametrize("depth", [3, 64, 4201])
def test_bytes_are_summed_exactly(depth, cpu):
    weights = random((depth, 70), DType.int8)
    weights[:, 0] = -128
    x = random((15, depth), DType.uint8)
    x[0] = 255
    check(lambda x: ByteMatMul()(x, x.writer.constant(weights)), x)


def same(taps, stride=1, dilation=1):
    return Window(taps, stride, dilation, taps // 2 * dilation, taps // 2 * dilation)


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "windows"),
    [
        (3, 20, 1, (same(7, 2), same(7, 2))),
        (300, 33, 1, (same(3), same(3))),
        (64, 80, 1, (same(3), same(3))),
        (48, 48, 1, (Window(3, 1, 1, 0, 2), Window(3))),
        (40, 70, 1, (Window(1, 2), Window(1, 2))),
        (24, 36, 3, (same(3, 2), same(3, 1, 2))),
        (37, 37, 37, (same(3), same(3))),
        (32, 32, 32, (same(5, 2), same(5, 2))),
        (5, 15, 5, (same(3, 1, 2), Window(2, 3))),
        (20, 20, 20, (same(31),)),
        (1, 18, 1, (Window(4, 3),)),
    ],
)
@pytest.mark.parametrize("constant", [True, False])
def test_convolutions(channels, filters, groups, windows, constant, cpu):
    weights = random((filters, channels // groups, *(it.taps for it in windows)))
    extents = [(1, 4, 5), (2, 15, 29), (1, 40, 7)]
    cases = [(random((b, channels, *size[-len(windows) :])), weights) for b, *size in extents]
    graph = graph_of(
        lambda x, w: Relu()(
            Conv(windows, groups)(x, x.writer.constant(weights) if constant else w)
        ),
        *cases[0],
        shapes=[(B, channels, *(M, N)[-len(windows) :]), weights.shape],
    )
    assert_matches_reference(graph, *cases)


@pytest.mark.parametrize("window", [Window(2, 2), Window(4, 2, 1, 1, 1), Window(3, 2, 2, 0, -1)])
def test_transposed_convolutions(window, cpu):
    weights = random((18, 21, window.taps, window.taps))
    op = ConvTranspose((window, window))
    check(
        lambda x: op(x, x.writer.constant(weights)), random((2, 18, 5, 7)), shapes=[(B, 18, M, N)]
    )


def attention(q, k, v, mask):
    def heads(x):
        return x.split_axis(-1, (3, 20)).transpose(0, 2, 1, 3)

    weights = Softmax()(abs(heads(q) @ heads(k).transpose(0, 1, 3, 2)) * 0.2 + mask)
    return (weights @ heads(v)).transpose(0, 2, 1, 3).merge_axes(2, 4)


def test_attention_of_another_kind(cpu):
    cases = [
        (
            random((b, m, 60)),
            random((b, n, 60), seed=1),
            random((b, n, 60), seed=2),
            random((b, 1, 1, n)),
        )
        for b, m, n in [(1, 1, 1), (2, 7, 19), (1, 300, 131), (2, 5, 4500), (1, 4, 0), (0, 3, 3)]
    ]
    shapes = [(B, M, 60), (B, N, 60), (B, N, 60), (B, 1, 1, N)]
    program = assert_matches_reference(graph_of(attention, *cases[0], shapes=shapes), *cases)
    assert kinds(program) == ["pipeline"]


@pytest.mark.parametrize(
    ("hidden_is_output", "expected"), [(False, ["pipeline"]), (True, ["product", "product"])]
)
def test_two_small_layers(hidden_is_output, expected, cpu):
    def layers(x):
        hidden = Relu()(x @ x.writer.constant(random((20, 50))))
        return [hidden @ x.writer.constant(random((50, 20))) + x, *[hidden] * hidden_is_output]

    cases = [[random((rows, 20))] for rows in (0, 1, 24, 1001)]
    graph = graph_of(layers, *cases[0], shapes=[(M, 20)])
    assert kinds(assert_matches_reference(graph, *cases)) == expected


@pytest.mark.parametrize("transform", FLOAT_TRANSFORMS, ids=["2x2", "4x4"])
@pytest.mark.parametrize("odd", [np.nan, np.inf, 3e37, -1e9, 1e4, 1])
def test_winograd_confines_an_outlier_to_its_own_outputs(transform, odd, cpu, monkeypatch):
    monkeypatch.setattr("tensorkiln.backends.cpu.gemm.winograd.FLOAT_TRANSFORMS", [transform])
    x, weights = random((2, 100, 27, 26)), random((70, 100, 3, 3)) / 30
    x[1, 99, 5, 2] = odd
    conv = Conv((same(3), Window(3, 1, 1, 2, 0)))
    shapes = [(B, 100, M, N)]
    graph = graph_of(lambda x: conv(x, x.writer.constant(weights)), x, shapes=shapes)
    program = tk.compile(graph)
    assert "winograd" in kinds(program)
    (got,), (expected,) = run(program, x), run(tk.compile(graph, "reference"), x)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("transform", FLOAT_TRANSFORMS, ids=["2x2", "4x4"])
def test_winograd_keeps_zeros_and_integer_sums_exact(transform, monkeypatch):
    monkeypatch.setattr("tensorkiln.backends.cpu.gemm.winograd.FLOAT_TRANSFORMS", [transform])
    holes = np.random.default_rng(0).random((1, 1, 27, 26)) < 0.9
    mask, conv = np.where(holes, 0, np.ones((1, 100, 27, 26), np.float32)), Conv((same(3),) * 2)
    weights, ones = abs(random((70, 100, 3, 3))), np.ones((70, 100, 3, 3), np.float32)

    def zeros_and_counts(x):
        weighted, counted = (conv(x, x.writer.constant(it)) for it in (weights, ones))
        return weighted.equals(0), counted.equals(200)

    assert {"winograd", "convolution"} <= set(kinds(check(zeros_and_counts, mask)))


@pytest.mark.parametrize("weight", [-128, -65, -64, 64, 65, 127])
def test_byte_products_never_saturate(weight, cpu):
    x, weights = np.full((7, 70), 255, np.uint8), np.full((70, 19), weight, np.int8)
    weights[::3] = random((24, 19), DType.int8) // 2
    check(lambda x: ByteMatMul()(x, x.writer.constant(weights)), x)


@pytest.mark.parametrize("largest", [64, 127])
@pytest.mark.parametrize("depth", [2, 8, 71])
def test_bytes_with_a_free_depth_meet_constant_weights(depth, largest, cpu):
    x, weights = random((9, depth), DType.uint8), random((depth, 19), DType.int8)
    weights = weights.clip(-largest, largest)
    program = check(lambda x: ByteMatMul()(x, x.writer.constant(weights)), x, shapes=[(M, K)])
    np.testing.assert_array_equal(run(program, x)[0], x.astype(int) @ weights)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("as_bytes", [False, True])
def test_bytes_are_packed_in_groups_during_the_run(transposed, as_bytes, cpu, monkeypatch):
    """Without VNNI, only constants are known to be small enough to be multiplied as bytes."""
    largest = 64 if as_bytes else 128
    monkeypatch.setattr("tensorkiln.backends.cpu.gemm.instructions._largest", lambda _: largest)
    cases = [
        (random((m, k), DType.uint8), random((n, k) if transposed else (k, n), DType.int8) // 2)
        for m, k, n in [(7, 71, 19), (1, 1, 1), (3, 0, 2), (2, 64, 48), (9, 9001, 17)]
    ]
    graph = graph_of(
        lambda a, b: ByteMatMul()(a, b.transposed() if transposed else b),
        *cases[0],
        shapes=[(M, K), (N, K) if transposed else (K, N)],
    )
    assert_matches_reference(graph, *cases)


def test_operands_that_the_microkernel_would_misread_are_refused(monkeypatch):
    monkeypatch.setattr("tensorkiln.backends.cpu.backend.operand_types", lambda *_: Rewrites())
    x, weights = random((3, 7), DType.uint8), np.ones((7, 5), np.int8)
    graph = graph_of(lambda x: ByteMatMul()(x, x.writer.constant(weights)), x)
    with pytest.raises(tk.PassError, match="haswell cannot multiply these uint8 and int8"):
        tk.compile(graph, cpu="haswell")


def test_two_products_may_feed_one_row_kernel_and_a_third():
    def two_heads(x):
        first, second, third = (x.writer.constant(random((20, 20), seed=n)) for n in range(3))
        return (Softmax()(x @ first) + Softmax()(x @ second)) @ third

    assert kinds(check(two_heads, random((9, 20)))) == ["product", "pipeline"]


def test_bf16_rounds_the_operands_and_sums_in_float32(cpu):
    x, weights = random((9, 301)), random((301, 40))
    graph = graph_of(lambda x: x @ x.writer.constant(weights), x, shapes=[(M, K)])
    if "avx512bf16" not in cpu.features:
        with pytest.raises(tk.Error, match=r"bf16.*lacks"):
            tk.compile(graph, precision="bf16")
        return
    a, b = (it.astype(DType.bfloat16.numpy).astype(np.float32) for it in (x, weights))
    assert_close(run(tk.compile(graph, precision="bf16"), x), [a @ b])


def test_subnormal_weights_are_avoided_and_still_count():
    weights = np.float32([[1e-40, -3e-45], [0, 0], [2, 1e-42]])
    x = np.zeros((8, 3), np.float32)
    x[:7, 0], x[7, 2] = [np.inf, -np.inf, np.nan, 3e38, 1, 1e-4, 1e-39], 3
    program = tk.jit(lambda x: x @ weights).program(x)
    with np.errstate(all="ignore"):
        expected = (x[:, :, None] * weights).sum(1)
    np.testing.assert_array_equal(program.run({"x": x})["output"], expected)
    (used,) = (it for it in program.explain().graph().constants() if it.size == weights.size)
    assert abs(used[..., 0, :]).min() >= np.finfo(np.float32).tiny

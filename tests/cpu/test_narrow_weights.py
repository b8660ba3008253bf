"""Products of float activations by block-quantised and half-precision weights."""

import numpy as np
import pytest
from native import assert_close, check, graph_of, kinds, random, run, scheduled

import tensorkiln as tk
from tensorkiln.graph import Symbol
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.inference import compute
from tensorkiln.operators.packed_codes import Unpack
from tensorkiln.operators.quantization import Dequantize, Quantize, RepeatBlocks, RoundToBytes
from tensorkiln.operators.windows import Window
from tensorkiln.schedule.kernels import Weights, compute_steps
from tensorkiln.schedule.workload import workload_of
from tensorkiln.tensor.dtypes import DType

M = Symbol("m")
CODEBOOK = tuple(np.sinh(np.linspace(-1, 1, 16)).tolist())


def block_weights(writer, shape, bits, block, zeros="fixed", codebook=()):
    """`[N, K]`, as MatMulNBits stores them."""
    (columns, depth), constant = shape, writer.constant
    blocks = (columns, -(-depth // block))
    stored = random((columns, blocks[1] * block * bits // 8), DType.uint8)
    stored[0] = 255
    codes, repeat = Unpack(bits, depth, codebook)(constant(stored)), RepeatBlocks(1, block, depth)
    zero = {
        "fixed": lambda: codes.coerce(0 if codebook else 2 ** (bits - 1)),
        "whole": lambda: repeat(constant(random(blocks, DType.uint8) >> 8 - bits)),
        "float": lambda: repeat(constant(random(blocks) + 2 ** (bits - 1))),
    }[zeros]()
    return Dequantize()(codes, repeat(constant(random(blocks, seed=1))), zero)


def weight_bytes(graph):
    """What the kernels read of constants, for a graph of fixed sizes."""
    return sum(workload_of(it).weight_bytes for it in compute_steps(scheduled(graph.copy())))


def assert_matches_reference(function, depth, row_counts=(0, 1, 3, 7, 50)):
    graph = graph_of(function, random((1, depth)), shapes=[(M, depth)])
    native, reference = tk.compile(graph), tk.compile(graph, "reference")
    for x in (random((rows, depth)) for rows in row_counts):
        x[2:3] = 1  # the largest bytes, for the largest codes
        assert_close(run(native, x), run(reference, x))


@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(4, 32, "fixed"), (4, 128, "whole"), (8, 16, "float"), (8, 64, "fixed"), (2, 32, "whole")],
)
def test_blocks_by_bytes(bits, block, zeros, byte_cpu):
    def layer(x):
        weights = block_weights(x.writer, (70, 300), bits, block, zeros)
        return RoundToBytes(block)(x) @ weights.transposed()

    assert_matches_reference(layer, 300)


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "codebook"),
    [(4, 32, "whole", ()), (8, 24, "fixed", ()), (2, 256, "float", ()), (4, 64, "fixed", CODEBOOK)],
)
def test_blocks_by_floats(bits, block, zeros, codebook, cpu):
    def layer(x):
        return x @ block_weights(x.writer, (70, 300), bits, block, zeros, codebook).transposed()

    assert_matches_reference(layer, 300)
    assert weight_bytes(graph_of(layer, random((1, 300)))) < 70 * 512 * (bits + 2) / 8


@pytest.mark.parametrize("rounding", [RoundToBytes(32), lambda x: x], ids=["bytes", "floats"])
def test_long_columns(rounding):
    def layer(x):
        return rounding(x) @ block_weights(x.writer, (19, 40000), 4, 32).transposed()

    assert_matches_reference(layer, 40000, (1, 9))


@pytest.mark.parametrize(("dtype", "bits"), [(DType.int8, 8), (DType.uint8, 8), (DType.int8, 4)])
@pytest.mark.parametrize("block", [None, 32])
def test_weights_of_dequantize_linear_stay_narrow(dtype, bits, block):
    """They are `[K, N]`, and have a scale for each column or each block."""

    def layer(x):
        codes, constant = random((250, 64), dtype) >> 8 - bits, x.writer.constant
        scales = (
            RepeatBlocks(0, 32, 250)(constant(random((8, 64))))
            if block
            else constant(random((64,)))
        )
        return x @ Dequantize()(constant(codes), scales, constant(np.array(3, dtype.numpy)))

    assert_matches_reference(layer, 250, (1, 20))
    assert weight_bytes(graph_of(layer, random((1, 250)))) <= 256 * 64 * (bits + 1) / 8


def test_results_do_not_depend_on_the_threads():
    def layers(x):
        weights = block_weights(x.writer, (400, 256), 4, 32).transposed()
        return x @ weights, RoundToBytes(32)(x) @ weights

    graph = graph_of(layers, random((1, 256)), shapes=[(M, 256)])
    programs = [tk.compile(graph, threads=count) for count in (1, 2, 5)]
    for x in (random((rows, 256)) for rows in (1, 13, 333)):
        assert len({b"".join(y.tobytes() for y in run(it, x)) for it in programs}) == 1


@pytest.mark.parametrize("odd", [np.nan, np.inf, 3e30, 1e-40, 0])
def test_an_odd_activation_affects_only_its_own_row(odd, cpu):
    x = random((5, 64))
    x[1, 40], x[3] = odd, odd
    graph = graph_of(
        lambda x: RoundToBytes(32)(x) @ block_weights(x.writer, (20, 64), 4, 32).transposed(), x
    )
    (got,), (expected,) = (run(tk.compile(graph, it), x) for it in ("cpu", "reference"))
    for row, wanted in zip(got, expected, strict=True):
        assert_close([row], [wanted])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_gather_decodes_the_right_rows(axis):
    indices = np.array([[3, -1], [0, 3]])
    graph = graph_of(
        lambda at: block_weights(at.writer, (999, 96), 4, 32, "whole").gather(at, axis), indices
    )
    program = tk.compile(graph)
    assert_close(run(program, indices), run(tk.compile(graph, "reference"), indices))
    with pytest.raises(tk.RunError, match="out of range"):
        run(program, indices + 999)
    if axis == 0:
        reads = {it for step in compute_steps(scheduled(graph.copy())) for it in step.reads}
        assert sum(it.data.nbytes for it in reads if it.data is not None) < 999 * 96


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16])
def test_half_precision_weights_are_widened_in_the_kernel(dtype, cpu):
    weights, filters = random((90, 130), dtype), random((64, 64, 3, 3), dtype)

    def layer(x):
        return x @ x.writer.constant(weights).widened().transposed()

    def convolutions(x):
        w = x.writer.constant(filters).widened()
        return [Conv((Window(3, stride, 1, 1, 1),) * 2)(x, w) for stride in (1, 2)]

    assert_matches_reference(layer, 130)
    assert weight_bytes(graph_of(layer, random((1, 130)))) == weights.nbytes
    assert {"winograd", "convolution"} <= set(kinds(check(convolutions, random((1, 64, 28, 28)))))


def test_weights_that_stay_narrow_are_not_widened_while_compiling(monkeypatch):
    folded = []

    def recording(*arguments):
        folded.extend(results := compute(*arguments))
        return results

    def layers(x):
        x = x @ block_weights(x.writer, (256, 256), 4, 32).transposed()
        return x @ x.writer.constant(random((256, 256), DType.float16)).widened()

    monkeypatch.setattr("tensorkiln.passes.constant_folding.compute", recording)
    scheduled(graph_of(layers, random((2, 256))))
    assert {it.dtype.name for it in folded if it.size >= 256 * 256} <= {"float16"}


def cosine(a, b):
    return a.ravel() @ b.ravel() / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize("depth", [384, 100])
def test_int8_precision_is_not_upset_by_outliers(depth, byte_cpu):
    """The huge channel meets weights of 0, so a scale for each row would leave only noise."""
    x, weights = random((40, depth)), random((depth, 50))
    x[:, 7], x[5], weights[7], weights[:, 3] = 40, x[5] * 1e4, 0, weights[:, 3] * 1e4
    graph = graph_of(lambda x: x @ x.writer.constant(weights), x)
    (got,), expected = run(tk.compile(graph, precision="int8"), x), x @ weights
    assert not np.allclose(got, expected, 1e-4)
    assert (
        cosine(np.delete(np.delete(got, 3, 1), 5, 0), np.delete(np.delete(expected, 3, 1), 5, 0))
        > 0.999
    )


def test_int8_precision_never_overflows_a_sum(byte_cpu):
    """Activations and weights of one size and sign give the largest sums there are."""
    signs = np.sign(random((30, 128)))
    signs[0], signs[1] = 1, -1
    weights = (signs * np.linspace(0.9, 1, 128, dtype=np.float32)).T
    graph = graph_of(lambda x: x @ x.writer.constant(weights), signs)
    (got,) = run(tk.compile(graph, precision="int8"), signs)
    np.testing.assert_allclose(got, signs @ weights, atol=2)


@pytest.mark.parametrize("window", [Window(1), Window(1, 2, 1, 1, 2)])
def test_int8_precision_takes_pointwise_convolutions_and_leaves_the_rest(window):
    x, odd = random((2, 32, 9, 8)), random((32, 32, 1, 1))
    odd[0, 0] = np.inf

    def layers(x):
        filters = random((40, 32, 1, 1)), random((40, 32, 3, 3)), random((4, 32, 1, 1)), odd
        windows = [(window._replace(taps=it.shape[2]),) * 2 for it in filters]
        return [Conv(it)(x, x.writer.constant(w)) for it, w in zip(windows, filters, strict=True)]

    graph = graph_of(layers, x)
    (rough, *others), (exact, *same) = (
        run(tk.compile(graph, precision=it), x) for it in ("int8", "fp32")
    )
    assert 0.9995 < cosine(rough, exact) < 0.999999
    for got, expected in zip(others, same, strict=True):
        np.testing.assert_array_equal(got, expected)


def test_int8_precision_rounds_the_activations_of_block_weights():
    x = random((9, 128))
    graph = graph_of(lambda x: x @ block_weights(x.writer, (40, 128), 4, 32).transposed(), x)
    (rough,), (exact,) = (run(tk.compile(graph, precision=it), x) for it in ("int8", "fp32"))
    assert 0.9995 < cosine(rough, exact) < 0.999999


@pytest.mark.parametrize("kind", ["int8 precision", "floats by bytes", "bytes by bytes"])
def test_layers_that_share_weights_share_their_converted_form(kind, tmp_path):
    x, codes = random((2, 512)), random((512, 512), DType.uint8)
    codes = codes.view(np.int8) if kind == "floats by bytes" else codes  # needs another sign

    def layers(x):
        constant, step = x.writer.constant, x.coerce(1 / 32)
        weights, zero = constant(codes / np.float32(999)), constant(np.uint8(120))
        if kind != "int8 precision":
            weights = Dequantize()(constant(codes), x.coerce(1e-3), constant(codes[0, 0]))
        for _ in range(6):
            if kind == "bytes by bytes":
                x = Dequantize()(Quantize()(x, step, zero), step, zero)
            x = x @ weights
        return x

    precision = "int8" if kind == "int8 precision" else "fp32"
    tk.compile(graph_of(layers, x), precision=precision).save(tmp_path / "shared.kiln")
    stored = codes.size * (4 if precision == "int8" else 1)
    assert (tmp_path / "shared.kiln").stat().st_size < stored + 2 * codes.size


def test_weights_that_differ_in_one_element_are_not_shared():
    x, weights = random((2, 200)), random((200, 200))
    other = weights.copy()
    other[77, 3] = 99
    check(lambda x: [x @ x.writer.constant(it) for it in (weights, other)], x)


@pytest.mark.parametrize("is_rounded_by_the_graph", [False, True])
def test_blocks_that_no_kernel_reads_are_decoded_once(is_rounded_by_the_graph):
    """They run along N. Decoding them in every run would cost more than the product."""

    def layer(x):
        constant = x.writer.constant
        scales, zero = RepeatBlocks(1, 64, 512)(constant(random((256, 8)))), constant(np.int8(1))
        codes = constant(random((256, 512), DType.int8))
        if is_rounded_by_the_graph:
            codes = Quantize()(constant(random((256, 512))), scales, zero)
        return x @ Dequantize()(codes, scales, zero)

    x = random((3, 256))
    check(layer, x)
    (product,) = compute_steps(scheduled(graph_of(layer, x)))
    assert isinstance(product.right, Weights)

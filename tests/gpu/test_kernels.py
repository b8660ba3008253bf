"""Each kind of kernel, at sizes that cross its boundaries, and as for devices of other kinds."""

from functools import partial

import numpy as np
import pytest
from gpus import pretend
from hypothesis import given, settings
from long_sums import SUMS, assert_does_not_drift
from native import assert_close, check, graph_of, kinds, random, run
from random_networks import C, build, programs

import tensorkiln as tk
from tensorkiln.graph import Symbol
from tensorkiln.operators.activations import Relu, Softmax
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.linalg import ByteMatMul
from tensorkiln.operators.normalization import Normalize
from tensorkiln.operators.reductions import CumSum
from tensorkiln.operators.windows import Window
from tensorkiln.tensor.devices import DeviceArray
from tensorkiln.tensor.dtypes import DType

B, M, K, N = map(Symbol, "bmkn")
SAME = Window(3, 1, 1, 1, 1)


@pytest.fixture(autouse=True)
def many_units(gpu, monkeypatch):
    """As a GPU has, so that small problems are cut up as they are there."""
    pretend(monkeypatch, gpu, units=100)


@pytest.fixture(params=[256, 64])
def group_size(request, gpu, monkeypatch):
    pretend(monkeypatch, gpu, group_size=request.param)


def check_all(gpu, function, shapes, cases):
    """One compile must serve all the cases."""
    graph = graph_of(function, *cases[0], shapes=shapes)
    program, reference = tk.compile(graph, gpu), tk.compile(graph, "reference")
    for arrays in cases:
        assert_close(run(program, *arrays), run(reference, *arrays))
    return program


def dense_layer(depth, columns):
    weights, bias = random((depth, columns)), random((columns,))
    return lambda x: Relu()(x @ x.writer.constant(weights) + x.writer.constant(bias))


def test_rows_of_every_length(gpu, group_size):
    def rows(x):
        return Softmax()(x * 2), Normalize((1,), 0.5)(x, x.coerce(1)), x.sum([0]), x.max([1])

    lengths = [(1, 1), (17, 15), (33, 129), (3, 513), (70, 5), (2, 5000), (0, 3)]
    program = check_all(gpu, rows, [(M, N)], [[random(shape)] for shape in lengths])
    assert kinds(program) == ["rows"] * 4


def test_reductions_within_reductions(gpu):
    def nested(x):
        centred = x - x.mean([2], keepdims=True)
        return centred / (centred * centred).sum([1, 2], keepdims=True), Softmax()(-x).max([1, 2])

    check(nested, random((5, 21, 37)), backend=gpu)


def test_a_short_loop_inside_one_that_members_leave_at_different_times(gpu):
    check(lambda x: x.sum([0]).sum([1]), random((5, 4, 19)), backend=gpu)


def test_one_long_row_is_cut_up_and_does_not_drift(gpu):
    cases = [[np.full((length,), 0.1, np.float32)] for length in (1_000_001, 256, 1, 0)]
    program = check_all(gpu, lambda x: (x.sum([0]), (-x).max([0])), [(N,)], cases)
    assert kinds(program) == ["rows"] * 4


def test_many_long_sums_do_not_drift(gpu):
    x = np.full((150_001, 17), 0.1, np.float32)
    whole = check(lambda x: x.sum([0]), x, shapes=[(M, N)], backend=gpu)
    in_pieces = check(lambda x: x.sum([0]), x, backend=gpu)
    assert (len(kinds(whole)), len(kinds(in_pieces))) == (1, 2)


def test_a_long_running_sum(gpu):
    cases = [[random((2, length), DType.int64)] for length in (5000, 512, 255, 1, 0)]
    check_all(gpu, CumSum(1), [(2, N)], cases)


def test_updates_of_one_place_keep_their_order(gpu):
    arrays = random((5, 300)), random((700, 300)), np.arange(700) * 7 % 5
    check(
        lambda x, new, at: [Put(how)(x, new, at) for how in ("replace", "add")],
        *arrays,
        backend=gpu,
    )


@pytest.mark.parametrize(("depth", "columns"), [(33, 17), (1100, 130)])
def test_constant_weights(depth, columns, gpu, group_size):
    cases = [[random((rows, depth))] for rows in (0, 1, 4, 5, 64, 65, 401)]
    program = check_all(gpu, dense_layer(depth, columns), [(M, depth)], cases)
    assert kinds(program) == ["product"]


@pytest.mark.parametrize(
    ("dtype", "transposed"), [(DType.float32, True), (DType.float64, False), (DType.int64, False)]
)
def test_all_sizes_free(dtype, transposed, gpu):
    sizes = [
        (2, 9, 35, 67),
        (1, 9, 0, 7),
        (3, 1, 1, 1),
        (0, 2, 2, 2),
        (2, 70, 515, 19),
        (2, 7, 4, 0),
    ]
    cases = [
        (random((b, m, k), dtype), random((b, n, k) if transposed else (b, k, n), dtype, 1))
        for b, m, k, n in sizes
    ]
    shapes = [(B, M, K), (B, N, K) if transposed else (B, K, N)]
    check_all(gpu, lambda a, b: a @ (b.transpose(0, 2, 1) if transposed else b), shapes, cases)


def test_bytes_are_summed_exactly(gpu):
    weights, x = random((4201, 70), DType.int8), random((15, 4201), DType.uint8)
    weights[:, 0], x[0] = -128, 255
    check(lambda x: ByteMatMul()(x, x.writer.constant(weights)), x, backend=gpu)


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "windows", "kind"),
    [
        (3, 20, 1, (Window(7, 2, 1, 3, 3),) * 2, "convolution"),
        (40, 70, 1, (SAME, Window(3, 2, 2, 0, 4)), "convolution"),
        (24, 36, 3, (SAME, SAME), "convolution"),
        (20, 2, 1, (SAME, SAME), "convolution"),
        (37, 37, 37, (Window(5, 2, 1, 2, 2), SAME), "depthwise"),
    ],
)
def test_convolutions(channels, filters, groups, windows, kind, gpu):
    weights = random((filters, channels // groups, *(window.taps for window in windows)))
    cases = [[random((b, channels, h, w))] for b, h, w in [(2, 13, 11), (1, 1, 1), (1, 3, 30)]]

    def layer(x):
        return Relu()(Conv(windows, groups)(x, x.writer.constant(weights)))

    assert kind in kinds(check_all(gpu, layer, [(B, channels, M, N)], cases))


@pytest.fixture
def library_shapes(gpu, monkeypatch):
    """Those of the products that go to the library. NumPy stands in where there is no cuBLAS."""
    device, shapes = pretend(monkeypatch, gpu, has_library=True), []
    library = device.product_launcher

    def in_numpy(product, shape, places):
        (rows, depth, columns), dtype = shape, product.dtype.numpy
        left = DeviceArray(device, places[0], dtype, (rows, depth)).to_host()
        right = DeviceArray(device, places[1], dtype, (depth * columns,)).to_host()
        right = right.reshape(depth, columns, order="F" if product.is_right_transposed else "C")
        device.upload(places[2], left @ right)

    def product_launcher(product, shape):
        shapes.append(tuple(shape))
        if device.dialect == "cuda":
            return library(product, shape)
        return lambda places: partial(in_numpy, product, shape, places)

    monkeypatch.setattr(device, "product_launcher", product_launcher)
    return shapes


def test_large_plain_products_go_to_the_library(gpu, library_shapes):
    cases = [[random((rows, 512))] for rows in (2, 300, 20)]
    check_all(gpu, dense_layer(512, 500), [(M, 512)], cases)
    assert library_shapes == [(300, 512, 500)]


def test_the_library_takes_a_right_operand_in_either_order(gpu, library_shapes):
    a, b, c = (random(shape, DType.float64) for shape in [(300, 512), (512, 500), (450, 512)])
    check(lambda a, b, c: (a @ b, a @ c.transpose(1, 0)), a, b, c, backend=gpu)
    assert library_shapes == [(300, 512, 500), (300, 512, 450)]


def attention_and_lookup(x, at):
    return Softmax()(x @ x.transpose(1, 0)) @ x + x.gather(at, 0)


def test_indices_are_wide_only_where_they_must_be(gpu, monkeypatch):
    device, widths = pretend(monkeypatch, gpu), []
    compile = device.compile
    monkeypatch.setattr(
        device, "compile", lambda it, wide: widths.append(wide) or compile(it, wide)
    )
    monkeypatch.setattr("tensorkiln.backends.gpu.program.NARROW_REACH", 10**5)
    small, large = ((random((n, 20)), np.arange(n)[::-1].copy()) for n in (9, 330))
    check_all(gpu, attention_and_lookup, [(N, 20), (N,)], [small])
    assert widths == [False]
    check_all(gpu, attention_and_lookup, [(N, 20), (N,)], [small, large])
    assert widths == [False, False, True]


def test_a_position_beyond_32_bits(gpu):
    def far_apart(x):
        return x.writer.iota(x.shape[0] * 2**32).slice(0, 5, x.shape[0], 2**32) + x

    program = tk.compile(graph_of(far_apart, np.zeros(3, np.int64), shapes=[(N,)]), gpu)
    assert run(program, np.zeros(3, np.int64))[0].tolist() == [5, 5 + 2**32, 5 + 2**33]


def test_more_groups_than_one_launch_takes(gpu, monkeypatch):
    monkeypatch.setattr("tensorkiln.backends.gpu.drivers.base.MAX_GROUPS", 3)
    check(attention_and_lookup, random((130, 20)), np.arange(130) // 2, backend=gpu)


def test_what_needs_float64_runs_on_cpu_where_the_device_lacks_it(gpu, monkeypatch):
    pretend(monkeypatch, gpu, has_float64=False)

    def mixed(x, at):
        wide = x.astype(DType.float64) + x.astype(DType.float64).sum([0])
        product = wide @ x.writer.constant(random((20, 20), DType.float64))
        return x + 1, Put("add")(product, wide, at)

    cases = [(random((n, 20)), np.arange(n) // 2) for n in (9, 30, 0)]
    program = check_all(gpu, mixed, [(N, 20), (N,)], cases)
    on_cpu = "product on cpu, as the device lacks float64"
    place = kinds(program).index(on_cpu)
    assert kinds(program)[place - 1 : place + 2] == ["copy to host", on_cpu, "copy to device"]
    assert on_cpu in [step.kind for step in program.explain().fallbacks]
    assert "map" in kinds(program)


def test_a_kernel_with_too_many_parameters_runs_on_cpu(gpu, monkeypatch):
    pretend(monkeypatch, gpu, parameter_bytes=1024)
    arrays = [random((7,), seed=seed) for seed in range(70)]
    program = check(lambda first, *others: sum(others, first), *arrays, backend=gpu)
    assert kinds(program)[1] == "map on cpu, as the device lacks room for 72 parameters"


def test_fusion_keeps_results(gpu, pytestconfig):
    @settings(max_examples=60 // pytestconfig.option.every)
    @given(programs)
    def compare(steps):
        shapes = [(2, C, 19, 19), (1, C, 1, 1), (3, C, 6, 6)]
        graph = build(steps, shapes[0])
        program, reference = tk.compile(graph, gpu), tk.compile(graph, "reference")
        for x in map(random, shapes):
            assert_close(run(program, x), run(reference, x), scale=5)

    compare()


def test_no_loop_counter_hides_a_type(gpu):
    def three_reductions(x):
        return x + x.max([1], keepdims=True) * (-x).max([1], keepdims=True) + (x * x).max([1], True)

    check(three_reductions, random((5, 100), DType.int8), backend=gpu)


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_does_not_drift(name, gpu):
    assert_does_not_drift(name, np.float32, backend=gpu)

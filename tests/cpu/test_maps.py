"""The forms of map kernel: tiles, strides, unrolled loops, borders, blocks of rows and scans."""

import numpy as np
import pytest
from native import assert_close, check, graph_of, kinds, random, run, scheduled

import tensorkiln as tk
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.graph import Symbol
from tensorkiln.operators.activations import LogSoftmax, Softmax
from tensorkiln.operators.composites import pad_with_copies
from tensorkiln.operators.elementwise import Exp, Tanh
from tensorkiln.operators.reductions import ArgExtreme, CumSum
from tensorkiln.operators.terms import concatenate, stack
from tensorkiln.operators.windows import MaxPool, SumPool, Window
from tensorkiln.tensor.dtypes import DType

M, N = Symbol("m"), Symbol("n")


def check_sizes(function, declared, shapes, dtype=DType.float32):
    """One compile of a function of one array, which is run at each shape."""
    graph = graph_of(function, random(shapes[0], dtype), shapes=[declared])
    program, reference = tk.compile(graph), tk.compile(graph, "reference")
    for shape in shapes:
        x = random(shape, dtype)
        assert_close(run(program, x), run(reference, x))


def code_of(function, *shapes):
    plan = scheduled(graph_of(function, *map(random, shapes)))
    module, _ = CpuBackend().write_kernels(plan, lambda *_: None)
    return str(module)


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "int64"])
def test_transposes_with_every_kind_of_remainder(dtype, cpu):
    sides = [0, 1, 15, 16, 17, 64, 79, 80, 150]
    shapes = [(2, m, n) for m in sides for n in sides]
    check_sizes(lambda x: x.transposed(), (2, M, N), shapes, DType[dtype])


def test_kernels_that_compute_as_they_transpose(cpu):
    def function(x):
        pooled = MaxPool((Window(3, 1, 1, 1, 1),))(x.transposed().unsqueeze(0))
        return (x + 1).transposed(), (x > 0).transposed(), pooled

    check_sizes(function, (M, N), [(3, 2), (16, 81), (150, 37)])
    for shape in [(9, 12), (96, 70)]:
        check(lambda a, b: a + b.transposed(), random(shape), random(shape[::-1]))


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
def test_small_strides_read_nothing_beyond_their_elements(dtype, cpu):
    def function(x):
        ahead = [x.slice(1, 0, (N + step - 1) // step, step) for step in (2, 3, 8)]
        return *ahead, x.flip(1), x.slice(1, N - 1, (N + 2) // 3, -3)

    check_sizes(function, (3, N), [(3, n) for n in (1, 5, 31, 32, 47, 129)], DType[dtype])


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_short_rows(channels, cpu):
    def function(x):
        planes = [x.at(1, number) for number in range(channels)]
        reduced = x.max([1]), x.sum([0]), ArgExtreme(1)(x), Softmax(1)(x), Softmax(0)(x)
        turned = x @ x.writer.constant(random((channels, 3)))
        return *reduced, turned, stack(planes[::-1], 1) > 0, x.repeated(0, 2, whole=False)

    check_sizes(function, (M, channels), [(m, channels) for m in (1, 16, 37)])


def test_blocks_of_rows(cpu):
    def function(x):
        is_any = (x > 2).max([1], keepdims=True)
        return Softmax(1)(x), LogSoftmax(1)(x), is_any.where(x, 0), CumSum(1)(x)

    check_sizes(function, (M, N), [(1, 1), (37, 5), (3, 0), (50, 49), (20, 130), (3, 1100)])


def test_a_cached_value_is_stored_before_another_pass_loads_it():
    def function(x):
        powers = Exp()(x)
        y = Tanh()(x / powers.sum([1], keepdims=True))
        return y + (powers * 2).max([1], keepdims=True) + y.sum([1], keepdims=True)

    assert kinds(check(function, random((40, 50)))) == ["rows"]


WINDOWS = [
    (Window(3, 2, 1, 1, 1),) * 2,
    (Window(3, 1, 2, 2, 1), Window(2, 3)),
    (Window(13, 1, 1, 6, 6), Window(5, 1, 1, 2, 2)),
    (Window(31, 1, 1, 15, 15), Window(23, 1, 2, 22, 22)),
]


@pytest.mark.parametrize("windows", WINDOWS)
def test_pools_in_both_layouts(windows, cpu):
    def function(x):
        with_nan = (x > 3).where(np.nan, x)
        images = with_nan, with_nan.moveaxis(-1, 1)
        return [pool(windows)(it) for pool in (MaxPool, SumPool) for it in images]

    check_sizes(function, (1, 17, M, N), [(1, 17, 4, 3), (1, 17, 20, 37)])
    check(function, random((1, 3, 20, 20)))


def test_pools_of_no_axes_and_of_padding_alone():
    check(MaxPool(()), random((2, 3)))
    pool = SumPool((Window(6, 1, 1, 3, 3),) * 2)
    check_sizes(pool, (1, 2, M, N), [(1, 2, 5, 0), (1, 2, 0, 5)])


def test_a_large_window_is_pooled_one_axis_at_a_time():
    program = check(MaxPool((Window(7, 1, 1, 3, 3),) * 3), random((1, 2, 9, 9, 9)))
    assert len(kinds(program)) == 3


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_padding_with_copies(mode):
    def function(x):
        return pad_with_copies(pad_with_copies(x, 0, 2, 5, mode), 1, 4, 3, mode)

    program = tk.compile(graph_of(function, random((1, 1)), shapes=[(M, N)]))
    for x in map(random, [(1, 1), (3, 2), (20, 37)]):
        np.testing.assert_array_equal(run(program, x)[0], np.pad(x, [(2, 5), (4, 3)], mode))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.transposed(), (100, 90)),
        (lambda x: x.moveaxis(-1, 0), (30, 30, 3)),
        (lambda x: x.max([1]), (100, 4)),
        (lambda x: stack([x.at(1, 1), -x.at(1, 0)], 1), (100, 2)),
        (MaxPool((Window(3, 2, 1, 1, 1),) * 2), (1, 2, 50, 50)),
    ],
)
def test_regular_accesses_need_no_gather(function, shape):
    code = code_of(function, shape)
    assert "shufflevector" in code
    assert "gather" not in code


def test_reductions_over_padding(cpu):
    def function(x):
        padded = x.pad_axis(1, 3, 70, fill=0.5)
        joined = concatenate([x, -x.flip(1)], 1)
        shifted = x.pad_axis(1, 9, 0).slice(1, 0, N) * x.pad_axis(1, 0, 5).slice(1, 5, N)
        return padded.sum([1]), Softmax(1)(padded), joined.max([1]), shifted.sum([1])

    check_sizes(function, (2, N), [(2, n) for n in (0, 1, 7, 14, 100)])


def test_the_interior_of_a_padded_reduction_has_no_masks():
    assert "masked" not in code_of(lambda x: x.pad_axis(1, 16, 32).sum([1]), (5, 1024))

"""What becomes one kernel, and what must not."""

import numpy as np
import pytest
from native import check, graph_of, kinds, random, run, scheduled

from tensorkiln.backends.cpu import costs
from tensorkiln.graph import Symbol
from tensorkiln.operators.activations import Gelu, Relu, Softmax
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.elementwise import Exp, Pow
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.normalization import Normalize
from tensorkiln.operators.windows import Window
from tensorkiln.schedule.kernels import Map


def linear(x):
    return x @ x.writer.constant(random((40, 40)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: Gelu()(x.transpose(1, 0) + 1).flip(0), ["map"]),
        (lambda x: Softmax()(x * 0.5 + x.flip(0)), ["rows"]),
        (lambda x: Normalize((1,))(x + 1, x.coerce(2)), ["rows"]),
        (lambda x: Gelu()(linear(x) + 1) + x, ["product"]),
        (lambda x: Exp()(x.at(0, 0)) + x, ["map", "map"]),  # or every row would repeat the Exp
    ],
)
def test_kernels(function, expected):
    assert kinds(check(function, random((7, 40)))) == expected


def test_a_value_that_is_an_output_is_not_fused_away():
    def function(x):
        product = linear(x)
        return product, Relu()(product + 1)

    assert kinds(check(function, random((7, 40)))) == ["product", "map"]


def test_convolutions_propagate_their_layout():
    def function(x):
        same = (Window(3, 1, 1, 1, 1),) * 2
        dense, depthwise = (x.writer.constant(random((16, n, 3, 3))) for n in (16, 1))
        first = Relu()(Conv(same)(x, dense))
        return (Conv(same)(Conv(same, 16)(first, depthwise), dense) + first).moveaxis(1, -1)

    program = check(function, random((1, 16, 5, 5)))
    assert kinds(program) == ["map", "convolution", "depthwise", "convolution"]


def test_a_scatter_of_single_elements_leaves_its_gathers_to_a_vector_kernel():
    def count(x, table, places):
        return Put("add")(x, x.coerce(1), table.gather(places))

    program = check(count, random((9,)), np.arange(40) % 9, np.arange(37))
    assert len(kinds(program)) == 3  # the gather, the copy of x, and the scatter


def pairwise_forces(x):
    differences = x.unsqueeze(0) - x.unsqueeze(1)
    weights = Pow()((differences * differences).sum([2], keepdims=True) + 0.01, -1.5)
    return (differences * weights).sum([1])


def kernel_smoothing(x):
    differences = x.unsqueeze(0) - x.unsqueeze(1)
    weights = Exp()(-(differences * differences).sum([2]))
    return (weights * x.at(1, 0)).sum([1]) / weights.sum([0])


def masked_extremes(x):
    products = x.at(1, 0).unsqueeze(1) * x.at(1, 1)
    return (products > 0).where(products, 0).sum([0]), products.max([1])


@pytest.mark.parametrize("function", [pairwise_forces, kernel_smoothing, masked_extremes])
@pytest.mark.parametrize("count", [3000, Symbol("n")])
def test_a_cheap_value_far_larger_than_its_sources_is_not_stored(function, count):
    x = random((50, 3))
    plan = scheduled(graph_of(function, x, shapes=[(count, 3)]))
    stored = [buffer for step in plan.steps for buffer in step.writes]
    assert all(buffer.type.shape.count(count) == 1 for buffer in stored)
    if count != 3000:
        check(function, x, shapes=[(count, 3)])


def test_the_sources_of_a_recomputed_value_are_not_stored_in_its_place():
    plan = scheduled(graph_of(pairwise_forces, random((2, 8)), shapes=[(8000, 8)]))
    assert [buffer.type.shape for step in plan.steps for buffer in step.writes] == [(8000, 8)]


def test_a_large_value_that_is_read_many_times_is_stored():
    def function(x, heads):
        return heads + Exp()(x.unsqueeze(0) - x.unsqueeze(1))

    n = Symbol("n")
    program = check(function, random((5,)), random((12, 5, 5)), shapes=[(n,), (12, n, n)])
    assert kinds(program) == ["map", "map"]


def test_patches_of_an_image_keep_their_channels_contiguous():
    def function(x):
        y = Conv((Window(1),) * 2)(x, x.writer.constant(random((24, 24, 1, 1))))
        y = y.reshape((2 * 24 * 4, 2, 4, 2)).transpose(0, 2, 1, 3).reshape((2, 24, 16, 4))
        y = y.transpose(0, 3, 2, 1).reshape((8, 16, 24))
        y += Normalize((2,))(y, y.coerce(2)) @ y.writer.constant(random((24, 24)))
        return Normalize((2,))(y, y.coerce(3)) @ y.writer.constant(random((24, 24))) + y

    x = random((2, 24, 8, 8))
    check(function, x)
    _, *kernels = (it for it in scheduled(graph_of(function, x)).steps if isinstance(it, Map))
    assert kernels
    assert not any(costs.non_contiguous(it.body, it.loops[-1]) for it in kernels)


def test_skewed_rows_are_loaded_whole_or_gathered():
    def shifted(x):
        """As for relative positions. Rows of the result straddle those of the padded input."""
        rows, columns = x.shape
        skewed = x.pad_axis(1, 1, 0).reshape((columns + 1, rows))
        return skewed.slice(0, 1, columns).reshape(x.shape) * 2

    program = check(shifted, random((37, 73)), shapes=[(Symbol("M"), Symbol("N"))])
    for x in random((5, 3)), random((1, 1)), random((20, 100)):
        expected = np.pad(x, [(0, 0), (1, 0)]).ravel()[len(x) :].reshape(x.shape) * 2
        np.testing.assert_array_equal(run(program, x)[0], expected)

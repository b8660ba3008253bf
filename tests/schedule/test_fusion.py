"""What becomes one kernel, and what must not."""

import numpy as np
import pytest
from native import check, kinds, random

from tensorkiln.operators.activations import Gelu, Relu, Softmax
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.elementwise import Exp
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.normalization import Normalize
from tensorkiln.operators.windows import Window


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
